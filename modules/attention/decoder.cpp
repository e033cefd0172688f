#include "offgrid/nn/decoder.h"

#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include "offgrid/nn/split_attention.h"
#include "offgrid/ops/attention.h"
#include "offgrid/ops/selected_attention.h"

#include "heads.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

int64_t whole_length(const char* module, const Tensor& x, std::optional<int64_t> given,
                     const train::Domain& domain) {
  TORCH_CHECK(given.has_value() || !domain.is_split(), module,
              ": the sequence is split among processes, so the call needs its whole length");
  const int64_t length = given.value_or(x.size(1));
  TORCH_CHECK(domain.share(length).size() == x.size(1), module, ": this process has ",
              domain.share(length).size(), " of the ", length, " tokens, but the input has shape ",
              x.sizes());
  return length;
}

}  // namespace

Tensor WeightInit::matrix(int64_t rows, int64_t columns) const {
  // Weights that are about to be loaded need no random numbers, which are slow to draw.
  return initializer_range == 0
             ? at::zeros({rows, columns}, tensor_options)
             : at::empty({rows, columns}, tensor_options).normal_(0, initializer_range);
}

torch::nn::Linear WeightInit::linear(int64_t in_features, int64_t out_features, bool bias) const {
  // Linear would first fill a float32 matrix of the whole size on the CPU.
  torch::nn::Linear layer(torch::nn::LinearOptions(1, 1).bias(bias));
  layer->options.in_features(in_features).out_features(out_features);
  layer->weight.set_data(matrix(out_features, in_features));
  if (bias) {
    layer->bias.set_data(at::zeros({out_features}, tensor_options));
  }
  return layer;
}

Tensor document_positions(const Tensor& cu_seqlens, int64_t length, at::Device device) {
  Tensor positions = at::arange(length, at::device(device).dtype(at::kLong));
  // Attention reports what is wrong with bad offsets.
  if (cu_seqlens.defined() && cu_seqlens.dim() == 1 && cu_seqlens.numel() > 0) {
    const Tensor starts = cu_seqlens.to(device, at::kLong).contiguous();
    const Tensor documents =
        at::searchsorted(starts, positions, /*out_int32=*/false, /*right=*/true);
    positions = positions - starts.index_select(0, (documents - 1).clamp_min(0));
  }
  return positions.unsqueeze(0);
}

RMSNormImpl::RMSNormImpl(int64_t features, double eps, at::TensorOptions tensor_options)
    : features_(features), eps_(eps), tensor_options_(tensor_options) {
  RMSNormImpl::reset();
}

void RMSNormImpl::reset() {
  weight = register_parameter("weight", at::ones({features_}, tensor_options_));
}

Tensor RMSNormImpl::forward(const Tensor& x) { return ops::rms_norm(x, weight, eps_); }

ops::NormedSum RMSNormImpl::add(const Tensor& x, const Tensor& residual) {
  return residual.defined() ? ops::add_rms_norm(x, residual, weight, eps_)
                            : ops::NormedSum{.normed = forward(x), .sum = x};
}

void RMSNormImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::RMSNorm(" << features_ << ", eps=" << eps_ << ")";
}

GatedMlpImpl::GatedMlpImpl(const GatedMlpOptions& options_) : options(options_) {
  GatedMlpImpl::reset();
}

void GatedMlpImpl::reset() {
  const auto add = [&](const char* name, int64_t inputs, int64_t outputs) {
    return register_module(name, options.init().linear(inputs, outputs, options.bias()));
  };
  gate_proj = add("gate_proj", options.hidden_size(), options.intermediate_size());
  up_proj = add("up_proj", options.hidden_size(), options.intermediate_size());
  down_proj = add("down_proj", options.intermediate_size(), options.hidden_size());
}

Tensor GatedMlpImpl::forward(const Tensor& x) {
  const std::vector<Tensor> parts =
      ops::linears(x, {gate_proj->weight, up_proj->weight}, {gate_proj->bias, up_proj->bias});
  if (!at::GradMode::is_enabled()) {
    return ops::linears(ops::swiglu(parts[0], parts[1]), {down_proj->weight}, {down_proj->bias})[0];
  }
  const Tensor y = ops::swiglu_linear(parts[0], parts[1], down_proj->weight);
  return options.bias() ? y + down_proj->bias.to(y.scalar_type()) : y;
}

CausalSelfAttentionImpl::CausalSelfAttentionImpl(CausalSelfAttentionOptions options_)
    : options(std::move(options_)) {
  CausalSelfAttentionImpl::reset();
}

void CausalSelfAttentionImpl::reset() {
  constexpr const char* kName = "CausalSelfAttention";
  const int64_t hidden = options.hidden_size();
  const int64_t heads = options.num_heads();
  const int64_t width = options.head_dim().value_or(0) * heads;
  check_heads(kName, options.head_dim().has_value() ? width : hidden, heads,
              !options.rotary().rotary_dim.has_value());
  const int64_t head_dim = options.head_dim().value_or(hidden / heads);
  const int64_t key_heads = options.num_kv_heads().value_or(heads);
  check_groups(kName, heads, key_heads);
  TORCH_CHECK(options.sliding_window().value_or(1) >= 1, kName,
              ": sliding_window must be at least 1, but is ", options.sliding_window().value_or(1));
  TORCH_CHECK(
      !options.attention() || (!options.sliding_window().has_value() && options.dropout() == 0),
      kName, ": a window and dropout are for exact attention, but `attention` replaces that");
  const WeightInit& init = options.init();
  q_proj = register_module("q_proj", init.linear(hidden, heads * head_dim, options.qkv_bias()));
  k_proj = register_module("k_proj", init.linear(hidden, key_heads * head_dim, options.qkv_bias()));
  v_proj = register_module("v_proj", init.linear(hidden, key_heads * head_dim, options.qkv_bias()));
  o_proj = register_module("o_proj", init.linear(heads * head_dim, hidden, options.o_bias()));
  if (const std::optional<double> eps = options.qk_norm_eps(); eps.has_value()) {
    q_norm = register_module("q_norm", RMSNorm(head_dim, *eps, init.tensor_options));
    k_norm = register_module("k_norm", RMSNorm(head_dim, *eps, init.tensor_options));
  }
}

Tensor CausalSelfAttentionImpl::forward(const Tensor& x, const TokenPlaces& places,
                                        const std::optional<LayerCache>& cache) {
  constexpr const char* kName = "CausalSelfAttention";
  TORCH_CHECK(!cache.has_value() || !places.cu_seqlens.defined(), kName,
              ": packed documents cannot share a cache; give each its own sample");
  TORCH_CHECK(!options.attention() || (!cache.has_value() && !places.key_mask.defined()), kName,
              ": a cache and a mask are for exact attention, but `attention` replaces that");
  TORCH_CHECK(!cache.has_value() || !domain_.is_split(), kName,
              ": a cache cannot be split among processes; undo split_sample first");
  // The cache would cut the gradient short, so there is none at all.
  const at::AutoGradMode mode(at::GradMode::is_enabled() && !cache.has_value());
  const int64_t head_dim = q_proj->options.out_features() / options.num_heads();
  check_tokens(kName, x, options.hidden_size());
  const int64_t length = whole_length(kName, x, places.length, domain_);
  const std::vector<Tensor> parts =
      ops::linears(x, {q_proj->weight, k_proj->weight, v_proj->weight},
                   {q_proj->bias, k_proj->bias, v_proj->bias});
  const auto heads = [&](const Tensor& part, RMSNorm norm) {
    const Tensor split = part.unflatten(2, {part.size(2) / head_dim, head_dim});
    return (norm.is_empty() ? split : norm(split)).transpose(1, 2);
  };
  const Tensor value = heads(parts[2], nullptr);
  Tensor positions = places.position_ids;
  if (!positions.defined()) {
    positions = document_positions(places.cu_seqlens, length, x.device());
    positions = cache.has_value() ? positions + cache->lengths.unsqueeze(1) : positions;
  }
  TORCH_CHECK(!domain_.is_split() || (positions.dim() == 2 && positions.size(1) == length), kName,
              ": position_ids must be [B or 1, ", length, "], but has shape ", positions.sizes());
  const auto [query, key] = ops::rotary(heads(parts[0], q_norm), heads(parts[1], k_norm),
                                        domain_.part_of(positions, 1), options.rotary());

  const int64_t window_left = options.sliding_window().value_or(0) - 1;
  Tensor output;
  if (options.attention()) {
    const auto attend = [&](const std::vector<Tensor>& whole, train::Share /*heads*/) {
      return options.attention()(whole[0], whole[1], whole[2], places.cu_seqlens);
    };
    output = attend_by_heads({query, key, value}, length, attend, domain_);
  } else if (cache.has_value()) {
    output = ops::cached_attention(query, cache->keys, cache->values, cache->lengths, key, value,
                                   {.window_left = window_left, .key_mask = places.key_mask})
                 .output;
  } else {
    output = split_attention(query, key, value, length,
                             {.key_mask = places.key_mask,
                              .causal = true,
                              .dropout_p = is_training() ? options.dropout() : 0,
                              .window_left = window_left,
                              .cu_seqlens = places.cu_seqlens},
                             domain_);
  }
  return ops::linears(joined_heads(output), {o_proj->weight}, {o_proj->bias})[0];
}

void CausalSelfAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::CausalSelfAttention(" << options.hidden_size() << ", "
         << options.num_heads();
  if (const std::optional<int64_t> window = options.sliding_window(); window.has_value()) {
    stream << ", sliding_window=" << *window;
  }
  stream << ")";
}

NativeSparseAttentionImpl::NativeSparseAttentionImpl(const NativeSparseAttentionOptions& options_)
    : options(options_) {
  NativeSparseAttentionImpl::reset();
}

void NativeSparseAttentionImpl::reset() {
  const int64_t hidden = options.hidden_size();
  const int64_t width = options.num_heads() * options.head_dim();
  const int64_t key_width = options.num_kv_heads() * options.head_dim();
  check_heads("NativeSparseAttention", width, options.num_heads(), /*rotary=*/true);
  check_groups("NativeSparseAttention", options.num_heads(), options.num_kv_heads());
  const WeightInit& init = options.init();
  q_proj = register_module("q_proj", init.linear(hidden, width, options.qkv_bias()));
  k_proj = register_module("k_proj", init.linear(hidden, key_width, options.qkv_bias()));
  v_proj = register_module("v_proj", init.linear(hidden, key_width, options.qkv_bias()));
  g_proj = register_module("g_proj", init.linear(hidden, 3 * options.num_heads(), /*bias=*/false));
  o_proj = register_module("o_proj", init.linear(width, hidden, /*bias=*/false));
}

Tensor NativeSparseAttentionImpl::forward(const Tensor& hidden_states, const Tensor& cu_seqlens,
                                          std::optional<int64_t> length) {
  const auto heads = [&](torch::nn::Linear& projection, int64_t head_dim) {
    return heads_of("NativeSparseAttention", projection, hidden_states, head_dim);
  };
  const Tensor gates = heads(g_proj, 3).sigmoid();
  const int64_t tokens = whole_length("NativeSparseAttention", hidden_states, length, domain_);
  const auto [query, key] = ops::rotary(
      heads(q_proj, options.head_dim()), heads(k_proj, options.head_dim()),
      domain_.part_of(document_positions(cu_seqlens, tokens, hidden_states.device()), 1),
      {.theta = options.rope_theta()});
  const auto attend = [&](const std::vector<Tensor>& whole, train::Share /*heads*/) {
    const std::vector<Tensor> branches = whole[3].unbind(3);
    return ops::nsa_attention(whole[0], whole[1], whole[2], branches[0], branches[1], branches[2],
                              {.block_size = options.block_size(),
                               .block_counts = options.block_counts(),
                               .window_size = options.window_size(),
                               .cu_seqlens = cu_seqlens});
  };
  return o_proj(joined_heads(attend_by_heads({query, key, heads(v_proj, options.head_dim()), gates},
                                             tokens, attend, domain_)));
}

void NativeSparseAttentionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::NativeSparseAttention(" << options.hidden_size() << ", "
         << options.num_heads() << ", block_size=" << options.block_size()
         << ", block_counts=" << options.block_counts() << ", window_size=" << options.window_size()
         << ")";
}

}  // namespace offgrid::nn
