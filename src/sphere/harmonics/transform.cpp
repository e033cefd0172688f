// A transform and the adjoint of its inverse are both an analysis: an FFT along the rings, and then
// sums over the rows. They differ only in their factors. The other two are likewise a synthesis.
// Between the steps, planes lie innermost, as the columns of the products.
#include <cmath>
#include <numbers>
#include <tuple>

#include <ATen/ATen.h>

#include "core/checks.h"
#include "core/precision.h"
#include "sphere/harmonics/libtorch_fft.h"
#include "sphere/harmonics/ring_fft.h"
#include "sphere/harmonics/triangles.h"
#include "sphere/linear_map.h"
#include "sphere/plan_cache.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// A LegendreStage's factors.
const std::vector<Tensor>& factors_of(const Harmonics& plan, TransformKind kind, bool is_adjoint,
                                      const Tensor& x) {
  const int key = (kind.is_vector ? 8 : 0) + (kind.is_inverse ? 4 : 0) + (is_adjoint ? 2 : 0) +
                  (x.scalar_type() == at::kDouble ? 1 : 0);
  return plan.factors.on(x.device(), key, [&] {
    const Tensor l = at::arange(plan.degrees, at::kDouble);
    Tensor by_degree = at::ones_like(l);
    if (plan.options.norm != "ortho") {
      by_degree =
          (4 * std::numbers::pi / (plan.options.norm == "schmidt" ? 2 * l + 1 : by_degree)).sqrt();
    }
    Tensor by_row = at::ones({plan.grid.nlat()}, at::kDouble);
    if (kind.is_inverse) {
      by_degree = by_degree.reciprocal();
    } else {
      by_row = plan.grid.weights() * (2 * std::numbers::pi / static_cast<double>(plan.grid.nlon()));
      by_degree = kind.is_vector ? at::where(l > 0, by_degree / (l * (l + 1)), 0) : by_degree;
    }
    // The inverse FFT counts an order twice where it has a negative twin, and the FFT once. An
    // adjoint runs through the other one, so it must put that factor back or take it out.
    const Tensor m = at::arange(plan.orders, at::kDouble);
    const Tensor twins = 1 + ((m > 0) & (2 * m < plan.grid.nlon())).to(at::kDouble);
    const Tensor by_order = is_adjoint ? twins.pow(kind.is_inverse ? 1 : -1) : at::ones_like(twins);
    return std::vector{by_row.to(x.scalar_type()), by_order.to(x.scalar_type()),
                       by_degree.to(x.scalar_type())};
  });
}

// For vectors, planes alternate between two components, which the matrix [[D, i s M], [i s M, -D]]
// mixes, for the sign s. These are its two parts, on complex [planes, L, L].
Tensor slope_part(const Tensor& coefficients) {
  const std::vector<Tensor> parts = coefficients.unflatten(0, {-1, 2}).unbind(1);
  return at::stack({parts[0], -parts[1]}, 1).flatten(0, 1);
}
Tensor over_sine_part(const Tensor& coefficients, double sign) {
  return coefficients.unflatten(0, {-1, 2}).flip(1).flatten(0, 1) * c10::complex<double>(0, sign);
}

// These two write into `out`. The coefficients are complex.
void analyse(const Harmonics& plan, LegendreStage stage, const Tensor& fields, Tensor out) {
  const Tensor spectra = takes_triangles(fields) ? Tensor() : rfft(fields);
  const auto sum_into = [&](const Tensor& coefficients) {
    if (spectra.defined()) {
      sum_over_rows(plan, stage, spectra, coefficients);
    } else {
      unpack_triangle(stage.op, analyse_to_triangle(plan, stage, fields), stage.by_degree,
                      at::view_as_real(coefficients));
    }
  };
  sum_into(out);
  if (stage.function == LegendreKind::kSlope) {
    stage.function = LegendreKind::kOverSine;
    const Tensor turned = at::empty_like(out);
    sum_into(turned);
    at::add_out(out, slope_part(out), over_sine_part(turned, -1));
  }
}

void synthesise_by_triangles(const Harmonics& plan, LegendreStage stage, const Tensor& coefficients,
                             const Tensor& out) {
  const auto sum_into = [&](const Tensor& square, const Tensor& fields) {
    synthesise_from_triangle(
        plan, stage, pack_triangle(stage.op, at::view_as_real(square), stage.by_degree), fields);
    return fields;
  };
  if (stage.function == LegendreKind::kValue) {
    sum_into(coefficients, out);
    return;
  }
  sum_into(slope_part(coefficients), out);
  stage.function = LegendreKind::kOverSine;
  out.add_(sum_into(over_sine_part(coefficients, 1), at::empty_like(out)));
}

void synthesise(const Harmonics& plan, LegendreStage stage, const Tensor& coefficients,
                const Tensor& out) {
  if (takes_triangles(out)) {
    synthesise_by_triangles(plan, stage, coefficients, out);
    return;
  }
  const bool is_vector = stage.function == LegendreKind::kSlope;
  const Tensor spectra =
      sum_over_degrees(plan, stage, is_vector ? slope_part(coefficients) : coefficients);
  if (is_vector) {
    stage.function = LegendreKind::kOverSine;
    spectra.add_(sum_over_degrees(plan, stage, over_sine_part(coefficients, 1)));
  }
  // cuFFT is free to use the imaginary parts that a real field cannot have.
  const int64_t nlon = out.size(2);
  at::imag(spectra).slice(2, 0, std::nullopt, nlon % 2 == 0 ? nlon / 2 : nlon).zero_();
  irfft(spectra, out);
}

// `x` is float32 or float64, and coefficients have a last axis of 2.
Tensor transformed(const Harmonics& plan, TransformKind kind, bool is_adjoint, const Tensor& x) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool analyses = kind.is_inverse == is_adjoint;
  const std::vector<int64_t> field{plan.grid.nlat(), plan.grid.nlon()};
  const std::vector<int64_t> spectrum{plan.degrees, plan.degrees, 2};
  const at::IntArrayRef leading = x.sizes().slice(0, x.dim() - (analyses ? 2 : 3));
  const int64_t planes = c10::multiply_integers(leading);
  std::vector<int64_t> sizes = leading.vec();
  std::ranges::copy(analyses ? spectrum : field, std::back_inserter(sizes));
  Tensor result = core::allocate(c10::fromIntArrayRefSlow(sizes), x.scalar_type(), x.device());
  if (!core::has_values(result)) {
    return result;
  }
  const auto by_plane = [&](const Tensor& tensor) {
    return tensor.unsqueeze(0).flatten(0, std::ssize(leading));
  };
  const Tensor in = by_plane(analyses ? x : dense_pairs(x));
  const Tensor out = by_plane(result);
  const LegendreStage stage = stage_of(plan, kind, is_adjoint, x);
  // Slabs bound the workspace, and on the CPU keep it in cache. Each reads the tables again, which
  // take about L / 8 planes of memory.
  const int64_t usual_bytes = x.is_cuda() ? 256 << 20 : 2 << 20;
  const int64_t slab_bytes = takes_triangles(x) ? int64_t{2} << 30 : usual_bytes;
  const int64_t fitting =
      std::min(slab_bytes / (field[0] * field[1] * x.element_size()), kMostTrianglePlanes);
  const int64_t slab =
      kTilePlanes *
      kernel::ceil_div(std::max({fitting, plan.degrees / 8, int64_t{1}}), kTilePlanes);
  for (int64_t first = 0; first < planes; first += slab) {
    const Tensor from = in.slice(0, first, first + slab);
    if (analyses) {
      analyse(plan, stage, from, at::view_as_complex(out.slice(0, first, first + slab)));
    } else {
      synthesise(plan, stage, at::view_as_complex(from), out.slice(0, first, first + slab));
    }
  }
  return result;
}

// The axes before the last `own`.
void check_components(TransformKind kind, const Tensor& x, int64_t own) {
  TORCH_CHECK(x.dim() >= own + (kind.is_vector ? 1 : 0) &&
                  (!kind.is_vector || core::agree(x.sym_size(-own - 1), 2)),
              kind.name(), ": the input must be [..., ", kind.is_vector ? "2, " : "",
              kind.is_inverse ? "L, L" : "nlat, nlon", "], but has shape ",
              x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - (own - 2), 0)));
}

void check_coefficients(TransformKind kind, const Tensor& pairs, int64_t degrees) {
  check_components(kind, pairs, 3);
  TORCH_CHECK(core::agree(pairs.sym_size(-3), degrees) &&
                  core::agree(pairs.sym_size(-2), degrees) && core::agree(pairs.sym_size(-1), 2),
              kind.name(), ": the coefficients must be [..., ", degrees, ", ", degrees,
              "] complex numbers, but their real and imaginary parts have shape ",
              pairs.sym_sizes());
}

Tensor transform_with(const ops::HarmonicPlan& plan, TransformKind kind, const Tensor& x) {
  const LinearMap::Run run = [=](const Tensor& in, bool is_adjoint) {
    return transformed(plan.harmonics(), kind, is_adjoint, in);
  };
  if (!kind.is_inverse) {
    check_field(kind.name(), x, plan.grid().grid().shape);
    check_components(kind, x, 2);
    return at::view_as_complex(
        LinearMap::apply(x.to(core::sum_dtype(x.scalar_type())), run, false));
  }
  core::check_strided(kind.name(), "coefficients", x);
  TORCH_CHECK(x.scalar_type() == at::kComplexFloat || x.scalar_type() == at::kComplexDouble,
              kind.name(), ": the coefficients must be complex64 or complex128, but are ",
              x.scalar_type());
  const Tensor pairs = at::view_as_real(x.resolve_conj().resolve_neg());
  check_coefficients(kind, pairs, plan.degrees());
  return LinearMap::apply(pairs, run, false);
}

// `sizes` are nlat, nlon and L.
Tensor described_transform(const Tensor& x, at::IntArrayRef sizes, std::string_view grid,
                           std::string_view norm, bool csphase, bool is_vector, bool is_inverse,
                           bool is_adjoint) {
  const TransformKind kind{is_vector, is_inverse};
  const bool analyses = is_inverse == is_adjoint;
  TORCH_CHECK(sizes.size() == 3 && x.scalar_type() == core::sum_dtype(x.scalar_type()), kind.name(),
              ": the inner op takes float32 or float64, and three sizes");
  if (analyses) {
    check_components(kind, x, 2);
  } else {
    check_coefficients(kind, x, sizes[2]);
  }
  if (x.is_meta()) {
    core::Sizes result(x.sym_sizes().slice(0, x.dim() - (analyses ? 2 : 3)));
    result.append(analyses ? core::Sizes{sizes[2], sizes[2], 2} : core::Sizes{sizes[0], sizes[1]});
    return core::allocate(result, x.scalar_type(), x.device());
  }
  if (analyses) {
    check_field(kind.name(), x, {.rows = sizes[0], .columns = sizes[1]});
  }
  const ops::HarmonicPlan plan = cached_plan(
      std::tuple(sizes.vec(), std::string(grid), std::string(norm), csphase), x.device(), [&] {
        return ops::HarmonicPlan({sizes[0], sizes[1], grid},
                                 {sizes[2], sizes[2], std::string(norm), csphase});
      });
  return transformed(plan.harmonics(), kind, is_adjoint, x);
}

Tensor transform_by_name(TransformKind kind, const Tensor& x, core::SizesRef shape,
                         std::string_view grid, const ops::HarmonicOptions& options) {
  TORCH_CHECK(shape.size() == 2, kind.name(), ": the grid's shape must be nlat and nlon, but is ",
              shape);
  const int64_t nlat = core::fixed(shape[0]);
  const int64_t nlon = core::fixed(shape[1]);
  const std::vector sizes{nlat, nlon, count_degrees(grid, nlat, nlon, options)};
  core::check_floating(kind.name(), "x", x);
  const LinearMap::Run run = [=, name = std::string(grid)](const Tensor& in, bool is_adjoint) {
    return core::below<described_transform>(in, sizes, name, options.norm, options.csphase,
                                            kind.is_vector, kind.is_inverse, is_adjoint);
  };
  return LinearMap::apply(x.to(core::sum_dtype(x.scalar_type())), run, false);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  using Limit = std::optional<int64_t>;
  constexpr std::string_view kOptions =
      "int? lmax=None, int? mmax=None, str grid='equiangular', str norm='ortho', bool "
      "csphase=True) -> Tensor";
  core::define<described_transform>(
      library,
      "_harmonic_transform(Tensor x, int[] sizes, str grid, str norm, bool csphase, "
      "bool is_vector, bool is_inverse, bool is_adjoint) -> Tensor");
  for (const bool is_vector : {false, true}) {
    const TransformKind forth{is_vector, false};
    const TransformKind back{is_vector, true};
    core::define_composite(library, c10::str(forth.name(), "(Tensor x, ", kOptions),
                           [=](const Tensor& x, Limit lmax, Limit mmax, std::string_view grid,
                               std::string_view norm, bool csphase) {
                             check_components(forth, x, 2);
                             return transform_by_name(forth, x, x.sym_sizes().slice(x.dim() - 2),
                                                      grid,
                                                      {lmax, mmax, std::string(norm), csphase});
                           });
    core::define_composite(
        library, c10::str(back.name(), "(Tensor coefficients, SymInt[2] out_shape, ", kOptions),
        [=](const Tensor& x, core::SizesRef shape, Limit lmax, Limit mmax, std::string_view grid,
            std::string_view norm, bool csphase) {
          return transform_by_name(back, x, shape, grid, {lmax, mmax, std::string(norm), csphase});
        });
  }
}

}  // namespace

LegendreStage stage_of(const Harmonics& plan, TransformKind kind, bool is_adjoint,
                       const Tensor& x) {
  const std::vector<Tensor>& factors = factors_of(plan, kind, is_adjoint, x);
  return {kind.name(), kind.is_vector ? LegendreKind::kSlope : LegendreKind::kValue, factors[0],
          factors[1], factors[2]};
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

using at::Tensor;

Tensor sht(const Tensor& x, const HarmonicPlan& plan) {
  return sphere::transform_with(plan, {.is_vector = false, .is_inverse = false}, x);
}

Tensor inverse_sht(const Tensor& coefficients, const HarmonicPlan& plan) {
  return sphere::transform_with(plan, {.is_vector = false, .is_inverse = true}, coefficients);
}

Tensor vector_sht(const Tensor& x, const HarmonicPlan& plan) {
  return sphere::transform_with(plan, {.is_vector = true, .is_inverse = false}, x);
}

Tensor inverse_vector_sht(const Tensor& coefficients, const HarmonicPlan& plan) {
  return sphere::transform_with(plan, {.is_vector = true, .is_inverse = true}, coefficients);
}

}  // namespace offgrid::ops
