// Line charts, with a panel for each channel.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

struct Chart {
  struct Curve {
    std::string name;
    at::Tensor values;  // [panels, points]; what is not finite is left out
  };

  std::string title;
  std::string x_label;
  at::Tensor x;                 // [points], rising
  bool is_logarithmic = false;  // in y
  std::vector<std::string> panels;
  std::vector<Curve> curves;  // up to four
};

// Writes SVG.
void draw_chart(const std::filesystem::path& path, const Chart& chart);

}  // namespace offgrid::examples
