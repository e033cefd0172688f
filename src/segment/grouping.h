// Groups along one axis of a tensor, as the primitives of every family take them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

#include "core/sizes.h"
#include "segment/segments.h"

namespace torch::autograd {
struct AutogradContext;
}

namespace offgrid::segment {

// (index, indptr, order) as one `Tensor?[]` argument.
using PackedGrouping = c10::List<std::optional<at::Tensor>>;

// Any of the tensors may be undefined; Segments says what each means.
struct Grouping {
  std::string_view op;  // the public op, for messages
  int64_t dim = 0;
  SymInt rows = 0;
  SymInt groups = 0;
  at::Tensor index;
  at::Tensor indptr;
  at::Tensor order;  // int32, read as unsigned

  [[nodiscard]] PackedGrouping pack() const;

  // Checked views of a primitive's arguments. `values` has the rows, or the groups, along `dim`.
  static Grouping of_rows(std::string_view op, const at::Tensor& values,
                          const PackedGrouping& packed, int64_t dim, const SymInt& groups);
  static Grouping of_groups(std::string_view op, const at::Tensor& values,
                            const PackedGrouping& packed, int64_t dim, const SymInt& rows);

  // The shape of `values` with the rows, or the groups, along dim.
  [[nodiscard]] core::Sizes row_sizes(const at::Tensor& values) const;
  [[nodiscard]] core::Sizes group_sizes(const at::Tensor& values) const;

  // The product of the sizes after dim.
  [[nodiscard]] SymInt width(const at::Tensor& values) const;

  // For kernels over `values`, whose dense operands are `operands`. Points into this object.
  [[nodiscard]] Segments segments(const at::Tensor& values, at::TensorList operands) const;

  // Saves `tensors` and this grouping for a backward pass, which gets both back from `restore`.
  void save(torch::autograd::AutogradContext* context, std::vector<at::Tensor> tensors) const;
  static std::pair<Grouping, std::vector<at::Tensor>> restore(
      torch::autograd::AutogradContext* context);
};

// The same groups with an indptr, sorting the index if there is none.
Grouping with_indptr(Grouping grouping);

// Waits for the device.
bool is_sorted(const at::Tensor& index);

// The indptr of an index that must already be sorted.
at::Tensor indptr_of_sorted(std::string_view op, const at::Tensor& index, const SymInt& groups,
                            at::ScalarType dtype);

// Checks [batches, length] independent indices or indptrs, and joins them into one int64 list whose
// batch b is shifted by b * step.
at::Tensor join_batches(std::string_view op, const at::Tensor& values, const SymInt& step,
                        bool offsets, bool sorted);

// N for an index: `size` if it is given, else max(index) + 1.
SymInt count_groups(std::string_view op, const at::Tensor& index, const core::OptionalSize& size);

// An IndexPlan crosses the dispatcher as the list (index, indptr, order).
ops::IndexPlan plan_of_tensors(std::string_view op, at::TensorList tensors);

}  // namespace offgrid::segment
