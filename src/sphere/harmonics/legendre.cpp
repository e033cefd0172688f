// The Legendre stage as one batched matrix product for each block of orders.
#include <ATen/ATen.h>

#include "sphere/harmonics/harmonics.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

template <class A>
void run_stage(const Harmonics& plan, const LegendreStage& stage, bool analyses,
               const Tensor& spectra, const Tensor& coefficients) {
  constexpr int64_t kTileCost = 2 * kOrderBlock * kTilePlanes;
  const std::vector<Tensor>& tables =
      plan.table(stage.function, spectra.device(), stage.by_row.scalar_type());
  const int64_t planes = spectra.size(0);
  const OrderBlocks by_row{plan.orders, plan.rows, 0, planes};
  const OrderBlocks by_degree{plan.orders, (plan.degrees + 1) / 2, kOrderBlock / 2, planes};
  const auto workspace = [&](const OrderBlocks& blocks) {
    const int64_t last = std::ssize(tables) - 1;
    return stage.by_row.new_empty(
        {2 * (blocks.start(last) +
              2 * blocks.count(last) * (blocks.height - blocks.shrink * last) * planes)});
  };
  const Tensor halves = workspace(by_row);
  const Tensor packed = workspace(by_degree);
  // The kernels serve both directions, and only read the input.
  const auto pairs = [](const Tensor& tensor) {
    return static_cast<ComplexPair<A>*>(const_cast<void*>(tensor.const_data_ptr()));
  };
  const FoldRows<A> fold{by_row,
                         plan.grid.nlat(),
                         plan.grid.nlon(),
                         static_cast<A>(stage.mirror_sign()),
                         !analyses,
                         stage.by_row.const_data_ptr<A>(),
                         stage.by_order.const_data_ptr<A>(),
                         pairs(spectra),
                         pairs(halves)};
  const PackDegrees<A> pack{
      by_degree,           plan.degrees, analyses, stage.by_degree.const_data_ptr<A>(),
      pairs(coefficients), pairs(packed)};
  const auto launch = [&](bool folds) {
    // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
    core::Launch on_device(stage.op, spectra.device());
    if (folds) {
      on_device(
          kernel::ForEach<FoldRows<A>>{by_row.tiles(plan.rows, plan.orders), fold, kTileCost});
    } else {
      on_device(kernel::ForEach<PackDegrees<A>>{by_degree.tiles(pack.lines(), plan.degrees), pack,
                                                kTileCost});
    }
  };
  launch(analyses);
  for (int64_t block = 0; block < std::ssize(tables); ++block) {
    const Tensor table = tables[block].flatten(0, 1);
    const auto matrices = [&](const Tensor& flat, const OrderBlocks& blocks, int64_t height) {
      return flat.narrow(0, 2 * blocks.start(block), table.size(0) * height * 2 * planes)
          .view({table.size(0), height, 2 * planes});
    };
    Tensor rows = matrices(halves, by_row, table.size(2));
    Tensor degrees = matrices(packed, by_degree, table.size(1));
    analyses ? at::bmm_out(degrees, table, rows)
             : at::bmm_out(rows, table.transpose(1, 2), degrees);
  }
  launch(!analyses);
}

}  // namespace

void sum_over_rows(const Harmonics& plan, const LegendreStage& stage, const Tensor& spectra,
                   const Tensor& coefficients) {
  const auto run = stage.by_row.scalar_type() == at::kDouble ? run_stage<double> : run_stage<float>;
  run(plan, stage, /*analyses=*/true, spectra.contiguous(), coefficients);
}

Tensor sum_over_degrees(const Harmonics& plan, const LegendreStage& stage,
                        const Tensor& coefficients) {
  Tensor spectra =
      coefficients.new_empty({coefficients.size(0), plan.grid.nlat(), plan.grid.nlon() / 2 + 1});
  const auto run = stage.by_row.scalar_type() == at::kDouble ? run_stage<double> : run_stage<float>;
  run(plan, stage, /*analyses=*/false, spectra, coefficients.contiguous());
  return spectra;
}

}  // namespace offgrid::sphere
