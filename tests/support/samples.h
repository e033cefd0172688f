// What rows of the op table share.
#pragma once

#include "support/op_table.h"

namespace offgrid::test {

inline Tensor normal(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }

// `formula`, on the floating inputs in float64.
inline Function in_float64(const Function& formula) {
  return [=](Tensors inputs) {
    for (Tensor& input : inputs) {
      input = input.is_floating_point() ? input.to(at::kDouble) : input;
    }
    return formula(inputs);
  };
}

// Runs `sample` with input `which` replaced.
inline std::function<void(at::Device)> with_input(const std::function<Sample()>& make, size_t which,
                                                  const Tensor& replacement) {
  return [=](at::Device device) {
    Sample sample = make();
    sample.inputs.at(which) = replacement;
    for (Tensor& input : sample.inputs) {
      input = input.to(device);
    }
    sample.run(sample.inputs);
  };
}

inline std::function<void(at::Device)> running(const std::function<Sample()>& make) {
  return [=](at::Device device) { with_input(make, 0, make().inputs[0])(device); };
}

}  // namespace offgrid::test
