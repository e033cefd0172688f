// Graphs with any attributes, and their batches, by the rules of PyG's Batch.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// One graph, or a batch of them.
struct GraphData {
  int64_t num_nodes = 0;  ///< by which the node numbers of later graphs are shifted
  /// Tensors of nodes, of edges or of the whole graph. The name sets the default Join.
  std::map<std::string, at::Tensor> attributes;
};

/// How an attribute's tensors become one.
enum class Join : uint8_t {
  /// Along axis 0, and scalars into [B]. The default.
  kRows,
  /// Along the last axis, after adding the number of earlier nodes. Each value must be a node of
  /// its graph. The default for "face", and for a name that contains "index".
  kNodes,
  /// Along axis 0, after adding the sum of (max + 1) over earlier graphs. The default for any other
  /// name that contains "batch".
  kGroups,
};

/// For `collate`.
struct CollateOptions {
  /// Each of these gets NAME_batch and NAME_ptr, for the axis along which it is joined.
  std::vector<std::string> follow_batch = {};  // NOLINT(readability-redundant-member-init)
  /// By an attribute's name, in place of its default.
  std::map<std::string, Join> joins = {};  // NOLINT(readability-redundant-member-init)
};

/// One or more graphs as one. They must have the same names, and a name the same dtype, device and
/// other sizes in each. Dtypes are kept. The result also has int64 "batch", each node's graph, and
/// "ptr" [B + 1], where each graph's nodes start. It waits for the device.
GraphData collate(const std::vector<GraphData>& graphs, const CollateOptions& options = {});

}  // namespace offgrid::ops
