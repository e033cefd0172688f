// What ActivateParams describes, in libtorch's ops: for layers that share their statistics among
// processes, on rows that no kernel takes. `z` is [rows, channels], and may have no rows.
#pragma once

#include <string_view>

#include "offgrid/ops/point_mlp.h"

namespace offgrid::points::mlp {

// Each channel's Norms, as [channels, kNorms] in float32 or wider, but with a shift that applies to
// z less its mean. Updates the running statistics. This and the next are differentiable.
at::Tensor plain_norms(std::string_view op, const at::Tensor& z, const ops::MlpLayer& layer);

at::Tensor plain_output(const at::Tensor& z, const at::Tensor& norms, const ops::MlpLayer& layer);

struct NormGradients {
  at::Tensor of_z;
  at::Tensor of_gamma;
  at::Tensor of_beta;
};

NormGradients plain_gradients(const at::Tensor& z, const at::Tensor& norms,
                              const ops::MlpLayer& layer, const at::Tensor& gradient);

}  // namespace offgrid::points::mlp
