// What train_points can do. Each prints JSON lines on standard output.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/trainer.h"

namespace offgrid::examples {

struct PointSettings {
  std::optional<std::filesystem::path> data;
  int64_t epochs;
  int64_t batch_size;
  int64_t samples;  // generated ones to train on
  int64_t points;
  double learning_rate;
  bool multi_scale;
};

void train_classifier(Trainer& trainer, const PointSettings& settings);
void train_segmenter(Trainer& trainer, const PointSettings& settings);

// Reports a file that cannot be labelled, and goes on. Returns whether all could be.
bool predict(const RunOptions& options, const std::vector<std::string>& files, bool writes_scenes);

}  // namespace offgrid::examples
