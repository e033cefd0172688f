// It is among the point layers since their kernels run it.
#include "offgrid/nn/batch_norm.h"

#include "common/batch_norm.h"

namespace offgrid::nn {

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  TORCH_CHECK(input.dim() >= 2 && input.size(1) == options.num_features(),
              "SyncBatchNorm: x must be [B, ", options.num_features(), ", ..], but has shape ",
              input.sizes());
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& x) {
  const ops::ProcessSum& sum = process_sum && is_training() ? process_sum : domain_sum_;
  // Without running statistics, eval mode takes those of the sample, which may be split.
  const bool needs_parts = domain_sum_ && !running_mean.defined();
  if (!sum || !(is_training() || needs_parts)) {
    return BatchNormImplBase::forward(x);
  }
  _check_input_dim(x);
  ops::MlpLayer layer{.activation = ops::Activation::none()};
  use_norm(layer, *this, sum);
  const at::Tensor y = ops::apply_mlp(x.dim() == 2 ? x : x.movedim(1, -1), layer);
  count_batch(*this);
  return x.dim() == 2 ? y : y.movedim(-1, 1).contiguous(x.suggest_memory_format());
}

void SyncBatchNormImpl::split(const train::Domain& domain) {
  domain_sum_ = nullptr;
  if (domain.is_split()) {
    domain_sum_ = [domain](const at::Tensor& x) { return domain.all_reduce(x); };
  }
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SyncBatchNorm(" << options.num_features() << ", eps=" << options.eps()
         << ")";
}

}  // namespace offgrid::nn
