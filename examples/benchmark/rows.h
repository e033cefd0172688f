// What the benchmark runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::bench {

// From the differentiable inputs to the result. Everything else is captured.
using Computation = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

struct Rival {
  std::string name;
  Computation run;
};

// Our op, and the ways to get the same result from plain libtorch.
struct Contest {
  // These get gradients. Without either, there is no backward pass.
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> parameters;
  Computation ours;
  std::vector<Rival> rivals;
  Computation reference;  // checks our result; the first rival does if there is none
  // The fewest bytes that any implementation must move, or 0 where arithmetic is the limit.
  double forward_bytes = 0;
  double train_bytes = 0;
  // Ties may share a gradient out differently, which leaves its product with the input alone.
  bool has_ties = false;
  // On CUDA, the work is queued while the GPU is still busy, so that its launches do not count.
  bool hides_launches = false;
  // A smaller contest to check, where the reference could not hold this one.
  std::function<Contest()> checked_instead;
};

struct Row {
  std::string family;
  std::string workload;
  std::string op;
  std::string dtype;
  std::function<Contest(at::Device)> prepare;

  [[nodiscard]] std::string key() const { return family + "," + workload + "," + op + "," + dtype; }
};

std::vector<Row> scatter_rows();
std::vector<Row> graph_rows();
std::vector<Row> point_op_rows();
std::vector<Row> point_layer_rows();
std::vector<Row> sphere_rows();
std::vector<Row> attention_rows();

}  // namespace offgrid::bench
