// Ball query and nearest neighbours.
#include <utility>

#include <ATen/TensorOperators.h>

#include "offgrid/ops/points.h"

#include "core/checks.h"
#include "core/faults.h"
#include "core/op.h"
#include "core/precision.h"
#include "points/kernels.h"
#include "points/layout.h"
#include "points/neighbours.h"
#include "segment/primitives.h"

namespace offgrid::points {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// What the public op calls its arguments.
struct Names {
  std::string_view xyz = "xyz";
  std::string_view xyz_cnt = "xyz_cnt";
  std::string_view new_xyz = "new_xyz";
  std::string_view new_cnt = "new_cnt";
  std::string_view slots;
};

at::Device checked_device(std::string_view op, const Names& names, const Tensor& xyz,
                          const Tensor& new_xyz, bool is_stack) {
  check_coordinate_pair(op, names.xyz, xyz, names.new_xyz, new_xyz, is_stack);
  return xyz.device();
}

// One search's checked arguments, and its index result.
class Searcher {
 public:
  Searcher(std::string_view op, const Names& names, const Tensor& xyz,
           const OptionalTensor& xyz_cnt, const Tensor& new_xyz, const OptionalTensor& new_cnt,
           const SymInt& slots)
      : launch(op, checked_device(op, names, xyz, new_xyz, xyz_cnt.has_value())) {
    TORCH_CHECK(!core::known_above(0, slots) && !core::known_above(slots, kMaxRows), op, ": ",
                names.slots, " must be from 0 to ", kMaxRows, ", but is ", slots);
    if (!xyz.is_meta()) {
      describe_clouds(op, names, xyz, xyz_cnt, new_xyz, new_cnt);
      search.slots = static_cast<int>(core::fixed(slots));
    }
    core::Sizes sizes(new_xyz.sym_sizes());
    sizes.back() = slots;
    index = core::allocate(sizes, at::kInt, xyz.device());
    search.index = core::output_as<int>(index);
  }

  core::Launch launch;
  Search search{};
  Tensor index;

 private:
  void describe_clouds(std::string_view op, const Names& names, const Tensor& xyz,
                       const OptionalTensor& xyz_cnt, const Tensor& new_xyz,
                       const OptionalTensor& new_cnt) {
    if (xyz_cnt.has_value()) {
      const StackedClouds& stack =
          stack_.emplace(op, launch, xyz, Counts{names.xyz_cnt, *xyz_cnt, xyz.size(0)},
                         Counts{names.new_cnt, new_cnt.value_or(Tensor()), new_xyz.size(0)});
      search.points = stack.points;
      search.centres = stack.centres;
    } else {
      search.points = equal_clouds(op, xyz.size(0), xyz.size(1));
      search.centres = equal_clouds(op, xyz.size(0), new_xyz.size(1));
    }
    xyz_ = widened(xyz);
    new_xyz_ = widened(new_xyz);
    search.is_double = xyz_.scalar_type() == at::kDouble;
    search.xyz = core::input_data(xyz_);
    search.new_xyz = core::input_data(new_xyz_);
  }

  Tensor xyz_;
  Tensor new_xyz_;
  std::optional<StackedClouds> stack_;
};

using Triple = std::tuple<Tensor, Tensor, Tensor>;

Triple find_balls(const Tensor& xyz, const OptionalTensor& xyz_cnt, const Tensor& new_xyz,
                  const OptionalTensor& new_cnt, double radius, SymInt nsample, double min_radius,
                  bool mark_empty, std::string_view op) {
  TORCH_CHECK(radius >= 0, op, ": radius must not be negative, but is ", radius);
  TORCH_CHECK(min_radius >= 0 && min_radius <= radius, op,
              ": min_radius must be from 0 to the radius ", radius, ", but is ", min_radius);
  Searcher searcher(op, {.slots = "nsample"}, xyz, xyz_cnt, new_xyz, new_cnt, nsample);
  const core::SizesRef sizes = new_xyz.sym_sizes().slice(0, new_xyz.dim() - 1);
  Tensor count = core::allocate(sizes, at::kInt, xyz.device());
  Tensor empty = core::allocate(sizes, at::kBool, xyz.device());
  if (core::has_values(count)) {
    searcher.launch(BallParams{.search = searcher.search,
                               .radius = radius,
                               .min_radius = min_radius,
                               .empty_index = mark_empty ? -1 : 0,
                               .count = core::output_as<int>(count),
                               .empty = core::output_as<bool>(empty)});
  }
  return {searcher.index, std::move(count), std::move(empty)};
}

std::tuple<Tensor, Tensor> find_nearest(const Tensor& xyz, const Tensor& new_xyz,
                                        const OptionalTensor& xyz_cnt,
                                        const OptionalTensor& new_cnt, SymInt k, bool is_three_nn,
                                        std::string_view op) {
  const Names names = is_three_nn ? Names{"known", "known_cnt", "unknown", "unknown_cnt", "k"}
                                  : Names{.slots = "k"};
  Searcher searcher(op, names, xyz, xyz_cnt, new_xyz, new_cnt, k);
  Tensor distance =
      core::allocate(searcher.index.sym_sizes(), core::sum_dtype(xyz.scalar_type()), xyz.device());
  if (core::has_values(distance)) {
    searcher.launch(NearestParams{.search = searcher.search,
                                  .counts_from_stack = xyz_cnt.has_value(),
                                  .takes_root = is_three_nn,
                                  .distance = core::output_data(distance)});
  }
  return {std::move(distance), searcher.index};
}

struct FindNearest : core::Function<FindNearest> {
  static variable_list forward(AutogradContext* context, const Tensor& xyz, const Tensor& new_xyz,
                               const OptionalTensor& xyz_cnt, const OptionalTensor& new_cnt,
                               SymInt k, bool is_three_nn, std::string_view op) {
    auto [distance, index] =
        core::below<find_nearest>(xyz, new_xyz, xyz_cnt, new_cnt, k, is_three_nn, op);
    context->save_for_backward({xyz, new_xyz, distance, index});
    context->saved_data["op"] = op;
    context->mark_non_differentiable(is_three_nn ? variable_list{distance, index}
                                                 : variable_list{index});
    return {std::move(distance), std::move(index)};
  }

  // Coordinates are features here: the axis of three comes before the slots.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto as_features = [](const Tensor& xyz) {
      return xyz.dim() == 3 ? xyz.transpose(1, 2) : xyz;
    };
    const Tensor points = as_features(widened(saved[0]));
    const NeighbourLists lists{.op = core::lasting_name(context->saved_data["op"].toStringView()),
                               .index = saved[3]};
    const Tensor gaps = as_features(widened(saved[1])).unsqueeze(-1) - gather(points, lists);
    const Tensor is_spare = (saved[2] == kernel::kInfinity<double>).unsqueeze(1);
    const Tensor pulls = segment::zero_where(is_spare, 2 * grads[0].unsqueeze(1) * gaps);
    return core::leading_gradients(
        find_nearest,
        {as_features(scatter_add(-pulls, lists, points.sym_sizes())), as_features(pulls.sum(-1))});
  }
};

Triple ball_query_by_name(double radius, SymInt nsample, const Tensor& xyz, const Tensor& new_xyz,
                          double min_radius, bool mark_empty) {
  return core::below<find_balls>(xyz, std::nullopt, new_xyz, std::nullopt, radius, nsample,
                                 min_radius, mark_empty, "ball_query");
}

Triple stack_ball_query_by_name(double radius, SymInt nsample, const Tensor& xyz,
                                const Tensor& xyz_cnt, const Tensor& new_xyz, const Tensor& new_cnt,
                                double min_radius, bool mark_empty) {
  return core::below<find_balls>(xyz, xyz_cnt, new_xyz, new_cnt, radius, nsample, min_radius,
                                 mark_empty, "stack_ball_query");
}

std::tuple<Tensor, Tensor> knn_by_name(SymInt k, const Tensor& xyz, const Tensor& new_xyz) {
  check_coordinate_pair("knn", "xyz", xyz, "new_xyz", new_xyz, false);
  return core::call<find_nearest>(xyz, new_xyz, std::nullopt, std::nullopt, k, false, "knn");
}

std::tuple<Tensor, Tensor> stack_knn_by_name(SymInt k, const Tensor& xyz, const Tensor& xyz_cnt,
                                             const Tensor& new_xyz, const Tensor& new_cnt) {
  check_coordinate_pair("stack_knn", "xyz", xyz, "new_xyz", new_xyz, true);
  return core::call<find_nearest>(xyz, new_xyz, xyz_cnt, new_cnt, k, false, "stack_knn");
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  using core::define_composite;
  core::define<find_balls>(
      library,
      "_find_balls(Tensor xyz, Tensor? xyz_cnt, Tensor new_xyz, Tensor? new_cnt, float radius, "
      "SymInt nsample, float min_radius, bool mark_empty, str op) -> (Tensor, Tensor, Tensor)");
  core::define<find_nearest, FindNearest>(
      library,
      "_find_nearest(Tensor xyz, Tensor new_xyz, Tensor? xyz_cnt, Tensor? new_cnt, "
      "SymInt k, bool is_three_nn, str op) -> (Tensor, Tensor)");
  define_composite(library,
                   "ball_query(float radius, SymInt nsample, Tensor xyz, Tensor new_xyz, *, float "
                   "min_radius=0.0, "
                   "bool mark_empty=False) -> (Tensor, Tensor, Tensor)",
                   ball_query_by_name);
  define_composite(
      library,
      "stack_ball_query(float radius, SymInt nsample, Tensor xyz, Tensor xyz_cnt, Tensor new_xyz, "
      "Tensor new_cnt, *, float min_radius=0.0, bool mark_empty=False) -> (Tensor, Tensor, Tensor)",
      stack_ball_query_by_name);
  define_composite(library, "knn(SymInt k, Tensor xyz, Tensor new_xyz) -> (Tensor, Tensor)",
                   knn_by_name);
  define_composite(
      library,
      "stack_knn(SymInt k, Tensor xyz, Tensor xyz_cnt, Tensor new_xyz, Tensor new_cnt) "
      "-> (Tensor, Tensor)",
      stack_knn_by_name);
  define_composite(library, "three_nn(Tensor unknown, Tensor known) -> (Tensor, Tensor)",
                   ops::three_nn);
  define_composite(library,
                   "stack_three_nn(Tensor unknown, Tensor unknown_cnt, Tensor known, Tensor "
                   "known_cnt) -> (Tensor, Tensor)",
                   ops::stack_three_nn);
}

}  // namespace
}  // namespace offgrid::points

namespace offgrid::ops {

using at::Tensor;
using points::find_nearest;

Balls ball_query(double radius, int64_t nsample, const Tensor& xyz, const Tensor& new_xyz,
                 const BallOptions& options) {
  auto [idx, count, empty] = points::ball_query_by_name(radius, nsample, xyz, new_xyz,
                                                        options.min_radius, options.mark_empty);
  return {std::move(idx), std::move(count), std::move(empty)};
}

Balls stack_ball_query(double radius, int64_t nsample, const Tensor& xyz, const Tensor& xyz_cnt,
                       const Tensor& new_xyz, const Tensor& new_cnt, const BallOptions& options) {
  auto [idx, count, empty] = points::stack_ball_query_by_name(
      radius, nsample, xyz, xyz_cnt, new_xyz, new_cnt, options.min_radius, options.mark_empty);
  return {std::move(idx), std::move(count), std::move(empty)};
}

std::tuple<Tensor, Tensor> knn(int64_t k, const Tensor& xyz, const Tensor& new_xyz) {
  return points::knn_by_name(k, xyz, new_xyz);
}

std::tuple<Tensor, Tensor> stack_knn(int64_t k, const Tensor& xyz, const Tensor& xyz_cnt,
                                     const Tensor& new_xyz, const Tensor& new_cnt) {
  return points::stack_knn_by_name(k, xyz, xyz_cnt, new_xyz, new_cnt);
}

std::tuple<Tensor, Tensor> three_nn(const Tensor& unknown, const Tensor& known) {
  return core::below<find_nearest>(known, unknown, std::nullopt, std::nullopt, 3, true, "three_nn");
}

std::tuple<Tensor, Tensor> stack_three_nn(const Tensor& unknown, const Tensor& unknown_cnt,
                                          const Tensor& known, const Tensor& known_cnt) {
  return core::below<find_nearest>(known, unknown, known_cnt, unknown_cnt, 3, true,
                                   "stack_three_nn");
}

}  // namespace offgrid::ops
