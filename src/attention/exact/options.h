// From a caller's options to the kernels' pattern.
#pragma once

#include "offgrid/ops/attention.h"

#include "attention/core/pattern.h"

namespace offgrid::attention {

// Checks them against the checked `query` and `key`.
Pattern pattern_of(std::string_view op, const ops::AttentionOptions& options,
                   const at::Tensor& query, const at::Tensor& key);

void add_layout(Pattern& pattern, const ops::BlockLayout& layout, const at::Tensor& query,
                const at::Tensor& key);

}  // namespace offgrid::attention
