// Text with a point on each line: XYZ, CSV and their kin, and Leica's PTS.
#include <algorithm>

#include "io/clouds/cloud_formats.h"
#include "io/number_table.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

// None unless each axis is named.
std::vector<int64_t> axis_columns(const std::vector<std::string>& names) {
  std::vector<int64_t> columns;
  for (const char* axis : {"x", "y", "z"}) {
    const std::vector<int64_t> named = columns_named(names, axis);
    if (named.empty()) {
      return {};
    }
    columns.push_back(named.front());
  }
  return columns;
}

RawCloud cloud_of(const NumberTable& table) {
  TORCH_CHECK(table.rows() > 0, table.file(), ": has no points");
  TORCH_CHECK(table.columns() >= 3, table.where(0), ": expected x, y and z, but found ",
              table.columns(), " values");
  // NumPy writes its header as a comment.
  const std::vector<std::string>& names =
      table.header().empty() ? table.comment_header() : table.header();
  const bool fits = std::ssize(names) == table.columns() && !axis_columns(names).empty();
  // Beside other columns, such as an id, a header of other names leaves the coordinates in doubt.
  const bool is_plain =
      table.header().empty() || (table.columns() == 3 && axis_columns(names).empty());
  TORCH_CHECK(fits || is_plain, table.file(), ": has ", table.columns(),
              " columns, so its header must have a name for each, with x, y and z among them");
  return {.values = table.doubles(), .names = fits ? names : std::vector<std::string>()};
}

// In PTS, a line with a single number gives the points of the scan that follows it.
class ScanCounts {
 public:
  bool take(std::string_view line, const Lines& lines, int64_t rows) {
    split_fields(trim(line.substr(0, line.find('#'))), fields_);
    if (fields_.size() != 1 || !parse_number(fields_[0]).has_value()) {
      return false;
    }
    TORCH_CHECK(rows == 0 || !where_.empty(), lines.where(),
                ": expected x, y and z, but found 1 value");
    end_scan(rows);
    where_ = lines.where();
    first_row_ = rows;
    promised_ = lines.count(fields_[0]);
    return true;
  }

  void end_scan(int64_t rows) const {
    TORCH_CHECK(where_.empty() || rows - first_row_ == promised_, where_, ": counts ", promised_,
                " points, but ", rows - first_row_, " follow");
  }

 private:
  std::string where_;  // of the last count; ShapeNet's files have none
  int64_t first_row_ = 0;
  int64_t promised_ = 0;
  std::vector<std::string_view> fields_;
};

}  // namespace

RawCloud read_list(const std::filesystem::path& path) {
  return cloud_of(NumberTable(path, {.find_columns = axis_columns}));
}

RawCloud read_pts(const std::filesystem::path& path) {
  ScanCounts counts;
  const auto without_count = [&](std::string_view line, const Lines& lines, int64_t rows) {
    return counts.take(line, lines, rows) ? std::string_view() : line;
  };
  const NumberTable table(path, {.find_columns = axis_columns, .cut_line = without_count});
  counts.end_scan(table.rows());
  RawCloud cloud = cloud_of(table);
  // Six columns may end in a colour or in a normal.
  if (cloud.names.empty() && (table.columns() == 4 || table.columns() == 7)) {
    cloud.names = {"x", "y", "z", "intensity", "red", "green", "blue"};
    cloud.names.resize(table.columns());
  }
  return cloud;
}

}  // namespace offgrid::io
