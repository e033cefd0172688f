// The kernels that add up NSA's branches, each times its gate.
#pragma once

#include <cstdint>

#include "attention/core/kernels.h"

namespace offgrid::attention {

// All tokens are [batch, heads, length, features], with a multiple of 8 features.
struct GatedSumParams {
  static constexpr int kMaxBranches = 3;

  DType dtype;
  int64_t batch;
  int64_t heads;
  int64_t length;
  int features;
  int count;
  Tokens branches[kMaxBranches];
  const void* gates;  // [batch, heads, length, count]
  Tokens sum;
};

struct GatedSumGradientParams {
  GatedSumParams forward;  // its `sum` is the gradient of the sum
  Tokens dbranches[GatedSumParams::kMaxBranches];
  void* dgates;
};

void run(const GatedSumParams& params, const kernel::CudaContext& context);
void run(const GatedSumGradientParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
