// What each point format's reader gives to read_point_cloud.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

struct RawCloud {
  at::Tensor values;               // [points, columns], of any dtype
  std::vector<std::string> names;  // of the columns, or none if x, y and z come first
  std::vector<int64_t> triangles;
};

// Appends a polygon as a fan. Returns what is wrong with it, or "".
std::string add_polygon(std::vector<int64_t>& triangles, std::span<const double> corners,
                        int64_t points);

RawCloud read_ply(const std::filesystem::path& path);
RawCloud read_off(const std::filesystem::path& path);

}  // namespace offgrid::io
