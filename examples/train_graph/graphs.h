// Labelled graphs: generated or read, split into folds, and joined into batches.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/io/tu_dataset.h"
#include "offgrid/ops/graph.h"

namespace offgrid::examples {

struct Graph {
  at::Tensor features;  // float32 [nodes, channels]
  at::Tensor edges;     // int64 [2, edges], counting this graph's nodes from 0
  int64_t label;        // a position in GraphSet::class_labels, or 0 for regression
  at::Tensor targets;   // for regression: float32 [GraphSet::targets]
};

// A node's features are its one-hot labels, then `attributes` measured values.
struct GraphSet {
  std::string name;
  std::vector<Graph> graphs;
  std::vector<int64_t> class_labels;
  std::vector<std::vector<int64_t>> node_labels;  // the label of each one-hot channel, by column
  int64_t attributes = 0;
  int64_t targets = 0;  // of a set for regression, which has no classes
};

// Nodes get one of four colours at random, and the class says which colours tend to be linked. Only
// a model that passes messages can tell the classes apart.
GraphSet generate_graphs(std::mt19937_64& random);

// Nodes with neither labels nor attributes get the single feature 1. A set without graph labels
// is for regression on its graph attributes.
GraphSet graphs_of(const io::TuDataset& data);

// Gives the nodes another set's one-hot channels, of as many columns. Returns the labels that have
// no channel there; their nodes get zeros.
std::vector<int64_t> use_node_labels(GraphSet& set, std::vector<std::vector<int64_t>> node_labels);

// Leaves each node with one loop. Doing that to each batch would make every step wait for the GPU.
void add_self_loops(GraphSet& set);

// Deals the graphs into `count` folds of nearly equal size and class balance.
std::vector<std::vector<int64_t>> stratified_folds(const GraphSet& set, int64_t count,
                                                   std::mt19937_64& random);

// int64 labels [members], or for regression float32 [members, targets].
at::Tensor labels_of(const GraphSet& set, std::span<const int64_t> members);

// Several graphs as one.
struct Batch {
  ops::GraphBatch graphs;
  at::Tensor labels;
  bool is_padded = false;  // with nodes beyond the indptr
};

Batch join(const GraphSet& set, std::span<const int64_t> members, at::Device device);

}  // namespace offgrid::examples
