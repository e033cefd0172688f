#include <string_view>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include "offgrid/nn/scatter.h"
#include "offgrid/ops/scatter.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using torch::nn::AnyValue;

constexpr int64_t kRowDim = -2;

bool is_absent(const ops::Groups& groups) {
  return !groups.index().defined() && !groups.indptr().has_value() && !groups.plan().has_value();
}

Tensor global_pool(const Tensor& x, const std::optional<ops::Groups>& batch,
                   std::optional<int64_t> size, std::string_view reduce) {
  TORCH_CHECK(x.defined() && x.dim() > 0, "global pooling: x must have at least one axis");
  const int64_t dim = x.dim() == 1 ? 0 : kRowDim;
  if (batch.has_value() && !is_absent(*batch)) {
    return ops::scatter(x, *batch, dim, std::nullopt, size, reduce);
  }
  const Tensor all_rows = at::arange(2, x.options().dtype(at::kLong)) * x.size(dim);
  return ops::scatter(x, ops::Groups::from_indptr(all_rows), dim, std::nullopt, std::nullopt,
                      reduce);
}

// The softmax sorts the index anyway; with a plan, the sum and both backward passes share that
// work.
ops::Groups planned(const ops::Groups& groups, std::optional<int64_t> dim_size) {
  const Tensor& index = groups.index();
  if (!index.defined() || index.dim() != 1) {
    return groups;
  }
  return dim_size.has_value() ? ops::IndexPlan::enqueue(index, *dim_size) : ops::IndexPlan(index);
}

Tensor softmax_weighted_sum(const Tensor& scores, const Tensor& values, const ops::Groups& index,
                            std::optional<int64_t> dim_size) {
  const ops::Groups groups = planned(index, dim_size);
  const Tensor weights = ops::scatter_softmax(scores, groups, kRowDim, dim_size);
  return ops::scatter_sum(weights * values, groups, kRowDim, std::nullopt, dim_size);
}

void check_rows(std::string_view module, const Tensor& x) {
  TORCH_CHECK(x.dim() >= 2, module, ": x must be [.., rows, channels], but has shape ", x.sizes());
}

}  // namespace

std::vector<AnyValue> detail::pooling_arguments(std::vector<AnyValue> arguments) {
  if (const auto* index = arguments[1].try_get<Tensor>()) {
    arguments[1] = AnyValue(ops::Groups(*index));
  } else if (const auto* plan = arguments[1].try_get<ops::IndexPlan>()) {
    arguments[1] = AnyValue(ops::Groups(*plan));
  }
  if (arguments.size() == 2) {
    arguments.emplace_back(std::optional<int64_t>());
  } else if (const auto* size = arguments[2].try_get<int64_t>()) {
    arguments[2] = AnyValue(std::optional<int64_t>(*size));
  } else if (const auto* literal = arguments[2].try_get<int>()) {
    arguments[2] = AnyValue(std::optional<int64_t>(*literal));
  }
  return arguments;
}

ScatterPoolImpl::ScatterPoolImpl(ScatterPoolOptions options_) : options(std::move(options_)) {
  ScatterPoolImpl::reset();
}

ScatterPoolImpl::ScatterPoolImpl(std::string reduce, int64_t dim)
    : ScatterPoolImpl(ScatterPoolOptions(std::move(reduce)).dim(dim)) {}

void ScatterPoolImpl::reset() { ops::check_reduce("ScatterPool", options.reduce()); }

Tensor ScatterPoolImpl::forward(const Tensor& x, const ops::Groups& index,
                                std::optional<int64_t> dim_size) {
  return ops::scatter(x, index, options.dim(), std::nullopt, dim_size, options.reduce());
}

void ScatterPoolImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::ScatterPool(reduce=" << options.reduce() << ", dim=" << options.dim()
         << ")";
}

AttentionalAggregationImpl::AttentionalAggregationImpl(Subnetwork gate_nn_, Subnetwork nn_)
    : gate_nn(std::move(gate_nn_)), nn(std::move(nn_)) {
  TORCH_CHECK(!gate_nn.empty(), "AttentionalAggregation: gate_nn must be a module, but is empty");
  register_subnetworks();
}

// clone() calls this on a copy that still shares the original's subnetworks.
void AttentionalAggregationImpl::reset() {
  gate_nn = gate_nn.clone();
  nn = nn.clone();
  register_subnetworks();
}

void AttentionalAggregationImpl::register_subnetworks() {
  register_module("gate_nn", gate_nn.module());
  if (!nn.empty()) {
    register_module("nn", nn.module());
  }
}

Tensor AttentionalAggregationImpl::forward(const Tensor& x, const ops::Groups& index,
                                           std::optional<int64_t> dim_size) {
  check_rows("AttentionalAggregation", x);
  const Tensor gate = gate_nn(x);
  const Tensor values = nn(x);
  TORCH_CHECK(
      gate.dim() == values.dim() && (gate.size(-1) == 1 || gate.size(-1) == values.size(-1)),
      "AttentionalAggregation: the gate must be 1 wide or as wide as the values ", values.sizes(),
      ", but has shape ", gate.sizes());
  return softmax_weighted_sum(gate, values, index, dim_size);
}

void AttentionalAggregationImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::AttentionalAggregation";
}

SoftmaxAggregationImpl::SoftmaxAggregationImpl(SoftmaxAggregationOptions options_)
    : options(options_) {
  SoftmaxAggregationImpl::reset();
}

void SoftmaxAggregationImpl::reset() {
  TORCH_CHECK(!options.learn() || !options.semi_grad(),
              "SoftmaxAggregation: semi_grad gives t no gradient, so it cannot go with learn");
  TORCH_CHECK(options.channels() == 1 || (options.channels() > 1 && options.learn()),
              "SoftmaxAggregation: channels must be 1, or more with learn, but is ",
              options.channels());
  if (options.learn()) {
    t = register_parameter("t", at::full({options.channels()}, options.t()));
  }
}

Tensor SoftmaxAggregationImpl::forward(const Tensor& x, const ops::Groups& index,
                                       std::optional<int64_t> dim_size) {
  check_rows("SoftmaxAggregation", x);
  TORCH_CHECK(options.channels() == 1 || options.channels() == x.size(-1),
              "SoftmaxAggregation: x must have ", options.channels(), " channels, but has shape ",
              x.sizes());
  Tensor scores = options.semi_grad() ? x.detach() : x;
  if (options.learn()) {
    scores = scores * t;
  } else if (options.t() != 1) {
    scores = scores * options.t();
  }
  return softmax_weighted_sum(scores, x, index, dim_size);
}

void SoftmaxAggregationImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::SoftmaxAggregation(t=" << options.t()
         << ", learn=" << options.learn() << ", semi_grad=" << options.semi_grad()
         << ", channels=" << options.channels() << ")";
}

Tensor global_add_pool(const Tensor& x, const std::optional<ops::Groups>& batch,
                       std::optional<int64_t> size) {
  return global_pool(x, batch, size, "sum");
}

Tensor global_mean_pool(const Tensor& x, const std::optional<ops::Groups>& batch,
                        std::optional<int64_t> size) {
  return global_pool(x, batch, size, "mean");
}

Tensor global_max_pool(const Tensor& x, const std::optional<ops::Groups>& batch,
                       std::optional<int64_t> size) {
  return global_pool(x, batch, size, "max");
}

}  // namespace offgrid::nn
