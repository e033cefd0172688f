#include "scatter/grouped_axis.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/launch.h"
#include "segment/primitives.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;

void check_size(const GroupedAxis::Request& request, std::string_view owner, std::string_view unit,
                int64_t has, std::optional<int64_t> wanted) {
  TORCH_CHECK(has == wanted.value_or(has), request.op, ": ", owner, " has ", has, " ", unit,
              ", but the other arguments call for ", wanted.value_or(has), " along dim ",
              request.dim);
}

}  // namespace

GroupedAxis::GroupedAxis(const Request& request, const Tensor& values, const ops::Groups& index)
    : sizes_(values.sizes()), dim_(request.dim), grouping_{.op = request.op} {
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
  check_size(request, "the plan", "rows", plan.rows(), request.rows);
  check_size(request, "the plan", "groups", plan.dim_size(), request.groups);
  core::keep_for_current_stream({grouping_.index, grouping_.indptr, grouping_.order});
  rows_ = plan.rows();
  groups_ = plan.dim_size();
}

void GroupedAxis::use_index(const Request& request, const Tensor& values, const Tensor& index) {
  const std::string_view op = request.op;
  core::check_index(op, "index", index);
  core::check_same_device(op, "index", index, "src", values);
  Tensor keys = split_batches("index", index);
  rows_ = request.rows.value_or(keys.size(-1));
  if (keys.size(-1) != rows_) {
    TORCH_CHECK(keys.size(-1) == 1, op, ": index of shape ", index.sizes(), " has ", keys.size(-1),
                " entries along dim ", dim_, ", but src of shape ", values.sizes(), " needs ",
                rows_);
    keys = keys.dim() == 1 ? keys.expand({rows_}) : keys.expand({batches_, rows_});
  }
  groups_ = segment::count_groups(op, keys, request.groups);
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
  TORCH_CHECK(indptr.dim() > 0 && (indptr.size(-1) > 0 || values.numel() == 0), op,
              ": indptr must have at least one offset along its last axis, but has shape ",
              indptr.sizes());
  // With nothing to reduce, no offsets stand for no groups, as one offset does.
  const Tensor offsets =
      split_batches("indptr", indptr.size(-1) > 0 ? indptr : at::constant_pad_nd(indptr, {0, 1}));
  groups_ = offsets.size(-1) - 1;
  check_size(request, "indptr", "groups", groups_, request.groups);
  rows_ = request.rows.has_value()
              ? *request.rows
              : std::max<int64_t>(core::read_largest(op, offsets.select(-1, -1), "output_size"), 0);
  if (offsets.dim() == 1) {
    grouping_.indptr = offsets.contiguous();
    return;
  }
  gap_groups_ = 1;
  const Tensor joined = segment::join_batches(op, offsets, rows_, /*offsets=*/true, true);
  grouping_.indptr = at::constant_pad_nd(joined, {0, 1}, batches_ * rows_);
}

// Returns [length], or [batches, length] if the keys vary along other axes than dim.
Tensor GroupedAxis::split_batches(std::string_view name, const Tensor& keys) {
  if (keys.dim() == 1) {
    return keys;
  }
  const auto rank = static_cast<int64_t>(sizes_.size());
  bool broadcasts = keys.dim() <= rank;
  at::DimVector kept_sizes;
  at::DimVector kept_strides;
  for (int64_t axis = 0; broadcasts && axis < keys.dim(); ++axis) {
    if (axis == dim_ || keys.size(axis) == 1) {
      continue;
    }
    broadcasts = keys.size(axis) == sizes_[axis];
    if (keys.stride(axis) != 0 || keys.size(axis) == 0) {
      batch_axes_.push_back(axis);
      kept_sizes.push_back(keys.size(axis));
      kept_strides.push_back(keys.stride(axis));
    }
  }
  TORCH_CHECK(broadcasts, grouping_.op, ": ", name, " of shape ", keys.sizes(),
              " does not broadcast to src of shape ", at::IntArrayRef(sizes_),
              " (their leading axes are aligned)");
  batches_ = c10::multiply_integers(kept_sizes);
  const int64_t length = dim_ < keys.dim() ? keys.size(dim_) : 1;
  kept_sizes.push_back(length);
  kept_strides.push_back(dim_ < keys.dim() ? keys.stride(dim_) : 0);
  const Tensor kept = keys.as_strided(kept_sizes, kept_strides);
  return batch_axes_.empty() ? kept : kept.reshape({batches_, length});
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
  const bool transposes =
      slices_ > kManySlices && batches_ * std::max(rows_, groups_) * width_ < kTinySlice;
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

at::DimVector GroupedAxis::sizes_with(int64_t length) const {
  at::DimVector sizes = sizes_;
  sizes[dim_] = length;
  return sizes;
}

// To [slices, batches, length, width].
Tensor GroupedAxis::to_batches(const Tensor& tensor) const {
  return tensor.permute(axes_).reshape({slices_, batches_, tensor.size(dim_), width_});
}

Tensor GroupedAxis::from_batches(const Tensor& batched) const {
  const at::DimVector sizes = sizes_with(batched.size(2));
  at::DimVector permuted;
  at::DimVector inverse(axes_.size());
  for (const int64_t axis : axes_) {
    inverse[axis] = static_cast<int64_t>(permuted.size());
    permuted.push_back(sizes[axis]);
  }
  return batched.reshape(permuted).permute(inverse).contiguous();
}

// Each batch's first row, shaped [batches, 1, 1].
Tensor GroupedAxis::first_rows(const Tensor& like) const {
  return (at::arange(batches_, like.options()) * rows_).view({batches_, 1, 1});
}

Tensor GroupedAxis::rows_in(const Tensor& tensor) const {
  return axes_.empty() ? tensor : to_batches(tensor).flatten(1, 2);
}

Tensor GroupedAxis::with_ones_in_gaps(const Tensor& rows) const {
  if (gap_groups_ == 0 || axes_.empty()) {
    return rows;
  }
  const Tensor is_real = at::ones({1, batches_, groups_, 1}, rows.options().dtype(at::kByte));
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
  return axes_.empty() ? tensor : from_batches(tensor.unflatten(1, {batches_, rows_}));
}

Tensor GroupedAxis::groups_out(const Tensor& tensor) const {
  if (axes_.empty()) {
    return tensor;
  }
  return from_batches(tensor.unflatten(1, {batches_, groups_ + gap_groups_}).narrow(2, 0, groups_));
}

// "No member" is the joined row count, which is at least rows_ past any batch's first row.
Tensor GroupedAxis::arg_out(const Tensor& arg) const {
  if (axes_.empty()) {
    return arg;
  }
  const Tensor batched = arg.unflatten(1, {batches_, groups_ + gap_groups_});
  return groups_out((batched - first_rows(arg)).clamp_max_(rows_).flatten(1, 2));
}

}  // namespace offgrid::scatter
