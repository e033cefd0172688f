// Sampling, neighbour search, grouping and interpolation on point clouds, with OpenPCDet's results.
//
// B clouds, N points, M centres, S slots for each centre, C channels. There are two layouts:
//
//                     batch         stack (the stack_ functions)
//   xyz, new_xyz      [B, N, 3]     [sum N, 3], with the sizes of the clouds in xyz_cnt [B]
//   features          [B, C, N]     [sum N, C]
//
// Index results are int32; index and count arguments are int32 or int64. Coordinates may have any
// floating dtype, and 16-bit ones are widened to float32. A squared distance is
// fma(dz, dz, fma(dx, dx, dy * dy)) on every device, and among equal ones the lowest index wins. A
// hole, which is a point that is not finite, is nobody's neighbour. Nor is a point so far away that
// this overflows.
//
// In a gather, a grouping or an interpolation, index -1 reads 0 and takes no gradient. Any other
// index outside its cloud is an error.
#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// Picks the point farthest from all picks so far, `npoint` times: [B, npoint]. The first pick is
/// point 0, or start[b]; if that is a hole, it is the next finite point, going round the cloud. No
/// point repeats while another is left, and holes come last. Slots after the N-th repeat the first
/// pick, and with `skip_holes` so do those of the holes.
at::Tensor farthest_point_sample(const at::Tensor& xyz, int64_t npoint,
                                 const std::optional<at::Tensor>& start = std::nullopt,
                                 bool skip_holes = false);

/// `npoint` is one number, or one for each cloud. `start` counts from each cloud, and the
/// [sum npoint] result from row 0 of the stack.
at::Tensor stack_farthest_point_sample(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                                       at::IntArrayRef npoint,
                                       const std::optional<at::Tensor>& start = std::nullopt,
                                       bool skip_holes = false);

/// For `ball_query` and `stack_ball_query`.
struct BallOptions {
  /// Leaves out points nearer than this, unless they are exactly at the centre.
  double min_radius = 0;
  /// Fills an empty ball with -1, so that it groups to zeros, in place of 0.
  bool mark_empty = false;
};

/// The neighbours of each centre.
struct Balls {
  at::Tensor idx;    ///< [.., M, S], counted from each cloud in both layouts
  at::Tensor count;  ///< [.., M] int32: the hits, up to S
  at::Tensor empty;  ///< [.., M] bool
};

/// @{
/// The first `nsample` points, by index, that are strictly nearer than `radius` to each centre.
/// Spare slots repeat the first.
Balls ball_query(double radius, int64_t nsample, const at::Tensor& xyz, const at::Tensor& new_xyz,
                 const BallOptions& options = {});
Balls stack_ball_query(double radius, int64_t nsample, const at::Tensor& xyz,
                       const at::Tensor& xyz_cnt, const at::Tensor& new_xyz,
                       const at::Tensor& new_cnt, const BallOptions& options = {});
/// @}

/// @{
/// The squared distances and indices of each centre's `k` nearest points, nearest first: [.., M, k]
/// each. Spare slots hold infinity and the cloud's first point, or -1 if it has none. The distances
/// are differentiable. In a stack, indices count from row 0.
std::tuple<at::Tensor, at::Tensor> knn(int64_t k, const at::Tensor& xyz, const at::Tensor& new_xyz);
std::tuple<at::Tensor, at::Tensor> stack_knn(int64_t k, const at::Tensor& xyz,
                                             const at::Tensor& xyz_cnt, const at::Tensor& new_xyz,
                                             const at::Tensor& new_cnt);
/// @}

/// @{
/// knn with k = 3 for each unknown point, but the distances are not squared and have no gradient.
std::tuple<at::Tensor, at::Tensor> three_nn(const at::Tensor& unknown, const at::Tensor& known);
std::tuple<at::Tensor, at::Tensor> stack_three_nn(const at::Tensor& unknown,
                                                  const at::Tensor& unknown_cnt,
                                                  const at::Tensor& known,
                                                  const at::Tensor& known_cnt);
/// @}

/// `idx` [B, M] gives [B, C, M].
at::Tensor gather_points(const at::Tensor& features, const at::Tensor& idx);

/// `idx` [M], counted from row 0, gives [M, C].
at::Tensor stack_gather_points(const at::Tensor& features, const at::Tensor& idx);

/// `idx` [B, M, S] gives [B, C, M, S].
at::Tensor group_points(const at::Tensor& features, const at::Tensor& idx);

/// `idx` [sum M, S], counted from each cloud, gives [sum M, C, S].
at::Tensor stack_group_points(const at::Tensor& features, const at::Tensor& xyz_cnt,
                              const at::Tensor& idx, const at::Tensor& new_cnt);

/// The sum of three points' features, each times its weight. `idx` and `weight` [B, n, 3] give
/// [B, C, n]. Both `features` and `weight` get gradients.
at::Tensor three_interpolate(const at::Tensor& features, const at::Tensor& idx,
                             const at::Tensor& weight);

/// `idx`, counted from row 0, and `weight` [n, 3] give [n, C].
at::Tensor stack_three_interpolate(const at::Tensor& features, const at::Tensor& idx,
                                   const at::Tensor& weight);

}  // namespace offgrid::ops
