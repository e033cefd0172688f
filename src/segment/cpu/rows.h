// How a task adds rows to the states of its packs: several rows at a time, so that a state is
// loaded and stored once for all of them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

template <class T, class W, class Reducer>
class PlainRows {
 public:
  using State = typename Reducer::State;

  PlainRows(const Reducer& reducer, int64_t slice, const Packs<W>& packs)
      : reducer_(&reducer), packs_(packs), slice_(slice), lookahead_(reducer.params.segments) {}

  // Long rows in their own order arrive faster as one stream than side by side. That outweighs
  // storing the states more often, unless they are far larger than the rows.
  [[nodiscard]] bool gains_from_batches() const {
    constexpr int64_t kLongRowBytes = 512;
    constexpr int64_t kPackBytes = W::kLanes * sizeof(T);
    return sizeof(State) > 2 * kPackBytes || reducer_->params.segments.order != nullptr ||
           packs_.count * kPackBytes < kLongRowBytes;
  }

  void open(int64_t /*group*/, State* states) const {
    std::fill_n(states, packs_.count, Reducer::identity());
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

 private:
  const Reducer* reducer_;
  Packs<W> packs_;
  int64_t slice_;
  Lookahead<T> lookahead_;
};

template <class T, class W, class Reducer>
class EdgeRows {
 public:
  using State = typename Reducer::State;

  EdgeRows(const Reducer& reducer, int64_t /*slice*/, const Packs<W>& packs)
      : reducer_(&reducer),
        packs_(packs.count),
        ahead_(std::clamp<int64_t>(kBytesAhead / (packs.count * W::kLanes * sizeof(T)), 4, 24)) {
    for (int64_t pack = 0; pack < packs_; ++pack) {
      lanes_[pack] = reducer.lane(packs.column(pack));
    }
    while (starts_run(packs_in_runs_)) {
      packs_in_runs_ += kRun;
    }
  }

  static constexpr bool gains_from_batches() { return true; }

  void open(int64_t group, State* states) const {
    for (int64_t pack = 0; pack < packs_; ++pack) {
      states[pack] = reducer_->open(lanes_[pack], group);
    }
  }

  template <int kRows>
  void add(int64_t first, State* __restrict states) const {
    const Segments& segments = reducer_->params.segments;
    std::array<uint32_t, kRows> edges;
    std::array<uint32_t, kRows> nodes;
    std::array<uint32_t, kRows> coming;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const int64_t later = std::min(first + i + ahead_, segments.rows - 1);
      edges[i] = static_cast<uint32_t>(segments.position(first + i));
      nodes[i] = node(first + i);
      coming[i] = node(later);
      reducer_->prefetch_edge(lanes_[0], static_cast<uint32_t>(segments.position(later)));
    }
    const auto add_packs = [&]<int kCount>(int64_t pack) {
      std::array<typename Reducer::Lane, kCount> lanes;
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        lanes[j] = lanes_[pack];
        lanes[j].x += j * W::kLanes;
      }
      // Local states cannot alias the weights, so each edge's is read once.
      std::array<State, kCount> own;
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        own[j] = states[pack + j];
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kCount; ++j) {
          if ((kCount > 1 ? j : pack) % kPacksPerLine<T, W> == 0) {
            reducer_->prefetch(lanes[j], coming[i]);
          }
          auto row = reducer_->load(lanes[j], nodes[i], edges[i]);
          reducer_->complete(row, lanes[j], nodes[i], edges[i]);
          reducer_->add(own[j], row, edges[i]);
        }
      }
#pragma GCC unroll 4
      for (int j = 0; j < kCount; ++j) {
        states[pack + j] = own[j];
      }
    };
    int64_t pack = 0;
    if constexpr (kNeedsAvx2<W, T>) {
      for (; pack < packs_in_runs_; pack += kRun) {
        add_packs.template operator()<kRun>(pack);
      }
    }
    for (; pack < packs_; ++pack) {
      add_packs.template operator()<1>(pack);
    }
  }

 private:
  static constexpr int64_t kBytesAhead = 8192;
  // Neighbouring packs of one head share their weights and the arithmetic of their addresses.
  static constexpr int kRun = 4;

  [[nodiscard]] bool starts_run(int64_t pack) const {
    const int64_t last = pack + kRun - 1;
    return last < packs_ && lanes_[last].head == lanes_[pack].head &&
           lanes_[last].x == lanes_[pack].x + (kRun - 1) * W::kLanes;
  }

  // Callers by name can pass any neighbours, so they are clamped.
  [[nodiscard]] uint32_t node(int64_t row) const {
    const auto& params = reducer_->params;
    return std::min(params.neighbours[row], static_cast<uint32_t>(params.nodes - 1));
  }

  const Reducer* reducer_;
  int64_t packs_;
  int64_t packs_in_runs_ = 0;
  int64_t ahead_;
  std::array<typename Reducer::Lane, kMaxPacks> lanes_{};
};

}  // namespace offgrid::segment::cpu
