#include "common/saved_run.h"

#include <algorithm>
#include <utility>

#include "offgrid/train/checkpoint.h"

#include "common/fingerprint.h"
#include "common/json_text.h"
#include "common/run_folder.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr const char* kFormatVersion = "1";

RunRecord record_in(std::map<std::string, std::string> metadata, const fs::path& path) {
  const auto object = [&](const char* key) {
    Json parsed = metadata.contains(key)
                      ? Json::parse(metadata[key], nullptr, /*allow_exceptions=*/false)
                      : Json::object();
    TORCH_CHECK(parsed.is_object(), path.string(), ": its ", key, " is malformed");
    return parsed;
  };
  return {.model = metadata["model"], .config = object("config"), .run = object("run")};
}

train::NamedTensors under(const io::TensorFile& file, const std::string& prefix) {
  train::NamedTensors part;
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with(prefix)) {
      part[name.substr(prefix.size())] = tensor;
    }
  }
  return part;
}

// A checkpoint of offgrid 0.1 has no record. Its data order gives two options, and the model beside
// it gives the config, if its weights show that both are of one run.
void recover_record(SavedRun& checkpoint, const io::TensorFile& file) {
  if (file.tensors.contains("order/seed") && file.tensors.contains("order/batch_size")) {
    checkpoint.record.run = {{"seed", file.tensors.at("order/seed").item<int64_t>() -
                                          std::ssize(checkpoint.history.results)},
                             {"batch_size", file.tensors.at("order/batch_size").item<int64_t>()}};
  }
  const fs::path beside = fs::path(checkpoint.file).replace_filename(RunFolder::kModel);
  if (RunFolder::is_model(beside)) {
    const SavedRun model = SavedRun::read_weights(beside);
    const SavedRun best{.weights = under(file, "extra/best/")};
    if (model.fingerprint() == (best.weights.empty() ? checkpoint : best).fingerprint()) {
      checkpoint.record.config = model.record.config;
    }
  }
}

}  // namespace

std::map<std::string, std::string> RunRecord::metadata() const {
  return {{"format_version", kFormatVersion},
          {"model", model},
          {"config", to_text(config)},
          {"run", to_text(run)}};
}

SavedRun SavedRun::read_weights(const fs::path& path) {
  io::TensorFile file = io::read_safetensors(path);
  TORCH_CHECK(!file.metadata.contains("extra/history"), path.string(),
              ": is a checkpoint; pass it to --resume, or a model.safetensors to --weights");
  SavedRun saved{.file = path, .weights = std::move(file.tensors)};
  if (file.metadata.contains("format_version") && file.metadata.contains("model")) {
    TORCH_CHECK(file.metadata["format_version"] == kFormatVersion, path.string(),
                ": has format_version '", file.metadata["format_version"],
                "', but this program reads ", kFormatVersion);
    saved.record = record_in(file.metadata, path);
  }
  return saved;
}

SavedRun SavedRun::read_checkpoint(const fs::path& path) {
  const std::map<std::string, std::string> metadata = train::read_progress(path).extra.metadata;
  TORCH_CHECK(metadata.contains("history") && metadata.contains("model"), path.string(),
              ": was not written by one of these trainers");
  const io::TensorFile file = io::read_safetensors(path);
  SavedRun saved{.file = path,
                 .is_checkpoint = true,
                 .record = record_in(metadata, path),
                 .weights = under(file, "model/"),
                 .history = History::parse(metadata.at("history"), path)};
  if (!metadata.contains("config")) {
    recover_record(saved, file);
  }
  return saved;
}

void SavedRun::load_into(torch::nn::Module& model) const {
  try {
    train::load_state_dict(model, weights);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, file, ": ", error.what_without_backtrace());
  }
}

std::string SavedRun::fingerprint() const {
  Fingerprint fingerprint;
  for (const auto& [name, tensor] : weights) {
    fingerprint.add(name).add(tensor);
  }
  return fingerprint.text();
}

}  // namespace offgrid::examples
