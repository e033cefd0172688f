// Attention over checked lists of blocks.
#pragma once

#include "attention/core/pattern.h"

namespace offgrid::attention {

// Gives the pattern its entries. It has its op, block_size and offsets already, and is causal if
// its window_right is 0. `block_indices` is [B, Hkv or H, Lq, S].
void add_lists(Pattern& pattern, const at::Tensor& block_indices, const at::Tensor& key);

}  // namespace offgrid::attention
