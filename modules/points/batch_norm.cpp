// It is among the point layers since their kernels run it.
#include "offgrid/nn/batch_norm.h"

#include <utility>

#include <ATen/ops/zeros.h>

#include "common/batch_norm.h"

namespace offgrid::nn {

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  TORCH_CHECK(input.dim() >= 2 && input.size(1) == options.num_features(),
              "SyncBatchNorm: x must be [B, ", options.num_features(), ", ..], but has shape ",
              input.sizes());
}

void SyncBatchNormImpl::check_split(const at::Tensor& x) {
  TORCH_CHECK(
      x.dim() == 3 || (x.dim() > 3 && x.size(-1) > 1), "SyncBatchNorm: x of shape ", x.sizes(),
      " may be this process's part of a sample, or pooled over all of it. Pass a sequence as "
      "[B, C, L], and for pooled values call split_sample(layer, {})");
  if (process_sum && is_training() && !std::exchange(has_checked_group_, true)) {
    const at::Tensor own = at::zeros({domain_.size()}, x.options().dtype(at::kDouble));
    own[domain_.rank()].fill_(1);
    TORCH_CHECK(process_sum(own).min().item<double>() > 0,
                "SyncBatchNorm: the sample is split, so the group that shares the statistics must "
                "include all members of the domain");
  }
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& x) {
  const bool shares = process_sum && is_training();
  // Without running statistics, eval mode takes those of the sample too.
  const bool needs_parts = domain_.is_split() && (is_training() || !running_mean.defined());
  if (!shares && !needs_parts) {
    return BatchNormImplBase::forward(x);
  }
  _check_input_dim(x);
  if (needs_parts) {
    check_split(x);
  }
  ops::MlpLayer layer{.activation = ops::Activation::none()};
  use_norm(layer, *this, process_sum);
  if (!shares) {
    layer.process_sum = [domain = domain_](const at::Tensor& sums) {
      return domain.all_reduce(sums);
    };
  }
  const at::Tensor y = ops::apply_mlp(x.dim() == 2 ? x : x.movedim(1, -1), layer);
  count_batch(*this);
  return x.dim() == 2 ? y : y.movedim(-1, 1).contiguous(x.suggest_memory_format());
}

void SyncBatchNormImpl::split(const train::Domain& domain) {
  domain_ = domain;
  has_checked_group_ = false;
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SyncBatchNorm(" << options.num_features() << ", eps=" << options.eps()
         << ")";
}

}  // namespace offgrid::nn
