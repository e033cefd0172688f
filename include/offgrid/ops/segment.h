// Reductions and gathers over groups of consecutive rows. Names and argument order are
// torch_scatter's; values, ties, dtypes and gradients are as in scatter.h. Results repeat bit for
// bit.
//
//   index   [.., E], non-decreasing along its last axis. A plan, sorted or not, may stand in for a
//           1-D index.
//   indptr  [.., N + 1], non-decreasing, within [0, E]: group i is rows indptr[i] to
//           indptr[i + 1] - 1. Rows outside all groups may hold anything, and their gradient is 0.
//           An empty indptr with an empty src has no groups.
//
// The grouped axis of `src` is the last axis of index or indptr. Their leading sizes are src's
// or 1.
//
// In the COO reductions, out's old value joins each group, as in scatter. In the CSR reductions and
// the gathers, `out` is only a destination and is overwritten.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

namespace offgrid::ops {

/// scatter_sum for a sorted index. An empty group gives 0.
at::Tensor segment_sum_coo(const at::Tensor& src, const Groups& index,
                           const std::optional<at::Tensor>& out = std::nullopt,
                           std::optional<int64_t> dim_size = std::nullopt);

/// scatter_mean for a sorted index.
at::Tensor segment_mean_coo(const at::Tensor& src, const Groups& index,
                            const std::optional<at::Tensor>& out = std::nullopt,
                            std::optional<int64_t> dim_size = std::nullopt);

/// @{
/// scatter_min and scatter_max for a sorted index. They return (values, arg).
std::tuple<at::Tensor, at::Tensor> segment_min_coo(
    const at::Tensor& src, const Groups& index, const std::optional<at::Tensor>& out = std::nullopt,
    std::optional<int64_t> dim_size = std::nullopt, const ReduceOptions& options = {});

std::tuple<at::Tensor, at::Tensor> segment_max_coo(
    const at::Tensor& src, const Groups& index, const std::optional<at::Tensor>& out = std::nullopt,
    std::optional<int64_t> dim_size = std::nullopt, const ReduceOptions& options = {});
/// @}

/// `reduce` is any name that scatter takes.
at::Tensor segment_coo(const at::Tensor& src, const Groups& index,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::optional<int64_t> dim_size = std::nullopt,
                       std::string_view reduce = "sum", const ReduceOptions& options = {});

/// @{
/// The result has N groups, of which an empty one is 0.
at::Tensor segment_sum_csr(const at::Tensor& src, const at::Tensor& indptr,
                           const std::optional<at::Tensor>& out = std::nullopt);

at::Tensor segment_mean_csr(const at::Tensor& src, const at::Tensor& indptr,
                            const std::optional<at::Tensor>& out = std::nullopt);
/// @}

/// @{
/// They return (values, arg) as scatter_min does, with `arg` counted from row 0 of `src`.
std::tuple<at::Tensor, at::Tensor> segment_min_csr(
    const at::Tensor& src, const at::Tensor& indptr,
    const std::optional<at::Tensor>& out = std::nullopt, const ReduceOptions& options = {});

std::tuple<at::Tensor, at::Tensor> segment_max_csr(
    const at::Tensor& src, const at::Tensor& indptr,
    const std::optional<at::Tensor>& out = std::nullopt, const ReduceOptions& options = {});
/// @}

/// `reduce` is any name that scatter takes.
at::Tensor segment_csr(const at::Tensor& src, const at::Tensor& indptr,
                       const std::optional<at::Tensor>& out = std::nullopt,
                       std::string_view reduce = "sum", const ReduceOptions& options = {});

/// `src` has N groups; row e of the result is group index[e].
at::Tensor gather_coo(const at::Tensor& src, const Groups& index,
                      const std::optional<at::Tensor>& out = std::nullopt);

/// Repeats each of src's N groups over its rows; rows outside all groups are 0. The result has
/// out's rows, else `output_size`, else as many as the last offset, which waits for the device.
at::Tensor gather_csr(const at::Tensor& src, const at::Tensor& indptr,
                      const std::optional<at::Tensor>& out = std::nullopt,
                      std::optional<int64_t> output_size = std::nullopt);

}  // namespace offgrid::ops
