// The rows for weather models and their ops. The transforms' rival is libtorch's FFT and an einsum
// with the whole table. On the CPU, grids and channels are a quarter as large.
#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/models/fourcastnet3.h"
#include "offgrid/nn/sphere_attention.h"
#include "offgrid/ops/spectral_conv.h"
#include "offgrid/train/autocast.h"

#include "benchmark/measure.h"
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
    const Tensor theta = grid.colatitudes().to(device);
    const Tensor m = at::arange(size.degrees, theta.options()).unsqueeze(1);
    // By degree, each [order, row], after two of zeros.
    Inputs p(2, at::zeros({size.degrees, size.nlat}, theta.options()));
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
    inverse_ = table.to(at::kFloat);
    forward_ = (table * grid.weights().to(device) * (2 * std::numbers::pi)).to(at::kFloat);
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
  // With the degrees first in memory, as the layers keep it. So they are in the input too, since
  // view_as_complex would copy the gradient of any other order.
  const Tensor weight = at::randn({size.degrees, 1, size.channels, size.channels, 2}, device) /
                        std::sqrt(2 * size.channels);
  return {
      .inputs = {random_field(size, device), weight},
      .ours =
          [plan = size.plan()](const Inputs& in) {
            return ops::spectral_conv(in[0], at::view_as_complex(in[1]).movedim(0, 3), plan, plan);
          },
      .rivals = {{"FFT and einsum", [plain = PlainHarmonics(size, device)](const Inputs& in) {
                    return plain.inverse(
                        at::einsum("bilm,lio->bolm",
                                   {plain.forward(in[0]), at::view_as_complex(in[1]).squeeze(1)}));
                  }}}};
}

// libtorch has no form of the whole that fits in memory, so a few rows of the result are checked:
// at both poles, near one, and on the equator.
class SphereAttentionWorkload {
 public:
  explicit SphereAttentionWorkload(const Setting& setting)
      : size(SpectralWorkload{0, 360, 720, "equiangular", 1}.sized_for(setting)),
        cutoff(3.5 * std::numbers::pi / static_cast<double>(size.nlat - 1)),
        grid(size.nlat, size.nlon),
        rows_{0, size.nlat / 40, size.nlat / 2, size.nlat - 1} {}

  [[nodiscard]] Tensor checked_rows(const Tensor& result, int64_t axis) const {
    return result.index_select(axis, at::tensor(rows_).to(result.device()));
  }

  // Those rows, for heads [1, nlat, nlon, H, D].
  [[nodiscard]] Tensor plain_rows(const Tensor& q, const Tensor& k, const Tensor& v) const {
    const Tensor theta = grid.colatitudes().to(q.device());
    const Tensor lambda = at::arange(size.nlon, theta.options()) *
                          (2 * std::numbers::pi / static_cast<double>(size.nlon));
    Inputs means;
    for (const int64_t row : rows_) {
      const auto near = [&](const Tensor& by_row) {
        return by_row.slice(0, std::max<int64_t>(row - 4, 0), row + 5);
      };
      const auto by_head = [](const Tensor& cells) { return cells.flatten(0, -3).transpose(0, 1); };
      const Tensor others = near(theta).unsqueeze(1);
      const Tensor cosines =
          theta[row].cos() * others.cos() +
          theta[row].sin() * others.sin() * (lambda.view({-1, 1, 1}) - lambda).cos();
      const Tensor weights = (cosines >= std::cos(std::min(1.001 * cutoff, std::numbers::pi))) *
                             near(grid.weights()).to(q.device()).unsqueeze(1);
      const Tensor scores = by_head(q[0][row]).bmm(by_head(near(k[0])).mT()) / std::sqrt(q.size(4));
      means.push_back((scores + weights.flatten(1).log().to(at::kFloat))
                          .softmax(2)
                          .bmm(by_head(near(v[0])))
                          .transpose(0, 1));
    }
    return at::stack(means).unsqueeze(0);
  }

  SpectralWorkload size;
  double cutoff;
  ops::SphereGrid grid;

 private:
  std::vector<int64_t> rows_;
};

// `whole`, checked on the rows along `axis` that `reference` gives.
Contest checked_in_part(Contest whole, const SphereAttentionWorkload& workload, int64_t axis,
                        const Computation& reference) {
  Contest part = whole;
  part.ours = [=, ours = whole.ours](const Inputs& in) {
    return workload.checked_rows(ours(in), axis);
  };
  part.reference = reference;
  whole.checked_instead = [part] { return part; };
  return whole;
}

Contest sphere_attention(int64_t heads, at::ScalarType dtype, const Setting& setting) {
  const SphereAttentionWorkload workload(setting);
  const ops::NeighborhoodPlanS2 plan(workload.grid, workload.grid, workload.cutoff);
  const auto field = [&] {
    return at::randn({1, workload.size.nlat, workload.size.nlon, heads, setting.off(64)},
                     at::device(setting.device).dtype(dtype));
  };
  const Computation ours = [=](const Inputs& in) {
    return ops::neighborhood_attention_s2(in[0], in[1], in[2], plan);
  };
  return checked_in_part(
      {.inputs = {field(), field(), field()}, .ours = ours}, workload, 1,
      [=](const Inputs& in) { return workload.plain_rows(in[0], in[1], in[2]); });
}

// bfloat16 is slow on most CPUs.
std::optional<at::ScalarType> autocast_dtype(at::Device device) {
  return device.is_cuda() ? std::optional(at::kBFloat16) : std::nullopt;
}

Contest sphere_attention_layer(const Setting& setting) {
  constexpr int64_t kHeads = 8;
  const SphereAttentionWorkload workload(setting);
  const nn::GridShape shape{workload.size.nlat, workload.size.nlon};
  const int64_t channels = kHeads * setting.off(setting.device.is_cpu() ? 16 : 64);
  const nn::NeighborhoodAttentionS2 layer(nn::AttentionS2Options(channels, shape, shape)
                                              .num_heads(kHeads)
                                              .theta_cutoff(workload.cutoff));
  layer.ptr()->to(setting.device);
  const auto projected = [named = layer->named_parameters()](const std::string& name,
                                                             const Tensor& cells) {
    return at::linear(cells, named[name + "_weights"].flatten(1), named[name + "_bias"]);
  };
  const Computation plain = [=](const Inputs& in) {
    const auto heads = [&](const char* name) {
      return projected(name, in[0].movedim(1, 3)).unflatten(3, {kHeads, -1});
    };
    return projected("proj", workload.plain_rows(heads("q"), heads("k"), heads("v")).flatten(3))
        .movedim(3, 1);
  };
  const std::optional<at::ScalarType> dtype = autocast_dtype(setting.device);
  const Computation ours = [=](const Inputs& in) {
    const train::AutocastGuard autocast(in[0].device().type(), dtype);
    return layer.ptr()->forward(in[0]);
  };
  const Tensor x = at::randn({1, channels, shape[0], shape[1]},
                             at::device(setting.device).dtype(dtype.value_or(at::kFloat)));
  return checked_in_part({.inputs = {x}, .parameters = layer->parameters(), .ours = ours}, workload,
                         2, plain);
}

models::FourCastNet3 published_fourcastnet3(const Setting& setting) {
  const SpectralWorkload inner = SpectralWorkload{0, 360, 720, "", 1}.sized_for(setting);
  models::FourCastNet3 model(
      models::FourCastNet3Config{.inp_shape = {2 * inner.nlat + 1, 2 * inner.nlon},
                                 .num_layers = setting.device.is_cpu() ? 2 : 10});
  model->to(setting.device);
  return model;
}

Tensor random_state(const models::FourCastNet3& model, at::Device device) {
  const auto& config = model->config;
  const int64_t channels = std::ssize(config.channel_names) + std::ssize(config.aux_channel_names);
  return at::randn({1, channels, config.inp_shape[0], config.inp_shape[1]}, device);
}

Tensor forecast(const models::FourCastNet3& model, const Tensor& x) {
  const train::AutocastGuard autocast(x.device().type(), autocast_dtype(x.device()));
  return model.ptr()->forward(x);
}

// The tests compare the network with makani's. Here a smaller grid is checked against the same
// network in float64, which runs on other kernels throughout.
Contest fourcastnet3_in_part(Setting setting) {
  setting.scale /= 64;
  const models::FourCastNet3 model = published_fourcastnet3(setting);
  const auto exact = std::dynamic_pointer_cast<models::FourCastNet3Impl>(model->clone());
  exact->to(at::kDouble);
  return {
      .inputs = {random_state(model, setting.device)},
      .ours = [=](const Inputs& in) { return forecast(model, in[0]); },
      .reference =
          [=](const Inputs& in) { return exact->forward(in[0].to(at::kDouble)).to(at::kFloat); },
      .rounds_to_16_bits = setting.device.is_cuda()};
}

Contest fourcastnet3(const Setting& setting) {
  allow_tf32(true);
  const models::FourCastNet3 model = published_fourcastnet3(setting);
  const Tensor x = random_state(model, setting.device);
  const Tensor later = at::randn_like(x.slice(1, 0, std::ssize(model->config.channel_names)));
  return {.parameters = model->parameters(),
          .ours = [=](const Inputs&) { return at::mse_loss(forecast(model, x), later); },
          .checked_instead = [=] { return fourcastnet3_in_part(setting); }};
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
  rows.push_back({"weather", "s2attn_layer_360x720_c512_h8", "attention_s2_layer", "bf16",
                  sphere_attention_layer});
  rows.push_back({"weather", "fcn3", "network", "bf16", fourcastnet3});
  return hiding_launches(std::move(rows));
}

Contest draw_weather(Dice& dice) {
  const std::string op = dice.op({"sht", "inverse_sht", "spectral_conv"});
  const int64_t nlon = dice.width("ring", 32, dice.device.is_cpu() ? 160 : 512);
  const int64_t nlat = dice.count("lat", nlon / 3, nlon / 2 + 1);
  const SpectralWorkload size{
      .channels = dice.size("c", 2, dice.device.is_cpu() ? 64 : 256),
      .nlat = nlat,
      .nlon = nlon,
      .grid = dice.named<const char*>("", {"equiangular", "legendre-gauss"}),
      .degrees = dice.count("l", nlat / 2, nlat - 1)};
  if (op == "spectral_conv") {
    return spectral_layer(size, dice.device);
  }
  return op == "sht" ? analysis(size, dice.device) : synthesis(size, dice.device);
}

}  // namespace offgrid::bench
