#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gelu.h>

#include "offgrid/nn/attention.h"

#include "heads.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

Tensor rotate_from(const Tensor& x, int64_t first_position, const ops::RotaryOptions& options) {
  const Tensor positions =
      at::arange(first_position, first_position + x.size(2), x.options().dtype(at::kLong));
  return ops::rotary(x, positions.unsqueeze(0), options);
}

torch::nn::Linear mra_linear(const MraOptions& options, int64_t inputs, int64_t outputs) {
  torch::nn::Linear linear(inputs, outputs);
  linear->weight.detach().normal_(0, options.initializer_range());
  linear->bias.detach().zero_();
  return linear;
}

Tensor mra_heads(const MraOptions& options, torch::nn::Linear& projection, const Tensor& x,
                 bool has_position) {
  const Tensor heads = heads_of("MraSelfAttention", projection, x,
                                options.hidden_size() / options.num_attention_heads());
  return has_position && options.rotary() ? rotate_positions(heads) : heads;
}

int64_t budget_of(const MraOptions& options) {
  const int64_t blocks = (options.max_position_embeddings() + 31) / 32;
  return blocks * std::min(options.block_per_row(), blocks);
}

}  // namespace

Tensor rotate_positions(const Tensor& x, int64_t first_position) {
  TORCH_CHECK(x.dim() == 4 && x.size(3) % 2 == 0,
              "rotate_positions: x must be [B, H, L, D] with an even D, but has shape ", x.sizes());
  return rotate_from(x, first_position, {});
}

BlockSparseAttentionImpl::BlockSparseAttentionImpl(BlockSparseAttentionOptions options_)
    : options(std::move(options_)) {
  BlockSparseAttentionImpl::reset();
}

void BlockSparseAttentionImpl::reset() {
  check_heads("BlockSparseAttention", options.embed_dim(), options.num_heads(), options.rotary());
  const int64_t key_heads = options.num_key_value_heads().value_or(options.num_heads());
  check_groups("BlockSparseAttention", options.num_heads(), key_heads);
  const auto add = [&](const char* name, int64_t heads) {
    const int64_t outputs = options.embed_dim() / options.num_heads() * heads;
    return register_module(
        name, torch::nn::Linear(
                  torch::nn::LinearOptions(options.embed_dim(), outputs).bias(options.bias())));
  };
  q_proj = add("q_proj", options.num_heads());
  k_proj = add("k_proj", key_heads);
  v_proj = add("v_proj", key_heads);
  out_proj = add("out_proj", options.num_heads());
}

Tensor BlockSparseAttentionImpl::forward(const Tensor& x, const Tensor& mask) {
  constexpr int64_t kUsualWindow = 256;
  const int64_t length = x.dim() == 3 ? x.size(1) : 0;
  const ops::BlockGrid grid{.query_length = length,
                            .key_length = length,
                            .block_size = options.block_size(),
                            .device = x.device()};
  return attend(x, x,
                options.pattern() ? options.pattern()(grid)
                                  : ops::BlockLayout::sliding_window(grid, kUsualWindow),
                mask);
}

Tensor BlockSparseAttentionImpl::attend(const Tensor& x, const Tensor& memory,
                                        const ops::BlockLayout& layout, const Tensor& mask) {
  const auto heads = [&](torch::nn::Linear& projection, const Tensor& tokens, bool has_position) {
    const Tensor split = heads_of("BlockSparseAttention", projection, tokens,
                                  options.embed_dim() / options.num_heads());
    // Sequences are aligned at their ends, as for `causal`.
    return has_position && options.rotary()
               ? rotate_from(split, memory.size(1) - tokens.size(1), options.rotary_options())
               : split;
  };
  const Tensor keys = heads(k_proj, memory, true);
  const auto [output, lse] = ops::block_sparse_attention(
      heads(q_proj, x, true), keys, heads(v_proj, memory, false), layout,
      {.key_mask = mask,
       .causal = options.causal(),
       .dropout_p = is_training() ? options.dropout() : 0});
  return out_proj(joined_heads(output));
}

void BlockSparseAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::BlockSparseAttention(" << options.embed_dim() << ", "
         << options.num_heads() << ", block_size=" << options.block_size()
         << ", causal=" << (options.causal() ? "true" : "false") << ")";
}

MraSelfAttentionImpl::MraSelfAttentionImpl(MraOptions options_) : options(std::move(options_)) {
  MraSelfAttentionImpl::reset();
}

void MraSelfAttentionImpl::reset() {
  check_heads("MraSelfAttention", options.hidden_size(), options.num_attention_heads(),
              options.rotary());
  TORCH_CHECK(options.approx_mode() == "full" || options.approx_mode() == "sparse",
              "MraSelfAttention: approx_mode must be full or sparse, but is '",
              options.approx_mode(), "'");
  TORCH_CHECK(options.max_position_embeddings() > 0 && options.block_per_row() >= 0,
              "MraSelfAttention: max_position_embeddings must be positive and block_per_row not "
              "negative, but they are ",
              options.max_position_embeddings(), " and ", options.block_per_row());
  query =
      register_module("query", mra_linear(options, options.hidden_size(), options.hidden_size()));
  key = register_module("key", mra_linear(options, options.hidden_size(), options.hidden_size()));
  value =
      register_module("value", mra_linear(options, options.hidden_size(), options.hidden_size()));
}

Tensor MraSelfAttentionImpl::forward(const Tensor& hidden_states, const Tensor& mask) {
  const Tensor queries = mra_heads(options, query, hidden_states, true);
  const Tensor keys = mra_heads(options, key, hidden_states, true);
  const Tensor values = mra_heads(options, value, hidden_states, false);
  if (options.attention()) {
    return joined_heads(options.attention()(queries, keys, values, mask));
  }
  const Tensor heads = ops::mra2_attention(
      queries, keys, values, mask, budget_of(options), options.approx_mode(),
      options.initial_prior_first_n_blocks(), options.initial_prior_diagonal_n_blocks(),
      is_training() ? options.attention_probs_dropout_prob() : 0);
  // The backward pass reads `heads`, and the caller may change the result in place.
  const Tensor joined = joined_heads(heads);
  return joined.requires_grad() && joined.is_alias_of(heads) ? joined.clone() : joined;
}

ops::BlockLayout MraSelfAttentionImpl::layout(const Tensor& hidden_states, const Tensor& mask) {
  return ops::mra2_layout(mra_heads(options, query, hidden_states, true),
                          mra_heads(options, key, hidden_states, true), mask, budget_of(options),
                          options.initial_prior_first_n_blocks(),
                          options.initial_prior_diagonal_n_blocks());
}

void MraSelfAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::MraSelfAttention(" << options.hidden_size() << ", "
         << options.num_attention_heads() << ", num_blocks=" << budget_of(options)
         << ", approx_mode=" << options.approx_mode() << ")";
}

MraOutputImpl::MraOutputImpl(MraOptions options_, int64_t in_features)
    : options(std::move(options_)), in_features_(in_features) {
  MraOutputImpl::reset();
}

void MraOutputImpl::reset() {
  dense = register_module("dense", mra_linear(options, in_features_, options.hidden_size()));
  norm = register_module(
      "LayerNorm",
      torch::nn::LayerNorm(
          torch::nn::LayerNormOptions({options.hidden_size()}).eps(options.layer_norm_eps())));
}

Tensor MraOutputImpl::forward(const Tensor& x, const Tensor& residual) {
  return norm(residual + at::dropout(dense(x), options.hidden_dropout_prob(), is_training()));
}

MraIntermediateImpl::MraIntermediateImpl(MraOptions options_) : options(std::move(options_)) {
  MraIntermediateImpl::reset();
}

void MraIntermediateImpl::reset() {
  dense = register_module("dense",
                          mra_linear(options, options.hidden_size(), options.intermediate_size()));
}

Tensor MraIntermediateImpl::forward(const Tensor& x) { return at::gelu(dense(x)); }

MraAttentionImpl::MraAttentionImpl(MraOptions options_) : options(std::move(options_)) {
  MraAttentionImpl::reset();
}

void MraAttentionImpl::reset() {
  self = register_module("self", MraSelfAttention(options));
  output = register_module("output", MraOutput(options, options.hidden_size()));
}

Tensor MraAttentionImpl::forward(const Tensor& hidden_states, const Tensor& mask) {
  return output(self(hidden_states, mask), hidden_states);
}

MraLayerImpl::MraLayerImpl(MraOptions options_) : options(std::move(options_)) {
  MraLayerImpl::reset();
}

void MraLayerImpl::reset() {
  attention = register_module("attention", MraAttention(options));
  intermediate = register_module("intermediate", MraIntermediate(options));
  output = register_module("output", MraOutput(options, options.intermediate_size()));
}

Tensor MraLayerImpl::forward(const Tensor& hidden_states, const Tensor& mask) {
  const Tensor attended = attention(hidden_states, mask);
  return output(intermediate(attended), attended);
}

MraEncoderImpl::MraEncoderImpl(MraOptions options_) : options(std::move(options_)) {
  MraEncoderImpl::reset();
}

void MraEncoderImpl::reset() {
  layer = {};
  for (int64_t i = 0; i < options.num_hidden_layers(); ++i) {
    layer.push_back(MraLayer(options));
  }
  register_module("layer", layer.list);
}

Tensor MraEncoderImpl::forward(const Tensor& hidden_states, const Tensor& mask) {
  Tensor x = hidden_states;
  for (size_t i = 0; i < layer.size(); ++i) {
    x = layer[i](x, mask);
  }
  return x;
}

}  // namespace offgrid::nn
