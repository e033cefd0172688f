#include "train_graph/node_norm.h"

#include <ATen/ATen.h>

namespace offgrid::examples {

at::Tensor NodeNorm::forward(const at::Tensor& x) {
  if (!is_training() || !is_node.defined()) {
    return torch::nn::BatchNorm1dImpl::forward(x);
  }
  const at::Tensor count = is_node.sum();
  const at::Tensor mean = (x * is_node).sum(0) / count;
  const at::Tensor centred = (x - mean) * is_node;
  const at::Tensor squares = (centred * centred).sum(0);

  const double momentum = options.momentum().value_or(0);
  running_mean.lerp_(mean.detach(), momentum);
  running_var.lerp_(squares.detach() / (count - 1).clamp_min(1), momentum);
  num_batches_tracked += 1;
  return at::addcmul(bias, centred, weight * (squares / count + options.eps()).rsqrt());
}

}  // namespace offgrid::examples
