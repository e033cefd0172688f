// How a task reduces the edges of some groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

// A run of neighbouring packs within one head keeps its states in registers over all of a group's
// edges, and shares each edge's weight and address.
template <class T, class W, class Reducer, int kMaxRun>
class PackRuns {
 public:
  struct Run {
    typename Reducer::Lane lane;
    int64_t first_pack;
    int packs;
    int64_t column;
    int64_t last_column;  // from the first; a row's last pack may have been moved back

    // Of pack j, from the first.
    template <int kPacks>
    [[nodiscard]] int64_t column_of(int j) const {
      return j == 0 || j + 1 < kPacks ? j * W::kLanes : last_column;
    }
  };

  PackRuns(const Reducer& reducer, const Packs<W>& packs) {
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

  // Calls body<run.packs>(run) for each run.
  template <class Body>
  void for_each(const Body& body) const {
    for (const Run& run : std::span(runs_).first(count_)) {
      [&]<int... kLess>(std::integer_sequence<int, kLess...>) {
        static_cast<void>(((run.packs == kMaxRun - kLess &&
                            (body.template operator()<kMaxRun - kLess>(run), true)) ||
                           ...));
      }(std::make_integer_sequence<int, kMaxRun>());
    }
  }

  // How far ahead to prefetch.
  [[nodiscard]] int64_t rows_ahead() const {
    constexpr int64_t kBytesAhead = 4096;
    return std::clamp<int64_t>(kBytesAhead / (runs_[0].packs * W::kLanes * sizeof(T)), 4, 24);
  }

 private:
  size_t count_ = 0;
  std::array<Run, kMaxPacks> runs_;
};

template <class T, class W, class Reducer>
class EdgeRows {
 public:
  EdgeRows(const Reducer& reducer, int64_t /*slice*/, const Packs<W>& packs)
      : reducer_(&reducer), runs_(reducer, packs) {}

  // Calls deliver(Group, pack, state) for each pack of each group.
  template <class Deliver>
  void reduce(const GroupSpan& span, const Deliver& deliver) const {
    runs_.for_each([&]<int kPacks>(const Run& run) { reduce_run<kPacks>(run, span, deliver); });
  }

 private:
  using State = typename Reducer::State;
  using Lane = typename Reducer::Lane;
  using Runs = PackRuns<T, W, Reducer, W::kLanes * sizeof(kernel::Accumulator<T>) == 32 ? 4 : 3>;
  using Run = typename Runs::Run;

  // `run` is a copy, which no store can be thought to change.
  template <int kPacks, class Deliver>
  void reduce_run(const Run run, const GroupSpan span, const Deliver& deliver) const {
    const Reducer& reducer = *reducer_;
    const Segments& segments = reducer.params.segments;
    const int64_t ahead = runs_.rows_ahead();
    const auto each_pack = [&](const auto& body) {
#pragma GCC unroll 4
      for (int j = 0; j < kPacks; ++j) {
        Lane lane = run.lane;
        lane.x += run.template column_of<kPacks>(j);
        body(j, lane);
      }
    };
    span.for_each(segments, [&](int64_t group, int64_t begin, int64_t end) {
      std::array<State, kPacks> states;
      each_pack([&](int j, const Lane& lane) { states[j] = reducer.open(lane, group); });
      for (int64_t row = begin; row < end; ++row) {
        const int64_t later = std::min(row + ahead, segments.rows - 1);
        reducer.prefetch_edge(run.lane, static_cast<uint32_t>(segments.position(later)));
        each_pack([&, coming = node(later)](int j, const Lane& lane) {
          if (j % kPacksPerLine<T, W> == 0 || j + 1 == kPacks) {
            reducer.prefetch(lane, coming);
          }
        });
        const auto edge = static_cast<uint32_t>(segments.position(row));
        each_pack([&, neighbour = node(row)](int j, const Lane& lane) {
          auto loaded = reducer.load(lane, neighbour, edge);
          reducer.complete(loaded, lane, neighbour, edge);
          reducer.add(states[j], loaded, edge);
        });
      }
      const int64_t offset = segments.group_offset(0, group) + run.column;
      each_pack([&](int j, const Lane& /*lane*/) {
        deliver({group, offset + run.template column_of<kPacks>(j), end - begin},
                run.first_pack + j, states[j]);
      });
    });
  }

  // Callers by name can pass any neighbours, so they are clamped.
  [[nodiscard]] uint32_t node(int64_t row) const {
    const auto& params = reducer_->params;
    return std::min(params.neighbours[row], static_cast<uint32_t>(params.nodes - 1));
  }

  const Reducer* reducer_;
  Runs runs_;
};

}  // namespace offgrid::segment::cpu
