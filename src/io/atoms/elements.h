#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace offgrid::io {

constexpr int64_t kLastElement = 118;

// Of a symbol in any case, or of a number.
std::optional<int64_t> atomic_number(std::string_view species);

}  // namespace offgrid::io
