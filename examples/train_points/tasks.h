// What train_points can do. Each prints JSON lines on standard output.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/Device.h>

namespace offgrid::examples {

struct PointSettings {
  c10::Device device;
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> out;
  int64_t epochs;
  int64_t batch_size;
  int64_t samples;  // generated ones to train on
  int64_t points;
  int64_t seed;
  double learning_rate;
  bool multi_scale;
};

void train_classifier(const PointSettings& settings);
void train_segmenter(const PointSettings& settings);

// Reports a file that cannot be labelled, and goes on. Returns whether all could be.
bool predict(const PointSettings& settings, const std::filesystem::path& weights,
             const std::vector<std::string>& files);

}  // namespace offgrid::examples
