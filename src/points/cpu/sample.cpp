// Farthest point sampling, a cloud on each thread. A point's rank is its least squared distance to
// the picks so far. The BVH keeps the highest rank under each box, so a pick skips every box that
// is farther away than that.
#include <span>
#include <vector>

#include "points/rules.h"
#include "spatial/cpu/bvh.h"

namespace offgrid::points {
namespace cpu {
namespace {

using namespace spatial;
using namespace spatial::cpu;

// Ranks below every distance.
constexpr int kNotFinite = -1;
constexpr int kTaken = -2;

template <class T>
class Sampler {
 public:
  explicit Sampler(const Bvh<T>& bvh)
      : bvh_(bvh),
        descent_(bvh),
        ranks_(bvh.rows.size()),
        highest_(bvh.nodes.size() * kLanes, kTaken) {}

  void run(const SampleJob& job, std::span<const Xyz<T>> xyz) {
    int pick = job.start - job.points.begin;
    start_from(pick);
    job.write(0, job.start);
    for (int slot = 1; slot < job.picks; ++slot) {
      approach(xyz[pick]);
      const T rank = highest(highest_under(bvh_.node_id(bvh_.levels() - 1, 0)));
      if (rank <= 0) {
        finish_in_row_order(job, slot, xyz);
        return;
      }
      pick = take_farthest(rank);
      job.write(slot, job.points.begin + pick);
    }
  }

 private:
  [[nodiscard]] Pack<T> ranks_of(int vec8) const { return Simd::fetch(&ranks_[vec8 * kLanes]); }
  [[nodiscard]] Pack<T> highest_under(int id) const { return Simd::fetch(&highest_[id * kLanes]); }

  // Stores change(vec8) as each vec8's ranks, and notes the leaf's highest.
  template <class Change>
  void update_leaf(int leaf, const Change& change) {
    // Storing last spares reloading what a store might have changed.
    Pack<T> ranks[kVec8sPerLeaf];
#pragma GCC unroll 4
    for (int i = 0; i < kVec8sPerLeaf; ++i) {
      ranks[i] = change(leaf * kVec8sPerLeaf + i);
    }
    T* target = &ranks_[leaf * kLeafSize];
    highest_[leaf] = highest(higher(higher(ranks[0], ranks[1]), higher(ranks[2], ranks[3])));
#pragma GCC unroll 4
    for (int i = 0; i < kVec8sPerLeaf; ++i) {
      Simd::put(target + i * kLanes, ranks[i]);
    }
  }

  void update_parent(int level, int node) {
    highest_[bvh_.node_id(level + 1, 0) * kLanes + node] =
        highest(highest_under(bvh_.node_id(level, node)));
  }

  void start_from(int start) {
    for (int leaf = 0; leaf < bvh_.leaves(); ++leaf) {
      update_leaf(leaf, [&](int vec8) {
        const Pack<int> rows = bvh_.rows_of(vec8);
        const auto is_out = Simd::convert<T>((rows == start) | (rows == kNoRow)) != 0;
        const auto is_finite = bvh_.vec8s[vec8].x * 0 == 0;
        const Pack<T> rank =
            is_finite ? Simd::splat(kernel::kInfinity<T>) : Simd::splat<T>(kNotFinite);
        return is_out ? Simd::splat<T>(kTaken) : rank;
      });
    }
    for (int level = 0; level + 1 < bvh_.levels(); ++level) {
      for (int node = 0; bvh_.node_id(level, node) < bvh_.node_id(level + 1, 0); ++node) {
        update_parent(level, node);
      }
    }
  }

  // The boxes above the last pick still hold its rank, and are at distance 0, so they are entered
  // and brought up to date too.
  void approach(const Xyz<T> pick) {
    const auto enters = [&](int id) {
      return bvh_.nodes[id].distances_from(pick) < highest_under(id);
    };
    for (const int leaf : descent_.run(bvh_, enters)) {
      update_leaf(leaf, [&](int vec8) {
        return lower(bvh_.vec8s[vec8].distances_from(pick), ranks_of(vec8));
      });
    }
    for (int level = 0; level + 1 < bvh_.levels(); ++level) {
      for (const int node : descent_.nodes_at(level)) {
        update_parent(level, node);
      }
    }
  }

  int take_farthest(T rank) {
    int position = 0;
    int row = kNoRow;
    for (const int leaf : descent_.run(bvh_, [&](int id) { return highest_under(id) == rank; })) {
      unsigned ties = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kVec8sPerLeaf; ++i) {
        ties |= bits_of(ranks_of(leaf * kVec8sPerLeaf + i) == rank) << (i * kLanes);
      }
      for (; ties != 0; ties &= ties - 1) {
        if (const int tie = leaf * kLeafSize + std::countr_zero(ties); bvh_.rows[tie] < row) {
          position = tie;
          row = bvh_.rows[tie];
        }
      }
    }
    ranks_[position] = kTaken;
    return row;
  }

  // Only duplicates of picks are left, and then holes. All of each kind tie.
  static void finish_in_row_order(const SampleJob& job, int slot, std::span<const Xyz<T>> xyz) {
    std::vector<bool> is_taken(xyz.size());
    for (const int pick : std::span(job.out, slot)) {
      is_taken[job.origin + pick - job.points.begin] = true;
    }
    for (const bool is_finite : {true, false}) {
      for (int point = 0; point < job.points.size() && slot < job.picks; ++point) {
        if (!is_taken[point] && xyz[point].is_finite() == is_finite) {
          job.write(slot++, job.points.begin + point);
        }
      }
    }
  }

  const Bvh<T>& bvh_;
  Descent descent_;
  std::vector<T> ranks_;
  std::vector<T> highest_;  // for each lane of each node
};

}  // namespace
}  // namespace cpu

void run(const SampleParams& params, const kernel::CpuContext& context) {
  visit_coordinates(params.is_double, [&](auto coordinate) {
    using T = decltype(coordinate);
    kernel::cpu::parallel_for(params.points.count, 1, [&](int64_t begin, int64_t end) {
      cpu::Bvh<T> bvh;
      for (int64_t cloud = begin; cloud < end; ++cloud) {
        const auto* stack = static_cast<const Xyz<T>*>(params.xyz);
        SampleJob job(params, static_cast<int>(cloud), context.faults);
        if (job.picks > 0) {
          job.start = job.row_after(job.steps_to_finite(stack, 0, 1));
          const std::span xyz(stack + job.points.begin, job.points.size());
          bvh.build(xyz);
          cpu::Sampler<T> sampler(bvh);
          cpu::vectorised([&] { sampler.run(job, xyz); });
          job.drop_holes(stack);
        }
        job.write_spare_slots(0, 1);
      }
    });
  });
}

}  // namespace offgrid::points
