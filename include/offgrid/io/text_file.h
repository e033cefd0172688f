// Plain text, such as a corpus.
#pragma once

#include <filesystem>
#include <string>

namespace offgrid::io {

/// Reads UTF-8 of up to 16 GiB, without any byte-order mark, and with "\n" at the end of each line.
/// Any other encoding throws `c10::Error` naming the file and, where there is one, the line.
std::string read_text(const std::filesystem::path& path);

}  // namespace offgrid::io
