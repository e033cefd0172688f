#include "scatter/grouped_axis.h"

#include <algorithm>
#include <ranges>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/launch.h"
#include "segment/primitives.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;

void check_size(const GroupedAxis::Request& request, std::string_view owner, std::string_view unit,
                const SymInt& has, const core::OptionalSize& wanted) {
  TORCH_CHECK(core::agree(has, wanted.value_or(has)), request.op, ": ", owner, " has ", has, " ",
              unit, ", but the other arguments call for ", wanted.value_or(has), " along dim ",
              request.dim);
}

}  // namespace

GroupedAxis::GroupedAxis(const Request& request, const Tensor& values, const ops::Groups& index)
    : sizes_(values.sym_sizes()), dim_(request.dim), grouping_{.op = request.op} {
  if (const auto& plan = index.plan(); plan.has_value()) {
    use_plan(request, values, *plan);
  } else if (const auto& indptr = index.indptr(); indptr.has_value()) {
    use_indptr(request, values, *indptr);
  } else {
    use_index(request, values, index.index());
  }
  arrange_axes(values);
  grouping_.dim = axes_.empty() ? dim_ : 1;
  grouping_.rows = batches_ * rows_;
  grouping_.groups = batches_ * (groups_ + gap_groups_);
}

void GroupedAxis::use_plan(const Request& request, const Tensor& values,
                           const ops::IndexPlan& plan) {
  grouping_ = plan.grouping();
  grouping_.op = request.op;
  core::check_same_device(request.op, "the plan", grouping_.indptr, "src", values);
  check_size(request, "the plan", "rows", grouping_.rows, request.rows);
  check_size(request, "the plan", "groups", grouping_.groups, request.groups);
  core::keep_for_current_stream({grouping_.index, grouping_.indptr, grouping_.order});
  rows_ = grouping_.rows;
  groups_ = grouping_.groups;
}

void GroupedAxis::use_index(const Request& request, const Tensor& values, const Tensor& index) {
  const std::string_view op = request.op;
  core::check_index(op, "index", index);
  core::check_same_device(op, "index", index, "src", values);
  Tensor keys = split_batches("index", index);
  rows_ = request.rows.value_or(keys.sym_size(-1));
  if (core::known_equal(keys.sym_size(-1), 1)) {
    keys = keys.dim() == 1 ? keys.expand_symint({rows_}) : keys.expand_symint({batches_, rows_});
  }
  TORCH_CHECK(core::agree(keys.sym_size(-1), rows_), op, ": index of shape ", index.sym_sizes(),
              " has ", keys.sym_size(-1), " entries along dim ", dim_, ", but src of shape ",
              values.sym_sizes(), " needs ", rows_);
  if (!request.shows_groups && !request.groups.has_value() && core::is_traced(keys) &&
      !keys.is_meta()) {
    // A tracer cannot follow a size from the data that no result has. So each group is numbered
    // anew, by the rows that sort before it.
    const Tensor dense = keys.contiguous();
    keys = at::where(dense < 0, -1, at::searchsorted(std::get<0>(dense.sort(-1)), dense));
    groups_ = rows_;
  } else {
    groups_ = segment::count_groups(op, keys, request.groups);
  }
  if (keys.dim() == 2) {
    keys = segment::join_batches(op, keys, groups_, /*offsets=*/false, request.sorted);
  }
  if (request.sorted) {
    grouping_.indptr = segment::indptr_of_sorted(op, keys, batches_ * groups_, at::kLong);
  } else {
    grouping_.index = keys.contiguous();
  }
}

void GroupedAxis::use_indptr(const Request& request, const Tensor& values, const Tensor& indptr) {
  const std::string_view op = request.op;
  core::check_index(op, "indptr", indptr);
  core::check_same_device(op, "indptr", indptr, "src", values);
  const bool is_empty = indptr.dim() > 0 && core::known_equal(indptr.sym_size(-1), 0);
  TORCH_CHECK(indptr.dim() > 0 && (!is_empty || core::agree(values.sym_numel(), 0)), op,
              ": indptr must have at least one offset along its last axis, but has shape ",
              indptr.sym_sizes());
  // With nothing to reduce, no offsets stand for no groups, as one offset does.
  const Tensor offsets =
      split_batches("indptr", is_empty ? at::constant_pad_nd(indptr, {0, 1}) : indptr);
  groups_ = offsets.sym_size(-1) - 1;
  check_size(request, "indptr", "groups", groups_, request.groups);
  rows_ = request.rows.has_value() ? *request.rows
                                   : core::read_size(op, offsets.select(-1, -1), 0, "output_size");
  rows_ = core::known_above(0, rows_) ? SymInt(0) : rows_;  // the kernel reports such an offset
  if (offsets.dim() == 1) {
    grouping_.indptr = offsets.contiguous();
    return;
  }
  gap_groups_ = 1;
  const Tensor joined = segment::join_batches(op, offsets, rows_, /*offsets=*/true, true);
  grouping_.indptr = at::cat({joined, joined.new_ones({1}) * (batches_ * rows_)});
}

// Returns [length], or [batches, length] if the keys vary along other axes than dim.
Tensor GroupedAxis::split_batches(std::string_view name, const Tensor& keys) {
  if (keys.dim() == 1) {
    return keys;
  }
  const auto rank = static_cast<int64_t>(sizes_.size());
  bool broadcasts = keys.dim() <= rank;
  at::DimVector repeated_axes;
  for (int64_t axis = 0; broadcasts && axis < keys.dim(); ++axis) {
    if (axis == dim_) {
      continue;
    }
    const bool is_single = core::known_equal(keys.sym_size(axis), 1);
    broadcasts = is_single || core::agree(keys.sym_size(axis), sizes_[axis]);
    const bool repeats = is_single || (core::known_equal(keys.sym_stride(axis), 0) &&
                                       !core::known_equal(keys.sym_size(axis), 0));
    (repeats ? repeated_axes : batch_axes_).push_back(axis);
    batches_ *= repeats ? SymInt(1) : keys.sym_size(axis);
  }
  TORCH_CHECK(broadcasts, grouping_.op, ": ", name, " of shape ", keys.sym_sizes(),
              " does not broadcast to src of shape ", core::SizesRef(sizes_),
              " (their leading axes are aligned)");
  Tensor kept = dim_ < keys.dim() ? keys.movedim(dim_, -1) : keys.unsqueeze(-1);
  for (const int64_t axis : std::views::reverse(repeated_axes)) {
    kept = kept.select(axis > dim_ ? axis - 1 : axis, 0);
  }
  return batch_axes_.empty() ? kept : kept.reshape_symint({batches_, kept.sym_size(-1)});
}

void GroupedAxis::arrange_axes(const Tensor& values) {
  at::DimVector leading;
  at::DimVector trailing;
  for (int64_t axis = 0; axis < values.dim(); ++axis) {
    if (axis != dim_ && std::ranges::find(batch_axes_, axis) == batch_axes_.end()) {
      (axis < dim_ ? leading : trailing).push_back(axis);
      (axis < dim_ ? slices_ : width_) *= sizes_[axis];
    }
  }
  // A task takes one slice, so many tiny slices go faster as columns, even after the transposes.
  constexpr int64_t kManySlices = 256;
  constexpr int64_t kTinySlice = 1024;
  const bool transposes = core::known_above(slices_, kManySlices) &&
                          core::known_above(kTinySlice, batches_ * rows_.max(groups_) * width_);
  if (transposes) {
    trailing.insert(trailing.begin(), leading.begin(), leading.end());
    leading.clear();
    width_ *= std::exchange(slices_, 1);
  }
  if (transposes || !batch_axes_.empty()) {
    axes_ = leading;
    axes_.append(batch_axes_);
    axes_.push_back(dim_);
    axes_.append(trailing);
  }
}

core::Sizes GroupedAxis::sizes_with(const SymInt& length) const {
  core::Sizes sizes = sizes_;
  sizes[dim_] = length;
  return sizes;
}

// To [slices, batches, length, width].
Tensor GroupedAxis::to_batches(const Tensor& tensor) const {
  return tensor.permute(axes_).reshape_symint({slices_, batches_, tensor.sym_size(dim_), width_});
}

Tensor GroupedAxis::from_batches(const Tensor& batched) const {
  const core::Sizes sizes = sizes_with(batched.sym_size(2));
  core::Sizes permuted;
  at::DimVector inverse(axes_.size());
  for (const int64_t axis : axes_) {
    inverse[axis] = static_cast<int64_t>(permuted.size());
    permuted.push_back(sizes[axis]);
  }
  return batched.reshape_symint(permuted).permute(inverse).contiguous();
}

// Each batch's first row, shaped [batches, 1, 1].
Tensor GroupedAxis::first_rows(const Tensor& like) const {
  return (at::arange(batches_, like.options()) * rows_).view_symint({batches_, 1, 1});
}

Tensor GroupedAxis::rows_in(const Tensor& tensor) const {
  return axes_.empty() ? tensor : to_batches(tensor).flatten(1, 2);
}

Tensor GroupedAxis::with_ones_in_gaps(const Tensor& rows) const {
  if (gap_groups_ == 0 || axes_.empty()) {
    return rows;
  }
  const Tensor is_real =
      at::ones_symint({1, batches_, groups_, 1}, rows.options().dtype(at::kByte));
  const Tensor is_member = segment::gather(
      at::constant_pad_nd(is_real, {0, 0, 0, gap_groups_}).flatten(1, 2), grouping_);
  return rows.is_meta() ? rows : rows.masked_fill(is_member == 0, 1);
}

Tensor GroupedAxis::groups_in(const Tensor& tensor) const {
  if (axes_.empty()) {
    return tensor;
  }
  const Tensor batched = to_batches(tensor);
  return (gap_groups_ > 0 ? at::constant_pad_nd(batched, {0, 0, 0, gap_groups_}) : batched)
      .flatten(1, 2);
}

// A position outside its own batch lands on a row of another batch's group, and so names no member.
Tensor GroupedAxis::arg_in(const Tensor& arg) const {
  return axes_.empty() ? arg : groups_in(from_batches(to_batches(arg) + first_rows(arg)));
}

Tensor GroupedAxis::rows_out(const Tensor& tensor) const {
  return axes_.empty() ? tensor : from_batches(tensor.unflatten_symint(1, {batches_, rows_}));
}

Tensor GroupedAxis::groups_out(const Tensor& tensor) const {
  if (axes_.empty()) {
    return tensor;
  }
  return from_batches(
      tensor.unflatten_symint(1, {batches_, groups_ + gap_groups_}).narrow_symint(2, 0, groups_));
}

// "No member" is the joined row count, which is at least rows_ past any batch's first row.
Tensor GroupedAxis::arg_out(const Tensor& arg) const {
  if (axes_.empty()) {
    return arg;
  }
  const Tensor batched = arg.unflatten_symint(1, {batches_, groups_ + gap_groups_});
  return groups_out((batched - first_rows(arg)).clamp_max_(rows_).flatten(1, 2));
}

}  // namespace offgrid::scatter
