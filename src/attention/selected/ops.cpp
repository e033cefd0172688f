// Selected attention, NSA and MoBA: their checks, how they are composed, and their schemas.
#include <vector>

#include <ATen/ops/stack.h>

#include "offgrid/ops/selected_attention.h"

#include "attention/core/attend.h"
#include "attention/core/operands.h"
#include "attention/selected/blocks.h"
#include "attention/selected/gates.h"
#include "attention/selected/lists.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

void check_at_least(std::string_view op, std::string_view name, int64_t value, int64_t least) {
  TORCH_CHECK(value >= least, op, ": ", name, " must be at least ", least, ", but is ", value);
}

// Causal self-attention within documents, to which NSA and MoBA add their blocks.
Operands self_attention(std::string_view op, const Tensor& query, const Tensor& key,
                        const OptionalTensor& value, std::optional<double> scale,
                        const OptionalTensor& cu_seqlens) {
  check_operands(op, query, key, value);
  TORCH_CHECK(core::agree(query.sym_size(2), key.sym_size(2)), op,
              ": it is self-attention, but there are ", query.sym_size(2), " queries and ",
              key.sym_size(2), " keys");
  const Tensor offsets = document_offsets(op, "cu_seqlens", cu_seqlens, query);
  return {prepared(query),
          prepared(key),
          value.has_value() ? prepared(*value) : Tensor(),
          {.op = op,
           .query_offsets = offsets,
           .key_offsets = offsets,
           .window_right = 0,
           .scale = checked_scale(op, scale, query)}};
}

Tensor attend_to_lists(Operands operands, const Tensor& block_indices, int64_t block_size) {
  operands.pattern.block_size = block_size;
  add_lists(operands.pattern, block_indices, operands.key);
  return std::get<0>(attend(operands));
}

Blocks nsa_blocks(const Operands& in, const ops::NsaOptions& options) {
  const std::string_view op = in.pattern.op;
  check_at_least(op, "block_size", options.block_size, 1);
  check_at_least(op, "block_counts", options.block_counts, 3);
  check_at_least(op, "window_size", options.window_size, 0);
  return {op, in.key, in.pattern.key_offsets, options.block_size};
}

Tensor moba_choice(const Operands& in, const ops::MobaOptions& options) {
  const std::string_view op = in.pattern.op;
  check_at_least(op, "moba_chunk_size", options.moba_chunk_size, 1);
  check_at_least(op, "moba_topk", options.moba_topk, 1);
  const Blocks blocks(op, in.key, in.pattern.key_offsets, options.moba_chunk_size);
  return blocks.choose(in.query, blocks.means(in.key.detach()), options.moba_topk, /*is_nsa=*/false,
                       /*scale=*/1);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  const auto define = [&](std::string_view head, std::string_view results, auto host) {
    core::define_composite(
        library, c10::str(head, ", float? scale=None, Tensor? cu_seqlens=None) -> ", results),
        host);
  };
  using Scale = std::optional<double>;
  define(
      "selected_attention(Tensor query, Tensor key, Tensor value, Tensor block_indices, "
      "int block_size=64, bool causal=True",
      "(Tensor, Tensor)",
      [](const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& block_indices,
         int64_t block_size, bool causal, Scale scale, const OptionalTensor& cu_seqlens) {
        const auto [output, lse] = ops::selected_attention(query, key, value, block_indices,
                                                           {block_size, causal, scale, cu_seqlens});
        return std::tuple(output, lse);
      });
  define(
      "nsa_attention(Tensor query, Tensor key, Tensor value, Tensor g_cmp, Tensor g_slc, "
      "Tensor? g_swa, int block_size=64, int block_counts=16, int window_size=512",
      "Tensor",
      [](const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g_cmp,
         const Tensor& g_slc, const OptionalTensor& g_swa, int64_t block_size, int64_t block_counts,
         int64_t window_size, Scale scale, const OptionalTensor& cu_seqlens) {
        return ops::nsa_attention(query, key, value, g_cmp, g_slc, g_swa,
                                  {block_size, block_counts, window_size, scale, cu_seqlens});
      });
  define("nsa_block_indices(Tensor query, Tensor key, int block_size=64, int block_counts=16",
         "Tensor",
         [](const Tensor& query, const Tensor& key, int64_t block_size, int64_t block_counts,
            Scale scale, const OptionalTensor& cu_seqlens) {
           return ops::nsa_block_indices(query, key,
                                         {block_size, block_counts, 0, scale, cu_seqlens});
         });
  define(
      "moba_attention(Tensor query, Tensor key, Tensor value, int moba_chunk_size=512, "
      "int moba_topk=4",
      "Tensor",
      [](const Tensor& query, const Tensor& key, const Tensor& value, int64_t chunk_size,
         int64_t topk, Scale scale, const OptionalTensor& cu_seqlens) {
        return ops::moba_attention(query, key, value, {chunk_size, topk, scale, cu_seqlens});
      });
  define("moba_block_indices(Tensor query, Tensor key, int moba_chunk_size=512, int moba_topk=4",
         "Tensor",
         [](const Tensor& query, const Tensor& key, int64_t chunk_size, int64_t topk, Scale scale,
            const OptionalTensor& cu_seqlens) {
           return ops::moba_block_indices(query, key, {chunk_size, topk, scale, cu_seqlens});
         });
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops {

using at::Tensor;
using attention::Operands;

AttentionResult selected_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const Tensor& block_indices, const SelectedOptions& options) {
  constexpr std::string_view kOp = "selected_attention";
  attention::check_operands(kOp, query, key, value);
  attention::check_at_least(kOp, "block_size", options.block_size, 1);
  core::check_index(kOp, "block_indices", block_indices);
  core::check_shape(kOp, "block_indices", block_indices,
                    {query.sym_size(0), -1, query.sym_size(2), -1}, "[B, Hs, Lq, S]");
  core::check_same_device(kOp, "block_indices", block_indices, "query", query);
  const SymInt heads = block_indices.sym_size(1);
  TORCH_CHECK(heads == 1 || heads == key.sym_size(1) || heads == query.sym_size(1), kOp,
              ": block_indices has ", heads, " heads, but needs 1, the ", key.sym_size(1),
              " of key or the ", query.sym_size(1), " of query");
  attention::Pattern pattern{
      .op = kOp,
      .block_size = options.block_size,
      .query_offsets = attention::document_offsets(kOp, "cu_seqlens", options.cu_seqlens, query),
      .key_offsets = attention::document_offsets(kOp, "cu_seqlens", options.cu_seqlens, key),
      .window_right = options.causal ? 0 : -1,
      .scale = attention::checked_scale(kOp, options.scale, query)};
  attention::add_lists(
      pattern,
      heads == 1 ? block_indices.expand_symint({-1, key.sym_size(1), -1, -1}) : block_indices, key);
  const auto [output, lse] = attention::attend(
      {attention::prepared(query), attention::prepared(key), attention::prepared(value), pattern});
  return {.output = attention::unpadded(output, value), .lse = lse};
}

Tensor nsa_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                     const Tensor& g_cmp, const Tensor& g_slc, const std::optional<Tensor>& g_swa,
                     const NsaOptions& options) {
  constexpr std::string_view kOp = "nsa_attention";
  const Operands in =
      attention::self_attention(kOp, query, key, value, options.scale, options.cu_seqlens);
  const at::ScalarType dtype = in.query.scalar_type();
  const auto gate = [&](std::string_view name, const Tensor& given) {
    core::check_floating(kOp, name, given);
    core::check_shape(kOp, name, given, query.sym_sizes().slice(0, 3), "[B, H, L]");
    core::check_same_device(kOp, name, given, "query", query);
    return given.to(dtype);
  };
  std::vector gates{gate("g_cmp", g_cmp), gate("g_slc", g_slc)};
  const attention::Blocks blocks = attention::nsa_blocks(in, options);
  const Tensor key_means = blocks.means(in.key);
  // Autocast would do the gates' sums in float32.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  Operands compressed{in.query, key_means.to(dtype), blocks.means(in.value).to(dtype), in.pattern};
  compressed.pattern.key_offsets = blocks.mean_offsets();
  compressed.pattern.key_range = blocks.complete_blocks();
  compressed.pattern.window_right = -1;
  std::vector branches{std::get<0>(attention::attend(compressed))};

  const Tensor indices =
      blocks.choose(in.query, key_means, options.block_counts, /*is_nsa=*/true, in.pattern.scale);
  branches.push_back(attention::attend_to_lists(in, indices, options.block_size));

  if (options.window_size > 0) {
    Operands windowed = in;
    windowed.pattern.window_left = options.window_size - 1;
    gates.push_back(gate("g_swa", g_swa.value_or(Tensor())));
    branches.push_back(std::get<0>(attention::attend(windowed)));
  }
  return attention::unpadded(attention::gated_sum(branches, at::stack(gates, 3)), value);
}

Tensor nsa_block_indices(const Tensor& query, const Tensor& key, const NsaOptions& options) {
  const at::NoGradGuard no_gradient;
  const Operands in = attention::self_attention("nsa_block_indices", query, key, std::nullopt,
                                                options.scale, options.cu_seqlens);
  const attention::Blocks blocks = attention::nsa_blocks(in, options);
  return blocks.choose(in.query, blocks.means(in.key), options.block_counts, /*is_nsa=*/true,
                       in.pattern.scale);
}

Tensor moba_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                      const MobaOptions& options) {
  const Operands in = attention::self_attention("moba_attention", query, key, value, options.scale,
                                                options.cu_seqlens);
  return attention::unpadded(
      attention::attend_to_lists(in, attention::moba_choice(in, options), options.moba_chunk_size),
      value);
}

Tensor moba_block_indices(const Tensor& query, const Tensor& key, const MobaOptions& options) {
  return attention::moba_choice(
      attention::self_attention("moba_block_indices", query, key, std::nullopt, options.scale,
                                options.cu_seqlens),
      options);
}

}  // namespace offgrid::ops
