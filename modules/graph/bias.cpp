// Biases on many rows. libtorch sums their gradient at a quarter of the GPU's bandwidth, and a
// segment sum at nearly all of it.
#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include "offgrid/ops/segment.h"

#include "parts.h"

namespace offgrid::nn::detail {
namespace {

using at::Tensor;

// Returns its rows as they are, and gives the bias the gradient that it would get from being added.
struct BiasGradient : torch::autograd::Function<BiasGradient> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* /*context*/, const Tensor& rows, const Tensor& /*bias*/) {
    return rows;
  }

  static std::vector<Tensor> backward(Context* /*context*/, const std::vector<Tensor>& grads) {
    const int64_t rows = grads[0].size(0);
    const Tensor indptr = at::arange(0, rows + 1, rows, grads[0].options().dtype(at::kLong));
    return {grads[0], ops::segment_sum_csr(grads[0], indptr).squeeze(0)};
  }
};

bool sums_by_segment(const Tensor& rows, const Tensor& bias) {
  constexpr int64_t kManyRows = 8192;
  return bias.defined() && bias.requires_grad() && at::GradMode::is_enabled() && rows.is_cuda() &&
         !at::isTensorSubclassLike(rows) && rows.dim() == 2 && rows.size(0) >= kManyRows;
}

}  // namespace

Tensor add_bias(const Tensor& y, const Tensor& bias) {
  return sums_by_segment(y, bias) ? BiasGradient::apply(y, bias) + bias.detach().to(y.scalar_type())
                                  : y + bias.to(y.scalar_type());
}

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return sums_by_segment(x, bias) ? BiasGradient::apply(at::linear(x, weight, bias.detach()), bias)
                                  : at::linear(x, weight, bias);
}

}  // namespace offgrid::nn::detail
