// MRA-2's selection and coarse weights for up to 128 tiles, in one launch. A block owns a head, a
// warp every 32nd row, and a lane every 32nd column of those.
#include <cstdint>

#include "attention/mra/cuda/coarse_row.cuh"
#include "attention/mra/cuda/radix_select.cuh"
#include "attention/mra/cuda/select_small.h"
#include "attention/mra/rules.h"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using Key = uint32_t;

// A thread's kSide x kSide pairs. Those beyond the table have no tokens and no key.
template <int kSide>
struct Pairs {
  __device__ __forceinline__ Pairs(const SelectParams& p, int64_t first_row) {
    const int n = p.table.tiles;
    const auto* table = static_cast<const float*>(p.table.logits) + first_row * n;
    const auto count_at = [&](int tile) { return tile < n ? p.table.counts[first_row + tile] : 0; };
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      tokens[i] = static_cast<float>(count_at(column(i)));
      is_live_row[i] = count_at(row(i)) > 0;
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        logits[i][j] = row(i) < n && column(j) < n ? table[row(i) * n + column(j)] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      float highest = -kernel::kInfinity<float>;
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        highest = tokens[j] > 0 ? fmax(highest, logits[i][j]) : highest;
      }
      highest = warp_max(highest);
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        const Key key = selection_key(p, row(i), column(j), logits[i][j], highest);
        keys[i][j] = is_live_row[i] && tokens[j] > 0 ? key : 0;
      }
    }
  }

  static __device__ __forceinline__ int row(int i) { return i * kWarpSize + warp_id(); }
  static __device__ __forceinline__ int column(int j) { return j * kWarpSize + lane_id(); }

  [[nodiscard]] __device__ __forceinline__ int live_tiles() const {
    int live = 0;
#pragma unroll
    for (const float count : tokens) {
      live += __popc(ballot(count > 0));
    }
    return live;
  }

  float logits[kSide][kSide];
  Key keys[kSide][kSide];
  float tokens[kSide];  // of each column
  bool is_live_row[kSide];
};

template <int kSide>
__device__ __forceinline__ void finish_row(const SelectParams& p, const Pairs<kSide>& pairs, int i,
                                           const Threshold<Key>& threshold, uint32_t ties_before) {
  const int n = p.table.tiles;
  const int64_t row = int64_t{blockIdx.x} * n + pairs.row(i);
  float coarse_tokens[kSide];
  uint32_t own_word = 0;
#pragma unroll
  for (int j = 0; j < kSide; ++j) {
    const bool is_taken = threshold.takes(pairs.keys[i][j], ties_before);
    const uint32_t word = ballot(is_taken);
    own_word = j == lane_id() ? word : own_word;
    coarse_tokens[j] = pairs.is_live_row[i] && !is_taken ? pairs.tokens[j] : 0;
  }
  if (lane_id() < tiles_in(n)) {
    p.table.bits[row * tiles_in(n) + lane_id()] = own_word;
  }
  if (p.lse != nullptr) {
    const auto each_pair = [&](const auto& body) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        if (pairs.column(j) < n) {
          body(pairs.column(j), pairs.logits[i][j], coarse_tokens[j]);
        }
      }
    };
    weigh_row(each_pair, static_cast<float*>(p.table.logits) + row * n,
              static_cast<float*>(p.lse) + row);
  }
}

template <int kSide>
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    select_small(const __grid_constant__ SelectParams p) {
  __shared__ uint4 zeroed[kDigits<Key> * kBins / 4];
  __shared__ uint32_t tie_counts[kSide * kWarpSize];
  for (int i = thread_in_block(); i < kDigits<Key> * kBins / 4; i += static_cast<int>(blockDim.x)) {
    zeroed[i] = {};
  }
  const Pairs<kSide> pairs(p, int64_t{blockIdx.x} * p.table.tiles);
  Threshold<Key> threshold(p.budget, pairs.live_tiles());
  __syncthreads();
#pragma unroll
  for (int digit = 0; digit < kDigits<Key>; ++digit) {
    if (threshold.splits_a_bin()) {
      uint32_t* histogram = reinterpret_cast<uint32_t*>(zeroed) + int64_t{digit} * kBins;
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) {
        threshold.count(pairs.keys[i / kSide][i % kSide], histogram);
      }
      __syncthreads();
      threshold.decide(histogram);
    }
  }
  if (threshold.splits_a_bin()) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      uint32_t ties = 0;
#pragma unroll
      for (const Key key : pairs.keys[i]) {
        ties += threshold.ties(key);
      }
      if (lane_id() == 0) {
        tie_counts[pairs.row(i)] = ties;
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    if (pairs.row(i) < p.table.tiles) {
      finish_row(p, pairs, i, threshold, threshold.ties_above(pairs.row(i), tie_counts));
    }
  }
}

}  // namespace

bool select_if_small(const SelectParams& params, const kernel::CudaContext& context) {
  const int64_t side = tiles_in(params.table.tiles);
  if (params.table.is_double || side > 4) {
    return false;
  }
  auto* wider = side == 2 ? select_small<2> : select_small<4>;
  launch(side == 1 ? select_small<1> : wider, params.table.matrices,
         kernel::min(params.table.tiles, kWarpSize) * kWarpSize, context, params);
  return true;
}

}  // namespace offgrid::attention
