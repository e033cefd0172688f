// The rows for whole decoders of SmolLM2-135M's sizes. The rival is the same network on the same
// weights, written with libtorch's own ops.
#include <memory>

#include <ATen/ATen.h>

#include "offgrid/models/generation.h"
#include "offgrid/train/autocast.h"

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;

models::DecoderConfig small_decoder(const Setting& setting, int64_t window) {
  return {.vocab_size = 49152,
          .hidden_size = 576,
          .intermediate_size = 1536,
          .num_hidden_layers = setting.device.is_cpu() ? 2 : 30,
          .num_attention_heads = 9,
          .num_key_value_heads = 3,
          .sliding_windows = {window},
          .tie_word_embeddings = true};
}

// The hidden states of `ids`, which follow the `past` tokens in the cache, if there is one.
Tensor plain_states(const models::CausalLM& model, const Tensor& ids,
                    const models::DecoderCache* cache = nullptr, int64_t past = 0) {
  const models::DecoderConfig& config = model->config;
  const int64_t head_dim = config.hidden_size / config.num_attention_heads;
  const int64_t end = past + ids.size(1);
  const Tensor keys = at::arange(end, ids.options());
  const Tensor distances = keys.slice(0, past).unsqueeze(1) - keys;
  const int64_t window = config.sliding_windows.front();
  const Tensor seen = (distances >= 0) & (distances < (window > 0 ? window : end));
  const Tensor steps = at::arange(0, head_dim, 2, ids.options().dtype(at::kFloat));
  const Tensor angles =
      (keys.slice(0, past).unsqueeze(1) * at::pow(config.rotary.theta, -steps / head_dim))
          .repeat({1, 2});
  const std::array turn{angles.cos(), angles.sin()};
  const auto rotated = [&](const Tensor& x) {
    const std::vector<Tensor> halves = x.chunk(2, 3);
    return (x * turn[0] + at::cat({-halves[1], halves[0]}, 3) * turn[1]).to(x.scalar_type());
  };
  const auto normed = [&](const Tensor& x, const nn::RMSNorm& norm) {
    return at::rms_norm(x, {config.hidden_size}, norm->weight, config.rms_norm_eps);
  };
  Tensor x = at::embedding(model->model->embed_tokens->weight, ids);
  for (int64_t i = 0; i < config.num_hidden_layers; ++i) {
    models::DecoderLayer layer = model->model->layers[i];
    Tensor h = normed(x, layer->input_layernorm);
    const auto heads = [&](torch::nn::Linear& projection) {
      return projection(h).unflatten(2, {-1, head_dim}).transpose(1, 2);
    };
    Tensor key = rotated(heads(layer->self_attn->k_proj));
    Tensor value = heads(layer->self_attn->v_proj);
    if (cache != nullptr) {
      cache->keys[i].slice(2, past, end).copy_(key);
      cache->values[i].slice(2, past, end).copy_(value);
      key = cache->keys[i].slice(2, 0, end);
      value = cache->values[i].slice(2, 0, end);
    }
    const int64_t group = config.num_attention_heads / key.size(1);
    h = at::scaled_dot_product_attention(rotated(heads(layer->self_attn->q_proj)),
                                         key.repeat_interleave(group, 1),
                                         value.repeat_interleave(group, 1), seen);
    x = x + layer->self_attn->o_proj(h.transpose(1, 2).flatten(2));
    h = normed(x, layer->post_attention_layernorm);
    x = x + layer->mlp->down_proj(at::silu(layer->mlp->gate_proj(h)) * layer->mlp->up_proj(h));
  }
  return normed(x, model->model->norm);
}

Contest training(const Setting& setting, int64_t length) {
  models::CausalLM model(small_decoder(setting, 512), at::device(setting.device));
  const Tensor ids = at::randint(model->config.vocab_size, {1, length},
                                 at::device(setting.device).dtype(at::kLong));
  // bfloat16 is slow on most CPUs.
  const auto autocast = [device = setting.device] {
    return train::AutocastGuard(device.type(),
                                device.is_cuda() ? std::optional(at::kBFloat16) : std::nullopt);
  };
  const Computation plain = [=](const std::vector<Tensor>&) {
    const train::AutocastGuard guard = autocast();
    const Tensor logits = model->head(plain_states(model, ids))[0].slice(0, 0, -1);
    return at::cross_entropy_loss(logits.to(at::kFloat), ids[0].slice(0, 1));
  };
  double weights = 0;
  for (const Tensor& parameter : model->parameters()) {
    weights += static_cast<double>(parameter.numel());
  }
  return {.parameters = model->parameters(),
          .ours =
              [=](const std::vector<Tensor>&) mutable {
                const train::AutocastGuard guard = autocast();
                return model->loss(ids);
              },
          .rivals = {{"libtorch's layers", plain}},
          .forward_flops = 2 * weights * static_cast<double>(length),
          .train_flops = 6 * weights * static_cast<double>(length),
          .rounds_to_16_bits = setting.device.is_cuda(),
          .is_captured = true};
}

// Each call is one token, which the host reads. The result is that token's logits.
Contest decoding(const Setting& setting, int64_t prompt_length) {
  constexpr int64_t kTokens = 2048;  // more than a timing takes
  const at::NoGradGuard no_gradient;
  models::CausalLM model(
      small_decoder(setting, 0),
      at::device(setting.device).dtype(setting.device.is_cuda() ? at::kBFloat16 : at::kFloat));
  model->eval();
  const Tensor prompt = at::randint(model->config.vocab_size, {1, prompt_length},
                                    at::device(setting.device).dtype(at::kLong));
  const auto ours = std::make_shared<models::Generation>(
      model, prompt, models::GenerationOptions{.max_new_tokens = kTokens});
  const Tensor first = ours->next().unsqueeze(0);
  const models::DecoderCache cache = model->model->new_cache(1, prompt_length + 1);
  plain_states(model, prompt, &cache);
  return {.ours =
              [=](const std::vector<Tensor>&) {
                ours->next().item<int64_t>();
                return ours->logits();
              },
          .rivals = {{"libtorch's layers",
                      [=](const std::vector<Tensor>&) {
                        const at::NoGradGuard none;
                        const Tensor logits =
                            model->head(plain_states(model, first, &cache, prompt_length))[0];
                        logits.argmax().item<int64_t>();
                        return logits.to(at::kFloat);
                      }}},
          .forward_bytes = bytes_of(model->parameters()) + bytes_of({cache.keys, cache.values}),
          .rounds_to_16_bits = setting.device.is_cuda()};
}

Row network_row(const char* workload, int64_t tokens, Contest (*make)(const Setting&, int64_t)) {
  return {"decoder", workload, "network", "bf16", [=](const Setting& setting) {
            constexpr int64_t kShort = 700;
            Contest contest = make(
                setting, setting.off(setting.scaled(setting.device.is_cpu() ? kShort : tokens)));
            contest.checked_instead = [=] { return make(setting, kShort); };
            return contest;
          }};
}

}  // namespace

std::vector<Row> decoder_network_rows() {
  return {network_row("mistral_window", 16384, training),
          network_row("llama_decode", 2048, decoding)};
}

}  // namespace offgrid::bench
