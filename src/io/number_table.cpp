#include "io/number_table.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <optional>

#include <ATen/ops/tensor.h>

namespace offgrid::io {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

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

std::string_view without_comment(std::string_view line) {
  const size_t mark = std::min(line.find('#'), line.size());
  return is_comment(line.substr(mark)) ? line.substr(0, mark) : line;
}

}  // namespace

NumberTable::NumberTable(const std::filesystem::path& path, FindColumns find_columns)
    : file_(path.string()) {
  Lines lines(path);
  if (find_columns != nullptr) {
    find_header(lines, find_columns);
  }
  while (const std::optional<std::string_view> line = lines.next()) {
    const std::string_view data = trim(without_comment(*line));
    if (!data.empty()) {
      add_line(data, lines);
    } else if (lines_.empty() && !trim(*line).empty()) {
      split_fields(trim(*line, "# \t"), fields_);
      last_comment_.assign(fields_.begin(), fields_.end());
    }
  }
  fields_.clear();
}

// Leaves `lines` after the header, or at the start if a row that may be data comes first.
void NumberTable::find_header(Lines& lines, FindColumns find_columns) {
  constexpr int64_t kMostTitleLines = 100;
  const auto is_number = [](std::string_view field) { return parse_number(field).has_value(); };
  while (!lines.rest().empty() && lines.number() < kMostTitleLines) {
    split_fields(trim(without_comment(lines.next().value_or(""))), fields_);
    header_.assign(fields_.begin(), fields_.end());
    needed_columns_ = find_columns(header_);
    if (!needed_columns_.empty()) {
      return;
    }
    if (std::ranges::count_if(fields_, is_number) > std::ssize(fields_) / 2) {
      break;
    }
  }
  header_.clear();
  lines.rewind();
}

void NumberTable::add_line(std::string_view line, const Lines& lines) {
  split_fields(line, fields_);
  if (fields_.empty()) {
    return;
  }
  const auto is_word = [](std::string_view field) {
    return !has_digit_first(field) && !field.starts_with('#') && !parse_number(field).has_value();
  };
  if (lines_.empty() && header_.empty() && std::ranges::all_of(fields_, is_word)) {
    header_.assign(fields_.begin(), fields_.end());
    return;
  }
  TORCH_CHECK(!has_decimal_comma(line), lines.where(), ": ", excerpt(line),
              " seems to have a comma inside a number; write numbers like 1234.5");
  const auto separators = std::ranges::count_if(line, [](char c) { return c == ',' || c == ';'; });
  if (!needed_columns_.empty() && separators + 1 >= std::ssize(header_)) {
    fields_.resize(std::max(fields_.size(), header_.size()));  // the last cells may be empty
  }
  for (int64_t i = 0; i < std::ssize(fields_); ++i) {
    const bool is_needed = needed_columns_.empty() || std::ranges::count(needed_columns_, i) > 0;
    values_.push_back(
        is_needed ? lines.real(fields_[i])
                  : parse_number(fields_[i]).value_or(std::numeric_limits<double>::quiet_NaN()));
  }
  const auto count = static_cast<int64_t>(fields_.size());
  TORCH_CHECK(lines_.empty() || count == columns_, lines.where(), ": has ", count,
              " values, but line ", lines_.front(), " has ", columns_);
  columns_ = count;
  lines_.push_back(lines.number());
}

std::string NumberTable::where(int64_t row) const {
  return file_ + ", line " + std::to_string(lines_.at(row));
}

void NumberTable::expect_columns(int64_t count, std::string_view meaning) {
  TORCH_CHECK(rows() == 0 || columns_ == count, where(0), ": expected ", meaning, ", but found ",
              columns_, " values");
  columns_ = count;
}

void NumberTable::keep_columns(const std::vector<int64_t>& kept) {
  std::vector<double> values;
  values.reserve(rows() * kept.size());
  for (int64_t row = 0; row < rows(); ++row) {
    for (const int64_t column : kept) {
      values.push_back(values_[row * columns_ + column]);
    }
  }
  values_ = std::move(values);
  columns_ = std::ssize(kept);
}

at::Tensor NumberTable::doubles() const {
  return at::tensor(values_, at::kDouble).view({rows(), columns_});
}

at::Tensor NumberTable::integers() const {
  const auto inexact = std::ranges::find_if(values_, [](double value) {
    return std::trunc(value) != value || std::abs(value) >= 0x1p53;
  });
  TORCH_CHECK(inexact == values_.end(), where((inexact - values_.begin()) / columns_), ": ",
              *inexact, " is not a whole number below 2^53");
  return doubles().to(at::kLong);
}

at::Tensor NumberTable::floats() const {
  const auto unfit = std::ranges::find_if_not(
      values_, [](double value) { return std::abs(value) <= std::numeric_limits<float>::max(); });
  TORCH_CHECK(unfit == values_.end(), where((unfit - values_.begin()) / columns_), ": ", *unfit,
              " is not a finite float32 value");
  return doubles().to(at::kFloat);
}

at::Tensor NumberTable::node_numbers(int64_t count, int64_t nodes) const {
  const at::Tensor values = doubles().narrow(1, 0, count).contiguous();
  const auto* begin = values.const_data_ptr<double>();
  const double* end = begin + values.numel();
  const double* bad = std::find_if_not(begin, end, [&](double node) {
    return node >= 0 && node < static_cast<double>(nodes) && std::trunc(node) == node;
  });
  TORCH_CHECK(bad == end, where((bad - begin) / count), ": node ", std::setprecision(17), *bad,
              " does not exist: there are ", nodes, " nodes, which count from 0");
  return values.to(at::kLong);
}

}  // namespace offgrid::io
