// The definitions of the point ops, in plain loops and plain libtorch on the CPU.
#pragma once

#include "offgrid/ops/point_mlp.h"

#include "support/testing.h"

namespace offgrid::test::plain {

// These take one cloud, float32 or float64, and count from its first point.
Tensor farthest(const Tensor& xyz, int64_t npoint, int64_t start = 0);
// The indices, the counts and the flags of empty balls.
Tensors balls(const Tensor& xyz, const Tensor& centres, double radius, int64_t nsample,
              double min_radius = 0);
// The squared distances, in float64, and the indices.
Tensors nearest(const Tensor& xyz, const Tensor& centres, int64_t k);

// Runs `of_cloud` on each cloud of a batch, or of a stack if there are counts, and joins the
// results. In a stack, result number `counted_from_stack` gets its cloud's first row added, unless
// it is -1.
Tensors each_cloud(const Tensor& xyz, const Tensor& xyz_cnt, const Tensor& centres,
                   const Tensor& new_cnt, int counted_from_stack,
                   const std::function<Tensors(const Tensor&, const Tensor&)>& of_cloud);

// `features` at `idx` in float64, with the channels last; -1 reads 0. With counts, a stack's
// indices count from their cloud.
Tensor look_up(const Tensor& features, const Tensor& idx, const Tensor& xyz_cnt = {},
               const Tensor& new_cnt = {});

// On [.., channels], in float64. It updates running statistics.
Tensor mlp(Tensor x, ops::MlpLayers layers);

// In either layout.
Tensor grouped_mlp(const Tensor& xyz, const Tensor& new_xyz, const Tensor& features,
                   const Tensor& idx, ops::MlpLayers layers, const ops::GroupedMlpOptions& options,
                   const Tensor& xyz_cnt = {}, const Tensor& new_cnt = {});
Tensor interpolate(const Tensor& features, const Tensor& idx, const Tensor& weight);
Tensor interpolated_mlp(const Tensor& features, const Tensor& idx, const Tensor& weight,
                        const Tensor& skip, ops::MlpLayers layers);

}  // namespace offgrid::test::plain
