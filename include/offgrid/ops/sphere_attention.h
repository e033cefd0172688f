// Attention to the cells within a distance on the sphere.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "offgrid/ops/sphere.h"

namespace offgrid::sphere {
struct Neighborhoods;
}

namespace offgrid::ops {

/// For each cell of `to`, the cells of `from` within 1.001 `theta_cutoff` radians. One grid's nlon
/// must divide the other's. The default cutoff is the widest gap between the rows of the grid with
/// the smaller nlon, or of `to` on a tie. It warns if a cell has no neighbour of any weight. Shared
/// as a SphereGrid is.
class NeighborhoodPlanS2 {
 public:
  /// Keys and values lie on `from`, and queries on `to`.
  NeighborhoodPlanS2(const SphereGrid& from, const SphereGrid& to,
                     std::optional<double> theta_cutoff = std::nullopt);

  /// The rest is for the library's own use.
  [[nodiscard]] const sphere::Neighborhoods& neighborhoods() const { return *neighborhoods_; }
  /// For each row of the queries, the keys' rows that it sees.
  [[nodiscard]] std::vector<Rows> rows_read() const;
  /// The plan between these rows. `from` must hold all that `to` sees.
  [[nodiscard]] NeighborhoodPlanS2 cropped(Rows from, Rows to) const;

 private:
  explicit NeighborhoodPlanS2(std::shared_ptr<const sphere::Neighborhoods> neighborhoods)
      : neighborhoods_(std::move(neighborhoods)) {}

  std::shared_ptr<const sphere::Neighborhoods> neighborhoods_;
};

/// The mean of `value` over each query's neighbours, in proportion to w exp(scale query . key),
/// where w is the quadrature weight of the key's row. It is 0 where there is none.
///
/// `query` is [B, *to, H, D], `key` [B, *from, H, D], `value` [B, *from, H, Dv] and the result
/// [B, *to, H, Dv], all of one dtype. `scale` is 1 / sqrt(D) by default. It computes in float32 or
/// float64, repeats bit for bit, and is differentiable once.
at::Tensor neighborhood_attention_s2(const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const NeighborhoodPlanS2& plan,
                                     std::optional<double> scale = std::nullopt);

}  // namespace offgrid::ops
