// Integration over the sphere.
#include <numbers>
#include <string>
#include <tuple>

#include <ATen/TensorOperators.h>

#include "offgrid/ops/sphere.h"

#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "sphere/grid.h"
#include "sphere/plan_cache.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

constexpr std::string_view kQuadratureOp = "quadrature_s2";

// [nlat]: the area of a cell in each row, or its share of the sphere, for sums over `x`.
Tensor cell_areas(const ops::SphereGrid& grid, const Tensor& x, bool normalize) {
  const at::ScalarType dtype = core::sum_dtype(x.scalar_type());
  return grid.grid().tables.on(x.device(), static_cast<int>(dtype), [&] {
    const Tensor weights = grid.weights() / grid.nlon();
    return std::vector{(weights / grid.weights().sum()).to(dtype),
                       (weights * (2 * std::numbers::pi)).to(dtype)};
  })[normalize ? 0 : 1];
}

// In the dtype of `areas`.
Tensor integrate(const Tensor& x, const Tensor& areas) {
  return (x.sum(-1, /*keepdim=*/false, areas.scalar_type()) * areas).sum(-1);
}

// A copy, since a compiled model reuses the memory of what an op returns.
Tensor described_areas(const Tensor& x, std::string_view kind, bool normalize) {
  if (x.is_meta()) {
    return core::allocate({x.sym_size(-2)}, core::sum_dtype(x.scalar_type()), x.device());
  }
  const ops::SphereGrid grid =
      cached_plan(std::tuple(x.size(-2), x.size(-1), std::string(kind)), x.device(),
                  [&] { return ops::SphereGrid(x.size(-2), x.size(-1), kind); });
  return cell_areas(grid, x, normalize).clone();
}

Tensor integrate_by_name(const Tensor& x, std::string_view grid, bool normalize) {
  core::check_floating(kQuadratureOp, "x", x);
  TORCH_CHECK(x.dim() >= 2, kQuadratureOp, ": x must be [..., nlat, nlon], but has shape ",
              x.sym_sizes());
  return integrate(x, core::below<described_areas>(x, grid, normalize)).to(x.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<described_areas>(library,
                                "_cell_areas(Tensor x, str grid, bool normalize) -> Tensor");
  core::define_composite(
      library, "quadrature_s2(Tensor x, str grid='equiangular', bool normalize=False) -> Tensor",
      integrate_by_name);
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

at::Tensor quadrature_s2(const at::Tensor& x, const SphereGrid& grid, bool normalize) {
  sphere::check_field(sphere::kQuadratureOp, x, grid.grid().shape);
  return sphere::integrate(x, sphere::cell_areas(grid, x, normalize)).to(x.scalar_type());
}

at::Tensor quadrature_of_rows(const at::Tensor& x, const SphereGrid& grid, Rows rows,
                              bool normalize) {
  TORCH_CHECK(rows.begin >= 0 && rows.size() >= 0 && rows.end <= grid.nlat(), sphere::kQuadratureOp,
              ": a grid of ", grid.nlat(), " rows has none from ", rows.begin, " up to ", rows.end);
  sphere::check_field(sphere::kQuadratureOp, x, {.rows = rows.size(), .columns = grid.nlon()});
  return sphere::integrate(x,
                           sphere::cell_areas(grid, x, normalize).slice(0, rows.begin, rows.end));
}

}  // namespace offgrid::ops
