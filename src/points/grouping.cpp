// The public gathers, groupings and interpolations.
#include <ATen/OpMathType.h>

#include "offgrid/ops/points.h"

#include "core/checks.h"
#include "core/op.h"
#include "points/layout.h"
#include "points/neighbours.h"

namespace offgrid::ops {
namespace {

using at::Tensor;

Tensor accumulator_weight(std::string_view op, const Tensor& weight, const Tensor& features) {
  core::check_floating(op, "features", features);
  core::check_floating(op, "weight", weight);
  const at::ScalarType dtype = at::toOpMathType(features.scalar_type());
  return weight.scalar_type() == dtype ? weight : weight.to(dtype);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  using core::define_composite;
  define_composite(library, "gather_points(Tensor features, Tensor idx) -> Tensor", gather_points);
  define_composite(library, "stack_gather_points(Tensor features, Tensor idx) -> Tensor",
                   stack_gather_points);
  define_composite(library, "group_points(Tensor features, Tensor idx) -> Tensor", group_points);
  define_composite(
      library,
      "stack_group_points(Tensor features, Tensor xyz_cnt, Tensor idx, Tensor new_cnt) -> Tensor",
      stack_group_points);
  define_composite(library,
                   "three_interpolate(Tensor features, Tensor idx, Tensor weight) -> Tensor",
                   three_interpolate);
  define_composite(library,
                   "stack_three_interpolate(Tensor features, Tensor idx, Tensor weight) -> Tensor",
                   stack_three_interpolate);
}

}  // namespace

Tensor gather_points(const Tensor& features, const Tensor& idx) {
  constexpr std::string_view kOp = "gather_points";
  core::check_shape(kOp, "features", features, {-1, -1, -1}, "[B, C, N]");
  core::check_shape(kOp, "idx", idx, {features.sym_size(0), -1}, "[B, M]");
  return points::gather(features, {.op = kOp, .index = idx});
}

Tensor stack_gather_points(const Tensor& features, const Tensor& idx) {
  constexpr std::string_view kOp = "stack_gather_points";
  core::check_shape(kOp, "features", features, {-1, -1}, "[N, C]");
  core::check_shape(kOp, "idx", idx, {-1}, "[M]");
  return points::gather(features, {.op = kOp, .index = idx});
}

Tensor group_points(const Tensor& features, const Tensor& idx) {
  constexpr std::string_view kOp = "group_points";
  core::check_shape(kOp, "features", features, {-1, -1, -1}, "[B, C, N]");
  core::check_shape(kOp, "idx", idx, {features.sym_size(0), -1, -1}, "[B, M, S]");
  return points::gather(features, {.op = kOp, .index = idx});
}

Tensor stack_group_points(const Tensor& features, const Tensor& xyz_cnt, const Tensor& idx,
                          const Tensor& new_cnt) {
  constexpr std::string_view kOp = "stack_group_points";
  core::check_shape(kOp, "features", features, {-1, -1}, "[N, C]");
  core::check_shape(kOp, "idx", idx, {-1, -1}, "[M, S]");
  core::check_index(kOp, "xyz_cnt", xyz_cnt);
  return points::gather(features,
                        {.op = kOp, .index = idx, .xyz_cnt = xyz_cnt, .new_cnt = new_cnt});
}

Tensor three_interpolate(const Tensor& features, const Tensor& idx, const Tensor& weight) {
  constexpr std::string_view kOp = "three_interpolate";
  core::check_shape(kOp, "features", features, {-1, -1, -1}, "[B, C, N]");
  core::check_shape(kOp, "idx", idx, {features.sym_size(0), -1, 3}, "[B, n, 3]");
  return points::gather(
      features, {.op = kOp, .index = idx, .weight = accumulator_weight(kOp, weight, features)});
}

Tensor stack_three_interpolate(const Tensor& features, const Tensor& idx, const Tensor& weight) {
  constexpr std::string_view kOp = "stack_three_interpolate";
  core::check_shape(kOp, "features", features, {-1, -1}, "[N, C]");
  core::check_shape(kOp, "idx", idx, {-1, 3}, "[n, 3]");
  return points::gather(
      features, {.op = kOp, .index = idx, .weight = accumulator_weight(kOp, weight, features)});
}

}  // namespace offgrid::ops
