// What ops::HarmonicPlan holds, and the Legendre stage of its transforms.
//
// A Legendre function of degree l and order m is even or odd about the equator with l + m. So on a
// symmetric grid each order is two products over half the rows, one for each parity. Orders are
// taken kOrderBlock at a time, with only the degrees from the block's first order on.
#pragma once

#include <cstdint>
#include <vector>

#include "offgrid/ops/harmonics.h"

#include "sphere/grid.h"
#include "sphere/harmonics/kernels.h"

namespace offgrid::sphere {

// P, dP / dtheta, and m P / sin theta.
enum class LegendreKind : uint8_t { kValue, kSlope, kOverSine };

struct Harmonics {
  Harmonics(ops::SphereGrid grid_, ops::HarmonicOptions options_);

  // For each block of orders, [2, orders, degrees, rows]. Entry (p, m, j) has the degree m + 2 j +
  // p, and is 0 from L on.
  [[nodiscard]] const std::vector<at::Tensor>& table(LegendreKind function, at::Device device,
                                                     at::ScalarType dtype) const;

  // The same as one float32 matrix [m, l >= m, row], whose rows are padded to whole cache lines.
  [[nodiscard]] const at::Tensor& table_by_order(LegendreKind function, at::Device device) const;

  ops::SphereGrid grid;
  ops::HarmonicOptions options;
  int64_t degrees;
  int64_t orders;  // that the rings can hold
  bool is_folded;
  int64_t rows;  // of the tables
  Tables tables;
  Tables factors;
  Tables twiddles;
};

// L. Throws for bad options.
int64_t count_degrees(std::string_view kind, int64_t nlat, int64_t nlon,
                      const ops::HarmonicOptions& options);

struct LegendreStage {
  std::string_view op;
  LegendreKind function;
  at::Tensor by_row;  // real [nlat] and [orders]: what the spectra are multiplied by
  at::Tensor by_order;
  at::Tensor by_degree;  // and [L], the coefficients

  // Of a mirrored row, where l + m is even.
  [[nodiscard]] float mirror_sign() const { return function == LegendreKind::kSlope ? -1 : 1; }
};

struct TransformKind {
  bool is_vector;
  bool is_inverse;

  [[nodiscard]] std::string_view name() const {
    if (is_vector) {
      return is_inverse ? "inverse_vector_sht" : "vector_sht";
    }
    return is_inverse ? "inverse_sht" : "sht";
  }
};

// For the device and the dtype of `x`.
LegendreStage stage_of(const Harmonics& plan, TransformKind kind, bool is_adjoint,
                       const at::Tensor& x);

// From complex spectra [planes, nlat, nlon / 2 + 1] into dense complex [planes, L, L], and back.
void sum_over_rows(const Harmonics& plan, const LegendreStage& stage, const at::Tensor& spectra,
                   const at::Tensor& coefficients);
at::Tensor sum_over_degrees(const Harmonics& plan, const LegendreStage& stage,
                            const at::Tensor& coefficients);

}  // namespace offgrid::sphere
