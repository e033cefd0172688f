// The score, mask and dropout policies, applied to a warp's accumulator. Its rows are the warp's 16
// resident tokens, and its columns the tokens of kTiles streamed tiles.
#pragma once

#include <cstdint>

#include "attention/core/cuda/block/block_iterator.cuh"
#include "attention/core/cuda/softmax.cuh"

namespace offgrid::attention {

// Sets the dot products of pairs that do not count to -infinity. Returns the positive unit that
// makes them scores in base 2, which costs nothing as a part of the exponent's multiply-add.
template <class Params, int kTiles>
__device__ __forceinline__ float modify_and_mask(AccTile<kTiles * kTile>& s, const Params& params,
                                                 const WorkTile& work,
                                                 const StreamedTiles<kTiles>& tiles) {
  using Role = Roles<Params>;
  float unit = params.score_mod.score(1.0F, kLog2OfE);
  if (unit < kMinUnit) {
    s.scale_rows({unit, unit});
    unit = 1;
  }

  const TokenRange rows{work.first_of_warp(), work.first_of_warp() + kMmaM - 1};
  bool needs_mask = false;
#pragma unroll
  for (const StreamedTile& tile : tiles.tile) {
    needs_mask |= tile.visible != kAllTokens ||
                  Role::hides_any(params, rows, {tile.first_token, tile.first_token + kTile - 1});
  }
  if (!needs_mask) {
    return unit;
  }
  constexpr int kAccTiles = kTile / kMmaN;  // under one streamed tile
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // The lane's first column comes to bit 0, so each test below is of a constant bit.
      const uint32_t visible =
          (tiles.tile[t].visible &
           Role::visible_columns(params, work.token_of_lane(half), tiles.tile[t].first_token)) >>
          AccIndex{0, 0}.column();
#pragma unroll
      for (int j = 0; j < 2 * kAccTiles; ++j) {
        float& score = s[{t * kAccTiles + j / 2, 2 * half + j % 2}];
        score = (visible >> (j / 2 * kMmaN + j % 2) & 1U) != 0 ? score : -kInfinity;
      }
    }
  }
  return unit;
}

// Which of a lane's pairs dropout keeps in one step. Draw them before the products, while the
// registers of S are free.
template <class Params, int kTiles>
class KeepMask {
 public:
  __device__ __forceinline__ KeepMask(const Params& params, const WorkTile& work,
                                      const StreamedTiles<kTiles>& tiles)
      : dropout_(params.dropout) {
    static_assert(kTiles <= 2);
    using Role = Roles<Params>;
    if (!dropout_.is_on()) {
      return;
    }
    const Philox philox(dropout_);
    // A Philox patch is the lane's two rows, in two columns that are 8 apart. A tile has four.
#pragma unroll 1
    for (int i = 0; i < 4 * kTiles; ++i) {
      const StreamedTile tile =
          i < 4 ? StreamedTile{tiles.tile[0]} : StreamedTile{tiles.tile[kTiles - 1]};
      const int acc_tile = i / 2 * 2;  // the patch spans this one and the next
      const int parity = i % 2;        // of its columns
      const int row = work.token_of_lane(0);
      const int column = tile.first_token + AccIndex{acc_tile % 4, parity}.column();
      const auto patch = philox.patch(params.queries.head_index(work.sample, tile.query_head),
                                      Role::of_query(row, column), Role::of_key(row, column));
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int row_half = corner % 2;
        const int column_half = corner / 2;
        const bool keeps = philox.keeps(patch, Role::of_query(row_half, column_half),
                                        Role::of_key(row_half, column_half));
        bits_ |= (keeps ? 1U : 0U) << bit_of({acc_tile + column_half, 2 * row_half + parity});
      }
    }
  }

  // Multiplies by Z, which is 1 / (1 - probability) for a pair that is kept, and else 0.
  __device__ __forceinline__ void apply(AccTile<kTiles * kTile>& values) const {
    if (dropout_.is_on()) {
      const auto factor = dropout_.factor<float>();
      values.for_each_index(
          [&](AccIndex i) { values[i] *= (bits_ >> bit_of(i) & 1U) != 0 ? factor : 0; });
    }
  }

 private:
  static __device__ __forceinline__ int bit_of(AccIndex i) { return i.tile * 4 + i.element; }

  const Dropout& dropout_;
  uint32_t bits_ = 0;
};

}  // namespace offgrid::attention
