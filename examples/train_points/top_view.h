// A picture of one segmented scene.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train_points/scene_set.h"

namespace offgrid::examples {

// uint8 [N, 3].
at::Tensor colours_of(const at::Tensor& labels);

// Writes a PNG of the scene from above, with its true classes beside the predicted ones, and a key.
void draw_top_view(const std::filesystem::path& path, const LabelledScene& scene,
                   const at::Tensor& predicted, const std::vector<std::string>& classes);

}  // namespace offgrid::examples
