// BatchNorm over the nodes of a batch that may end in padding.
#pragma once

#include "offgrid/nn/batch_norm.h"

namespace offgrid::examples {

class NodeNorm : public nn::SyncBatchNormImpl {
 public:
  using SyncBatchNormImpl::SyncBatchNormImpl;

  // `x` is [rows, channels]. In training, padding comes out as the bias.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): forward is never virtual
  at::Tensor forward(const at::Tensor& x);

  // float32 [rows, 1]: 1 for a node and 0 for padding. Undefined if there is no padding.
  at::Tensor is_node;
};

}  // namespace offgrid::examples
