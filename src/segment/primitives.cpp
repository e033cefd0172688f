// Sum and gather are each other's backward, and so differentiable to any order.
#include "segment/primitives.h"

#include <tuple>
#include <utility>

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "segment/dealing.h"
#include "segment/kernels.h"

namespace offgrid::segment {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using OptionalTensor = std::optional<Tensor>;

Reduce parse_reduce(std::string_view op, std::string_view name) {
  if (name == "sum" || name == "mean") {
    return name == "sum" ? Reduce::kSum : Reduce::kMean;
  }
  TORCH_CHECK(name == "min" || name == "max", op,
              ": reduce must be sum, mean, min or max, but is '", name, "'");
  return name == "min" ? Reduce::kMin : Reduce::kMax;
}

bool has_arg(Reduce reduce) { return reduce == Reduce::kMin || reduce == Reduce::kMax; }

void check_positions_fit(const Grouping& grouping) {
  TORCH_CHECK(!core::known_above(grouping.rows, kMaxPositions), grouping.op,
              ": min and max take at most ", kMaxPositions, " rows, but there are ", grouping.rows);
}

// Going by index updates a result per row, which is quick while the results stay in cache. A sort
// costs as much as moving a narrow row, plus several launches on CUDA.
bool sorting_pays(const Tensor& src, const Grouping& grouping, Reduce reduce) {
  const bool order_matters = !has_arg(reduce) && src.is_floating_point();
  if (order_matters && at::globalContext().deterministicAlgorithms()) {
    return true;
  }
  const int64_t width = core::fixed(grouping.width(src));
  if (width < 8 || grouping.rows > kMaxPositions) {
    return false;
  }
  const bool is_wide = src.is_cuda() && src.element_size() == 8;
  const int64_t state_bytes =
      core::fixed(grouping.groups) * width * (has_arg(reduce) || is_wide ? 8 : 4);
  if (!src.is_cuda()) {
    return state_bytes > (1 << 20);
  }
  // Float sums take four columns to an atomic, and those of eight go a window of groups at a time.
  const bool adds_packs = order_matters && !is_wide && width <= 16;
  if (adds_packs &&
      (state_bytes <= (width == 8 ? 128 : 48) << 20 ||
       dealing_pays(core::fixed(grouping.rows), core::fixed(grouping.groups), width))) {
    return false;
  }
  const bool is_cached = state_bytes <= (24 << 20);
  const int64_t most_sums = is_cached ? 48 << 20 : 24 << 20;
  // A 64-bit extreme takes two passes.
  const int64_t most_words = has_arg(reduce) && is_wide ? 3 << 20 : 12 << 20;
  const bool is_small = src.numel() <= (has_arg(reduce) || is_wide ? most_words : most_sums);
  return !is_small && (width > (has_arg(reduce) ? 8 : 16) || !is_cached);
}

std::tuple<Tensor, Tensor> segment_reduce(const Tensor& src, const OptionalTensor& start,
                                          const PackedGrouping& packed, int64_t dim, SymInt size,
                                          std::string_view op, std::string_view reduce_name,
                                          bool last_tie, const std::optional<at::Scalar>& fill) {
  core::check_arithmetic(op, "src", src);
  const Reduce reduce = parse_reduce(op, reduce_name);
  Grouping grouping = Grouping::of_rows(op, src, packed, dim, size);
  const core::Sizes sizes = grouping.group_sizes(src);
  const Tensor starts = core::dense(start);
  if (starts.defined()) {
    core::check_like(op, "out", starts, sizes, "src", src);
  }
  if (has_arg(reduce)) {
    check_positions_fit(grouping);
  }

  core::Launch launch(op, src.device());
  const bool divides = reduce == Reduce::kMean && src.is_floating_point();
  Tensor out = core::allocate(sizes, src.scalar_type(), src.device());
  Tensor detail = has_arg(reduce)
                      ? core::allocate(sizes, at::kLong, src.device())
                      : core::allocate({divides ? size : SymInt(0)},
                                       at::toOpMathType(src.scalar_type()), src.device());
  if (!core::has_values(out)) {
    return {std::move(out), detail.is_meta() ? detail : detail.fill_(1)};
  }
  if (!grouping.indptr.defined() && sorting_pays(src, grouping, reduce)) {
    grouping = with_indptr(grouping);
  }
  const Tensor values = src.contiguous();
  launch(ReduceParams{
      .segments = grouping.segments(src, {values, starts}),
      .dtype = core::kernel_dtype(src.scalar_type()),
      .reduce = reduce,
      .last_tie = last_tie,
      .fill = core::kernel_number(op, fill, 0, src.scalar_type()),
      .src = core::input_data(values),
      .start = core::input_data(starts),
      .out = core::output_data(out),
      .arg = has_arg(reduce) ? static_cast<int64_t*>(core::output_data(detail)) : nullptr,
      .divisor = divides ? core::output_data(detail) : nullptr});
  return {std::move(out), std::move(detail)};
}

Tensor segment_gather(const Tensor& src, const PackedGrouping& packed, int64_t dim, SymInt size,
                      std::string_view op, const OptionalTensor& arg,
                      const OptionalTensor& divisor) {
  core::check_numeric(op, "src", src);
  const Grouping grouping = Grouping::of_groups(op, src, packed, dim, size);
  const Tensor args = core::dense(arg);
  const Tensor divisors = core::dense(divisor);
  if (args.defined()) {
    core::check_arg(op, args, src);
    check_positions_fit(grouping);
  }
  if (divisors.defined()) {
    core::check_floating(op, "src", src);
    core::check_same_device(op, "divisor", divisors, "src", src);
    TORCH_CHECK(!args.defined() && core::agree(divisors.sym_numel(), grouping.groups) &&
                    divisors.scalar_type() == at::toOpMathType(src.scalar_type()),
                op, ": divisor must come without an arg, and hold an accumulator for each group");
  }

  core::Launch launch(op, src.device());
  Tensor out = core::allocate(grouping.row_sizes(src), src.scalar_type(), src.device());
  if (out.is_meta()) {
    return out;
  }
  const Tensor values = src.contiguous();
  const Segments segments = grouping.segments(src, {values, args});
  // With no rows the kernel still runs, to check the indptr.
  if (segments.slices * segments.width > 0) {
    launch(GatherParams{
        .segments = segments,
        .element_bytes = src.element_size(),
        .dtype = divisors.defined() ? core::kernel_dtype(src.scalar_type()) : kernel::DType{},
        .src = core::input_data(values),
        .divisor = core::input_data(divisors),
        .arg = static_cast<const int64_t*>(core::input_data(args)),
        .out = core::output_data(out)});
  }
  return out;
}

Tensor place_at_arg(const Tensor& src, const Tensor& arg, int64_t dim, SymInt size,
                    std::string_view op) {
  core::check_numeric(op, "src", src);
  core::check_not_negative(op, "size", size);
  dim = core::checked_dim(op, dim, src);
  const Grouping grouping{.op = op, .dim = dim, .rows = size, .groups = src.sym_size(dim)};
  core::check_arg(op, arg, src);

  core::Launch launch(op, src.device());
  Tensor out = core::allocate(grouping.row_sizes(src), src.scalar_type(), src.device());
  if (core::has_values(out)) {
    const Tensor values = src.contiguous();
    const Tensor args = arg.contiguous();
    launch(PlaceParams{.segments = grouping.segments(src, {}),
                       .element_bytes = src.element_size(),
                       .src = core::input_data(values),
                       .arg = static_cast<const int64_t*>(core::input_data(args)),
                       .out = core::output_data(out)});
  }
  return out;
}

Tensor gather_with(const Tensor& src, const Grouping& grouping, const Tensor& arg,
                   const Tensor& divisor) {
  return core::call<segment_gather>(src, grouping.pack(), grouping.dim, grouping.rows, grouping.op,
                                    core::if_defined(arg), core::if_defined(divisor));
}

Tensor divide_groups(const Tensor& values, const Tensor& divisor, int64_t dim) {
  core::Sizes sizes(values.dim(), 1);
  sizes[dim] = divisor.sym_numel();
  return (values / divisor.view_symint(sizes)).to(values.scalar_type());
}

// Clearing all rows and then storing the winners needs no index, but touches memory twice. One pass
// over sorted rows is faster, if they fill whole sectors or lie in order.
Tensor gradient_of_winners(const Tensor& grad, const Tensor& arg, const Grouping& grouping) {
  const SymInt row_bytes = grouping.width(grad) * grad.element_size();
  const bool streams = grouping.order.defined() ? core::known_equal(row_bytes % kSectorBytes, 0)
                                                : core::known_above(row_bytes, kSectorBytes - 1);
  if (grouping.indptr.defined() && streams) {
    return gather(grad, grouping, arg);
  }
  return core::call<place_at_arg>(grad, arg, grouping.dim, grouping.rows, grouping.op);
}

struct SegmentReduce : core::Function<SegmentReduce> {
  static variable_list forward(AutogradContext* context, const Tensor& src,
                               const OptionalTensor& start, const PackedGrouping& packed,
                               int64_t dim, SymInt size, std::string_view op,
                               std::string_view reduce, bool last_tie,
                               const std::optional<at::Scalar>& fill) {
    auto [out, detail] =
        core::below<segment_reduce>(src, start, packed, dim, size, op, reduce, last_tie, fill);
    Grouping::of_rows(op, src, packed, dim, size).save(context, {detail});
    context->saved_data["reduce"] = reduce;
    context->saved_data["has_start"] = start.has_value() && start->defined();
    context->mark_non_differentiable({detail});
    context->set_materialize_grads(false);
    return {std::move(out), std::move(detail)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor& grad = grads[0];
    if (!grad.defined()) {
      return core::leading_gradients(segment_reduce, {});
    }
    const auto [grouping, saved] = Grouping::restore(context);
    const Reduce reduce = parse_reduce(grouping.op, context->saved_data["reduce"].toStringView());
    const Tensor arg = has_arg(reduce) ? saved[0] : Tensor();
    const Tensor divisor = reduce == Reduce::kMean ? saved[0] : Tensor();

    Tensor of_src;
    if (context->needs_input_grad(0)) {
      of_src = arg.defined() ? gradient_of_winners(grad, arg, grouping)
                             : gather_with(grad, grouping, {}, divisor);
    }
    Tensor of_start;
    if (context->saved_data["has_start"].toBool() && context->needs_input_grad(1)) {
      of_start = divisor.defined() ? divide_groups(grad, divisor, grouping.dim) : grad;
      of_start = arg.defined() ? zero_where(arg != grouping.rows, grad) : of_start;
    }
    return core::leading_gradients(segment_reduce, {of_src, of_start});
  }
};

struct SegmentGather : core::Function<SegmentGather> {
  static Tensor forward(AutogradContext* context, const Tensor& src, const PackedGrouping& packed,
                        int64_t dim, SymInt size, std::string_view op, const OptionalTensor& arg,
                        const OptionalTensor& divisor) {
    Tensor out = core::below<segment_gather>(src, packed, dim, size, op, arg, divisor);
    Grouping::of_groups(op, src, packed, dim, size)
        .save(context, {arg.value_or(Tensor()), divisor.value_or(Tensor())});
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [grouping, saved] = Grouping::restore(context);
    const Tensor& arg = saved[0];
    const Tensor& divisor = saved[1];
    Tensor grad = grads[0];
    if (arg.defined()) {
      grad = zero_where(gather(at::ones_like(arg, at::kByte), grouping, arg) == 0, grad);
    }
    const Tensor sum = reduce(grad, grouping).values;
    return core::leading_gradients(
        segment_gather, {divisor.defined() ? divide_groups(sum, divisor, grouping.dim) : sum});
  }
};

struct PlaceAtArg : core::Function<PlaceAtArg> {
  static Tensor forward(AutogradContext* context, const Tensor& src, const Tensor& arg, int64_t dim,
                        SymInt size, std::string_view op) {
    context->save_for_backward({arg});
    context->saved_data["dim"] = dim;
    return core::below<place_at_arg>(src, arg, dim, size, op);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor arg = context->get_saved_variables()[0];
    const int64_t dim = context->saved_data["dim"].toInt();
    const Tensor& grad = grads[0];
    const SymInt rows = grad.sym_size(dim);
    const Tensor taken = core::known_equal(rows, 0) ? grad.new_zeros_symint(arg.sym_sizes())
                                                    : grad.gather(dim, arg.clamp(0, rows - 1));
    return core::leading_gradients(place_at_arg, {zero_where((arg < 0) | (arg >= rows), taken)});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<segment_reduce, SegmentReduce>(
      library,
      "_segment_reduce(Tensor src, Tensor? start, Tensor?[] grouping, int dim, SymInt size, str "
      "op, "
      "str reduce, bool last_tie, Scalar? fill) -> (Tensor, Tensor)");
  core::define<segment_gather, SegmentGather>(
      library,
      "_segment_gather(Tensor src, Tensor?[] grouping, int dim, SymInt size, str op, Tensor? arg, "
      "Tensor? divisor) -> Tensor");
  core::define<place_at_arg, PlaceAtArg>(
      library, "_place_at_arg(Tensor src, Tensor arg, int dim, SymInt size, str op) -> Tensor");
}

}  // namespace

Reduced reduce(const Tensor& src, const Grouping& grouping, const ReduceSpec& spec) {
  // Sorted here, the groups also serve the backward pass. A traced call decides when it runs.
  const bool sorts = !grouping.indptr.defined() && !core::is_traced(src) &&
                     sorting_pays(src, grouping, parse_reduce(grouping.op, spec.reduce));
  auto [values, detail] = core::call<segment_reduce>(
      src, core::if_defined(spec.start), (sorts ? with_indptr(grouping) : grouping).pack(),
      grouping.dim, grouping.groups, grouping.op, spec.reduce, spec.last_tie, spec.fill);
  return {.values = std::move(values), .detail = std::move(detail)};
}

Tensor zero_where(const Tensor& mask, const Tensor& values) {
  return values.is_meta() ? values : at::where(mask, 0, values);
}

Tensor gather(const Tensor& src, const Grouping& grouping, const Tensor& arg) {
  return gather_with(src, grouping, arg, {});
}

}  // namespace offgrid::segment
