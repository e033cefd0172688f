// A reduction followed by a map of the same rows, as in softmax. A team that has reduced a whole
// group writes its rows at once, while they are still in cache. A later kernel writes the rows of
// the groups that crossed a team's edge.
#pragma once

#include <cstdint>

#include "segment/cuda/reduce_wide.cuh"

namespace offgrid::segment::cuda {

// A closer for reduce_wide_tiles. It asks for the last rows first, which the cache is likeliest to
// hold.
template <class Mapper>
class MapGroups {
 public:
  static constexpr int kBlocksPerSm = 3;

  template <class Reducer>
  __device__ __forceinline__ void close(const Reducer& reducer,
                                        const typename Reducer::State& state, const Group& group,
                                        int begin, int end) {
    shared_ = reducer.conclude(state, group);
    begin_ = begin;
    end_ = end;
  }
  [[nodiscard]] __device__ __forceinline__ int rows_wanted() const { return end_ - begin_; }
  __device__ __forceinline__ int take_rows(int count) { return end_ -= count; }
  template <class Reducer>
  __device__ __forceinline__ void revisit(const Reducer& reducer, const Walk<Reducer>& walk,
                                          const typename Mapper::Input::Row& loaded,
                                          int row) const {
    Mapper{{reducer.params}}.write(walk.offset(row), shared_, loaded, walk.position(row));
  }

 private:
  typename Mapper::Shared shared_{};
  int begin_ = 0;
  int end_ = 0;
};

// Writes tile rows [begin, end), which belong to one group.
template <class Mapper>
__device__ __forceinline__ void write_group(const Mapper& mapper,
                                            const typename Mapper::Shared& shared,
                                            const RowAddresses& rows, int begin, int end) {
  using Row = typename Mapper::Input::Row;
  constexpr int kBatch = sizeof(Row) > kernel::cuda::kAccessBytes ? 2 : 4;
  for (int first = begin; first < end; first += kBatch) {
    Row batch[kBatch];
    for_first<kBatch>(end - first, [&](int i) {
      batch[i] = mapper.input().load(rows.offset(rows.locate(first + i)));
    });
    for_first<kBatch>(end - first, [&](int i) {
      const uint32_t located = rows.locate(first + i);
      mapper.write(rows.offset(located), shared, batch[i], rows.position(located));
    });
  }
}

// The grid is the reduction's. A team writes the rows of the first and last slots of its share.
template <class Mapper>
__global__ void __launch_bounds__(kThreads, 4)
    map_edge_rows(const __grid_constant__ Mapper mapper, const Grid grid,
                  const kernel::FaultSink faults) {
  __shared__ uint32_t positions[kMaxWideItems + 1];  // followed by the ends
  kernel::cuda::take_turn();

  const Segments& segments = mapper.params.segments;
  const Place place = grid.place();
  const Tile tile = find_tile(segments, grid, place.tile);
  auto* ends = reinterpret_cast<uint16_t*>(positions + stage_positions(segments, tile, positions));
  if (!stage_ends(segments, tile, ends, faults) || !place.active) {
    return;
  }

  const RowAddresses rows(segments, place, tile, positions);
  const Cursor first(tile, ends, place.team * grid.team_items, 0);
  const Cursor last(tile, ends, (place.team + 1) * grid.team_items, 0);
#pragma unroll 1
  for (int side = 0; side < (first.slot < last.slot ? 2 : 1); ++side) {
    const int slot = side == 0 ? first.slot : last.slot;
    const int begin = side == 0 ? first.row : ends[slot - 1];
    const int end = min<int>(ends[slot], last.row);
    const int64_t group = tile.first_slot + slot - 1;
    if (!kernel::in_range(group, segments.groups)) {
      for (int row = begin; row < end; ++row) {
        mapper.clear(rows.offset(rows.locate(row)));
      }
    } else if (begin < end) {
      const int64_t offset = segments.group_offset(place.slice, group) + place.column;
      write_group(mapper, mapper.share(group, offset), rows, begin, end);
    }
  }
}

template <class W, class Mapper, class Reducer>
void reduce_and_map(const Reducer& reducer, const kernel::CudaContext& context) {
  const Segments& segments = reducer.params.segments;
  const Grid grid =
      wide_grid<Reducer>(segments, kPackingOf<W>, MapGroups<Mapper>::kBlocksPerSm, context);
  reduce_and_join(reduce_wide_tiles<Reducer, MapGroups<Mapper>>, reducer, grid, context);
  launch_dependent(map_edge_rows<Mapper>, grid.blocks(segments.slices), kThreads, context,
                   Mapper{{reducer.params}}, grid, context.faults);
}

}  // namespace offgrid::segment::cuda
