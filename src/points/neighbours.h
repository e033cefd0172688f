// The differentiable maps between the features of points and of slots. The three are each other's
// derivatives, and so differentiable to any order.
#pragma once

#include <cstdint>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "core/sizes.h"

namespace offgrid::points {

// Which points each slot reads. Features are [B, C, N] with an index [B, slots..], or [N, C] with
// an index [items, slots..]; values are [B or items, C, slots..].
struct NeighbourLists {
  std::string_view op;
  at::Tensor index;
  at::Tensor weight;  // optional, in the features' accumulator: both then have a last axis of 3
  // Optional, for [N, C] features. Without them an index counts from row 0.
  at::Tensor xyz_cnt;
  at::Tensor new_cnt;
};

at::Tensor gather(const at::Tensor& features, const NeighbourLists& lists);

// The transpose of gather, for features of `feature_sizes`.
at::Tensor scatter_add(const at::Tensor& values, const NeighbourLists& lists,
                       core::SizesRef feature_sizes);

// The index as int32 rows of all clouds laid end to end, checked. Only the sizes' points are read.
// With coordinates, a slot is -1 if its point or its centre is not finite.
at::Tensor resolve_rows(const NeighbourLists& lists, core::SizesRef feature_sizes,
                        const at::Tensor& xyz = {}, const at::Tensor& new_xyz = {});

}  // namespace offgrid::points
