// Samples a filter basis on two grids, and normalises it.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "core/kernel/cpu/parallel.h"
#include "sphere/entries.h"
#include "sphere/grid.h"

namespace offgrid::sphere {
namespace {

constexpr std::string_view kPsiOp = "disco_psi";
using std::numbers::pi;
constexpr double kTiny = 1e-9;

enum class Norm : uint8_t { kNone, kNodal, kMean, kSupport, kModal, kGeometric };

Norm norm_named(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Norm>, 8> kNames{
      {{"none", Norm::kNone},
       {"nodal", Norm::kNodal},
       {"individual", Norm::kNodal},
       {"mean", Norm::kMean},
       {"support", Norm::kSupport},
       {"modal", Norm::kModal},
       {"geometric", Norm::kGeometric},
       {"area ratio", Norm::kGeometric}}};
  const auto* found = std::ranges::find(kNames, name, [](const auto& pair) { return pair.first; });
  TORCH_CHECK(found != kNames.end(), kPsiOp, ": unknown basis_norm_mode '", name,
              "'; the modes are none, nodal, mean, support, modal and geometric");
  return found->second;
}

// A fine cell, as seen from longitude 0 of a coarse row.
struct Cell {
  int32_t row;
  int32_t longitude;
  double r;
  double phi;
};

std::vector<Cell> cells_in_cap(double centre, double radius, const Grid& fine) {
  const auto columns = static_cast<int32_t>(fine.shape.columns);
  std::vector<Cell> cells;
  for (int32_t row = 0; row < fine.shape.rows; ++row) {
    const double theta = fine.colatitudes[row];
    const auto add = [&](int32_t longitude) {
      const double lambda = 2 * pi * longitude / columns;
      const double x = std::cos(centre) * std::sin(theta) * std::cos(lambda) -
                       std::sin(centre) * std::cos(theta);
      const double y = std::sin(theta) * std::sin(lambda);
      const double z = std::sin(centre) * std::sin(theta) * std::cos(lambda) +
                       std::cos(centre) * std::cos(theta);
      const double r = std::atan2(std::hypot(x, y), z);
      if (r <= radius) {
        // At the centre, phi would be rounding noise.
        const bool is_centre = r < 1e-12;
        cells.push_back({.row = row,
                         .longitude = longitude,
                         .r = is_centre ? 0 : r,
                         .phi = is_centre ? 0 : std::atan2(y, x)});
      }
      return r <= radius;
    };
    // The distance grows both ways from longitude 0, so the cap meets a ring in one arc.
    int32_t east = 0;
    while (east < columns && add(east)) {
      ++east;
    }
    const auto eastern_cells = std::ssize(cells);
    int32_t west = columns - 1;
    while (west > east && add(west)) {
      --west;
    }
    std::reverse(cells.begin() + eastern_cells, cells.end());
  }
  return cells;
}

Entries raw_entries(const Grid& fine, const Grid& coarse, const ops::FilterBasis& basis,
                    double radius) {
  Entries all{.geometry = {.kernels = basis.size(), .fine = fine.shape, .coarse = coarse.shape}};
  check_geometry(kPsiOp, all.geometry);
  std::vector<Entries> runs(basis.size() * coarse.shape.rows);
  kernel::cpu::balanced_for(coarse.shape.rows, 1, [&](int64_t begin, int64_t end) {
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      const std::vector<Cell> cells = cells_in_cap(coarse.colatitudes[row], radius, fine);
      for (int32_t k = 0; k < all.geometry.kernels; ++k) {
        Entries& run = runs[k * coarse.shape.rows + row];
        for (const Cell& cell : cells) {
          if (const std::optional<double> value = basis.value(k, cell.r, cell.phi, radius);
              value.has_value()) {
            TORCH_CHECK(std::isfinite(*value), kPsiOp, ": function ", k, " of the basis is ",
                        *value, " at r = ", cell.r, ", phi = ", cell.phi);
            run.places.push_back({.kernel = k,
                                  .coarse_row = row,
                                  .fine_row = cell.row,
                                  .longitude = cell.longitude});
            run.values.push_back(*value);
          }
        }
      }
    }
  });
  for (const Entries& run : runs) {
    all.places.insert(all.places.end(), run.places.begin(), run.places.end());
    all.values.insert(all.values.end(), run.values.begin(), run.values.end());
  }
  return all;
}

// Entries are normalised in groups, one for each filter and row of the layer's result. Each is
// weighted by the area of its cell in the layer's input.
class Groups {
 public:
  Groups(Entries& entries, const Grid& grid_in, bool transposes)
      : entries_(entries),
        grid_in_(grid_in),
        transposes_(transposes),
        rows_((transposes ? entries.geometry.fine : entries.geometry.coarse).rows) {}

  [[nodiscard]] int64_t rows() const { return rows_; }

  // Calls body(value, weight, group).
  template <class Body>
  void each(const Body& body) const {
    const auto cells_per_unit = static_cast<double>(2 * entries_.geometry.fine.columns);
    for (size_t e = 0; e < entries_.places.size(); ++e) {
      const Entry& entry = entries_.places[e];
      body(entries_.values[e],
           grid_in_.weights[transposes_ ? entry.coarse_row : entry.fine_row] / cells_per_unit,
           entry.kernel * rows_ + (transposes_ ? entry.fine_row : entry.coarse_row));
    }
  }

  // The weighted sum of term(value) over each group.
  template <class Term>
  [[nodiscard]] std::vector<double> integrate(const Term& term) const {
    std::vector<double> sums(entries_.geometry.kernels * rows_);
    each([&](double value, double weight, int64_t group) { sums[group] += term(value) * weight; });
    return sums;
  }

 private:
  Entries& entries_;
  const Grid& grid_in_;
  bool transposes_;
  int64_t rows_;
};

void warn_of_empty_rows(const std::vector<double>& areas, int64_t rows, double cutoff) {
  std::vector<bool> is_reached(rows);
  for (int64_t group = 0; group < std::ssize(areas); ++group) {
    is_reached[group % rows] = is_reached[group % rows] || areas[group] > 0;
  }
  if (const auto empty = std::count(is_reached.begin(), is_reached.end(), false); empty > 0) {
    TORCH_WARN(kPsiOp, ": theta_cutoff ", cutoff, " leaves ", empty, " of the ", rows,
               " output rows without input; a layer gives only its bias there");
  }
}

void normalise(const Groups& groups, const ops::FilterBasis& basis, Norm norm, double cutoff,
               double gain) {
  const std::vector<double> areas = groups.integrate([](double) { return 1.0; });
  warn_of_empty_rows(areas, groups.rows(), cutoff);
  if (norm == Norm::kModal) {
    const std::vector<double> sums = groups.integrate([](double value) { return value; });
    groups.each([&](double& value, double, int64_t group) {
      if (areas[group] > kTiny && !basis.is_isotropic(group / groups.rows())) {
        value -= sums[group] / areas[group];
      }
    });
  }
  std::vector<double> divisors =
      norm == Norm::kSupport ? areas
                             : groups.integrate([](double value) { return std::abs(value); });
  if (norm == Norm::kMean) {
    for (auto first = divisors.begin(); first != divisors.end(); first += groups.rows()) {
      std::fill_n(
          first, groups.rows(),
          std::accumulate(first, first + groups.rows(), 0.0) / static_cast<double>(groups.rows()));
    }
  } else if (norm == Norm::kNone || norm == Norm::kGeometric) {
    std::ranges::fill(divisors, norm == Norm::kNone ? 1 : (1 - std::cos(cutoff)) / 4);
  }
  groups.each([&](double& value, double weight, int64_t group) {
    value *= gain * weight / std::max(divisors[group], kTiny);
  });
}

}  // namespace

Entries sample_basis(const ops::SphereGrid& grid_in, const ops::SphereGrid& grid_out,
                     const ops::FilterBasis& basis, const ops::PsiOptions& options) {
  const Grid& fine = (options.transpose ? grid_out : grid_in).grid();
  const Grid& coarse = (options.transpose ? grid_in : grid_out).grid();
  const Norm norm = norm_named(options.basis_norm_mode);
  const double cutoff = cutoff_for(kPsiOp, coarse, options.theta_cutoff);
  // The margin keeps rows at exactly the cutoff inside the cap.
  Entries entries = raw_entries(fine, coarse, basis, 1.001 * cutoff);
  normalise(Groups(entries, grid_in.grid(), options.transpose), basis, norm, cutoff,
            options.transpose ? static_cast<double>(entries.geometry.stride()) : 1);
  return entries;
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

Psi disco_psi(const SphereGrid& grid_in, const SphereGrid& grid_out, const FilterBasis& basis,
              const PsiOptions& options) {
  return sphere::psi_of(sphere::sample_basis(grid_in, grid_out, basis, options));
}

}  // namespace offgrid::ops
