// Layouts as the ops hold them: int32 words of bits, [B or 1, H or 1, rows, words].
#pragma once

#include <string_view>

#include "offgrid/ops/attention.h"

#include "core/sizes.h"

namespace offgrid::attention {

at::Tensor transposed_bits(std::string_view op, const at::Tensor& bits, const SymInt& columns);

// The layout whose bits by query these are.
ops::BlockLayout layout_of_bits(std::string_view op, const at::Tensor& bits,
                                const SymInt& key_blocks, int64_t block_size);

// BlockLayout::from_mask, with another op's name in its errors.
ops::BlockLayout layout_of_mask(std::string_view op, const at::Tensor& block_mask,
                                int64_t block_size);

}  // namespace offgrid::attention
