// How a task reduces the rows of some groups.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

// Adds several rows at a time, so that a state is loaded and stored once for all of them.
template <class T, class W, class Reducer>
class PlainRows {
 public:
  using State = typename Reducer::State;

  PlainRows(const Reducer& reducer, int64_t slice, const Packs<W>& packs)
      : reducer_(&reducer),
        packs_(packs),
        slice_(slice),
        lookahead_(reducer.params.segments, sizeof(T)) {}

  // Calls deliver(Group, pack, state) for each pack of each group.
  template <class Deliver>
  void reduce(const GroupSpan& span, const Deliver& deliver) const {
    const Segments& segments = reducer_->params.segments;
    span.for_each(segments, [&](int64_t group, int64_t begin, int64_t end) {
      std::array<State, kMaxPacks> states;
      if (packs_.count == 1 && segments.order != nullptr) {
        reduce_in_registers<1>(begin, end, states.data());
      } else if (W::kLanes < 8 && packs_.count == 2) {
        reduce_in_registers<2>(begin, end, states.data());
      } else {
        reduce_packs(begin, end, states.data());
      }
      const int64_t offset = segments.group_offset(slice_, group);
      for (int64_t pack = 0; pack < packs_.count; ++pack) {
        deliver({group, offset + packs_.column(pack), end - begin}, pack, states[pack]);
      }
    });
  }

 private:
  // The loop is so short that the processor itself runs far enough ahead.
  template <int kPacks>
  void reduce_in_registers(int64_t begin, int64_t end, State* states) const {
    const Segments& segments = reducer_->params.segments;
    const auto input = reducer_->input();
    const int64_t width = kPacks == 1 ? W::kLanes : segments.width;
    const int64_t origin = segments.row_offset(slice_, 0);
    std::array<State, kPacks> own;
    own.front() = own.back() = Reducer::identity();
    for (int64_t row = begin; row < end; ++row) {
      const int64_t position = segments.position(row);
      const int64_t offset = origin + position * width;
      reducer_->add(own.front(), input.load(offset), static_cast<uint32_t>(position));
      if constexpr (kPacks == 2) {
        reducer_->add(own.back(), input.load(offset + width - W::kLanes),
                      static_cast<uint32_t>(position));
      }
    }
    states[0] = own.front();
    states[kPacks - 1] = own.back();
  }

  void reduce_packs(int64_t row, int64_t end, State* states) const {
    constexpr int kBatch = 4;
    std::fill_n(states, packs_.count, Reducer::identity());
    for (; gains_from_batches() && row + kBatch <= end; row += kBatch) {
      add<kBatch>(row, states);
    }
    for (; row < end; ++row) {
      add<1>(row, states);
    }
  }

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
  Lookahead lookahead_;
};

}  // namespace offgrid::segment::cpu
