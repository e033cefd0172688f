// Holds the order of dependencies: core <- segment, spatial, norm <- the families <- modules <-
// examples. Families never include each other, and io and train know none of them.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "support/testing.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;
using Prefixes = std::vector<std::string>;

bool starts_with_any(const std::string& text, const Prefixes& prefixes) {
  return std::ranges::any_of(prefixes, [&](const std::string& p) { return text.starts_with(p); });
}

// The project headers that each folder may include. The longest matching folder decides, and a new
// one must be listed before it may include anything.
Prefixes allowed_in(const std::string& file) {
  static const std::map<std::string, Prefixes> rules{
      {"src/core/", {"core/", "offgrid/runtime.h"}},
      {"src/segment/", {"core/", "segment/", "offgrid/ops/groups.h", "offgrid/ops/indptr.h"}},
      {"src/spatial/", {"core/", "spatial/"}},
      {"src/norm/", {"core/", "norm/", "offgrid/ops/layer_norm.h"}},
      {"src/scatter/",
       {"core/", "segment/", "scatter/", "offgrid/ops/groups.h", "offgrid/ops/scatter.h",
        "offgrid/ops/segment.h"}},
      {"src/points/",
       {"core/", "segment/", "spatial/", "points/", "offgrid/ops/points.h",
        "offgrid/ops/point_mlp.h", "offgrid/ops/proximity.h"}},
      {"src/voxels/",
       {"core/", "segment/", "voxels/", "offgrid/ops/serialize.h", "offgrid/ops/sparse_conv.h",
        "offgrid/ops/voxelize.h"}},
      {"src/sphere/",
       {"core/", "segment/", "sphere/", "offgrid/ops/crps.h", "offgrid/ops/disco.h",
        "offgrid/ops/harmonics.h", "offgrid/ops/spectral_conv.h", "offgrid/ops/sphere.h",
        "offgrid/ops/sphere_attention.h"}},
      {"src/attention/layout/", {"core/", "attention/layout/", "offgrid/ops/attention.h"}},
      {"src/attention/core/", {"core/", "segment/", "attention/layout/", "attention/core/"}},
      {"src/attention/exact/",
       {"core/", "attention/layout/", "attention/core/", "attention/exact/",
        "offgrid/ops/attention.h"}},
      {"src/attention/cache/",
       {"core/", "attention/core/", "attention/exact/", "attention/cache/"}},
      {"src/attention/neighborhood/",
       {"core/", "attention/core/", "offgrid/ops/neighborhood_attention.h"}},
      {"src/attention/selected/",
       {"core/", "segment/", "attention/core/", "attention/selected/",
        "offgrid/ops/selected_attention.h"}},
      {"src/attention/cpu/", {"core/", "attention/"}},
      {"src/attention/cuda/", {"core/", "attention/"}},
      {"src/transformer/", {"core/", "segment/", "transformer/", "offgrid/ops/transformer.h"}},
      {"src/attention/mra/",
       {"core/", "segment/", "attention/layout/", "attention/core/", "attention/mra/",
        "offgrid/ops/attention.h", "offgrid/ops/mra.h"}},
      {"src/graph/",
       {"core/", "segment/", "spatial/", "graph/", "offgrid/ops/graph.h",
        "offgrid/ops/graph_data.h", "offgrid/ops/indptr.h", "offgrid/ops/layer_norm.h",
        "offgrid/ops/messages.h", "offgrid/ops/neighbor_list.h"}},
      {"src/dropin/", {"offgrid/ops/"}},
      {"src/train/",
       {"train/", "core/saved.h", "io/device_faults.h", "offgrid/train/", "offgrid/io/"}},
      {"include/offgrid/train/", {"offgrid/train/", "offgrid/io/"}},
      {"examples/consumer/", {"offgrid/"}},
      {"examples/deploy/", {"offgrid/"}},
      {"src/io/", {"io/", "offgrid/io/"}},
      {"include/offgrid/",
       {"offgrid/ops/", "offgrid/nn/", "offgrid/runtime.h", "offgrid/train/domain.h"}},
      {"include/offgrid/nn/shared_statistics.h", {"offgrid/nn/", "offgrid/train/collectives.h"}},
      {"include/offgrid/io/", {"offgrid/io/"}},
      {"include/offgrid/ops/",
       {"offgrid/ops/attention.h", "offgrid/ops/graph.h", "offgrid/ops/groups.h",
        "offgrid/ops/harmonics.h", "offgrid/ops/sphere.h", "offgrid/ops/sparse_conv.h",
        "offgrid/ops/voxelize.h"}},
      {"include/offgrid/models/", {"offgrid/"}},
      {"modules/", {"offgrid/ops/", "offgrid/nn/", "common/"}},
      {"modules/points/", {"offgrid/ops/", "offgrid/nn/", "common/", "interpolation.h"}},
      {"modules/attention/", {"offgrid/ops/", "offgrid/nn/", "common/", "heads.h"}},
      {"modules/models/",
       {"offgrid/", "common/", "buffers.h", "sparse_units.h", "weather_units.h"}},
      {"modules/graph/", {"offgrid/ops/", "offgrid/nn/", "common/", "parts.h"}},
      {"examples/benchmark/", {"offgrid/", "common/", "benchmark/"}},
      {"examples/common/", {"offgrid/", "common/"}},
      {"examples/train_graph/", {"offgrid/", "common/", "train_graph/"}},
      {"examples/train_molecules/", {"offgrid/", "common/", "train_molecules/"}},
      {"examples/train_points/", {"offgrid/", "common/", "train_points/"}},
      {"examples/train_sphere/", {"offgrid/", "common/", "train_sphere/"}},
      {"examples/train_text/", {"offgrid/", "common/", "train_text/"}}};
  Prefixes allowed;
  for (const auto& [folder, prefixes] : rules) {
    allowed = file.starts_with(folder) ? prefixes : allowed;
  }
  return allowed;
}

// Kernels see no libtorch, and public headers no CUDA.
Prefixes forbidden_in(const std::string& file) {
  const bool is_kernel =
      file.ends_with(".cu") || file.ends_with("/kernels.h") ||
      std::ranges::any_of(Prefixes{"/kernel/", "/cpu/", "/cuda/"}, [&](const std::string& part) {
        return file.find(part) != std::string::npos;
      });
  if (is_kernel) {
    return {"ATen/", "c10/", "torch/"};
  }
  return file.starts_with("include/") ? Prefixes{"cuda", "ATen/cuda", "c10/cuda", "torch/torch.h"}
                                      : Prefixes{};
}

bool may_include(const std::string& file, const std::string& line) {
  const size_t open = line.find_first_of("\"<");
  const std::string header = line.substr(open + 1);
  if (line[open] == '<' && !header.starts_with("offgrid/")) {
    return !starts_with_any(header, forbidden_in(file));
  }
  return starts_with_any(header, allowed_in(file)) && header.find("..") == std::string::npos;
}

Prefixes violations(const fs::path& root) {
  Prefixes found;
  for (const char* top : {"src", "include", "modules", "examples"}) {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root / top)) {
      const std::string file = entry.path().lexically_relative(root).generic_string();
      std::ifstream stream(entry.path());
      for (std::string line; entry.is_regular_file() && std::getline(stream, line);) {
        if (line.starts_with("#include") && !may_include(file, line)) {
          found.push_back(c10::str(file, ": ", line));
        }
      }
    }
  }
  return found;
}

TEST(Layering, HoldsInTheSources) { EXPECT_EQ(violations(OFFGRID_SOURCE_DIR), Prefixes{}); }

TEST(Layering, CatchesEachKindOfViolation) {
  const ScratchFolder tree;
  tree.write("src/core/a.cpp", "#include \"core/op.h\"\n#include \"segment/grouping.h\"\n");
  tree.write("src/segment/cuda/a.cu", "#include <cub/cub.cuh>\n#include <ATen/ATen.h>\n");
  tree.write("src/io/a.cpp", "#include <offgrid/ops/scatter.h>\n");
  tree.write("src/unlisted/a.cpp", "#include \"core/op.h\"\n");
  tree.write("include/offgrid/a.h", "#include <cuda_runtime.h>\n");
  tree.write("modules/a.cpp", "#include \"offgrid/ops/../../../src/core/op.h\"\n");
  tree.write("examples/common/a.cpp", "#include \"scatter/calls.h\"\n");
  tree.write("src/spatial/a.h", "#include \"points/kernels.h\"\n#include \"segment/grouping.h\"\n");
  tree.write("src/graph/a.cpp", "#include \"scatter/calls.h\"\n");
  tree.write("src/attention/core/a.cpp", "#include \"attention/mra/coarse.h\"\n");
  tree.write("src/train/a.cpp", "#include \"offgrid/ops/points.h\"\n");
  EXPECT_EQ(violations(tree.path()).size(), 12);
}

}  // namespace
}  // namespace offgrid::test
