// A suite that holds a kernel against a formula in float64, in every dtype.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include "attention/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {

class AccuracyTest : public DeviceTest {
 protected:
  // Every dtype holds these values exactly.
  static Tensor tokens(at::IntArrayRef sizes) {
    return plain::clustered(sizes).mul(32).round().div(32).clamp(-7, 7).to(device());
  }

  // Results, then the gradients of the inputs for cotangents of all results.
  static Tensors both_ways(const Function& function, const Tensors& inputs, at::ScalarType dtype) {
    Tensors leaves;
    for (const Tensor& input : inputs) {
      leaves.push_back(input.to(dtype).detach().requires_grad_());
    }
    Tensors results = function(leaves);
    Tensors cotangents;
    for (const Tensor& result : results) {
      const Tensor steps =
          at::arange(result.numel(), result.options().dtype(at::kLong)).view(result.sizes());
      cotangents.push_back(
          ((steps * steps % 11 - 4) / 4.0 * result.isfinite()).to(result.scalar_type()));
    }
    std::ranges::move(torch::autograd::grad(results, leaves, cotangents),
                      std::back_inserter(results));
    return results;
  }

  // In 16 bits, errors are at most twice those of the plain ops, or three times for gradients.
  static void check(const Function& ours, const Function& formula, const Tensors& inputs) {
    const Tensors exact = both_ways(formula, inputs, at::kDouble);
    for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
      const Tensors actual = both_ways(ours, inputs, dtype);
      const Tensors rounded =
          at::elementSize(dtype) == 2 ? both_ways(formula, inputs, dtype) : exact;
      for (size_t i = 0; i < exact.size(); ++i) {
        const auto plain_error = (rounded[i] - exact[i]).nan_to_num(0).abs().max().item<double>();
        const double least = (dtype == at::kDouble ? 1e-13 : 3e-6) *
                             (1 + exact[i].nan_to_num(0, 0, 0).abs().max().item<double>());
        EXPECT_TRUE(close(actual[i], exact[i], 0,
                          (i + inputs.size() < exact.size() ? 2 : 3) * plain_error + least))
            << dtype << ", result " << i;
      }
    }
  }
};

}  // namespace offgrid::test
