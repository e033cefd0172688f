// One graph whose nodes are to be classified. Every reader here throws `c10::Error` naming the
// file, the line and the cause if a file is missing or malformed, or disagrees with another.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// Directed edges between nodes that count from 0.
struct EdgeList {
  at::Tensor edge_index;  ///< int64 [2, edges]: sources, then targets, as listed
  at::Tensor weight;      ///< float32 [edges], or undefined
};

/// What an edge list's columns after the source and the target are.
enum class EdgeWeights : uint8_t {
  /// Weights are the column that a header names so, or else the third, unless its name says that it
  /// is a time, a type or an id. A column in doubt, such as unnamed Unix times, is an error.
  kIfPresent,
  kNone,     ///< There are no weights, and the other columns are ignored
  kPresent,  ///< There are weights, whatever their column is called and however large they are
};

/// Each line has a source and a target, which count from 0 and are below `num_nodes`, and may have
/// a weight and further columns, or NetworkX's dictionary of attributes. A header row may name the
/// columns `source`, `target` and `weight`, in any order.
EdgeList read_edge_list(const std::filesystem::path& path, int64_t num_nodes,
                        EdgeWeights weights = EdgeWeights::kIfPresent);

/// One graph, on the CPU.
struct NodeDataset {
  std::string name;                  ///< for messages and reports
  at::Tensor features;               ///< float32 [nodes, channels]
  at::Tensor labels;                 ///< int64 [nodes]: a position in `classes`, or -1 for none
  std::vector<std::string> classes;  ///< each class as the files spell it
  EdgeList edges;                    ///< as listed: no reverse edges are added
  /// @{
  /// int64 node numbers, from train_index.txt, val_index.txt and test_index.txt. The three are
  /// disjoint and labelled, or all undefined.
  at::Tensor train;
  at::Tensor validation;
  at::Tensor test;
  /// @}
  int64_t dropped_edges = 0;  ///< LINQS citations left out because they name an absent paper
};

/// Whether `folder` seems to be in one of the two layouts below.
bool is_node_dataset(const std::filesystem::path& folder);

/// Reads either layout:
/// - LINQS: NAME.content, with each node's id, features and class, and NAME.cites, with the cited
///   id and then the citing one, the edge's source. Classes are in alphabetical order.
/// - features.npy, labels.npy, and an edge list named edges.txt, edges.csv or edges.tsv. A negative
///   label means none, and classes are the other labels in ascending order.
NodeDataset read_node_dataset(const std::filesystem::path& folder,
                              EdgeWeights weights = EdgeWeights::kIfPresent);

}  // namespace offgrid::io
