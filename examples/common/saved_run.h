// What a trainer's model.safetensors or checkpoint.safetensors says about the run that wrote it.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "offgrid/train/weights.h"

#include "common/history.h"

namespace offgrid::examples {

// The part that both files share. Files of offgrid 0.1 have no `run`, and weights from elsewhere
// have none of the three.
struct RunRecord {
  std::string model;
  // What it takes to build the model again and to feed it.
  nlohmann::ordered_json config = nlohmann::ordered_json::object();
  // How it was trained, and on what.
  nlohmann::ordered_json run = nlohmann::ordered_json::object();

  [[nodiscard]] std::map<std::string, std::string> metadata() const;
};

struct SavedRun {
  static SavedRun read_weights(const std::filesystem::path& path);
  static SavedRun read_checkpoint(const std::filesystem::path& path);

  void load_into(torch::nn::Module& model) const;
  // Of the weights.
  [[nodiscard]] std::string fingerprint() const;

  std::string file;
  bool is_checkpoint = false;
  RunRecord record;
  train::NamedTensors weights;  // in memory, since the file may move aside while they are needed
  History history;              // of a checkpoint
};

}  // namespace offgrid::examples
