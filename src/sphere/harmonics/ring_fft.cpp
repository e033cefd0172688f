#include "sphere/harmonics/ring_fft.h"

#include <cmath>
#include <numbers>

#include <ATen/ATen.h>

#include "sphere/harmonics/cuda_kernels.h"
#include "sphere/harmonics/libtorch_fft.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// The fewest radices, from `first` on, whose product is `length`. Their order leaves an odd one
// for the last pass, whose accesses then fall into different banks.
// NOLINTNEXTLINE(misc-no-recursion): each call takes a factor out.
std::optional<std::vector<int>> fft_radices(int64_t length, size_t first = 0) {
  if (length == 1) {
    return std::vector<int>();
  }
  const auto cost = [](const std::vector<int>& radices) {
    return std::pair(radices.size(), std::ranges::max(radices));
  };
  std::optional<std::vector<int>> best;
  for (size_t i = first; i < std::size(kFftRadices); ++i) {
    if (auto rest =
            length % kFftRadices[i] == 0 ? fft_radices(length / kFftRadices[i], i) : std::nullopt) {
      rest->insert(rest->begin(), kFftRadices[i]);
      best = !best.has_value() || cost(*rest) < cost(*best) ? rest : best;
    }
  }
  return best;
}

// The passes on the host, then their twiddle factors and places. Empty if the kernel cannot take
// these rings.
const std::vector<Tensor>& fft_tables(const Harmonics& plan, at::Device device) {
  const auto make = [length = plan.grid.nlon()]() -> std::vector<Tensor> {
    const auto radices = length <= kMaxRing ? fft_radices(length) : std::nullopt;
    if (!radices.has_value() || radices->empty() || radices->size() > kMaxFftPasses) {
      return {};
    }
    std::vector<FftPass> passes;
    std::vector<std::complex<float>> twiddles;
    for (int64_t span = length; const int radix : *radices) {
      const double angle = -2 * std::numbers::pi / static_cast<double>(span);
      span /= radix;
      passes.push_back({radix, kernel::FastDivisor(span), static_cast<int>(twiddles.size())});
      for (int64_t i = span; i < radix * span; ++i) {
        const int64_t power = i / span * (i % span);
        twiddles.emplace_back(std::polar(1.0, angle * static_cast<double>(power)));
      }
    }
    std::vector<int> places;
    for (int64_t m = 0; m <= length / 2; ++m) {
      for (int64_t digits : {m, (length - m) % length}) {
        places.push_back(0);
        for (const FftPass& pass : passes) {
          places.back() += static_cast<int>(digits % pass.radix) * pass.span.value;
          digits /= pass.radix;
        }
      }
    }
    return {to_tensor(passes, at::kInt), to_tensor(twiddles, at::kFloat),
            to_tensor(places, at::kInt)};
  };
  return plan.twiddles.on(device, 0, make, /*host_tables=*/1);
}

// `rings` are dense fields, or their spectra as pairs.
FoldParams fold_params(const Harmonics& plan, const LegendreStage& stage, bool synthesises,
                       const Tensor& rings, const Tensor& halves) {
  return {.synthesises = synthesises,
          .planes = rings.size(0),
          .plane_pitch = halves.size(3),
          .nlat = static_cast<int>(plan.grid.nlat()),
          .nlon = static_cast<int>(plan.grid.nlon()),
          .rows = static_cast<int>(plan.rows),
          .orders = static_cast<int>(plan.orders),
          .mirror_sign = stage.mirror_sign(),
          .by_row = table_data<float>(stage.by_row),
          .by_order = table_data<float>(stage.by_order),
          .in = (synthesises ? halves : rings).const_data_ptr<float>(),
          .out = core::output_as<float>(synthesises ? rings : halves)};
}

RingFftParams with_fft(const FoldParams& fold, const std::vector<Tensor>& tables) {
  RingFftParams params{fold,
                       static_cast<int>(tables[0].nbytes() / sizeof(FftPass)),
                       {},
                       table_data<float>(tables[1]),
                       table_data<int>(tables[2])};
  std::copy_n(table_data<FftPass>(tables[0]), params.pass_count, params.passes);
  return params;
}

}  // namespace

Tensor new_halves(const Harmonics& plan, int64_t planes, const Tensor& like) {
  return like.new_empty(
      {plan.rows, plan.orders, 2, kernel::ceil_div<int64_t>(planes, kFftPlanes) * kFftPlanes, 2});
}

Tensor halves_of_fields(const Harmonics& plan, const LegendreStage& stage, const Tensor& fields) {
  Tensor halves = new_halves(plan, fields.size(0), fields);
  const std::vector<Tensor>& tables = fft_tables(plan, fields.device());
  const Tensor rings =
      (tables.empty() ? at::view_as_real(rfft(fields)) : fields.resolve_neg()).contiguous();
  const FoldParams fold = fold_params(plan, stage, /*synthesises=*/false, rings, halves);
  core::Launch launch(stage.op, fields.device());
  tables.empty() ? launch.on_cuda(fold) : launch.on_cuda(with_fft(fold, tables));
  return halves;
}

void fields_of_halves(const Harmonics& plan, const LegendreStage& stage, const Tensor& halves,
                      const Tensor& fields) {
  const std::vector<Tensor>& tables = fft_tables(plan, fields.device());
  core::Launch launch(stage.op, fields.device());
  if (!tables.empty()) {
    launch.on_cuda(
        with_fft(fold_params(plan, stage, /*synthesises=*/true, fields, halves), tables));
    return;
  }
  const Tensor spectra =
      fields.new_empty({fields.size(0), fields.size(1), fields.size(2) / 2 + 1, 2});
  launch.on_cuda(fold_params(plan, stage, /*synthesises=*/true, spectra, halves));
  irfft(at::view_as_complex(spectra), fields);
}

}  // namespace offgrid::sphere
