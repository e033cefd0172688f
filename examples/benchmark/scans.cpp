#include "benchmark/scans.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#define OFFGRID_WITH_AVX2 [[gnu::target_clones("arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define OFFGRID_WITH_AVX2
#endif

namespace offgrid::bench {
namespace {

// The compiler vectorises the loop over a block. Only a block that matters is looked at again.
constexpr size_t kBlock = 128;
constexpr float kFar = std::numeric_limits<float>::infinity();

// Distances that are not negative order as integers do, and those reduce without fast-math.
int rank_of(float squared) { return std::bit_cast<int>(squared); }

class Columns {
 public:
  explicit Columns(std::span<const float> xyz)
      : points(xyz.size() / 3),
        size((points + kBlock - 1) / kBlock * kBlock),
        values_(3 * size, kFar) {
    for (size_t i = 0; i < xyz.size(); ++i) {
      values_[i % 3 * size + i / 3] = xyz[i];
    }
  }

  [[nodiscard]] int rank(size_t point, const float* at) const {
    const float x = values_[point] - at[0];
    const float y = values_[size + point] - at[1];
    const float z = values_[2 * size + point] - at[2];
    return rank_of(std::fma(z, z, std::fma(x, x, y * y)));
  }

  // Calls visit(point, rank) in order for the points below bound(), until that is 0.
  template <class Bound, class Visit>
  void scan(const float* at, const Bound& bound, const Visit& visit) const {
    int ranks[kBlock];
    for (size_t first = 0; first < size && bound() > 0; first += kBlock) {
      int least = rank_of(kFar);
      for (size_t i = 0; i < kBlock; ++i) {
        ranks[i] = rank(first + i, at);
        least = std::min(least, ranks[i]);
      }
      for (size_t i = 0; least < bound() && i < kBlock; ++i) {
        if (ranks[i] < bound()) {
          visit(static_cast<int>(first + i), ranks[i]);
        }
      }
    }
  }

  size_t points;
  size_t size;

 private:
  std::vector<float> values_;
};

}  // namespace

OFFGRID_WITH_AVX2 void scan_farthest(std::span<const float> xyz, std::span<int> picks) {
  const Columns cloud(xyz);
  std::vector<int> ranks(cloud.size, -1);
  std::fill_n(ranks.begin(), cloud.points, rank_of(kFar));
  size_t pick = 0;
  for (int& slot : picks) {
    slot = static_cast<int>(pick);
    ranks[pick] = -1;
    const float* at = &xyz[3 * pick];
    std::pair<int, size_t> best{-1, 0};
    for (size_t first = 0; first < cloud.size; first += kBlock) {
      int most = -1;
      for (size_t i = 0; i < kBlock; ++i) {
        ranks[first + i] = std::min(ranks[first + i], cloud.rank(first + i, at));
        most = std::max(most, ranks[first + i]);
      }
      best = most > best.first ? std::pair(most, first) : best;
    }
    pick = std::find(&ranks[best.second], std::to_address(ranks.end()), best.first) - ranks.data();
  }
}

OFFGRID_WITH_AVX2 void scan_balls(std::span<const float> xyz, std::span<const float> centres,
                                  float radius, std::span<int> slots) {
  const Columns cloud(xyz);
  const size_t count = slots.size() / (centres.size() / 3);
  for (size_t centre = 0; 3 * centre < centres.size(); ++centre) {
    const std::span<int> ball = slots.subspan(centre * count, count);
    size_t hits = 0;
    cloud.scan(
        &centres[3 * centre], [&] { return hits < count ? rank_of(radius * radius) : 0; },
        [&](int point, int /*rank*/) { ball[hits++] = point; });
    std::ranges::fill(ball.subspan(hits), hits > 0 ? int{ball[0]} : 0);
  }
}

OFFGRID_WITH_AVX2 void scan_nearest(std::span<const float> xyz, std::span<const float> centres,
                                    std::span<int> slots) {
  const Columns cloud(xyz);
  std::vector<std::pair<int, int>> best(slots.size() / (centres.size() / 3));
  for (size_t centre = 0; 3 * centre < centres.size(); ++centre) {
    std::ranges::fill(best, std::pair(rank_of(kFar), 0));
    cloud.scan(
        &centres[3 * centre], [&] { return best.back().first; },
        [&](int point, int rank) {
          best.pop_back();
          best.insert(std::ranges::upper_bound(best, std::pair(rank, point)), {rank, point});
        });
    std::ranges::transform(best, &slots[centre * best.size()], &std::pair<int, int>::second);
  }
}

}  // namespace offgrid::bench
