// The tiles of the other side that some owned tokens see, in order. Every warp of a block walks the
// layout's bits for itself, so the walk needs no shared memory and no barrier.
#pragma once

#include <cstdint>

#include "attention/rules.h"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

struct Tile {
  int query_head;
  int first_token;
  uint32_t visible;  // a bit for each token; none once the walk has ended
};

template <bool kOwnsKeys>
class Walk {
 public:
  // `head` is the owned side's.
  __device__ Walk(const AttentionParams& p, int sample, int head, int first_own, int own_count)
      : p_(p),
        sample_(sample),
        block_bits_(lowest_bit(p.block_size)),
        own_block_(first_own >> block_bits_) {
    const int group = kOwnsKeys ? p.queries.heads / p.keys.heads : 1;
    head_ = head * group;
    end_head_ = head_ + group;
    words_ = static_cast<int>(tiles_in((other().length + p.block_size - 1) >> block_bits_));
    const int lead = p.keys.length - p.queries.length;
    // With `causal`, the first query or the last key that counts.
    edge_ = kOwnsKeys ? first_own - lead : first_own + own_count - 1 + lead;
    load_words();
  }

  __device__ __forceinline__ Tile next() {
    while (true) {
      uint32_t listed = kWholeWarp;
      if (tiles_left_ == 0) {
        if (bits_ == 0 && !next_word()) {
          return {0, 0, 0};
        }
        int bit = lowest_bit(bits_);
        bits_ &= bits_ - 1;
        if (p_.block_size < kTile) {
          // Two blocks of 16 share a tile.
          listed = bit % 2 == 1 ? 0xffff0000U : 0xffffU | (bits_ >> bit & 2U) / 2 * 0xffff0000U;
          bit &= ~1;
          bits_ &= ~(2U << bit);
        }
        token_ = (first_block_ + bit) << block_bits_;
        tiles_left_ = kernel::max(p_.block_size / kTile, 1);
      }
      const int token = token_;
      token_ += kTile;
      --tiles_left_;
      if (other().mask != nullptr || token + kTile > other().length) {
        listed &= ballot(other().is_real(sample_, token + lane_id()));
      }
      if (listed != 0 && !(p_.causal && (kOwnsKeys ? token + kTile <= edge_ : token > edge_))) {
        return {head_, token, listed};
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const Side& other() const {
    return kOwnsKeys ? p_.queries : p_.keys;
  }

  // Each lane holds one word of the row.
  __device__ __forceinline__ void load_words() {
    const int word = first_word_ + lane_id();
    word_ = word < words_ ? __ldg(layout_row(p_, sample_, head_, own_block_, words_) + word) : 0;
    pending_ = ballot(word_ != 0);
  }

  __device__ __forceinline__ bool next_word() {
    while (pending_ == 0) {
      first_word_ += kWarpSize;
      if (first_word_ >= words_) {
        if (head_ + 1 >= end_head_) {
          return false;
        }
        ++head_;
        first_word_ = 0;
      }
      load_words();
    }
    bits_ = __shfl_sync(kWholeWarp, word_, lowest_bit(pending_));
    first_block_ = (first_word_ + lowest_bit(pending_)) * kTile;
    pending_ &= pending_ - 1;
    return true;
  }

  const AttentionParams& p_;
  int sample_;
  int block_bits_;
  int own_block_;
  int head_;
  int end_head_;
  int words_;
  int edge_;
  int first_word_ = 0;
  uint32_t word_ = 0;
  uint32_t pending_ = 0;  // the lanes whose words are still to come
  uint32_t bits_ = 0;     // what is left of the current word
  int first_block_ = 0;
  int token_ = 0;
  int tiles_left_ = 0;  // of the current block
};

}  // namespace offgrid::attention
