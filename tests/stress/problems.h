// Ops of each family on sizes and options that a seed draws. The sizes are large enough for the
// fast kernels, which the table of ops is not.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/testing.h"

namespace offgrid::test {

using Shapes = std::vector<std::vector<int64_t>>;

// A batch of any number of samples, which do not affect each other.
struct Problem {
  Shapes samples;  // of the first inputs, without the leading axis of samples
  Shapes weights;  // of the others
  std::function<Tensor(const Tensors&)> run;
  bool has_16_bits = true;

  // Standard normal samples, and weights that keep results of about that size.
  [[nodiscard]] Tensors inputs(int64_t batch, at::TensorOptions options) const;
  [[nodiscard]] std::string label() const;
};

enum class Sizes : uint8_t {
  kAny,
  kWide,  // few rows for so many elements, so that 2^31 of those fit in memory
};

int problem_kinds();
std::string problem_name(int kind);

// It also seeds libtorch's generator.
Problem draw_problem(int kind, uint64_t seed, Sizes sizes = Sizes::kAny);

// The result, and then the gradient of each input. All samples have the same cotangent.
Tensors result_and_gradients(const Problem& problem, const Tensors& inputs);

// The largest error is within `tolerance` of the largest value, so that one wrong element shows.
testing::AssertionResult agree(const Tensor& actual, const Tensor& expected, double tolerance);

}  // namespace offgrid::test
