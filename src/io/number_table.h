// Text files that hold one row of numbers on each line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "io/text.h"

namespace offgrid::io {

// Fields are separated by semicolons, commas or white space, and may be quoted. A byte-order mark,
// any line ending, blank lines, comments after '#' and one header row of words are skipped.
class NumberTable {
 public:
  // From a row's fields to the columns that the caller needs, or to none if it is not their header.
  using FindColumns = std::vector<int64_t> (*)(const std::vector<std::string>& names);

  // With a header that `find_columns` accepts, titles may come before it, and text in the other
  // columns reads as NaN.
  explicit NumberTable(const std::filesystem::path& path, FindColumns find_columns = nullptr);

  [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(lines_.size()); }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] const std::string& file() const { return file_; }

  // The fields of the header row, and of the last comment before the numbers.
  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }
  [[nodiscard]] const std::vector<std::string>& last_comment() const { return last_comment_; }

  // "FILE, line N", to begin a message about a row.
  [[nodiscard]] std::string where(int64_t row) const;

  // `meaning` says what the columns should have been.
  void expect_columns(int64_t count, std::string_view meaning);

  // Drops the other columns, and puts these in this order.
  void keep_columns(const std::vector<int64_t>& kept);

  // [rows, columns]. The last two throw at a value that is no int64, or no finite float32.
  [[nodiscard]] at::Tensor doubles() const;
  [[nodiscard]] at::Tensor integers() const;
  [[nodiscard]] at::Tensor floats() const;

  // int64 [rows, count]: the first columns, whose values must be whole numbers in [0, nodes).
  [[nodiscard]] at::Tensor node_numbers(int64_t count, int64_t nodes) const;

 private:
  void find_header(Lines& lines, FindColumns find_columns);
  void add_line(std::string_view line, const Lines& lines);

  std::string file_;
  int64_t columns_ = 0;
  std::vector<std::string> header_;
  std::vector<int64_t> needed_columns_;  // none stands for all
  std::vector<std::string> last_comment_;
  std::vector<double> values_;
  std::vector<int64_t> lines_;
  std::vector<std::string_view> fields_;  // of the line being read
};

}  // namespace offgrid::io
