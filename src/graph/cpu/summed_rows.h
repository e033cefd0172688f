// How a task sums the weighted edges of some groups. An edge costs one multiply-add for each pack,
// so every other instruction in the loop shows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "graph/reducers.h"
#include "segment/cpu/edge_rows.h"

namespace offgrid::graph::cpu {

template <class T, class W>
class SummedRows {
 public:
  using Reducer = WeightedSum<T, W>;

  SummedRows(const Reducer& reducer, int64_t /*slice*/, const segment::cpu::Packs<W>& packs)
      : reducer_(&reducer), runs_(reducer, packs) {}

  // Calls deliver(Group, pack, sum) for each pack of each group.
  template <class Deliver>
  void reduce(const segment::cpu::GroupSpan& span, const Deliver& deliver) const {
    runs_.for_each([&]<int kPacks>(const Run& run) {
      // A function of its own has the registers to itself.
      segment::cpu::compiled_for<W>([&] { sum_run<kPacks>(run, span, deliver); });
    });
  }

 private:
  using A = kernel::Accumulator<T>;
  using Values = typename Reducer::Values;
  using Sum = typename Reducer::State;
  static constexpr int kMaxWideRun = sizeof(Sum) == 64 ? 16 : 12;  // of 32 or 16 registers
  static constexpr int kMaxRun = sizeof(Sum) >= 32 ? kMaxWideRun : 3;
  static constexpr int64_t kLongGroup = 32;
  using Runs = segment::cpu::PackRuns<T, W, Reducer, kMaxRun>;
  using Run = typename Runs::Run;

  // Over short rows, the processor itself runs far enough ahead to hide the L3 cache.
  [[nodiscard]] bool waits_for_rows() const {
    const GatherParams& p = reducer_->params;
    const int64_t row_bytes = p.segments.width * int64_t{sizeof(T)};
    return p.nodes * row_bytes > (row_bytes > 2 * segment::cpu::kCacheLine ? 1 << 20 : 1 << 23);
  }

  // All is copied first, so that no store can be thought to change it.
  template <int kPacks, class Deliver>
  void sum_run(const Run run, const segment::cpu::GroupSpan span, const Deliver deliver) const {
    static constexpr A kOne = 1;
    const GatherParams p = reducer_->params;
    const A* weights = p.weight != nullptr ? run.lane.weight : &kOne;
    const int64_t weight_stride = p.weight != nullptr ? p.heads : 0;
    const int64_t ahead = runs_.rows_ahead();
    // Callers by name can pass any neighbours, so they are clamped.
    const auto source = [&](int64_t row) {
      return run.lane.x +
             std::min(p.neighbours[row], static_cast<uint32_t>(p.nodes - 1)) * p.segments.width;
    };
    const auto add = [&](std::array<Sum, kPacks>& sums, int64_t row, int64_t edge) {
      const T* x = source(row);
      const Sum weight = Values::splat(weights[edge * weight_stride]);
#pragma GCC unroll 16
      for (int j = 0; j < kPacks; ++j) {
        sums[j] += Values::load(x, run.template column_of<kPacks>(j)) * weight;
      }
    };
    const auto prefetch = [&](int64_t row) {
#pragma GCC unroll 16
      for (int j = 0; j < kPacks; ++j) {
        if (j % segment::cpu::kPacksPerLine<T, W> == 0 || j + 1 == kPacks) {
          kernel::prefetch(source(row) + run.template column_of<kPacks>(j));
        }
      }
    };
    // Few packs would wait for their own last addition, so their edges alternate between two sums.
    constexpr bool kAlternates = kPacks <= 3;
    const auto sum_group = [&](int64_t row, int64_t end, const auto& step) {
      std::array<Sum, kPacks> sums{};
      std::array<Sum, kPacks> others{};
      if (kAlternates && end - row >= kLongGroup) {
        for (; row + 1 < end; row += 2) {
          step(sums, row);
          step(others, row + 1);
        }
#pragma GCC unroll 16
        for (int j = 0; j < kPacks; ++j) {
          sums[j] += others[j];
        }
      }
      for (; row < end; ++row) {
        step(sums, row);
      }
      return sums;
    };
    const auto each_group = [&](const auto& step) {
      span.for_each(p.segments, [&](int64_t group, int64_t begin, int64_t end) {
        const std::array<Sum, kPacks> sums = sum_group(begin, end, step);
        const int64_t offset = p.segments.group_offset(0, group) + run.column;
#pragma GCC unroll 16
        for (int j = 0; j < kPacks; ++j) {
          deliver({group, offset + run.template column_of<kPacks>(j), end - begin},
                  run.first_pack + j, sums[j]);
        }
      });
    };
    const auto later = [&](int64_t row) { return std::min(row + ahead, p.segments.rows - 1); };
    if (p.segments.order != nullptr && p.weight != nullptr) {
      each_group([&](std::array<Sum, kPacks>& sums, int64_t row) {
        kernel::prefetch(weights + p.segments.position(later(row)) * weight_stride);
        prefetch(later(row));
        add(sums, row, p.segments.position(row));
      });
    } else if (waits_for_rows()) {
      each_group([&](std::array<Sum, kPacks>& sums, int64_t row) {
        prefetch(later(row));
        add(sums, row, row);
      });
    } else {
      each_group([&](std::array<Sum, kPacks>& sums, int64_t row) { add(sums, row, row); });
    }
  }

  const Reducer* reducer_;
  Runs runs_;
};

}  // namespace offgrid::graph::cpu
