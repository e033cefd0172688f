// Brings any broadcast index to the form that the primitives take: one 1-D grouping along one axis.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

#include "segment/grouping.h"

namespace offgrid::scatter {

// Where an index varies along other axes too, those become batches: independent problems laid end
// to end along the grouped axis. Axes along which it is only broadcast are never materialised. In
// the usual case, an index that varies along `dim` alone, tensors pass through untouched.
class GroupedAxis {
 public:
  struct Request {
    std::string_view op;
    int64_t dim;                // counted from the front
    core::OptionalSize rows;    // if absent, read from the index or indptr
    core::OptionalSize groups;  // likewise
    bool sorted;                // an index tensor must be non-decreasing
    bool shows_groups = true;   // else the caller's tensors all have rows along dim
  };

  // `values` gives the device, and the sizes of the other axes.
  GroupedAxis(const Request& request, const at::Tensor& values, const ops::Groups& index);

  [[nodiscard]] const segment::Grouping& grouping() const { return grouping_; }

  // The caller's shapes with rows, or groups, along dim.
  [[nodiscard]] core::Sizes row_sizes() const { return sizes_with(rows_); }
  [[nodiscard]] core::Sizes group_sizes() const { return sizes_with(groups_); }

  // From the caller's form to the primitives', and back. All are differentiable.
  [[nodiscard]] at::Tensor rows_in(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor groups_in(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor arg_in(const at::Tensor& arg) const;
  [[nodiscard]] at::Tensor rows_out(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor groups_out(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor arg_out(const at::Tensor& arg) const;

  // Takes rows_in's result. The rows between two batches' groups are reduced and thrown away, and
  // their zeros or NaN would make a product or a quotient fail.
  [[nodiscard]] at::Tensor with_ones_in_gaps(const at::Tensor& rows) const;

 private:
  void use_plan(const Request& request, const at::Tensor& values, const ops::IndexPlan& plan);
  void use_index(const Request& request, const at::Tensor& values, const at::Tensor& index);
  void use_indptr(const Request& request, const at::Tensor& values, const at::Tensor& indptr);
  at::Tensor split_batches(std::string_view name, const at::Tensor& keys);
  void arrange_axes(const at::Tensor& values);

  [[nodiscard]] core::Sizes sizes_with(const SymInt& length) const;
  [[nodiscard]] at::Tensor to_batches(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor from_batches(const at::Tensor& batched) const;
  [[nodiscard]] at::Tensor first_rows(const at::Tensor& like) const;

  core::Sizes sizes_;
  int64_t dim_;
  SymInt rows_ = 0;
  SymInt groups_ = 0;
  SymInt batches_ = 1;
  // Batched indptrs get one more group each, for the rows between two batches' groups.
  int64_t gap_groups_ = 0;
  at::DimVector batch_axes_;
  // Slice axes, batch axes, dim, column axes. Empty if tensors pass through untouched.
  at::DimVector axes_;
  SymInt slices_ = 1;
  SymInt width_ = 1;
  segment::Grouping grouping_;
};

}  // namespace offgrid::scatter
