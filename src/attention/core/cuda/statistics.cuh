// Small sums over whole tiles of tokens, and the first of them: the backward passes' statistics. A
// warp owns one tile. 8 lanes read a token's features, 8 at a time, so the warp reads 4 tokens at
// once.
#pragma once

#include <cstdint>

#include "attention/core/kernels.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;
using Vec8 = Unrolled<kVec8>;

constexpr int kTileWarps = 4;
constexpr int kTokenLanes = 8;
constexpr int kRounds = kTile * kTokenLanes / kWarpSize;

// The last tiles go first. The cache then holds what the fused kernel before left at its end, and
// is left with what the next one starts on.
struct WarpTile {
  __device__ WarpTile(int heads, int length, unsigned blocks_per_tile = 1) {
    const auto tiles = static_cast<unsigned>(tiles_in(length));
    tile = (gridDim.x - 1 - blockIdx.x) / blocks_per_tile * kTileWarps + warp_id();
    sample = tile / tiles / heads;
    head = tile / tiles % heads;
    first_token = static_cast<int>(tile % tiles * kTile);
  }

  // Within the tile.
  static __device__ __forceinline__ int token(int round) {
    return round * (kWarpSize / kTokenLanes) + lane_id() / kTokenLanes;
  }
  static __device__ __forceinline__ int first_feature() { return lane_id() % kTokenLanes * kVec8; }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vec8::Raw<T> fetch(const Tokens& tokens, int round,
                                                              int feature, uint32_t real) const {
    return (real >> token(round) & 1U) != 0
               ? Vec8::fetch(tokens.at<const T>(sample, head, first_token + token(round)) + feature)
               : Vec8::Raw<T>{};
  }

  unsigned tile;
  unsigned sample;
  unsigned head;
  int first_token;
};

// delta = out . dout - dlse, stored beside lse.
template <class T>
__device__ __forceinline__ void write_statistics(const StatisticsParams& p, const WarpTile& place) {
  using A = kernel::Accumulator<T>;
  const uint32_t exists = ballot(place.first_token + lane_id() < p.length);
  A products[kRounds]{};
  for (int feature = WarpTile::first_feature(); feature < p.head_dim_v;
       feature += kTokenLanes * kVec8) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto terms = Vec8::widen<A, T>(place.fetch<T>(p.out, round, feature, exists)) *
                         Vec8::widen<A, T>(place.fetch<T>(p.dout, round, feature, exists));
#pragma unroll
      for (const A term : terms.lane) {
        products[round] += term;
      }
    }
  }
  A product = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const A sum = warp_sum<1, kTokenLanes>(products[round]);
    product = round == lane_id() % kTokenLanes ? sum : product;
  }
  const int token = WarpTile::token(lane_id() % kTokenLanes);
  const int64_t query =
      (int64_t{place.sample} * p.heads + place.head) * p.length + place.first_token + token;
  const A lse =
      (exists >> token & 1U) != 0 ? static_cast<const A*>(p.lse)[query] : -kernel::kInfinity<A>;
  Statistics<A> result{kernel::kInfinity<A>, 0};
  if (lse != -kernel::kInfinity<A>) {
    result = {lse, product - (p.dlse != nullptr ? static_cast<const A*>(p.dlse)[query] : 0)};
  }
  static_cast<Statistics<A>*>(p.statistics)[int64_t{place.tile} * kTile + token] = result;
}

inline int64_t blocks_for(int64_t tiles) { return kernel::ceil_div<int64_t>(tiles, kTileWarps); }

}  // namespace offgrid::attention
