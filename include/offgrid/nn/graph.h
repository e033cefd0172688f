// Graph layers, under PyG's parameter names.
#pragma once

#include <ostream>

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include "offgrid/nn/subnetwork.h"

namespace offgrid::nn {

struct GINConvOptions {
  TORCH_ARG(double, eps) = 0.0;
  TORCH_ARG(bool, train_eps) = false;
};

/// y[i] = nn((1 + eps) * x[i] + the sum of x[j] over edges j -> i). State: `nn.*`, and `eps` [1],
/// which is a parameter with `train_eps` and a buffer without.
///
///     GINConv conv(Sequential(Linear(16, 64), ReLU(), Linear(64, 64)));
///     at::Tensor y = conv(x, edge_index);
class GINConvImpl : public torch::nn::Cloneable<GINConvImpl> {
 public:
  explicit GINConvImpl(Subnetwork nn_, GINConvOptions options_ = {});

  /// `x` is [.., nodes, F]. `edge_index` is [2, E], int32 or int64: sources, then targets.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& edge_index);
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  GINConvOptions options;
  Subnetwork nn;
  at::Tensor eps;

 private:
  void register_state();
};
TORCH_MODULE(GINConv);

}  // namespace offgrid::nn
