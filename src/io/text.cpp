#include "io/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>

#include <c10/util/Exception.h>

#include "io/files.h"

namespace offgrid::io {

Lines::Lines(const std::filesystem::path& path, bool may_turn_binary)
    : file_(path.string()), content_(read_file(path)), rest_(content_) {
  const std::string_view text =
      may_turn_binary ? rest_.substr(0, rest_.find_first_of("\r\n")) : rest_;
  TORCH_CHECK(text.find('\0') == std::string_view::npos, file_,
              ": is not plain text; save it as UTF-8");
  rewind();
}

void Lines::rewind() {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  rest_ = std::string_view(content_).substr(
      content_.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  number_ = 0;
}

std::optional<std::string_view> Lines::next() {
  if (rest_.empty()) {
    return std::nullopt;
  }
  const std::string_view line(
      rest_.begin(), std::ranges::find_if(rest_, [](char c) { return c == '\r' || c == '\n'; }));
  rest_.remove_prefix(line.size());
  rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest_.size()));
  ++number_;
  return line;
}

const std::vector<std::string_view>& Lines::next_words() {
  words_.clear();
  while (words_.empty() && !rest_.empty()) {
    std::string_view line = next().value_or("");
    for (line = trim(line.substr(0, line.find('#'))); !line.empty();
         line = trim(line.substr(words_.back().size()))) {
      words_.push_back(line.substr(0, line.find_first_of(kBlank)));
    }
  }
  return words_;
}

void Lines::expect_bytes(double fewest) const {
  TORCH_CHECK(fewest <= static_cast<double>(rest_.size()), file_,
              ": is truncated: the counts in its header need at least ",
              c10::str(std::fixed, std::setprecision(0), fewest), " bytes, but only ", rest_.size(),
              " follow");
}

std::string Lines::where() const { return file_ + ", line " + std::to_string(number_); }

double Lines::real(std::string_view word) const {
  const std::optional<double> value = parse_number(word);
  TORCH_CHECK(value.has_value(), where(), ": ", excerpt(word), " is not a number",
              word.find(',') != std::string_view::npos ? "; write numbers like 1234.5" : "");
  return *value;
}

int64_t Lines::count(std::string_view word) const {
  const double value = real(word);
  TORCH_CHECK(value >= 0 && value < 0x1p53 && std::trunc(value) == value, where(), ": ",
              excerpt(word), " is not a whole number from 0 to 2^53");
  return static_cast<int64_t>(value);
}

std::string_view trim(std::string_view text, std::string_view unwanted) {
  const size_t first = text.find_first_not_of(unwanted);
  return first == std::string_view::npos
             ? ""
             : text.substr(first, text.find_last_not_of(unwanted) - first + 1);
}

size_t find_unquoted(std::string_view line, std::string_view wanted) {
  constexpr std::string_view kBeforeField = " \t,;";
  for (size_t i = 0; i < line.size(); ++i) {
    if (std::ranges::find(wanted, line[i]) != wanted.end()) {
      return i;
    }
    // A quote inside a field, as in 5" pipe, opens nothing; nor does one that is never closed.
    if (line[i] == '"' && (i == 0 || kBeforeField.find(line[i - 1]) != std::string_view::npos)) {
      size_t close = line.find('"', i + 1);
      while (close != std::string_view::npos && line.substr(close).starts_with("\"\"")) {
        close = line.find('"', close + 2);
      }
      i = close == std::string_view::npos ? i : close;
    }
  }
  return std::string_view::npos;
}

std::string_view separators_of(std::string_view line) {
  for (const std::string_view separator : {";", ","}) {
    if (line.find(separator) != std::string_view::npos &&
        find_unquoted(line, separator) != std::string_view::npos) {
      return separator;
    }
  }
  return kBlank;
}

void split_at(std::string_view line, std::string_view separators,
              std::vector<std::string_view>& fields) {
  fields.clear();
  while (true) {
    line = separators == kBlank ? trim(line) : line;
    const size_t end = find_unquoted(line, separators);
    fields.push_back(trim(line.substr(0, end), " \t\""));
    if (end == std::string_view::npos) {
      return;
    }
    line.remove_prefix(end + 1);
  }
}

void split_fields(std::string_view line, std::vector<std::string_view>& fields) {
  split_at(line, separators_of(line), fields);
  while (!fields.empty() && fields.back().empty()) {
    fields.pop_back();
  }
}

std::optional<double> parse_number(std::string_view field) {
  if (field.starts_with('+') && !field.starts_with("+-")) {
    field.remove_prefix(1);
  }
  double value = 0;
  const char* end = std::to_address(field.end());
  const auto parsed = std::from_chars(std::to_address(field.begin()), end, value);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(value) : std::nullopt;
}

bool is_comment(std::string_view text) {
  constexpr std::array<std::string_view, 7> kFailedCells{"#N/A",  "#DIV/0!", "#NAME?", "#NULL!",
                                                         "#NUM!", "#REF!",   "#VALUE!"};
  return text.starts_with('#') &&
         std::ranges::none_of(kFailedCells, [&](auto cell) { return text.starts_with(cell); });
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return lower;
}

bool names_time(std::string_view name) {
  constexpr std::array<std::string_view, 7> kNames{"t",    "ts",       "time",  "date",
                                                   "year", "datetime", "unixts"};
  const std::string lower = lower_case(trim(name.substr(0, name.find_first_of("(["))));
  const std::string_view whole = lower;
  // Only with a word that makes it an instant: a travel time is a duration, and may be a weight.
  return std::ranges::count(kNames, whole) > 0 || whole.find("stamp") != std::string_view::npos ||
         whole.starts_with("time_") ||
         (whole.ends_with("time") &&
          (whole.find("gps") != std::string_view::npos || whole.starts_with("unix")));
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 40;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c != '\t' && std::iscntrl(c) != 0; }, '?');
  return "'" + shown + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace offgrid::io
