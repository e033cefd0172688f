// MRA-2's softmax over the pairs that the selection leaves.
#include <cstdint>

#include "attention/mra/cuda/coarse_row.cuh"
#include "attention/mra/kernels.h"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kHeld = 4;

constexpr int kMaxWarps = 16;

// Each function may be called once.
struct BlockTeam {
  template <class A>
  static __device__ __forceinline__ A max(A value) {
    __shared__ A parts[kMaxWarps];
    return warp_max(exchange(warp_max(value), parts, -kernel::kInfinity<A>));
  }
  template <class A>
  static __device__ __forceinline__ A sum(A value) {
    __shared__ A parts[kMaxWarps];
    return warp_sum(exchange(warp_sum(value), parts, A{0}));
  }
  static __device__ __forceinline__ bool leads() { return thread_in_block() == 0; }

 private:
  // Lane i gets the value of warp i.
  template <class A>
  static __device__ __forceinline__ A exchange(A value, A* parts, A otherwise) {
    if (lane_id() == 0) {
      parts[warp_id()] = value;
    }
    __syncthreads();
    return lane_id() < warps_in_block() ? parts[lane_id()] : otherwise;
  }
};

// A block owns one row, so that few enough are under way to stay in the cache between the passes.
// A thread keeps its first few pairs in registers, which for a short row is all.
template <class A>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    weigh(const __grid_constant__ CoarseWeightsParams p) {
  const int n = p.table.tiles;
  const auto threads = static_cast<int>(blockDim.x);
  const int64_t row = blockIdx.x;
  A* logits = static_cast<A*>(p.table.logits) + row * n;
  const int32_t* counts = p.table.counts + (row - blockIdx.x % static_cast<unsigned>(n));
  const bool is_live_row = p.table.counts[row] > 0;
  // A pair that is not coarse has no tokens.
  const auto tokens_at = [&](int column) {
    const int32_t tokens = __ldg(counts + column);
    const uint32_t word = __ldg(p.table.bits + (row * tiles_in(n) + column / kTile));
    return static_cast<A>(is_live_row && (word >> lane_id() & 1U) == 0 ? tokens : 0);
  };
  A held_logits[kHeld];
  A held_tokens[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = kernel::min(i * threads + thread_in_block(), n - 1);
    held_logits[i] = logits[column];
    held_tokens[i] = tokens_at(column);
  }
  const auto each_pair = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (const int column = i * threads + thread_in_block(); column < n) {
        body(column, held_logits[i], held_tokens[i]);
      }
    }
#pragma unroll 4
    for (int column = kHeld * threads + thread_in_block(); column < n; column += threads) {
      body(column, logits[column], tokens_at(column));
    }
  };
  weigh_row<BlockTeam>(each_pair, logits, static_cast<A*>(p.lse) + row);
}

}  // namespace

void run(const CoarseWeightsParams& params, const kernel::CudaContext& context) {
  const int warps = kernel::min(kernel::ceil_div(params.table.tiles, kHeld * kWarpSize), kMaxWarps);
  launch(params.table.is_double ? weigh<double> : weigh<float>,
         params.table.matrices * params.table.tiles, warps * kWarpSize, context, params);
}

}  // namespace offgrid::attention
