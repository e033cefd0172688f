#include <algorithm>

#include <ATen/ATen.h>

#include "offgrid/io/node_dataset.h"

#include "io/number_table.h"

namespace offgrid::io {
namespace {

using Names = std::vector<std::string>;

// The source's, the target's and any weight's. None unless the first two are named.
std::vector<int64_t> named_columns(const Names& header) {
  std::vector<int64_t> columns;
  for (const Names& aliases :
       {Names{"source", "src", "from"}, Names{"target", "dst", "destination", "to"},
        Names{"weight", "edge_weight", "w"}}) {
    const auto found = std::ranges::find_first_of(header, aliases, {}, lower_case);
    if (found == header.end()) {
      break;
    }
    columns.push_back(found - header.begin());
  }
  return columns.size() < 2 ? std::vector<int64_t>() : columns;
}

std::vector<int64_t> columns_in_order(NumberTable& table) {
  // A data frame's row numbers would otherwise pass for the sources.
  TORCH_CHECK(table.header().empty() || !table.header().front().empty(), table.file(),
              ": the first column has no name; save the table without its row numbers");
  if (table.columns() == 3) {
    return {0, 1, 2};
  }
  table.expect_columns(2, "a source, a target and at most a weight");
  return {0, 1};
}

void check_unused_columns(const NumberTable& table, const std::vector<int64_t>& used) {
  for (int64_t column = 0; column < table.columns(); ++column) {
    const std::string& name = table.header().at(column);
    TORCH_CHECK(used.size() == 3 || name.empty() || std::ranges::count(used, column) > 0 ||
                    table.doubles().select(1, column).isnan().all().item<bool>(),
                table.file(), ": column ", excerpt(name),
                " may hold weights; name it 'weight', or remove it");
  }
}

}  // namespace

EdgeList read_edge_list(const std::filesystem::path& path, int64_t num_nodes, EdgeWeights weights) {
  NumberTable table(path, named_columns);
  TORCH_CHECK(table.rows() > 0, table.file(), ": lists no edges");
  std::vector<int64_t> columns = named_columns(table.header());
  if (columns.empty()) {
    columns = columns_in_order(table);
  } else {
    table.expect_columns(std::ssize(table.header()), "a value for each name in the header");
    check_unused_columns(table, columns);
  }
  columns.resize(weights == EdgeWeights::kNone ? 2 : columns.size());
  table.keep_columns(columns);
  return {.edge_index = table.node_numbers(2, num_nodes).t().contiguous(),
          .weight = columns.size() == 3 ? table.floats().select(1, 2).contiguous() : at::Tensor()};
}

}  // namespace offgrid::io
