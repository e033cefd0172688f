#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/full.h>

#include "offgrid/ops/messages.h"

#include "parts.h"

namespace offgrid::nn {
namespace {

// Registers the subnetwork, and returns the registered eps.
template <class Layer>
at::Tensor register_gin_state(Layer& layer) {
  layer.register_module("nn", layer.nn.module());
  const at::Tensor initial = at::full({1}, layer.options.eps());
  return layer.options.train_eps() ? layer.register_parameter("eps", initial)
                                   : layer.register_buffer("eps", initial);
}

int64_t first_linear_width(const Subnetwork& network) {
  for (const auto& module : network.module()->modules()) {
    if (const auto* linear = module->as<torch::nn::Linear>()) {
      return linear->options.in_features();
    }
  }
  TORCH_CHECK(false,
              "GINEConv: with edge_dim, nn must hold a Linear, which tells the nodes' width");
}

}  // namespace

GINConvImpl::GINConvImpl(Subnetwork nn_, GINConvOptions options_)
    : options(options_), nn(std::move(nn_)) {
  TORCH_CHECK(!nn.empty(), "GINConv: nn must be a module, but is empty");
  register_state();
}

// clone() calls this on a copy that still shares the original's subnetwork.
void GINConvImpl::reset() {
  nn = nn.clone();
  register_state();
}

void GINConvImpl::register_state() { eps = register_gin_state(*this); }

at::Tensor GINConvImpl::forward(const at::Tensor& x, const ops::Edges& edges) {
  TORCH_CHECK(x.dim() >= 2, "GINConv: x must be [.., nodes, channels], but has shape ", x.sizes());
  const ops::GraphPlan plan = edges.plan("GINConv", x.size(-2), x.size(-2));
  const auto sum = [&](const at::Tensor& rows) { return ops::gather_reduce(rows, plan); };
  return nn(at::addcmul(detail::aggregate(x, sum), x, eps + 1));
}

void GINConvImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::GINConv(eps=" << options.eps()
         << ", train_eps=" << options.train_eps() << ")";
}

GINEConvImpl::GINEConvImpl(Subnetwork nn_, GINEConvOptions options_)
    : options(options_), nn(std::move(nn_)) {
  TORCH_CHECK(!nn.empty(), "GINEConv: nn must be a module, but is empty");
  register_state();
}

void GINEConvImpl::reset() {
  nn = nn.clone();
  register_state();
}

void GINEConvImpl::register_state() {
  eps = register_gin_state(*this);
  if (const auto edge_dim = options.edge_dim()) {
    detail::check_positive("GINEConv", "edge_dim", *edge_dim);
    lin = register_module("lin", torch::nn::Linear(*edge_dim, first_linear_width(nn)));
  }
}

at::Tensor GINEConvImpl::forward(const at::Tensor& x, const ops::Edges& edges,
                                 const at::Tensor& edge_attr, const at::Tensor& x_dst) {
  constexpr std::string_view kLayer = "GINEConv";
  TORCH_CHECK(x.dim() == 2, kLayer, ": x must be [nodes, channels], but has shape ", x.sizes());
  TORCH_CHECK(edge_attr.defined(), kLayer, ": edge_attr must be given");
  const int64_t channels = lin.is_empty() ? x.size(1) : lin->options.out_features();
  const detail::LayerInputs in(kLayer, {x, edges, edge_attr, x_dst},
                               {channels, channels, options.edge_dim().value_or(channels)},
                               nullptr);
  const at::Tensor sums = lin.is_empty()
                              ? ops::gather_relu_sum(x, in.features.to(x.scalar_type()), in.plan)
                              : ops::gather_relu_sum(x + lin->bias.to(x.scalar_type()), in.features,
                                                     in.plan, lin->weight);
  return nn(at::addcmul(sums, in.targets, eps + 1));
}

void GINEConvImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::GINEConv(eps=" << options.eps()
         << ", train_eps=" << options.train_eps() << ")";
}

}  // namespace offgrid::nn
