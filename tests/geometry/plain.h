// The geometry ops by their definitions: on the CPU, in float64, and over all pairs.
#pragma once

#include <optional>

#include "support/testing.h"

namespace offgrid::test::plain {

struct Proximity {
  std::optional<double> radius;  // else the nearest
  int64_t most = 1 << 30;
  bool drops_loops = false;
  bool cosine = false;
};

// With the centres in row 0. The batch vectors may be undefined.
Tensor near_pairs(const Tensor& x, const Tensor& y, const Tensor& batch_x, const Tensor& batch_y,
                  const Proximity& rule);

// {edge_index, shifts, count}. It tries the images within `reach` cells of a pair's nearest.
Tensors neighbor_list(const Tensor& pos, double cutoff, const Tensor& cell, const Tensor& pbc,
                      const Tensor& batch, int64_t reach);

// The sum of each edge's message into its target.
Tensor sum_by_target(const Tensor& messages, const Tensor& edge_index, int64_t targets);

// The rows of either end of each edge.
Tensor at_sources(const Tensor& x, const Tensor& edge_index);
Tensor at_targets(const Tensor& x, const Tensor& edge_index);

Tensor additive_scores(const Tensor& x_src, const Tensor& x_dst, const Tensor& att,
                       const Tensor& edge_index, const Tensor& edge_attr, const Tensor& weight);
Tensor gather_relu_sum(const Tensor& x, const Tensor& edge_attr, const Tensor& edge_index,
                       const Tensor& weight, int64_t targets);
// The sum of each edge's `values`, weighted by the softmax of `scores` [E, H] over its target.
Tensor attend(const Tensor& scores, const Tensor& values, const Tensor& edge_index,
              int64_t targets);
Tensor tabulated_filter_conv(const Tensor& x, const Tensor& positions, const Tensor& table,
                             const Tensor& edge_index, int64_t targets);
// Equivariant if `direction` is defined.
Tensor filter_conv(const Tensor& x, const Tensor& basis, const Tensor& weight,
                   const Tensor& direction, const Tensor& edge_index, int64_t targets);

}  // namespace offgrid::test::plain
