// The Legendre stage as batched matrix products.
#include <array>

#include <ATen/ATen.h>

#include "sphere/harmonics/harmonics.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// [orders, L, columns], with room after each order for the degrees that a block pads it with.
Tensor padded_coefficients(const Harmonics& plan, const Tensor& like) {
  return like.new_zeros({plan.orders, plan.degrees + kOrderBlock + 1, like.size(2)});
}

// The degrees m + 2 j + parity of a block's orders, as [orders, j, columns].
Tensor of_parity(const Tensor& padded, int64_t block, const Tensor& table, int64_t parity) {
  const int64_t columns = padded.size(2);
  const int64_t step = (padded.size(1) + 1) * columns;
  return padded.as_strided({table.size(1), table.size(2), columns}, {step, 2 * columns, 1},
                           block * kOrderBlock * step + parity * columns);
}

// Which of the even and the odd half the degrees of a parity belong to.
size_t half_for(LegendreKind function, int64_t parity) {
  return function == LegendreKind::kSlope ? 1 - parity : parity;
}

}  // namespace

Tensor sum_over_rows(const Harmonics& plan, LegendreKind function, const Tensor& spectra) {
  const std::vector<Tensor>& tables = plan.table(function, spectra.device(), spectra.scalar_type());
  const Tensor padded = padded_coefficients(plan, spectra);
  const int64_t mirrored = spectra.size(1) - plan.rows;
  for (int64_t block = 0; block < std::ssize(tables); ++block) {
    const Tensor orders = spectra.narrow(0, block * kOrderBlock, tables[block].size(1));
    std::array halves{orders, orders};
    if (plan.is_folded) {
      // The equator has no mirror image.
      const Tensor south =
          at::constant_pad_nd(orders.slice(1, plan.rows).flip(1), {0, 0, 0, plan.rows - mirrored});
      halves = {orders.slice(1, 0, plan.rows) + south, orders.slice(1, 0, plan.rows) - south};
    }
    for (const int64_t parity : {0, 1}) {
      of_parity(padded, block, tables[block], parity)
          .copy_(tables[block][parity].bmm(halves.at(half_for(function, parity))));
    }
  }
  return padded.slice(1, 0, plan.degrees);
}

Tensor sum_over_degrees(const Harmonics& plan, LegendreKind function, const Tensor& coefficients) {
  const std::vector<Tensor>& tables =
      plan.table(function, coefficients.device(), coefficients.scalar_type());
  const Tensor padded = padded_coefficients(plan, coefficients);
  padded.slice(1, 0, plan.degrees).copy_(coefficients);
  const int64_t nlat = plan.grid.nlat();
  Tensor spectra = coefficients.new_empty({plan.orders, nlat, coefficients.size(2)});
  for (int64_t block = 0; block < std::ssize(tables); ++block) {
    std::array<Tensor, 2> halves;
    for (const int64_t parity : {0, 1}) {
      halves.at(half_for(function, parity)) = tables[block][parity].transpose(1, 2).bmm(
          of_parity(padded, block, tables[block], parity));
    }
    const Tensor orders = spectra.narrow(0, block * kOrderBlock, tables[block].size(1));
    Tensor north = orders.slice(1, 0, plan.rows);
    at::add_out(north, halves[0], halves[1]);
    orders.slice(1, plan.rows)
        .copy_(halves[0].sub_(halves[1]).slice(1, 0, nlat - plan.rows).flip(1));
  }
  return spectra;
}

}  // namespace offgrid::sphere
