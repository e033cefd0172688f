// Writes every row from its group, walking either the groups or the index.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

template <class W, class Mapper>
void map_tile(const Mapper& mapper, int64_t slice, const Tile tile, const Packs<W>& packs,
              int64_t element_bytes) {
  const Segments& segments = mapper.params.segments;
  const auto input = mapper.input();
  const Lookahead lookahead(segments, element_bytes);
  const int64_t end_column = std::min(packs.column(packs.count - 1) + W::kLanes, segments.width);
  const int64_t line = kCacheLine / element_bytes;
  const bool prefetches = segments.order != nullptr;
  std::array<typename Mapper::Shared, kMaxPacks> shared;

  int64_t row = tile.first_row;
  for (int64_t slot = tile.first_slot; slot <= tile.last_slot; ++slot) {
    const int64_t end = slot < tile.last_slot ? segments.indptr[slot] : tile.end_row;
    if (row == end) {
      continue;
    }
    if (!segments.slot_is_group(slot)) {
      for (; row < end; ++row) {
        for (int64_t pack = 0; pack < packs.count; ++pack) {
          mapper.clear(segments.row_offset(slice, segments.position(row)) + packs.column(pack));
        }
      }
      continue;
    }
    for (int64_t pack = 0; pack < packs.count; ++pack) {
      shared[pack] =
          mapper.share(slot - 1, segments.group_offset(slice, slot - 1) + packs.column(pack));
    }
    for (; row < end; ++row) {
      if (prefetches) {
        const int64_t ahead = lookahead.offset(segments, slice, row);
        for (int64_t column = packs.first_column; column < end_column; column += line) {
          input.prefetch(ahead + column);
          kernel::prefetch(static_cast<char*>(mapper.params.out) +
                           (ahead + column) * element_bytes);
        }
      }
      const int64_t position = segments.position(row);
      packs.for_each([&](int64_t pack, int64_t column) {
        const int64_t offset = segments.row_offset(slice, position) + column;
        mapper.write(offset, shared[pack], input.load(offset), position);
      });
    }
  }
}

template <class W, class Mapper>
void map_sorted(const Mapper& mapper, int64_t element_bytes) {
  const Tiling<W> tiling(mapper.params.segments);
  run_tasks<W>(tiling.tasks(), tiling.elements_per_task(), [&](int64_t number) {
    const auto task = tiling.task(number);
    specialize(mapper, task.packs, [&](const Mapper& local, const Packs<W>& packs) {
      map_tile(local, task.slice, tiling.tile(task.tile), packs, element_bytes);
    });
  });
}

template <class W, class Mapper>
void map_rows(const Mapper& mapper, int64_t slice, int64_t begin, int64_t end,
              const Packs<W>& packs, const kernel::FaultSink& faults) {
  const Segments& segments = mapper.params.segments;
  const auto input = mapper.input();
  for (int64_t row = begin; row < end; ++row) {
    const int64_t group = segments.index[row];
    if (!segments.check_group(row, group, faults)) {
      return;
    }
    packs.for_each([&](int64_t /*pack*/, int64_t column) {
      const int64_t offset = segments.row_offset(slice, row) + column;
      mapper.write(offset, mapper.share(group, segments.group_offset(slice, group) + column),
                   input.load(offset), row);
    });
  }
}

template <class W, class Mapper>
void map_by_index(Mapper mapper, const kernel::FaultSink& faults) {
  mapper.params.segments.order = nullptr;
  const Segments& segments = mapper.params.segments;
  const int64_t task_rows = kernel::ceil_div(kGrainElements, segments.width);
  const int64_t tasks_per_slice = kernel::ceil_div(segments.rows, task_rows);
  const int64_t elements = std::min(task_rows, segments.rows) * segments.width;
  run_tasks<W>(segments.slices * tasks_per_slice, elements, [&](int64_t task) {
    const int64_t begin = task % tasks_per_slice * task_rows;
    const int64_t end = std::min(begin + task_rows, segments.rows);
    specialize(mapper, Packs<W>::whole_row(segments.width),
               [&](const Mapper& local, const Packs<W>& packs) {
                 map_rows(local, task / tasks_per_slice, begin, end, packs, faults);
               });
  });
}

}  // namespace offgrid::segment::cpu
