// A libFuzzer target for the file reader that OFFGRID_FUZZ_READER names. Whatever the bytes, a
// reader must return a consistent result, or throw a c10::Error that names the file.
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include "offgrid/io/extxyz.h"
#include "offgrid/io/node_dataset.h"
#include "offgrid/io/npy.h"
#include "offgrid/io/point_cloud.h"
#include "offgrid/io/safetensors.h"
#include "offgrid/io/text_file.h"
#include "offgrid/io/tu_dataset.h"

namespace offgrid::test {
namespace {

using std::filesystem::path;

void require(bool holds, const char* what) {
  if (!holds) {
    std::cerr << "broken: " << what << '\n';
    std::abort();
  }
}

bool all_below(const at::Tensor& index, int64_t count) {
  return !index.defined() || index.ge(0).logical_and(index.lt(count)).all().item<bool>();
}

void read_cloud(const path& file) {
  const io::PointCloud cloud = io::read_point_cloud(file);
  require(cloud.attributes.size(0) == cloud.xyz.size(0), "each point has its attributes");
  require(cloud.attributes.size(1) == std::ssize(cloud.attribute_names), "attributes have names");
  require(all_below(cloud.faces, cloud.xyz.size(0)), "faces name points");
}

void read_graphs(const path& file) {
  const io::TuDataset set = io::read_tu_dataset(file.parent_path());
  require(all_below(set.edge_index, set.graph_of_node.numel()), "edges name nodes");
  require(all_below(set.graph_of_node, set.graph_labels.numel()), "nodes name graphs");
}

void read_nodes(const path& file) {
  const io::NodeDataset set = io::read_node_dataset(file.parent_path());
  require(all_below(set.edges.edge_index, set.features.size(0)), "edges name nodes");
  require(all_below(set.train, set.features.size(0)), "the split names nodes");
  require(all_below(set.labels + 1, std::ssize(set.classes) + 1), "labels name classes");
}

void read_edges(const path& file) {
  // The input's length picks the mode, so that an input always takes the same path.
  const auto weights = static_cast<io::EdgeWeights>(std::filesystem::file_size(file) % 3);
  const io::EdgeList edges = io::read_edge_list(file, 100, weights);
  require(all_below(edges.edge_index, 100), "edges name nodes");
  require(!edges.weight.defined() || edges.weight.numel() == edges.edge_index.size(1),
          "each edge has its weight");
}

void read_atoms(const path& file) {
  for (const io::XyzFrame& frame : io::read_extxyz(file)) {
    require(frame.pos.size(0) == frame.z.numel() && all_below(frame.z, 119), "atoms are elements");
  }
}

struct Reader {
  std::vector<std::string> files;  // a form feed in the input ends each but the last
  void (*read)(const path& first_file);
};

Reader chosen_reader() {
  const std::map<std::string, Reader> readers{
      {"safetensors", {{"a.safetensors"}, [](const path& file) { io::read_safetensors(file); }}},
      {"shards",
       {{"model.safetensors.index.json", "a.safetensors", "b.safetensors"},
        [](const path& file) { io::read_safetensors(file); }}},
      {"npy", {{"a.npy"}, [](const path& file) { io::read_npy(file); }}},
      {"text", {{"a.txt"}, [](const path& file) { io::read_text(file); }}},
      {"ply", {{"a.ply"}, read_cloud}},
      {"off", {{"a.off"}, read_cloud}},
      {"xyz", {{"a.xyz"}, read_cloud}},
      {"extxyz", {{"a.extxyz"}, read_atoms}},
      {"pcd", {{"a.pcd"}, read_cloud}},
      {"pts", {{"a.pts"}, read_cloud}},
      {"las", {{"a.las"}, read_cloud}},
      {"kitti", {{"a.bin"}, read_cloud}},
      {"tu",
       {{"a_A.txt", "a_graph_indicator.txt", "a_graph_labels.txt", "a_node_attributes.txt"},
        read_graphs}},
      {"linqs",
       {{"a.content", "a.cites", "train_index.txt", "val_index.txt", "test_index.txt"},
        read_nodes}},
      {"edges", {{"edges.csv"}, read_edges}}};
  const char* name = std::getenv("OFFGRID_FUZZ_READER");
  require(name != nullptr && readers.contains(name), "OFFGRID_FUZZ_READER names a reader");
  return readers.at(name);
}

void try_input(std::string_view input) {
  static const Reader reader = chosen_reader();
  const path folder = "fuzzed_files";
  std::filesystem::create_directory(folder);
  for (const std::string& file : reader.files) {
    const size_t end = file == reader.files.back() ? std::string_view::npos : input.find('\f');
    std::ofstream(folder / file, std::ios::binary) << input.substr(0, end);
    input.remove_prefix(end == std::string_view::npos ? input.size() : end + 1);
  }
  try {
    reader.read(folder / reader.files.front());
  } catch (const c10::Error& error) {
    require(error.msg().find(folder.string()) != std::string::npos, error.msg().c_str());
  }
}

}  // namespace
}  // namespace offgrid::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  offgrid::test::try_input({data, size});
  return 0;
}
