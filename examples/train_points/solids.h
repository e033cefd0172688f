// Generated data: simple solids, and rooms that are furnished with them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

std::vector<std::string> solid_names();

// [points, 3] on the surface of a solid of random proportions, within about [-1, 1], with z up.
at::Tensor generate_solid(int64_t kind, int64_t points);

struct Room {
  at::Tensor xyz;     // [points, 3], in metres; the number of points varies
  at::Tensor labels;  // [points], among room_class_names
};

std::vector<std::string> room_class_names();
Room generate_room();

}  // namespace offgrid::examples
