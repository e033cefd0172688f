#include "parts.h"

#include <cmath>

#include <ATen/ATen.h>

namespace offgrid::nn::detail {

using at::Tensor;
using torch::nn::AnyValue;

std::vector<AnyValue> graph_arguments(std::vector<AnyValue> arguments, size_t count) {
  if (const auto* list = arguments[1].try_get<Tensor>()) {
    arguments[1] = AnyValue(ops::Edges(*list));
  } else if (const auto* plan = arguments[1].try_get<ops::GraphPlan>()) {
    arguments[1] = AnyValue(ops::Edges(*plan));
  }
  while (arguments.size() < count) {
    arguments.emplace_back(Tensor());
  }
  return arguments;
}

void check_positive(std::string_view layer, std::string_view name, int64_t value) {
  TORCH_CHECK(value > 0, layer, ": ", name, " must be positive, but is ", value);
}

void check_nodes(std::string_view layer, std::string_view name, const Tensor& x, int64_t channels) {
  TORCH_CHECK(x.dim() >= 2 && x.size(-1) == channels, layer, ": ", name, " must be [nodes, ",
              channels, "], but has shape ", x.sizes());
}

Tensor glorot(at::IntArrayRef sizes) {
  const double bound = std::sqrt(6 / static_cast<double>(sizes.back() + sizes[sizes.size() - 2]));
  return torch::empty(sizes).uniform_(-bound, bound);
}

torch::nn::Linear glorot_linear(int64_t in_channels, int64_t out_channels) {
  torch::nn::Linear linear(torch::nn::LinearOptions(in_channels, out_channels).bias(false));
  linear->weight.detach().copy_(glorot(linear->weight.sizes()));
  return linear;
}

Tensor aggregate(const Tensor& x, Gather gather) {
  return x.dim() == 2 ? gather(x) : gather(x.movedim(-2, 0)).movedim(0, -2);
}

Tensor aggregate_linear(const Tensor& x, Gather gather, const Tensor& weight, const Tensor& bias) {
  if (weight.size(0) > weight.size(1)) {
    return at::linear(aggregate(x, gather), weight, bias);
  }
  const Tensor y = aggregate(at::linear(x, weight), gather);
  return bias.defined() ? y + bias.to(y.scalar_type()) : y;
}

}  // namespace offgrid::nn::detail
