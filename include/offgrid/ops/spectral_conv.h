// Convolution on the sphere as a mix of channels in each degree. Both ops compute as the transforms
// do, and are differentiable to any order.
#pragma once

#include "offgrid/ops/harmonics.h"

namespace offgrid::ops {

/// Complex [B, Cin, L, L] to [B, Cout, L, L]. In each of G groups, channel o of degree l becomes
/// the sum over i of weight[g, i, o, l] times channel i. Entries with m > l are taken for 0.
///
/// `weight` is complex [G, Cin / G, Cout / G, L], and is cast to the coefficients' precision. It is
/// not copied if the degrees come first in memory, as in weight.permute({3, 0, 1, 2}).
at::Tensor mix_degrees(const at::Tensor& coefficients, const at::Tensor& weight);

/// inverse_sht(mix_degrees(sht(x, from), weight), to), for x [B, Cin, nlat, nlon] and plans of one
/// L. On CUDA it never stores the zeros where m > l, and saves half the memory for its gradient.
at::Tensor spectral_conv(const at::Tensor& x, const at::Tensor& weight, const HarmonicPlan& from,
                         const HarmonicPlan& to);

}  // namespace offgrid::ops
