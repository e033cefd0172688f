// The convolution with filters that are interpolated in a table. On CUDA one node gives every
// partial derivative of the form in table_kernels.h, and is its own backward pass.
#include <array>
#include <memory>
#include <mutex>

#include <ATen/ATen.h>

#include "offgrid/ops/messages.h"

#include "core/op.h"
#include "core/saved.h"
#include "graph/arguments.h"
#include "graph/by_name.h"
#include "graph/filter/table_kernels.h"
#include "graph/fused.h"
#include "graph/pack_launches.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

constexpr std::string_view kTabulated = "tabulated_filter_conv";
static_assert(kTaps == 2 + 2 * ops::kTableMargin);

enum TableOperand : uint8_t { kSent, kReceived, kTable, kScale, kPositions };
using TableOperands = std::array<Tensor, 5>;

// The coefficients of a tap's Lagrange polynomial, differentiated `order` times.
std::array<double, kTaps> tap_polynomial(int tap, int order) {
  std::array<double, kTaps> terms{1};
  for (int other = 0; other < kTaps; ++other) {
    for (int power = kTaps - 1; other != tap && power >= 0; --power) {
      const double lower = power > 0 ? terms[power - 1] : 0;
      terms[power] =
          (lower - static_cast<double>(other - ops::kTableMargin) * terms[power]) / (tap - other);
    }
  }
  for (int done = 0; done < order; ++done) {
    for (int power = 0; power < kTaps; ++power) {
      terms[power] = power + 1 < kTaps ? (power + 1) * terms[power + 1] : 0;
    }
  }
  return terms;
}

// It stores the filters.
Tensor composed_table_conv(const Tensor& x, const Tensor& positions, const Tensor& table,
                           const Adjacency& graph) {
  const int64_t intervals = core::fixed_size(table, 0) - (kTaps - 1);
  const Tensor is_outside = positions.lt(0) | positions.ge(intervals) | is_spare(graph);
  const Tensor inside = segment::zero_where(is_outside, positions);
  const Tensor first = inside.detach().to(at::kLong).clamp(0, intervals - 1);
  const Tensor fraction = (inside - first).unsqueeze(1);
  // Each interval's polynomial, by Horner's rule.
  Tensor filters;
  for (int power = kTaps - 1; power >= 0; --power) {
    Tensor coefficients = at::zeros_like(table.narrow(0, 0, intervals));
    for (int tap = 0; tap < kTaps; ++tap) {
      coefficients =
          coefficients.add(table.narrow(0, tap, intervals), tap_polynomial(tap, 0)[power]);
    }
    const Tensor term = segment::gather(
        coefficients,
        {.op = kTabulated, .rows = graph.edges(), .groups = intervals, .index = first});
    filters = filters.defined() ? term + filters * fraction : term;
  }
  const Tensor messages =
      filters * segment::zero_where(is_outside.unsqueeze(1), at_edges(x, graph.by_source));
  return segment::reduce(messages, graph.by_target.by_offsets()).values;
}

// The edges by interval, which only the table's gradient needs. They are sorted once for all
// derivatives of one call.
class IntervalRows {
 public:
  EdgeRows get(const TableForm& form, const Adjacency& graph, at::Device device) {
    std::call_once(is_sorted_, [&] {
      const int64_t edges = core::fixed(graph.edges());
      const Tensor index = core::allocate({edges}, at::kInt, device);
      core::Launch(kTabulated, device)
          .on_cuda(FindIntervalsParams{form.positions, edges, graph.ends().used, form.intervals,
                                       core::output_as<int>(index)});
      groups_ = segment::with_indptr(
          {.op = kTabulated, .rows = edges, .groups = form.intervals + 1, .index = index});
    });
    return Adjacency{.by_target = {.edges = groups_}}.rows_by_target();
  }

 private:
  std::once_flag is_sorted_;
  segment::Grouping groups_;
};

struct TableCall {
  Adjacency graph;
  int intervals;
  std::shared_ptr<IntervalRows> by_interval;
  int unknown = kReceived;
  int order = 0;

  // The operand `unknown` is ignored. An undefined scale stands for ones.
  [[nodiscard]] Tensor operator()(TableOperands in) const;

  [[nodiscard]] Tensor compute(const TableOperands& in) const {
    const Tensor& rows = in[unknown == kSent ? kReceived : kSent];
    const int64_t channels = rows.size(1);
    TableForm form{channels,
                   intervals,
                   input_as<float>(rows),
                   input_as<float>(in[kReceived]),
                   input_as<float>(in[kTable]),
                   input_as<float>(in[kScale]),
                   input_as<float>(in[kPositions])};
    for (int tap = 0; tap < kTaps; ++tap) {
      std::ranges::copy(tap_polynomial(tap, order), form.polynomials[tap]);
    }
    const std::array<core::Sizes, 4> sizes{
        core::Sizes{graph.sources(), channels}, core::Sizes{graph.targets(), channels},
        core::Sizes{intervals + kTaps - 1, channels}, core::Sizes{graph.edges()}};
    core::Launch launch(kTabulated, rows.device());
    Tensor out = core::allocate(sizes[unknown], at::kFloat, rows.device());
    auto* const result = core::output_as<float>(out);
    if (unknown == kTable) {
      launch.on_cuda(TableGradientParams{form, graph.ends(),
                                         by_interval->get(form, graph, rows.device()), result});
    } else if (unknown == kScale) {
      launch.on_cuda(TableScaleParams{form, graph.rows_by_target(), result});
    } else {
      launch.on_cuda(TableSumParams{
          form, (unknown == kSent ? graph.reversed() : graph).rows_by_target(), result});
    }
    return out;
  }
};

struct TableDerivative : core::Function<TableDerivative> {
  using Maybe = const std::optional<Tensor>&;

  static Tensor forward(AutogradContext* context, Maybe x, Maybe g, Maybe table, Maybe scale,
                        const Tensor& positions, const TableCall& call) {
    const TableOperands in{x.value_or(Tensor()), g.value_or(Tensor()), table.value_or(Tensor()),
                           scale.value_or(Tensor()), positions};
    core::Saved<TableCall>::put(context, call);
    context->save_for_backward({in.begin(), in.end()});
    return call.compute(in);
  }

  // The result times its cotangent is the form again, with the cotangent as the missing operand.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    TableCall call = core::Saved<TableCall>::get(context);
    const variable_list saved = context->get_saved_variables();
    TableOperands in;
    std::ranges::copy(saved, in.begin());
    in[call.unknown] = grads[0];
    variable_list gradients(in.size() + 1);
    size_t input = 0;  // autograd counts only those that are there
    for (call.unknown = 0; call.unknown < kPositions; ++call.unknown) {
      if (saved[call.unknown].defined() && context->needs_input_grad(input++)) {
        gradients[call.unknown] = call(in);
      }
    }
    if (context->needs_input_grad(input)) {
      call.unknown = kScale;
      ++call.order;
      gradients[kPositions] = in[kScale].defined() ? call(in) * in[kScale] : call(in);
    }
    return gradients;
  }
};

Tensor TableCall::operator()(TableOperands in) const {
  in[unknown] = Tensor();
  const auto given = [&](int i) { return core::if_defined(aligned_rows(in[i])); };
  return TableDerivative::apply(given(kSent), given(kReceived), given(kTable), given(kScale),
                                in[kPositions].contiguous(), *this);
}

Tensor convolve_table(const Tensor& x, const Tensor& positions, const Tensor& table,
                      const ops::Edges& edges, const core::OptionalSize& num_targets) {
  constexpr int64_t kMaxTableRows = 1 << 20;  // a float32 position then has three bits of fraction
  core::check_floating(kTabulated, "x", x);
  core::check_shape(kTabulated, "x", x, {-1, -1}, "[M, F]");
  const ops::GraphPlan plan = edges.plan(kTabulated, x.sym_size(0), num_targets);
  const Tensor places =
      in_sum_dtype(kTabulated, "positions", positions, {plan.adjacency().edges()}, "[E]", x);
  const Tensor values = in_sum_dtype(kTabulated, "table", table, {-1, x.sym_size(1)}, "[R, F]", x);
  const int64_t rows = core::fixed_size(table, 0);
  TORCH_CHECK(rows >= kTaps && rows <= kMaxTableRows, kTabulated, ": table must have ", kTaps,
              " to ", kMaxTableRows, " rows, but has ", rows);
  const Tensor wide = x.to(values.scalar_type());
  const Adjacency graph = graph_for(kTabulated, plan.adjacency(), x);
  if (!suits_fused_kernels({wide, places, values})) {
    return composed_table_conv(wide, places, values, graph).to(x.scalar_type());
  }
  const TableCall call{graph, static_cast<int>(rows) - (kTaps - 1),
                       std::make_shared<IntervalRows>()};
  return first_channels(
             call({padded_channels(wide), Tensor(), padded_channels(values), Tensor(), places}),
             x.size(1))
      .to(x.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  for_list_and_plan([&]<class Keys>(std::type_identity<Keys>, const Overload& overload) {
    core::define_composite(library,
                           overload.schema(kTabulated, "Tensor x, Tensor positions, Tensor table",
                                           "SymInt? num_targets=None"),
                           [](const Tensor& x, const Tensor& positions, const Tensor& table,
                              Keys edges, core::OptionalSize targets) {
                             return convolve_table(x, positions, table,
                                                   edges_of(kTabulated, edges, x), targets);
                           });
  });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

at::Tensor tabulated_filter_conv(const at::Tensor& x, const at::Tensor& positions,
                                 const at::Tensor& table, const Edges& edges,
                                 std::optional<int64_t> num_targets) {
  return graph::convolve_table(x, positions, table, edges, num_targets);
}

}  // namespace offgrid::ops
