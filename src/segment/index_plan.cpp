#include <limits>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <c10/core/InferenceMode.h>

#include "offgrid/ops/groups.h"

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "segment/grouping.h"

namespace offgrid::segment {
namespace {

constexpr std::string_view kPlanOp = "IndexPlan";

Grouping checked_grouping(std::string_view op, const at::Tensor& index,
                          const core::OptionalSize& dim_size) {
  core::check_index(op, "index", index);
  core::check_one_dimensional(op, "index", index);
  return {.op = op,
          .rows = index.sym_numel(),
          .groups = count_groups(op, index, dim_size),
          .index = index};
}

// Narrow rows are gathered by index, so the plan keeps a copy that its maker cannot change.
Grouping sort_and_detach(const Grouping& unsorted) {
  Grouping sorted = with_indptr(unsorted);
  const bool fits = sorted.groups <= std::numeric_limits<int32_t>::max();
  sorted.index = sorted.index.to(fits ? at::kInt : at::kLong, /*non_blocking=*/false,
                                 /*copy=*/true, at::MemoryFormat::Contiguous);
  return sorted;
}

// The index keeps its dtype, which must not depend on a size that may be symbolic.
std::vector<at::Tensor> tensors_of_plan(const at::Tensor& index, core::OptionalSize dim_size) {
  constexpr std::string_view kOp = "index_plan";
  core::check_index(kOp, "index", index);
  if (!dim_size.has_value() && core::is_traced(index)) {
    dim_size = core::read_size(kOp, index, 2, "dim_size") - 1;  // the symbol is the indptr's length
  }
  const Grouping sorted = with_indptr(checked_grouping(kOp, index, dim_size));
  return {index.clone(at::MemoryFormat::Contiguous), sorted.indptr, sorted.order};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(library, "index_plan(Tensor index, SymInt? dim_size=None) -> Tensor[]",
                         tensors_of_plan);
}

}  // namespace

ops::IndexPlan plan_of_tensors(std::string_view op, at::TensorList tensors) {
  TORCH_CHECK(tensors.size() == 3, op, ": a plan is the 3 tensors of index_plan, but there are ",
              tensors.size());
  for (const at::Tensor& tensor : tensors) {
    core::check_index(op, "a tensor of the plan", tensor);
    core::check_one_dimensional(op, "a tensor of the plan", tensor);
  }
  return ops::IndexPlan(
      std::make_shared<const Grouping>(Grouping{.op = kPlanOp,
                                                .rows = tensors[0].sym_numel(),
                                                .groups = tensors[1].sym_numel() - 1,
                                                .index = tensors[0],
                                                .indptr = tensors[1],
                                                .order = tensors[2]}));
}

}  // namespace offgrid::segment

namespace offgrid::ops {

using segment::checked_grouping;
using segment::Grouping;
using segment::kPlanOp;
using segment::sort_and_detach;

// Both builders leave inference mode, whose tensors a later backward pass could not save.

IndexPlan::IndexPlan(const at::Tensor& index, std::optional<int64_t> dim_size) {
  const c10::InferenceMode normal_tensors(false);
  Grouping grouping = checked_grouping(kPlanOp, index, dim_size);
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
  return IndexPlan(std::make_shared<const Grouping>(
      sort_and_detach(checked_grouping(kPlanOp, index, dim_size))));
}

int64_t IndexPlan::rows() const { return core::fixed(grouping_->rows); }

int64_t IndexPlan::dim_size() const { return core::fixed(grouping_->groups); }

at::Device IndexPlan::device() const { return grouping_->indptr.device(); }

at::Tensor IndexPlan::indptr() const { return grouping_->indptr.clone(); }

std::optional<at::Tensor> IndexPlan::permutation() const {
  if (!grouping_->order.defined()) {
    return std::nullopt;
  }
  return grouping_->order.to(at::kLong).bitwise_and_(int64_t{0xffffffff});
}

}  // namespace offgrid::ops
