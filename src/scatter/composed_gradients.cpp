#include "scatter/composed_gradients.h"

#include <limits>

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>

#include "core/op.h"
#include "scatter/statistics.h"
#include "segment/primitives.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;
using segment::gather;
using segment::Grouping;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// Passes `value` on, and throws when differentiated once `depth` has run out. `witness` puts it on
// every path to the tensor whose derivatives are limited.
struct LimitedDerivative : core::Function<LimitedDerivative> {
  static Tensor forward(core::AutogradContext* context, const Tensor& value, const Tensor& witness,
                        int64_t depth) {
    context->save_for_backward({witness});
    context->saved_data["depth"] = depth;
    return value.clone();
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const int64_t depth = context->saved_data["depth"].toInt();
    TORCH_CHECK_NOT_IMPLEMENTED(depth > 0, "scatter_mul: third derivatives are not offered");
    return {apply(grads[0], context->get_saved_variables()[0], depth - 1), Tensor(), Tensor()};
  }
};

// Each row gets the sum of its group.
Tensor spread_sum(const Tensor& rows, const Grouping& grouping) {
  return gather(segment::reduce(rows, grouping).values, grouping);
}

// float64 keeps products of many float32 members in range.
Backward widened(Backward pass) {
  const at::ScalarType wide = pass.statistic == Statistic::kProduct
                                  ? at::kDouble
                                  : at::toOpMathType(pass.src.scalar_type());
  for (Tensor* tensor : {&pass.grad, &pass.src, &pass.start, &pass.result}) {
    *tensor = tensor->defined() ? tensor->to(wide) : *tensor;
  }
  return pass;
}

// A lone zero among the other members stays in the formula as a factor, since the product still
// depends on it. Two of them flatten the first derivative too, but not the next.
Tensor product_of_others(const Tensor& x, const Grouping& grouping) {
  const Tensor is_zero = x == 0;
  const Tensor nonzero = at::where(is_zero, 1, x);
  const Tensor zero = at::where(is_zero, x, 0);
  const Tensor zero_count = is_zero.to(at::kLong);
  const Tensor other_zeros = spread_sum(zero_count, grouping) - zero_count;
  const Tensor zero_factor = at::where(other_zeros == 1, spread_sum(zero, grouping) - zero,
                                       (other_zeros == 0).to(x.dtype()));
  const Tensor others = gather(statistic(nonzero, grouping, "mul"), grouping) / nonzero;
  return LimitedDerivative::apply(others * zero_factor, x, int64_t{1});
}

// The logsumexp to subtract from the members; 0 where they are all -inf, so that they weigh 0.
Tensor finite_logsumexp(const Backward& pass) {
  const Tensor total = statistic(pass.src, pass.grouping, "logsumexp", pass.start);
  return segment::zero_where(total == kMinusInfinity, total);
}

Tensor deviation_gradient(const Backward& pass) {
  const Grouping& grouping = pass.grouping;
  const bool unbiased = pass.statistic == Statistic::kStd;
  const Tensor count = segment::reduce(at::ones_like(pass.src), grouping).values;
  const Tensor deviation = statistic(pass.src, grouping, unbiased ? "std" : "biased_std");
  const Tensor is_flat = deviation == 0;
  const Tensor divisor =
      (count - (unbiased ? 1 : 0)).clamp_min(1) * at::where(is_flat, 1, deviation);
  const Tensor mean = segment::reduce(pass.src, grouping, {.reduce = "mean"}).values;
  return (pass.src - gather(mean, grouping)) *
         gather(at::where(is_flat, 0, pass.grad / divisor), grouping);
}

Tensor source_gradient(const Backward& pass) {
  const auto& [grouping, kind, grad, src, start, result] = pass;
  switch (kind) {
    case Statistic::kProduct:
      return gather(start.defined() ? grad * start : grad, grouping) *
             product_of_others(src, grouping);
    case Statistic::kQuotient:
      return gather(-grad * result, grouping) / src;
    case Statistic::kLogSumExp:
      return gather(grad, grouping) * (src - gather(finite_logsumexp(pass), grouping)).exp();
    case Statistic::kSoftmax:
      return result * (grad - spread_sum(grad * result, grouping));
    case Statistic::kLogSoftmax: {
      const Tensor is_live = spread_sum((result != kMinusInfinity).to(at::kLong), grouping) > 0;
      return at::where(is_live, grad - result.exp() * spread_sum(grad, grouping), 0);
    }
    default:
      return deviation_gradient(pass);
  }
}

}  // namespace

Tensor composed_source_gradient(const Backward& pass) {
  Backward wide = widened(pass);
  if (pass.grouping.index.defined() || pass.src.is_meta()) {
    return source_gradient(wide).to(pass.src.scalar_type());
  }
  // An indptr may leave rows outside all groups. They can hold anything, and get 0.
  const Tensor everywhere =
      at::ones_symint(pass.grouping.group_sizes(pass.src), pass.src.options().dtype(at::kByte));
  const Tensor is_outside = gather(everywhere, pass.grouping) == 0;
  wide.src = wide.src.masked_fill(is_outside, 1);
  return source_gradient(wide).masked_fill(is_outside, 0).to(pass.src.scalar_type());
}

Tensor composed_start_gradient(const Backward& pass) {
  if (pass.statistic != Statistic::kLogSumExp) {
    return statistic(pass.src, pass.grouping, pass.statistic == Statistic::kProduct ? "mul" : "div",
                     pass.grad);
  }
  const Backward wide = widened(pass);
  return (wide.grad * (wide.start - finite_logsumexp(wide)).exp()).to(pass.src.scalar_type());
}

}  // namespace offgrid::scatter
