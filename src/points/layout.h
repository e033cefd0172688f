// Checks of the batch and stack layouts, and the way from tensors to Clouds.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "core/launch.h"
#include "spatial/clouds.h"

namespace offgrid::points {

using spatial::Clouds;
using spatial::kMaxRows;

using OptionalTensor = std::optional<at::Tensor>;

// Floating point, and [B, N, 3] or [N, 3].
void check_coordinates(std::string_view op, std::string_view name, const at::Tensor& xyz,
                       bool is_stack);

// Points and centres that can be compared: the same layout, device and precision.
void check_coordinate_pair(std::string_view op, std::string_view first_label,
                           const at::Tensor& first, std::string_view second_label,
                           const at::Tensor& second, bool is_stack);

// Dense float32 or float64.
at::Tensor widened(const at::Tensor& xyz);

Clouds equal_clouds(std::string_view op, int64_t count, int64_t size);

struct Counts {
  std::string_view name;
  at::Tensor sizes;
  int64_t rows;
};

// The clouds of a stack, and of its centres if there are any. It owns their offsets.
class StackedClouds {
 public:
  StackedClouds(std::string_view op, core::Launch& launch, const at::Tensor& data,
                const Counts& of_points, const std::optional<Counts>& of_centres = std::nullopt);

  Clouds points;
  Clouds centres;

 private:
  at::Tensor offsets_;
};

}  // namespace offgrid::points
