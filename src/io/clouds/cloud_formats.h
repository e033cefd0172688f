// What each point format's reader gives to read_point_cloud.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "io/clouds/faces.h"

namespace offgrid::io {

struct RawCloud {
  at::Tensor values;               // [points, columns], of any dtype
  std::vector<std::string> names;  // of the columns, or none if x, y and z come first
  Faces faces;
};

// The positions of the names that mean `axis`, such as "X (m)" and CloudCompare's "//X" for "x".
std::vector<int64_t> columns_named(const std::vector<std::string>& names, std::string_view axis);

// Follows the name of a file.
constexpr std::string_view kLazProblem =
    ": is compressed (LAZ); decompress it to LAS first, with laszip or `pdal translate`";

RawCloud read_las(const std::filesystem::path& path);
RawCloud read_list(const std::filesystem::path& path);
RawCloud read_off(const std::filesystem::path& path);
RawCloud read_pcd(const std::filesystem::path& path);
RawCloud read_ply(const std::filesystem::path& path);
RawCloud read_pts(const std::filesystem::path& path);

}  // namespace offgrid::io
