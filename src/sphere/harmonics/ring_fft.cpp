#include "sphere/harmonics/ring_fft.h"

#include <cmath>
#include <numbers>

#include <ATen/ATen.h>

#include "sphere/harmonics/cuda_kernels.h"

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

// False if it cannot take these rings.
bool launch_ring_fft(const Harmonics& plan, const LegendreStage& stage, bool synthesises,
                     const Tensor& fields, const Tensor& halves) {
  const std::vector<Tensor>& tables = fft_tables(plan, fields.device());
  if (tables.empty()) {
    return false;
  }
  const Tensor in = synthesises ? halves : fields.resolve_neg().contiguous();
  RingFftParams params{.synthesises = synthesises,
                       .planes = fields.size(0),
                       .plane_pitch = halves.size(3),
                       .nlat = static_cast<int>(plan.grid.nlat()),
                       .nlon = static_cast<int>(plan.grid.nlon()),
                       .rows = static_cast<int>(plan.rows),
                       .orders = static_cast<int>(plan.orders),
                       .mirror_sign = stage.mirror_sign(),
                       .pass_count = static_cast<int>(tables[0].nbytes() / sizeof(FftPass)),
                       .twiddles = table_data<float>(tables[1]),
                       .places = table_data<int>(tables[2]),
                       .by_row = table_data<float>(stage.by_row),
                       .by_order = table_data<float>(stage.by_order),
                       .in = in.const_data_ptr<float>(),
                       .out = core::output_as<float>(synthesises ? fields : halves)};
  std::copy_n(table_data<FftPass>(tables[0]), params.pass_count, params.passes);
  core::Launch(stage.op, fields.device()).on_cuda(params);
  return true;
}

// Complex [planes, rows, orders] for one parity.
Tensor parity_of(const Tensor& halves, int64_t parity, int64_t planes) {
  return at::view_as_complex(halves).select(2, parity).narrow(2, 0, planes).permute({2, 0, 1});
}

}  // namespace

Tensor new_halves(const Harmonics& plan, int64_t planes, const Tensor& like) {
  return like.new_empty(
      {plan.rows, plan.orders, 2, kernel::ceil_div<int64_t>(planes, kFftPlanes) * kFftPlanes, 2});
}

Tensor halves_of_fields(const Harmonics& plan, const LegendreStage& stage, const Tensor& fields) {
  Tensor halves = new_halves(plan, fields.size(0), fields);
  if (launch_ring_fft(plan, stage, /*synthesises=*/false, fields, halves)) {
    return halves;
  }
  const Tensor spectra =
      at::fft_rfft(fields).narrow(2, 0, plan.orders).mul_(at::outer(stage.by_row, stage.by_order));
  const Tensor south = spectra.slice(1, plan.rows).flip(1);
  for (const int64_t parity : {0, 1}) {
    parity_of(halves, parity, fields.size(0))
        .copy_(spectra.narrow(1, 0, plan.rows))
        .narrow(1, 0, south.size(1))
        .add_(south, parity == 0 ? stage.mirror_sign() : -stage.mirror_sign());
  }
  return halves;
}

void fields_of_halves(const Harmonics& plan, const LegendreStage& stage, const Tensor& halves,
                      const Tensor& fields) {
  if (launch_ring_fft(plan, stage, /*synthesises=*/true, fields, halves)) {
    return;
  }
  const Tensor even = parity_of(halves, 0, fields.size(0));
  const Tensor odd = parity_of(halves, 1, fields.size(0));
  const Tensor spectra = even.new_zeros({fields.size(0), fields.size(1), fields.size(2) / 2 + 1});
  const Tensor held = spectra.narrow(2, 0, plan.orders);
  held.narrow(1, 0, plan.rows).copy_(even + odd);
  held.slice(1, plan.rows)
      .copy_((even - odd).narrow(1, 0, fields.size(1) - plan.rows).flip(1) * stage.mirror_sign());
  held.mul_(at::outer(stage.by_row, stage.by_order));
  rings_of_spectra(spectra, fields);
}

void rings_of_spectra(const Tensor& spectra, Tensor fields) {
  // cuFFT is free to use the imaginary parts that a real field cannot have.
  const int64_t nlon = fields.size(2);
  at::imag(spectra).slice(2, 0, std::nullopt, nlon % 2 == 0 ? nlon / 2 : nlon).zero_();
  at::fft_irfft_out(fields, spectra, nlon, -1, "forward");
}

}  // namespace offgrid::sphere
