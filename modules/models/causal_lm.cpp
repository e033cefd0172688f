#include "offgrid/models/causal_lm.h"

#include <utility>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "offgrid/io/safetensors.h"
#include "offgrid/train/weights.h"

namespace offgrid::models {
namespace {

using at::Tensor;

constexpr int64_t kIgnored = -100;

void check_like_ids(const char* name, const Tensor& tensor, const Tensor& input_ids) {
  TORCH_CHECK(tensor.sizes() == input_ids.sizes() && tensor.device() == input_ids.device(),
              "CausalLM: ", name, " must be like input_ids, ", input_ids.sizes(), " on ",
              input_ids.device(), ", but is ", tensor.sizes(), " on ", tensor.device());
  TORCH_CHECK(!tensor.is_floating_point(), "CausalLM: ", name, " must be bool or integer, but is ",
              tensor.scalar_type());
}

// Writes the mask of the new tokens, at the slots that `positions` gives, into that of the cache.
void append_mask(DecoderCache& cache, const Tensor& mask, const Tensor& positions) {
  const int64_t capacity = cache.keys.size(3);
  if (mask.defined() && !cache.key_mask.defined()) {
    cache.key_mask = at::ones({cache.keys.size(1), capacity}, mask.options().dtype(at::kBool));
  }
  // Attention reports a full cache, and until then the slots must stay in bounds.
  if (cache.key_mask.defined() && positions.size(1) <= capacity) {
    const Tensor fits =
        (cache.lengths.ge(0) & cache.lengths.le(capacity - positions.size(1))).unsqueeze(1);
    const Tensor slots = positions.clamp(0, capacity - 1);
    const Tensor is_real = mask.defined() ? mask.gt(0) : fits.expand_as(slots);
    cache.key_mask.scatter_(1, slots, at::where(fits, is_real, cache.key_mask.gather(1, slots)));
  }
}

// [B, L - 1]
Tensor next_tokens(const Tensor& input_ids, const DecoderInputs& inputs, const Tensor& labels) {
  if (labels.defined()) {
    check_like_ids("labels", labels, input_ids);
  }
  Tensor targets = (labels.defined() ? labels : input_ids).slice(1, 1);
  if (const Tensor& mask = inputs.attention_mask; mask.defined()) {
    targets = targets.masked_fill(mask.slice(1, 1).eq(0) | mask.slice(1, 0, -1).eq(0), kIgnored);
  }
  if (const Tensor& offsets = inputs.cu_seqlens; offsets.defined()) {
    const int64_t length = input_ids.size(1);
    const Tensor is_outside = nn::document_positions(offsets, length, input_ids.device()).eq(0) |
                              at::arange(length, offsets.options()).ge(offsets[-1]);
    targets = targets.masked_fill(is_outside.slice(1, 1), kIgnored);
  }
  return targets;
}

}  // namespace

DecoderLayerImpl::DecoderLayerImpl(DecoderConfig config, int64_t index, const nn::WeightInit& init)
    : config_(std::move(config)), index_(index), init_(init) {
  DecoderLayerImpl::reset();
}

void DecoderLayerImpl::reset() {
  const std::vector<int64_t>& windows = config_.sliding_windows;
  TORCH_CHECK(windows.size() <= 1 || std::ssize(windows) == config_.num_hidden_layers,
              "CausalLM: sliding_windows has ", windows.size(), " entries, but there are ",
              config_.num_hidden_layers, " layers");
  const int64_t window = windows.empty() ? 0 : windows.at(windows.size() == 1 ? 0 : index_);
  const auto add_norm = [&](const char* name) {
    return register_module(
        name, nn::RMSNorm(config_.hidden_size, config_.rms_norm_eps, init_.tensor_options));
  };
  input_layernorm = add_norm("input_layernorm");
  self_attn = register_module(
      "self_attn",
      nn::CausalSelfAttention(
          nn::CausalSelfAttentionOptions(config_.hidden_size, config_.num_attention_heads)
              .num_kv_heads(config_.num_key_value_heads)
              .head_dim(config_.head_dim)
              .qkv_bias(config_.qkv_bias)
              .o_bias(config_.o_bias)
              .qk_norm_eps(config_.qk_norm ? std::optional(config_.rms_norm_eps) : std::nullopt)
              .sliding_window(window != 0 ? std::optional(window) : std::nullopt)
              .rotary(config_.rotary)
              .dropout(config_.attention_dropout)
              .init(init_)));
  post_attention_layernorm = add_norm("post_attention_layernorm");
  mlp = register_module(
      "mlp", nn::GatedMlp(nn::GatedMlpOptions(config_.hidden_size, config_.intermediate_size)
                              .bias(config_.mlp_bias)
                              .init(init_)));
}

void DecoderLayerImpl::forward(Tensor& x, Tensor& residual, const nn::TokenPlaces& places,
                               const std::optional<nn::LayerCache>& cache) {
  const ops::NormedSum first = input_layernorm->add(x, residual);
  const ops::NormedSum second =
      post_attention_layernorm->add(self_attn(first.normed, places, cache), first.sum);
  x = mlp(second.normed);
  residual = second.sum;
}

DecoderImpl::DecoderImpl(DecoderConfig config_, at::TensorOptions tensor_options)
    : config(std::move(config_)), tensor_options_(tensor_options) {
  DecoderImpl::reset();
}

void DecoderImpl::reset() {
  TORCH_CHECK(at::isFloatingType(tensor_options_.dtype().toScalarType()),
              "CausalLM: the weights must be floating point, not ", tensor_options_.dtype());
  TORCH_CHECK(config.vocab_size > 0 && config.hidden_size > 0 && config.intermediate_size > 0 &&
                  config.num_hidden_layers > 0,
              "CausalLM: vocab_size, hidden_size, intermediate_size and num_hidden_layers must be "
              "positive, but are ",
              config.vocab_size, ", ", config.hidden_size, ", ", config.intermediate_size, " and ",
              config.num_hidden_layers);
  const nn::WeightInit init{.initializer_range = config.initializer_range,
                            .tensor_options = tensor_options_};
  const Tensor table = init.matrix(config.vocab_size, config.hidden_size);
  if (const std::optional<int64_t> padding = config.pad_token_id; padding.has_value()) {
    TORCH_CHECK(*padding >= 0 && *padding < config.vocab_size, "CausalLM: pad_token_id ", *padding,
                " is outside the vocabulary of ", config.vocab_size);
    table[*padding].zero_();
  }
  embed_tokens = register_module(
      "embed_tokens",
      torch::nn::Embedding(torch::nn::EmbeddingOptions(config.vocab_size, config.hidden_size)
                               .padding_idx(config.pad_token_id)
                               ._weight(table)));
  embed_tokens->options._weight(Tensor());  // or a clone would share the table
  layers = {};
  for (int64_t i = 0; i < config.num_hidden_layers; ++i) {
    layers.push_back(DecoderLayer(config, i, init));
  }
  register_module("layers", layers.list);
  norm = register_module("norm",
                         nn::RMSNorm(config.hidden_size, config.rms_norm_eps, tensor_options_));
}

DecoderCache DecoderImpl::new_cache(int64_t batch, int64_t capacity) const {
  TORCH_CHECK(batch >= 0 && capacity >= 0, "CausalLM: a cache cannot have ", batch, " samples of ",
              capacity, " tokens");
  const Tensor& weight = embed_tokens->weight;
  const at::DeviceType device = weight.device().type();
  const bool is_cast =
      at::autocast::is_autocast_enabled(device) && weight.scalar_type() != at::kDouble;
  const auto allocate = [&] {
    return at::empty({config.num_hidden_layers, batch,
                      config.num_key_value_heads.value_or(config.num_attention_heads), capacity,
                      config.head_dim.value_or(config.hidden_size / config.num_attention_heads)},
                     weight.options().dtype(is_cast ? at::autocast::get_autocast_dtype(device)
                                                    : weight.scalar_type()));
  };
  return {.keys = allocate(),
          .values = allocate(),
          .lengths = at::zeros({batch}, weight.options().dtype(at::kLong))};
}

Tensor DecoderImpl::forward(const Tensor& input_ids, const DecoderInputs& inputs) {
  TORCH_CHECK(input_ids.dim() == 2, "CausalLM: input_ids must be [B, L], but has shape ",
              input_ids.sizes());
  if (inputs.attention_mask.defined()) {
    check_like_ids("attention_mask", inputs.attention_mask, input_ids);
  }
  domain_.check_same(input_ids,
                     "CausalLM: the members of a domain must pass the same whole input_ids");
  DecoderCache* cache = inputs.cache;
  const at::AutoGradMode mode(at::GradMode::is_enabled() && cache == nullptr);
  Tensor x =
      ops::embedding(embed_tokens->weight, domain_.part_of(input_ids, 1), config.pad_token_id);
  nn::TokenPlaces places{.position_ids = nn::document_positions(
                             inputs.cu_seqlens, input_ids.size(1), input_ids.device()),
                         .cu_seqlens = inputs.cu_seqlens,
                         .key_mask = inputs.attention_mask,
                         .length = input_ids.size(1)};
  if (cache != nullptr) {
    TORCH_CHECK(!inputs.cu_seqlens.defined(),
                "CausalLM: packed documents cannot share a cache; give each its own sample");
    TORCH_CHECK(cache->keys.dim() == 5 && cache->keys.size(0) == config.num_hidden_layers &&
                    cache->keys.size(1) == input_ids.size(0),
                "CausalLM: the cache has shape ", cache->keys.sizes(),
                ", but needs the layer count ", config.num_hidden_layers, " and the batch size ",
                input_ids.size(0), " first");
    places.position_ids = places.position_ids + cache->lengths.unsqueeze(1);
    append_mask(*cache, inputs.attention_mask, places.position_ids);
    places.key_mask = cache->key_mask;
  }
  places.position_ids = inputs.position_ids.defined() ? inputs.position_ids : places.position_ids;

  Tensor residual;
  for (int64_t i = 0; i < config.num_hidden_layers; ++i) {
    layers[i]->forward(x, residual, places,
                       cache != nullptr ? std::optional(nn::LayerCache{
                                              cache->keys[i], cache->values[i], cache->lengths})
                                        : std::nullopt);
  }
  if (cache != nullptr) {
    cache->lengths.add_(input_ids.size(1));
  }
  return norm->add(x, residual).normed;
}

CausalLMImpl::CausalLMImpl(DecoderConfig config_, at::TensorOptions tensor_options)
    : config(std::move(config_)), tensor_options_(tensor_options) {
  CausalLMImpl::reset();
}

void CausalLMImpl::reset() {
  model = register_module("model", Decoder(config, tensor_options_));
  if (!config.tie_word_embeddings) {
    const nn::WeightInit init{.initializer_range = config.initializer_range,
                              .tensor_options = tensor_options_};
    lm_head = register_module("lm_head",
                              init.linear(config.hidden_size, config.vocab_size, /*bias=*/false));
  }
}

const Tensor& CausalLMImpl::head_weight() const {
  return lm_head.is_empty() ? model->embed_tokens->weight : lm_head->weight;
}

Tensor CausalLMImpl::head(const Tensor& hidden_states) const {
  return at::linear(hidden_states, head_weight());
}

Tensor CausalLMImpl::forward(const Tensor& input_ids, const DecoderInputs& inputs) {
  const at::AutoGradMode mode(at::GradMode::is_enabled() && inputs.cache == nullptr);
  return head(model(input_ids, inputs));
}

Tensor CausalLMImpl::token_losses(const Tensor& input_ids, const DecoderInputs& inputs,
                                  const Tensor& labels) {
  const at::AutoGradMode mode(at::GradMode::is_enabled() && inputs.cache == nullptr);
  const Tensor hidden_states = model(input_ids, inputs);
  // The last token is ignored and not cut off, so that the hidden states need no copy.
  const Tensor targets = at::constant_pad_nd(next_tokens(input_ids, inputs, labels),
                                             {0, input_ids.size(1) > 0 ? 1 : 0}, kIgnored);
  const Tensor own = ops::linear_cross_entropy(hidden_states, head_weight(),
                                               domain_.part_of(targets, 1), kIgnored);
  return domain_.all_gather(own, 1, input_ids.size(1)).slice(1, 0, -1);
}

Tensor CausalLMImpl::loss(const Tensor& input_ids, const DecoderInputs& inputs,
                          const Tensor& labels) {
  const Tensor total = token_losses(input_ids, inputs, labels).sum();
  return total / next_tokens(input_ids, inputs, labels).ne(kIgnored).sum().clamp_min(1);
}

CausalLM load_causal_lm(const std::filesystem::path& folder, at::TensorOptions tensor_options) {
  DecoderConfig config = DecoderConfig::read(folder);
  train::NamedTensors stored = io::read_safetensors(folder).tensors;
  // Older files hold the rotation's frequencies, which follow from the config.
  std::erase_if(stored,
                [](const auto& named) { return named.first.ends_with(".rotary_emb.inv_freq"); });
  if (auto head = config.tie_word_embeddings ? stored.extract("lm_head.weight")
                                             : decltype(stored)::node_type();
      !head.empty()) {
    const Tensor& table =
        stored.try_emplace("model.embed_tokens.weight", head.mapped()).first->second;
    TORCH_CHECK(
        table.equal(head.mapped()), folder.string(),
        ": the config has tie_word_embeddings, but lm_head.weight differs from the embedding");
  }
  const double initializer_range = std::exchange(config.initializer_range, 0);
  CausalLM model(config, tensor_options);
  model->config.initializer_range = initializer_range;
  train::load_state_dict(*model, stored);
  model->eval();
  return model;
}

}  // namespace offgrid::models
