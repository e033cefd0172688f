// The differentiable reductions and gathers that the public ops are made of.
#pragma once

#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "segment/grouping.h"

namespace offgrid::segment {

struct ReduceSpec {
  std::string_view reduce = "sum";  // "sum", "mean", "min" or "max"
  at::Tensor start;                 // optional: joins each group before its first member
  bool last_tie = false;
  std::optional<at::Scalar> fill;
};

struct Reduced {
  at::Tensor values;
  // min and max: arg, shaped like the values. Floating mean: max(count, 1) of each group, in the
  // dtype of the accumulator.
  at::Tensor detail;
};

// `src` is floating point, int32 or int64. Sorts first where that is faster, or needed for results
// that repeat.
Reduced reduce(const at::Tensor& src, const Grouping& grouping, const ReduceSpec& spec = {});

// Each row gets its group of `src`, and 0 if it has none. With an `arg`, only the rows it names do.
at::Tensor gather(const at::Tensor& src, const Grouping& grouping, const at::Tensor& arg = {});

// 0 where `mask` is set, else `values`. Unlike at::where, it takes Meta tensors without Python.
at::Tensor zero_where(const at::Tensor& mask, const at::Tensor& values);

}  // namespace offgrid::segment
