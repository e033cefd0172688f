// Scenes whose points have labels.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "common/fingerprint.h"
#include "train_points/solids.h"

namespace offgrid::examples {

struct LabelledScene {
  at::Tensor xyz;     // finite float64 [N, 3]
  at::Tensor labels;  // int64 [N], which count the set's classes
};

struct SceneSet {
  std::string name;
  std::vector<std::string> classes;
  std::vector<LabelledScene> train;
  std::vector<LabelledScene> test;
  Fingerprint fingerprint;  // of the files
};

// `count` rooms to train on, and a quarter as many to test.
SceneSet generate_scenes(int64_t count);

// A folder with clouds in train/ and test/, and optionally classes.txt. Without that file, the
// classes are the labels that the training clouds have, and are named by their numbers.
SceneSet read_scenes(const std::filesystem::path& folder);

}  // namespace offgrid::examples
