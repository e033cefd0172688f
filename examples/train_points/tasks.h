// What train_points can do. Each prints JSON lines on standard output.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/trainer.h"
#include "train_points/model.h"
#include "train_points/scene_model.h"

namespace offgrid::examples {

struct PointSettings {
  std::optional<std::filesystem::path> data;
  int64_t epochs;
  int64_t batch_size;
  int64_t samples;  // generated ones to train on, or discs in an epoch
  double learning_rate;
};

// The model's classes come from the data, and so do its points if they are 0.
void train_classifier(Trainer& trainer, const PointSettings& settings, ModelConfig config);
void train_segmenter(Trainer& trainer, const PointSettings& settings, ModelConfig config);
void train_on_scenes(Trainer& trainer, const PointSettings& settings, const std::string& network,
                     int64_t votes);

struct PredictSettings {
  std::vector<std::string> files;
  std::optional<int64_t> columns;            // of a .bin scan
  std::optional<std::filesystem::path> out;  // for labelled scenes
  int64_t seed;
  std::optional<c10::ScalarType> amp_dtype;
};

// Reports a file that cannot be labelled, and goes on. Returns whether all could be.
bool predict(PointModel& model, const PredictSettings& settings);
bool predict(SceneModel& model, const PredictSettings& settings, int64_t votes);

}  // namespace offgrid::examples
