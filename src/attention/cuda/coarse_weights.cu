// MRA-2's softmax over the pairs that the selection leaves.
#include <cstdint>

#include "attention/cuda/coarse_row.cuh"
#include "attention/kernels.h"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kHeld = 4;

// A warp owns one row. A lane keeps its first few pairs in registers, which for a short row is all.
template <class A>
__global__ void weigh(const __grid_constant__ CoarseWeightsParams p) {
  const int n = p.table.tiles;
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= p.table.matrices * n) {
    return;
  }
  A* logits = static_cast<A*>(p.table.logits) + row * n;
  const int32_t* counts = p.table.counts + row / n * n;
  const bool is_live_row = p.table.counts[row] > 0;
  // A pair that is not coarse has no tokens.
  const auto tokens_at = [&](int column) {
    const int32_t tokens = __ldg(counts + column);
    const uint32_t word = __ldg(p.table.bits + (row * tiles_in(n) + column / kTile));
    return static_cast<A>(is_live_row && (word >> thread_in_warp() & 1U) == 0 ? tokens : 0);
  };
  A held_logits[kHeld];
  A held_tokens[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = kernel::lesser(i * kWarpSize + thread_in_warp(), n - 1);
    held_logits[i] = logits[column];
    held_tokens[i] = tokens_at(column);
  }
  __syncwarp();  // lanes beyond the row have read its last logit
  const auto each_pair = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (const int column = i * kWarpSize + thread_in_warp(); column < n) {
        body(column, held_logits[i], held_tokens[i]);
      }
    }
#pragma unroll 4
    for (int column = kHeld * kWarpSize + thread_in_warp(); column < n; column += kWarpSize) {
      body(column, logits[column], tokens_at(column));
    }
  };
  weigh_row(each_pair, logits, static_cast<A*>(p.lse) + row);
}

}  // namespace

void run(const CoarseWeightsParams& params, const kernel::CudaContext& context) {
  constexpr int kWarps = 4;
  launch(params.table.is_double ? weigh<double> : weigh<float>,
         kernel::ceil_div<int64_t>(params.table.matrices * params.table.tiles, kWarps),
         kWarps * kWarpSize, context, params);
}

}  // namespace offgrid::attention
