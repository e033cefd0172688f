#include "offgrid/io/text_file.h"

#include <c10/util/Exception.h>
#include <nlohmann/json.hpp>

#include "io/text.h"

namespace offgrid::io {

std::string read_text(const std::filesystem::path& path) {
  Lines lines(path);
  std::string text;
  while (const std::optional<std::string_view> line = lines.next()) {
    try {
      // The JSON writer checks that its strings are UTF-8.
      std::ignore = nlohmann::json(*line).dump();
    } catch (const nlohmann::json::type_error&) {
      TORCH_CHECK(false, lines.where(), ": is not UTF-8; save the file in that encoding");
    }
    text.append(*line).push_back('\n');
  }
  return text;
}

}  // namespace offgrid::io
