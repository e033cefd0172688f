// The fused kernels as registered ops.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "points/mlp/problem.h"

namespace offgrid::points::mlp {

using OptionalTensors = c10::List<std::optional<at::Tensor>>;

// A Problem in the types that a schema can hold.
struct PackedProblem {
  static PackedProblem of(Problem problem);
  [[nodiscard]] Problem unpack() const;

  OptionalTensors read;
  std::vector<at::Tensor> updated;  // the statistics of layers that use the batch
  std::vector<SymInt> settings;
  std::vector<double> rates;
  std::string_view op;
  // One for each layer if any is shared. No schema holds these, so they bypass the dispatcher.
  std::vector<ops::ProcessSum> process_sums;
};

// The result, and what the backward pass reads. The last two are empty without Pool::kMax.
struct Outputs {
  at::Tensor result;
  at::Tensor norms;
  at::Tensor best;
  at::Tensor winners;
};

Outputs forward_pass(const PackedProblem& problem);

// Read only those that were asked for.
struct Gradients {
  at::Tensor of_first;   // [rows, padded channels]: of the first pre-activations
  at::Tensor of_direct;  // [rows, in]: of each row's direct input
  std::vector<ops::MlpLayer> layers;
};

Gradients backward_pass(const PackedProblem& problem, const Outputs& outputs,
                        const at::Tensor& gradient, bool for_first, bool for_direct);

}  // namespace offgrid::points::mlp
