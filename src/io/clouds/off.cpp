// OFF: a keyword, the numbers of vertices, faces and edges, then each vertex and each face, which
// start on a new line and may run over several.
#include <algorithm>
#include <span>

#include <ATen/ops/tensor.h>

#include "io/clouds/cloud_formats.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

// The counts may share the keyword's line, and in some ModelNet files its very word.
std::vector<std::string_view> read_off_counts(Lines& lines) {
  std::vector<std::string_view> words = lines.next_words();
  TORCH_CHECK(!words.empty(), lines.file(), ": is empty");
  const size_t keyword = lower_case(words.front()).find("off");
  TORCH_CHECK(
      keyword != std::string_view::npos && trim(words.front().substr(0, keyword), "STCN").empty(),
      lines.where(), ": expected OFF for a mesh in three dimensions, but found ",
      excerpt(words.front()));
  words.front().remove_prefix(keyword + 3);
  std::erase(words, "");
  words = words.empty() ? lines.next_words() : words;
  TORCH_CHECK(words.size() == 2 || words.size() == 3, lines.where(),
              ": expected the numbers of vertices, faces and edges");
  return words;
}

}  // namespace

RawCloud read_off(const std::filesystem::path& path) {
  Lines lines(path);
  const std::vector<std::string_view> counts = read_off_counts(lines);
  const int64_t points = lines.count(counts[0]);
  const int64_t faces = lines.count(counts[1]);
  lines.expect_bytes(fewest_text_bytes(static_cast<double>(3 * points + faces)));
  const auto next = [&](const char* what, int64_t done, int64_t promised) -> const auto& {
    const auto& words = lines.next_words();
    TORCH_CHECK(!words.empty(), lines.file(), ": is truncated: it has ", done, " of its ", promised,
                " ", what);
    return words;
  };

  std::vector<double> values;
  size_t columns = 3;
  for (int64_t point = 0; point < points; ++point) {
    const size_t start = values.size();
    while (values.size() < start + 3) {
      for (const std::string_view word : next("vertices", point, points)) {
        values.push_back(lines.real(word));
      }
    }
    const size_t count = values.size() - start;
    columns = point == 0 ? count : columns;
    TORCH_CHECK(count == columns, lines.where(), ": vertex ", point + 1, " of ", points, " has ",
                count, " values, but should have ", columns);
  }

  RawCloud cloud{.values =
                     at::tensor(values, at::kDouble).view({points, static_cast<int64_t>(columns)})};
  for (int64_t face = 0; face < faces; ++face) {
    std::span<const std::string_view> words = next("faces", face, faces);
    const int64_t corners = lines.count(words.front());
    words = words.subspan(1);
    // A colour may follow the corners on their last line.
    for (values.clear(); std::ssize(values) < corners; words = words.subspan(1)) {
      words = words.empty() ? lines.next_words() : words;
      TORCH_CHECK(!words.empty(), lines.where(), ": a face of ", corners, " corners lists only ",
                  values.size());
      values.push_back(lines.real(words.front()));
    }
    const std::string problem = cloud.faces.add_polygon(values, points);
    TORCH_CHECK(problem.empty(), lines.where(), ": ", problem);
  }
  TORCH_CHECK(lines.next_words().empty(), lines.where(), ": goes on after its ", points,
              " vertices and ", faces, " faces");
  return cloud;
}

}  // namespace offgrid::io
