// Conversions between offsets (CSR) and sorted indices (COO).
//
// `indptr` is [N + 1], of any integer dtype, non-decreasing, and starts at 0. `output_size` must
// equal indptr[N]; giving it saves waiting for the device, so a CUDA graph can capture the call.
#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// Position p in [indptr[i], indptr[i + 1]) gets node_ids[i], or i: [0, 1, 1, 4] gives
/// [0, 2, 2, 2]. `node_ids` is [N], and is cast to `dtype`, which defaults to its dtype, else to
/// indptr's. Without ids, `dtype` must hold N - 1.
at::Tensor expand_indptr(const at::Tensor& indptr,
                         std::optional<at::ScalarType> dtype = std::nullopt,
                         const std::optional<at::Tensor>& node_ids = std::nullopt,
                         std::optional<int64_t> output_size = std::nullopt);

/// Position p in [indptr[i], indptr[i + 1]) gets p - indptr[i] + offset[i]: [0, 1, 1, 4] gives
/// [0, 0, 1, 2]. `offset` is [N] and defaults to 0; `dtype` defaults as in expand_indptr.
at::Tensor indptr_edge_ids(const at::Tensor& indptr,
                           std::optional<at::ScalarType> dtype = std::nullopt,
                           const std::optional<at::Tensor>& offset = std::nullopt,
                           std::optional<int64_t> output_size = std::nullopt);

/// The inverse of expand_indptr. `index` is [E], sorted, with values in [0, size); entry i of the
/// [size + 1] result counts those below i. `dtype` defaults to index's, and must hold E.
at::Tensor index_to_indptr(const at::Tensor& index, int64_t size,
                           std::optional<at::ScalarType> dtype = std::nullopt);

}  // namespace offgrid::ops
