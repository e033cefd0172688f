// JSON for results and metadata.
#pragma once

#include <string>

#include <nlohmann/json.hpp>

namespace offgrid::examples {

// One line. Names from a user's files need not be UTF-8.
inline std::string to_text(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace offgrid::examples
