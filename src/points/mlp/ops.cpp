// The public MLPs. The first layer is linear, so wide features meet their columns of its weight
// once for each point, before they are gathered, and not once for each slot.
#include <algorithm>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/precision.h"
#include "points/holes.h"
#include "points/layout.h"
#include "points/mlp/problem.h"
#include "points/neighbours.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;
using ops::MlpLayer;
using ops::MlpLayers;

void check_vector(std::string_view op, size_t number, std::string_view name, const Tensor& vector,
                  const SymInt& channels, const Tensor& data) {
  if (vector.defined()) {
    core::check_floating(op, name, vector);
    core::check_same_device(op, name, vector, "the input", data);
    TORCH_CHECK(vector.dim() == 1 && core::agree(vector.sym_size(0), channels), op, ": layer ",
                number, " has ", channels, " channels, but its ", name, " has shape ",
                vector.sym_sizes());
  }
}

void check_layers(std::string_view op, MlpLayers layers, SymInt channels, const SymInt& rows,
                  const Tensor& data, bool needs_weights = true) {
  TORCH_CHECK(!layers.empty(), op, ": there must be at least one layer");
  for (size_t i = 0; i < layers.size(); ++i) {
    const MlpLayer& layer = layers[i];
    const Tensor& weight = layer.weight;
    if (needs_weights || weight.defined()) {
      core::check_floating(op, "weight", weight);
      core::check_same_device(op, "weight", weight, "the input", data);
      TORCH_CHECK(weight.dim() >= 2 && core::agree(weight.sym_size(1), channels) &&
                      core::agree(weight.sym_numel(), weight.sym_size(0) * channels) &&
                      !core::known_equal(weight.sym_numel(), 0),
                  op, ": layer ", i, " gets ", channels, " channels, but its weight has shape ",
                  weight.sym_sizes());
      channels = weight.sym_size(0);
    }
    const double slope = layer.activation.negative_slope;
    TORCH_CHECK(slope >= 0 && slope <= 1, op, ": layer ", i,
                "'s negative_slope must lie in [0, 1], but is ", slope);
    check_vector(op, i, "gamma", layer.gamma, channels, data);
    check_vector(op, i, "beta", layer.beta, channels, data);
    check_vector(op, i, "running_mean", layer.running_mean, channels, data);
    check_vector(op, i, "running_var", layer.running_var, channels, data);
    if (const Tensor& count = layer.num_batches_tracked; count.defined()) {
      core::check_same_device(op, "num_batches_tracked", count, "the input", data);
      TORCH_CHECK(count.scalar_type() == at::kLong && core::agree(count.sym_numel(), 1), op,
                  ": layer ", i, "'s num_batches_tracked must be one int64, but is ",
                  count.scalar_type(), " of shape ", count.sym_sizes());
    }
    const bool has_running = layer.running_mean.defined();
    TORCH_CHECK(has_running == layer.running_var.defined() &&
                    (has_running || layer.statistics != MlpLayer::Statistics::kRunning),
                op, ": layer ", i, " needs both running_mean and running_var");
  }
  const auto needs_two_rows = [](const MlpLayer& layer) {
    return layer.statistics == MlpLayer::Statistics::kBatch && !layer.process_sum;
  };
  if (std::ranges::any_of(layers, needs_two_rows)) {
    constexpr std::string_view kTooFew =
        ": batch statistics need more than one value for each channel";
    TORCH_CHECK(!core::known_equal(rows, 1), op, kTooFew);
    if (rows.is_symbolic()) {
      // Export takes any symbol to exceed 1, and would drop a check of the size itself.
      at::_assert_async(at::full({}, rows, at::kLong) != 1, c10::str(op, kTooFew));
    }
  }
}

// [B, C, N] or [N, C] as [.., C].
Tensor channels_last(const Tensor& features) {
  return features.dim() == 3 ? features.transpose(1, 2) : features;
}

// Puts a Problem together, and runs it.
class Builder {
 public:
  Builder(std::string_view op, MlpLayers layers, bool has_double_input) : given_(layers) {
    result_dtype_ = core::autocast_dtype(layers.front().weight);
    dtype = has_double_input || result_dtype_ == at::kDouble ? at::kDouble : at::kFloat;
    problem.op = op;
    problem.allows_tf32 = at::elementSize(result_dtype_) == 2 || core::allows_tf32();
    for (MlpLayer layer : layers) {
      for (Tensor* tensor :
           {&layer.weight, &layer.gamma, &layer.beta, &layer.running_mean, &layer.running_var}) {
        *tensor = core::dense(cast(*tensor, dtype));
      }
      problem.layers.push_back(std::move(layer));
    }
  }

  // `points` is [B, points, 3] or [points, 3].
  void shape_result_like(const Tensor& points) {
    problem.is_stack = points.dim() == 2;
    if (!problem.is_stack) {
      problem.clouds = points.sym_size(0);
      problem.cloud_rows = points.sym_size(1);
    }
  }

  // Call once the source, the pool and the first weight are in place.
  void choose_path(const SymInt& points) {
    // The fused kernels give the weights of an interpolation no gradient. And each tile adds to the
    // whole gradient of a weight, which for a large one costs more than storing the activations.
    constexpr int64_t kLargeWeight = int64_t{384} * 512;
    const bool trains_large_weight = std::ranges::any_of(problem.layers, [](const MlpLayer& layer) {
      return wants_gradient(layer.weight) &&
             core::known_above(layer.weight.sym_numel(), kLargeWeight);
    });
    fuses_ = !((wants_gradient(problem.neighbour_weight) || trains_large_weight) &&
               at::GradMode::is_enabled()) &&
             can_fuse(problem, points);
  }

  // `xyz` is optional, and says which of the features are those of holes.
  [[nodiscard]] Tensor multiplied(const Tensor& features, const Tensor& weight,
                                  const Tensor& xyz) const {
    const int channels = out_channels(given_.front());
    const int missing = fuses_ ? padded(channels) - channels : 0;
    const Tensor rows = channels_last(cast(features, dtype));
    const Tensor matrix = missing > 0 ? at::constant_pad_nd(weight.flatten(1), {0, 0, 0, missing})
                                      : weight.flatten(1);
    return cast(xyz.defined()
                    ? linear_without_holes(problem.op, rows.flatten(0, -2), matrix, xyz,
                                           /*are_holes_read=*/problem.neighbour_weight.defined())
                    : at::linear(rows, matrix).flatten(0, -2),
                dtype);
  }

  [[nodiscard]] Tensor run() const {
    const Tensor result = fuses_ ? run_fused(problem) : run_composed(problem);
    for (size_t i = 0; i < given_.size(); ++i) {
      for (const auto running : {&MlpLayer::running_mean, &MlpLayer::running_var}) {
        if (given_[i].statistics == MlpLayer::Statistics::kBatch &&
            !(given_[i].*running).is_same(problem.layers[i].*running)) {
          (given_[i].*running).copy_(problem.layers[i].*running);
        }
      }
    }
    return cast(result, result_dtype_);
  }

  Problem problem;
  at::ScalarType dtype;

 private:
  MlpLayers given_;
  at::ScalarType result_dtype_;
  bool fuses_ = false;
};

// Returns the channels, or 0 if there are no features. They belong to the points of `like`, which
// is [B, points, 3] or [points, 3].
int64_t check_features(std::string_view op, std::string_view name, const Tensor& features,
                       const Tensor& like) {
  if (!features.defined()) {
    return 0;
  }
  core::check_floating(op, name, features);
  core::check_same_device(op, name, features, "the points", like);
  if (like.dim() == 3) {
    core::check_shape(op, name, features, {like.sym_size(0), -1, like.sym_size(1)},
                      "[B, C, points]");
  } else {
    core::check_shape(op, name, features, {like.sym_size(0), -1}, "[points, C]");
  }
  return core::fixed_size(features, 1);
}

Pool pool_of(ops::SlotPool pool) { return pool == ops::SlotPool::kMax ? Pool::kMax : Pool::kMean; }

Tensor dense(std::string_view op, const Tensor& x, MlpLayers layers, Pool pool) {
  core::check_floating(op, "x", x);
  TORCH_CHECK(x.dim() >= 2, op, ": x must be [.., channels], but has shape ", x.sym_sizes());
  TORCH_CHECK(pool == Pool::kNone || !core::known_equal(x.sym_size(-2), 0), op,
              ": x must have at least one slot to pool");
  check_layers(op, layers, x.sym_size(-1),
               c10::multiply_integers(x.sym_sizes().slice(0, x.dim() - 1)), x,
               /*needs_weights=*/false);
  return run_dense_layers(op, x, layers, pool);
}

Tensor grouped(const NeighbourLists& lists, bool is_stack, const Tensor& xyz, const Tensor& new_xyz,
               const Tensor& features, MlpLayers layers, const ops::GroupedMlpOptions& options) {
  const std::string_view op = lists.op;
  check_coordinate_pair(op, "xyz", xyz, "new_xyz", new_xyz, is_stack);
  core::Sizes slots(new_xyz.sym_sizes());
  slots.back() = -1;
  core::check_shape(op, "idx", lists.index, slots, is_stack ? "[M, S]" : "[B, M, S]");
  core::check_same_device(op, "idx", lists.index, "xyz", xyz);
  TORCH_CHECK(!core::known_equal(lists.index.sym_size(-1), 0), op,
              ": idx must have at least one slot to pool");
  const int64_t channels = check_features(op, "features", features, xyz);
  const int64_t offsets = options.use_xyz ? 3 : 0;
  TORCH_CHECK(offsets + channels > 0, op, ": without use_xyz there must be features");
  check_layers(op, layers, offsets + channels, lists.index.sym_numel(), xyz);

  Builder builder(op, layers, xyz.scalar_type() == at::kDouble);
  Problem& problem = builder.problem;
  const core::Sizes sizes =
      is_stack ? core::Sizes{xyz.sym_size(0), 3} : core::Sizes{xyz.sym_size(0), 3, xyz.sym_size(1)};
  problem.source = resolve_rows(lists, sizes, xyz, new_xyz).flatten(0, -2);
  problem.pool = pool_of(options.pool);
  builder.shape_result_like(new_xyz);

  const bool is_wide = offsets + channels > kMaxDirect;
  Tensor& weight = problem.layers.front().weight;
  if (options.use_xyz && options.offset_scale != 1) {
    weight = at::cat({weight.slice(1, 0, 3) * options.offset_scale, weight.slice(1, 3)}, 1);
  }
  const std::vector<Tensor> parts =
      is_wide ? weight.split_with_sizes({offsets, channels}, 1) : std::vector{weight};
  weight = parts.front();
  builder.choose_path(c10::multiply_integers(xyz.sym_sizes().slice(0, xyz.dim() - 1)));
  if (options.use_xyz) {
    problem.direct = cast(xyz, builder.dtype).flatten(0, -2);
    problem.origins = cast(new_xyz, builder.dtype).flatten(0, -2);
  }
  if (is_wide) {
    // No slot reads a hole, so only the weight's gradient could meet one.
    const bool meets_holes = at::GradMode::is_enabled() && parts.back().requires_grad();
    problem.table = builder.multiplied(features, parts.back(), meets_holes ? xyz : Tensor());
  } else if (channels > 0) {
    const Tensor rows = channels_last(cast(features, builder.dtype)).flatten(0, -2);
    problem.direct = options.use_xyz ? at::cat({problem.direct, rows}, 1) : rows;
  }
  return builder.run();
}

Tensor interpolated(std::string_view op, bool is_stack, const Tensor& features, const Tensor& idx,
                    const Tensor& weight, const Tensor& skip, MlpLayers layers,
                    const ops::InterpolatedMlpOptions& options) {
  core::check_floating(op, "features", features);
  core::check_floating(op, "weight", weight);
  if (is_stack) {
    core::check_shape(op, "features", features, {-1, -1}, "[N, C]");
    core::check_shape(op, "idx", idx, {-1, 3}, "[n, 3]");
  } else {
    core::check_shape(op, "features", features, {-1, -1, -1}, "[B, C, N]");
    core::check_shape(op, "idx", idx, {features.sym_size(0), -1, 3}, "[B, n, 3]");
  }
  core::check_shape(op, "weight", weight, idx.sym_sizes(), "shaped like idx");
  core::check_same_device(op, "idx", idx, "features", features);
  core::check_same_device(op, "weight", weight, "features", features);
  const int64_t skipped = check_features(op, "skip", skip, idx);
  const auto check_points = [&](std::string_view name, const Tensor& xyz, const SymInt& points) {
    if (xyz.defined()) {
      check_coordinates(op, name, xyz, is_stack);
      core::check_same_device(op, name, xyz, "features", features);
      TORCH_CHECK(core::agree(xyz.sym_size(-2), points) &&
                      (is_stack || core::agree(xyz.sym_size(0), idx.sym_size(0))),
                  op, ": ", name, " of shape ", xyz.sym_sizes(),
                  " does not suit features of shape ", features.sym_sizes(), " and idx of shape ",
                  idx.sym_sizes());
    }
  };
  check_points("unknown", options.unknown, idx.sym_size(-2));
  check_points("known", options.known, features.sym_size(is_stack ? 0 : 2));
  check_layers(op, layers, features.sym_size(1) + skipped, idx.sym_numel() / 3, features);

  Builder builder(op, layers, features.scalar_type() == at::kDouble);
  Problem& problem = builder.problem;
  problem.source = resolve_rows({.op = op, .index = idx}, features.sym_sizes()).flatten(0, -2);
  problem.neighbour_weight = cast(weight, builder.dtype).flatten(0, -2);
  builder.shape_result_like(idx);
  const Tensor first = problem.layers.front().weight;
  problem.layers.front().weight = first.new_empty({out_channels(layers.front()), 0});
  builder.choose_path(is_stack ? features.sym_size(0)
                               : features.sym_size(0) * features.sym_size(2));
  const std::vector<Tensor> parts =
      skipped > 0 ? first.split_with_sizes_symint({features.sym_size(1), skipped}, 1)
                  : std::vector{first};
  problem.table = builder.multiplied(features, parts.front(), options.known);
  if (skipped > 0) {
    problem.addend = builder.multiplied(skip, parts.back(), options.unknown);
  }
  return builder.run();
}

}  // namespace
}  // namespace offgrid::points::mlp

namespace offgrid::ops {

using at::Tensor;

Tensor apply_mlp(const Tensor& x, MlpLayers layers) {
  return points::mlp::dense("apply_mlp", x, layers, points::mlp::Pool::kNone);
}

Tensor pooled_mlp(const Tensor& x, MlpLayers layers, SlotPool pool) {
  return points::mlp::dense("pooled_mlp", x, layers, points::mlp::pool_of(pool));
}

Tensor grouped_mlp(const Tensor& xyz, const Tensor& new_xyz, const std::optional<Tensor>& features,
                   const Tensor& idx, MlpLayers layers, const GroupedMlpOptions& options) {
  return points::mlp::grouped({.op = "grouped_mlp", .index = idx}, false, xyz, new_xyz,
                              features.value_or(Tensor()), layers, options);
}

Tensor stack_grouped_mlp(const Tensor& xyz, const Tensor& xyz_cnt, const Tensor& new_xyz,
                         const Tensor& new_cnt, const std::optional<Tensor>& features,
                         const Tensor& idx, MlpLayers layers, const GroupedMlpOptions& options) {
  constexpr std::string_view kOp = "stack_grouped_mlp";
  core::check_index(kOp, "xyz_cnt", xyz_cnt);
  return points::mlp::grouped({.op = kOp, .index = idx, .xyz_cnt = xyz_cnt, .new_cnt = new_cnt},
                              true, xyz, new_xyz, features.value_or(Tensor()), layers, options);
}

Tensor interpolated_mlp(const Tensor& features, const Tensor& idx, const Tensor& weight,
                        const std::optional<Tensor>& skip, MlpLayers layers,
                        const InterpolatedMlpOptions& options) {
  return points::mlp::interpolated("interpolated_mlp", false, features, idx, weight,
                                   skip.value_or(Tensor()), layers, options);
}

Tensor stack_interpolated_mlp(const Tensor& features, const Tensor& idx, const Tensor& weight,
                              const std::optional<Tensor>& skip, MlpLayers layers,
                              const InterpolatedMlpOptions& options) {
  return points::mlp::interpolated("stack_interpolated_mlp", true, features, idx, weight,
                                   skip.value_or(Tensor()), layers, options);
}

}  // namespace offgrid::ops
