// Linear layers at the sizes where libtorch is slow on CUDA.
#include <algorithm>
#include <iterator>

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
Tensor sum_of_rows(const Tensor& rows) {
  const int64_t count = rows.size(0);
  const Tensor indptr = at::arange(0, count + 1, count, rows.options().dtype(at::kLong));
  return ops::segment_sum_csr(rows, indptr).squeeze(0);
}

// This returns its rows as they are, and gives the bias the gradient that it would get from being
// added.
struct BiasGradient : torch::autograd::Function<BiasGradient> {
  using Context = torch::autograd::AutogradContext;

  static Tensor forward(Context* /*context*/, const Tensor& rows, const Tensor& /*bias*/) {
    return rows;
  }

  static std::vector<Tensor> backward(Context* /*context*/, const std::vector<Tensor>& grads) {
    return {grads[0], sum_of_rows(grads[0])};
  }
};

// Linear layers on one input, which comes first. Their weights follow, and then their biases, if
// they have any. Each product adds to the input's gradient as it writes, which spares a pass.
struct SharedInputLinears : torch::autograd::Function<SharedInputLinears> {
  using Context = torch::autograd::AutogradContext;

  static std::vector<Tensor> forward(Context* context, at::TensorList in, size_t layers) {
    context->save_for_backward(in.slice(0, 1 + layers).vec());
    context->saved_data["inputs"] = std::ssize(in);
    std::vector<Tensor> results;
    for (size_t i = 1; i <= layers; ++i) {
      results.push_back(
          at::linear(in[0], in[i], i + layers < in.size() ? in[i + layers] : Tensor()));
    }
    return results;
  }

  static std::vector<Tensor> backward(Context* context, const std::vector<Tensor>& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const std::vector<Tensor> in = context->get_saved_variables();
    const auto inputs = static_cast<size_t>(context->saved_data["inputs"].toInt());
    std::vector<Tensor> gradients(inputs + 1);
    for (size_t i = 1; i < in.size(); ++i) {
      const Tensor& dy = grads[i - 1];
      if (context->needs_input_grad(0)) {
        gradients[0] = i == 1 ? dy.mm(in[i]) : gradients[0].addmm_(dy, in[i]);
      }
      if (context->needs_input_grad(i)) {
        gradients[i] = dy.t().mm(in[0]);
      }
      if (const size_t bias = i + grads.size(); bias < inputs && context->needs_input_grad(bias)) {
        gradients[bias] = sum_of_rows(dy);
      }
    }
    return gradients;
  }
};

bool trains_on_many_rows(const Tensor& rows) {
  constexpr int64_t kManyRows = 8192;
  return at::GradMode::is_enabled() && rows.is_cuda() && !at::isTensorSubclassLike(rows) &&
         rows.dim() == 2 && rows.size(0) >= kManyRows;
}

// As autocast would give it to at::linear.
Tensor linear_operand(const Tensor& tensor) {
  return at::autocast::is_autocast_enabled(at::kCUDA)
             ? at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), tensor)
             : tensor;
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
  return bias.requires_grad() && trains_on_many_rows(y)
             ? BiasGradient::apply(y, bias) + bias.detach().to(y.scalar_type())
             : y + bias.to(y.scalar_type());
}

std::vector<Tensor> project(const std::vector<Projection>& projections) {
  std::vector<Tensor> results;
  for (auto first = projections.begin(); first != projections.end();) {
    if (!trains_on_many_rows(first->x)) {
      results.push_back(at::linear(first->x, first->weight, first->bias));
      ++first;
      continue;
    }
    const auto end = std::find_if(first, projections.end(), [&](const Projection& other) {
      return !other.x.is_same(first->x) || other.bias.defined() != first->bias.defined();
    });
    std::vector<Tensor> in{linear_operand(first->x)};
    for (const auto part : {&Projection::weight, &Projection::bias}) {
      for (auto layer = first; layer != end && (*layer.*part).defined(); ++layer) {
        in.push_back(linear_operand(*layer.*part));
      }
    }
    std::ranges::move(SharedInputLinears::apply(at::TensorList(in), end - first),
                      std::back_inserter(results));
    first = end;
  }
  return results;
}

}  // namespace offgrid::nn::detail
