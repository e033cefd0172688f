#include "points/neighbours.h"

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
  Plan(const NeighbourLists& lists, core::SizesRef feature_sizes, const Tensor& data,
       int neighbours)
      : launch(lists.op, data.device()) {
    const std::string_view op = lists.op;
    core::check_index(op, "idx", lists.index);
    core::check_same_device(op, "idx", lists.index, "features", data);
    const bool is_batch = feature_sizes.size() == 3;
    const auto is_negative = [](const SymInt& size) { return core::known_above(0, size); };
    TORCH_CHECK((is_batch || feature_sizes.size() == 2) &&
                    std::ranges::none_of(feature_sizes, is_negative) &&
                    !core::known_above(feature_sizes[1], kMaxRows),
                op, ": features must be [B, C, N] or [N, C], but have shape ", feature_sizes);
    core::SizesRef slots = lists.index.sym_sizes();
    TORCH_CHECK(slots.size() > (neighbours > 1 ? 1 : 0) &&
                    (neighbours == 1 || core::agree(slots.back(), neighbours)) &&
                    (!is_batch || core::agree(slots[0], feature_sizes[0])),
                op, ": idx of shape ", slots, " does not suit features of shape ", feature_sizes);
    value_sizes = {slots[0], feature_sizes[1]};
    slots = slots.slice(1, slots.size() - (neighbours > 1 ? 2 : 1));
    value_sizes.append(slots.begin(), slots.end());
    if (lists.weight.defined()) {
      core::check_shape(op, "weight", lists.weight, lists.index.sym_sizes(), "shaped like idx");
      core::check_same_device(op, "weight", lists.weight, "features", data);
      TORCH_CHECK(lists.weight.scalar_type() == at::toOpMathType(data.scalar_type()), op,
                  ": weight is ", lists.weight.scalar_type(), ", but features are ",
                  data.scalar_type());
    }
    if (!data.is_meta()) {
      describe(lists, C10_AS_INTARRAYREF_SLOW(feature_sizes), data,
               core::fixed(c10::multiply_integers(slots)), neighbours);
    }
  }

  // For kernels over these dense operands.
  [[nodiscard]] NeighbourIndices indices(const Tensor& first, const Tensor& second) const {
    NeighbourIndices result = indices_;
    result.dtype = core::kernel_dtype(first.scalar_type());
    result.aligned = core::vector_aligned({first, second, index_, weight_});
    return result;
  }

  core::Launch launch;
  core::Sizes value_sizes;

 private:
  void describe(const NeighbourLists& lists, at::IntArrayRef feature_sizes, const Tensor& data,
                int64_t slots, int neighbours) {
    const std::string_view op = lists.op;
    const int64_t items = lists.index.size(0);
    index_ = lists.index.contiguous();
    weight_ = core::dense(lists.weight);
    indices_ = {.slots = slots,
                .neighbours = neighbours,
                .channels = static_cast<int>(feature_sizes[1]),
                .channels_first = feature_sizes.size() == 3,
                .index = core::index_view(index_),
                .weight = core::input_data(weight_)};
    if (indices_.channels_first) {
      indices_.points = equal_clouds(op, items, feature_sizes[2]);
      indices_.items = equal_clouds(op, items, 1);
    } else if (lists.xyz_cnt.defined() || lists.new_cnt.defined()) {
      const StackedClouds& stack =
          stack_.emplace(op, launch, data, Counts{"xyz_cnt", lists.xyz_cnt, feature_sizes[0]},
                         Counts{"new_cnt", lists.new_cnt, items});
      indices_.points = stack.points;
      indices_.items = stack.centres;
    } else {
      indices_.points = equal_clouds(op, 1, feature_sizes[0]);
      indices_.items = equal_clouds(op, 1, items);
    }
  }

  Tensor index_;
  Tensor weight_;
  std::optional<StackedClouds> stack_;
  NeighbourIndices indices_{};
};

NeighbourLists lists_of(std::string_view op, const Tensor& index, const OptionalTensor& weight,
                        const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt) {
  return {op, index, weight.value_or(Tensor()), xyz_cnt.value_or(Tensor()),
          new_cnt.value_or(Tensor())};
}

int neighbours_of(const NeighbourLists& lists) { return lists.weight.defined() ? 3 : 1; }

Tensor resolve_index(const Tensor& index, const OptionalTensor& xyz_cnt,
                     const OptionalTensor& new_cnt, core::SizesRef feature_sizes,
                     const OptionalTensor& xyz, const OptionalTensor& new_xyz,
                     std::string_view op) {
  core::check_index(op, "idx", index);
  Plan plan(lists_of(op, index, {}, xyz_cnt, new_cnt), feature_sizes, index, 1);
  Tensor rows = core::allocate(index.sym_sizes(), at::kInt, index.device());
  if (rows.is_meta()) {
    return rows;
  }
  const NeighbourIndices indices = plan.indices(rows, rows);
  Tensor points;
  Tensor centres;
  if (xyz.has_value() && new_xyz.has_value()) {
    check_coordinate_pair(op, "xyz", *xyz, "new_xyz", *new_xyz, !indices.channels_first);
    core::check_same_device(op, "idx", index, "xyz", *xyz);
    TORCH_CHECK(xyz->numel() / 3 == indices.points.rows &&
                    new_xyz->numel() / 3 * index.size(-1) == index.numel(),
                op, ": xyz and new_xyz do not suit idx of shape ", index.sizes());
    points = widened(*xyz);
    centres = widened(*new_xyz);
  }
  if (rows.numel() > 0) {
    plan.launch(ResolveParams{.indices = indices,
                              .points = holes_of(points),
                              .centres = holes_of(centres),
                              .centre_entries = index.size(-1),
                              .out = core::output_as<int>(rows)});
  }
  return rows;
}

// A GPU reads a channel that does not fit in shared memory a sector for each element. Interpolation
// needs room for several channels, or it reads its weights again for each.
bool is_faster_in_rows(const NeighbourIndices& indices, const Tensor& features) {
  const int64_t most_bytes = indices.neighbours > 1 ? 32 << 10 : 200 << 10;
  return features.is_cuda() && indices.channels_first && indices.channels >= 8 &&
         indices.entries() >= indices.points.rows &&
         features.size(2) * features.element_size() > most_bytes;
}

Tensor gather_neighbours(const Tensor& features, const OptionalTensor& weight, const Tensor& index,
                         const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                         std::string_view op) {
  core::check_floating(op, "features", features);
  const NeighbourLists lists = lists_of(op, index, weight, xyz_cnt, new_cnt);
  Plan plan(lists, features.sym_sizes(), features, neighbours_of(lists));
  Tensor values = core::allocate(plan.value_sizes, features.scalar_type(), features.device());
  if (core::has_values(values)) {
    const bool turns = is_faster_in_rows(plan.indices(features, values), features);
    const Tensor dense = (turns ? features.transpose(1, 2) : features).contiguous();
    NeighbourIndices indices = plan.indices(dense, values);
    indices.channels_first = indices.channels_first && !turns;
    plan.launch(GatherParams{.indices = indices,
                             .features = core::input_data(dense),
                             .values = core::output_data(values)});
  }
  return values;
}

// Sorts the slots by point in place of using atomics. Group 0 takes those that read nothing.
Tensor scatter_add_in_order(const Tensor& values, const NeighbourLists& lists,
                            core::SizesRef feature_sizes) {
  const int64_t channels = core::fixed(feature_sizes[1]);
  const SymInt points = c10::multiply_integers(feature_sizes) / channels;
  const int neighbours = neighbours_of(lists);
  const Tensor groups = resolve_rows(lists, feature_sizes).add_(1).view({-1, neighbours});
  const Tensor rows = values.movedim(1, -1).reshape({-1, channels});
  Tensor sums;
  for (int neighbour = 0; neighbour < neighbours; ++neighbour) {
    const segment::Grouping grouping{.op = lists.op,
                                     .rows = rows.size(0),
                                     .groups = points + 1,
                                     .index = groups.select(1, neighbour)};
    const Tensor terms = neighbours > 1
                             ? rows * lists.weight.reshape({-1, neighbours}).narrow(1, neighbour, 1)
                             : rows;
    sums = segment::reduce(terms, grouping, {.start = sums}).values;
  }
  sums = sums.slice(0, 1);
  return feature_sizes.size() == 3
             ? sums.view_symint({feature_sizes[0], -1, channels}).transpose(1, 2)
             : sums;
}

Tensor scatter_add_neighbours(const Tensor& values, const OptionalTensor& weight,
                              const Tensor& index, const OptionalTensor& xyz_cnt,
                              const OptionalTensor& new_cnt, std::string_view op,
                              core::SizesRef feature_sizes) {
  core::check_floating(op, "values", values);
  const NeighbourLists lists = lists_of(op, index, weight, xyz_cnt, new_cnt);
  Plan plan(lists, feature_sizes, values, neighbours_of(lists));
  core::check_like(op, "values", values, plan.value_sizes, "values", values);
  Tensor features = core::allocate(feature_sizes, values.scalar_type(), values.device());
  if (features.is_meta()) {
    return features;
  }
  if (features.numel() == 0 || values.numel() == 0) {
    return features.zero_();
  }
  if (values.is_cuda() && at::globalContext().deterministicAlgorithms()) {
    return features.copy_(scatter_add_in_order(values, lists, feature_sizes));
  }
  const Tensor dense = values.contiguous();
  plan.launch(ScatterAddParams{.indices = plan.indices(dense, features),
                               .values = core::input_data(dense),
                               .features = core::output_data(features)});
  return features;
}

Tensor neighbour_weight_gradient(const Tensor& features, const Tensor& values, const Tensor& index,
                                 std::string_view op) {
  core::check_floating(op, "features", features);
  Plan plan({.op = op, .index = index}, features.sym_sizes(), features, 3);
  core::check_like(op, "values", values, plan.value_sizes, "features", features);
  Tensor out = core::allocate(index.sym_sizes(), at::toOpMathType(features.scalar_type()),
                              features.device());
  if (core::has_values(out)) {
    const Tensor dense_features = features.contiguous();
    const Tensor dense_values = values.contiguous();
    plan.launch(WeightGradientParams{.indices = plan.indices(dense_features, dense_values),
                                     .features = core::input_data(dense_features),
                                     .values = core::input_data(dense_values),
                                     .out = core::output_data(out)});
  }
  return out;
}

struct Saved {
  NeighbourLists lists;
  Tensor features;
  Tensor values;
  std::vector<SymInt> feature_sizes;

  void save(AutogradContext* context) const {
    context->save_for_backward(
        {lists.index, lists.weight, lists.xyz_cnt, lists.new_cnt, features, values});
    context->saved_data["op"] = lists.op;
    context->saved_data["sizes"] = feature_sizes;
  }

  static Saved restore(AutogradContext* context) {
    const variable_list saved = context->get_saved_variables();
    const char* op = core::lasting_name(context->saved_data["op"].toStringView());
    return {{op, saved[0], saved[1], saved[2], saved[3]},
            saved[4],
            saved[5],
            context->saved_data["sizes"].toSymIntVector()};
  }

  [[nodiscard]] bool weight_needs_gradient() const {
    return lists.weight.defined() && lists.weight.requires_grad();
  }
  [[nodiscard]] Tensor weight_gradient(const Tensor& of_points, const Tensor& of_slots) const {
    return core::call<neighbour_weight_gradient>(of_points, of_slots, lists.index, lists.op);
  }
};

struct GatherNeighbours : core::Function<GatherNeighbours> {
  static Tensor forward(AutogradContext* context, const Tensor& features,
                        const OptionalTensor& weight, const Tensor& index,
                        const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                        std::string_view op) {
    Tensor values = core::below<gather_neighbours>(features, weight, index, xyz_cnt, new_cnt, op);
    Saved saved{.lists = lists_of(op, index, weight, xyz_cnt, new_cnt),
                .feature_sizes = features.sym_sizes().vec()};
    saved.features = saved.weight_needs_gradient() ? features : Tensor();
    saved.save(context);
    return values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Saved saved = Saved::restore(context);
    return core::leading_gradients(
        gather_neighbours,
        {context->needs_input_grad(0) ? scatter_add(grads[0], saved.lists, saved.feature_sizes)
                                      : Tensor(),
         saved.features.defined() ? saved.weight_gradient(saved.features, grads[0]) : Tensor()});
  }
};

struct ScatterAddNeighbours : core::Function<ScatterAddNeighbours> {
  static Tensor forward(AutogradContext* context, const Tensor& values,
                        const OptionalTensor& weight, const Tensor& index,
                        const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                        std::string_view op, core::SizesRef feature_sizes) {
    Tensor features = core::below<scatter_add_neighbours>(values, weight, index, xyz_cnt, new_cnt,
                                                          op, feature_sizes);
    Saved saved{.lists = lists_of(op, index, weight, xyz_cnt, new_cnt),
                .feature_sizes = feature_sizes.vec()};
    saved.values = saved.weight_needs_gradient() ? values : Tensor();
    saved.save(context);
    return features;
  }

  // Autograd counts each of the sizes as an argument, and drops undefined gradients at the end.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Saved saved = Saved::restore(context);
    variable_list gradients = core::leading_gradients(
        scatter_add_neighbours,
        {context->needs_input_grad(0) ? gather(grads[0], saved.lists) : Tensor(),
         saved.values.defined() ? saved.weight_gradient(grads[0], saved.values) : Tensor()});
    gradients.resize(gradients.size() + saved.feature_sizes.size());
    return gradients;
  }
};

struct NeighbourWeightGradient : core::Function<NeighbourWeightGradient> {
  static Tensor forward(AutogradContext* context, const Tensor& features, const Tensor& values,
                        const Tensor& index, std::string_view op) {
    Saved{.lists = {.op = op, .index = index}, .features = features, .values = values}.save(
        context);
    return core::below<neighbour_weight_gradient>(features, values, index, op);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Saved saved = Saved::restore(context);
    saved.lists.weight = grads[0];
    return core::leading_gradients(
        neighbour_weight_gradient,
        {scatter_add(saved.values, saved.lists, saved.features.sym_sizes()),
         gather(saved.features, saved.lists)});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<resolve_index>(library,
                              "_resolve_index(Tensor idx, Tensor? xyz_cnt, Tensor? new_cnt, "
                              "SymInt[] sizes, Tensor? xyz, Tensor? new_xyz, str op) -> Tensor");
  core::define<gather_neighbours, GatherNeighbours>(
      library,
      "_gather_neighbours(Tensor features, Tensor? weight, Tensor idx, Tensor? xyz_cnt, Tensor? "
      "new_cnt, str op) -> Tensor");
  core::define<scatter_add_neighbours, ScatterAddNeighbours>(
      library,
      "_scatter_add_neighbours(Tensor values, Tensor? weight, Tensor idx, Tensor? xyz_cnt, "
      "Tensor? new_cnt, str op, SymInt[] sizes) -> Tensor");
  core::define<neighbour_weight_gradient, NeighbourWeightGradient>(
      library,
      "_neighbour_weight_gradient(Tensor features, Tensor values, Tensor idx, str op) -> Tensor");
}

bool records(const Tensor& data, const NeighbourLists& lists) {
  return at::GradMode::is_enabled() &&
         (data.requires_grad() || (lists.weight.defined() && lists.weight.requires_grad()));
}

}  // namespace

Tensor gather(const Tensor& features, const NeighbourLists& lists) {
  // Autograd's bookkeeping would delay the launch by microseconds, even with nothing to record.
  std::optional<at::AutoDispatchBelowADInplaceOrView> guard;
  if (!records(features, lists) && !features._fw_grad(0).defined()) {
    guard.emplace();
  }
  return core::call<gather_neighbours>(features, if_defined(lists.weight), lists.index,
                                       if_defined(lists.xyz_cnt), if_defined(lists.new_cnt),
                                       lists.op);
}

Tensor scatter_add(const Tensor& values, const NeighbourLists& lists,
                   core::SizesRef feature_sizes) {
  return core::call<scatter_add_neighbours>(values, if_defined(lists.weight), lists.index,
                                            if_defined(lists.xyz_cnt), if_defined(lists.new_cnt),
                                            lists.op, feature_sizes);
}

Tensor resolve_rows(const NeighbourLists& lists, core::SizesRef feature_sizes, const Tensor& xyz,
                    const Tensor& new_xyz) {
  return core::below<resolve_index>(lists.index, if_defined(lists.xyz_cnt),
                                    if_defined(lists.new_cnt), feature_sizes, if_defined(xyz),
                                    if_defined(new_xyz), lists.op);
}

}  // namespace offgrid::points
