// Several projections of one input.
#include <algorithm>
#include <array>

#include <ATen/ops/linear.h>

#include "offgrid/ops/transformer.h"

#include "core/op.h"
#include "transformer/linear_kernels.h"
#include "transformer/projection.h"

namespace offgrid::transformer {
namespace {

using at::Tensor;
using OptionalTensors = c10::List<std::optional<Tensor>>;

constexpr std::string_view kLinears = "linears";

// The results side by side.
Tensor project_few_rows(const Tensor& x, at::TensorList weights, const OptionalTensors& biases) {
  core::Launch launch(kLinears, x.device());
  core::Sizes sizes(x.sym_sizes());
  sizes.back() = 0;
  for (const Tensor& weight : weights) {
    sizes.back() += weight.sym_size(0);
  }
  Tensor y = core::allocate(sizes, x.scalar_type(), x.device());
  if (core::has_values(y)) {
    std::vector dense{x.contiguous()};
    std::vector<Tensor> dense_biases;
    ProjectFewRows kernel{.x = core::input_data(dense[0]),
                          .rows = static_cast<int>(y.numel() / y.size(-1)),
                          .inputs = x.size(-1),
                          .outputs = y.size(-1),
                          .y = core::output_data(y)};
    TORCH_INTERNAL_ASSERT(weights.size() <= ProjectFewRows::kMaxWeights);
    for (size_t i = 0; i < weights.size(); ++i) {
      kernel.weights[i] = {
          .matrix = core::input_data(dense.emplace_back(weights[i].contiguous())),
          .bias = core::input_data(dense_biases.emplace_back(core::dense(biases.get(i)))),
          .outputs = weights[i].size(0)};
    }
    const DType dtype = core::kernel_dtype(x.scalar_type());
    launch(Launchable<ProjectFewRows>{
        dtype, lanes_for(dtype, kernel.inputs % kWideLanes == 0 && core::vector_aligned(dense)),
        kernel.outputs, kernel.rows * kernel.inputs, kernel});
  }
  return y;
}

std::vector<Tensor> project(const Tensor& x, at::TensorList weights, const OptionalTensors& given) {
  TORCH_CHECK(given.empty() || given.size() == weights.size(), kLinears, ": there are ",
              weights.size(), " weights, but ", given.size(), " biases");
  const auto needs_more = [&](const Tensor& tensor) {
    return tensor.defined() && (tensor.scalar_type() != core::autocast_dtype(x) ||
                                (at::GradMode::is_enabled() && tensor.requires_grad()));
  };
  core::check_floating(kLinears, "x", x);
  bool streams =
      !weights.empty() && weights.size() <= ProjectFewRows::kMaxWeights && !needs_more(x);
  const OptionalTensors biases;  // a handle, so it can still grow
  core::Sizes outputs;
  for (size_t i = 0; i < weights.size(); ++i) {
    check_projection(kLinears, "x", x, weights[i]);
    const Tensor bias = given.empty() ? Tensor() : given.get(i).value_or(Tensor());
    if (bias.defined()) {
      core::check_like(kLinears, "a bias", bias, {weights[i].sym_size(0)}, "its weight",
                       weights[i]);
    }
    biases.push_back(core::if_defined(bias));
    outputs.push_back(weights[i].sym_size(0));
    streams = streams && !needs_more(weights[i]) && !needs_more(bias);
  }
  if (streams && core::is_known(as_rows(x).sym_size(0).sym_le(ProjectFewRows::kMaxRows))) {
    return core::below<project_few_rows>(x, weights, biases).split_with_sizes_symint(outputs, -1);
  }
  std::vector<Tensor> results;
  results.reserve(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    results.push_back(at::linear(x, weights[i], biases.get(i)));
  }
  return results;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<project_few_rows>(
      library, "_project_few_rows(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor");
  core::define_composite(
      library, "linears(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]", project);
}

}  // namespace
}  // namespace offgrid::transformer

namespace offgrid::ops {

std::vector<at::Tensor> linears(const at::Tensor& x, at::TensorList weights,
                                at::TensorList biases) {
  const transformer::OptionalTensors listed;  // a handle, so it can still grow
  for (const at::Tensor& bias : biases) {
    listed.push_back(core::if_defined(bias));
  }
  return transformer::project(x, weights, listed);
}

}  // namespace offgrid::ops
