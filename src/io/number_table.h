// Text files that hold one row of numbers on each line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "io/text.h"

namespace offgrid::io {

struct TableFormat {
  // From a row's fields to the columns that the caller needs, or to none if it is not their header.
  // With such a header, titles may come before it, and text in the other columns reads as NaN.
  std::vector<int64_t> (*find_columns)(const std::vector<std::string>& names) = nullptr;

  // Without such a header, this many columns hold whole numbers, and text after them reads as NaN.
  int64_t id_columns = 0;

  // Sees each line that is no comment, with the number of rows so far. Returns the part to read.
  std::function<std::string_view(std::string_view line, const Lines& lines, int64_t rows)> cut_line;
};

// Fields are separated by semicolons, commas or white space, and may be quoted. A byte-order mark,
// any line ending, blank lines, comments after '#', lines that start with '%' and one header row of
// words are skipped.
class NumberTable {
 public:
  explicit NumberTable(const std::filesystem::path& path, TableFormat format = {});

  [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(lines_.size()); }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] const std::string& file() const { return file_; }

  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }

  // The fields of the comment above the numbers that is most likely to name them.
  [[nodiscard]] const std::vector<std::string>& comment_header() const { return comment_header_; }

  // "FILE, line N", to begin a message about a row.
  [[nodiscard]] std::string where(int64_t row) const;

  // `meaning` says what the columns should have been.
  void expect_columns(int64_t count, std::string_view meaning);

  // Throws at the column's first text, and ends the message with `cure`.
  void expect_numbers(int64_t column, std::string_view cure) const;

  // Drops the other columns, and puts these in this order.
  void keep_columns(const std::vector<int64_t>& kept);

  // [rows, columns]. The last two throw at a value that is no int64, or no finite float32.
  [[nodiscard]] at::Tensor doubles() const;
  [[nodiscard]] at::Tensor integers() const;
  [[nodiscard]] at::Tensor floats() const;

  // int64 [rows, count]: the first columns, whose values must be whole numbers in [0, nodes).
  [[nodiscard]] at::Tensor node_numbers(int64_t count, int64_t nodes) const;

 private:
  void find_header(Lines& lines);
  bool try_header(std::string_view line, std::string_view separators);
  bool split_like_header(std::string_view line);
  bool is_row_with_hash_id(std::string_view line);
  void add_comment(std::string_view line, const Lines& lines);
  void add_line(std::string_view line, const Lines& lines);
  void check_decimal_commas(std::string_view line, const Lines& lines) const;
  void add_row(const Lines& lines);

  std::string file_;
  TableFormat format_;
  int64_t columns_ = 0;
  std::vector<std::string> header_;
  std::string_view header_separators_;   // empty unless find_columns accepted the header
  std::vector<int64_t> needed_columns_;  // none stands for all
  std::vector<std::string> comment_header_;
  bool has_named_comment_ = false;
  std::map<int64_t, std::string> first_text_;  // of a column, as a message
  int64_t total_row_ = -1;                     // the last that starts with a word such as "Total"
  std::vector<double> values_;
  std::vector<int64_t> lines_;
  std::vector<std::string_view> fields_;  // of the line being read
};

}  // namespace offgrid::io
