// Ball query and k nearest neighbours.
#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "points/rules.h"
#include "spatial/cpu/bvh.h"

namespace offgrid::points {
namespace cpu {
namespace {

using namespace spatial;
using namespace spatial::cpu;

// Puts `value` into a sorted list, whose last entry drops out.
template <class Value, class Precedes>
void replace_last(std::span<Value> list, const Value& value, const Precedes& precedes) {
  auto place = list.end() - 1;
  for (; place != list.begin() && precedes(value, place[-1]); --place) {
    *place = place[-1];
  }
  *place = value;
}

template <class T>
class BallFinder {
 public:
  BallFinder(const BallParams& params, const Bvh<T>& bvh)
      : params_(params), shell_(params), bvh_(bvh), descent_(bvh), ordered_(bvh) {}

  void find(int centre, const Xyz<T>& at, Span cloud) {
    int* slots = params_.search.index + int64_t{centre} * params_.search.slots;
    const int count = params_.search.slots > 0 ? fill(at, cloud, slots) : 0;
    finish_ball(params_, centre, count, count > 0 ? slots[0] : 0, 0, 1);
  }

  static void find_none(const BallParams& params, int centre, Span /*cloud*/) {
    finish_ball(params, centre, 0, 0, 0, 1);
  }

 private:
  [[nodiscard]] auto hits_in(const PointVec8<T>& points, const Xyz<T>& at) const {
    const Pack<T> squared = points.distances_from(at);
    return (squared < shell_.outer) & ((squared >= shell_.inner) | (squared == 0));
  }

  // Each of these returns the number of slots that it has filled.
  int fill(const Xyz<T>& at, Span cloud, int* slots) {
    const int wanted = params_.search.slots;
    const auto is_near = [&](int id) { return bvh_.nodes[id].distances_from(at) < shell_.outer; };
    // With more leaves than this, most hold no point that comes early enough.
    const int64_t most = 64 + int64_t{2} * wanted;
    int level = bvh_.levels();
    std::span<const int> boxes;
    do {
      boxes = descent_.step(bvh_, --level, is_near);
    } while (level > 0 && std::ssize(boxes) <= most);
    const int64_t nearby = (std::ssize(boxes) * kLeafSize) << (3 * level);
    if (fill_from_first_points(at, cloud, nearby, slots) == wanted) {
      return wanted;
    }
    return std::ssize(boxes) <= most ? fill_from_leaves(boxes, at, slots) : fill_by_row(at, slots);
  }

  int fill_from_leaves(std::span<const int> leaves, const Xyz<T>& at, int* slots) {
    if (const size_t room = leaves.size() * kLeafSize + kLanes; hits_.size() < room) {
      hits_.resize(2 * room);
    }
    int* end = hits_.data();
    for (const int leaf : leaves) {
#pragma GCC unroll 4
      for (int i = 0; i < kVec8sPerLeaf; ++i) {
        const int vec8 = leaf * kVec8sPerLeaf + i;
        end = append_lanes(end, vec8, hits_in(bvh_.vec8s[vec8], at));
      }
    }
    const std::span hits(hits_.data(), end);
    for (int& hit : hits) {
      hit = bvh_.rows[hit];
    }
    return write_lowest(early_enough(hits), slots);
  }

  // Rows are mostly spread evenly, so a guess at where the wanted ones end drops most others
  // without a branch. They move to the front.
  [[nodiscard]] std::span<int> early_enough(std::span<int> rows) const {
    const int64_t wanted = params_.search.slots;
    if (std::ssize(rows) < 3 * wanted + kLeafSize) {
      return rows;
    }
    int low = kNoRow;
    int high = 0;
    for (const int row : rows) {
      low = lower(row, low);
      high = higher(row, high);
    }
    const int64_t end = low + (high - low) * (3 * wanted / 2 + kLanes) / std::ssize(rows);
    int64_t kept = 0;
    for (int& row : rows) {
      const bool is_kept = row < end;
      std::swap(row, rows[kept]);
      kept += is_kept ? 1 : 0;
    }
    return kept >= wanted ? rows.first(kept) : rows;
  }

  // A ball that covers much of its cloud fills sooner from the first points than from the `nearby`
  // ones in its leaves. This gives up once it has cost about as much as those would.
  int fill_from_first_points(const Xyz<T>& at, Span cloud, int64_t nearby, int* slots) {
    const int wanted = params_.search.slots;
    const double expected = 2.0 * wanted * cloud.size() / static_cast<double>(nearby + 1);
    const double budget = std::min(2.0 * static_cast<double>(nearby), 1024.0 * wanted);
    if (8 * expected > budget) {
      return 0;
    }
    const int vec8s = static_cast<int>(std::min(8 * expected, 1.0 * cloud.size())) / kLanes;
    const std::span xyz(static_cast<const Xyz<T>*>(params_.search.xyz) + cloud.begin, cloud.size());
    for (auto vec8 = static_cast<int>(first_points_.size()); vec8 < vec8s; ++vec8) {
      first_points_.push_back(gather(xyz, [&](int lane) { return vec8 * kLanes + lane; }));
    }
    hits_.resize(std::max<size_t>(hits_.size(), wanted + kLanes));
    int* end = hits_.data();
    for (int vec8 = 0; vec8 < vec8s && end < hits_.data() + wanted; ++vec8) {
      end = append_lanes(end, vec8, hits_in(first_points_[vec8], at));
    }
    const int count = std::min(static_cast<int>(end - hits_.data()), wanted);
    std::copy_n(hits_.data(), count, slots);
    return count;
  }

  // Takes the boxes that meet the shell in order of their first rows, until the rest come too late.
  int fill_by_row(const Xyz<T>& at, int* slots) {
    const int wanted = params_.search.slots;
    int count = 0;
    typename OrderedDescent<T>::Rank bound{0, kNoRow};
    const auto distances = [&](int id) {
      const Pack<T> nearest = bvh_.nodes[id].distances_from(at);
      const auto meets = (nearest < shell_.outer) &
                         ((nearest == 0) | (bvh_.nodes[id].farthest_from(at) >= shell_.inner));
      return meets ? Pack<T>{} : Simd::splat(kernel::kInfinity<T>);
    };
    ordered_.run(bound, distances, [&](int leaf) {
      for (int vec8 = leaf * kVec8sPerLeaf; vec8 < (leaf + 1) * kVec8sPerLeaf; ++vec8) {
        const Pack<int> rows = bvh_.rows_of(vec8);
        for (unsigned lanes = bits_of(hits_in(bvh_.vec8s[vec8], at)) & bits_of(rows < bound.second);
             lanes != 0; lanes &= lanes - 1) {
          if (const int row = rows[std::countr_zero(lanes)]; row < bound.second) {
            count = std::min(count + 1, wanted);
            replace_last(std::span(slots, count), row, std::less());
            bound.second = count == wanted ? slots[count - 1] : kNoRow;
          }
        }
      }
    });
    return count;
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
  const Bvh<T>& bvh_;
  Descent descent_;
  OrderedDescent<T> ordered_;
  std::vector<int> hits_;
  std::vector<PointVec8<T>> first_points_;  // of the cloud, as many as have been scanned
};

template <class T>
class NeighbourFinder {
 public:
  NeighbourFinder(const NearestParams& params, const Bvh<T>& bvh)
      : params_(params), bvh_(bvh), descent_(bvh), best_(params.search.slots) {}

  // There is at least one slot.
  void find(int centre, const Xyz<T>& at, Span cloud) {
    std::ranges::fill(best_, Neighbour{kernel::kInfinity<T>, -1});
    descent_.run(
        best_.back(), [&](int id) { return bvh_.nodes[id].distances_from(at); },
        [&](int leaf) { visit_leaf(leaf, at); });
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
  using Neighbour = typename OrderedDescent<T>::Rank;

  void visit_leaf(int leaf, const Xyz<T>& at) {
    const auto precedes = [](const Neighbour& a, const Neighbour& b) {
      return OrderedDescent<T>::precedes(a, b);
    };
    for (int vec8 = leaf * kVec8sPerLeaf; vec8 < (leaf + 1) * kVec8sPerLeaf; ++vec8) {
      const Pack<T> distances = bvh_.vec8s[vec8].distances_from(at);
      for (unsigned lanes = bits_of(distances <= best_.back().first); lanes != 0;
           lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        if (const Neighbour found{distances[lane], bvh_.rows[vec8 * kLanes + lane]};
            precedes(found, best_.back())) {
          replace_last(std::span(best_), found, precedes);
        }
      }
    }
  }

  const NearestParams& params_;
  const Bvh<T>& bvh_;
  OrderedDescent<T> descent_;
  std::vector<Neighbour> best_;
};

// Threads take whole clouds if there are enough, and otherwise share each cloud's centres.
template <template <class> class Finder, class T, class Params>
void search_clouds(const Params& params) {
  constexpr int64_t kCentresPerTask = 128;
  const Search& search = params.search;
  const auto search_range = [&](int64_t first, int64_t last) {
    Bvh<T> bvh;
    for (auto number = static_cast<int>(first); number < last; ++number) {
      const Span cloud = search.points.span(number);
      const Span centres = search.centres.span(number);
      if (cloud.size() == 0 || centres.size() == 0) {
        for (int centre = centres.begin; centre < centres.end; ++centre) {
          Finder<T>::find_none(params, centre, cloud);
        }
        continue;
      }
      bvh.build(std::span(static_cast<const Xyz<T>*>(search.xyz) + cloud.begin, cloud.size()));
      kernel::cpu::balanced_for(centres.size(), kCentresPerTask, [&](int64_t begin, int64_t end) {
        Finder<T> finder(params, bvh);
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
