// The fused kernels behind autograd. The layers are a list of structs, which no op schema can hold,
// so this Function is not registered with the dispatcher.
#include <algorithm>
#include <tuple>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "core/faults.h"
#include "core/launch.h"
#include "core/op.h"
#include "points/mlp/problem.h"
#include "points/neighbours.h"
#include "spatial/clouds.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::input_data;
using core::output_data;
using core::variable_list;

// The tensors that may have gradients, in a fixed order.
std::vector<Tensor*> operands_of(Problem& problem) {
  std::vector<Tensor*> operands{&problem.direct, &problem.origins, &problem.table, &problem.addend};
  for (ops::MlpLayer& layer : problem.layers) {
    operands.insert(operands.end(), {&layer.weight, &layer.gamma, &layer.beta});
  }
  return operands;
}

std::vector<Tensor*> tensors_of(Problem& problem) {
  std::vector<Tensor*> tensors = operands_of(problem);
  tensors.insert(tensors.end(), {&problem.source, &problem.neighbour_weight});
  for (ops::MlpLayer& layer : problem.layers) {
    tensors.insert(tensors.end(), {&layer.running_mean, &layer.running_var});
  }
  return tensors;
}

Problem with_dense_tensors(Problem problem) {
  for (Tensor* tensor : tensors_of(problem)) {
    *tensor = core::dense(*tensor);
  }
  return problem;
}

bool writes_channels_first(const Problem& problem) {
  return problem.pool == Pool::kNone && problem.clouds >= 0 && problem.cloud_rows % kVec8 == 0;
}

// Points into `problem`, which must be dense if a kernel is to run.
Mlp describe(const Problem& problem, const Tensor& norms) {
  const bool pools = problem.pool != Pool::kNone;
  const auto slots = static_cast<int>(pools ? problem.source.size(1) : 1);
  Mlp mlp{.rows = {.count = static_cast<int>(problem.source.size(0) * slots),
                   .slots = slots,
                   .neighbours = pools ? 1 : 3,
                   .source = static_cast<const int*>(input_data(problem.source)),
                   .neighbour_weight = input_data(problem.neighbour_weight),
                   .direct = input_data(problem.direct),
                   .origins = input_data(problem.origins),
                   .table = input_data(problem.table),
                   .addend = input_data(problem.addend)},
          .pool = problem.pool,
          .cloud_rows = static_cast<int>(writes_channels_first(problem) ? problem.cloud_rows : 0),
          .is_double = problem.layers.front().weight.scalar_type() == at::kDouble,
          .allows_tf32 = problem.allows_tf32,
          .norms = output_data(norms)};
  for (const ops::MlpLayer& layer : problem.layers) {
    Layer& described = mlp.layers[mlp.depth++] = describe_layer(layer);
    described.first_channel = std::exchange(mlp.channels, mlp.channels + padded(described.out));
  }
  return mlp;
}

Tensor allocate_like(const Problem& problem, at::IntArrayRef sizes) {
  const Tensor& weight = problem.layers.front().weight;
  return core::allocate(sizes, weight.scalar_type(), weight.device());
}

// One layer's part of a row of an array that holds every layer's channels.
Tensor part_of(const Tensor& all, int row, const Layer& layer) {
  return all.as_strided({layer.out}, {1}, row * all.size(1) + layer.first_channel);
}

struct Outputs {
  Tensor result;
  Tensor norms;
  Tensor best;
  Tensor winners;
};

Outputs run_forward(const Problem& given) {
  const Problem problem = with_dense_tensors(given);
  const at::Device device = problem.source.device();
  core::Launch launch(problem.op, device);
  Outputs outputs{.norms = allocate_like(problem, {kNorms, describe(problem, {}).channels})};
  const Mlp mlp = describe(problem, outputs.norms);
  const int64_t width = padded(mlp.last().out);
  const Tensor raw = mlp.cloud_rows > 0
                         ? allocate_like(problem, {problem.clouds, width, mlp.cloud_rows})
                         : allocate_like(problem, {mlp.groups(), width});
  if (mlp.pool == Pool::kMax) {
    outputs.best = raw;
    outputs.winners = core::allocate(raw.sizes(), at::kByte, device);
    outputs.result =
        problem.clouds < 0
            ? allocate_like(problem, {mlp.groups(), problem.out()})
            : allocate_like(problem, {problem.clouds, problem.out(), problem.cloud_rows});
  }
  launch(
      ForwardParams{.mlp = mlp,
                    .out = output_data(raw),
                    .winners = core::output_as<uint8_t>(outputs.winners),
                    .pooled = output_data(outputs.result),
                    .cloud_groups = static_cast<int>(problem.clouds < 0 ? 1 : problem.cloud_rows)});
  if (mlp.pool != Pool::kMax) {
    Tensor values = width == problem.out() ? raw : raw.narrow(1, 0, problem.out());
    values = mlp.cloud_rows > 0 ? values : problem.as_result(values);
    const bool is_in_place = values.is_contiguous() && !values.is_view();
    outputs.result = is_in_place ? values : allocate_like(problem, values.sizes()).copy_(values);
  }
  return outputs;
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

// Returns the gradients in the places of their tensors.
Problem run_backward(const Problem& given, const Outputs& outputs, const Tensor& gradient) {
  const Problem problem = with_dense_tensors(given);
  const Tensor dense_gradient = gradient_for_kernels(problem, gradient);
  BackwardParams params{.mlp = describe(problem, outputs.norms),
                        .gradient = input_data(dense_gradient),
                        .best = input_data(outputs.best),
                        .winners = static_cast<const uint8_t*>(input_data(outputs.winners)),
                        .keeps_first = wants_gradient(given.table) || wants_gradient(given.addend)};
  Mlp& mlp = params.mlp;
  const int64_t rows = mlp.rows.count;
  const Tensor terms = allocate_like(problem, {kTerms, mlp.channels});
  Problem gradients{.layers = std::vector<ops::MlpLayer>(mlp.depth)};
  int64_t widths[2]{};
  for (int i = 0; i < mlp.depth; ++i) {
    Layer& layer = mlp.layers[i];
    gradients.layers[i] = {.weight = allocate_like(problem, problem.layers[i].weight.sizes()),
                           .gamma = part_of(terms, kOfGamma, layer),
                           .beta = part_of(terms, kOfBeta, layer)};
    layer.weight_gradient = output_data(gradients.layers[i].weight);
    if (i + 1 < mlp.depth || (i == 0 && params.keeps_first)) {
      widths[i % 2] = std::max<int64_t>(widths[i % 2], padded(layer.out));
    }
  }
  const Tensor even = allocate_like(problem, {rows * widths[0]});
  const bool of_offsets = wants_gradient(given.direct) || wants_gradient(given.origins);
  const Tensor of_direct = of_offsets ? allocate_like(problem, {rows, mlp.layers[0].in}) : Tensor();
  {
    const Tensor odd = allocate_like(problem, {rows * widths[1]});
    params.terms = output_data(terms);
    params.buffers[0] = output_data(even);
    params.buffers[1] = output_data(odd);
    params.of_direct = output_data(of_direct);
    core::Launch(problem.op, gradient.device())(params);
  }

  const NeighbourLists lists{
      .op = problem.op,
      .index = mlp.rows.neighbours > 1 ? problem.source : problem.source.flatten(),
      .weight = problem.neighbour_weight};
  if (params.keeps_first) {
    const int64_t width = padded(mlp.layers[0].out);
    gradients.addend = even.as_strided({rows, width}, {width, 1});
  }
  if (wants_gradient(given.table)) {
    gradients.table = scatter_add(gradients.addend, lists, problem.table.sizes());
  }
  if (wants_gradient(given.direct)) {
    gradients.direct = scatter_add(of_direct, lists, problem.direct.sizes());
  }
  if (wants_gradient(given.origins)) {
    gradients.origins = -of_direct.narrow(1, 0, 3).unflatten(0, problem.source.sizes()).sum(1);
  }
  return gradients;
}

void save(AutogradContext* context, Problem problem, const Outputs& outputs) {
  std::ranges::transform(problem.layers, problem.layers.begin(), without_updates);
  variable_list tensors{outputs.norms, outputs.best, outputs.winners};
  for (const Tensor* tensor : tensors_of(problem)) {
    tensors.push_back(*tensor);
  }
  context->save_for_backward(std::move(tensors));
  std::vector<int64_t> statistics;
  std::vector<double> eps;
  for (const ops::MlpLayer& layer : problem.layers) {
    statistics.push_back(static_cast<int64_t>(layer.statistics));
    eps.push_back(layer.eps);
  }
  context->saved_data["problem"] =
      std::tuple(problem.op, static_cast<int64_t>(problem.pool), problem.clouds, problem.cloud_rows,
                 problem.allows_tf32, statistics, eps);
}

std::pair<Problem, Outputs> restore(AutogradContext* context) {
  const auto& saved = context->saved_data["problem"].toTupleRef().elements();
  Problem problem{.op = core::lasting_name(saved[0].toStringView()),
                  .pool = static_cast<Pool>(saved[1].toInt()),
                  .clouds = saved[2].toInt(),
                  .cloud_rows = saved[3].toInt(),
                  .allows_tf32 = saved[4].toBool()};
  for (size_t i = 0; i < saved[5].toListRef().size(); ++i) {
    problem.layers.push_back(
        {.statistics = static_cast<Statistics>(saved[5].toListRef()[i].toInt()),
         .eps = saved[6].toListRef()[i].toDouble()});
  }
  const variable_list tensors = context->get_saved_variables();
  auto next = tensors.begin() + 3;
  for (Tensor* tensor : tensors_of(problem)) {
    *tensor = *next++;
  }
  return {std::move(problem),
          Outputs{.norms = tensors[0], .best = tensors[1], .winners = tensors[2]}};
}

// Its arguments are the problem's operands that want gradients, so that autograd sees them.
struct FusedMlp : core::Function<FusedMlp> {
  static Tensor forward(AutogradContext* context, at::TensorList /*wanting*/,
                        const Problem& problem) {
    const Outputs outputs = run_forward(problem);
    save(context, problem, outputs);
    return outputs.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto [problem, outputs] = restore(context);
    const std::vector<Tensor*> operands = operands_of(problem);
    variable_list gradients;
    if (at::GradMode::is_enabled()) {
      gradients = differentiate_again(operands, [&] { return run_composed(problem); }, grads[0]);
    } else {
      const at::AutoDispatchBelowADInplaceOrView unrecorded;
      Problem in_place = run_backward(problem, outputs, grads[0]);
      std::ranges::transform(operands_of(in_place), std::back_inserter(gradients),
                             [](const Tensor* gradient) { return *gradient; });
    }
    return node_results(operands, gradients);
  }
};

}  // namespace

bool can_fuse(const Problem& problem, int64_t points) {
  const int64_t slots = problem.pool == Pool::kNone ? 1 : problem.source.size(1);
  const int64_t groups = problem.source.size(0);
  const auto is_narrow = [](const ops::MlpLayer& layer) {
    return layer.weight.size(0) <= kMaxChannels;
  };
  if (points == 0 || groups * slots < 2 || groups * slots > spatial::kMaxRows ||
      slots > kMaxSlots || problem.layers.size() > kMaxLayers ||
      !std::ranges::all_of(problem.layers, is_narrow) ||
      (wants_gradient(problem.neighbour_weight) && at::GradMode::is_enabled())) {
    return false;
  }
  bool fits = true;
  core::Launch(problem.op,
               problem.source.device())(FitParams{.mlp = describe(problem, {}), .fits = &fits});
  return fits;
}

Tensor run_fused(const Problem& problem) {
  Problem copy = problem;
  const variable_list wanting = node_arguments(problem.op, operands_of(copy));
  return FusedMlp::apply(at::TensorList(wanting), problem);
}

}  // namespace offgrid::points::mlp
