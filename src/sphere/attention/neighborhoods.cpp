#include "sphere/attention/neighborhoods.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace offgrid::sphere {
namespace {

constexpr std::string_view kNeighborhoodPlan = "NeighborhoodPlanS2";

double haversine(double angle) { return std::pow(std::sin(angle / 2), 2); }

// The most steps along a ring of `columns` by which two points at these colatitudes can differ, and
// be within `radius`. They must be so at no steps.
int reach_between(double first, double second, double radius, int64_t columns) {
  const double spare = std::max(haversine(radius) - haversine(first - second), 0.0);
  const double sines = std::sin(first) * std::sin(second);
  if (spare >= sines || radius >= std::numbers::pi) {
    return static_cast<int>(columns / 2);
  }
  return static_cast<int>(std::asin(std::sqrt(spare / sines)) / std::numbers::pi *
                          static_cast<double>(columns));
}

}  // namespace

Neighborhoods::Neighborhoods(const Grid& from, const Grid& to, std::optional<double> theta_cutoff)
    : keys(from.shape), queries(to.shape), by_query_row(to.shape.rows) {
  const int64_t ring = std::max(keys.columns, queries.columns);
  TORCH_CHECK(ring % keys.columns == 0 && ring % queries.columns == 0, kNeighborhoodPlan,
              ": one grid's nlon must divide the other's, but they are ", keys.columns, " and ",
              queries.columns);
  const double cutoff =
      cutoff_for(kNeighborhoodPlan, keys.columns < queries.columns ? from : to, theta_cutoff);
  const double radius = 1.001 * cutoff;
  int64_t starved = 0;
  for (int64_t row = 0; row < queries.rows; ++row) {
    const double theta = to.colatitudes[row];
    int widest = -1;
    for (auto other =
             std::ranges::lower_bound(from.colatitudes, theta - radius) - from.colatitudes.begin();
         other < keys.rows && from.colatitudes[other] <= theta + radius; ++other) {
      if (from.weights[other] > 0) {
        const int reach = reach_between(theta, from.colatitudes[other], radius, ring);
        by_query_row[row].push_back(
            {static_cast<int>(other), reach, std::log(from.weights[other])});
        widest = std::max(widest, reach);
      }
    }
    // A query may lie halfway between two keys.
    starved += widest < ring / keys.columns / 2 ? 1 : 0;
  }
  if (starved > 0) {
    TORCH_WARN(kNeighborhoodPlan, ": theta_cutoff ", cutoff, " leaves cells of ", starved,
               " of the ", queries.rows, " output rows without input; their mean is 0");
  }
}

Neighborhoods::Neighborhoods(const Neighborhoods& whole, ops::Rows key_rows, ops::Rows query_rows)
    : keys{key_rows.size(), whole.keys.columns},
      queries{query_rows.size(), whole.queries.columns},
      by_query_row(whole.by_query_row.begin() + query_rows.begin,
                   whole.by_query_row.begin() + query_rows.end) {
  for (std::vector<Arc>& arcs : by_query_row) {
    for (Arc& arc : arcs) {
      arc.row -= static_cast<int>(key_rows.begin);
    }
  }
}

std::vector<std::vector<Arc>> Neighborhoods::arcs_by_row(bool by_key) const {
  if (!by_key) {
    return by_query_row;
  }
  std::vector<std::vector<Arc>> by_key_row(keys.rows);
  for (int row = 0; row < queries.rows; ++row) {
    for (const Arc& arc : by_query_row[row]) {
      by_key_row[arc.row].push_back({row, arc.reach, arc.log_weight});
    }
  }
  return by_key_row;
}

ArcLists Neighborhoods::lists(bool by_key, int64_t heads, at::Device device) const {
  const std::vector<at::Tensor>& made = tables.on(device, by_key ? 1 : 0, [&] {
    std::vector<int64_t> starts{0};
    std::vector<Arc> arcs;
    for (const std::vector<Arc>& row : arcs_by_row(by_key)) {
      arcs.insert(arcs.end(), row.begin(), row.end());
      starts.push_back(std::ssize(arcs));
    }
    return std::vector{to_tensor(starts, at::kLong), to_tensor(arcs, at::kLong)};
  });
  return {table_data<int64_t>(made[0]), table_data<Arc>(made[1]), by_key ? keys : queries,
          by_key ? queries : keys, heads};
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

NeighborhoodPlanS2::NeighborhoodPlanS2(const SphereGrid& from, const SphereGrid& to,
                                       std::optional<double> theta_cutoff)
    : neighborhoods_(
          std::make_shared<const sphere::Neighborhoods>(from.grid(), to.grid(), theta_cutoff)) {}

std::vector<Rows> NeighborhoodPlanS2::rows_read() const {
  std::vector<Rows> reads;
  for (const std::vector<sphere::Arc>& arcs : neighborhoods_->by_query_row) {
    reads.push_back(arcs.empty() ? Rows() : Rows{arcs.front().row, arcs.back().row + 1});
  }
  return reads;
}

NeighborhoodPlanS2 NeighborhoodPlanS2::cropped(Rows from, Rows to) const {
  return NeighborhoodPlanS2(
      std::make_shared<const sphere::Neighborhoods>(*neighborhoods_, from, to));
}

}  // namespace offgrid::ops
