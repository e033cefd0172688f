// LayerNorm by its formula.
#pragma once

#include "support/testing.h"

namespace offgrid::test::plain {

// `in` is x, weight, bias and perhaps the residual.
inline Tensor layer_norm(const Tensors& in, double eps) {
  const Tensor centred = in[0] - in[0].mean(-1, /*keepdim=*/true);
  const Tensor y =
      in[1] * centred * (centred.square().mean(-1, /*keepdim=*/true) + eps).rsqrt() + in[2];
  return in.size() > 3 ? y + in[3] : y;
}

}  // namespace offgrid::test::plain
