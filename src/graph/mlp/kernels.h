// The CUDA kernels of an MLP that ends in LayerNorm.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "graph/edge_tables.h"

namespace offgrid::graph {

// The weights stay in shared memory, of which every GPU since Ampere has this much.
constexpr bool fits_fused_mlp(int64_t width, int64_t layers) {
  return (width == 64 || width == 128) && layers >= 2 && layers * width * width * 2 <= 96 << 10;
}

// All rows are dense and have `width` channels.
struct FusedMlpParams {
  kernel::DType dtype;  // of 16 bits
  bool is_wide;         // then x, y and their gradients are float32
  bool is_silu;
  bool adds_input;
  int width;
  int layers;
  float eps;
  int64_t rows;
  const void* x;
  const void* weights;   // [layers, width, width]
  const float* vectors;  // [layers + 2, width]: the biases, and the norm's weight and bias
  const void* sources;   // may be null; without `targets`, it has a row for each of x
  const void* targets;   // may be null
  EdgeEnds ends;
  void* y;
};

constexpr int kMlpWarpRows = 16;
constexpr int kMlpGroupRows = 64;  // of a warpgroup
constexpr int kMaxMlpWarps = 2048;

// For the rows from `first` on. It runs the layers again, and leaves the factors of the weights'
// gradients for the host to multiply.
struct FusedMlpGradientParams {
  FusedMlpParams forward;
  int64_t first;  // a multiple of kMlpGroupRows
  int64_t count;
  const void* dy;
  void* dx;
  void* of_first;  // the gradient of the first layer's result, for all rows
  void* of_later;  // [layers - 1, count, width]: those of the others
  void* hidden;    // [layers - 1, count, width]: their inputs
  float*
      of_vectors;  // [kMaxMlpWarps or the warps of groups with rows, layers + 2, width]; added to
};

void run(const FusedMlpParams& params, const kernel::CudaContext& context);
void run(const FusedMlpGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::graph
