#include "attention/core/pattern.h"

#include <algorithm>
#include <bit>

#include "attention/core/operands.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

// 0 along an axis that is shared.
int64_t broadcast_stride(const Tensor& tensor, int64_t dim) {
  return !tensor.defined() || tensor.size(dim) == 1 || tensor.numel() == 0 ? 0 : tensor.stride(dim);
}

// `bits` have a row for each block of `resident` and a column for each of `streamed`.
LayoutView layout_view(const Operands& in, const Tensor& bits, const Tensor& resident,
                       const Tensor& streamed) {
  const Pattern& pattern = in.pattern;
  if (bits.defined()) {
    const auto blocks = [&](const Tensor& tokens) {
      return kernel::ceil_div(tokens.size(2), pattern.block_size);
    };
    const auto own_or_shared = [&](int64_t dim) {
      return bits.size(dim) == 1 ? 1 : in.query.size(dim);
    };
    core::check_shape(
        pattern.op, "the layout", bits,
        {own_or_shared(0), own_or_shared(1), blocks(resident), tiles_in(blocks(streamed))},
        "[B or 1, H or 1, blocks, words]");
    core::check_same_device(pattern.op, "the layout", bits, "query", in.query);
    TORCH_CHECK(bits.scalar_type() == at::kInt, pattern.op, ": the layout must be int32, but is ",
                bits.scalar_type());
    core::keep_for_current_stream(bits);
  }
  const auto block_size = static_cast<unsigned>(pattern.block_size);
  return {.bits = static_cast<const uint32_t*>(core::input_data(bits)),
          .batch_stride = broadcast_stride(bits, 0),
          .head_stride = broadcast_stride(bits, 1),
          .block_size = static_cast<int>(block_size),
          .block_bits = std::countr_zero(block_size)};
}

// Any side that has no limit, or a wider one than `tokens`, becomes that.
int side_of(int64_t side, int64_t tokens) {
  return static_cast<int>(side < 0 ? tokens : std::min(side, tokens));
}

ScoreMod score_mod_of(const Pattern& pattern) {
  const auto of_heads = [](const Tensor& array) {
    return HeadArray{.data = core::input_data(array),
                     .batch_stride = broadcast_stride(array, 0),
                     .head_stride = broadcast_stride(array, 1)};
  };
  return {.scale = pattern.scale,
          .softcap = pattern.softcap,
          .scale_over_cap = pattern.softcap > 0 ? pattern.scale / pattern.softcap : 0,
          .alibi_slopes = of_heads(pattern.alibi_slopes),
          .key_bias = of_heads(pattern.key_bias),
          .sinks = {.data = core::input_data(pattern.sinks), .head_stride = 1}};
}

Neighborhood neighborhood_of(const core::Sizes& axes) {
  Neighborhood result{};
  int pitch = 1;
  for (int a = kMaxAxes - 1; a >= 0; --a) {
    const auto number = [&](size_t which, int otherwise) {
      const size_t place = a * Pattern::kAxisNumbers + which;
      return place < axes.size() ? static_cast<int>(core::fixed(axes[place])) : otherwise;
    };
    result.axes[a] = {.size = number(0, 1),
                      .window = number(1, 1),
                      .stride = kernel::FastDivisor(number(2, 1)),
                      .dilation = number(3, 1),
                      .is_causal = number(4, 0) == 1,
                      .pitch = pitch};
    pitch *= result.axes[a].size;
  }
  return result;
}

Selection selection_of(const Operands& in) {
  using kernel::FastDivisor;
  const Tensor& entries = in.pattern.entries;
  return {.list_heads = FastDivisor(entries.size(1)),
          .group = FastDivisor(in.query.size(1) / entries.size(1)),
          .queries = FastDivisor(entries.size(2)),
          .list_length = FastDivisor(entries.size(3)),
          .block_size = FastDivisor(selected_block_size(in.pattern.block_size, in.key.size(2))),
          .entries = static_cast<const Interval*>(core::input_data(entries))};
}

}  // namespace

Offsets offsets_of(const Tensor& offsets, int64_t length) {
  return {.offsets = static_cast<const int*>(core::input_data(offsets)),
          .count = offsets.defined() ? static_cast<int>(offsets.size(0) - 1) : 1,
          .length = static_cast<int>(length)};
}

AttentionParams attention_params(const Operands& in, Pass pass) {
  const Pattern& pattern = in.pattern;
  const int64_t queries = in.query.size(2);
  const int64_t keys = in.key.size(2);
  AttentionParams params{
      .arithmetic = core::arithmetic_for(in.query.scalar_type()),
      .batch = in.query.size(0),
      .queries = sequence_of(in.query, pattern.masks_queries == 1 ? pattern.mask : Tensor()),
      .keys = sequence_of(in.key, pattern.mask),
      .q = tokens_of(in.query),
      .k = tokens_of(in.key),
      .v = tokens_of(in.value),
      .head_dim = static_cast<int>(in.query.size(3)),
      .head_dim_v = static_cast<int>(in.value.size(3)),
      .pattern = PatternKind::kRanges,
      .layout = pass == Pass::kDkv ? layout_view(in, pattern.by_key, in.key, in.query)
                                   : layout_view(in, pattern.by_query, in.query, in.key),
      .listed = {.window = pattern.layout_window < 0
                               ? -1
                               : side_of(pattern.layout_window, std::max(queries, keys)),
                 .global_tokens = side_of(pattern.global_tokens, std::max(queries, keys))},
      .documents = {.queries = offsets_of(pattern.query_offsets, queries),
                    .keys = offsets_of(pattern.key_offsets, keys),
                    .key_lengths = static_cast<const int*>(core::input_data(pattern.key_lengths))},
      .mask = {.window_left = side_of(pattern.window_left, keys),
               .window_right = side_of(pattern.window_right, queries),
               .first_tokens = pattern.window_left < 0 ? 0 : side_of(pattern.first_tokens, keys),
               .key_range = core::index_view(pattern.key_range),
               .key_range_stride = broadcast_stride(pattern.key_range, 0)},
      .causal_mask = {.causal = pattern.window_right == 0,
                      .causal_offset = static_cast<int>(keys - queries)},
      .score_mod = score_mod_of(pattern),
      .dropout = {.seeds = static_cast<const int64_t*>(core::input_data(pattern.seeds)),
                  .probability = pattern.dropout}};
  const bool is_whole = params.listed.are_whole_blocks();
  params.listed.whole =
      layout_view(in, is_whole ? pattern.by_query : pattern.whole_blocks, in.query, in.key);
  params.is_block_sparse = pattern.by_query.defined() && is_whole && pattern.window_left < 0 &&
                           pattern.window_right <= 0 && !pattern.query_offsets.defined() &&
                           !pattern.key_range.defined() && !pattern.sinks.defined() &&
                           params.score_mod.only_scales();
  if (!pattern.axes.empty()) {
    params.pattern = PatternKind::kNeighborhood;
    params.neighborhood = neighborhood_of(pattern.axes);
  } else if (pattern.entries.defined()) {
    params.pattern = PatternKind::kLists;
    params.selection = selection_of(in);
  }
  return params;
}

}  // namespace offgrid::attention
