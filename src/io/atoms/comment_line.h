// The second line of an extended XYZ frame, and the words of which it and the columns are made.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

// Each key's value, without its quotes and escapes. A bare key has "T". A line that is not valid
// pairs is the value of "comment", unless it sets a key that we interpret. `where` starts a
// message.
std::map<std::string, std::string> split_comment(std::string_view line, const std::string& where);

// Undefined for a value that stays a string. Lists in brackets become the rows of a matrix.
at::Tensor typed_value(std::string_view value);

void split_words(std::string_view text, std::string_view separators,
                 std::vector<std::string_view>& words);

std::optional<int64_t> parse_integer(std::string_view word);
std::optional<double> parse_real(std::string_view word);  // also with Fortran's exponent D
std::optional<bool> parse_boolean(std::string_view word);

}  // namespace offgrid::io
