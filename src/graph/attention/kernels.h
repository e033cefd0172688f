// Attention over each node's edges in one pass, on CUDA. It keeps a SoftmaxSum for each node and
// head, from which the backward pass makes the weights again.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "graph/row_sums.h"

namespace offgrid::graph {

constexpr int kMaxHeadChannels = 256;
constexpr int kMaxHeads = 1 << 20;  // so that the bytes of a row are an int

// Apart, since the logarithm of the total would be lost in rounding beside a large score.
struct alignas(8) SoftmaxSum {
  float top;    // the highest score
  float total;  // of exp(score - top)
};

// Rows are dense [nodes, heads, channels], in whole packs.
struct EdgeAttentionParams {
  kernel::DType dtype;  // not float64
  EdgeRows by_target;
  int heads;
  int channels;
  const void* keys;
  const void* queries;
  const void* values;  // null for additive scores, whose keys are their values
  const float* att;    // null for dot products
  float negative_slope;
  void* y;
  SoftmaxSum* softmax_sums;
};

struct EdgeAttentionGradientParams {
  EdgeAttentionParams forward;
  EdgeRows by_source;
  const void* dy;
  void* of_queries;
  void* of_keys;
  void* of_values;  // null for additive scores
  float* of_att;    // [att_parts(forward), heads, channels], which the host adds up
};

// One team takes a tile's edges in turn, which would outlast all the rest of a small problem. But a
// hub's tiles are joined in turn too, so there must not be too many.
OFFGRID_SHARED_FN int tile_bits(const EdgeAttentionParams& params) {
  const int64_t work = params.by_target.edges * kernel::max(params.heads * params.channels, 64);
  return 5 + (work >= 1 << 24 ? 1 : 0) + (work >= 1 << 26 ? 1 : 0) + (work >= 1 << 27 ? 1 : 0);
}

constexpr int64_t kAttPartStep = 64;

// Few enough to be cheap to add up, and many enough to fill the device. A multiple of kAttPartStep.
inline int64_t att_parts(const EdgeAttentionParams& params) {
  constexpr int64_t kEnoughChannels = 1 << 22;
  const int64_t units = (params.by_target.edges >> tile_bits(params)) + 1 + params.by_target.nodes;
  const auto turns =
      kernel::clamp<int64_t>(units * params.heads * params.channels / kEnoughChannels, 1, 8);
  return kernel::ceil_div(units, turns * kAttPartStep) * kAttPartStep;
}

void run(const EdgeAttentionParams& params, const kernel::CudaContext& context);
void run(const EdgeAttentionGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
