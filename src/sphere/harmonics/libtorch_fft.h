// libtorch's real FFT along the last axis, made safe on any CUDA stream. The first call for each
// layout waits for the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace offgrid::sphere {

at::Tensor rfft(const at::Tensor& fields);

// Without the factor 1 / n.
void irfft(const at::Tensor& spectra, at::Tensor fields);

}  // namespace offgrid::sphere
