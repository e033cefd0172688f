#include "attention/exact/options.h"

#include <algorithm>
#include <cmath>

#include "attention/core/operands.h"
#include "core/checks.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

// The size that axis `dim` of `tensor` must have, if it may also be 1.
SymInt own_or_shared(const Tensor& tensor, int64_t dim, const SymInt& own) {
  return tensor.dim() > dim && core::known_equal(tensor.sym_size(dim), 1) ? 1 : own;
}

void add_documents(Pattern& pattern, const ops::AttentionOptions& options, const Tensor& query,
                   const Tensor& key) {
  const std::string_view op = pattern.op;
  TORCH_CHECK(is_given(options.cu_seqlens_q) == is_given(options.cu_seqlens_k) &&
                  !(is_given(options.cu_seqlens) && is_given(options.cu_seqlens_q)),
              op, ": give either cu_seqlens, or both cu_seqlens_q and cu_seqlens_k");
  if (is_given(options.cu_seqlens)) {
    pattern.query_offsets = document_offsets(op, "cu_seqlens", options.cu_seqlens, query);
    pattern.key_offsets = core::known_equal(query.sym_size(2), key.sym_size(2))
                              ? pattern.query_offsets
                              : document_offsets(op, "cu_seqlens", options.cu_seqlens, key);
  } else if (is_given(options.cu_seqlens_q)) {
    pattern.query_offsets = document_offsets(op, "cu_seqlens_q", options.cu_seqlens_q, query);
    pattern.key_offsets = document_offsets(op, "cu_seqlens_k", options.cu_seqlens_k, key);
    const SymInt entries = pattern.query_offsets.sym_size(0) - 1;
    TORCH_CHECK(core::agree(entries, pattern.key_offsets.sym_size(0) - 1), op,
                ": cu_seqlens_q has ", entries, " entries, but cu_seqlens_k has ",
                pattern.key_offsets.sym_size(0) - 1);
  }
}

void add_score_changes(Pattern& pattern, const ops::AttentionOptions& options, const Tensor& query,
                       const Tensor& key) {
  const std::string_view op = pattern.op;
  const SymInt batch = query.sym_size(0);
  const SymInt heads = query.sym_size(1);
  const auto checked = [&](std::string_view name, const Tensor& tensor, core::SizesRef sizes,
                           std::string_view shape) {
    core::check_floating(op, name, tensor);
    core::check_shape(op, name, tensor, sizes, shape);
    core::check_same_device(op, name, tensor, "query", query);
    return tensor.to(core::sum_dtype(query.scalar_type()));
  };
  if (const Tensor slopes = options.alibi_slopes.value_or(Tensor()); slopes.defined()) {
    pattern.alibi_slopes =
        slopes.dim() == 1
            ? checked("alibi_slopes", slopes.detach(), {heads}, "[H] or [B, H]").unsqueeze(0)
            : checked("alibi_slopes", slopes.detach(), {batch, heads}, "[H] or [B, H]");
  }
  if (const Tensor bias = options.key_bias.value_or(Tensor()); bias.defined()) {
    pattern.key_bias =
        checked("key_bias", bias,
                {own_or_shared(bias, 0, batch), own_or_shared(bias, 1, heads), key.sym_size(2)},
                "[B or 1, H or 1, Lk]");
  }
  if (const Tensor sinks = options.sinks.value_or(Tensor()); sinks.defined()) {
    pattern.sinks = checked("sinks", sinks, {heads}, "[H]");
  }
}

void check_layout(std::string_view op, const ops::BlockLayout& layout, const Tensor& query,
                  const Tensor& key) {
  const Tensor& bits = layout.by_query();
  const Tensor& turned = layout.by_key();
  core::check_same_device(op, "the layout", bits, "query", query);
  const SymInt query_blocks = core::ceil_div(query.sym_size(2), layout.block_size());
  const SymInt key_blocks = core::ceil_div(key.sym_size(2), layout.block_size());
  const auto fits = [&](int64_t dim) {
    return core::agree(bits.sym_size(dim), own_or_shared(bits, dim, query.sym_size(dim)));
  };
  TORCH_CHECK(fits(0) && fits(1) && core::agree(bits.sym_size(2), query_blocks) &&
                  core::agree(turned.sym_size(2), key_blocks),
              op, ": the layout is [", bits.sym_size(0), ", ", bits.sym_size(1), ", ",
              bits.sym_size(2), ", ", turned.sym_size(2), "], but ", query.sym_size(2),
              " queries and ", key.sym_size(2), " keys in blocks of ", layout.block_size(),
              " need [", query.sym_size(0), " or 1, ", query.sym_size(1), " or 1, ", query_blocks,
              ", ", key_blocks, "]");
}

// Of two sides of a window, either of which may be -1.
int64_t narrower(int64_t a, int64_t b) {
  return std::min(a, b) < 0 ? std::max(a, b) : std::min(a, b);
}

}  // namespace

Pattern pattern_of(std::string_view op, const ops::AttentionOptions& options, const Tensor& query,
                   const Tensor& key) {
  TORCH_CHECK(options.window_left >= -1 && options.window_right >= -1, op,
              ": window_left and window_right must be -1 or more, but are ", options.window_left,
              " and ", options.window_right);
  core::check_not_negative(op, "first_tokens", options.first_tokens);
  TORCH_CHECK(options.softcap >= 0 && std::isfinite(static_cast<float>(options.softcap)), op,
              ": softcap must be finite and not negative, but is ", options.softcap);
  Pattern pattern{.op = op,
                  .mask = token_mask(op, "key_mask", options.key_mask, key),
                  .key_range = options.key_range.value_or(Tensor()),
                  .window_left = options.window_left,
                  .window_right = options.causal ? 0 : options.window_right,
                  .first_tokens = options.first_tokens,
                  .scale = checked_scale(op, options.scale, query),
                  .softcap = options.softcap,
                  .dropout = options.dropout_p};
  if (const Tensor& range = pattern.key_range; range.defined()) {
    core::check_index(op, "key_range", range);
    core::check_shape(op, "key_range", range,
                      {own_or_shared(range, 0, query.sym_size(0)), query.sym_size(2), 2},
                      "[B or 1, Lq, 2]");
    core::check_same_device(op, "key_range", range, "query", query);
  }
  add_documents(pattern, options, query, key);
  add_score_changes(pattern, options, query, key);
  return pattern;
}

void add_layout(Pattern& pattern, const ops::BlockLayout& layout, const Tensor& query,
                const Tensor& key) {
  check_layout(pattern.op, layout, query, key);
  if (const auto& rules = layout.token_rules(); rules.has_value()) {
    const int64_t queries = query.size(2);
    const int64_t keys = key.size(2);
    // A window on its own is the op's window, which needs no blocks.
    if (!rules->whole_blocks.defined() && rules->global_tokens == 0 &&
        !pattern.query_offsets.defined() && pattern.first_tokens == 0) {
      pattern.window_left = narrower(pattern.window_left, rules->window);
      pattern.window_right = narrower(pattern.window_right, rules->window);
      return;
    }
    // Its blocks might then miss some of the window.
    TORCH_CHECK(rules->window < 0 || (queries <= rules->query_length &&
                                      keys - queries == rules->key_length - rules->query_length),
                pattern.op, ": the layout's window is for ", rules->query_length, " queries and ",
                rules->key_length, " keys, but there are ", queries, " and ", keys);
    pattern.whole_blocks = rules->whole_blocks;
    pattern.layout_window = rules->window;
    pattern.global_tokens = rules->global_tokens;
  }
  pattern.by_query = layout.by_query();
  pattern.by_key = layout.by_key();
  pattern.block_size = layout.block_size();
}

}  // namespace offgrid::attention
