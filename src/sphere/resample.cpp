// Resampling as an op, with a plan or by name.
#include <numbers>
#include <string>
#include <tuple>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "offgrid/ops/sphere.h"

#include "core/precision.h"
#include "sphere/linear_map.h"
#include "sphere/plan_cache.h"
#include "sphere/resampling.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using std::numbers::pi;

bool is_for_angles(std::string_view mode) {
  TORCH_CHECK(mode == "bilinear" || mode == "bilinear-spherical", kResampleOp, ": unknown mode '",
              mode, "'; the modes are bilinear and bilinear-spherical");
  return mode != "bilinear";
}

template <class Mean>
Tensor with_poles(const Tensor& x, MissingPoles poles, const Mean& mean) {
  if (poles.count() == 0) {
    return x;
  }
  const auto pole = [&](int64_t row) {
    const Tensor ring = x.narrow(-2, row, 1);
    return mean(ring).expand_as(ring);
  };
  // Autocast has no rule for joining the 16-bit type that it is not set to.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<Tensor> rows{x};
  if (poles.north) {
    rows.insert(rows.begin(), pole(0));
  }
  if (poles.south) {
    rows.push_back(pole(-1));
  }
  return at::cat(rows, -2);
}

Tensor resample_values(const Tensor& x, MissingPoles poles, const LinearMap::Run& run) {
  const auto mean = [](const Tensor& ring) { return ring.mean(-1, /*keepdim=*/true); };
  return LinearMap::apply(with_poles(x, poles, mean), run, false);
}

// `tables` are those of neighbour_tables.
Tensor resample_angles(const Tensor& angles, MissingPoles poles, at::TensorList tables) {
  const auto along = [&](const Tensor& x, int64_t dim, int first) {
    const auto along_dim = [&](const Tensor& table) {
      return dim == -2 ? table.unsqueeze(1) : table;
    };
    core::Sizes sizes(x.sym_sizes());
    sizes.end()[dim] = tables[first].sym_numel();
    const Tensor low = x.gather(dim, along_dim(tables[first]).expand_symint(sizes));
    const Tensor high = x.gather(dim, along_dim(tables[first + 1]).expand_symint(sizes));
    const Tensor step = pi - (pi - (high - low)).remainder(2 * pi);
    return low + along_dim(tables[first + 2]).to(x.scalar_type()) * step;
  };
  const Tensor whole =
      with_poles(angles.to(core::sum_dtype(angles.scalar_type())), poles, [](const Tensor& ring) {
        return ring.sin().sum(-1, /*keepdim=*/true).atan2(ring.cos().sum(-1, /*keepdim=*/true));
      });
  return along(along(whole, -2, 0), -1, 3).to(angles.scalar_type());
}

// `shapes` are nlat and nlon of the input, without added poles, and then of the output.
ops::ResamplePlan described_plan(core::SizesRef shapes, std::string_view grid_in,
                                 std::string_view grid_out, at::Device device) {
  const std::vector<int64_t> sizes = C10_AS_INTARRAYREF_SLOW(shapes).vec();
  return cached_plan(std::tuple(sizes, std::string(grid_in), std::string(grid_out)), device, [&] {
    return ops::ResamplePlan({sizes.at(0), sizes.at(1), grid_in},
                             {sizes.at(2), sizes.at(3), grid_out});
  });
}

Tensor described_interpolation(const Tensor& x, core::SizesRef shapes, std::string_view grid_in,
                               std::string_view grid_out, bool is_adjoint) {
  if (x.is_meta()) {
    core::Sizes sizes(x.sym_sizes());
    sizes.end()[-2] =
        is_adjoint ? shapes.at(0) + MissingPoles::of_kind(grid_in).count() : shapes.at(2);
    sizes.back() = shapes.at(is_adjoint ? 1 : 3);
    return core::allocate(sizes, x.scalar_type(), x.device());
  }
  const ops::ResamplePlan plan = described_plan(shapes, grid_in, grid_out, x.device());
  const Resampling& resampling = *plan.resampling();
  check_field(kResampleOp, x, is_adjoint ? resampling.target : resampling.source);
  return interpolate(resampling, x, is_adjoint);
}

// Copies, since a compiled model reuses the memory of what an op returns.
std::vector<Tensor> described_neighbours(const Tensor& x, core::SizesRef shapes,
                                         std::string_view grid_in, std::string_view grid_out) {
  std::vector<Tensor> copies;
  for (const size_t axis : {2, 3}) {
    for (const at::ScalarType dtype : {at::kLong, at::kLong, at::kDouble}) {
      copies.push_back(core::allocate({shapes.at(axis)}, dtype, x.device()));
    }
  }
  if (!x.is_meta()) {
    const ops::ResamplePlan plan = described_plan(shapes, grid_in, grid_out, x.device());
    const std::vector<Tensor>& tables = neighbour_tables(*plan.resampling(), x.device());
    for (size_t i = 0; i < copies.size(); ++i) {
      copies[i].copy_(tables[i]);
    }
  }
  return copies;
}

Tensor resample_by_name(const Tensor& x, core::SizesRef out_shape, std::string_view grid_in,
                        std::string_view grid_out, std::string_view mode) {
  const std::vector<SymInt> shapes = field_and_target_shapes(kResampleOp, x, out_shape);
  const MissingPoles poles = MissingPoles::of_kind(grid_in);
  if (is_for_angles(mode)) {
    // Between equal grids, a step the short way round could change an angle by a whole turn.
    return grid_in == grid_out && shapes[0] == shapes[2] && shapes[1] == shapes[3]
               ? x.clone()
               : resample_angles(x, poles,
                                 core::below<described_neighbours>(x, shapes, grid_in, grid_out));
  }
  return resample_values(x, poles,
                         [shapes, from = std::string(grid_in), to = std::string(grid_out)](
                             const Tensor& field, bool is_adjoint) {
                           return core::below<described_interpolation>(field, shapes, from, to,
                                                                       is_adjoint);
                         });
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<described_interpolation>(library,
                                        "_interpolate_s2(Tensor x, SymInt[] shapes, str grid_in, "
                                        "str grid_out, bool is_adjoint) -> Tensor");
  core::define<described_neighbours>(
      library, "_neighbours_s2(Tensor x, SymInt[] shapes, str grid_in, str grid_out) -> Tensor[]");
  core::define_composite(library,
                         "resample_s2(Tensor x, SymInt[2] out_shape, str grid_in='equiangular', "
                         "str grid_out='equiangular', str mode='bilinear') -> Tensor",
                         resample_by_name);
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

at::Tensor resample_s2(const at::Tensor& x, const ResamplePlan& plan, std::string_view mode) {
  const sphere::Resampling& resampling = *plan.resampling();
  const bool is_for_angles = sphere::is_for_angles(mode);
  sphere::check_field(sphere::kResampleOp, x,
                      {.rows = resampling.source.rows - resampling.added_poles.count(),
                       .columns = resampling.source.columns});
  if (resampling.is_identity) {
    return x;
  }
  if (is_for_angles) {
    return sphere::resample_angles(x, resampling.added_poles,
                                   sphere::neighbour_tables(resampling, x.device()));
  }
  return sphere::resample_values(
      x, resampling.added_poles, [plan](const at::Tensor& field, bool is_adjoint) {
        return sphere::interpolate(*plan.resampling(), field, is_adjoint);
      });
}

}  // namespace offgrid::ops
