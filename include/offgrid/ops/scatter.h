// Reductions over groups of rows, in any order. Names and argument order are torch_scatter's.
//
// Along `dim`, `src` has E rows and the result has N groups; their other sizes are equal.
//
//   index     int32 or int64, with values in [0, N). A 1-D index lies along `dim`. Any other is
//             aligned with src's leading axes and broadcast. A plan or an indptr may stand in.
//   dim_size  N. It defaults to out's, else the plan's or indptr's, else max(index) + 1, which
//             waits for the device.
//   out       Updated in place and returned. Its old value joins each group before the first
//             member, and receives its gradient. A group without members keeps it.
//
// Values are float16, bfloat16, float32, float64, uint8 or int8 to int64, and results have their
// dtype. 16-bit floats accumulate in float32 and round once; integers accumulate in int64 and wrap.
// Every op is twice differentiable. For bad indices on CUDA, see offgrid::synchronize.
//
// The two softmaxes, logsumexp and std take floating-point values only. In them, a NaN spreads
// through its own group alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

namespace offgrid::ops {

/// An empty group gives 0.
at::Tensor scatter_sum(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::optional<int64_t> dim_size = std::nullopt);

/// Another name for scatter_sum.
at::Tensor scatter_add(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::optional<int64_t> dim_size = std::nullopt);

/// (old + sum) / max(count, 1). Integers round toward -inf.
at::Tensor scatter_mean(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                        const std::optional<at::Tensor>& out = std::nullopt,
                        std::optional<int64_t> dim_size = std::nullopt);

/// An empty group gives 1. A member's gradient is the product of the others, even with zeros.
at::Tensor scatter_mul(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::optional<int64_t> dim_size = std::nullopt);

/// (old, or 1) / product. Integers truncate, and a zero among them is an error.
at::Tensor scatter_div(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::optional<int64_t> dim_size = std::nullopt);

/// Returns (values, arg). `arg` is int64: the winner's position along `dim`, or E where the group
/// is empty (value 0) or out's old value wins. A NaN member wins. Only the winner gets a gradient.
std::tuple<at::Tensor, at::Tensor> scatter_min(const at::Tensor& src, const Groups& index,
                                               int64_t dim = -1,
                                               const std::optional<at::Tensor>& out = std::nullopt,
                                               std::optional<int64_t> dim_size = std::nullopt,
                                               const ReduceOptions& options = {});

/// See scatter_min.
std::tuple<at::Tensor, at::Tensor> scatter_max(const at::Tensor& src, const Groups& index,
                                               int64_t dim = -1,
                                               const std::optional<at::Tensor>& out = std::nullopt,
                                               std::optional<int64_t> dim_size = std::nullopt,
                                               const ReduceOptions& options = {});

/// The values of the op that `reduce` names: "sum" or "add", "mean", "mul", "div", "min", "max".
at::Tensor scatter(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                   const std::optional<at::Tensor>& out = std::nullopt,
                   std::optional<int64_t> dim_size = std::nullopt, std::string_view reduce = "sum",
                   const ReduceOptions& options = {});

/// Throws, naming `caller`, unless scatter takes this `reduce`.
void check_reduce(std::string_view caller, std::string_view reduce);

/// The adjoint of scatter_sum: `src` has N groups along `dim`, and row e of the result is group
/// index[e].
at::Tensor gather_groups(const at::Tensor& src, const Groups& index, int64_t dim = -1);

/// The backward of min and max. `grad` and the int64 `arg` have N groups along `dim`; row e of the
/// result is grad's group index[e] where arg names e, and 0 elsewhere.
at::Tensor index_backward(const at::Tensor& grad, const Groups& index, const at::Tensor& arg,
                          int64_t dim = -1);

/// Shaped like src. A group that is all -inf gives 0, with gradient 0.
at::Tensor scatter_softmax(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                           std::optional<int64_t> dim_size = std::nullopt);

/// Shaped like src. A group that is all -inf gives -inf, with gradient 0.
at::Tensor scatter_log_softmax(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                               std::optional<int64_t> dim_size = std::nullopt);

/// An empty group gives 0, or options.fill.
at::Tensor scatter_logsumexp(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                             const std::optional<at::Tensor>& out = std::nullopt,
                             std::optional<int64_t> dim_size = std::nullopt,
                             const ReduceOptions& options = {});

/// Divides by max(count - 1, 1), or by max(count, 1) if not `unbiased`. Groups of fewer than two
/// members give 0, and the gradient is 0 wherever the result is.
at::Tensor scatter_std(const at::Tensor& src, const Groups& index, int64_t dim = -1,
                       std::optional<int64_t> dim_size = std::nullopt, bool unbiased = true);

}  // namespace offgrid::ops
