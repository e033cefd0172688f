// Ball query and k nearest neighbours.
#include <algorithm>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "points/cpu/tree.h"
#include "points/rules.h"

namespace offgrid::points {
namespace cpu {
namespace {

template <class T>
class BallFinder {
 public:
  BallFinder(const BallParams& params, const Tree<T>& tree)
      : params_(params), shell_(params), tree_(tree), descent_(tree) {}

  void find(int centre, const Xyz<T>& at, Span cloud) {
    const std::span<const int> leaves = descent_.run(
        tree_, [&](int id) { return tree_.nodes[id].distances_from(at) < shell_.outer; });
    int* slots = params_.search.index + int64_t{centre} * params_.search.slots;
    if (fills_from_first_points(at, cloud, std::ssize(leaves) * kLeafSize, slots)) {
      finish_ball(params_, centre, params_.search.slots, 0, 0, 1);
      return;
    }
    if (const size_t room = leaves.size() * kLeafSize + kLanes; hits_.size() < room) {
      hits_.resize(2 * room);
    }
    int* end = hits_.data();
    for (const int leaf : leaves) {
#pragma GCC unroll 4
      for (int i = 0; i < kOctetsPerLeaf; ++i) {
        const int octet = leaf * kOctetsPerLeaf + i;
        const Pack<T> squared = tree_.octets[octet].distances_from(at);
        end = append_lanes(end, octet,
                           (squared < shell_.outer) & ((squared >= shell_.inner) | (squared == 0)));
      }
    }
    const std::span hits(hits_.data(), end);
    for (int& hit : hits) {
      hit = tree_.rows[hit];
    }
    const int count = write_lowest(hits, slots);
    finish_ball(params_, centre, count, count > 0 ? slots[0] : 0, 0, 1);
  }

  static void find_none(const BallParams& params, int centre, Span /*cloud*/) {
    finish_ball(params, centre, 0, 0, 0, 1);
  }

 private:
  // A ball that covers much of its cloud fills sooner from the first points than from the `nearby`
  // ones in its leaves. This gives up once it has cost about as much as those would.
  bool fills_from_first_points(const Xyz<T>& at, Span cloud, int64_t nearby, int* slots) const {
    const int wanted = params_.search.slots;
    const int64_t budget = nearby / 4;
    if (static_cast<double>(budget) * static_cast<double>(nearby) < 2.0 * wanted * cloud.size()) {
      return false;
    }
    const Xyz<T>* xyz = static_cast<const Xyz<T>*>(params_.search.xyz) + cloud.begin;
    int hits = 0;
    for (int point = 0; point < std::min<int64_t>(budget, cloud.size()) && hits < wanted; ++point) {
      slots[hits] = point;
      hits += shell_.holds(squared_distance(xyz[point], at)) ? 1 : 0;
    }
    return hits == wanted;
  }

  // Few rows are placed by counting the lower ones, which has no branch to mispredict.
  int write_lowest(std::span<int> rows, int* slots) const {
    constexpr int kFew = 160;
    const int count = std::min(static_cast<int>(rows.size()), params_.search.slots);
    if (rows.size() > kFew) {
      std::ranges::nth_element(rows, rows.begin() + count);
      rows = rows.first(count);
    }
    if (rows.size() > kFew) {
      std::ranges::sort(rows);
      std::ranges::copy(rows, slots);
      return count;
    }
    int sorted[kFew];
    for (size_t first = 0; first < rows.size(); first += kLanes) {
      const Pack<int> own = Simd::fetch(&rows[first]);
      Pack<int> below{};
      for (const int row : rows) {
        below -= row < own;
      }
      for (size_t lane = 0; lane < kLanes && first + lane < rows.size(); ++lane) {
        sorted[below[lane]] = own[lane];
      }
    }
    std::copy_n(sorted, count, slots);
    return count;
  }

  const BallParams& params_;
  Shell<T> shell_;
  const Tree<T>& tree_;
  Descent descent_;
  std::vector<int> hits_;
};

// Depth first and nearest box first, so that the reach shrinks early.
template <class T>
class NeighbourFinder {
 public:
  NeighbourFinder(const NearestParams& params, const Tree<T>& tree)
      : params_(params), tree_(tree), best_(params.search.slots), stack_(tree.levels() * kLanes) {}

  void find(int centre, const Xyz<T>& at, Span cloud) {
    std::ranges::fill(best_, Neighbour{kernel::kInfinity<T>, -1});
    Branch* top = stack_.data();
    *top++ = {0, tree_.levels() - 1, 0};
    while (top != stack_.data() && !best_.empty()) {
      const Branch branch = *--top;
      if (branch.distance > reach()) {
        continue;
      }
      if (branch.level < 0) {
        visit_leaf(branch.node, at);
      } else {
        top = push_children(top, branch, at);
      }
    }
    for (int slot = 0; slot < params_.search.slots; ++slot) {
      write_neighbour(params_, centre, slot, cloud, best_[slot].first,
                      cloud.begin + best_[slot].second);
    }
  }

  static void find_none(const NearestParams& params, int centre, Span cloud) {
    for (int slot = 0; slot < params.search.slots; ++slot) {
      write_neighbour(params, centre, slot, cloud, kernel::kInfinity<T>, 0);
    }
  }

 private:
  using Neighbour = std::pair<T, int>;

  struct Branch {
    T distance;
    int level;  // -1 for a leaf
    int node;
  };

  [[nodiscard]] T reach() const {
    return std::min(best_.back().first, std::numeric_limits<T>::max());
  }

  Branch* push_children(Branch* first, const Branch& parent, const Xyz<T>& at) const {
    const Pack<T> distances =
        tree_.nodes[tree_.node_id(parent.level, parent.node)].distances_from(at);
    Branch* end = first;
    for (unsigned lanes = bits_of(distances <= reach()); lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      Branch* place = end++;
      for (; place != first && place[-1].distance < distances[lane]; --place) {
        *place = place[-1];
      }
      *place = {distances[lane], parent.level - 1, parent.node * kLanes + lane};
    }
    return end;
  }

  void visit_leaf(int leaf, const Xyz<T>& at) {
    for (int octet = leaf * kOctetsPerLeaf; octet < (leaf + 1) * kOctetsPerLeaf; ++octet) {
      const Pack<T> distances = tree_.octets[octet].distances_from(at);
      for (unsigned lanes = bits_of(distances <= reach()); lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        if (const Neighbour found{distances[lane], tree_.rows[octet * kLanes + lane]};
            found < best_.back()) {
          auto place = best_.end() - 1;
          for (; place != best_.begin() && found < place[-1]; --place) {
            *place = place[-1];
          }
          *place = found;
        }
      }
    }
  }

  const NearestParams& params_;
  const Tree<T>& tree_;
  std::vector<Neighbour> best_;
  std::vector<Branch> stack_;
};

// Threads take whole clouds if there are enough, and otherwise share each cloud's centres.
template <template <class> class Finder, class T, class Params>
void search_clouds(const Params& params) {
  constexpr int64_t kCentresPerTask = 128;
  const Search& search = params.search;
  const auto search_range = [&](int64_t first, int64_t last) {
    Tree<T> tree;
    for (auto number = static_cast<int>(first); number < last; ++number) {
      const Span cloud = search.points.span(number);
      const Span centres = search.centres.span(number);
      if (cloud.size() == 0 || centres.size() == 0) {
        for (int centre = centres.begin; centre < centres.end; ++centre) {
          Finder<T>::find_none(params, centre, cloud);
        }
        continue;
      }
      tree.build(std::span(static_cast<const Xyz<T>*>(search.xyz) + cloud.begin, cloud.size()));
      kernel::cpu::balanced_for(centres.size(), kCentresPerTask, [&](int64_t begin, int64_t end) {
        Finder<T> finder(params, tree);
        vectorised([&] {
          for (auto centre = static_cast<int>(centres.begin + begin); centre < centres.begin + end;
               ++centre) {
            if (const Xyz<T> at = static_cast<const Xyz<T>*>(search.new_xyz)[centre];
                at.is_finite()) {
              finder.find(centre, at, cloud);
            } else {
              Finder<T>::find_none(params, centre, cloud);
            }
          }
        });
      });
    }
  };
  if (search.points.count >= kernel::cpu::thread_count()) {
    kernel::cpu::parallel_for(search.points.count, 1, search_range);
  } else {
    search_range(0, search.points.count);
  }
}

}  // namespace
}  // namespace cpu

void run(const BallParams& params, const kernel::CpuContext& /*context*/) {
  visit_coordinates(params.search.is_double, [&](auto coordinate) {
    cpu::search_clouds<cpu::BallFinder, decltype(coordinate)>(params);
  });
}

void run(const NearestParams& params, const kernel::CpuContext& /*context*/) {
  visit_coordinates(params.search.is_double, [&](auto coordinate) {
    cpu::search_clouds<cpu::NeighbourFinder, decltype(coordinate)>(params);
  });
}

}  // namespace offgrid::points
