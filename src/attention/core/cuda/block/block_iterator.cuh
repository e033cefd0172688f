// The iteration policy: the streamed tiles that some resident tokens see, in order. It joins the
// layout with the lengths and the mask. Every warp of a block iterates for itself, so this needs no
// shared memory and no barrier.
#pragma once

#include <cstdint>

#include "attention/core/cuda/block/tile_scheduler.cuh"

namespace offgrid::attention {

constexpr uint32_t kAllTokens = ~0U;

// 32 consecutive tokens of the streamed sequence.
struct StreamedTile {
  int query_head;
  int first_token;
  uint32_t visible;  // a bit for each token that is real and listed
};

// The tiles of one step of a main loop, which are the columns of its scores from left to right.
template <int kCount>
struct StreamedTiles {
  StreamedTile tile[kCount];

  // False after the last step.
  [[nodiscard]] __device__ __forceinline__ bool exist() const {
    return (tile[0].visible | tile[kCount - 1].visible) != 0;
  }
};

// A step is kTiles neighbouring tiles. Two must lie in one block of the layout. A warp that has an
// SM's scheduler to itself waits out every branch, so kBlockIsTile removes those on the block size.
template <class Params, int kTiles = 1, bool kBlockIsTile = false>
class BlockIterator {
  static constexpr int kStepTokens = kTiles * kTile;

 public:
  __device__ BlockIterator(const Params& params, const WorkTile& work, int resident_tokens)
      : params_(params),
        sample_(work.sample),
        rows_{work.first_token, work.first_token + resident_tokens - 1},
        block_bits_(params.layout.block_bits),
        query_head_(work.head * Role::query_heads(params)),
        end_query_head_(query_head_ + Role::query_heads(params)),
        words_(static_cast<int>(words_for(
            (Role::streamed(params).length + params.layout.block_size - 1) >> block_bits_))) {}

  // Before the first `next`. It waits for memory, so loads that need no layout should come first.
  __device__ __forceinline__ void start() { load_words(); }

  __device__ __forceinline__ StreamedTiles<kTiles> next() {
    const Sequence& streamed = Role::streamed(params_);
    while (true) {
      uint32_t listed = kAllTokens;
      if (kBlockIsTile || tokens_left_ <= 0) {
        if (bits_ == 0 && !next_word()) {
          return {};
        }
        listed = next_block();
      }
      const int token = token_;
      token_ += kStepTokens;
      tokens_left_ -= kStepTokens;
      StreamedTiles<kTiles> step;
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        step.tile[t] = {query_head_, token + t * kTile, listed};
      }
      if (streamed.mask != nullptr || token + kStepTokens > streamed.length) {
#pragma unroll
        for (StreamedTile& tile : step.tile) {
          tile.visible &= ballot(streamed.is_real(sample_, tile.first_token + lane_id()));
          // A tile beyond the last has no statistics to load.
          tile.first_token = tile.first_token < streamed.length ? tile.first_token : token;
        }
      }
      if (step.exist() && !Role::hides_all(params_, rows_, {token, token + kStepTokens - 1})) {
        return step;
      }
    }
  }

 private:
  using Role = Roles<Params>;

  // Takes the lowest bit of the current word. Returns the listed tokens of the block's first tile:
  // two blocks of 16 share a tile, and either may be left out.
  __device__ __forceinline__ uint32_t next_block() {
    uint32_t listed = kAllTokens;
    int bit = lowest_bit(bits_);
    bits_ &= bits_ - 1;
    if (kTiles == 1 && !kBlockIsTile && params_.layout.block_size < kTile) {
      constexpr uint32_t kLowHalf = 0xffffU;
      constexpr uint32_t kHighHalf = ~kLowHalf;
      const uint32_t next_bit = (bits_ >> bit & 2U) / 2;
      listed = bit % 2 == 1 ? kHighHalf : kLowHalf | next_bit * kHighHalf;
      bit &= ~1;
      bits_ &= ~(2U << bit);
    }
    token_ = (first_block_ + bit) << block_bits_;
    tokens_left_ = params_.layout.block_size;
    return listed;
  }

  // Each lane holds one word of the layout's row.
  __device__ __forceinline__ void load_words() {
    const int word = first_word_ + lane_id();
    word_ =
        word < words_
            ? __ldg(params_.layout.row(sample_, query_head_, rows_.first >> block_bits_, words_) +
                    word)
            : 0;
    pending_ = ballot(word_ != 0);
  }

  // Moves to the next word that has a bit, in this row or in that of the next query head.
  __device__ __forceinline__ bool next_word() {
    while (pending_ == 0) {
      first_word_ += kWarpSize;
      if (first_word_ >= words_) {
        if (query_head_ + 1 >= end_query_head_) {
          return false;
        }
        ++query_head_;
        first_word_ = 0;
      }
      load_words();
    }
    bits_ = __shfl_sync(kWholeWarp, word_, lowest_bit(pending_));
    first_block_ = (first_word_ + lowest_bit(pending_)) * kWordBits;
    pending_ &= pending_ - 1;
    return true;
  }

  const Params& params_;
  int sample_;
  TokenRange rows_;
  int block_bits_;
  int query_head_;
  int end_query_head_;
  int words_;
  int first_word_ = 0;
  uint32_t word_ = 0;
  uint32_t pending_ = 0;  // the lanes whose words are still to come
  uint32_t bits_ = 0;     // what is left of the current word
  int first_block_ = 0;   // of the current word
  int token_ = 0;
  int tokens_left_ = 0;  // of the current block
};

}  // namespace offgrid::attention
