#include "offgrid/io/node_dataset.h"

#include <algorithm>
#include <array>

#include <ATen/ATen.h>

#include "offgrid/io/npy.h"

#include "io/files.h"
#include "io/graphs/linqs.h"
#include "io/number_table.h"

namespace offgrid::io {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

std::vector<fs::path> edge_files(const fs::path& folder) {
  std::vector<fs::path> files{folder / "edges.txt", folder / "edges.csv", folder / "edges.tsv"};
  std::erase_if(files, [](const fs::path& file) { return !fs::exists(file); });
  return files;
}

Tensor read_features(const fs::path& path) {
  const Tensor stored = read_npy(path);
  TORCH_CHECK((stored.dim() == 1 || stored.dim() == 2) && stored.numel() > 0, path.string(),
              ": must be [nodes, channels], but has shape ", stored.sizes());
  Tensor features = stored.to(at::kFloat).view({stored.size(0), -1});
  const Tensor is_unfit = features.isfinite().all(1).logical_not();
  TORCH_CHECK(!is_unfit.any().item<bool>(), path.string(), ": node ",
              is_unfit.nonzero()[0].item<int64_t>(), " has a feature that is not a finite float32");
  return features;
}

void read_node_labels(const fs::path& path, NodeDataset& data) {
  const Tensor stored = read_npy(path);
  const int64_t nodes = data.features.size(0);
  TORCH_CHECK(stored.numel() == nodes && stored.dim() > 0 && stored.size(0) == nodes, path.string(),
              ": must hold one label for each of the ", nodes, " nodes, but has shape ",
              stored.sizes());
  const Tensor values = stored.to(at::kDouble).flatten().nan_to_num(-1);
  TORCH_CHECK(values.to(at::kLong).eq(values).all().item<bool>(), path.string(),
              ": labels must be whole numbers");
  const Tensor labels = values.to(at::kLong);
  const Tensor classes = std::get<0>(at::_unique(labels.masked_select(labels >= 0)));
  for (const Tensor& label : classes.unbind()) {
    data.classes.push_back(std::to_string(label.item<int64_t>()));
  }
  data.labels = at::searchsorted(classes, labels).masked_fill_(labels < 0, -1);
}

NodeDataset read_arrays(const fs::path& folder, EdgeWeights weights) {
  const std::vector<fs::path> lists = edge_files(folder);
  TORCH_CHECK(lists.size() == 1, folder.string(),
              ": must hold NAME.content, or exactly one of edges.txt, edges.csv and edges.tsv");
  NodeDataset data{.name = fs::canonical(folder).filename().string(),
                   .features = read_features(folder / "features.npy")};
  read_node_labels(folder / "labels.npy", data);
  data.edges = read_edge_list(lists.front(), data.features.size(0), weights);
  return data;
}

void read_split(const fs::path& folder, NodeDataset& data) {
  const std::array<std::pair<const char*, Tensor*>, 3> parts{{{"train_index.txt", &data.train},
                                                              {"val_index.txt", &data.validation},
                                                              {"test_index.txt", &data.test}}};
  if (std::ranges::none_of(parts,
                           [&](const auto& part) { return fs::exists(folder / part.first); })) {
    return;
  }
  const auto labels = data.labels.accessor<int64_t, 1>();
  std::vector<const char*> listed_in(labels.size(0));
  for (const auto& [file, nodes] : parts) {
    NumberTable table(folder / file);
    table.expect_columns(1, "one node");
    TORCH_CHECK(table.rows() > 0, table.file(), ": lists no nodes");
    *nodes = table.node_numbers(1, labels.size(0)).flatten();
    for (int64_t row = 0; row < table.rows(); ++row) {
      const int64_t node = nodes->const_data_ptr<int64_t>()[row];
      TORCH_CHECK(labels[node] >= 0, table.where(row), ": node ", node, " has no label");
      TORCH_CHECK(listed_in[node] == nullptr, table.where(row), ": node ", node, " is already in ",
                  listed_in[node]);
      listed_in[node] = file;
    }
  }
}

}  // namespace

bool is_node_dataset(const fs::path& folder) {
  return !names_ending_in(folder, ".content").empty() ||
         !names_ending_in(folder, ".cites").empty() || !edge_files(folder).empty() ||
         fs::exists(folder / "features.npy");
}

NodeDataset read_node_dataset(const fs::path& folder, EdgeWeights weights) {
  const std::vector<std::string> names = names_ending_in(folder, ".content");
  TORCH_CHECK(names.size() <= 1, folder.string(), ": holds several data sets (",
              c10::Join(", ", names), "); give each a folder of its own");
  TORCH_CHECK(names.empty() || weights != EdgeWeights::kPresent, folder.string(),
              ": is in the LINQS layout, which has no edge weights");
  NodeDataset data =
      names.empty() ? read_arrays(folder, weights) : read_linqs(folder, names.front());
  read_split(folder, data);
  return data;
}

}  // namespace offgrid::io
