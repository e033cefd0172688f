#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/full.h>

#include "offgrid/nn/graph.h"
#include "offgrid/ops/scatter.h"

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

at::Tensor GINConvImpl::forward(const at::Tensor& x, const at::Tensor& edge_index) {
  constexpr int64_t kNodeDim = -2;
  TORCH_CHECK(x.dim() >= 2, "GINConv: x must be [.., nodes, channels], but has shape ", x.sizes());
  TORCH_CHECK(edge_index.dim() == 2 && edge_index.size(0) == 2,
              "GINConv: edge_index must have shape [2, edges], but has shape ", edge_index.sizes());
  const at::Tensor messages = ops::gather_groups(x, edge_index[0], kNodeDim);
  const at::Tensor neighbours =
      ops::scatter_sum(messages, edge_index[1], kNodeDim, std::nullopt, x.size(kNodeDim));
  return nn(at::addcmul(neighbours, x, eps + 1));
}

void GINConvImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::GINConv(eps=" << options.eps()
         << ", train_eps=" << options.train_eps() << ")";
}

}  // namespace offgrid::nn
