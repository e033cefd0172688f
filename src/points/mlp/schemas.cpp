// Makes the MLPs callable by name. A schema holds no list of structs, so each member of the layers
// comes as a list, which may be empty.
#include <string>
#include <string_view>
#include <vector>

#include "offgrid/ops/point_mlp.h"

#include "core/op.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

ops::MlpLayer::Statistics parse_statistics(std::string_view op, std::string_view name) {
  using enum ops::MlpLayer::Statistics;
  if (name == "running" || name == "batch") {
    return name == "batch" ? kBatch : kRunning;
  }
  TORCH_CHECK(name == "none", op, ": statistics must be none, running or batch, but is '", name,
              "'");
  return kNone;
}

ops::SlotPool parse_pool(std::string_view op, std::string_view name) {
  TORCH_CHECK(name == "max" || name == "mean", op, ": pool must be max or mean, but is '", name,
              "'");
  return name == "max" ? ops::SlotPool::kMax : ops::SlotPool::kMean;
}

// Defines op(inputs, the layers, options). `run` takes the op's name, the inputs, the layers and
// the options.
template <class... Inputs>
struct Schema {
  template <class... Options, class Run>
  static void define(torch::Library& library, std::string_view op, std::string_view inputs,
                     std::string_view options, Run run) {
    core::define_composite(
        library,
        c10::str(op, "(", inputs,
                 ", Tensor[] weights, Tensor[] gammas, Tensor[] betas, Tensor(a!)[] running_means, "
                 "Tensor(b!)[] running_vars, str statistics, float momentum=0.1, float eps=1e-05",
                 options, ", float[]? negative_slopes=None) -> Tensor"),
        [=](Inputs... given, TensorList weights, TensorList gammas, TensorList betas,
            TensorList means, TensorList variances, std::string_view statistics, double momentum,
            double eps, Options... rest, std::optional<at::ArrayRef<double>> slopes) {
          TORCH_CHECK(!slopes.has_value() || slopes->size() == weights.size(), op,
                      ": negative_slopes must have a number for each of the ", weights.size(),
                      " layers");
          const auto member = [&](std::string_view name, TensorList list, size_t layer) {
            TORCH_CHECK(list.empty() || list.size() == weights.size(), op, ": ", name,
                        " must be empty, or have a tensor for each of the ", weights.size(),
                        " layers, but has ", list.size());
            return list.empty() ? Tensor() : list[layer];
          };
          std::vector<ops::MlpLayer> layers;
          layers.reserve(weights.size());
          for (size_t i = 0; i < weights.size(); ++i) {
            layers.push_back({.weight = weights[i],
                              .gamma = member("gammas", gammas, i),
                              .beta = member("betas", betas, i),
                              .statistics = parse_statistics(op, statistics),
                              .running_mean = member("running_means", means, i),
                              .running_var = member("running_vars", variances, i),
                              .momentum = momentum,
                              .eps = eps,
                              .activation = {slopes.has_value() ? (*slopes)[i] : 0}});
          }
          return run(op, given..., layers, rest...);
        });
  }
};

// `kOp` is either layout's function, and `Inputs` are its arguments before the layers.
template <auto kOp, class... Inputs>
void define_grouped(torch::Library& library, std::string_view name, std::string_view inputs) {
  Schema<Inputs...>::template define<std::string_view, bool, double>(
      library, name, inputs, ", str pool='max', bool use_xyz=True, float offset_scale=1.0",
      [](std::string_view op, Inputs... given, ops::MlpLayers layers, std::string_view pool,
         bool use_xyz, double offset_scale) {
        return kOp(
            given..., layers,
            {.pool = parse_pool(op, pool), .use_xyz = use_xyz, .offset_scale = offset_scale});
      });
}

template <auto kOp>
void define_interpolated(torch::Library& library, std::string_view name) {
  using In = const Tensor&;
  using Optional = const OptionalTensor&;
  Schema<In, In, In, Optional>::define<Optional, Optional>(
      library, name, "Tensor features, Tensor idx, Tensor weight, Tensor? skip",
      ", Tensor? unknown=None, Tensor? known=None",
      [](std::string_view /*op*/, In features, In idx, In weight, Optional skip,
         ops::MlpLayers layers, Optional unknown, Optional known) {
        return kOp(features, idx, weight, skip, layers,
                   {.unknown = unknown.value_or(Tensor()), .known = known.value_or(Tensor())});
      });
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  using In = const Tensor&;
  using Optional = const OptionalTensor&;
  Schema<In>::define(library, "apply_mlp", "Tensor x", "",
                     [](std::string_view /*op*/, In x, ops::MlpLayers layers) {
                       return ops::apply_mlp(x, layers);
                     });
  Schema<In>::define<std::string_view>(
      library, "pooled_mlp", "Tensor x", ", str pool='max'",
      [](std::string_view op, In x, ops::MlpLayers layers, std::string_view pool) {
        return ops::pooled_mlp(x, layers, parse_pool(op, pool));
      });
  define_grouped<ops::grouped_mlp, In, In, Optional, In>(
      library, "grouped_mlp", "Tensor xyz, Tensor new_xyz, Tensor? features, Tensor idx");
  define_grouped<ops::stack_grouped_mlp, In, In, In, In, Optional, In>(
      library, "stack_grouped_mlp",
      "Tensor xyz, Tensor xyz_cnt, Tensor new_xyz, Tensor new_cnt, Tensor? features, Tensor idx");
  define_interpolated<ops::interpolated_mlp>(library, "interpolated_mlp");
  define_interpolated<ops::stack_interpolated_mlp>(library, "stack_interpolated_mlp");
}

}  // namespace
}  // namespace offgrid::points::mlp
