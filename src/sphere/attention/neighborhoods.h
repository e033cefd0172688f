// What ops::NeighborhoodPlanS2 holds.
#pragma once

#include <optional>
#include <vector>

#include "offgrid/ops/sphere_attention.h"

#include "sphere/attention/kernels.h"
#include "sphere/grid.h"

namespace offgrid::sphere {

struct Neighborhoods {
  Neighborhoods(const Grid& from, const Grid& to, std::optional<double> theta_cutoff);
  Neighborhoods(const Neighborhoods& whole, ops::Rows key_rows, ops::Rows query_rows);

  // These two are of each query, or of each key.
  [[nodiscard]] std::vector<std::vector<Arc>> arcs_by_row(bool by_key) const;
  [[nodiscard]] ArcLists lists(bool by_key, int64_t heads, at::Device device) const;

  Shape keys;
  Shape queries;
  std::vector<std::vector<Arc>> by_query_row;
  Tables tables;
  Tables tiles;
};

}  // namespace offgrid::sphere
