// Linear layers at the sizes where libtorch is slow on CUDA.
#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "offgrid/ops/segment.h"

#include "parts.h"

namespace offgrid::nn::detail {
namespace {

using at::Tensor;

// libtorch sums the gradient of a bias at a quarter of the bandwidth that a segment sum reaches.
// This returns its rows as they are, and gives the bias the gradient that it would get from being
// added.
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

// For 5 to 16 rows in float32, cuBLAS takes 50 microseconds without a bias, and 3 with one. So the
// input's gradient is such a layer too.
struct FewRowsLinear : torch::autograd::Function<FewRowsLinear> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* context, const Tensor& x, const Tensor& weight,
                        const Tensor& bias) {
    context->save_for_backward({x, weight});
    return at::linear(x, weight.contiguous(), bias);
  }

  static std::vector<Tensor> backward(Context* context, const std::vector<Tensor>& grads) {
    const std::vector<Tensor> saved = context->get_saved_variables();
    std::vector<Tensor> gradients(3);
    if (context->needs_input_grad(0)) {
      gradients[0] =
          apply(grads[0].contiguous(), saved[1].t(), grads[0].new_zeros({saved[1].size(1)}));
    }
    if (context->needs_input_grad(1)) {
      gradients[1] = grads[0].t().mm(saved[0]);
    }
    if (context->needs_input_grad(2)) {
      gradients[2] = grads[0].sum(0);
    }
    return gradients;
  }
};

}  // namespace

Tensor apply_linear(const Tensor& x, const torch::nn::Linear& layer) {
  const bool has_few_rows = x.is_cuda() && !at::isTensorSubclassLike(x) &&
                            x.scalar_type() == at::kFloat && x.dim() == 2 && x.size(0) > 4 &&
                            x.size(0) <= 16 && layer->bias.defined() &&
                            !at::autocast::is_autocast_enabled(at::kCUDA);
  return has_few_rows ? FewRowsLinear::apply(x, layer->weight, layer->bias)
                      : at::linear(x, layer->weight, layer->bias);
}

Tensor add_bias(const Tensor& y, const Tensor& bias) {
  return sums_by_segment(y, bias) ? BiasGradient::apply(y, bias) + bias.detach().to(y.scalar_type())
                                  : y + bias.to(y.scalar_type());
}

Tensor project(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return sums_by_segment(x, bias) ? BiasGradient::apply(at::linear(x, weight, bias.detach()), bias)
                                  : at::linear(x, weight, bias);
}

}  // namespace offgrid::nn::detail
