// Which tokens a block of a fused kernel owns.
//
// Blocks go head by head, so that a head's tokens stay in the cache. But global tokens and MRA-2's
// priors make a head's first rows far longer than the rest, and a long row that starts late ends
// alone. So the grid begins with a spare block for each of those rows, which takes it if it is
// long.
#pragma once

#include <cstdint>

#include "attention/rules.h"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

struct Task {
  int sample;
  int head;
  int first_token;
};

struct TaskGrid {
  static constexpr int kLongRow = 32;  // blocks, at the least

  int owned;  // tokens of a task
  unsigned per_head;
  unsigned leading;  // the tasks of each head that have a spare block
  unsigned spares;

  TaskGrid(const AttentionParams& p, int tokens) : owned(tokens) {
    constexpr int kLeadingTokens = 256;
    const bool owns_keys = p.pass == Pass::kKeyGradient;
    const Side& own = owns_keys ? p.keys : p.queries;
    const bool has_long_rows = (owns_keys ? p.queries : p.keys).length > kLongRow * p.block_size;
    per_head = kernel::ceil_div(own.length, owned);
    leading = has_long_rows ? kernel::min<unsigned>(per_head, kLeadingTokens / owned) : 0;
    spares = p.batch * own.heads * leading;
  }

  [[nodiscard]] int64_t size(const AttentionParams& p) const {
    return p.batch * (p.pass == Pass::kKeyGradient ? p.keys : p.queries).heads * per_head + spares;
  }

  // Returns false, on all threads, if another block has the task.
  template <bool kOwnsKeys>
  __device__ __forceinline__ bool find(const AttentionParams& p, unsigned index, Task& task) const {
    const bool is_spare = index < spares;
    const unsigned count = is_spare ? leading : per_head;
    const unsigned heads = (kOwnsKeys ? p.keys : p.queries).heads;
    const unsigned head = (is_spare ? index : index - spares) / count;
    const unsigned place = (is_spare ? index : index - spares) % count;
    task = {static_cast<int>(head / heads), static_cast<int>(head % heads),
            static_cast<int>(place) * owned};
    if (place >= leading) {
      return true;
    }
    // The row's first words are sample enough.
    const int bits = lowest_bit(p.block_size);
    const int columns = (((kOwnsKeys ? p.queries : p.keys).length - 1) >> bits) + 1;
    const auto words = static_cast<int>(tiles_in(columns));
    const uint32_t* row =
        layout_row(p, task.sample, kOwnsKeys ? task.head * (p.queries.heads / heads) : task.head,
                   task.first_token >> bits, words);
    const int lane = lane_id();
    const int listed = warp_sum(lane < words ? __popc(__ldg(row + lane)) : 0);
    return is_spare == (2 * listed > kernel::min(columns, kTile * kWarpSize));
  }
};

}  // namespace offgrid::attention
