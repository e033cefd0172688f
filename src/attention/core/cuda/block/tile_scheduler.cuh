// Which resident tokens each thread block takes.
//
// Blocks go head by head, so that a head's streamed tokens stay in the L2 cache. But global tokens
// make a head's first rows far longer than the rest, and a long row that starts late ends alone. So
// the grid begins with a spare block for each of those rows, which takes the row if it is long.
#pragma once

#include <cstdint>

#include "attention/core/roles.h"
#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

// A thread block's share of a pass.
struct WorkTile {
  int sample;
  int head;  // of the resident sequence
  int first_token;
  int first_feature;  // of the results; 0 unless several blocks share the tokens

  [[nodiscard]] __device__ __forceinline__ int first_of_warp() const {
    return first_token + warp_id() * kMmaM;
  }
  // A lane holds two rows of each accumulator.
  [[nodiscard]] __device__ __forceinline__ int token_of_lane(int half) const {
    return first_of_warp() + group_id() + half * 8;
  }
  // The place of the first token's tile in an array of [batch, heads, tiles].
  [[nodiscard]] __device__ __forceinline__ int64_t tile_index(const Sequence& resident) const {
    return resident.head_index(sample, head) * tiles_in(resident.length) + first_token / kTile;
  }
};

template <class Params>
class TileScheduler {
 public:
  TileScheduler(const Params& params, int tokens_per_block) : tokens_(tokens_per_block) {
    constexpr int kLeadingTokens = 256;
    constexpr int kLongRow = 32;  // blocks, at the least
    const bool has_long_rows = Role::streamed(params).length > kLongRow * params.layout.block_size;
    per_head_ = kernel::ceil_div(Role::resident(params).length, tokens_);
    leading_ = has_long_rows ? kernel::min<unsigned>(per_head_, kLeadingTokens / tokens_) : 0;
    spares_ = params.batch * Role::resident(params).heads * leading_;
  }

  [[nodiscard]] int64_t blocks(const Params& params) const {
    return params.batch * Role::resident(params).heads * per_head_ + spares_;
  }

  // Returns false, on all threads, if another block has the work.
  __device__ __forceinline__ bool find(const Params& params, unsigned index, WorkTile& work) const {
    const bool is_spare = index < spares_;
    const unsigned count = is_spare ? leading_ : per_head_;
    const unsigned heads = Role::resident(params).heads;
    const unsigned head = (is_spare ? index : index - spares_) / count;
    const unsigned place = (is_spare ? index : index - spares_) % count;
    work = {static_cast<int>(head / heads), static_cast<int>(head % heads),
            static_cast<int>(place) * tokens_, 0};
    return place >= leading_ || is_spare == is_long(params, work);
  }

 private:
  using Role = Roles<Params>;

  // Whether the row lists over half of its blocks. Its first 32 words stand for the rest.
  static __device__ __forceinline__ bool is_long(const Params& params, const WorkTile& work) {
    const int block_bits = lowest_bit(params.layout.block_size);
    const int columns = ((Role::streamed(params).length - 1) >> block_bits) + 1;
    const auto words = static_cast<int>(words_for(columns));
    const uint32_t* row = params.layout.row(work.sample, work.head * Role::query_heads(params),
                                            work.first_token >> block_bits, words);
    const int listed = warp_sum(lane_id() < words ? __popc(__ldg(row + lane_id())) : 0);
    return 2 * listed > kernel::min(columns, kWordBits * kWarpSize);
  }

  int tokens_;
  unsigned per_head_;
  unsigned leading_;  // the blocks of each head that have a spare one
  unsigned spares_;
};

}  // namespace offgrid::attention
