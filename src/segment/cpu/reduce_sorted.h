// Reduction over an indptr. Each task finishes the groups that lie inside its tile, and leaves the
// parts of the two that may cross its edges to a second pass, which joins them in order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "core/kernel/context.h"
#include "segment/cpu/edge_rows.h"
#include "segment/cpu/rows.h"
#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

template <class T, class W, class Reducer>
using RowsOf =
    std::conditional_t<kFollowsEdges<Reducer>, EdgeRows<T, W, Reducer>, PlainRows<T, W, Reducer>>;

template <class W, class Reducer, class Rows>
class SortedReduction {
 public:
  SortedReduction(const Reducer& reducer, const kernel::CpuContext& context)
      : reducer_(reducer),
        tiling_(reducer.params.segments),
        stride_(std::min<int64_t>(Packs<W>::in_row(reducer.params.segments.width), kMaxPacks)),
        heads_(context.scratch->take<State>(2 * tiling_.tasks() * stride_)),
        tails_(heads_ + tiling_.tasks() * stride_) {}

  void run() const {
    run_tasks<W>(tiling_.tasks(), tiling_.elements_per_task(), [this](int64_t task) {
      specialize(reducer_, tiling_.task(task).packs,
                 [&](const Reducer& reducer, const Packs<W>& packs) {
                   reduce_tile(reducer, task, packs);
                 });
    });
    run_tasks<W>(tiling_.tasks(), stride_ * W::kLanes, [this](int64_t task) { finish_head(task); });
  }

 private:
  using State = typename Reducer::State;

  void reduce_tile(const Reducer& reducer, int64_t task, const Packs<W>& packs) const {
    const Segments& segments = reducer.params.segments;
    const int64_t slice = tiling_.task(task).slice;
    const Tile tile = tiling_.tile(tiling_.task(task).tile);
    const Rows rows(reducer, slice, packs);

    // The group that closes first, the whole ones, and the one that is still open.
    const std::array slots{tile.first_slot, std::min(tile.first_slot + 1, tile.last_slot),
                           tile.last_slot, tile.last_slot + 1};
    const std::array<State*, 3> parts{heads_ + task * stride_, nullptr, tails_ + task * stride_};
#pragma GCC unroll 1
    for (size_t i = 0; i < parts.size(); ++i) {
      const int64_t first = std::max<int64_t>(slots[i] - 1, 0);
      const int64_t end = std::min(slots[i + 1] - 1, segments.groups);
      if (first < end) {
        rows.reduce({first, end, std::max(segments.indptr[first], tile.first_row), tile.end_row},
                    [reducer, to = parts[i]](const Group& group, int64_t pack, const State& state) {
                      if (to == nullptr) {
                        reducer.finish(state, group);
                      } else {
                        to[pack] = state;
                      }
                    });
      }
    }
  }

  // Finishes the first group that closes in the task's tile.
  void finish_head(int64_t task) const {
    const Segments& segments = reducer_.params.segments;
    const auto [slice, tile_number, packs] = tiling_.task(task);
    const Tile tile = tiling_.tile(tile_number);
    const int64_t slot = tile.first_slot;
    if (slot == tile.last_slot || !segments.slot_is_group(slot)) {
      return;
    }
    const int64_t step = tiling_.tasks_per_tile();
    const int64_t first_task = task - (tile_number - tiling_.first_tile_of(slot)) * step;
    const int64_t count = segments.indptr[slot] - segments.indptr[slot - 1];
    for (int64_t pack = 0; pack < packs.count; ++pack) {
      State state = Reducer::identity();
      for (int64_t earlier = first_task; earlier < task; earlier += step) {
        state = Reducer::merge(state, tails_[earlier * stride_ + pack]);
      }
      const int64_t offset = segments.group_offset(slice, slot - 1) + packs.column(pack);
      reducer_.finish(Reducer::merge(state, heads_[task * stride_ + pack]),
                      {slot - 1, offset, count});
    }
  }

  Reducer reducer_;
  Tiling<W> tiling_;
  int64_t stride_;
  State* heads_;
  State* tails_;
};

}  // namespace offgrid::segment::cpu
