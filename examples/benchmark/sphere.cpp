// The rows for DISCO convolution. On the CPU the rival writes the sparse stage as one sparse matrix
// product. On a GPU that matrix would take many gigabytes, so the rival there is the plain
// entry-list contraction. Both mix with einsum.
#include "offgrid/nn/sphere.h"

#include <cmath>
#include <numbers>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;
using Options = nn::DiscreteContinuousConvS2Options;

struct SphereWorkload {
  const char* name;
  Options options;
  int64_t batch = 1;
  bool transposes = false;
  // On the CPU, by how much the grids shrink and the cap grows.
  int64_t cpu_scale = 4;
};

std::vector<SphereWorkload> workloads() {
  constexpr double kPi = std::numbers::pi;
  const auto layer = [](int64_t in, int64_t out, nn::GridShape from, nn::GridShape to,
                        const char* basis, double cutoff) {
    return Options(in, out, from, to, {3, 3})
        .basis_type(basis)
        .theta_cutoff(cutoff)
        .basis_norm_mode("mean")
        .bias(false);
  };
  return {{.name = "self_1deg",
           .options = layer(64, 64, {180, 360}, {180, 360}, "harmonic", 0.03),
           .cpu_scale = 1},
          {.name = "fcn3_local",
           .options = layer(677, 677, {360, 720}, {360, 720}, "morlet", 4 * kPi / 359)
                          .grid_in("legendre-gauss")
                          .grid_out("legendre-gauss"),
           .cpu_scale = 8},
          {.name = "encoder",
           .options =
               layer(65, 780, {721, 1440}, {360, 720}, "harmonic", 0.02771993517873347).groups(65)},
          {.name = "fcn3_decoder",
           .options = layer(45, 5, {721, 1440}, {721, 1440}, "morlet", 2 * kPi / 720).groups(5),
           .batch = 4,
           .cpu_scale = 8},
          {.name = "transpose",
           .options = layer(64, 64, {180, 360}, {360, 720}, "piecewise linear", 3 * kPi / 179)
                          .kernel_shape({5, 4}),
           .transposes = true}};
}

// The cap keeps its size in cells, and the grids the ratio of their longitudes.
SphereWorkload sized_for(SphereWorkload workload, const Setting& setting) {
  Options& options = workload.options;
  const double zoom = std::sqrt(setting.scale) /
                      static_cast<double>(setting.device.is_cpu() ? workload.cpu_scale : 1);
  const auto zoomed = [&](int64_t cells, int64_t multiple) {
    const auto exact = static_cast<int64_t>(std::ceil(zoom * static_cast<double>(cells)));
    return setting.off((exact + multiple - 1) / multiple * multiple);
  };
  // Scaling alone must not make the rings odd.
  const int64_t ring_multiple = setting.scale == 1 ? 1 : 8;
  const int64_t coarse = std::min(options.in_shape()[1], options.out_shape()[1]);
  for (nn::GridShape* shape : {&options.in_shape(), &options.out_shape()}) {
    *shape = {zoomed((*shape)[0], 1), (*shape)[1] / coarse * zoomed(coarse, ring_multiple)};
  }
  options.theta_cutoff(options.theta_cutoff().value_or(0) / zoom);
  for (int64_t* channels : {&options.in_channels(), &options.out_channels()}) {
    *channels = setting.off(*channels / options.groups()) * options.groups();
  }
  return workload;
}

// [K Hc Wc, Hf Wf]: psi, written out for every longitude.
Tensor whole_matrix(const ops::DiscoPlan& plan, bool transposes) {
  const ops::Psi psi = plan.psi();
  const auto [coarse_rows, coarse_columns] = plan.coarse();
  const auto [fine_rows, fine_columns] = plan.fine();
  const Tensor shifts = at::arange(coarse_columns, at::kLong).unsqueeze(1);
  const Tensor longitudes = psi.col_idx % fine_columns;
  const Tensor rows = (psi.ker_idx * coarse_rows + psi.row_idx) * coarse_columns + shifts;
  const Tensor columns = psi.col_idx - longitudes +
                         (longitudes + shifts * (fine_columns / coarse_columns)) % fine_columns;
  const Tensor matrix =
      at::sparse_coo_tensor(at::stack({rows.flatten(), columns.flatten()}),
                            psi.val.to(at::kFloat).repeat({coarse_columns}),
                            {psi.K * coarse_rows * coarse_columns, fine_rows * fine_columns});
  return (transposes ? matrix.t() : matrix).coalesce().to_sparse_csr();
}

Rival unfused_convolution(const SphereWorkload& workload, const ops::DiscoPlan& plan,
                          at::Device device) {
  const bool transposes = workload.transposes;
  const nn::GridShape out = workload.options.out_shape();
  std::function<Tensor(const Tensor&)> contract;
  if (device.is_cpu()) {
    contract = [=, matrix = whole_matrix(plan, transposes)](const Tensor& x) {
      const Tensor planes = at::mm(matrix, x.flatten(2).flatten(0, 1).t().contiguous()).t();
      const Tensor stacked = planes.reshape({x.size(0), x.size(1), -1, out[0], out[1]});
      return transposes ? stacked.squeeze(2) : stacked;
    };
  } else {
    ops::Psi psi = plan.psi();
    for (Tensor* array : {&psi.roff_idx, &psi.ker_idx, &psi.row_idx, &psi.col_idx, &psi.val}) {
      *array = array->to(device);
    }
    contract = [=](const Tensor& x) {
      return transposes ? ops::disco_contract_transpose(x, psi.roff_idx, psi.ker_idx, psi.row_idx,
                                                        psi.col_idx, psi.val, psi.K, out[0], out[1])
                        : ops::disco_contract(x, psi.roff_idx, psi.ker_idx, psi.row_idx,
                                              psi.col_idx, psi.val, psi.K, out[0], out[1]);
    };
  }
  const int64_t groups = workload.options.groups();
  return {.name = device.is_cpu() ? "CSR mm and einsum" : "entry list and einsum",
          .run = [=](const Inputs& in) {
            const Tensor weight = in[1].unflatten(0, {groups, -1});
            if (transposes) {
              return contract(
                  at::einsum("gock,bgchw->bgokhw", {weight, in[0].unflatten(1, {groups, -1})})
                      .flatten(1, 2));
            }
            return at::einsum("gock,bgckhw->bgohw",
                              {weight, contract(in[0]).unflatten(1, {groups, -1})})
                .flatten(1, 2);
          }};
}

template <class Module>
Contest layer_contest(const SphereWorkload& workload, bool autocasts, at::Device device) {
  const Module layer(workload.options);
  const ops::DiscoPlan plan = layer->plan();
  const nn::GridShape in = workload.options.in_shape();
  const auto convolve = workload.transposes ? ops::disco_conv_transpose : ops::disco_conv;
  const Computation ours = [=](const Inputs& x) {
    at::autocast::set_autocast_dtype(device.type(), at::kBFloat16);
    at::autocast::set_autocast_enabled(device.type(), autocasts);
    const auto restore =
        c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(device.type(), false); });
    return convolve(x[0], x[1], {}, plan);
  };
  const Options& options = workload.options;
  const Inputs inputs{at::randn({workload.batch, options.in_channels(), in[0], in[1]}, device),
                      layer->weight.detach().to(device)};
  const nn::GridShape coarse = workload.transposes ? in : options.out_shape();
  const int64_t columns = workload.batch * coarse[1];
  const auto sparse = static_cast<double>(2 * columns * plan.psi().val.numel() *
                                          std::min(options.in_channels(), options.out_channels()));
  const auto gemm = static_cast<double>(2 * columns * coarse[0] * layer->weight.numel());
  const double forward_bytes = bytes_of(inputs) + bytes_of({ours(inputs)});
  return {.inputs = inputs,
          .ours = ours,
          .rivals = {unfused_convolution(workload, plan, device)},
          .forward_bytes = forward_bytes,
          .train_bytes = 2 * forward_bytes + bytes_of(inputs),
          .forward_flops = sparse + gemm,
          .train_flops = 2 * sparse + 3 * gemm};
}

// At full size on either device. The first call lays psi out for the device.
Contest construction(const SphereWorkload& workload, bool calls, at::Device device) {
  const nn::GridShape in = workload.options.in_shape();
  const Tensor x = at::randn({1, workload.options.in_channels(), in[0], in[1]}, device);
  return {.ours = [=](const Inputs&) {
    nn::DiscreteContinuousConvS2 layer(workload.options);
    layer->to(device);
    return calls ? layer(x) : layer->weight;
  }};
}

}  // namespace

std::vector<Row> sphere_rows() {
  std::vector<Row> rows;
  for (const bool autocasts : {true, false}) {
    for (const SphereWorkload& workload : workloads()) {
      rows.push_back({"sphere", workload.name, "disco_layer", autocasts ? "bf16" : "fp32",
                      [=](const Setting& setting) {
                        const auto contest =
                            workload.transposes
                                ? layer_contest<nn::DiscreteContinuousConvTransposeS2>
                                : layer_contest<nn::DiscreteContinuousConvS2>;
                        return contest(sized_for(workload, setting), autocasts, setting.device);
                      }});
    }
  }
  const SphereWorkload local = workloads()[1];
  rows.push_back({"sphere", local.name, "channels_last", "bf16", [=](const Setting& setting) {
                    Contest contest = layer_contest<nn::DiscreteContinuousConvS2>(
                        sized_for(local, setting), true, setting.device);
                    contest.inputs[0] =
                        contest.inputs[0].contiguous(at::MemoryFormat::ChannelsLast);
                    return contest;
                  }});
  const SphereWorkload encoder = workloads()[2];
  for (const bool calls : {false, true}) {
    rows.push_back(
        {"sphere", encoder.name, calls ? "construct_and_call" : "construct", "fp32",
         [=](const Setting& setting) { return construction(encoder, calls, setting.device); }});
  }
  return rows;
}

Contest draw_sphere(Dice& dice) {
  const bool transposes =
      dice.op({"disco_conv", "disco_conv", "disco_conv_transpose"}) != "disco_conv";
  const bool autocasts = dice.dtype({at::kFloat, at::kBFloat16}) == at::kBFloat16;
  const int64_t ring = dice.width("ring", 24, dice.device.is_cpu() ? 64 : 256);
  const nn::GridShape coarse{dice.count("lat", ring / 3, ring / 2 + 1), ring};
  const auto stride = dice.named<int64_t>("stride", {1, 1, 2});
  const nn::GridShape fine{stride * coarse[0], stride * ring};
  const int64_t most_channels = dice.device.is_cpu() ? 48 : 160;
  const int64_t in = dice.width("in", 1, most_channels);
  const int64_t out = dice.width("out", 1, most_channels);
  const SphereWorkload workload{
      .options = Options(in, out, transposes ? coarse : fine, transposes ? fine : coarse, {3, 3})
                     .basis_type("morlet")
                     .theta_cutoff(2 * std::numbers::pi / static_cast<double>(coarse[0] - 1))
                     .basis_norm_mode("mean")
                     .bias(false),
      .batch = dice.size("b", 1, 4),
      .transposes = transposes};
  return transposes ? layer_contest<nn::DiscreteContinuousConvTransposeS2>(workload, autocasts,
                                                                           dice.device)
                    : layer_contest<nn::DiscreteContinuousConvS2>(workload, autocasts, dice.device);
}

}  // namespace offgrid::bench
