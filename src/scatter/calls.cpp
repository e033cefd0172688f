#include "scatter/calls.h"

#include <ATen/autocast_mode.h>

#include "core/checks.h"
#include "scatter/grouped_axis.h"
#include "scatter/statistics.h"
#include "segment/primitives.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;

bool has_arg(std::string_view name) { return name == "min" || name == "max"; }

bool is_primitive(std::string_view name) {
  return name == "sum" || name == "mean" || has_arg(name);
}

int64_t grouped_dim(const Call& call) {
  if (call.style == Style::kScatter) {
    if (const auto& indptr = call.index.indptr(); indptr.has_value()) {
      core::check_one_dimensional(call.op, "indptr", *indptr);
    }
    return core::checked_dim(call.op, call.dim, call.src);
  }
  if (call.index.plan().has_value()) {
    return core::checked_dim(call.op, 0, call.src);
  }
  const std::string_view name = call.index.indptr().has_value() ? "indptr" : "index";
  const Tensor keys = call.index.indptr().value_or(call.index.index());
  core::check_index(call.op, name, keys);
  TORCH_CHECK(keys.dim() >= 1 && keys.dim() <= call.src.dim(), call.op, ": ", name,
              " must have between 1 and ", call.src.dim(), " axes, like src, but has shape ",
              keys.sym_sizes());
  return keys.dim() - 1;
}

// The result's size along `dim`, if the caller has told it.
core::OptionalSize told_size(const Call& call, int64_t dim, std::string_view size_name) {
  core::check_not_negative(call.op, size_name, call.size.value_or(0));
  if (!call.out.defined()) {
    return call.size;
  }
  const Tensor& out = call.out;
  core::check_strided(call.op, "out", out);
  TORCH_CHECK(out.dim() == call.src.dim(), call.op, ": out must have ", call.src.dim(),
              " axes like src, but has shape ", out.sym_sizes());
  TORCH_CHECK(!call.size.has_value() || core::agree(out.sym_size(dim), *call.size), call.op, ": ",
              size_name, " is ", call.size.value_or(0), ", but out has size ", out.sym_size(dim),
              " along dim ", dim);
  return out.sym_size(dim);
}

// Ops keep src's dtype under autocast. But there the caller cannot know what it will be, so an
// `out` of another floating type decides.
Tensor checked_source(const Call& call) {
  core::check_numeric(call.op, "src", call.src);
  const at::DeviceType device = call.src.device().type();
  const bool follows_out =
      call.out.defined() && call.out.is_floating_point() && call.src.is_floating_point() &&
      at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
  return follows_out ? call.src.to(call.out.scalar_type()) : call.src;
}

GroupedAxis axis_of_rows(const Call& call, bool shows_groups) {
  const int64_t dim = grouped_dim(call);
  return {{.op = call.op,
           .dim = dim,
           .rows = call.src.sym_size(dim),
           .groups = told_size(call, dim, "dim_size"),
           .sorted = call.style != Style::kScatter,
           .shows_groups = shows_groups},
          call.src,
          call.index};
}

Tensor deliver(const Call& call, const Tensor& result) {
  if (call.out.defined()) {
    call.out.copy_(result);
  }
  return call.out.defined() && call.returns_out ? call.out : result;
}

// The narrow integers have no kernels of their own: wrapping at the end gives the same results.
Tensor widen_integers(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.element_size() >= 4 ? tensor : tensor.to(at::kInt);
}

// A plan's order reads narrow rows at random, which is slower than going by its index once they
// exceed the cache. But a plan's results repeat, so only an exact reduction may do that.
segment::Grouping fastest_grouping(const Tensor& rows, segment::Grouping grouping,
                                   std::string_view name) {
  const bool is_exact = has_arg(name) || !rows.is_floating_point();
  if (is_exact && grouping.index.defined() && grouping.order.defined() && !core::is_traced(rows) &&
      core::known_above(8, grouping.width(rows)) &&
      core::known_above(rows.sym_numel() * rows.element_size(),
                        rows.is_cuda() ? 32 << 20 : 1 << 20)) {
    grouping.indptr = grouping.order = Tensor();
  }
  return grouping;
}

}  // namespace

Call unsorted(std::string_view op, const Tensor& src, const ops::Groups& index, int64_t dim,
              const std::optional<Tensor>& out, const core::OptionalSize& size) {
  return {.op = op,
          .style = Style::kScatter,
          .src = src,
          .index = index,
          .dim = dim,
          .out = out.value_or(Tensor()),
          .size = size};
}

Call coo(std::string_view op, const Tensor& src, const ops::Groups& index,
         const std::optional<Tensor>& out, const core::OptionalSize& size) {
  return {.op = op,
          .style = Style::kCoo,
          .src = src,
          .index = index,
          .out = out.value_or(Tensor()),
          .size = size};
}

Call csr(std::string_view op, const Tensor& src, const Tensor& indptr,
         const std::optional<Tensor>& out, const core::OptionalSize& size) {
  return {.op = op,
          .style = Style::kCsr,
          .src = src,
          .index = ops::Groups::from_indptr(indptr),
          .out = out.value_or(Tensor()),
          .size = size};
}

std::string_view checked_reduce(std::string_view op, std::string_view reduce) {
  TORCH_CHECK(is_primitive(reduce) || reduce == "add" || reduce == "mul" || reduce == "div", op,
              ": reduce must be sum, add, mean, mul, div, min or max, but is '", reduce, "'");
  return reduce == "add" ? "sum" : reduce;
}

std::tuple<Tensor, Tensor> reduce_with_arg(const Call& call, std::string_view name,
                                           const ops::ReduceOptions& options) {
  const Tensor src = checked_source(call);
  if (!is_primitive(name) && name != "mul" && name != "div") {
    core::check_floating(call.op, "src", src);
  }
  if (options.fill.has_value() && !src.is_floating_point()) {
    core::check_fits(call.op, "fill", *options.fill, src.scalar_type());
  }
  const GroupedAxis axis = axis_of_rows(call, /*shows_groups=*/true);
  Tensor start;
  if (call.out.defined()) {
    core::check_like(call.op, "out", call.out, axis.group_sizes(), "src", src);
    if (call.style != Style::kCsr) {
      // A statistic's backward reads the old value, which `deliver` overwrites.
      start = axis.groups_in(widen_integers(is_primitive(name) ? call.out : call.out.clone()));
    }
  }

  const Tensor rows = axis.rows_in(widen_integers(src));
  const segment::Reduced reduced =
      is_primitive(name)
          ? segment::reduce(rows, fastest_grouping(rows, axis.grouping(), name),
                            {.reduce = name,
                             .start = start,
                             .last_tie = options.tie == ops::Tie::kLast,
                             .fill = options.fill})
          : segment::Reduced{.values = statistic(axis.with_ones_in_gaps(rows), axis.grouping(),
                                                 name, start, options.fill)};
  const Tensor values = axis.groups_out(reduced.values);
  return {deliver(call, values.dtype() == src.dtype() ? values : values.to(src.scalar_type())),
          has_arg(name) ? axis.arg_out(reduced.detail) : Tensor()};
}

Tensor reduce(const Call& call, std::string_view name, const ops::ReduceOptions& options) {
  return std::get<0>(reduce_with_arg(call, name, options));
}

Tensor normalize(const Call& call, std::string_view name) {
  core::check_floating(call.op, "src", call.src);
  const GroupedAxis axis = axis_of_rows(call, /*shows_groups=*/false);
  return axis.rows_out(statistic(axis.rows_in(call.src), axis.grouping(), name));
}

Tensor gather(const Call& call, const std::optional<Tensor>& arg) {
  const Tensor src = checked_source(call);
  const int64_t dim = grouped_dim(call);
  const GroupedAxis axis({.op = call.op,
                          .dim = dim,
                          .rows = told_size(call, dim, "output_size"),
                          .groups = src.sym_size(dim),
                          .sorted = call.style != Style::kScatter},
                         src, call.index);
  if (call.out.defined()) {
    core::check_like(call.op, "out", call.out, axis.row_sizes(), "src", src);
  }
  if (arg.has_value()) {
    core::check_arg(call.op, *arg, src);
  }
  return deliver(call,
                 axis.rows_out(segment::gather(axis.groups_in(src), axis.grouping(),
                                               arg.has_value() ? axis.arg_in(*arg) : Tensor())));
}

}  // namespace offgrid::scatter
