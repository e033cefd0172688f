// BatchNorm whose batch can span several processes. shared_statistics.h joins them.
#pragma once

#include <ostream>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/point_mlp.h"
#include "offgrid/train/domain.h"

namespace offgrid::nn {

/// A base of each module that share_batch_statistics reaches. In training, such a module adds its
/// sums over the batch with `process_sum`, unless that is empty. It answers for the
/// torch::nn::BatchNorm modules that are its direct children, and must not call their `forward`.
struct SharesStatistics {
  ops::ProcessSum process_sum;  ///< set by share_batch_statistics
};

/// In place of torch::nn::BatchNorm1d, 2d or 3d, with their options and state. It computes just
/// what they do until share_batch_statistics or split_sample reaches it, and in eval mode.
///
///     torch::nn::Sequential head(Linear(64, 32), SyncBatchNorm(32), ReLU());
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only holds the sum
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl>,
                          public SharesStatistics,
                          public train::Splittable {
 public:
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& options_)
      : BatchNormImplBase(options_) {}

  /// `x` is [B, channels, ..].
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): forward is never virtual
  at::Tensor forward(const at::Tensor& x);
  void pretty_print(std::ostream& stream) const override;
  void split(const train::Domain& domain) override;

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  void check_split(const at::Tensor& x);

  train::Domain domain_;
  bool has_checked_group_ = false;
};
TORCH_MODULE(SyncBatchNorm);

}  // namespace offgrid::nn
