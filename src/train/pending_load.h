// Loading in two steps, so that a checkpoint can check all its parts before it changes any.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "offgrid/train/weights.h"

namespace offgrid::train {

class PendingLoad {
 public:
  // Throws as load_state_dict does. `source` begins the message.
  PendingLoad(const torch::nn::Module& model, const NamedTensors& stored,
              const LoadOptions& options, const std::string& source);

  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers need no report
  LoadReport apply() const;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from
  LoadReport report_;
};

}  // namespace offgrid::train
