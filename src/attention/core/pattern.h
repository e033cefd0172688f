// All that an attention op tells the fused kernels, besides the query, key and value.
#pragma once

#include <array>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "attention/core/kernels.h"
#include "core/sizes.h"

namespace offgrid::attention {

// Any tensor may be undefined. The ops have checked those that are not.
struct Pattern {
  std::string_view op;
  at::Tensor mask;  // bool [B, Lk]

  // A layout: see AttentionParams::layout and ListedPairs.
  at::Tensor by_query;
  at::Tensor by_key;  // if undefined, the backward pass makes it
  at::Tensor whole_blocks;
  int64_t block_size = kTile;  // of the layout, or of the selected blocks
  int64_t layout_window = -1;
  int64_t global_tokens = 0;

  at::Tensor query_offsets;  // both from document_offsets
  at::Tensor key_offsets;
  at::Tensor key_lengths;  // int32 [B]
  at::Tensor key_range;
  int64_t window_left = -1;
  int64_t window_right = -1;  // 0 if causal
  int64_t first_tokens = 0;
  int64_t masks_queries = 0;  // with the keys' mask, if 1

  double scale = 1;
  double softcap = 0;
  at::Tensor alibi_slopes;  // [B or 1, H], and like the next two in the dtype of sums
  at::Tensor key_bias;
  at::Tensor sinks;
  double dropout = 0;
  at::Tensor seeds;

  // For each axis of a neighbourhood: its size, window, stride, dilation, and 1 if it is causal.
  static constexpr size_t kAxisNumbers = 5;
  core::Sizes axes;

  at::Tensor entries;       // int32 [B, list heads, Lq, S, 2]: Selection::entries
  at::Tensor entry_blocks;  // their blocks, as Offsets numbers them; one past the last for none
};

// The dispatcher takes these as two lists.
inline constexpr std::array kPatternTensors{
    &Pattern::mask,          &Pattern::by_query,    &Pattern::by_key,      &Pattern::whole_blocks,
    &Pattern::query_offsets, &Pattern::key_offsets, &Pattern::key_lengths, &Pattern::key_range,
    &Pattern::alibi_slopes,  &Pattern::key_bias,    &Pattern::sinks,       &Pattern::seeds,
    &Pattern::entries,       &Pattern::entry_blocks};
inline constexpr std::array kPatternNumbers{
    &Pattern::block_size,   &Pattern::layout_window, &Pattern::global_tokens, &Pattern::window_left,
    &Pattern::window_right, &Pattern::first_tokens,  &Pattern::masks_queries};

struct Operands {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  Pattern pattern;
};

// Points into `in`, whose tensors must be addressable, and dense in the pattern.
AttentionParams attention_params(const Operands& in, Pass pass);

// `offsets` may be undefined.
Offsets offsets_of(const at::Tensor& offsets, int64_t length);

}  // namespace offgrid::attention
