// How a task reduces some rows of one group.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

// Adds several rows at a time, so that a state is loaded and stored once for all of them.
template <class T, class W, class Reducer>
class PlainRows {
 public:
  using State = typename Reducer::State;

  PlainRows(const Reducer& reducer, int64_t slice, const Packs<W>& packs)
      : reducer_(&reducer), packs_(packs), slice_(slice), lookahead_(reducer.params.segments) {}

  // Calls deliver(pack, state) for the rows [begin, end).
  template <class Deliver>
  void reduce(int64_t /*group*/, int64_t begin, int64_t end, const Deliver& deliver) const {
    constexpr int kBatch = 4;
    std::array<State, kMaxPacks> states;
    std::fill_n(states.data(), packs_.count, Reducer::identity());
    int64_t row = begin;
    for (; gains_from_batches() && row + kBatch <= end; row += kBatch) {
      add<kBatch>(row, states.data());
    }
    for (; row < end; ++row) {
      add<1>(row, states.data());
    }
    for (int64_t pack = 0; pack < packs_.count; ++pack) {
      deliver(pack, states[pack]);
    }
  }

 private:
  // Long rows in their own order arrive faster as one stream than side by side. That outweighs
  // storing the states more often, unless they are far larger than the rows.
  [[nodiscard]] bool gains_from_batches() const {
    constexpr int64_t kLongRowBytes = 512;
    constexpr int64_t kPackBytes = W::kLanes * sizeof(T);
    return sizeof(State) > 2 * kPackBytes || reducer_->params.segments.order != nullptr ||
           packs_.count * kPackBytes < kLongRowBytes;
  }

  template <int kRows>
  void add(int64_t first, State* states) const {
    const Segments& segments = reducer_->params.segments;
    const auto input = reducer_->input();
    // A single narrow pack would ask for the same line many times over.
    const bool prefetches = segments.order != nullptr || packs_.count > 1;
    std::array<int64_t, kRows> positions;
    std::array<int64_t, kRows> ahead;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      positions[i] = segments.position(first + i);
      ahead[i] = lookahead_.offset(segments, slice_, first + i);
    }
    for (int64_t pack = 0; pack < packs_.count; ++pack) {
      if (prefetches && pack % kPacksPerLine<T, W> == 0) {
#pragma GCC unroll 4
        for (const int64_t offset : ahead) {
          input.prefetch(offset + packs_.column(pack));
        }
      }
      State state = states[pack];
#pragma GCC unroll 4
      for (const int64_t position : positions) {
        reducer_->add(state,
                      input.load(segments.row_offset(slice_, position) + packs_.column(pack)),
                      static_cast<uint32_t>(position));
      }
      states[pack] = state;
    }
  }

  const Reducer* reducer_;
  Packs<W> packs_;
  int64_t slice_;
  Lookahead<T> lookahead_;
};

// A run of neighbouring packs keeps its states in registers over all of a group's edges, and shares
// each edge's weight and address.
template <class T, class W, class Reducer>
class EdgeRows {
 public:
  EdgeRows(const Reducer& reducer, int64_t /*slice*/, const Packs<W>& packs)
      : reducer_(&reducer),
        ahead_(std::clamp<int64_t>(kBytesAhead / (packs.count * W::kLanes * sizeof(T)), 4, 24)),
        prefetches_(reducer.params.nodes * reducer.params.segments.width * int64_t{sizeof(T)} >
                        kCachedBytes ||
                    reducer.params.segments.order != nullptr) {
    for (int64_t pack = 0; pack < packs.count; ++pack) {
      const auto lane = reducer.lane(packs.column(pack));
      if (count_ == 0 || runs_[count_ - 1].packs == kMaxRun ||
          runs_[count_ - 1].lane.head != lane.head) {
        runs_[count_++] = {.lane = lane, .first_pack = pack, .packs = 0, .last_column = 0};
      }
      Run& run = runs_[count_ - 1];
      ++run.packs;
      run.last_column = packs.column(pack) - packs.column(run.first_pack);
    }
  }

  // Calls deliver(pack, state) for the rows [begin, end) of `group`.
  template <class Deliver>
  void reduce(int64_t group, int64_t begin, int64_t end, const Deliver& deliver) const {
    for (const Run& run : std::span(runs_).first(count_)) {
      [&]<int... kLess>(std::integer_sequence<int, kLess...>) {
        static_cast<void>(((run.packs == kMaxRun - kLess &&
                            (reduce_run<kMaxRun - kLess>(run, group, begin, end, deliver), true)) ||
                           ...));
      }(std::make_integer_sequence<int, kMaxRun>());
    }
  }

 private:
  using State = typename Reducer::State;
  static constexpr int64_t kBytesAhead = 8192;
  static constexpr int64_t kCachedBytes = 1 << 18;
  static constexpr int kMaxAvx2Run = Reducer::kIsLight ? 8 : 4;
  static constexpr int kMaxRun = kNeedsAvx2<W, T> ? kMaxAvx2Run : 3;

  struct Run {
    typename Reducer::Lane lane;
    int64_t first_pack;
    int packs;
    int64_t last_column;  // from the first; a row's last pack may have been moved back
  };

  template <int kPacks, class Deliver>
  void reduce_run(const Run& run, int64_t group, int64_t begin, int64_t end,
                  const Deliver& deliver) const {
    const Segments& segments = reducer_->params.segments;
    std::array<typename Reducer::Lane, kPacks> lanes;
    std::array<State, kPacks> states;
#pragma GCC unroll 8
    for (int j = 0; j < kPacks; ++j) {
      lanes[j] = run.lane;
      lanes[j].x += j + 1 < kPacks ? j * W::kLanes : run.last_column;
      states[j] = reducer_->open(lanes[j], group);
    }
    const auto add_rows = [&](auto prefetches, const auto& position) {
      for (int64_t row = begin; row < end; ++row) {
        if constexpr (prefetches) {
          const int64_t later = std::min(row + ahead_, segments.rows - 1);
          reducer_->prefetch_edge(lanes[0], static_cast<uint32_t>(position(later)));
          const uint32_t coming = node(later);
#pragma GCC unroll 8
          for (int j = 0; j < kPacks; ++j) {
            if (j % kPacksPerLine<T, W> == 0 || (j + 1 == kPacks && kPacks < kMaxRun)) {
              reducer_->prefetch(lanes[j], coming);
            }
          }
        }
        const auto edge = static_cast<uint32_t>(position(row));
        const uint32_t neighbour = node(row);
#pragma GCC unroll 8
        for (int j = 0; j < kPacks; ++j) {
          auto loaded = reducer_->load(lanes[j], neighbour, edge);
          reducer_->complete(loaded, lanes[j], neighbour, edge);
          reducer_->add(states[j], loaded, edge);
        }
      }
    };
    if (!Reducer::kIsLight || prefetches_) {
      add_rows(std::true_type{}, [&](int64_t row) { return segments.position(row); });
    } else {
      add_rows(std::false_type{}, [](int64_t row) { return row; });
    }
#pragma GCC unroll 8
    for (int j = 0; j < kPacks; ++j) {
      deliver(run.first_pack + j, states[j]);
    }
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
  std::array<Run, kMaxPacks> runs_{};
};

}  // namespace offgrid::segment::cpu
