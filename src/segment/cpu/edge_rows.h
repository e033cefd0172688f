// How a task reduces the edges of some groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

// A run of neighbouring packs keeps its states in registers over all of a group's edges, and shares
// each edge's weight and address.
template <class T, class W, class Reducer>
class EdgeRows {
 public:
  EdgeRows(const Reducer& reducer, int64_t /*slice*/, const Packs<W>& packs)
      : reducer_(&reducer),
        ahead_(std::clamp<int64_t>(
            kBytesAhead / (std::min<int64_t>(packs.count, kMaxRun) * W::kLanes * sizeof(T)), 4,
            24)),
        prefetches_(waits_for_rows(reducer.params.nodes, reducer.params.segments)) {
    for (int64_t pack = 0; pack < packs.count; ++pack) {
      const auto lane = reducer.lane(packs.column(pack));
      if (count_ == 0 || runs_[count_ - 1].packs == kMaxRun ||
          runs_[count_ - 1].lane.head != lane.head) {
        runs_[count_++] = {lane, pack, 0, packs.column(pack), 0};
      }
      Run& run = runs_[count_ - 1];
      ++run.packs;
      run.last_column = packs.column(pack) - run.column;
    }
  }

  // Calls deliver(Group, pack, state) for each pack of each group.
  template <class Deliver>
  void reduce(const GroupSpan& span, const Deliver& deliver) const {
    for (const Run& run : std::span(runs_).first(count_)) {
      [&]<int... kLess>(std::integer_sequence<int, kLess...>) {
        static_cast<void>(((run.packs == kMaxRun - kLess &&
                            (reduce_run<kMaxRun - kLess>(run, span, deliver), true)) ||
                           ...));
      }(std::make_integer_sequence<int, kMaxRun>());
    }
  }

 private:
  using State = typename Reducer::State;
  using Lane = typename Reducer::Lane;
  static constexpr int64_t kBytesAhead = 8192;
  static constexpr int kMaxWideRun = Reducer::kIsLight ? 12 : 4;
  static constexpr int kMaxRun = W::kLanes * sizeof(kernel::Accumulator<T>) == 32 ? kMaxWideRun : 3;

  struct Run {
    Lane lane;
    int64_t first_pack;
    int packs;
    int64_t column;
    int64_t last_column;  // from the first; a row's last pack may have been moved back
  };

  // The processor runs far enough ahead to hide the L3 cache, unless it has long rows to widen.
  static bool waits_for_rows(int64_t nodes, const Segments& segments) {
    const int64_t row_bytes = segments.width * int64_t{sizeof(T)};
    const int64_t cached_bytes = sizeof(T) == 2 && row_bytes >= kCacheLine ? 1 << 19 : 1 << 22;
    return nodes * row_bytes > cached_bytes || segments.order != nullptr;
  }

  // `run` is a copy, which no store can be thought to change.
  template <int kPacks, class Deliver>
  void reduce_run(const Run run, const GroupSpan span, const Deliver& deliver) const {
    const Reducer& reducer = *reducer_;
    const Segments& segments = reducer.params.segments;
    const int64_t ahead = ahead_;
    const bool prefetches = !Reducer::kIsLight || prefetches_;
    const auto column = [&](int j) -> int64_t {
      return j == 0 || j + 1 < kPacks ? j * W::kLanes : run.last_column;
    };
    // Calls body(j, lane, node) for each pack. A light reducer's lane is first moved to the node's
    // row, so that the packs lie at constant offsets from one register.
    const auto each_pack = [&](uint32_t node, const auto& body) {
      const int64_t row = Reducer::kIsLight ? node * segments.width : 0;
#pragma GCC unroll 12
      for (int j = 0; j < kPacks; ++j) {
        Lane lane = run.lane;
        lane.x += row;
        lane.x += column(j);
        body(j, lane, Reducer::kIsLight ? 0 : node);
      }
    };
    span.for_each(segments, [&](int64_t group, int64_t begin, int64_t end) {
      std::array<State, kPacks> states;
      each_pack(0,
                [&](int j, const Lane& lane, uint32_t) { states[j] = reducer.open(lane, group); });
      const auto add = [&](int64_t row, uint32_t edge) {
        each_pack(node(row), [&](int j, const Lane& lane, uint32_t neighbour) {
          auto loaded = reducer.load(lane, neighbour, edge);
          reducer.complete(loaded, lane, neighbour, edge);
          reducer.add(states[j], loaded, edge);
        });
      };
      if (prefetches) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t later = std::min(row + ahead, segments.rows - 1);
          reducer.prefetch_edge(run.lane, static_cast<uint32_t>(segments.position(later)));
          each_pack(node(later), [&](int j, const Lane& lane, uint32_t coming) {
            if (j % kPacksPerLine<T, W> == 0 || j + 1 == kPacks) {
              reducer.prefetch(lane, coming);
            }
          });
          add(row, static_cast<uint32_t>(segments.position(row)));
        }
      } else {
        for (int64_t row = begin; row < end; ++row) {
          add(row, static_cast<uint32_t>(row));
        }
      }
      const int64_t offset = segments.group_offset(0, group) + run.column;
#pragma GCC unroll 12
      for (int j = 0; j < kPacks; ++j) {
        deliver({group, offset + column(j), end - begin}, run.first_pack + j, states[j]);
      }
    });
  }

  // Callers by name can pass any neighbours, so they are clamped.
  [[nodiscard]] uint32_t node(int64_t row) const {
    const auto& params = reducer_->params;
    return std::min(params.neighbours[row], static_cast<uint32_t>(params.nodes - 1));
  }

  const Reducer* reducer_;
  int64_t ahead_;
  bool prefetches_;
  size_t count_ = 0;
  std::array<Run, kMaxPacks> runs_;
};

}  // namespace offgrid::segment::cpu
