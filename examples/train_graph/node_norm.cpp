#include "train_graph/node_norm.h"

#include <ATen/ATen.h>

namespace offgrid::examples {

at::Tensor NodeNorm::forward(const at::Tensor& x) {
  if (!is_training() || !is_node.defined()) {
    return SyncBatchNormImpl::forward(x);
  }
  const auto total = [&](const at::Tensor& rows) {
    return process_sum ? process_sum(rows.sum(0)) : rows.sum(0);
  };
  const at::Tensor count = total(is_node);
  const at::Tensor mean = total(x * is_node) / count;
  const at::Tensor centred = (x - mean) * is_node;
  const at::Tensor squares = total(centred * centred);

  const double momentum = options.momentum().value_or(0);
  running_mean.lerp_(mean.detach(), momentum);
  running_var.lerp_(squares.detach() / (count - 1).clamp_min(1), momentum);
  num_batches_tracked += 1;
  return at::addcmul(bias, centred, weight * (squares / count + options.eps()).rsqrt());
}

}  // namespace offgrid::examples
