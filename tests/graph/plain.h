// The graph ops from plain libtorch, one message for each edge, in float64 on the CPU.
#pragma once

#include <string>

#include "support/testing.h"

namespace offgrid::test::plain {

// `weight` may be undefined. For min and max, the second result is the winning edge.
Tensors gather_reduce(const std::string& reduce, const Tensor& x, const Tensor& edges,
                      const Tensor& weight, int64_t targets);

// `edge_score` and `factor` may be undefined.
Tensor gather_attention(const Tensor& x, const Tensor& edges, const Tensor& source_score,
                        const Tensor& target_score, const Tensor& edge_score, const Tensor& factor);

}  // namespace offgrid::test::plain
