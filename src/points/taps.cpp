#include "points/taps.h"

#include <optional>
#include <tuple>
#include <utility>

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/faults.h"
#include "core/op.h"
#include "points/holes.h"
#include "points/kernels.h"
#include "points/layout.h"
#include "segment/primitives.h"

namespace offgrid::points {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::if_defined;
using core::variable_list;

// One launch's checked view of a primitive's arguments. `data` is its floating operand.
class Plan {
 public:
  Plan(const Reads& reads, at::IntArrayRef feature_sizes, const Tensor& data, int taps)
      : launch(reads.op, data.device()) {
    const std::string_view op = reads.op;
    core::check_index(op, "idx", reads.index);
    core::check_same_device(op, "idx", reads.index, "features", data);
    const bool is_batch = feature_sizes.size() == 3;
    TORCH_CHECK((is_batch || feature_sizes.size() == 2) && std::ranges::min(feature_sizes) >= 0 &&
                    feature_sizes[1] <= kMaxRows,
                op, ": features must be [B, C, N] or [N, C], but have shape ", feature_sizes);
    at::IntArrayRef slots = reads.index.sizes();
    TORCH_CHECK(slots.size() > (taps > 1 ? 1 : 0) && (taps == 1 || slots.back() == taps) &&
                    (!is_batch || slots[0] == feature_sizes[0]),
                op, ": idx of shape ", slots, " does not suit features of shape ", feature_sizes);
    const int64_t items = slots[0];
    slots = slots.slice(1, slots.size() - (taps > 1 ? 2 : 1));
    value_sizes = {items, feature_sizes[1]};
    value_sizes.append(slots.begin(), slots.end());

    index_ = reads.index.contiguous();
    if (reads.weight.defined()) {
      core::check_shape(op, "weight", reads.weight, reads.index.sizes(), "shaped like idx");
      core::check_same_device(op, "weight", reads.weight, "features", data);
      TORCH_CHECK(reads.weight.scalar_type() == at::toOpMathType(data.scalar_type()), op,
                  ": weight is ", reads.weight.scalar_type(), ", but features are ",
                  data.scalar_type());
      weight_ = reads.weight.contiguous();
    }
    taps_ = {.slots = c10::multiply_integers(slots),
             .taps = taps,
             .channels = static_cast<int>(feature_sizes[1]),
             .channels_first = is_batch,
             .index = core::index_view(index_),
             .weight = core::input_data(weight_)};
    if (is_batch) {
      taps_.points = equal_clouds(op, items, feature_sizes[2]);
      taps_.items = equal_clouds(op, items, 1);
    } else if (reads.xyz_cnt.defined() || reads.new_cnt.defined()) {
      const StackedClouds& stack =
          stack_.emplace(op, launch, data, Counts{"xyz_cnt", reads.xyz_cnt, feature_sizes[0]},
                         Counts{"new_cnt", reads.new_cnt, items});
      taps_.points = stack.points;
      taps_.items = stack.centres;
    } else {
      taps_.points = equal_clouds(op, 1, feature_sizes[0]);
      taps_.items = equal_clouds(op, 1, items);
    }
  }

  // For kernels over these dense operands.
  [[nodiscard]] Taps taps(const Tensor& first, const Tensor& second) const {
    Taps result = taps_;
    result.dtype = core::kernel_dtype(first.scalar_type());
    result.aligned = core::vector_aligned({first, second, index_, weight_});
    return result;
  }

  core::Launch launch;
  at::DimVector value_sizes;

 private:
  Tensor index_;
  Tensor weight_;
  std::optional<StackedClouds> stack_;
  Taps taps_{};
};

Reads reads_of(std::string_view op, const Tensor& index, const OptionalTensor& weight,
               const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt) {
  return {op, index, weight.value_or(Tensor()), xyz_cnt.value_or(Tensor()),
          new_cnt.value_or(Tensor())};
}

int taps_of(const Reads& reads) { return reads.weight.defined() ? 3 : 1; }

Tensor resolve_index(const Tensor& index, const OptionalTensor& xyz_cnt,
                     const OptionalTensor& new_cnt, at::IntArrayRef feature_sizes,
                     const OptionalTensor& xyz, const OptionalTensor& new_xyz,
                     std::string_view op) {
  core::check_index(op, "idx", index);
  Plan plan(reads_of(op, index, {}, xyz_cnt, new_cnt), feature_sizes, index, 1);
  Tensor rows = core::allocate(index.sizes(), at::kInt, index.device());
  const Taps taps = plan.taps(rows, rows);
  Tensor points;
  Tensor centres;
  if (xyz.has_value() && new_xyz.has_value()) {
    check_coordinate_pair(op, "xyz", *xyz, "new_xyz", *new_xyz, !taps.channels_first);
    core::check_same_device(op, "idx", index, "xyz", *xyz);
    TORCH_CHECK(xyz->numel() / 3 == taps.points.rows &&
                    new_xyz->numel() / 3 * index.size(-1) == index.numel(),
                op, ": xyz and new_xyz do not suit idx of shape ", index.sizes());
    points = widened(*xyz);
    centres = widened(*new_xyz);
  }
  if (rows.numel() > 0) {
    plan.launch(ResolveParams{.taps = taps,
                              .points = holes_of(points),
                              .centres = holes_of(centres),
                              .centre_entries = index.size(-1),
                              .out = core::output_as<int>(rows)});
  }
  return rows;
}

// A GPU reads a channel that does not fit in shared memory a sector for each element. Interpolation
// needs room for several channels, or it reads its weights again for each.
bool is_faster_in_rows(const Taps& taps, const Tensor& features) {
  const int64_t most_bytes = taps.taps > 1 ? 32 << 10 : 200 << 10;
  return features.is_cuda() && taps.channels_first && taps.channels >= 8 &&
         taps.entries() >= taps.points.rows &&
         features.size(2) * features.element_size() > most_bytes;
}

Tensor collect_taps(const Tensor& features, const OptionalTensor& weight, const Tensor& index,
                    const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                    std::string_view op) {
  core::check_floating(op, "features", features);
  const Reads reads = reads_of(op, index, weight, xyz_cnt, new_cnt);
  Plan plan(reads, features.sizes(), features, taps_of(reads));
  Tensor values = core::allocate(plan.value_sizes, features.scalar_type(), features.device());
  if (values.numel() > 0) {
    const bool turns = is_faster_in_rows(plan.taps(features, values), features);
    const Tensor dense = (turns ? features.transpose(1, 2) : features).contiguous();
    Taps taps = plan.taps(dense, values);
    taps.channels_first = taps.channels_first && !turns;
    plan.launch(CollectParams{
        .taps = taps, .features = core::input_data(dense), .values = core::output_data(values)});
  }
  return values;
}

// Sorts the slots by point in place of using atomics. Group 0 takes those that read nothing.
Tensor spread_in_order(const Tensor& values, const Reads& reads, at::IntArrayRef feature_sizes) {
  const int64_t channels = feature_sizes[1];
  const int64_t points = c10::multiply_integers(feature_sizes) / channels;
  const int taps = taps_of(reads);
  const Tensor groups = resolve_rows(reads, feature_sizes).add_(1).view({-1, taps});
  const Tensor rows = values.movedim(1, -1).reshape({-1, channels});
  Tensor sums;
  for (int tap = 0; tap < taps; ++tap) {
    const segment::Grouping grouping{
        .op = reads.op, .rows = rows.size(0), .groups = points + 1, .index = groups.select(1, tap)};
    const Tensor terms =
        taps > 1 ? rows * reads.weight.reshape({-1, taps}).narrow(1, tap, 1) : rows;
    sums = segment::reduce(terms, grouping, {.start = sums}).values;
  }
  sums = sums.slice(0, 1);
  return feature_sizes.size() == 3 ? sums.view({feature_sizes[0], -1, channels}).transpose(1, 2)
                                   : sums;
}

Tensor spread_taps(const Tensor& values, const OptionalTensor& weight, const Tensor& index,
                   const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                   std::string_view op, at::IntArrayRef feature_sizes) {
  core::check_floating(op, "values", values);
  const Reads reads = reads_of(op, index, weight, xyz_cnt, new_cnt);
  Plan plan(reads, feature_sizes, values, taps_of(reads));
  core::check_like(op, "values", values, plan.value_sizes, "values", values);
  Tensor features = core::allocate(feature_sizes, values.scalar_type(), values.device());
  if (features.numel() == 0 || values.numel() == 0) {
    return features.zero_();
  }
  if (values.is_cuda() && at::globalContext().deterministicAlgorithms()) {
    return features.copy_(spread_in_order(values, reads, feature_sizes));
  }
  const Tensor dense = values.contiguous();
  plan.launch(SpreadParams{.taps = plan.taps(dense, features),
                           .values = core::input_data(dense),
                           .features = core::output_data(features)});
  return features;
}

Tensor correlate_taps(const Tensor& features, const Tensor& values, const Tensor& index,
                      std::string_view op) {
  core::check_floating(op, "features", features);
  Plan plan({.op = op, .index = index}, features.sizes(), features, 3);
  core::check_like(op, "values", values, plan.value_sizes, "features", features);
  Tensor out =
      core::allocate(index.sizes(), at::toOpMathType(features.scalar_type()), features.device());
  if (out.numel() > 0) {
    const Tensor dense_features = features.contiguous();
    const Tensor dense_values = values.contiguous();
    plan.launch(CorrelateParams{.taps = plan.taps(dense_features, dense_values),
                                .features = core::input_data(dense_features),
                                .values = core::input_data(dense_values),
                                .out = core::output_data(out)});
  }
  return out;
}

struct Saved {
  Reads reads;
  Tensor features;
  Tensor values;
  std::vector<int64_t> feature_sizes;

  void save(AutogradContext* context) const {
    context->save_for_backward(
        {reads.index, reads.weight, reads.xyz_cnt, reads.new_cnt, features, values});
    context->saved_data["op"] = reads.op;
    context->saved_data["sizes"] = feature_sizes;
  }

  static Saved restore(AutogradContext* context) {
    const variable_list saved = context->get_saved_variables();
    const char* op = core::lasting_name(context->saved_data["op"].toStringView());
    return {{op, saved[0], saved[1], saved[2], saved[3]},
            saved[4],
            saved[5],
            context->saved_data["sizes"].toIntVector()};
  }

  [[nodiscard]] bool weight_needs_gradient() const {
    return reads.weight.defined() && reads.weight.requires_grad();
  }
  [[nodiscard]] Tensor correlate(const Tensor& of_points, const Tensor& of_slots) const {
    return core::call<correlate_taps>(of_points, of_slots, reads.index, reads.op);
  }
};

struct CollectTaps : core::Function<CollectTaps> {
  static Tensor forward(AutogradContext* context, const Tensor& features,
                        const OptionalTensor& weight, const Tensor& index,
                        const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                        std::string_view op) {
    Tensor values = core::below<collect_taps>(features, weight, index, xyz_cnt, new_cnt, op);
    Saved saved{.reads = reads_of(op, index, weight, xyz_cnt, new_cnt),
                .feature_sizes = features.sizes().vec()};
    saved.features = saved.weight_needs_gradient() ? features : Tensor();
    saved.save(context);
    return values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Saved saved = Saved::restore(context);
    return core::leading_gradients(
        collect_taps,
        {context->needs_input_grad(0) ? spread(grads[0], saved.reads, saved.feature_sizes)
                                      : Tensor(),
         saved.features.defined() ? saved.correlate(saved.features, grads[0]) : Tensor()});
  }
};

struct SpreadTaps : core::Function<SpreadTaps> {
  static Tensor forward(AutogradContext* context, const Tensor& values,
                        const OptionalTensor& weight, const Tensor& index,
                        const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                        std::string_view op, at::IntArrayRef feature_sizes) {
    Tensor features =
        core::below<spread_taps>(values, weight, index, xyz_cnt, new_cnt, op, feature_sizes);
    Saved saved{.reads = reads_of(op, index, weight, xyz_cnt, new_cnt),
                .feature_sizes = feature_sizes.vec()};
    saved.values = saved.weight_needs_gradient() ? values : Tensor();
    saved.save(context);
    return features;
  }

  // Autograd counts each of the sizes as an argument, and drops undefined gradients at the end.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Saved saved = Saved::restore(context);
    variable_list gradients = core::leading_gradients(
        spread_taps, {context->needs_input_grad(0) ? collect(grads[0], saved.reads) : Tensor(),
                      saved.values.defined() ? saved.correlate(grads[0], saved.values) : Tensor()});
    gradients.resize(gradients.size() + saved.feature_sizes.size());
    return gradients;
  }
};

struct CorrelateTaps : core::Function<CorrelateTaps> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& values,
                        const Tensor& index, std::string_view op) {
    Saved{.reads = {.op = op, .index = index}, .features = features, .values = values}.save(
        context);
    return core::below<correlate_taps>(features, values, index, op);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Saved saved = Saved::restore(context);
    saved.reads.weight = grads[0];
    return core::leading_gradients(correlate_taps,
                                   {spread(saved.values, saved.reads, saved.features.sizes()),
                                    collect(saved.features, saved.reads)});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<resolve_index>(library,
                              "_resolve_index(Tensor idx, Tensor? xyz_cnt, Tensor? new_cnt, int[] "
                              "sizes, Tensor? xyz, Tensor? new_xyz, str op) -> Tensor");
  core::define<collect_taps, CollectTaps>(
      library,
      "_collect_taps(Tensor features, Tensor? weight, Tensor idx, Tensor? xyz_cnt, Tensor? "
      "new_cnt, str op) -> Tensor");
  core::define<spread_taps, SpreadTaps>(
      library,
      "_spread_taps(Tensor values, Tensor? weight, Tensor idx, Tensor? xyz_cnt, Tensor? new_cnt, "
      "str op, int[] sizes) -> Tensor");
  core::define<correlate_taps, CorrelateTaps>(
      library, "_correlate_taps(Tensor features, Tensor values, Tensor idx, str op) -> Tensor");
}

bool records(const Tensor& data, const Reads& reads) {
  return at::GradMode::is_enabled() &&
         (data.requires_grad() || (reads.weight.defined() && reads.weight.requires_grad()));
}

}  // namespace

Tensor collect(const Tensor& features, const Reads& reads) {
  // Autograd's bookkeeping would delay the launch by microseconds, even with nothing to record.
  std::optional<at::AutoDispatchBelowADInplaceOrView> guard;
  if (!records(features, reads) && !features._fw_grad(0).defined()) {
    guard.emplace();
  }
  return core::call<collect_taps>(features, if_defined(reads.weight), reads.index,
                                  if_defined(reads.xyz_cnt), if_defined(reads.new_cnt), reads.op);
}

Tensor spread(const Tensor& values, const Reads& reads, at::IntArrayRef feature_sizes) {
  return core::call<spread_taps>(values, if_defined(reads.weight), reads.index,
                                 if_defined(reads.xyz_cnt), if_defined(reads.new_cnt), reads.op,
                                 feature_sizes);
}

Tensor resolve_rows(const Reads& reads, at::IntArrayRef feature_sizes, const Tensor& xyz,
                    const Tensor& new_xyz) {
  return core::below<resolve_index>(reads.index, if_defined(reads.xyz_cnt),
                                    if_defined(reads.new_cnt), feature_sizes, if_defined(xyz),
                                    if_defined(new_xyz), reads.op);
}

}  // namespace offgrid::points
