// What the readers of data folders share.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace offgrid::examples {

// In order, and without the hidden files that archivers leave.
std::vector<std::filesystem::path> list(const std::filesystem::path& folder);

// A name on each line.
std::vector<std::string> read_class_names(const std::filesystem::path& path);

}  // namespace offgrid::examples
