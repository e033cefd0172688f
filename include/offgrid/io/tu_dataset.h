// Graph classification and regression data sets in the TU format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// All graphs as one, with nodes and graphs numbered from 0. Labels are as the files give them.
/// The tensor of an optional file that is absent is undefined. At least one of `graph_labels` and
/// `graph_attributes` is defined.
struct TuDataset {
  std::string name;             ///< the NAME with which its files' names begin
  at::Tensor edge_index;        ///< int64 [2, edges], from NAME_A.txt
  at::Tensor graph_of_node;     ///< int64 [nodes], from NAME_graph_indicator.txt
  at::Tensor graph_labels;      ///< optional: int64 [graphs]
  at::Tensor node_labels;       ///< optional: int64 [nodes, columns]
  at::Tensor node_attributes;   ///< optional: float32 [nodes, columns]
  at::Tensor edge_labels;       ///< optional: int64 [edges, columns]
  at::Tensor edge_attributes;   ///< optional: float32 [edges, columns]
  at::Tensor graph_attributes;  ///< optional: float32 [graphs, columns], the regression targets
};

/// Reads the one data set in `folder`, which may have any name. Throws `c10::Error` naming the
/// file, the line and the cause if a file is missing or malformed, or disagrees with another.
TuDataset read_tu_dataset(const std::filesystem::path& folder);

}  // namespace offgrid::io
