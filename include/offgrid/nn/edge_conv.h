// DGCNN's layer, under PyG's parameter names. The conventions are those of graph.h.
#pragma once

#include <ostream>
#include <string>

#include "offgrid/nn/graph.h"

namespace offgrid::nn {

/// y[i] = the "max", "sum" or "mean" of nn([x_dst[i], x[j] - x_dst[i]]) over the edges j -> i, or 0
/// if there are none (Wang et al., 2019). State: `nn.*`.
///
/// With "max", it works on rows of nodes alone if `nn` is a Sequential of a Linear, optionally a
/// BatchNorm1d or a SyncBatchNorm, and optionally a ReLU, LeakyReLU, Tanh or Sigmoid. Any other
/// `nn` gets a row for each edge, and with a padded plan the call then waits for the device.
///
///     EdgeConv conv(Sequential(Linear(2 * 3, 64), BatchNorm1d(64), LeakyReLU()));
///     at::Tensor y = conv(xyz, ops::knn_graph(xyz, 20));
class EdgeConvImpl : public detail::GraphModule<EdgeConvImpl, 3> {
 public:
  /// `nn_` takes rows of 2 F channels.
  explicit EdgeConvImpl(Subnetwork nn_, std::string aggr_ = "max");

  /// `x` is [M, F]. `x_dst` is [N, F], if the targets are other nodes.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const at::Tensor& x_dst = {});
  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  Subnetwork nn;     ///< shared with the caller
  std::string aggr;  ///< "max", "sum" or "mean"
};
TORCH_MODULE(EdgeConv);

}  // namespace offgrid::nn
