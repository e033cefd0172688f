#include "offgrid/io/tu_dataset.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include <c10/util/StringUtil.h>

#include "io/files.h"
#include "io/number_table.h"

namespace offgrid::io {
namespace {

namespace fs = std::filesystem;

std::string find_name(const fs::path& folder) {
  const std::vector<std::string> names = names_ending_in(folder, "_A.txt");
  TORCH_CHECK(!names.empty(), folder.string(), ": is not a TU data set: it has no file NAME_A.txt");
  TORCH_CHECK(names.size() == 1, folder.string(), ": holds several data sets (",
              c10::Join(", ", names), "); give each a folder of its own");
  return names.front();
}

// The table's ids, which count from 1 to `count`, counted from 0.
at::Tensor zero_based(const NumberTable& table, std::string_view kind, int64_t count,
                      const NumberTable& defining) {
  const at::Tensor ids = table.integers();
  const auto* begin = ids.const_data_ptr<int64_t>();
  const int64_t* end = begin + ids.numel();
  const int64_t* bad = std::find_if(begin, end, [&](int64_t id) { return id < 1 || id > count; });
  TORCH_CHECK(bad == end, table.where((bad - begin) / table.columns()), ": ", kind, " ", *bad,
              " does not exist: ids count from 1, and ", defining.file(), " lists ", count, " ",
              kind, "s");
  return ids.sub(1);
}

void check_graphs(const TuDataset& data, const NumberTable& edges, const NumberTable& indicator,
                  const NumberTable& graphs) {
  const auto graph_of = data.graph_of_node.accessor<int64_t, 1>();
  std::vector<bool> has_node(graphs.rows());
  for (int64_t node = 0; node < indicator.rows(); ++node) {
    has_node[graph_of[node]] = true;
  }
  const auto empty = std::ranges::find(has_node, false) - has_node.begin();
  TORCH_CHECK(empty == graphs.rows(), graphs.where(empty), ": graph ", empty + 1,
              data.graph_labels.defined() ? " has a label" : " has attributes", ", but no node in ",
              indicator.file());

  const auto ends = data.edge_index.accessor<int64_t, 2>();
  for (int64_t edge = 0; edge < edges.rows(); ++edge) {
    const int64_t from = ends[0][edge];
    const int64_t to = ends[1][edge];
    TORCH_CHECK(graph_of[from] == graph_of[to], edges.where(edge), ": the edge joins node ",
                from + 1, " of graph ", graph_of[from] + 1, " to node ", to + 1, " of graph ",
                graph_of[to] + 1);
  }
}

// A broken link counts, so that it is an error rather than an absent part.
bool is_there(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

// A file with a row for each row of `owner`; undefined if there is no such file.
at::Tensor read_optional(const fs::path& path, const NumberTable& owner,
                         at::Tensor (NumberTable::*convert)() const) {
  if (!is_there(path)) {
    return {};
  }
  const NumberTable table(path);
  TORCH_CHECK(table.rows() == owner.rows(), table.file(), ": has ", table.rows(), " rows, but ",
              owner.file(), " has ", owner.rows());
  return (table.*convert)();
}

}  // namespace

TuDataset read_tu_dataset(const fs::path& folder) {
  const std::string name = find_name(folder);
  const auto path = [&](const char* part) { return folder / (name + "_" + part + ".txt"); };

  NumberTable edges(path("A"));
  NumberTable indicator(path("graph_indicator"));
  const bool has_labels = is_there(path("graph_labels")) || !is_there(path("graph_attributes"));
  NumberTable graphs(path(has_labels ? "graph_labels" : "graph_attributes"));
  edges.expect_columns(2, "the two nodes of an edge");
  indicator.expect_columns(1, "one graph id");
  if (has_labels) {
    graphs.expect_columns(1, "one label");
  }
  TORCH_CHECK(edges.rows() > 0, edges.file(), ": lists no edges");
  TORCH_CHECK(graphs.rows() > 0, graphs.file(), ": lists no graphs");

  TuDataset data{
      .name = name,
      .edge_index = zero_based(edges, "node", indicator.rows(), indicator).t().contiguous(),
      .graph_of_node = zero_based(indicator, "graph", graphs.rows(), graphs).flatten(),
      .graph_labels = has_labels ? graphs.integers().flatten() : at::Tensor(),
      .node_labels = read_optional(path("node_labels"), indicator, &NumberTable::integers),
      .node_attributes = read_optional(path("node_attributes"), indicator, &NumberTable::floats),
      .edge_labels = read_optional(path("edge_labels"), edges, &NumberTable::integers),
      .edge_attributes = read_optional(path("edge_attributes"), edges, &NumberTable::floats),
      .graph_attributes =
          has_labels ? read_optional(path("graph_attributes"), graphs, &NumberTable::floats)
                     : graphs.floats()};
  check_graphs(data, edges, indicator, graphs);
  return data;
}

}  // namespace offgrid::io
