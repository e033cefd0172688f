// One primitive gives every partial derivative of the form in kernels.h, and is its own backward
// pass.
#include <algorithm>
#include <array>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/op.h"
#include "core/precision.h"
#include "core/saved.h"
#include "graph/arguments.h"
#include "graph/by_name.h"
#include "graph/filter/cuda_kernels.h"
#include "graph/fused.h"
#include "graph/pack_launches.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using MaybeTensor = const std::optional<Tensor>&;

enum FilterOperand : uint8_t { kSourceRows, kTargetRows, kBasis, kFilterWeight, kDirection };
using FilterOperands = std::array<Tensor, 5>;

std::string_view filter_op(bool is_equivariant) {
  return is_equivariant ? "equivariant_filter_conv" : "filter_conv";
}

// Each of these returns the derivative by `unknown`, which has these sizes.
template <class Coupling, class A>
Tensor run_on_packs(const FilterForm<Coupling, A>& form, const FilterOperands& in,
                    const Adjacency& graph, int64_t unknown, core::SizesRef sizes) {
  const std::string_view op = filter_op(Coupling::kFilters > 1);
  const Tensor& rows = in[unknown == kSourceRows ? kTargetRows : kSourceRows];
  if (unknown == kBasis) {
    return feature_gradient(op, graph, in[kFilterWeight], form);
  }
  if (unknown == kFilterWeight) {
    return weight_gradient(op, graph, in[kBasis], form.filters.width, form);
  }
  Tensor out = core::allocate(sizes, rows.scalar_type(), rows.device());
  const int64_t cost = Coupling::kFilters * (1 + form.filters.depth);
  if (unknown == kTargetRows) {
    launch_row_sums(op, graph, form.channels, cost,
                    FilterSum<Coupling, A, false>{form, core::output_as<A>(out)});
  } else if (unknown == kSourceRows) {
    launch_row_sums(op, graph.reversed(), form.channels, cost,
                    FilterSum<Coupling, A, true>{form, core::output_as<A>(out)});
  } else if constexpr (std::is_same_v<Coupling, EquivariantCoupling>) {
    core::Launch(op, rows.device())(kernel::ForEachPack<DirectionGradient<A>>{
        kernel::ceil_div<int64_t>(out.size(0), kDirectionEdges),
        {graph.ends(), out.size(0), form, core::output_as<A>(out)},
        form.channels * cost});
  }
  return out;
}

template <class Coupling>
Tensor run_on_warps(const FilterForm<Coupling, float>& form, at::Device device,
                    const Adjacency& graph, int64_t unknown, core::SizesRef sizes) {
  // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
  core::Launch launch(filter_op(Coupling::kFilters > 1), device);
  const int64_t edges = core::fixed(graph.edges());
  if (unknown == kFilterWeight) {
    // They depend on the problem alone, so that results repeat.
    constexpr int64_t kMostChunks = 768;
    constexpr int64_t kStep = 16;
    const int64_t chunk =
        std::max<int64_t>(kernel::ceil_div(edges, kMostChunks * kStep), 1) * kStep;
    const Tensor parts =
        core::allocate({kernel::ceil_div(edges, chunk), sizes[0], sizes[1]}, at::kFloat, device);
    launch.on_cuda(WeightDerivativeParams<Coupling>{form, graph.ends(), edges, chunk,
                                                    core::output_as<float>(parts)});
    return parts.sum(0);
  }
  Tensor out = core::allocate(sizes, at::kFloat, device);
  if (unknown == kSourceRows || unknown == kTargetRows) {
    launch.on_cuda(FilterSumParams<Coupling>{
        form, (unknown == kSourceRows ? graph.reversed() : graph).rows_by_target(),
        unknown == kSourceRows, core::output_as<float>(out)});
  } else {
    launch.on_cuda(EdgeDerivativeParams<Coupling>{form, graph.ends(), edges, unknown == kDirection,
                                                  core::output_as<float>(out)});
  }
  return out;
}

template <class Coupling, class A>
FilterForm<Coupling, A> form_of(const FilterOperands& in, bool only_directed) {
  const int64_t channels = in[in[kSourceRows].defined() ? kSourceRows : kTargetRows].size(2);
  return {channels,
          input_as<A>(in[kSourceRows]),
          input_as<A>(in[kTargetRows]),
          {input_as<A>(in[kBasis]), input_as<A>(in[kFilterWeight]),
           in[kBasis].defined() ? in[kBasis].size(1) : in[kFilterWeight].size(0),
           Coupling::kFilters * channels},
          input_as<A>(in[kDirection]),
          only_directed};
}

template <class Coupling, class A>
Tensor run_filter_kernel(const FilterOperands& in, const Adjacency& graph, int64_t unknown,
                         bool only_directed, core::SizesRef sizes) {
  const Tensor& rows = in[unknown == kSourceRows ? kTargetRows : kSourceRows];
  const FilterForm<Coupling, A> form = form_of<Coupling, A>(in, only_directed);
  if constexpr (std::is_same_v<A, float>) {
    if (rows.is_cuda()) {
      return run_on_warps(form, rows.device(), graph, unknown, sizes);
    }
  }
  return run_on_packs(form, in, graph, unknown, sizes);
}

// The derivative by the operand `unknown`, which is absent. Channels are whole packs, and `weight`
// is [K, filters x channels].
Tensor filter_derivative(MaybeTensor x, MaybeTensor g, MaybeTensor basis, MaybeTensor weight,
                         MaybeTensor direction, const segment::PackedGrouping& packed,
                         bool is_equivariant, int64_t unknown, bool only_directed) {
  const std::string_view op = filter_op(is_equivariant);
  FilterOperands in{core::dense(x), core::dense(g), core::dense(basis), core::dense(weight),
                    core::dense(direction)};
  const int64_t count = is_equivariant ? 5 : 4;
  for (int64_t i = 0; i < std::ssize(in); ++i) {
    TORCH_CHECK(kernel::in_range(unknown, count) && in[i].defined() == (i != unknown && i < count),
                op, ": exactly the operand ", unknown, " must be absent");
  }
  const Tensor rows = in[unknown == kSourceRows ? kTargetRows : kSourceRows];
  const Adjacency graph = Adjacency::unpack(op, packed, rows);
  const at::ScalarType dtype = core::sum_dtype(rows.scalar_type());
  const int64_t channels = core::fixed_size(rows, -1);
  check_whole_packs(op, channels);
  const SymInt depth = unknown == kBasis ? in[kFilterWeight].sym_size(0) : in[kBasis].sym_size(-1);
  using Vector = EquivariantCoupling;
  const std::array<core::Sizes, 5> sizes{
      core::Sizes{graph.sources(), is_equivariant ? Vector::kSources : 1, channels},
      core::Sizes{graph.targets(), is_equivariant ? Vector::kTargets : 1, channels},
      core::Sizes{graph.edges(), depth},
      core::Sizes{depth, (is_equivariant ? Vector::kFilters : 1) * channels},
      core::Sizes{graph.edges(), 3}};
  for (size_t i = 0; i < in.size(); ++i) {
    in[i] = pack_operand(op, "an operand", in[i], sizes[i], dtype, rows);
  }
  if (rows.is_meta()) {
    return core::allocate(sizes[unknown], dtype, rows.device());
  }
  const auto run = [&]<class Coupling>(Coupling) {
    return (dtype == at::kDouble ? run_filter_kernel<Coupling, double>
                                 : run_filter_kernel<Coupling, float>)(in, graph, unknown,
                                                                       only_directed,
                                                                       sizes[unknown]);
  };
  return is_equivariant ? run(EquivariantCoupling{}) : run(ScalarCoupling{});
}

struct FilterCall {
  Adjacency graph;
  bool is_equivariant;
  int64_t unknown;
  bool only_directed;

  [[nodiscard]] Tensor operator()(const FilterOperands& in) const {
    const auto given = [&](int64_t i) { return core::if_defined(i == unknown ? Tensor() : in[i]); };
    return core::call<filter_derivative>(given(0), given(1), given(2), given(3), given(4),
                                         graph.pack(), is_equivariant, unknown, only_directed);
  }

  // Takes this derivative's cotangent back to the operands that `context` saved and needs it for.
  void add_gradients(AutogradContext* context, const variable_list& saved, const Tensor& cotangent,
                     variable_list& gradients) const;
};

// The derivatives by the basis, by the direction and perhaps by x, from one kernel.
struct JointFilterDerivatives : core::Function<JointFilterDerivatives> {
  static constexpr std::array kUnknowns{kBasis, kDirection, kSourceRows};

  static bool suits(const FilterCall& call, const FilterOperands& in) {
    return !call.only_directed && suits_fused_kernels(in) &&
           in[kTargetRows].scalar_type() == at::kFloat && in[kBasis].size(1) <= kMaxJointDepth;
  }

  static variable_list forward(AutogradContext* context, at::TensorList operands,
                               const FilterCall& call, size_t count) {
    const at::Device device = operands.front().device();
    core::Launch launch(filter_op(call.is_equivariant), device);
    FilterOperands in;
    std::ranges::transform(operands, in.begin(), aligned_rows);
    variable_list results;
    std::array<float*, kUnknowns.size()> out{};
    for (size_t i = 0; i < count; ++i) {
      out.at(i) = core::output_as<float>(results.emplace_back(
          core::allocate(in[kUnknowns.at(i)].sym_sizes(), at::kFloat, device)));
    }
    const Adjacency graph = graph_for(filter_op(call.is_equivariant), call.graph, in[kBasis]);
    launch.on_cuda(JointDerivativeParams{form_of<EquivariantCoupling, float>(in, false),
                                         graph.reversed().rows_by_target(), out[0], out[1],
                                         out[2]});
    core::Saved<FilterCall>::put(context, call);
    context->save_for_backward(operands.vec());
    context->set_materialize_grads(false);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    FilterCall call = core::Saved<FilterCall>::get(context);
    const variable_list saved = context->get_saved_variables();
    variable_list gradients(saved.size() + 2);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined()) {
        call.unknown = kUnknowns.at(i);
        call.add_gradients(context, saved, grads[i], gradients);
      }
    }
    return gradients;
  }
};

// The result times its cotangent is the form again, with the cotangent as the missing operand.
void FilterCall::add_gradients(AutogradContext* context, const variable_list& saved,
                               const Tensor& cotangent, variable_list& gradients) const {
  FilterOperands in;
  std::ranges::copy(saved, in.begin());
  in[unknown] = cotangent;
  std::array<bool, std::tuple_size_v<FilterOperands>> wanted{};
  size_t input = 0;  // autograd counts only those that are there
  for (size_t i = 0; i < saved.size(); ++i) {
    wanted.at(i) =
        saved[i].defined() && context->needs_input_grad(input++) && std::cmp_not_equal(i, unknown);
  }
  const auto add = [&](int64_t operand, const Tensor& term) {
    gradients[operand] = gradients[operand].defined() ? gradients[operand] + term : term;
    wanted.at(operand) = false;
  };
  FilterCall call = *this;
  call.only_directed = only_directed || unknown == kDirection;
  if (wanted[kBasis] && wanted[kDirection] && JointFilterDerivatives::suits(call, in)) {
    const variable_list terms =
        JointFilterDerivatives::apply(at::TensorList(in), call, wanted[kSourceRows] ? 3 : 2);
    for (size_t i = 0; i < terms.size(); ++i) {
      add(JointFilterDerivatives::kUnknowns.at(i), terms[i]);
    }
  }
  for (call.unknown = 0; call.unknown < std::ssize(wanted); ++call.unknown) {
    if (wanted.at(call.unknown)) {
      add(call.unknown, call(in));
    }
  }
}

struct FilterDerivative : core::Function<FilterDerivative> {
  static Tensor forward(AutogradContext* context, MaybeTensor x, MaybeTensor g, MaybeTensor basis,
                        MaybeTensor weight, MaybeTensor direction,
                        const segment::PackedGrouping& packed, bool is_equivariant, int64_t unknown,
                        bool only_directed) {
    Tensor out = core::below<filter_derivative>(x, g, basis, weight, direction, packed,
                                                is_equivariant, unknown, only_directed);
    core::Saved<FilterCall>::put(
        context, {Adjacency::unpack(filter_op(is_equivariant), packed, out), is_equivariant,
                  unknown, only_directed});
    context->save_for_backward({x.value_or(Tensor()), g.value_or(Tensor()),
                                basis.value_or(Tensor()), weight.value_or(Tensor()),
                                direction.value_or(Tensor())});
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list gradients = core::leading_gradients(filter_derivative, {});
    core::Saved<FilterCall>::get(context).add_gradients(context, context->get_saved_variables(),
                                                        grads[0], gradients);
    return gradients;
  }
};

// `direction` is undefined for the scalar form.
Tensor convolve_filters(const Tensor& x, const Tensor& basis, const Tensor& weight,
                        const Tensor& direction, bool is_equivariant, const ops::Edges& edges,
                        const core::OptionalSize& num_targets) {
  const std::string_view op = filter_op(is_equivariant);
  core::check_floating(op, "x", x);
  if (is_equivariant) {
    core::check_shape(op, "x", x, {-1, EquivariantCoupling::kSources, -1}, "[M, 5, F]");
  } else {
    core::check_shape(op, "x", x, {-1, -1}, "[M, F]");
  }
  const ops::GraphPlan plan = edges.plan(op, x.sym_size(0), num_targets);
  const int64_t channels = core::fixed_size(x, -1);
  const int64_t filters = is_equivariant ? EquivariantCoupling::kFilters : 1;
  const auto wide = [&](std::string_view name, const Tensor& tensor, core::SizesRef sizes,
                        std::string_view shape) {
    return in_sum_dtype(op, name, tensor, sizes, shape, x);
  };
  FilterOperands in;
  in[kBasis] = wide("basis", basis, {plan.adjacency().edges(), -1}, "[E, K]");
  const int64_t depth = core::fixed_size(basis, 1);
  const Tensor by_filter =
      wide("weight", weight, {filters * channels, depth}, is_equivariant ? "[3 F, K]" : "[F, K]")
          .t()
          .reshape({depth, filters, channels});
  in[kFilterWeight] = padded_channels(by_filter).flatten(1).contiguous();
  if (is_equivariant) {
    in[kDirection] = wide("direction", direction, {plan.adjacency().edges(), 3}, "[E, 3]");
  }
  in[kSourceRows] =
      padded_channels((is_equivariant ? x : x.unsqueeze(1)).to(core::sum_dtype(x.scalar_type())));
  const Tensor y = FilterCall{plan.adjacency(), is_equivariant, kTargetRows, false}(in);
  return first_channels(is_equivariant ? y : y.squeeze(1), channels).to(x.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<filter_derivative, FilterDerivative>(
      library,
      "_filter_derivative(Tensor? x, Tensor? g, Tensor? basis, Tensor? weight, Tensor? direction, "
      "Tensor?[] graph, bool is_equivariant, int unknown, bool only_directed) -> Tensor");
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    constexpr std::string_view kTargets = "SymInt? num_targets=None";
    core::define_composite(
        library,
        overload.schema(filter_op(false), "Tensor x, Tensor basis, Tensor weight", kTargets),
        [](const Tensor& x, const Tensor& basis, const Tensor& weight, Keys edges,
           core::OptionalSize targets) {
          return convolve_filters(x, basis, weight, {}, false, edges_of(filter_op(false), edges, x),
                                  targets);
        });
    core::define_composite(
        library,
        overload.schema(filter_op(true), "Tensor x, Tensor basis, Tensor weight, Tensor direction",
                        kTargets),
        [](const Tensor& x, const Tensor& basis, const Tensor& weight, const Tensor& direction,
           Keys edges, core::OptionalSize targets) {
          return convolve_filters(x, basis, weight, direction, true,
                                  edges_of(filter_op(true), edges, x), targets);
        });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

using at::Tensor;

Tensor filter_conv(const Tensor& x, const Tensor& basis, const Tensor& weight, const Edges& edges,
                   std::optional<int64_t> num_targets) {
  return graph::convolve_filters(x, basis, weight, {}, false, edges, num_targets);
}

Tensor equivariant_filter_conv(const Tensor& x, const Tensor& basis, const Tensor& weight,
                               const Tensor& direction, const Edges& edges,
                               std::optional<int64_t> num_targets) {
  return graph::convolve_filters(x, basis, weight, direction, true, edges, num_targets);
}

}  // namespace offgrid::ops
