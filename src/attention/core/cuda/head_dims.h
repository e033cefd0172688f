// The head sizes that a kernel is compiled for.
#pragma once

#include <type_traits>

#include "attention/core/kernels.h"

namespace offgrid::attention {

// A head is padded to the first of these that holds it.
template <int... kSizes>
struct HeadDims {};

// Returns visitor(std::integral_constant<int, padded head>{}), or false if no size holds it.
template <int... kSizes, class Visitor>
bool visit_head_dim(HeadDims<kSizes...> /*sizes*/, int needed, const Visitor& visitor) {
  bool result = false;
  const auto tries = [&](auto size) {
    result = needed <= size && visitor(size);
    return needed <= size;
  };
  return (tries(std::integral_constant<int, kSizes>{}) || ...) && result;
}

template <class Sizes, class Visitor>
bool visit_head_dim(Sizes sizes, const AttentionParams& params, const Visitor& visitor) {
  return visit_head_dim(sizes, kernel::max(params.head_dim, params.head_dim_v), visitor);
}

}  // namespace offgrid::attention
