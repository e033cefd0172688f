#include <limits>
#include <memory>
#include <string_view>
#include <utility>

#include <c10/core/InferenceMode.h>

#include "offgrid/ops/groups.h"

#include "core/checks.h"
#include "core/launch.h"
#include "segment/grouping.h"

namespace offgrid::ops {
namespace {

using segment::Grouping;

constexpr std::string_view kPlanOp = "IndexPlan";

Grouping checked_grouping(const at::Tensor& index, std::optional<int64_t> dim_size) {
  core::check_index(kPlanOp, "index", index);
  core::check_one_dimensional(kPlanOp, "index", index);
  return {.op = kPlanOp,
          .rows = index.numel(),
          .groups = segment::count_groups(kPlanOp, index, dim_size),
          .index = index};
}

// Narrow rows are gathered by index, so the plan keeps a copy that its maker cannot change.
Grouping sort_and_detach(const Grouping& unsorted) {
  Grouping sorted = segment::with_indptr(unsorted);
  const bool fits = sorted.groups <= std::numeric_limits<int32_t>::max();
  sorted.index = sorted.index.to(fits ? at::kInt : at::kLong, /*non_blocking=*/false,
                                 /*copy=*/true, at::MemoryFormat::Contiguous);
  return sorted;
}

}  // namespace

// Both builders leave inference mode, whose tensors a later backward pass could not save.

IndexPlan::IndexPlan(const at::Tensor& index, std::optional<int64_t> dim_size) {
  const c10::InferenceMode normal_tensors(false);
  Grouping grouping = checked_grouping(index, dim_size);
  if (segment::is_sorted(index)) {
    grouping.indptr = segment::indptr_of_sorted(kPlanOp, index, grouping.groups, at::kLong);
    grouping.index = at::Tensor();
  } else {
    grouping = sort_and_detach(grouping);
  }
  core::finish_work(index.device());
  grouping_ = std::make_shared<const Grouping>(std::move(grouping));
}

IndexPlan IndexPlan::enqueue(const at::Tensor& index, int64_t dim_size) {
  const c10::InferenceMode normal_tensors(false);
  return IndexPlan(
      std::make_shared<const Grouping>(sort_and_detach(checked_grouping(index, dim_size))));
}

int64_t IndexPlan::rows() const { return grouping_->rows; }

int64_t IndexPlan::dim_size() const { return grouping_->groups; }

at::Device IndexPlan::device() const { return grouping_->indptr.device(); }

at::Tensor IndexPlan::indptr() const { return grouping_->indptr.clone(); }

std::optional<at::Tensor> IndexPlan::permutation() const {
  if (!grouping_->order.defined()) {
    return std::nullopt;
  }
  return grouping_->order.to(at::kLong).bitwise_and_(int64_t{0xffffffff});
}

}  // namespace offgrid::ops
