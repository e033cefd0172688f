// Adam and AdamW on libtorch's fused kernel, which its C++ optimisers leave unused.
#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

namespace offgrid::train {

/// The same options, state and formula as the base class, in a few launches for all parameters
/// together instead of about ten for each. Parameters may have any strides, but gradients must not
/// be sparse. A parameter that is listed twice takes one step, with the options of its first group.
/// A complex parameter counts as two real ones, as in Python; the base class gets those wrong.
class FusedAdam : public torch::optim::Adam {
 public:
  using Adam::Adam;
  /// Skips the parameters without a gradient, and returns the loss of `closure` if there is one.
  at::Tensor step(LossClosure closure = nullptr) override;
};

/// To torch::optim::AdamW what FusedAdam is to Adam.
class FusedAdamW : public torch::optim::AdamW {
 public:
  using AdamW::AdamW;
  /// As FusedAdam::step, with the weight decay apart from the gradient.
  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace offgrid::train
