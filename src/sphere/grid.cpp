// The named quadrature rules.
#include "sphere/grid.h"

#include <cmath>
#include <limits>
#include <map>
#include <memory>
#include <numbers>
#include <numeric>
#include <utility>

#include "offgrid/ops/sphere.h"

#include "core/checks.h"

namespace offgrid::sphere {
namespace {

using std::numbers::pi;

// Each rule gives row i of n, for the northern half if the grid is symmetric.
struct Node {
  double colatitude;
  double weight;
};

Node clenshaw_curtis(int i, int n) {
  const int gaps = n - 1;
  const double theta = pi * i / gaps;
  double series = 0;
  for (int m = gaps / 2; m >= 1; --m) {
    series += (2 * m == gaps ? 1 : 2) * std::cos(2 * m * theta) / (4.0 * m * m - 1);
  }
  return {.colatitude = theta, .weight = (i == 0 ? 1 : 2) * (1 - series) / gaps};
}

// Fejer's first rule.
Node cell_centred(int i, int n) {
  const double theta = pi * (i + 0.5) / n;
  double series = 0;
  for (int j = n / 2; j >= 1; --j) {
    series += std::cos(2 * j * theta) / (4.0 * j * j - 1);
  }
  return {.colatitude = theta, .weight = 2 * (1 - 2 * series) / n};
}

Node driscoll_healy(int i, int n) {
  const double theta = pi * i / n;
  double series = 0;
  for (int j = n / 2; j >= 1; --j) {
    series += std::sin((2 * j - 1) * theta) / (2 * j - 1);
  }
  return {.colatitude = theta, .weight = 4 * std::sin(theta) * series / n};
}

// A Legendre polynomial at cos(theta), and its derivative by theta.
struct Legendre {
  double value = 1;
  double slope = 0;

  Legendre(int degree, double theta) {
    const double x = std::cos(theta);
    double previous = 0;
    for (int m = 1; m <= degree; ++m) {
      previous = std::exchange(value, ((2 * m - 1) * x * value - (m - 1) * previous) / m);
    }
    slope = degree * (x * value - previous) / std::sin(theta);
  }
};

// Newton's method doubles the digits of these first guesses at each step.
constexpr int kNewtonSteps = 6;

Node legendre_gauss(int i, int n) {
  double theta = pi * (i + 0.75) / (n + 0.5);
  for (int step = 0; step < kNewtonSteps; ++step) {
    const Legendre p(n, theta);
    theta -= p.value / p.slope;
  }
  return {.colatitude = theta, .weight = 2 / std::pow(Legendre(n, theta).slope, 2)};
}

Node lobatto(int i, int n) {
  const int degree = n - 1;
  const double eigenvalue = 1.0 * n * degree;
  if (i == 0) {
    return {.colatitude = 0, .weight = 2 / eigenvalue};
  }
  double theta = pi * (i + 0.25) / (degree + 0.5);
  for (int step = 0; step < kNewtonSteps; ++step) {
    // Legendre's equation gives the second derivative.
    const Legendre p(degree, theta);
    theta += p.slope / (p.slope / std::tan(theta) + eigenvalue * p.value);
  }
  return {.colatitude = theta,
          .weight = 2 / (eigenvalue * std::pow(Legendre(degree, theta).value, 2))};
}

Node trapezoid(int i, int n) {
  return {.colatitude = std::acos(1 - 2.0 * i / (n - 1)), .weight = (i == 0 ? 1.0 : 2.0) / (n - 1)};
}

using Rule = Node (*)(int, int);

Rule rule_named(std::string_view kind) {
  static const std::map<std::string_view, Rule> rules{{"equiangular", clenshaw_curtis},
                                                      {"cell-centred", cell_centred},
                                                      {"driscoll-healy", driscoll_healy},
                                                      {"legendre-gauss", legendre_gauss},
                                                      {"lobatto", lobatto},
                                                      {"equiangular-trapezoidal", trapezoid}};
  const auto found = rules.find(kind);
  TORCH_CHECK(found != rules.end(), "SphereGrid: unknown grid '", kind,
              "'; the grids are equiangular, cell-centred, driscoll-healy, legendre-gauss, lobatto "
              "and equiangular-trapezoidal");
  return found->second;
}

void fill_by_rule(Grid& grid) {
  const std::string& kind = grid.latitudes.kind();
  const Rule rule = rule_named(kind);
  const auto nlat = static_cast<int>(grid.shape.rows);
  TORCH_CHECK(nlat >= 2 || MissingPoles::of_kind(kind).north, "SphereGrid: a grid of kind ", kind,
              " needs nlat >= 2, but it is ", nlat);
  grid.colatitudes.resize(nlat);
  grid.weights.resize(nlat);
  const bool is_symmetric = rule != driscoll_healy;
  for (int i = 0; i < (is_symmetric ? (nlat + 1) / 2 : nlat); ++i) {
    const Node node = rule(i, nlat);
    grid.colatitudes[i] = node.colatitude;
    grid.weights[i] = node.weight;
    if (const int mirror = nlat - 1 - i; is_symmetric) {
      grid.colatitudes[mirror] = mirror == i ? pi / 2 : pi - node.colatitude;
      grid.weights[mirror] = node.weight;
    }
  }
}

}  // namespace

double cutoff_for(std::string_view op, const Grid& coarse, std::optional<double> given) {
  if (given.has_value()) {
    TORCH_CHECK(*given > 0 && std::isfinite(*given), op, ": theta_cutoff must be positive, but is ",
                *given);
    return *given;
  }
  TORCH_CHECK(coarse.shape.rows > 1, op, ": a coarse grid of one row needs a theta_cutoff");
  std::vector<double> gaps(coarse.shape.rows);
  std::adjacent_difference(coarse.colatitudes.begin(), coarse.colatitudes.end(), gaps.begin());
  return *std::max_element(gaps.begin() + 1, gaps.end());
}

void check_field(std::string_view op, const at::Tensor& x, Shape shape) {
  core::check_floating(op, "x", x);
  TORCH_CHECK(x.dim() >= 2 && x.size(-2) == shape.rows && x.size(-1) == shape.columns, op,
              ": x must be [..., ", shape.rows, ", ", shape.columns, "], but has shape ",
              x.sizes());
}

std::vector<SymInt> field_and_target_shapes(std::string_view op, const at::Tensor& x,
                                            core::SizesRef out_shape) {
  core::check_floating(op, "x", x);
  TORCH_CHECK(x.dim() >= 2, op, ": x must be [..., nlat, nlon], but has shape ", x.sym_sizes());
  TORCH_CHECK(out_shape.size() == 2 && !core::known_above(1, out_shape[0]) &&
                  !core::known_above(1, out_shape[1]),
              op, ": out_shape must be a positive nlat and nlon, but is ", out_shape);
  return {x.sym_size(-2), x.sym_size(-1), out_shape[0], out_shape[1]};
}

MissingPoles MissingPoles::of_kind(std::string_view kind) {
  const Rule rule = rule_named(kind);
  const bool lacks_both = rule == legendre_gauss || rule == cell_centred;
  return {lacks_both, lacks_both || rule == driscoll_healy};
}

MissingPoles MissingPoles::of(const Grid& grid) {
  return {grid.colatitudes.front() > 0, grid.colatitudes.back() < pi};
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

SphereGrid::SphereGrid(int64_t nlat, int64_t nlon, const Latitudes& latitudes) {
  TORCH_CHECK(nlat >= 1 && nlon >= 1,
              "SphereGrid: a grid needs nlat >= 1 and nlon >= 1, but they are ", nlat, " and ",
              nlon);
  TORCH_CHECK(nlat <= std::numeric_limits<int32_t>::max() / nlon, "SphereGrid: ", nlat, " x ", nlon,
              " cells are too many; a grid has fewer than 2^31");
  auto grid = std::make_shared<sphere::Grid>();
  grid->latitudes = latitudes;
  grid->shape = {.rows = nlat, .columns = nlon};
  if (latitudes.colatitudes_.empty()) {
    sphere::fill_by_rule(*grid);
  } else {
    TORCH_CHECK(std::ssize(latitudes.colatitudes_) == nlat, "SphereGrid: nlat is ", nlat,
                ", but there are ", latitudes.colatitudes_.size(), " colatitudes");
    grid->colatitudes = latitudes.colatitudes_;
    grid->weights = latitudes.weights_;
  }
  grid_ = std::move(grid);
}

bool SphereGrid::operator==(const SphereGrid& other) const {
  return nlon() == other.nlon() && grid_->colatitudes == other.grid_->colatitudes &&
         grid_->weights == other.grid_->weights;
}

const Latitudes& SphereGrid::latitudes() const { return grid_->latitudes; }

int64_t SphereGrid::nlat() const { return grid_->shape.rows; }

int64_t SphereGrid::nlon() const { return grid_->shape.columns; }

const std::string& SphereGrid::kind() const { return grid_->latitudes.kind(); }

at::Tensor SphereGrid::colatitudes() const {
  return sphere::to_tensor(grid_->colatitudes, at::kDouble);
}

at::Tensor SphereGrid::weights() const { return sphere::to_tensor(grid_->weights, at::kDouble); }

}  // namespace offgrid::ops
