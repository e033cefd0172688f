// An optimiser's state as named tensors: "PARAMETER/FIELD", and "rates" for its groups.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/optim/optimizer.h>

#include "offgrid/train/weights.h"

namespace offgrid::train {

// "Adam", "SGD" and so on. Throws for a kind whose state is unknown.
std::string kind_of(const torch::optim::Optimizer& optimizer);

NamedTensors optimizer_state(const torch::optim::Optimizer& optimizer,
                             const torch::nn::Module& model);

class PendingOptimizerLoad {
 public:
  // Throws if `stored` does not fit. `source` begins the message.
  PendingOptimizerLoad(const torch::optim::Optimizer& optimizer, const torch::nn::Module& model,
                       NamedTensors stored, const std::string& source);

  void apply(torch::optim::Optimizer& optimizer) &&;

 private:
  std::vector<std::pair<void*, std::unique_ptr<torch::optim::OptimizerParamState>>> states_;
  at::Tensor rates_;
};

}  // namespace offgrid::train
