// Edge lists between points that are near each other, with torch_cluster's arguments.
//
// Points are floating point, [N, D] for any D > 0. A batch vector is int32 or int64, [N], and
// sorted, and only points of one set are paired. A point that is not finite is in no pair. The
// result is int64 [2, E], sorted by centre, and has no gradient. All of these wait for the device.
#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// Which row of an edge list has the centres.
enum class Flow : uint8_t {
  kSourceToTarget,  ///< neighbours are in row 0, and their centres in row 1, as layers take them
  kTargetToSource,  ///< the other way round
};

/// For `radius_graph`.
struct RadiusGraphOptions {
  bool loop = false;  ///< whether a point is its own candidate
  /// Keeps only the first of a centre's neighbours. Edges may then lack their reverse.
  std::optional<int64_t> max_num_neighbors = std::nullopt;
  Flow flow = Flow::kSourceToTarget;  ///< by default, as the graph layers take it
  /// The number of sets. Giving it saves one wait for the device.
  std::optional<int64_t> batch_size = std::nullopt;
};

/// For `knn_graph`.
struct KnnGraphOptions {
  /// @{
  /// As in RadiusGraphOptions.
  bool loop = false;
  Flow flow = Flow::kSourceToTarget;
  /// @}
  bool cosine = false;  ///< ranks by 1 - cos. A zero vector has the cosine 0 with every other
  std::optional<int64_t> batch_size = std::nullopt;  ///< the number of sets
};

/// For `radius`.
struct RadiusOptions {
  /// @{
  /// As in RadiusGraphOptions.
  std::optional<int64_t> max_num_neighbors = std::nullopt;
  std::optional<int64_t> batch_size = std::nullopt;
  /// @}
};

/// For `knn` between two sets of points.
struct KnnOptions {
  /// @{
  /// As in KnnGraphOptions.
  bool cosine = false;
  std::optional<int64_t> batch_size = std::nullopt;
  /// @}
};

/// Joins each point to those strictly nearer than `r`, which follow in order of index.
at::Tensor radius_graph(const at::Tensor& x, double r,
                        const std::optional<at::Tensor>& batch = std::nullopt,
                        const RadiusGraphOptions& options = {});

/// Joins each point to its `k` nearest, or to all if there are fewer. They follow in order of
/// distance, and then of index.
at::Tensor knn_graph(const at::Tensor& x, int64_t k,
                     const std::optional<at::Tensor>& batch = std::nullopt,
                     const KnnGraphOptions& options = {});

/// @{
/// The same two between the centres `y`, in row 0, and their neighbours among `x`, in row 1. Give
/// both batch vectors or neither.
at::Tensor radius(const at::Tensor& x, const at::Tensor& y, double r,
                  const std::optional<at::Tensor>& batch_x = std::nullopt,
                  const std::optional<at::Tensor>& batch_y = std::nullopt,
                  const RadiusOptions& options = {});
at::Tensor knn(const at::Tensor& x, const at::Tensor& y, int64_t k,
               const std::optional<at::Tensor>& batch_x = std::nullopt,
               const std::optional<at::Tensor>& batch_y = std::nullopt,
               const KnnOptions& options = {});
/// @}

}  // namespace offgrid::ops
