// Checks derivatives against finite differences, which libtorch cannot do by itself.
#pragma once

#include <functional>

#include "support/testing.h"

namespace offgrid::test {

// The first result is the differentiable one.
using Function = std::function<Tensors(const Tensors&)>;

// Differentiates with respect to each floating input, which must be float64 and away from ties.
// Small inputs are perturbed element by element, large ones along random directions.
testing::AssertionResult gradcheck(const Function& function, const Tensors& inputs);

// The same for the backward pass, as a function of the inputs and the cotangent. It also checks
// that the backward pass gives the same values when it is itself being recorded.
testing::AssertionResult gradgradcheck(const Function& function, const Tensors& inputs);

// The gradient of each floating input; zeros for one that the result does not depend on.
Tensors gradients(const Function& function, const Tensors& inputs, const Tensor& cotangent,
                  bool create_graph = false);

}  // namespace offgrid::test
