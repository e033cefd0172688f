#include "io/graphs/linqs.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <span>
#include <unordered_map>

#include <ATen/ops/tensor.h>

#include "io/text.h"

namespace offgrid::io {
namespace {

using Fields = std::vector<std::string_view>;

// Of the next line that has any. Ids and classes are text, so only a '#' that starts a word starts
// a comment.
bool next_fields(Lines& lines, Fields& fields) {
  fields.clear();
  while (fields.empty() && !lines.rest().empty()) {
    const std::string_view line = trim(lines.next().value_or(""));
    const size_t mark =
        line.starts_with('#') ? 0 : std::min({line.find(" #"), line.find("\t#"), line.size()});
    const std::string_view comment = trim(line.substr(mark));
    TORCH_CHECK(comment.empty() || is_comment(comment), lines.where(), ": ", excerpt(comment),
                " is a spreadsheet's failed cell");
    split_fields(mark > 0 ? trim(line.substr(0, mark)) : line, fields);
    if (mark == 0) {
      TORCH_CHECK(
          fields.size() < 3 || fields[0].size() == 1 || !is_number(fields[1]), lines.where(), ": ",
          excerpt(line),
          " may be a row or a comment; put the id in double quotes, or a space after the '#'");
      fields.clear();
    }
  }
  return !fields.empty();
}

// A data frame numbers its columns, so features that look like numbers do not make a line data.
bool is_header(const Fields& fields) {
  const std::string last = lower_case(fields.back());
  return !is_number(fields[0]) &&
         (std::ranges::none_of(fields, is_number) || last == "class" || last == "label");
}

class Papers {
 public:
  explicit Papers(const std::filesystem::path& path) : lines_(path) {
    Fields fields;
    for (bool is_first = true; next_fields(lines_, fields); is_first = false) {
      TORCH_CHECK(fields.size() >= 3, lines_.where(),
                  ": expected an id, features and a class, but found ", fields.size(), " fields");
      if (!is_first || !is_header(fields)) {
        add(fields);
      }
    }
    TORCH_CHECK(!class_of_.empty(), lines_.file(), ": lists no nodes");
  }

  [[nodiscard]] bool has(std::string_view id) const { return nodes_.contains(id); }

  [[nodiscard]] int64_t node(std::string_view id) const { return nodes_.at(id).number; }
  [[nodiscard]] const std::string& file() const { return lines_.file(); }

  void fill(NodeDataset& data) const {
    std::map<std::string_view, int64_t> numbers;
    for (const std::string_view name : class_of_) {
      numbers.try_emplace(name);
    }
    for (auto& [name, number] : numbers) {
      number = std::ssize(data.classes);
      data.classes.emplace_back(name);
    }
    std::vector<int64_t> labels(class_of_.size());
    std::ranges::transform(class_of_, labels.begin(), [&](auto name) { return numbers[name]; });
    data.labels = at::tensor(labels, at::kLong);
    data.features = at::tensor(features_, at::kFloat).view({std::ssize(labels), -1});
  }

 private:
  struct Node {
    int64_t number;
    int64_t line;
  };

  // The class is the last field, or all from the first word on, since it may hold spaces.
  void add(const Fields& fields) {
    const auto named = std::find_if_not(fields.begin() + 1, fields.end() - 1, is_number);
    const std::span values(fields.begin() + 1, named);
    const std::string_view name =
        named->empty() ? *named : std::string_view(named->begin(), fields.back().end());
    const bool is_one_name =
        named + 1 == fields.end() ||
        (!named->empty() && name.find_first_of("\t,;") == std::string_view::npos &&
         std::none_of(named, fields.end(), is_number));
    TORCH_CHECK(is_one_name && !values.empty(), lines_.where(), ": ", excerpt(*named),
                " is not a number");
    if (class_of_.empty()) {
      channels_ = values.size();
      first_line_ = lines_.number();
    }
    TORCH_CHECK(values.size() == channels_, lines_.where(), ": has ", values.size(),
                " features, but line ", first_line_, " has ", channels_);
    for (const std::string_view field : values) {
      const double value = lines_.real(field);
      TORCH_CHECK(std::abs(value) <= std::numeric_limits<float>::max(), lines_.where(), ": ",
                  excerpt(field), " is not a finite float32 value");
      features_.push_back(static_cast<float>(value));
    }
    const auto [earlier, is_new] =
        nodes_.try_emplace(fields[0], Node{std::ssize(class_of_), lines_.number()});
    TORCH_CHECK(is_new, lines_.where(), ": the id ", excerpt(fields[0]), " is already on line ",
                earlier->second.line);
    class_of_.push_back(name);
  }

  Lines lines_;  // owns the text of the views below
  std::unordered_map<std::string_view, Node> nodes_;
  std::vector<std::string_view> class_of_;
  std::vector<float> features_;
  size_t channels_ = 0;
  int64_t first_line_ = 0;
};

void read_citations(const std::filesystem::path& path, const Papers& papers, NodeDataset& data) {
  const auto is_heading = [&](std::string_view field) {
    return !papers.has(field) && !is_number(field);
  };
  Lines lines(path);
  Fields fields;
  std::vector<int64_t> ends;
  size_t citing = 1;
  for (bool is_first = true; next_fields(lines, fields); is_first = false) {
    if (is_first && std::ranges::all_of(fields, is_heading)) {
      citing = lower_case(fields[0]).starts_with("citing") ? 0 : 1;
      continue;
    }
    TORCH_CHECK(fields.size() == 2, lines.where(),
                ": expected the cited and the citing id, but found ", fields.size(), " fields");
    if (papers.has(fields[0]) && papers.has(fields[1])) {
      ends.insert(ends.end(), {papers.node(fields[citing]), papers.node(fields[1 - citing])});
      continue;
    }
    for (const std::string_view id : fields) {
      TORCH_CHECK(papers.has(id) || (!id.empty() && !id.starts_with('#')), lines.where(), ": ",
                  excerpt(id), " is not an id in ", papers.file());
    }
    ++data.dropped_edges;
  }
  TORCH_CHECK(!ends.empty(), lines.file(), ": lists no edges",
              data.dropped_edges > 0 ? " between the ids in " + papers.file() : "");
  data.edges.edge_index = at::tensor(ends, at::kLong).view({-1, 2}).t().contiguous();
}

}  // namespace

NodeDataset read_linqs(const std::filesystem::path& folder, const std::string& name) {
  const Papers papers(folder / (name + ".content"));
  NodeDataset data{.name = name};
  read_citations(folder / (name + ".cites"), papers, data);
  papers.fill(data);
  return data;
}

}  // namespace offgrid::io
