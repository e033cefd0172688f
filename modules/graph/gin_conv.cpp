#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/full.h>

#include "parts.h"

namespace offgrid::nn {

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

void GINConvImpl::register_state() {
  register_module("nn", nn.module());
  const at::Tensor initial = at::full({1}, options.eps());
  eps = options.train_eps() ? register_parameter("eps", initial) : register_buffer("eps", initial);
}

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

}  // namespace offgrid::nn
