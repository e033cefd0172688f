// The learning rate over a run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace offgrid::examples {

// Rises to about 1 over the first twentieth of the work, and falls along a cosine, never quite to
// 0.
inline double warm_cosine(int64_t done, int64_t total) {
  constexpr double kWarmUp = 0.05;
  const double progress = static_cast<double>(done) / static_cast<double>(total + 1);
  return std::min(progress / kWarmUp, 1.0) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace offgrid::examples
