// DISCO by its definition, in float64 on the CPU, and psi to try it with.
#pragma once

#include "offgrid/ops/disco.h"

#include "support/testing.h"

namespace offgrid::test::plain {

using Shape = ops::DiscoPlan::Shape;

// From a dense [K, Hc, Hf, Wf] tensor. Zeros are no entries.
ops::Psi sparse_psi(const Tensor& dense);

// Scattered entries whose values are whole numbers from -3 to 3.
ops::Psi random_psi(int64_t kernels, Shape fine, Shape coarse, double density);

ops::Psi on(const ops::Psi& psi, at::Device device);

// The raw op or its transpose, with psi's arrays spelt out.
Tensor raw_contract(const Tensor& x, const ops::Psi& psi, Shape result, bool transposes);

Tensor contract(const Tensor& x, const ops::Psi& psi, Shape result, bool transposes);

// A layer from a contraction and einsum, in the arguments' dtype. It is differentiable if that is.
Tensor layer(const Tensor& x, const Tensor& weight, const Tensor& bias, bool transposes,
             const std::function<Tensor(const Tensor&)>& contraction);

}  // namespace offgrid::test::plain
