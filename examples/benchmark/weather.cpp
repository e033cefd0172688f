// The rows for spherical harmonics and attention on the sphere. The transforms' rival is libtorch's
// FFT and an einsum with the whole table. On the CPU, grids and channels are a quarter as large.
#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/nn/spectral.h"
#include "offgrid/ops/sphere_attention.h"

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

struct SpectralWorkload {
  int64_t channels;
  int64_t nlat;
  int64_t nlon;
  const char* grid;
  int64_t degrees;

  [[nodiscard]] SpectralWorkload sized_for(const Setting& setting) const {
    const double zoom = std::sqrt(setting.scale) / (setting.device.is_cpu() ? 4 : 1);
    const auto zoomed = [&](int64_t size) {
      return static_cast<int64_t>(std::ceil(zoom * static_cast<double>(size)));
    };
    const int64_t ring = std::max<int64_t>(zoomed(nlon / 2), 2) * 2;
    return {setting.off(setting.device.is_cpu() ? channels / 4 : channels),
            setting.off(zoomed(nlat) + (zoomed(nlat) < 2 ? 1 : 0)), setting.off(ring), grid,
            zoomed(degrees)};
  }
  [[nodiscard]] ops::HarmonicPlan plan() const {
    return ops::HarmonicPlan({nlat, nlon, grid}, {degrees, degrees});
  }
};

class PlainHarmonics {
 public:
  PlainHarmonics(const SpectralWorkload& size, at::Device device) : nlon_(size.nlon) {
    const ops::SphereGrid grid = size.plan().grid();
    const Tensor theta = grid.colatitudes();
    const Tensor m = at::arange(size.degrees, at::kDouble).unsqueeze(1);
    // By degree, each [order, row], after two of zeros.
    Inputs p(2, at::zeros({size.degrees, size.nlat}, at::kDouble));
    Tensor diagonal = at::full_like(theta, 0.5 / std::sqrt(std::numbers::pi));
    Tensor last_factor = at::ones_like(m);
    for (int64_t degree = 0; degree < size.degrees; ++degree) {
      const auto l = static_cast<double>(degree);
      const Tensor factor = at::where(m < l, ((4 * l * l - 1) / (l * l - m.square())).sqrt(), 1);
      p.push_back(factor * (theta.cos() * p.back() - p[degree] / last_factor));
      p.back()[degree] = diagonal;
      diagonal = -std::sqrt(1 + 0.5 / (l + 1)) * theta.sin() * diagonal;
      last_factor = factor;
    }
    // Subnormal numbers would slow this rival down.
    const Tensor table = at::stack(at::TensorList(p).slice(2), 1).hardshrink(1e-22);
    inverse_ = table.to(device, at::kFloat);
    forward_ = (table * grid.weights() * (2 * std::numbers::pi)).to(device, at::kFloat);
  }

  [[nodiscard]] Tensor forward(const Tensor& x) const {
    const Tensor spectra =
        at::fft_rfft(x, std::nullopt, -1, "forward").slice(-1, 0, forward_.size(0));
    return at::complex(at::einsum("bckm,mlk->bclm", {at::real(spectra), forward_}),
                       at::einsum("bckm,mlk->bclm", {at::imag(spectra), forward_}));
  }
  [[nodiscard]] Tensor inverse(const Tensor& c) const {
    const Tensor imaginary = at::einsum("bclm,mlk->bckm", {at::imag(c), inverse_});
    imaginary.select(3, 0).zero_();
    return at::fft_irfft(
        at::complex(at::einsum("bclm,mlk->bckm", {at::real(c), inverse_}), imaginary), nlon_, -1,
        "forward");
  }

 private:
  int64_t nlon_;
  Tensor forward_;  // [order, degree, row]
  Tensor inverse_;
};

Tensor random_field(const SpectralWorkload& size, at::Device device) {
  return at::randn({1, size.channels, size.nlat, size.nlon}, device);
}

Contest analysis(const SpectralWorkload& size, at::Device device) {
  return {.inputs = {random_field(size, device)},
          .ours = [plan = size.plan()](
                      const Inputs& in) { return at::view_as_real(ops::sht(in[0], plan)); },
          .rivals = {{"FFT and einsum", [plain = PlainHarmonics(size, device)](const Inputs& in) {
                        return at::view_as_real(plain.forward(in[0]));
                      }}}};
}

Contest synthesis(const SpectralWorkload& size, at::Device device) {
  return {
      .inputs = {at::randn({1, size.channels, size.degrees, size.degrees, 2}, device)},
      .ours = [plan = size.plan()](
                  const Inputs& in) { return ops::inverse_sht(at::view_as_complex(in[0]), plan); },
      .rivals = {{"FFT and einsum", [plain = PlainHarmonics(size, device)](const Inputs& in) {
                    return plain.inverse(at::view_as_complex(in[0]));
                  }}}};
}

Contest spectral_layer(const SpectralWorkload& size, at::Device device) {
  const ops::HarmonicPlan plan = size.plan();
  const nn::SpectralConv layer(nn::SpectralConvOptions(plan, plan, size.channels, size.channels));
  layer.ptr()->to(device);
  return {
      .inputs = {random_field(size, device), at::view_as_real(layer->weight.detach())},
      .ours =
          [module = layer.ptr()](const Inputs& in) {
            module->weight = at::view_as_complex(in[1]);
            return module->forward(in[0]).y;
          },
      .rivals = {{"FFT and einsum", [plain = PlainHarmonics(size, device)](const Inputs& in) {
                    return plain.inverse(at::einsum(
                        "bilm,iol->bolm", {plain.forward(in[0]), at::view_as_complex(in[1])[0]}));
                  }}}};
}

// libtorch has no form of this that fits in memory, so the op table alone checks it.
Contest sphere_attention(int64_t heads, at::ScalarType dtype, const Setting& setting) {
  const SpectralWorkload size = SpectralWorkload{0, 360, 720, "equiangular", 1}.sized_for(setting);
  const ops::SphereGrid grid(size.nlat, size.nlon);
  const ops::NeighborhoodPlanS2 plan(grid, grid,
                                     3.5 * std::numbers::pi / static_cast<double>(size.nlat - 1));
  const auto field = [&] {
    return at::randn({1, size.nlat, size.nlon, heads, setting.off(64)},
                     at::device(setting.device).dtype(dtype));
  };
  return {.inputs = {field(), field(), field()}, .ours = [=](const Inputs& in) {
            return ops::neighborhood_attention_s2(in[0], in[1], in[2], plan);
          }};
}

}  // namespace

std::vector<Row> weather_rows() {
  std::vector<Row> rows;
  const auto add = [&](const char* workload, const char* op, const char* dtype, auto contest,
                       SpectralWorkload size) {
    rows.push_back({"weather", workload, op, dtype, [=](const Setting& setting) {
                      return contest(size.sized_for(setting), setting.device);
                    }});
  };
  const SpectralWorkload inner{677, 360, 720, "legendre-gauss", 360};
  add("sht_360x720_c677", "sht", "fp32", analysis, inner);
  add("sht_721x1440_c73", "sht", "fp32", analysis, {73, 721, 1440, "equiangular", 360});
  add("isht_360x720_c677", "inverse_sht", "fp32", synthesis, inner);
  add("isht_721x1440_c384_l240", "inverse_sht", "fp32", synthesis,
      {384, 721, 1440, "equiangular", 240});
  add("dhconv_360x720_c677", "spectral_conv", "fp32", spectral_layer, inner);
  add("dhconv_360x720_c677", "spectral_conv", "tf32", spectral_layer, inner);
  add("dhconv_240x480_c384", "spectral_conv", "fp32", spectral_layer,
      {384, 240, 480, "legendre-gauss", 240});
  for (const auto& [heads, dtype] :
       {std::pair(8, at::kBFloat16), {1, at::kBFloat16}, {1, at::kFloat}}) {
    rows.push_back(
        {"weather", c10::str("s2attn_op_360x720_c", 64 * heads, "_h", heads), "attention_s2",
         dtype == at::kFloat ? "fp32" : "bf16",
         [=](const Setting& setting) { return sphere_attention(heads, dtype, setting); }});
  }
  return hiding_launches(std::move(rows));
}

}  // namespace offgrid::bench
