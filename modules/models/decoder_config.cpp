#include "offgrid/models/decoder_config.h"

#include <string>

#include <nlohmann/json.hpp>

#include "offgrid/io/text_file.h"

namespace offgrid::models {
namespace {

using Json = nlohmann::json;

// The keys of one JSON object, with errors that name them.
class Settings {
 public:
  Settings(std::string source, Json object)
      : source_(std::move(source)), object_(std::move(object)) {
    TORCH_CHECK(object_.is_object(), source_, ": must be a JSON object, but is of the type ",
                object_.type_name());
  }

  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool has(const char* key) const {
    return object_.contains(key) && !object_[key].is_null();
  }
  [[nodiscard]] bool is_list(const char* key) const { return has(key) && object_[key].is_array(); }
  [[nodiscard]] Settings object(const char* key) const {
    return {c10::str(source_, ": ", key), has(key) ? object_[key] : Json::object()};
  }

  template <class T>
  [[nodiscard]] T required(const char* key) const {
    TORCH_CHECK(has(key), source_, ": has no ", key);
    const Json& value = object_[key];
    // The library would cut a fraction short.
    bool fits = !std::is_same_v<T, int64_t> || value.is_number_integer();
    T result{};
    try {
      value.get_to(result);
    } catch (const Json::exception&) {
      fits = false;
    }
    TORCH_CHECK(fits, source_, ": ", key, " cannot be ", value.dump());
    return result;
  }

  // If the key is absent or null.
  template <class T>
  [[nodiscard]] T get(const char* key, const T& otherwise) const {
    return has(key) ? required<T>(key) : otherwise;
  }

  // Null gives nothing, and an absent key `otherwise`.
  [[nodiscard]] std::optional<int64_t> nullable(const char* key,
                                                std::optional<int64_t> otherwise = {}) const {
    if (!object_.contains(key)) {
      return otherwise;
    }
    return has(key) ? std::optional(required<int64_t>(key)) : std::nullopt;
  }

 private:
  std::string source_;
  Json object_;
};

ops::RotaryOptions read_rotary(const Settings& config) {
  const Settings rope =
      config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  TORCH_CHECK(!rope.has("full_attention") && !rope.has("sliding_attention"), rope.source(),
              ": a rotation for each type of layer is not supported");
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  TORCH_CHECK(type == "default" || type == "llama3", rope.source(), ": the rope_type '", type,
              "' is not supported, only default and llama3");
  TORCH_CHECK(rope.has("rope_type") || rope.has("type") || !rope.has("factor"), rope.source(),
              ": has a factor, but no rope_type");
  for (const Settings* level : {&config, &rope}) {
    const double share = level->get("partial_rotary_factor", 1.0);
    TORCH_CHECK(share == 1, level->source(), ": a partial_rotary_factor of ", share,
                " is not supported, only 1");
  }
  ops::RotaryOptions rotary{.theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))};
  TORCH_CHECK(rotary.theta > 0, config.source(), ": rope_theta must be positive, but is ",
              rotary.theta);
  if (type == "llama3") {
    rotary.scaling = {.factor = rope.required<double>("factor"),
                      .low_freq_factor = rope.required<double>("low_freq_factor"),
                      .high_freq_factor = rope.required<double>("high_freq_factor"),
                      .original_max_position_embeddings =
                          rope.required<int64_t>("original_max_position_embeddings")};
  }
  return rotary;
}

int64_t read_window(const Settings& config) {
  const std::optional<int64_t> window = config.nullable("sliding_window", 4096);
  TORCH_CHECK(window.value_or(1) >= 1, config.source(),
              ": sliding_window must be null or at least 1, but is ", window.value_or(1));
  return window.value_or(0);
}

std::vector<int64_t> read_qwen_windows(const Settings& config, int64_t layers) {
  if (!config.get("use_sliding_window", false)) {
    return {};
  }
  std::vector<int64_t> windows;
  if (!config.has("layer_types")) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      windows.push_back(layer >= config.get<int64_t>("max_window_layers", 28) ? read_window(config)
                                                                              : 0);
    }
    return windows;
  }
  for (const std::string& type : config.required<std::vector<std::string>>("layer_types")) {
    TORCH_CHECK(type == "full_attention" || type == "sliding_attention", config.source(),
                ": the layer type '", type, "' is not supported");
    windows.push_back(type == "sliding_attention" ? read_window(config) : 0);
  }
  TORCH_CHECK(std::ssize(windows) == layers, config.source(), ": layer_types has ", windows.size(),
              " entries, but there are ", layers, " layers");
  return windows;
}

DecoderConfig read_config(const std::string& source, std::string_view text) {
  Json parsed;
  try {
    parsed = Json::parse(text);
  } catch (const Json::exception& error) {
    TORCH_CHECK(false, source, ": is not JSON: ", error.what());
  }
  const Settings config(source, std::move(parsed));
  const auto type = config.required<std::string>("model_type");
  TORCH_CHECK(type == "llama" || type == "mistral" || type == "qwen2" || type == "qwen3", source,
              ": the model_type '", type,
              "' is not supported, only llama, mistral, qwen2 and qwen3");
  const auto activation = config.get<std::string>("hidden_act", "silu");
  TORCH_CHECK(activation == "silu", source, ": the hidden_act '", activation,
              "' is not supported, only silu");
  const auto size = [&](const char* key, int64_t limit = int64_t{1} << 30) {
    const auto value = config.required<int64_t>(key);
    TORCH_CHECK(value >= 1 && value <= limit, source, ": ", key, " must be 1 to ", limit,
                ", but is ", value);
    return value;
  };
  constexpr int64_t kMaxLayers = 4096;
  DecoderConfig result{.vocab_size = size("vocab_size"),
                       .hidden_size = size("hidden_size"),
                       .intermediate_size = size("intermediate_size"),
                       .num_hidden_layers = size("num_hidden_layers", kMaxLayers),
                       .num_attention_heads = size("num_attention_heads"),
                       .head_dim = config.nullable("head_dim"),
                       .rms_norm_eps = config.get("rms_norm_eps", 1e-6),
                       .rotary = read_rotary(config),
                       .tie_word_embeddings = config.get("tie_word_embeddings", false),
                       .attention_dropout = config.get("attention_dropout", 0.0),
                       .initializer_range = config.get("initializer_range", 0.02),
                       .pad_token_id = config.nullable("pad_token_id")};
  TORCH_CHECK(result.rms_norm_eps >= 0, source, ": rms_norm_eps must not be negative, but is ",
              result.rms_norm_eps);
  // Some files count it from the end, as torch.nn.Embedding allows.
  if (result.pad_token_id.has_value() && *result.pad_token_id < 0) {
    *result.pad_token_id += result.vocab_size;
  }
  if (config.is_list("eos_token_id")) {
    result.eos_token_ids = config.required<std::vector<int64_t>>("eos_token_id");
  } else if (config.has("eos_token_id")) {
    result.eos_token_ids = {config.required<int64_t>("eos_token_id")};
  }

  std::optional<int64_t> usual_key_heads;
  if (type == "llama") {
    result.qkv_bias = result.o_bias = config.get("attention_bias", false);
    result.mlp_bias = config.get("mlp_bias", false);
  } else if (type == "mistral") {
    usual_key_heads = 8;
    result.sliding_windows = {read_window(config)};
  } else {
    usual_key_heads = 32;
    result.sliding_windows = read_qwen_windows(config, result.num_hidden_layers);
    result.qk_norm = type == "qwen3";
    result.o_bias = result.qk_norm && config.get("attention_bias", false);
    result.qkv_bias = !result.qk_norm || result.o_bias;
    result.head_dim = result.qk_norm ? config.nullable("head_dim", 128) : result.head_dim;
  }
  result.num_key_value_heads = config.nullable("num_key_value_heads", usual_key_heads);
  return result;
}

}  // namespace

DecoderConfig DecoderConfig::parse(std::string_view json) {
  return read_config("config.json", json);
}

DecoderConfig DecoderConfig::read(const std::filesystem::path& path) {
  const std::filesystem::path file =
      std::filesystem::is_directory(path) ? path / "config.json" : path;
  return read_config(file.string(), io::read_text(file));
}

}  // namespace offgrid::models
