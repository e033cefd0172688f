// One cloud's points in the order of a Hilbert curve, in leaves of 32, under a BVH of boxes with
// eight children to a node.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "spatial/cpu/curve_order.h"

namespace offgrid::spatial::cpu {

constexpr int kVec8sPerLeaf = 4;
constexpr int kLeafSize = kVec8sPerLeaf * kLanes;
constexpr int kNoRow = std::numeric_limits<int>::max();

// Building again reuses the memory.
template <class T>
class Bvh {
 public:
  // `xyz` must not be empty.
  void build(std::span<const Xyz<T>> xyz);

  // Lane i of node n at level 0 is leaf 8 n + i, and higher up that node of the level below.
  [[nodiscard]] int levels() const { return static_cast<int>(first_node_.size()); }
  [[nodiscard]] int node_id(int level, int node) const { return first_node_[level] + node; }
  [[nodiscard]] int leaves() const { return static_cast<int>(vec8s.size()) / kVec8sPerLeaf; }
  [[nodiscard]] Pack<int> rows_of(int vec8) const { return Simd::fetch(&rows[vec8 * kLanes]); }
  // The lowest row in each of a node's boxes. Ties go to the lowest, so this prunes equal points.
  [[nodiscard]] Pack<int> first_rows(int id) const {
    return Simd::fetch(&first_rows_[id * kLanes]);
  }

  std::vector<PointVec8<T>> vec8s;
  std::vector<int> rows;  // in the cloud, for each position; kNoRow for padding
  std::vector<AabbVec8<T>> nodes;

 private:
  void place_points(std::span<const Xyz<T>> xyz);
  void enclose();

  std::vector<int> first_node_;
  std::vector<int> first_rows_;
  CurveOrder<T> order_;
};

// A descent that takes one level at a time, which keeps the processor from guessing at branches.
class Descent {
 public:
  template <class T>
  explicit Descent(const Bvh<T>& bvh) : ends_(bvh.levels() + 1), lists_(bvh.levels() + 1) {
    int count = bvh.leaves();
    for (std::vector<int>& list : lists_) {
      list.resize(count + 2 * kLanes);
      count = kernel::ceil_div(count, kLanes);
    }
    ends_.back() = lists_.back().data() + 1;
  }

  // Returns the leaves that it reaches by entering the children for which enters(node id) is true.
  template <class T, class Enters>
  std::span<const int> run(const Bvh<T>& bvh, const Enters& enters) {
    for (int level = bvh.levels() - 1; level >= 0; --level) {
      step(bvh, level, enters);
    }
    return nodes_at(-1);
  }

  // One level of that, which returns the children.
  template <class T, class Enters>
  std::span<const int> step(const Bvh<T>& bvh, int level, const Enters& enters) {
    int* end = lists_[level].data();
    for (const int node : nodes_at(level)) {
      end = append_lanes(end, node, enters(bvh.node_id(level, node)));
    }
    ends_[level] = end;
    return nodes_at(level - 1);
  }

  // Those that the last run entered.
  [[nodiscard]] std::span<const int> nodes_at(int level) const {
    return {lists_[level + 1].data(), ends_[level + 1]};
  }

 private:
  std::vector<const int*> ends_;
  std::vector<std::vector<int>> lists_;
};

// A descent that goes depth first and best box first, so that a search's bound tightens early.
template <class T>
class OrderedDescent {
 public:
  // Boxes are ranked by a distance, and then by their first row.
  using Rank = std::pair<T, int>;

  explicit OrderedDescent(const Bvh<T>& bvh) : bvh_(bvh), stack_(bvh.levels() * kLanes) {}

  // Calls visit(leaf) on those that rank before `bound`, which visit may lower. distances(node id)
  // gives those of a node's boxes.
  template <class Distances, class Visit>
  void run(const Rank& bound, const Distances& distances, const Visit& visit) {
    auto* top = stack_.data();
    *top++ = {{0, 0}, bvh_.levels() - 1, 0};
    while (top != stack_.data()) {
      const Branch branch = *--top;
      if (!precedes(branch.rank, bound)) {
        continue;
      }
      if (branch.level < 0) {
        visit(branch.node);
        continue;
      }
      const int id = bvh_.node_id(branch.level, branch.node);
      const Pack<T> nearest = distances(id);
      const Pack<int> rows = bvh_.first_rows(id);
      const Branch* first = top;
      for (unsigned lanes = bits_of(nearest < bound.first) |
                            (bits_of(nearest == bound.first) & bits_of(rows < bound.second));
           lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        const Rank rank{nearest[lane], rows[lane]};
        Branch* place = top++;
        for (; place != first && precedes(place[-1].rank, rank); --place) {
          *place = place[-1];
        }
        *place = {rank, branch.level - 1, branch.node * kLanes + lane};
      }
    }
  }

  static bool precedes(const Rank& a, const Rank& b) {
    return a.first < b.first || (a.first == b.first && a.second < b.second);
  }

 private:
  struct Branch {
    Rank rank;
    int level;  // -1 for a leaf
    int node;
  };

  const Bvh<T>& bvh_;
  std::vector<Branch> stack_;
};

}  // namespace offgrid::spatial::cpu
