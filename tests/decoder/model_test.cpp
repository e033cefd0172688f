// The decoder as a whole: its files, its cache, its loss and its sampling.
#include <nlohmann/json.hpp>

#include "offgrid/io/safetensors.h"
#include "offgrid/io/text_file.h"
#include "offgrid/models/generation.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/weights.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using models::CausalLM;
using models::DecoderConfig;
using models::DecoderInputs;
using Json = nlohmann::json;

std::string config_with(const Json& changes = Json::object()) {
  Json config{{"model_type", "llama"},    {"vocab_size", 24},        {"hidden_size", 32},
              {"intermediate_size", 40},  {"num_hidden_layers", 2},  {"num_attention_heads", 4},
              {"num_key_value_heads", 2}, {"initializer_range", 0.2}};
  config.update(changes);
  return config.dump();
}

class Decoders : public DeviceTest {
 protected:
  static CausalLM model_with(const Json& changes = Json::object()) {
    CausalLM model(DecoderConfig::parse(config_with(changes)), at::device(device()));
    return model;
  }
  static Tensor ids(int64_t batch, int64_t length) {
    return at::randint(24, {batch, length}, longs({}).options());
  }

  // The logits, with the tokens given to a cache in parts of these sizes.
  static Tensor in_parts(CausalLM& model, const Tensor& tokens, at::IntArrayRef sizes,
                         const Tensor& mask = {}) {
    models::DecoderCache cache = model->model->new_cache(tokens.size(0), tokens.size(1));
    Tensors logits;
    for (const Tensor& part : tokens.split_with_sizes(sizes, 1)) {
      const bool masks = mask.defined() && logits.empty();
      logits.push_back(
          model(part, DecoderInputs{.attention_mask = masks ? mask.slice(1, 0, sizes[0]) : Tensor(),
                                    .cache = &cache}));
    }
    return at::cat(logits, 1);
  }
};
OFFGRID_ON_EACH_DEVICE(Decoders);

TEST_P(Decoders, DecodeAsTheFullPass) {
  const Tensor tokens = ids(2, 50);
  const Tensor mask = at::arange(50, device()) >= longs({0, 4}).unsqueeze(1);
  for (const char* type : {"llama", "mistral", "qwen2", "qwen3"}) {
    CausalLM model = model_with({{"model_type", type},
                                 {"sliding_window", 4},
                                 {"use_sliding_window", true},
                                 {"max_window_layers", 1}});
    EXPECT_TRUE(close(in_parts(model, tokens, {20, 1, 1, 9, 19}), model(tokens), 1e-4, 1e-4))
        << type;
    EXPECT_TRUE(close(in_parts(model, tokens, {7, 1, 42}, mask), model(tokens, DecoderInputs{mask}),
                      1e-4, 1e-4))
        << type;
  }
}

TEST_P(Decoders, GiveLlamaNoWindow) {
  CausalLM windowed = model_with({{"sliding_window", 4}});
  CausalLM plain = model_with();
  train::load_state_dict(*plain, train::state_dict(*windowed));
  const Tensor tokens = ids(1, 20);
  EXPECT_TRUE(same(windowed(tokens), plain(tokens)));
  EXPECT_TRUE(close(in_parts(windowed, tokens, {18, 1, 1}), plain(tokens), 1e-4, 1e-4));
}

TEST_P(Decoders, SeparateDocumentsByTheirOffsetsAlone) {
  CausalLM model = model_with();
  const Tensor tokens = ids(1, 30);
  const Tensor alone = model(tokens.slice(1, 12));
  const Tensor offsets = longs({0, 12, 30});
  EXPECT_TRUE(
      close(model(tokens, DecoderInputs{.cu_seqlens = offsets}).slice(1, 12), alone, 1e-4, 1e-4));
  const DecoderInputs restarted{.position_ids = nn::document_positions(offsets, 30, device())};
  EXPECT_FALSE(close(model(tokens, restarted).slice(1, 12), alone, 0.1, 0.1));
}

TEST_P(Decoders, ScoreOnlyTheTokensThatFollowAnother) {
  CausalLM model = model_with({{"tie_word_embeddings", true}});
  const Tensor tokens = ids(1, 8);
  const DecoderInputs inputs{.attention_mask = longs({0, 1, 1, 1, 1, 1, 1, 1}).unsqueeze(0),
                             .cu_seqlens = longs({0, 4, 7})};
  const Tensor counts = floats({0, 1, 1, 0, 1, 1, 0});
  const Tensor expected = at::cross_entropy_loss(model(tokens, inputs)[0].slice(0, 0, -1),
                                                 tokens[0].slice(0, 1), {}, at::Reduction::None) *
                          counts;
  EXPECT_TRUE(close(model->token_losses(tokens, inputs)[0], expected, 1e-5, 1e-5));
  const Tensor& table = model->model->embed_tokens->weight;
  EXPECT_TRUE(close(gradient(model->loss(tokens, inputs), table), gradient(expected / 4, table),
                    1e-4, 1e-5));
}

TEST_P(Decoders, StayCloseUnderAutocastAndAfterACast) {
  CausalLM model =
      model_with({{"model_type", "qwen3"}, {"head_dim", 16}, {"initializer_range", 0.1}});
  const Tensor tokens = ids(2, 40);
  const DecoderInputs far{.position_ids =
                              at::arange(100'000, 100'040, tokens.options()).unsqueeze(0)};
  const Tensor exact = model(tokens, far);
  const Tensor& weight = model->model->layers[0]->input_layernorm->weight;
  const Tensor exact_gradient = gradient(model->loss(tokens), weight);
  Tensor loss;
  {
    const train::AutocastGuard autocast(device().type(), at::kBFloat16);
    EXPECT_TRUE(close(model(tokens, far), exact, 0, 0.08));
    EXPECT_TRUE(close(in_parts(model, tokens, {39, 1}), exact, 0, 0.08));
    loss = model->loss(tokens);
  }
  EXPECT_TRUE(close(gradient(loss, weight), exact_gradient, 0,
                    0.1 * exact_gradient.abs().max().item<double>()));
  model->to(at::kBFloat16);
  EXPECT_TRUE(close(model(tokens, far), exact, 0, 0.08));
}

TEST_P(Decoders, LoadAFolderAndClone) {
  const ScratchFolder folder;
  const Json changes{{"tie_word_embeddings", true},
                     {"eos_token_id", {3, 4}},
                     {"mlp_bias", true},
                     {"unheard_of", {1}}};
  folder.write("config.json", "\xEF\xBB\xBF" + config_with(changes));
  CausalLM saved = model_with(changes);
  io::TensorFile file{train::state_dict(*saved)};
  file.tensors["lm_head.weight"] = saved->model->embed_tokens->weight.detach();
  file.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = at::ones({4});
  io::write_safetensors(folder.path() / "model.safetensors", file);

  CausalLM loaded = models::load_causal_lm(folder.path(), at::device(device()));
  const Tensor tokens = ids(1, 9);
  EXPECT_TRUE(same(loaded(tokens), saved(tokens)));
  EXPECT_EQ(loaded->config.eos_token_ids, (std::vector<int64_t>{3, 4}));
  EXPECT_TRUE(
      same(CausalLM(std::dynamic_pointer_cast<models::CausalLMImpl>(loaded->clone()))(tokens),
           saved(tokens)));
  EXPECT_FALSE(saved->clone()->parameters()[0].is_alias_of(saved->model->embed_tokens->weight));

  file.tensors["lm_head.weight"] = at::zeros({24, 32});
  io::write_safetensors(folder.path() / "model.safetensors", file);
  EXPECT_TRUE(
      fails_with([&] { models::load_causal_lm(folder.path()); }, {"lm_head.weight differs"}));
}

TEST_P(Decoders, ExplainBadInputAndGoOn) {
  CausalLM model = model_with();
  models::DecoderCache cache = model->model->new_cache(1, 4);
  EXPECT_TRUE(
      fails_with([&] { model(ids(1, 5), DecoderInputs{.cache = &cache}); }, {"the cache is full"}));
  EXPECT_TRUE(
      fails_with([&] { model(longs({1, 24}).unsqueeze(0)); }, {"embedding: index 24", "[0, 24)"}));
  EXPECT_TRUE(fails_with([&] { model(ids(1, 5), DecoderInputs{.cu_seqlens = longs({0, 4, 2})}); },
                         {"cu_seqlens falls"}));
  EXPECT_TRUE(fails_with([&] { models::generate(model, ids(1, 5), {.lengths = longs({6})}); },
                         {"lengths must be 1 to 5"}));
  EXPECT_TRUE(model(ids(1, 5)).isfinite().all().item<bool>());
}

TEST_P(Decoders, StopEachSampleAtItsToken) {
  const CausalLM model = model_with();
  const Tensor prompts = ids(2, 6);
  const auto whole = models::generate(model, prompts, {.max_new_tokens = 12});
  const int64_t stop = whole[0][4];
  const auto stopped =
      models::generate(model, prompts, {.max_new_tokens = 12, .stop_tokens = {stop}});
  for (size_t b = 0; b < 2; ++b) {
    const auto found = std::ranges::find(whole[b], stop);
    EXPECT_EQ(stopped[b],
              std::vector(whole[b].begin(), found == whole[b].end() ? found : found + 1));
  }
}

TEST_P(Decoders, WriteNoTextFromLogitsThatAreNotFinite) {
  CausalLM model = model_with();
  model->lm_head->weight.detach()[3].fill_(kNan);
  EXPECT_TRUE(fails_with([&] { models::generate(model, ids(1, 5)); }, {"are not finite"}));
}

TEST_P(Decoders, SampleByProbability) {
  const Tensor logits = floats({0.1, 0.4, 0.2, 0.3}).log().expand({20000, 4});
  const auto shares = [&](const models::Sampling& sampling) {
    return at::bincount(models::sample_tokens(logits, sampling), {}, 4) / 20000.0;
  };
  EXPECT_TRUE(close(shares({.temperature = 1}), floats({0.1, 0.4, 0.2, 0.3}), 0, 0.015));
  EXPECT_TRUE(
      close(shares({.temperature = 0.5, .top_k = 2}), floats({0, 0.64, 0, 0.36}), 0, 0.015));
  EXPECT_TRUE(close(shares({.temperature = 1, .top_p = 0.75}), floats({0, 4, 2, 3}) / 9, 0, 0.015));
}

TEST(DecoderConfigs, NameWhatIsNotSupported) {
  const std::vector<std::pair<Json, std::string>> cases{
      {{{"model_type", "gemma"}}, "model_type 'gemma' is not supported"},
      {{{"hidden_act", "gelu"}}, "hidden_act 'gelu'"},
      {{{"partial_rotary_factor", 0.5}}, "partial_rotary_factor of 0.5"},
      {{{"rope_parameters", {{"partial_rotary_factor", 0.25}}}}, "partial_rotary_factor of 0.25"},
      {{{"rope_scaling", {{"type", "yarn"}}}}, "rope_type 'yarn'"},
      {{{"rope_scaling", {{"rope_type", "llama3"}}}}, "rope_scaling: has no factor"},
      {{{"rope_scaling", {{"factor", 4}}}}, "has a factor, but no rope_type"},
      {{{"rope_theta", 0}}, "rope_theta must be positive"},
      {{{"rms_norm_eps", -1}}, "rms_norm_eps must not be negative"},
      {{{"hidden_size", nullptr}}, "has no hidden_size"},
      {{{"hidden_size", 31.5}}, "hidden_size cannot be 31.5"},
      {{{"tie_word_embeddings", "yes"}}, "tie_word_embeddings cannot be"},
      {{{"model_type", "qwen2"},
        {"use_sliding_window", true},
        {"layer_types", {"linear_attention"}}},
       "'linear_attention'"},
      {{{"num_key_value_heads", 3}}, "must divide"}};
  for (const auto& [changes, message] : cases) {
    const std::string text = config_with(changes);
    EXPECT_TRUE(fails_with([&] { CausalLM{DecoderConfig::parse(text)}; }, {message}));
  }
  EXPECT_TRUE(fails_with([] { DecoderConfig::parse("{"); }, {"is not JSON"}));
}

TEST(DecoderConfigs, TellAnAbsentKeyFromANullOne) {
  const auto mistral = [](const std::string& more) {
    return DecoderConfig::parse(
        R"({"model_type": "mistral", "vocab_size": 1, "hidden_size": 1, "intermediate_size": 1,
        "num_hidden_layers": 1, "num_attention_heads": 16)" +
        more + "}");
  };
  EXPECT_EQ(mistral("").sliding_windows, std::vector<int64_t>{4096});
  EXPECT_EQ(mistral("").num_key_value_heads, 8);
  const DecoderConfig nulls = mistral(R"(, "sliding_window": null, "num_key_value_heads": null)");
  EXPECT_EQ(nulls.sliding_windows, std::vector<int64_t>{0});
  EXPECT_EQ(nulls.num_key_value_heads, std::nullopt);
}

// OFFGRID_DATA_DIR holds transformers' results, and the folder SmolLM2-135M-Instruct.
TEST_P(Decoders, MatchTransformersOnSmolLM2) {
  const std::filesystem::path data = environment("OFFGRID_DATA_DIR");
  const std::filesystem::path folder = data / "SmolLM2-135M-Instruct";
  if (data.empty() || !std::filesystem::exists(folder)) {
    GTEST_SKIP() << "OFFGRID_DATA_DIR has no SmolLM2-135M-Instruct";
  }
  const at::NoGradGuard no_gradient;
  const io::TensorFile check = io::read_safetensors(data / "smollm2_check.safetensors");
  const Tensor tokens = check.tensors.at("in.input_ids").unsqueeze(0).to(device());
  Json windowed = Json::parse(io::read_text(folder / "config.json"));
  windowed.update({{"model_type", "mistral"}, {"sliding_window", 100}});
  const ScratchFolder mistral;
  mistral.write("config.json", windowed.dump());
  std::filesystem::create_symlink(std::filesystem::absolute(folder / "model.safetensors"),
                                  mistral.path() / "model.safetensors");
  for (const auto& [name, path] : {std::pair<std::string, std::filesystem::path>{"full", folder},
                                   {"window", mistral.path()}}) {
    CausalLM model = models::load_causal_lm(path, at::device(device()));
    EXPECT_TRUE(
        close(model->token_losses(tokens)[0], check.tensors.at("out.loss_" + name), 0, 2e-3))
        << name;
    EXPECT_TRUE(same(
        at::tensor(models::generate(model, tokens.slice(1, 0, 128), {.max_new_tokens = 32})[0]),
        check.tensors.at("out.greedy_" + name)))
        << name;
  }
}

}  // namespace
}  // namespace offgrid::test
