// Layouts as the ops hold them: int32 words of bits, [B or 1, H or 1, rows, words].
#pragma once

#include <string_view>

#include "offgrid/ops/attention.h"

namespace offgrid::attention {

at::Tensor transposed_bits(std::string_view op, const at::Tensor& bits, int64_t columns);

// BlockLayout::from_mask, with another op's name in its errors.
ops::BlockLayout layout_of_mask(std::string_view op, const at::Tensor& block_mask,
                                int64_t block_size);

}  // namespace offgrid::attention
