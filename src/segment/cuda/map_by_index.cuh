// Writes every row from its group, walking an index.
#pragma once

#include <cstdint>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

template <class Mapper>
constexpr int kIndexBatch =
    sizeof(typename Mapper::Shared) + sizeof(typename Mapper::Input::Row) > 32 ? 2 : 4;

// A block owns consecutive rows, and its teams take turns. A thread has the groups of a whole batch
// of rows in flight at once.
template <class Mapper>
__global__ void __launch_bounds__(kThreads)
    map_rows(const __grid_constant__ Mapper mapper, const Grid grid,
             const kernel::FaultSink faults) {
  constexpr int kBatch = kIndexBatch<Mapper>;
  kernel::cuda::take_turn();
  const Segments& segments = mapper.params.segments;
  const Place place = grid.place();
  const int64_t end = min((place.tile + 1) * grid.tile_items(), segments.rows);
  const int64_t step = grid.teams * segments.width;
  const int64_t group_origin =
      kernel::cuda::keep_in_register(segments.group_offset(place.slice, 0) + place.column);
  int64_t first = place.tile * grid.tile_items() + place.team;
  int64_t origin = segments.row_offset(place.slice, first) + place.column;
  for (; place.active && first < end; first += kBatch * grid.teams, origin += kBatch * step) {
    const auto left = static_cast<int>(end - first);
    int64_t groups[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      groups[i] = i * grid.teams < left
                      ? kernel::cuda::read_once(segments.index, first + i * grid.teams)
                      : -1;
    }
    typename Mapper::Shared shared[kBatch];
    typename Mapper::Input::Row batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (kernel::in_range(groups[i], segments.groups)) {
        shared[i] = mapper.share(groups[i], group_origin + groups[i] * segments.width);
        batch[i] = mapper.input().load(origin + i * step);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = first + i * grid.teams;
      if (i * grid.teams < left && segments.check_group(row, groups[i], faults)) {
        mapper.write(origin + i * step, shared[i], batch[i], row);
      }
    }
  }
}

template <class W, class Mapper>
void map_by_index(const Mapper& mapper, const kernel::CudaContext& context) {
  constexpr int kMaxTeamRows = 16;
  const Segments& segments = mapper.params.segments;
  const Grid grid = Grid::across(segments.width, kPackingOf<W>)
                        .split(segments.rows, segments.slices, kIndexBatch<Mapper>, kMaxTeamRows);
  launch_dependent(map_rows<Mapper>, grid.blocks(segments.slices), kThreads, context, mapper, grid,
                   context.faults);
}

}  // namespace offgrid::segment::cuda
