#include "points/mlp/passes.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <ATen/ops/constant_pad_nd.h>

#include "core/checks.h"
#include "core/faults.h"
#include "core/launch.h"
#include "core/op.h"
#include "points/mlp/exchange.h"
#include "spatial/clouds.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using core::input_data;
using core::output_data;

// PackedProblem::settings begin with these, and go on with each layer's statistics. kUpdated has a
// bit for each of tensors_updated() that is defined, since a tracer refuses None in a list that is
// written.
enum Setting : uint8_t { kPool, kIsStack, kClouds, kCloudRows, kAllowsTf32, kUpdated, kSettings };

std::vector<Tensor*> tensors_read(Problem& problem) {
  std::vector<Tensor*> tensors = problem.operands();
  tensors.insert(tensors.end(), {&problem.source, &problem.neighbour_weight});
  for (ops::MlpLayer& layer : problem.layers) {
    if (layer.statistics == Statistics::kRunning) {
      tensors.insert(tensors.end(), {&layer.running_mean, &layer.running_var});
    }
  }
  return tensors;
}

std::vector<Tensor*> tensors_updated(Problem& problem) {
  std::vector<Tensor*> tensors;
  for (ops::MlpLayer& layer : problem.layers) {
    if (layer.statistics == Statistics::kBatch) {
      tensors.insert(tensors.end(),
                     {&layer.running_mean, &layer.running_var, &layer.num_batches_tracked});
    }
  }
  return tensors;
}

Problem with_dense_tensors(Problem problem) {
  for (Tensor* tensor : tensors_read(problem)) {
    *tensor = core::dense(*tensor);
  }
  return problem;
}

// The points that the source may name.
SymInt points_of(const Problem& problem) {
  return (problem.direct.defined() ? problem.direct : problem.table).sym_size(0);
}

bool writes_channels_first(const Problem& problem) {
  return problem.pool == Pool::kNone && !problem.is_stack && problem.cloud_rows % kVec8 == 0;
}

// All that a traced problem tells: one group, and no addresses.
Mlp describe_widths(const Problem& problem) {
  const bool pools = problem.pool != Pool::kNone;
  const auto slots = static_cast<int>(pools ? core::fixed_size(problem.source, 1) : 1);
  Mlp mlp{.rows = {.count = slots, .slots = slots, .neighbours = pools ? 1 : 3},
          .pool = problem.pool,
          .is_double = problem.layers.front().weight.scalar_type() == at::kDouble,
          .allows_tf32 = problem.allows_tf32};
  for (const ops::MlpLayer& layer : problem.layers) {
    Layer& described = mlp.layers[mlp.depth++];
    described.in = static_cast<int>(core::fixed_size(layer.weight, 1));
    described.out = out_channels(layer);
    described.first_channel = std::exchange(mlp.channels, mlp.channels + padded(described.out));
  }
  return mlp;
}

// Points into `problem`, which must be dense.
Mlp describe(const Problem& problem, const Tensor& norms, Exchanges& exchanges) {
  Mlp mlp = describe_widths(problem);
  mlp.rows.count = static_cast<int>(core::fixed(problem.rows()));
  mlp.rows.source = static_cast<const int*>(input_data(problem.source));
  mlp.rows.neighbour_weight = input_data(problem.neighbour_weight);
  mlp.rows.direct = input_data(problem.direct);
  mlp.rows.origins = input_data(problem.origins);
  mlp.rows.table = input_data(problem.table);
  mlp.rows.addend = input_data(problem.addend);
  mlp.cloud_rows =
      static_cast<int>(writes_channels_first(problem) ? core::fixed(problem.cloud_rows) : 0);
  mlp.norms = output_data(norms);
  for (int i = 0; i < mlp.depth; ++i) {
    const int first_channel = mlp.layers[i].first_channel;
    mlp.layers[i] = describe_layer(problem.layers[i]);
    mlp.layers[i].first_channel = first_channel;
    exchanges.attach(problem.layers[i], mlp.layers[i]);
  }
  return mlp;
}

Tensor allocate_like(const Problem& problem, core::SizesRef sizes) {
  const Tensor& weight = problem.layers.front().weight;
  return core::allocate(sizes, weight.scalar_type(), weight.device());
}

// The kernels leave padded channels, and mostly put them last.
Tensor unpooled_or_mean(const Problem& problem, const Mlp& mlp, core::Launch& launch) {
  const int64_t width = padded(mlp.last().out);
  const Tensor raw = mlp.cloud_rows > 0
                         ? allocate_like(problem, {problem.clouds, width, mlp.cloud_rows})
                         : allocate_like(problem, {mlp.groups(), width});
  launch(ForwardParams{.mlp = mlp, .out = output_data(raw)});
  Tensor values = width == problem.out() ? raw : raw.narrow(1, 0, problem.out());
  values = mlp.cloud_rows > 0 ? values : problem.as_result(values);
  return values.is_same(raw) ? values : allocate_like(problem, values.sym_sizes()).copy_(values);
}

Outputs launch_forward(const PackedProblem& packed) {
  const Problem problem = with_dense_tensors(packed.unpack());
  const at::Device device = problem.source.device();
  core::Launch launch(problem.op, device);
  const Mlp widths = describe_widths(problem);
  const SymInt groups = problem.source.sym_size(0);
  const Tensor norms = allocate_like(problem, {kNorms, widths.channels});
  const Tensor best = allocate_like(
      problem, {problem.pool == Pool::kMax ? groups : SymInt(0), padded(widths.last().out)});
  const Tensor winners = core::allocate(best.sym_sizes(), at::kByte, device);
  const auto allocate_result = [&] {
    return problem.is_stack
               ? allocate_like(problem, {groups, problem.out()})
               : allocate_like(problem, {problem.clouds, problem.out(), problem.cloud_rows});
  };
  if (device.is_meta()) {
    return {allocate_result(), norms, best, winners};
  }
  // An exported model may get sizes, or a device, that it was not traced with.
  if (!can_fuse(problem, points_of(problem))) {
    return {run_composed(problem), norms, best, winners};
  }
  Exchanges exchanges(device, Direction::kForward);
  const Mlp mlp = describe(problem, norms, exchanges);
  if (problem.pool != Pool::kMax) {
    return {unpooled_or_mean(problem, mlp, launch), norms, best, winners};
  }
  const Tensor result = allocate_result();
  launch(ForwardParams{
      .mlp = mlp,
      .out = output_data(best),
      .winners = core::output_as<uint8_t>(winners),
      .pooled = output_data(result),
      .cloud_groups = static_cast<int>(problem.is_stack ? 1 : core::fixed(problem.cloud_rows))});
  return {result, norms, best, winners};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fused_mlp(const OptionalTensors& read,
                                                     std::optional<at::TensorList> updated,
                                                     core::SizesRef settings,
                                                     at::ArrayRef<double> rates,
                                                     std::string_view op) {
  auto [result, norms, best, winners] = launch_forward(
      {read, updated.value_or(at::TensorList()).vec(), settings.vec(), rates.vec(), op});
  return {std::move(result), std::move(norms), std::move(best), std::move(winners)};
}

// In the layout and with the padding of ForwardParams::out.
Tensor gradient_for_kernels(const Problem& problem, const Tensor& gradient) {
  const bool is_channels_first = writes_channels_first(problem);
  Tensor result = is_channels_first ? gradient : problem.channels_last(gradient);
  if (const int64_t missing = padded(static_cast<int>(problem.out())) - problem.out();
      missing > 0) {
    result = is_channels_first ? at::constant_pad_nd(result, {0, 0, 0, missing})
                               : at::constant_pad_nd(result, {0, missing});
  }
  result = result.contiguous();
  return core::vector_aligned({result}) ? result : result.clone();
}

// The results of the backward op begin with these, and go on with each weight's gradient.
enum BackwardResult : uint8_t { kAllTerms, kEvenBuffer, kOfDirect, kBackwardResults };

std::vector<Tensor> launch_backward(const PackedProblem& packed, const Outputs& outputs,
                                    const Tensor& gradient, bool for_first, bool for_direct) {
  const Problem problem = with_dense_tensors(packed.unpack());
  const Mlp widths = describe_widths(problem);
  // The layers take turns with two buffers for the gradients of their pre-activations.
  std::array<int64_t, 2> buffer_widths{};
  for (int i = 0; i < widths.depth; ++i) {
    if (i + 1 < widths.depth || (i == 0 && for_first)) {
      buffer_widths.at(i % 2) =
          std::max<int64_t>(buffer_widths.at(i % 2), padded(widths.layers[i].out));
    }
  }
  const SymInt rows = problem.rows();
  std::vector<Tensor> results{
      allocate_like(problem, {kTerms, widths.channels}),
      allocate_like(problem, {rows * buffer_widths[0]}),
      allocate_like(problem, {for_direct ? rows : SymInt(0), widths.layers[0].in})};
  for (const ops::MlpLayer& layer : problem.layers) {
    results.push_back(allocate_like(problem, layer.weight.sym_sizes()));
  }
  if (gradient.is_meta()) {
    return results;
  }
  TORCH_CHECK(can_fuse(problem, points_of(problem)), problem.op,
              ": a model that was compiled with the fused kernels "
              "has no gradient for ",
              rows, " slots of ", points_of(problem), " points");
  const Tensor dense_gradient = gradient_for_kernels(problem, gradient);
  const std::array saved{outputs.norms.contiguous(), outputs.best.contiguous(),
                         outputs.winners.contiguous()};
  const Tensor odd = allocate_like(problem, {rows * buffer_widths[1]});
  Exchanges exchanges(gradient.device(), Direction::kBackward);
  BackwardParams params{.mlp = describe(problem, saved[0], exchanges),
                        .gradient = input_data(dense_gradient),
                        .best = input_data(saved[1]),
                        .winners = static_cast<const uint8_t*>(input_data(saved[2])),
                        .keeps_first = for_first};
  for (int i = 0; i < widths.depth; ++i) {
    params.mlp.layers[i].weight_gradient = output_data(results[kBackwardResults + i]);
  }
  params.terms = output_data(results[kAllTerms]);
  params.buffers[0] = output_data(results[kEvenBuffer]);
  params.buffers[1] = output_data(odd);
  params.of_direct = for_direct ? output_data(results[kOfDirect]) : nullptr;
  core::Launch(problem.op, gradient.device())(params);
  return results;
}

std::vector<Tensor> fused_mlp_backward(const Tensor& gradient, const Tensor& norms,
                                       const Tensor& best, const Tensor& winners, bool for_first,
                                       bool for_direct, const OptionalTensors& read,
                                       core::SizesRef settings, at::ArrayRef<double> rates,
                                       std::string_view op) {
  return launch_backward({read, {}, settings.vec(), rates.vec(), op},
                         {.norms = norms, .best = best, .winners = winners}, gradient, for_first,
                         for_direct);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<fused_mlp>(library,
                          "_fused_mlp(Tensor?[] read, Tensor(a!)[]? updated, SymInt[] settings, "
                          "float[] rates, str op) -> (Tensor, Tensor, Tensor, Tensor)");
  core::define<fused_mlp_backward>(
      library,
      "_fused_mlp_backward(Tensor gradient, Tensor norms, Tensor best, Tensor winners, bool "
      "for_first, "
      "bool for_direct, Tensor?[] read, SymInt[] settings, float[] rates, str op) -> Tensor[]");
}

}  // namespace

PackedProblem PackedProblem::of(Problem problem) {
  PackedProblem packed{
      .read = OptionalTensors(),
      .settings = {static_cast<int64_t>(problem.pool), problem.is_stack ? 1 : 0, problem.clouds,
                   problem.cloud_rows, problem.allows_tf32 ? 1 : 0, 0},
      .op = core::lasting_name(problem.op)};
  for (const Tensor* tensor : tensors_read(problem)) {
    packed.read.push_back(core::if_defined(*tensor));
  }
  int64_t bit = 1;
  for (const Tensor* tensor : tensors_updated(problem)) {
    if (tensor->defined()) {
      packed.updated.push_back(*tensor);
      packed.settings[kUpdated] += bit;
    }
    bit *= 2;
  }
  const bool shares = std::ranges::any_of(problem.layers, is_shared);
  for (const ops::MlpLayer& layer : problem.layers) {
    if (shares) {
      packed.process_sums.push_back(layer.process_sum);
    }
    packed.settings.emplace_back(static_cast<int64_t>(layer.statistics));
    packed.rates.insert(packed.rates.end(),
                        {layer.momentum, layer.eps, layer.activation.negative_slope});
  }
  return packed;
}

Problem PackedProblem::unpack() const {
  const size_t depth = rates.size() / 3;
  TORCH_CHECK(
      depth >= 1 && depth <= kMaxLayers && settings.size() == kSettings + depth, op,
      ": the settings do not describe 1 to ", kMaxLayers,
      " layers. If the model was exported with another version of offgrid, export it again");
  Problem problem{.op = op,
                  .pool = static_cast<Pool>(core::fixed(settings[kPool])),
                  .is_stack = settings[kIsStack] != 0,
                  .clouds = settings[kClouds],
                  .cloud_rows = settings[kCloudRows],
                  .allows_tf32 = settings[kAllowsTf32] != 0};
  for (size_t i = 0; i < depth; ++i) {
    problem.layers.push_back(
        {.statistics = static_cast<Statistics>(core::fixed(settings[kSettings + i])),
         .momentum = rates[3 * i],
         .eps = rates[3 * i + 1],
         .activation = {rates[3 * i + 2]},
         .process_sum = process_sums.empty() ? nullptr : process_sums[i]});
  }
  size_t next = 0;
  for (Tensor* tensor : tensors_read(problem)) {
    *tensor = read.get(next++).value_or(Tensor());
  }
  next = 0;
  int64_t are_defined = updated.empty() ? 0 : core::fixed(settings[kUpdated]);
  for (Tensor* tensor : tensors_updated(problem)) {
    *tensor = are_defined % 2 == 1 ? updated.at(next++) : Tensor();
    are_defined /= 2;
  }
  return problem;
}

bool can_fuse(const Problem& problem, const SymInt& points) {
  const auto is_narrow = [](const ops::MlpLayer& layer) {
    return out_channels(layer) <= kMaxChannels;
  };
  if (core::known_equal(points, 0) || core::known_above(2, problem.rows()) ||
      core::known_above(problem.rows(), spatial::kMaxRows) ||
      (problem.pool != Pool::kNone && core::fixed_size(problem.source, 1) > kMaxSlots) ||
      problem.layers.size() > kMaxLayers || !std::ranges::all_of(problem.layers, is_narrow)) {
    return false;
  }
  bool fits = true;
  core::Launch(problem.op,
               problem.source.device())(FitParams{.mlp = describe_widths(problem), .fits = &fits});
  return fits;
}

Outputs forward_pass(const PackedProblem& problem) {
  if (!problem.process_sums.empty()) {
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    announce_updates(problem.unpack().layers);
    return launch_forward(problem);
  }
  // AOTInductor cannot pass an empty list of tensors.
  const auto updated =
      problem.updated.empty() ? std::nullopt : std::optional<at::TensorList>(problem.updated);
  auto [result, norms, best, winners] =
      core::below<fused_mlp>(problem.read, updated, problem.settings, problem.rates, problem.op);
  return {std::move(result), std::move(norms), std::move(best), std::move(winners)};
}

Gradients backward_pass(const PackedProblem& problem, const Outputs& outputs,
                        const Tensor& gradient, bool for_first, bool for_direct) {
  const std::vector<Tensor> results =
      problem.process_sums.empty()
          ? core::below<fused_mlp_backward>(gradient, outputs.norms, outputs.best, outputs.winners,
                                            for_first, for_direct, problem.read, problem.settings,
                                            problem.rates, problem.op)
          : launch_backward(problem, outputs, gradient, for_first, for_direct);
  const Problem whole = problem.unpack();
  const Mlp widths = describe_widths(whole);
  Gradients gradients{.of_direct = results[kOfDirect]};
  if (for_first) {
    const int64_t width = padded(widths.layers[0].out);
    gradients.of_first =
        results[kEvenBuffer].as_strided_symint({whole.rows(), width}, {width, 1}, 0);
  }
  for (int i = 0; i < widths.depth; ++i) {
    const auto part = [&](int term) {
      return results[kAllTerms].as_strided({widths.layers[i].out}, {1},
                                           term * widths.channels + widths.layers[i].first_channel);
    };
    gradients.layers.push_back(
        {.weight = results[kBackwardResults + i], .gamma = part(kOfGamma), .beta = part(kOfBeta)});
  }
  return gradients;
}

}  // namespace offgrid::points::mlp
