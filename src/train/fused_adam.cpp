#include "offgrid/train/fused_adam.h"

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include "io/device_faults.h"
#include "train/real_view.h"

namespace offgrid::train {
namespace {

using at::Tensor;

// The kernel walks through memory, so a parameter, its gradient and its state must all be dense
// and laid out alike. `like` is dense.
bool is_laid_out_like(const Tensor& tensor, const Tensor& like) {
  TORCH_CHECK(!tensor.is_sparse() && tensor.sizes() == like.sizes(),
              "FusedAdam: a parameter of shape ", like.sizes(),
              " has a gradient or a state that is sparse, or of shape ", tensor.sizes());
  return tensor.strides() == like.strides() && !tensor.is_conj() &&
         tensor.dtype() == like.dtype() && tensor.device() == like.device();
}

// Creates the moment, or follows a parameter whose data was replaced.
const Tensor& moment_for(Tensor& moment, const Tensor& parameter) {
  if (!moment.defined()) {
    moment = at::zeros_like(parameter);
  } else if (!is_laid_out_like(moment, parameter)) {
    moment = at::empty_like(parameter).copy_(moment);
  }
  return moment;
}

// Parameters that one call can update.
struct Batch {
  std::vector<Tensor> parameters;
  std::vector<Tensor> gradients;
  std::vector<Tensor> means;
  std::vector<Tensor> squares;
  std::vector<Tensor> highest_squares;
  std::vector<std::pair<size_t, Tensor>> sliced;  // those for which `parameters` has a dense copy

  template <class State>
  void add(const Tensor& parameter, State& state, bool amsgrad) {
    if (parameter.is_non_overlapping_and_dense()) {
      parameters.push_back(parameter);
    } else {
      sliced.emplace_back(parameters.size(), parameter);
      parameters.push_back(at::empty_like(parameter));
    }
    const Tensor& dense = parameters.back();
    const Tensor& gradient = parameter.grad();
    gradients.push_back(is_laid_out_like(gradient, dense) ? gradient
                                                          : at::empty_like(dense).copy_(gradient));
    means.push_back(moment_for(state.exp_avg(), dense));
    squares.push_back(moment_for(state.exp_avg_sq(), dense));
    if (amsgrad) {
      highest_squares.push_back(moment_for(state.max_exp_avg_sq(), dense));
    }
  }

  template <class Options, class Kernel>
  void update(int64_t step, const Options& options, const Kernel& kernel) const {
    for (const auto& [i, parameter] : sliced) {
      parameters[i].copy_(parameter);
    }
    const std::vector<Tensor> steps(parameters.size(),
                                    at::full({}, step, parameters[0].options().dtype(at::kFloat)));
    kernel(real_views(parameters), real_views(gradients), real_views(means), real_views(squares),
           real_views(highest_squares), steps, options.lr(), std::get<0>(options.betas()),
           std::get<1>(options.betas()), options.weight_decay(), options.eps(), options.amsgrad(),
           /*maximize=*/false);
    // The kernel does not, and a backward pass that still needs the old values must throw.
    for (const Tensor& parameter : parameters) {
      parameter.unsafeGetTensorImpl()->bump_version();
    }
    for (const auto& [i, parameter] : sliced) {
      parameter.copy_(parameters[i]);
    }
  }
};

template <class Options, class State, class Kernel>
Tensor fused_step(torch::optim::Optimizer& optimizer,
                  const torch::optim::Optimizer::LossClosure& closure, const Kernel& kernel) {
  Tensor loss;
  if (closure != nullptr) {
    const at::AutoGradMode with_gradient(true);
    loss = closure();
  }
  io::raise_device_fault(at::RecordFunction::currentThreadId());
  const at::NoGradGuard no_gradient;
  ska::flat_hash_set<const void*> stepped;
  // Parameters that set_data tied have a gradient each, and would race within one launch.
  ska::flat_hash_map<const void*, int> updates_at;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    stepped.reserve(stepped.size() + group.params().size());
    updates_at.reserve(updates_at.size() + group.params().size());
    std::map<std::tuple<int, int64_t, at::ScalarType, at::DeviceType, at::DeviceIndex>, Batch>
        batches;
    for (const Tensor& parameter : group.params()) {
      if (!parameter.grad().defined() || !stepped.insert(parameter.unsafeGetTensorImpl()).second) {
        continue;
      }
      auto& slot = optimizer.state()[parameter.unsafeGetTensorImpl()];
      if (slot == nullptr) {
        slot = std::make_unique<State>();
      }
      auto& state = static_cast<State&>(*slot);
      batches[{updates_at[parameter.const_data_ptr()]++, ++state.step(), parameter.scalar_type(),
               parameter.device().type(), parameter.device().index()}]
          .add(parameter, state, options.amsgrad());
    }
    for (const auto& [key, batch] : batches) {
      batch.update(std::get<1>(key), options, kernel);
    }
  }
  return loss;
}

}  // namespace

Tensor FusedAdam::step(LossClosure closure) {
  return fused_step<torch::optim::AdamOptions, torch::optim::AdamParamState>(
      *this, closure, [](const auto&... arguments) { at::_fused_adam_(arguments...); });
}

Tensor FusedAdamW::step(LossClosure closure) {
  return fused_step<torch::optim::AdamWOptions, torch::optim::AdamWParamState>(
      *this, closure, [](const auto&... arguments) { at::_fused_adamw_(arguments...); });
}

}  // namespace offgrid::train
