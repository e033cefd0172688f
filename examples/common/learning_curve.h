// A picture of a training run.
#pragma once

#include <filesystem>
#include <vector>

namespace offgrid::examples {

// Writes an SVG plot of the training loss after each epoch, with a line for each run.
void draw_learning_curve(const std::filesystem::path& path,
                         const std::vector<std::vector<double>>& losses);

}  // namespace offgrid::examples
