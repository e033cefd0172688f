// From the decoder family's reference files to calls.
#include "offgrid/models/generation.h"
#include "offgrid/nn/neighborhood_attention.h"
#include "offgrid/ops/neighborhood_attention.h"
#include "offgrid/ops/selected_attention.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;
using List = std::vector<int64_t>;

Outputs results_of(const ops::AttentionResult& result) {
  return {{"output", result.output}, {"lse", result.lse}};
}

Outputs exact_case(Case& c) {
  const ops::AttentionOptions options{.key_mask = c.optional_input("key_mask"),
                                      .causal = c.arg<bool>("causal"),
                                      .scale = c.optional_arg<double>("scale"),
                                      .window_left = c.arg<int64_t>("window_left"),
                                      .window_right = c.arg<int64_t>("window_right"),
                                      .first_tokens = c.arg<int64_t>("first_tokens"),
                                      .cu_seqlens = c.optional_input("cu_seqlens"),
                                      .cu_seqlens_q = c.optional_input("cu_seqlens_q"),
                                      .cu_seqlens_k = c.optional_input("cu_seqlens_k"),
                                      .key_range = c.optional_input("key_range"),
                                      .softcap = c.arg<double>("softcap"),
                                      .alibi_slopes = c.optional_input("alibi_slopes"),
                                      .key_bias = c.optional_input("key_bias"),
                                      .sinks = c.optional_input("sinks")};
  if (const std::optional<Tensor> blocks = c.optional_input("block_mask"); blocks.has_value()) {
    const auto [output, lse] = ops::block_sparse_attention(
        c.input("query"), c.input("key"), c.input("value"),
        ops::BlockLayout::from_mask(*blocks, c.arg<int64_t>("block_size")), options);
    return results_of({output, lse});
  }
  return results_of(
      ops::exact_attention(c.input("query"), c.input("key"), c.input("value"), options));
}

Outputs cached_case(Case& c) {
  const Tensor keys = c.input("key_cache");
  const Tensor values = c.input("value_cache");
  Outputs outputs =
      results_of(ops::cached_attention(c.input("query"), keys, values, c.input("cache_seqlens"),
                                       c.optional_input("key"), c.optional_input("value"),
                                       {.causal = c.arg<bool>("causal"),
                                        .scale = c.optional_arg<double>("scale"),
                                        .window_left = c.arg<int64_t>("window_left"),
                                        .window_right = c.arg<int64_t>("window_right"),
                                        .first_tokens = c.arg<int64_t>("first_tokens"),
                                        .softcap = c.arg<double>("softcap"),
                                        .alibi_slopes = c.optional_input("alibi_slopes"),
                                        .sinks = c.optional_input("sinks")}));
  outputs.insert({{"key_cache", keys}, {"value_cache", values}});
  return outputs;
}

Outputs neighborhood_case(Case& c) {
  return results_of(ops::neighborhood_attention(
      c.input("query"), c.input("key"), c.input("value"),
      {c.arg<List>("kernel_size"), c.arg<List>("stride"), c.arg<List>("dilation"),
       c.arg<std::vector<bool>>("is_causal"), c.optional_arg<double>("scale")}));
}

Outputs neighborhood_layer_case(Case& c) {
  nn::NeighborhoodAttention layer(nn::NeighborhoodAttentionOptions(c.arg<int64_t>("embed_dim"),
                                                                   c.arg<int64_t>("num_heads"),
                                                                   c.arg<List>("kernel_size"))
                                      .stride(c.arg<List>("stride"))
                                      .dilation(c.arg<List>("dilation"))
                                      .is_causal(c.arg<std::vector<bool>>("is_causal"))
                                      .qkv_bias(c.arg<bool>("qkv_bias"))
                                      .qk_scale(c.optional_arg<double>("qk_scale")));
  c.load(*layer);
  return {{"output", layer(c.input("x"))}};
}

Outputs selected_case(Case& c) {
  return results_of(ops::selected_attention(
      c.input("query"), c.input("key"), c.input("value"), c.input("block_indices"),
      {c.arg<int64_t>("block_size"), c.arg<bool>("causal"), c.optional_arg<double>("scale"),
       c.optional_input("cu_seqlens")}));
}

Outputs nsa_case(Case& c) {
  const ops::NsaOptions options{.block_size = c.arg<int64_t>("block_size"),
                                .block_counts = c.arg<int64_t>("block_counts"),
                                .window_size = c.arg<int64_t>("window_size"),
                                .cu_seqlens = c.optional_input("cu_seqlens")};
  const Tensor query = c.input("query");
  const Tensor key = c.input("key");
  return {{"output", ops::nsa_attention(query, key, c.input("value"), c.input("g_cmp"),
                                        c.input("g_slc"), c.optional_input("g_swa"), options)},
          {"block_indices", ops::nsa_block_indices(query, key, options)}};
}

Outputs nsa_layer_case(Case& c) {
  nn::NativeSparseAttention layer(nn::NativeSparseAttentionOptions()
                                      .hidden_size(c.arg<int64_t>("hidden_size"))
                                      .num_heads(c.arg<int64_t>("num_heads"))
                                      .num_kv_heads(c.arg<int64_t>("num_kv_heads"))
                                      .head_dim(c.arg<int64_t>("head_dim"))
                                      .qkv_bias(c.arg<bool>("qkv_bias"))
                                      .block_size(c.arg<int64_t>("block_size"))
                                      .block_counts(c.arg<int64_t>("block_counts"))
                                      .window_size(c.arg<int64_t>("window_size"))
                                      .rope_theta(c.arg<double>("rope_theta")));
  c.load(*layer);
  return {{"output",
           layer(c.input("hidden_states"), c.optional_input("cu_seqlens").value_or(Tensor()))}};
}

Outputs moba_case(Case& c) {
  return {{"output", ops::moba_attention(c.input("query"), c.input("key"), c.input("value"),
                                         {.moba_chunk_size = c.arg<int64_t>("moba_chunk_size"),
                                          .moba_topk = c.arg<int64_t>("moba_topk"),
                                          .cu_seqlens = c.optional_input("cu_seqlens")})}};
}

Outputs rotary_case(Case& c) {
  ops::RotaryOptions options{.theta = c.arg<double>("theta"),
                             .rotary_dim = c.optional_arg<int64_t>("rotary_dim"),
                             .interleaved = c.arg<bool>("interleaved")};
  if (const auto scaling = c.arg<nlohmann::json>("scaling"); !scaling.is_null()) {
    options.scaling = {scaling.at("factor"), scaling.at("low_freq_factor"),
                       scaling.at("high_freq_factor"),
                       scaling.at("original_max_position_embeddings")};
  }
  return {{"output", ops::rotary(c.input("x"), c.input("position_ids"), options)}};
}

models::CausalLM model_of(Case& c) {
  models::CausalLM model(models::DecoderConfig::parse(c.arg<nlohmann::json>("config").dump()));
  c.load(*model);
  return model;
}

Outputs causal_lm_case(Case& c) {
  const auto given = [&](const char* name) { return c.optional_input(name).value_or(Tensor()); };
  const models::DecoderInputs inputs{given("attention_mask"), given("cu_seqlens"),
                                     given("position_ids")};
  const Tensor logits = model_of(c)(c.input("input_ids"), inputs);
  return {{"output",
           inputs.attention_mask.defined() ? logits * inputs.attention_mask.unsqueeze(2) : logits}};
}

Outputs generation_case(Case& c) {
  const auto count = c.arg<int64_t>("new_tokens");
  models::Generation generation(model_of(c), c.input("input_ids"),
                                {.max_new_tokens = count, .lengths = c.input("lengths")});
  Tensors ids;
  Tensors logits;
  for (int64_t i = 0; i < count; ++i) {
    ids.push_back(generation.next());
    logits.push_back(generation.logits().clone());
  }
  return {{"output", at::stack(logits, 1)}, {"ids", at::stack(ids, 1)}};
}

}  // namespace

ReferenceFamily decoder_reference() {
  return {.main_output = "output",
          .ops = {{"exact_attention", exact_case},
                  {"cached_attention", cached_case},
                  {"neighborhood_attention", neighborhood_case},
                  {"neighborhood_layer", neighborhood_layer_case},
                  {"selected_attention", selected_case},
                  {"nsa_attention", nsa_case},
                  {"nsa_layer", nsa_layer_case},
                  {"moba_attention", moba_case},
                  {"rotary", rotary_case},
                  {"causal_lm", causal_lm_case},
                  {"causal_lm_generate", generation_case}}};
}

}  // namespace offgrid::test
