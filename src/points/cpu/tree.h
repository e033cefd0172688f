// One cloud's points in the order of a Hilbert curve, in leaves of 32, under a tree of boxes with
// eight children to a node.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "points/cpu/octets.h"

namespace offgrid::points::cpu {

constexpr int kOctetsPerLeaf = 4;
constexpr int kLeafSize = kOctetsPerLeaf * kLanes;

// Building again reuses the memory.
template <class T>
class Tree {
 public:
  // `xyz` must not be empty.
  void build(std::span<const Xyz<T>> xyz);

  // Lane i of node n at level 0 is leaf 8 n + i, and higher up that node of the level below.
  [[nodiscard]] int levels() const { return static_cast<int>(first_node_.size()); }
  [[nodiscard]] int node_id(int level, int node) const { return first_node_[level] + node; }
  [[nodiscard]] int leaves() const { return static_cast<int>(octets.size()) / kOctetsPerLeaf; }

  std::vector<PointOctet<T>> octets;
  std::vector<int> rows;  // in the cloud, for each position; the highest int for padding
  std::vector<BoxOctet<T>> nodes;

 private:
  void sort_along_curve(std::span<const Xyz<T>> xyz);
  void place_points(std::span<const Xyz<T>> xyz);
  void enclose();

  std::vector<int> first_node_;
  std::vector<uint64_t> pairs_;  // a key above a row
  std::vector<uint64_t> spare_;
};

// A descent that takes one level at a time, which keeps the processor from guessing at branches.
class Descent {
 public:
  template <class T>
  explicit Descent(const Tree<T>& tree) : ends_(tree.levels() + 1), lists_(tree.levels() + 1) {
    int count = tree.leaves();
    for (std::vector<int>& list : lists_) {
      list.resize(count + 2 * kLanes);
      count = kernel::ceil_div(count, kLanes);
    }
    ends_.back() = lists_.back().data() + 1;
  }

  // Returns the leaves that it reaches by entering the children for which enters(node id) is true.
  template <class T, class Enters>
  std::span<const int> run(const Tree<T>& tree, const Enters& enters) {
    for (int level = tree.levels() - 1; level >= 0; --level) {
      int* end = lists_[level].data();
      for (const int node : nodes_at(level)) {
        end = append_lanes(end, node, enters(tree.node_id(level, node)));
      }
      ends_[level] = end;
    }
    return {lists_[0].data(), ends_[0]};
  }

  // Those that the last run entered.
  [[nodiscard]] std::span<const int> nodes_at(int level) const {
    return {lists_[level + 1].data(), ends_[level + 1]};
  }

 private:
  std::vector<const int*> ends_;
  std::vector<std::vector<int>> lists_;
};

}  // namespace offgrid::points::cpu
