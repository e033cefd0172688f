// Groups of very unequal size.
#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace offgrid::bench {

// The group of rank r has a share of r^-skew of the rows, and the ranks are spread over the groups.
at::Tensor zipf_lengths(int64_t groups, int64_t rows, double skew);

at::Tensor offsets_of(const at::Tensor& lengths);

}  // namespace offgrid::bench
