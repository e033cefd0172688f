// Opening and replacing files, with errors that name the file and the system's reason.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace offgrid::io {

// The largest files: those that are parsed or converted in memory, and arrays read in place.
constexpr uintmax_t kMaxParsedGiB = 16;
constexpr uintmax_t kMaxArrayGiB = 1024;

std::ifstream open_for_reading(const std::filesystem::path& path, uintmax_t most_gib);

// Throws if the file ends first.
void read_exactly(std::istream& stream, const std::filesystem::path& path, void* data,
                  uint64_t bytes);

std::string read_file(const std::filesystem::path& path);

// What comes before the suffix, in order. Hidden files are left out: archives made on macOS carry a
// hidden twin of each file.
std::vector<std::string> names_ending_in(const std::filesystem::path& folder,
                                         std::string_view suffix);

// Calls `write` on a temporary file beside `path`, and renames that once it is on the disk.
void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write);
// The same for a library that opens the file itself. It exists by then, and is empty.
void replace_path(const std::filesystem::path& path,
                  const std::function<void(const std::filesystem::path&)>& write);

}  // namespace offgrid::io
