#include "io/number_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <limits>
#include <optional>

#include <ATen/ops/tensor.h>

namespace offgrid::io {
namespace {

bool has_digit_first(std::string_view field) {
  return !field.empty() && field.find_first_of("0123456789") <= field.find_first_not_of("+-.");
}

// As in 0,5 and 1.234,5.
bool is_number_with_comma(std::string_view field) {
  return has_digit_first(field) && std::ranges::count(field, ',') == 1 &&
         field.find_first_not_of("0123456789+-.,eE") == kNowhere;
}

bool names_total(std::string_view field) {
  constexpr std::array<std::string_view, 6> kNames{"total", "totals", "grand total",
                                                   "sum",   "mean",   "average"};
  return std::ranges::count(kNames, lower_case(trim(field, ":"))) > 0;
}

bool has_leading_zero(std::string_view field) {
  return field.size() > 1 && field[0] == '0' && field[1] >= '0' && field[1] <= '9';
}

std::string_view without_comment(std::string_view line) {
  if (line.find('#') == kNowhere) {
    return line;
  }
  const size_t mark = std::min(find_unquoted(line, "#"), line.size());
  return is_comment(line.substr(mark)) ? line.substr(0, mark) : line;
}

}  // namespace

NumberTable::NumberTable(const std::filesystem::path& path, TableFormat format)
    : file_(path.string()), format_(std::move(format)) {
  Lines lines(path);
  if (format_.find_columns != nullptr) {
    find_header(lines);
  }
  for (int64_t i = 0; header_.empty() && i < format_.id_columns; ++i) {
    needed_columns_.push_back(i);
  }
  std::string first_hash_id;
  int64_t hash_ids = 0;
  while (const std::optional<std::string_view> line = lines.next()) {
    const std::string_view text = trim(*line);
    if (is_row_with_hash_id(text)) {
      first_hash_id = hash_ids++ > 0 ? first_hash_id : lines.where() + ": " + excerpt(text);
      add_row(lines);
    } else if (is_comment(text) || text.starts_with('%')) {
      add_comment(text, lines);
    } else if (!text.empty()) {
      add_line(format_.cut_line ? format_.cut_line(*line, lines, rows()) : *line, lines);
    }
  }
  // Among other rows, these may have been commented out.
  TORCH_CHECK(hash_ids == 0 || hash_ids == rows(), first_hash_id,
              " may be a row or a comment; put the id in double quotes, or a space after the '#'");
  TORCH_CHECK(rows() < 2 || total_row_ != rows() - 1, where(total_row_),
              ": seems to be a spreadsheet's row of totals; remove it");
  fields_.clear();
  format_ = {};
}

// Leaves `lines` after the header, or at the start if a row that may be data comes first.
void NumberTable::find_header(Lines& lines) {
  constexpr int64_t kMaxTitleLines = 100;
  while (!lines.rest().empty() && lines.number() < kMaxTitleLines) {
    const std::string_view line = trim(without_comment(lines.next().value_or("")));
    // ROS starts its header with "%time,".
    if (line.starts_with('%') && (separators_of(line) == kBlank || line.find(' ') != kNowhere)) {
      continue;
    }
    // Between tabs, a name may hold spaces.
    if (try_header(line, "\t") || try_header(line, separators_of(line))) {
      return;
    }
    if (std::ranges::count_if(fields_, is_number) > std::ssize(fields_) / 2) {
      break;
    }
  }
  header_.clear();
  lines.rewind();
}

bool NumberTable::try_header(std::string_view line, std::string_view separators) {
  split_at(line, separators, fields_);
  while (!fields_.empty() && fields_.back().empty()) {
    fields_.pop_back();
  }
  if (separators == "\t" && std::ranges::count(fields_, "") > 0) {  // they only align the names
    return false;
  }
  header_.assign(fields_.begin(), fields_.end());
  needed_columns_ = format_.find_columns(header_);
  header_separators_ = needed_columns_.empty() ? "" : separators;
  return !needed_columns_.empty();
}

// Whether the header's separators give a field for each name. Text may then hold the others.
bool NumberTable::split_like_header(std::string_view line) {
  if (header_separators_.empty()) {
    return false;
  }
  split_at(line, header_separators_, fields_);
  while (fields_.size() > header_.size() && fields_.back().empty()) {
    fields_.pop_back();
  }
  return fields_.size() == header_.size() &&
         std::ranges::all_of(needed_columns_, [&](int64_t i) { return is_number(fields_[i]); });
}

// As "#1,10,20,30" is under the header "id,x,y,z".
bool NumberTable::is_row_with_hash_id(std::string_view line) {
  const bool has_hash = line.size() > 1 && is_comment(line) && kBlank.find(line[1]) == kNowhere;
  return (has_hash || line.starts_with('%')) && split_like_header(line);
}

void NumberTable::add_comment(std::string_view line, const Lines& lines) {
  // Its line of sizes would pass for a row, and it counts from 1.
  TORCH_CHECK(!line.starts_with("%%MatrixMarket"), lines.where(),
              ": is a Matrix Market file; save it as a plain list that counts from 0");
  if (!lines_.empty() || format_.find_columns == nullptr) {
    return;
  }
  split_fields(trim(line.substr(line.find(':') + 1), "#% \t"), fields_);  // as in "Columns: x y z"
  std::vector<std::string> names(fields_.begin(), fields_.end());
  const bool is_named = !format_.find_columns(names).empty();
  if (is_named || !has_named_comment_) {
    comment_header_ = std::move(names);
    has_named_comment_ = is_named;
  }
}

void NumberTable::add_line(std::string_view line, const Lines& lines) {
  // A '#' is text, as in the colour #ff0000, only if the row needs it to be whole.
  const std::string_view data = without_comment(line);
  if (split_like_header(data) || (data.size() < line.size() && split_like_header(line))) {
    add_row(lines);
    return;
  }
  TORCH_CHECK(header_separators_.empty() || std::ranges::count(data, '"') % 2 == 0, lines.where(),
              ": has a quote without its partner; a quoted value must stay on one line");
  split_fields(trim(data), fields_);
  if (fields_.empty()) {
    return;
  }
  const auto is_word = [](std::string_view field) {
    return !has_digit_first(field) && !field.starts_with('#') && !is_number(field);
  };
  if (lines_.empty() && header_.empty() && std::ranges::all_of(fields_, is_word)) {
    header_.assign(fields_.begin(), fields_.end());
    return;
  }
  check_decimal_commas(data, lines);
  const auto separators = std::ranges::count_if(data, [](char c) { return c == ',' || c == ';'; });
  if (!header_separators_.empty() && separators + 1 >= std::ssize(header_)) {
    fields_.resize(std::max(fields_.size(), header_.size()));  // the last cells may be empty
  }
  add_row(lines);
}

// "23,05" would otherwise read as the two columns 23 and 5. A leading zero is innocent where a
// header counts the columns, after an id, and in a longer row that has decimal points.
void NumberTable::check_decimal_commas(std::string_view line, const Lines& lines) const {
  if (fields_.size() == header_.size() || (fields_.size() > 2 && line.find('.') != kNowhere)) {
    return;
  }
  for (size_t i = format_.id_columns + 1; i < fields_.size(); ++i) {
    TORCH_CHECK(!has_leading_zero(fields_[i]) || line[fields_[i].data() - line.data() - 1] != ',',
                lines.where(), ": ", excerpt(line),
                " seems to have a comma inside a number; write numbers like 1234.5, or name the "
                "columns in a header row");
  }
}

void NumberTable::add_row(const Lines& lines) {
  const int64_t count = std::ssize(fields_);
  for (int64_t i = 0; i < count; ++i) {
    const std::optional<double> number = parse_number(fields_[i]);
    if (number.has_value()) {
      values_.push_back(*number);
    } else if (needed_columns_.empty() || std::ranges::count(needed_columns_, i) > 0 ||
               is_number_with_comma(fields_[i])) {
      values_.push_back(lines.real(fields_[i]));  // throws
    } else {
      values_.push_back(std::numeric_limits<double>::quiet_NaN());
      if (i == 0 && names_total(fields_[i])) {
        total_row_ = rows();
      }
      if (!first_text_.contains(i)) {
        first_text_[i] = lines.where() + ": " + excerpt(fields_[i]) + " is not a number";
      }
    }
  }
  TORCH_CHECK(lines_.empty() || count == columns_, lines.where(), ": has ", count,
              " values, but line ", lines_.front(), " has ", columns_);
  columns_ = count;
  lines_.push_back(lines.number());
}

void NumberTable::expect_numbers(int64_t column, std::string_view cure) const {
  TORCH_CHECK(!first_text_.contains(column), first_text_.at(column), cure);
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
  first_text_.clear();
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
