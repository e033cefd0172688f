#include "scatter/statistics.h"

#include <algorithm>
#include <array>
#include <utility>

#include <ATen/Context.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "scatter/composed_gradients.h"
#include "scatter/kernels.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using segment::Grouping;
using segment::PackedGrouping;
using OptionalTensor = std::optional<Tensor>;

Statistic parse_statistic(std::string_view op, std::string_view name) {
  // In the order of the enumeration.
  constexpr std::array<std::string_view, 7> kNames{"mul",        "div",     "logsumexp",  "std",
                                                   "biased_std", "softmax", "log_softmax"};
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK(found != kNames.end(), op, ": unknown statistic '", name, "'");
  return static_cast<Statistic>(found - kNames.begin());
}

bool is_product(Statistic kind) {
  return kind == Statistic::kProduct || kind == Statistic::kQuotient;
}

bool is_softmax(Statistic kind) {
  return kind == Statistic::kSoftmax || kind == Statistic::kLogSoftmax;
}

bool is_deviation(Statistic kind) {
  return kind == Statistic::kStd || kind == Statistic::kBiasedStd;
}

// A softmax with atomics reads its rows three times, and its groups at random. That beats a sort
// while rows are narrow or few.
bool needs_sorting(const Tensor& src, const Grouping& grouping, Statistic kind) {
  if (!src.is_cuda() || core::is_traced(src) || !has_index_softmax(kind, src.element_size()) ||
      at::globalContext().deterministicAlgorithms()) {
    return true;
  }
  const int64_t width = core::fixed(grouping.width(src));
  return src.numel() > (2 << 20) &&
         (width >= 8 || core::fixed(grouping.groups) * width > (8 << 20));
}

struct Operands {
  Tensor src;
  Tensor start;
  Tensor result;
  Tensor grad;
};

// The forward pass, or the backward one if there is a grad.
Tensor compute(Grouping grouping, Statistic kind, const Operands& given,
               const std::optional<at::Scalar>& fill) {
  const std::string_view op = grouping.op;
  const Tensor& src = given.src;
  const bool is_backward = given.grad.defined();
  if (is_product(kind) && !is_backward) {
    core::check_arithmetic(op, "src", src);
  } else {
    core::check_floating(op, "src", src);
  }
  const core::Sizes result_sizes =
      is_softmax(kind) ? grouping.row_sizes(src) : grouping.group_sizes(src);
  if (given.start.defined()) {
    TORCH_CHECK(!is_softmax(kind) && !is_deviation(kind), op, ": this statistic takes no start");
    core::check_like(op, "out", given.start, result_sizes, "src", src);
  }
  if (is_backward) {
    core::check_like(op, "grad", given.grad, result_sizes, "src", src);
  }
  if (given.result.defined() ||
      (is_backward && (is_softmax(kind) || kind == Statistic::kQuotient))) {
    core::check_like(op, "result", given.result, result_sizes, "src", src);
  }

  core::Launch launch(op, src.device());
  Tensor out = core::allocate(is_backward ? src.sym_sizes() : core::SizesRef(result_sizes),
                              src.scalar_type(), src.device());
  if (!core::has_values(out)) {
    return out;
  }
  if (is_backward && given.grad.numel() == 0) {
    return out.zero_();
  }
  if (!grouping.indptr.defined() && needs_sorting(src, grouping, kind)) {
    grouping = segment::with_indptr(grouping);
  }
  const Operands dense{.src = src.contiguous(),
                       .start = core::dense(given.start),
                       .result = core::dense(given.result),
                       .grad = core::dense(given.grad)};
  const StatisticParams params{
      .segments = grouping.segments(src, {dense.src, dense.start, dense.result, dense.grad}),
      .dtype = core::kernel_dtype(src.scalar_type()),
      .statistic = kind,
      .fill = core::kernel_number(op, fill, is_product(kind) ? 1 : 0, src.scalar_type()),
      .src = core::input_data(dense.src),
      .start = core::input_data(dense.start),
      .result = core::input_data(dense.result),
      .grad = core::input_data(dense.grad),
      .out = core::output_data(out)};
  const bool may_go_by_index = is_backward && src.is_cuda() && grouping.order.defined() &&
                               has_index_softmax(kind, src.element_size());
  if (!grouping.indptr.defined() || may_go_by_index) {
    launch.on_cuda(IndexSoftmaxParams{params});
  } else if (is_product(kind)) {
    launch(ProductParams{params});
  } else if (is_deviation(kind)) {
    launch(DeviationParams{params});
  } else {
    launch(ExponentialParams{params});
  }
  return out;
}

Tensor segment_statistic(const Tensor& src, const OptionalTensor& start,
                         const PackedGrouping& packed, int64_t dim, SymInt size,
                         std::string_view op, std::string_view name,
                         const std::optional<at::Scalar>& fill) {
  return compute(Grouping::of_rows(op, src, packed, dim, size), parse_statistic(op, name),
                 {.src = src, .start = start.value_or(Tensor())}, fill);
}

// Softmax needs only its result, which the caller passes as `src` too.
Tensor segment_statistic_backward(const Tensor& grad, const Tensor& src,
                                  const OptionalTensor& start, const OptionalTensor& result,
                                  const PackedGrouping& packed, int64_t dim, SymInt size,
                                  std::string_view op, std::string_view name) {
  core::check_strided(op, "grad", grad);
  return compute(Grouping::of_rows(op, src, packed, dim, size), parse_statistic(op, name),
                 {.src = src,
                  .start = start.value_or(Tensor()),
                  .result = result.value_or(Tensor()),
                  .grad = grad},
                 std::nullopt);
}

struct SegmentStatistic : core::Function<SegmentStatistic> {
  static Tensor forward(AutogradContext* context, const Tensor& src, const OptionalTensor& start,
                        const PackedGrouping& packed, int64_t dim, SymInt size, std::string_view op,
                        std::string_view name, const std::optional<at::Scalar>& fill) {
    Tensor out = core::below<segment_statistic>(src, start, packed, dim, size, op, name, fill);
    const Statistic kind = parse_statistic(op, name);
    const bool needs_result = is_softmax(kind) || kind == Statistic::kQuotient;
    Grouping::of_rows(op, src, packed, dim, size)
        .save(context, {is_softmax(kind) ? out : src, start.value_or(Tensor()),
                        needs_result ? out : Tensor()});
    context->saved_data["name"] = name;
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [grouping, saved] = Grouping::restore(context);
    const std::string_view name = context->saved_data["name"].toStringView();
    const Backward pass{.grouping = grouping,
                        .statistic = parse_statistic(grouping.op, name),
                        .grad = grads[0],
                        .src = saved[0],
                        .start = saved[1],
                        .result = saved[2]};
    Tensor of_src;
    if (context->needs_input_grad(0)) {
      // Grad mode is on only if the gradient is itself to be differentiated.
      of_src = at::GradMode::is_enabled() ? composed_source_gradient(pass)
                                          : core::below<segment_statistic_backward>(
                                                pass.grad, pass.src, core::if_defined(pass.start),
                                                core::if_defined(pass.result), grouping.pack(),
                                                grouping.dim, grouping.groups, grouping.op, name);
    }
    const bool start_needs_grad = pass.start.defined() && context->needs_input_grad(1);
    return core::leading_gradients(
        segment_statistic, {of_src, start_needs_grad ? composed_start_gradient(pass) : Tensor()});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<segment_statistic, SegmentStatistic>(
      library,
      "_segment_statistic(Tensor src, Tensor? start, Tensor?[] grouping, int dim, SymInt size, "
      "str op, str name, Scalar? fill) -> Tensor");
  core::define<segment_statistic_backward>(
      library,
      "_segment_statistic_backward(Tensor grad, Tensor src, Tensor? start, Tensor? result, "
      "Tensor?[] grouping, int dim, SymInt size, str op, str name) -> Tensor");
}

}  // namespace

Tensor statistic(const Tensor& src, const Grouping& grouping, std::string_view name,
                 const Tensor& start, const std::optional<at::Scalar>& fill) {
  // Sorted here, the groups also serve the backward pass.
  const Statistic kind = parse_statistic(grouping.op, name);
  const bool sorts = !grouping.indptr.defined() && needs_sorting(src, grouping, kind);
  const Tensor out = core::call<segment_statistic>(
      src, core::if_defined(start), (sorts ? segment::with_indptr(grouping) : grouping).pack(),
      grouping.dim, grouping.groups, grouping.op, name, fill);
  // The backward pass of a quotient reads its result, which the caller may change in place.
  const bool is_saved = out.requires_grad() && kind == Statistic::kQuotient;
  return is_saved ? out.clone() : out;
}

}  // namespace offgrid::scatter
