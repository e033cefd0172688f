// LayerNorm on CUDA, below float64. With r = 1 / sqrt(variance + eps),
// n = r (x - mean) and g = weight dy:
//
//   y = weight n + bias + residual        dx = r (g - mean(g) - n mean(g n))
//   dweight = sum of dy n                 dbias = sum of dy
#pragma once

#include <cstdint>

#include "core/kernel/any_array.h"
#include "core/kernel/context.h"
#include "core/kernel/for_each.h"

namespace offgrid::norm {

using kernel::AnyArray;

// What both passes share.
struct NormRows {
  int64_t rows;
  int64_t width;
  AnyArray x;
  AnyArray weight;
  float* means;
  float* factors;  // r
};

struct LayerNormParams : NormRows {
  float eps;
  AnyArray bias;
  AnyArray residual;  // may be null
  AnyArray y;
};

// The sums of a wider row's parameters would not fit in a warp's registers.
constexpr int64_t kMostGradientWidth = 512;

constexpr bool fits_gradient_kernel(int64_t width) {
  return width % kernel::kPackLanes == 0 && width <= kMostGradientWidth;
}

// It depends on the problem alone, so that every GPU adds in the same order.
constexpr int64_t gradient_parts(int64_t rows, int64_t width) {
  constexpr int64_t kFewestElements = 4096;
  constexpr int64_t kMostParts = 512;
  return kernel::min(kernel::ceil_div(rows * width, kFewestElements), kMostParts);
}

struct LayerNormGradientParams : NormRows {
  AnyArray dy;
  void* dx;      // like x
  float* parts;  // [gradient_parts, 2, width], whose sums are dweight and dbias
};

void run(const LayerNormParams& params, const kernel::CudaContext& context);
void run(const LayerNormGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::norm
