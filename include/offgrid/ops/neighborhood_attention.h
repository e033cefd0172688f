// Neighbourhood attention (Hassani et al., 2023), with NATTEN's windows.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "offgrid/ops/attention.h"

namespace offgrid::ops {

/// Each list has an entry for each axis, or one for all. Along an axis of size N they need
/// 1 <= stride <= kernel_size and kernel_size * dilation <= N.
struct NeighborhoodOptions {
  /// The keys that a query sees. Its window is centred on it, and shifts at an edge to stay whole.
  std::vector<int64_t> kernel_size;
  /// So many neighbouring queries share one window. The output keeps its shape.
  std::vector<int64_t> stride = {1};
  /// The step between the keys of a window.
  std::vector<int64_t> dilation = {1};
  /// The window then ends at the query, and is cut short at the start of the axis.
  std::vector<bool> is_causal = {false};
  /// Multiplies the scores. By default 1 / sqrt(D).
  std::optional<double> scale = std::nullopt;
};

/// `query` is [B, *shape, H, D], `key` [B, *shape, Hkv, D] and `value` [B, *shape, Hkv, Dv], with 1
/// to 3 axes in `shape`. Returns the output [B, *shape, H, Dv] and lse [B, *shape, H]. All else is
/// as for exact_attention.
AttentionResult neighborhood_attention(const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& value, const NeighborhoodOptions& options);

}  // namespace offgrid::ops
