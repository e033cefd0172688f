// Loading in two steps, so that a checkpoint can check all its parts before it changes any.
#pragma once

#include <string>

#include "offgrid/train/weights.h"

namespace offgrid::train {

class PendingLoad {
 public:
  // Throws as load_weights does. `source` begins the message.
  PendingLoad(const torch::nn::Module& model, const io::TensorFile& stored,
              const LoadOptions& options, const std::string& source);

  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers need no report
  LoadReport apply() const;

 private:
  NamedTensors own_;
  NamedTensors values_;  // by the model's names
  LoadReport report_;
};

}  // namespace offgrid::train
