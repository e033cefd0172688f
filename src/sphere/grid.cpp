// The four quadrature rules.
#include "sphere/grid.h"

#include <cmath>
#include <limits>
#include <memory>
#include <numbers>
#include <utility>

#include "offgrid/ops/sphere.h"

#include "core/checks.h"

namespace offgrid::sphere {
namespace {

using std::numbers::pi;

// Each rule gives row i of n, for the northern half.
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
  if (kind == "equiangular") {
    return clenshaw_curtis;
  }
  if (kind == "legendre-gauss") {
    return legendre_gauss;
  }
  if (kind == "lobatto") {
    return lobatto;
  }
  TORCH_CHECK(kind == "equiangular-trapezoidal", "SphereGrid: unknown grid '", kind,
              "'; the grids are equiangular, legendre-gauss, lobatto and equiangular-trapezoidal");
  return trapezoid;
}

std::shared_ptr<const Grid> make_grid(int64_t nlat, int64_t nlon, std::string_view kind) {
  const Rule rule = rule_named(kind);
  const int fewest = rule == legendre_gauss ? 1 : 2;
  TORCH_CHECK(nlat >= fewest && nlon >= 1, "SphereGrid: a grid of kind ", kind,
              " needs nlat >= ", fewest, " and nlon >= 1, but they are ", nlat, " and ", nlon);
  TORCH_CHECK(nlat <= std::numeric_limits<int32_t>::max() / nlon, "SphereGrid: ", nlat, " x ", nlon,
              " cells are too many; a grid has fewer than 2^31");
  auto grid = std::make_shared<Grid>();
  grid->kind = kind;
  grid->shape = {.rows = nlat, .columns = nlon};
  grid->colatitudes.resize(nlat);
  grid->weights.resize(nlat);
  for (int i = 0; i < (nlat + 1) / 2; ++i) {
    const Node node = rule(i, static_cast<int>(nlat));
    const int64_t mirror = nlat - 1 - i;
    grid->colatitudes[i] = node.colatitude;
    grid->colatitudes[mirror] = mirror == i ? pi / 2 : pi - node.colatitude;
    grid->weights[i] = grid->weights[mirror] = node.weight;
  }
  return grid;
}

}  // namespace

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

bool has_poles(std::string_view kind) { return rule_named(kind) != legendre_gauss; }

}  // namespace offgrid::sphere

namespace offgrid::ops {

SphereGrid::SphereGrid(int64_t nlat, int64_t nlon, std::string_view kind)
    : grid_(sphere::make_grid(nlat, nlon, kind)) {}

int64_t SphereGrid::nlat() const { return grid_->shape.rows; }

int64_t SphereGrid::nlon() const { return grid_->shape.columns; }

const std::string& SphereGrid::kind() const { return grid_->kind; }

at::Tensor SphereGrid::colatitudes() const {
  return sphere::to_tensor(grid_->colatitudes, at::kDouble);
}

at::Tensor SphereGrid::weights() const { return sphere::to_tensor(grid_->weights, at::kDouble); }

}  // namespace offgrid::ops
