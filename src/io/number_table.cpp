#include "io/number_table.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include <ATen/ops/tensor.h>

#include "io/files.h"

namespace offgrid::io {
namespace {

constexpr uintmax_t kMaxFileBytes = uintmax_t{16} << 30U;
constexpr std::string_view kBlank = " \t";
constexpr size_t kNowhere = std::string_view::npos;

std::string_view trim(std::string_view text, std::string_view unwanted = kBlank) {
  const size_t first = text.find_first_not_of(unwanted);
  return first == kNowhere ? "" : text.substr(first, text.find_last_not_of(unwanted) - first + 1);
}

// Empty fields at the end are a spreadsheet's padding.
void split(std::string_view line, std::vector<std::string_view>& fields) {
  std::string_view separators = kBlank;
  if (line.find(';') != kNowhere) {
    separators = ";";
  } else if (line.find(',') != kNowhere) {
    separators = ",";
  }
  fields.clear();
  while (!line.empty()) {
    const size_t end = std::min(line.find_first_of(separators), line.size());
    fields.push_back(trim(line.substr(0, end), " \t\""));
    line = trim(line.substr(std::min(end + 1, line.size())));
  }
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

bool has_digit_first(std::string_view field) {
  return !field.empty() && field.find_first_of("0123456789") <= field.find_first_not_of("+-.");
}

// "23,05" would otherwise read as the two columns 23 and 5.
bool has_decimal_comma(std::string_view line) {
  for (size_t at = line.find(",0"); at != kNowhere; at = line.find(",0", at + 1)) {
    if (at + 2 < line.size() && line[at + 2] >= '0' && line[at + 2] <= '9') {
      return true;
    }
  }
  return false;
}

// A spreadsheet writes a failed cell as #N/A, #REF! and the like, which must not pass for a
// comment.
std::string_view without_comment(std::string_view line) {
  constexpr std::array<std::string_view, 7> kFailedCells{"#N/A",  "#DIV/0!", "#NAME?", "#NULL!",
                                                         "#NUM!", "#REF!",   "#VALUE!"};
  const size_t mark = std::min(line.find('#'), line.size());
  const auto starts_there = [&](std::string_view cell) {
    return line.substr(mark).starts_with(cell);
  };
  return std::ranges::any_of(kFailedCells, starts_there) ? line : line.substr(0, mark);
}

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 40;
  return "'" + std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace

NumberTable::NumberTable(const std::filesystem::path& path) : file_(path.string()) {
  std::ifstream stream = open_for_reading(path);
  const uintmax_t bytes = std::filesystem::file_size(path);
  TORCH_CHECK(bytes <= kMaxFileBytes, file_, ": has ", bytes, " bytes, and the limit is ",
              kMaxFileBytes);
  std::string content(bytes, ' ');
  stream.read(content.data(), static_cast<std::streamsize>(bytes));
  TORCH_CHECK(stream.good(), file_, ": cannot be read");
  TORCH_CHECK(content.find('\0') == kNowhere, file_, ": is not plain text; save it as UTF-8");

  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string_view text = content;
  text.remove_prefix(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  for (int64_t number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    add_line(trim(without_comment(text.substr(0, end))), number);
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
  }
  fields_.clear();
}

void NumberTable::add_line(std::string_view line, int64_t number) {
  split(line, fields_);
  if (fields_.empty()) {
    return;
  }
  const auto is_word = [](std::string_view field) {
    return !has_digit_first(field) && !field.starts_with('#') && !parse_number(field).has_value();
  };
  if (lines_.empty() && !has_header_ && std::ranges::all_of(fields_, is_word)) {
    has_header_ = true;
    return;
  }
  TORCH_CHECK(!has_decimal_comma(line), at_line(number), ": ", excerpt(line),
              " seems to have a comma inside a number; write numbers like 1234.5");
  for (const std::string_view field : fields_) {
    const std::optional<double> value = parse_number(field);
    TORCH_CHECK(value.has_value(), at_line(number), ": ", excerpt(field), " is not a number",
                field.find(',') != kNowhere ? "; write numbers like 1234.5" : "");
    values_.push_back(*value);
  }
  const auto count = static_cast<int64_t>(fields_.size());
  TORCH_CHECK(lines_.empty() || count == columns_, at_line(number), ": has ", count,
              " values, but line ", lines_.front(), " has ", columns_);
  columns_ = count;
  lines_.push_back(number);
}

std::string NumberTable::at_line(int64_t number) const {
  return file_ + ", line " + std::to_string(number);
}

std::string NumberTable::where(int64_t row) const { return at_line(lines_.at(row)); }

void NumberTable::expect_columns(int64_t count, std::string_view meaning) {
  TORCH_CHECK(rows() == 0 || columns_ == count, where(0), ": expected ", meaning, ", but found ",
              columns_, " values");
  columns_ = count;
}

at::Tensor NumberTable::integers() const {
  const auto inexact = std::ranges::find_if(values_, [](double value) {
    return std::trunc(value) != value || std::abs(value) >= 0x1p53;
  });
  TORCH_CHECK(inexact == values_.end(), where((inexact - values_.begin()) / columns_), ": ",
              *inexact, " is not a whole number below 2^53");
  return at::tensor(values_, at::kDouble).to(at::kLong).view({rows(), columns_});
}

at::Tensor NumberTable::floats() const {
  const auto unfit = std::ranges::find_if_not(
      values_, [](double value) { return std::abs(value) <= std::numeric_limits<float>::max(); });
  TORCH_CHECK(unfit == values_.end(), where((unfit - values_.begin()) / columns_), ": ", *unfit,
              " is not a finite float32 value");
  return at::tensor(values_, at::kDouble).to(at::kFloat).view({rows(), columns_});
}

}  // namespace offgrid::io
