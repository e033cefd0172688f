// Reduction over an unsorted index, for results that stay in cache. Each task folds a range of rows
// into its own copy of the states; a second pass merges the copies in order. Threads that this
// leaves idle share the groups of each copy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel/context.h"
#include "segment/cpu/tiles.h"

namespace offgrid::segment::cpu {

template <class T, class W, class Reducer>
class IndexedReduction {
 public:
  IndexedReduction(const Reducer& reducer, const kernel::CpuContext& context)
      : reducer_(reducer),
        faults_(context.faults),
        packs_(Packs<W>::whole_row(segments().width)),
        parts_(part_count(segments())),
        shares_(share_count()),
        states_(context.scratch->take<State>(tasks() * segments().groups * packs_.count)),
        counts_(reducer.needs_count() ? context.scratch->take<int64_t>(tasks() * segments().groups)
                                      : nullptr) {}

  void run() const {
    const int64_t work = segments().rows * segments().width / parts_;
    run_tasks<W>(tasks() * shares_, work / shares_, [this](int64_t task) {
      specialize(reducer_, packs_, [&](const Reducer& reducer, const Packs<W>& packs) {
        fold_rows(reducer, task / shares_, task % shares_, packs);
      });
    });
    const int64_t block = kernel::ceil_div(kGrainElements, parts_ * segments().width);
    const int64_t blocks = kernel::ceil_div(segments().groups, block);
    const int64_t elements = std::min(block, segments().groups) * parts_ * segments().width;
    run_tasks<W>(segments().slices * blocks, elements, [&](int64_t task) {
      specialize(reducer_, packs_, [&](const Reducer& reducer, const Packs<W>& packs) {
        const int64_t first = task % blocks * block;
        for (int64_t group = first; group < std::min(first + block, segments().groups); ++group) {
          finish_group(reducer, task / blocks, group, packs);
        }
      });
    });
  }

 private:
  using State = typename Reducer::State;
  static constexpr int64_t kRowsAhead = 24;

  // Another copy pays only if it takes several rows for each state.
  static int64_t part_count(const Segments& segments) {
    const int64_t least_rows = std::max(4 * segments.groups, kGrainElements / segments.width + 1);
    const auto threads = kernel::ceil_div<int64_t>(kernel::cpu::thread_count(), segments.slices);
    return std::clamp<int64_t>(segments.rows / least_rows, 1, threads);
  }

  // Each share reads the whole index, and mispredicts which rows are its own.
  [[nodiscard]] int64_t share_count() const {
    constexpr int64_t kPacksPerShare = 8;
    return std::clamp<int64_t>(packs_.count / kPacksPerShare, 1,
                               std::max<int64_t>(kernel::cpu::thread_count() / tasks(), 1));
  }

  [[nodiscard]] const Segments& segments() const { return reducer_.params.segments; }
  [[nodiscard]] int64_t tasks() const { return segments().slices * parts_; }

  void fold_rows(const Reducer& reducer, int64_t task, int64_t share, const Packs<W>& packs) const {
    const Segments& local = reducer.params.segments;
    const auto input = reducer.input();
    State* states = states_ + task * local.groups * packs.count;
    int64_t* counts = counts_ == nullptr ? nullptr : counts_ + task * local.groups;
    const int64_t first = local.groups * share / shares_;
    const int64_t owned = local.groups * (share + 1) / shares_ - first;
    std::fill_n(states + first * packs.count, owned * packs.count, Reducer::identity());
    if (counts != nullptr) {
      std::fill_n(counts + first, owned, 0);
    }

    const int64_t part_rows = kernel::ceil_div(local.rows, parts_);
    const int64_t slice = task / parts_;
    const int64_t begin = task % parts_ * part_rows;
    const int64_t end = std::min(begin + part_rows, local.rows);
    // Over single packs in the L2 cache, the processor itself runs far enough ahead.
    const bool prefetches = packs.count > 1 || local.groups * sizeof(State) > (1 << 19);
    // The loop is so short that each test left inside it shows.
    kernel::visit_integer(local.index.is_int64, [&](auto key) {
      const auto* keys = static_cast<const decltype(key)*>(local.index.data);
      int64_t row = begin;
      if (!prefetches && counts == nullptr) {  // so there is one pack, and one share
        for (; row < end && kernel::in_range(keys[row], local.groups); ++row) {
          reducer.add(states[keys[row]], input.load(local.row_offset(slice, row)),
                      static_cast<uint32_t>(row));
        }
      }
      for (; row < end && local.check_group(row, keys[row], faults_); ++row) {
        const int64_t group = keys[row];
        if (packs.count > 1 && !kernel::in_range(group - first, owned)) {
          continue;
        }
        if (prefetches) {
          const auto soon = static_cast<uint64_t>(keys[std::min(row + kRowsAhead, end - 1)]);
          kernel::prefetch(states +
                           (first + std::min<uint64_t>(soon - first, owned)) * packs.count);
        }
        const int64_t offset = local.row_offset(slice, row);
        packs.for_each([&](int64_t pack, int64_t column) {
          reducer.add(states[group * packs.count + pack], input.load(offset + column),
                      static_cast<uint32_t>(row));
        });
        if (counts != nullptr) {
          ++counts[group];
        }
      }
    });
  }

  void finish_group(const Reducer& reducer, int64_t slice, int64_t group,
                    const Packs<W>& packs) const {
    const Segments& local = reducer.params.segments;
    const int64_t first = slice * parts_ * local.groups + group;
    int64_t count = counts_ == nullptr ? 1 : 0;
    for (int64_t part = 0; counts_ != nullptr && part < parts_; ++part) {
      count += counts_[first + part * local.groups];
    }
    for (int64_t pack = 0; pack < packs.count; ++pack) {
      State state = states_[first * packs.count + pack];
      for (int64_t part = 1; part < parts_; ++part) {
        const int64_t copy = first + part * local.groups;
        state = Reducer::merge(state, states_[copy * packs.count + pack]);
      }
      const int64_t offset = local.group_offset(slice, group) + packs.column(pack);
      reducer.finish(state, {group, offset, count});
    }
  }

  Reducer reducer_;
  kernel::FaultSink faults_;
  Packs<W> packs_;
  int64_t parts_;
  int64_t shares_;
  State* states_;
  int64_t* counts_;
};

}  // namespace offgrid::segment::cpu
