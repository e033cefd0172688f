// Which rows a block and a lane have in work.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/warp.cuh"
#include "points/mlp/cuda/blocks.cuh"
#include "points/mlp/cuda/pass.h"

namespace offgrid::points::mlp::cuda {

// Which vec8s of which groups a block has in work. Every warp works that out for itself.
class TileGroups {
 public:
  __device__ TileGroups(const Pass& pass, const uint8_t* group_vec8s)
      : first_group(share(pass, blockIdx.x)),
        group_vec8s_(group_vec8s),
        end_group_(share(pass, blockIdx.x + 1)) {}

  // Moves to the first or the next tile, if there is one. A lane looks at one group.
  __device__ __forceinline__ bool next(const Pass& pass) {
    is_first = ends == 0;
    skipped = groups > 0 ? vec8s - end_before(vec8s) : skipped + vec8s;
    first_group += groups;
    if (first_group >= end_group_) {
      return false;
    }
    const int capacity = 4 * pass.row_blocks;
    const int group = first_group + lane_id();
    int end = lane_id() + 1;
    if (group_vec8s_ != nullptr) {
      end =
          kernel::cuda::warp_prefix_sum<int>(group < end_group_ ? __ldg(group_vec8s_ + group) : 0) -
          skipped;
    }
    ends = __reduce_or_sync(kWholeWarp, group < end_group_ && end < kWarpSize ? 1U << end : 0);
    groups = groups_before(capacity);
    vec8s = !pass.pools && ends >> capacity != 0 ? capacity : end_before(capacity);
    return true;
  }

  // How many groups have ended before a vec8, and where the last of them did, or 0.
  [[nodiscard]] __device__ __forceinline__ int groups_before(int vec8) const {
    return __popc(ends & ((2U << vec8) - 1));
  }
  [[nodiscard]] __device__ __forceinline__ int end_before(int vec8) const {
    return 31 - __clz(static_cast<int>((ends & ((2U << vec8) - 1)) | 1U));
  }
  // Where the group of a vec8 ends.
  [[nodiscard]] __device__ __forceinline__ int end_after(int vec8) const {
    return vec8 + __ffs(static_cast<int>(ends >> (vec8 + 1)));
  }

  int first_group;
  int skipped = 0;    // the vec8s of that group in earlier tiles
  uint32_t ends = 0;  // bit i says that a group ends before the tile's vec8 i
  int groups = 0;     // that end in the tile
  int vec8s = 0;
  bool is_first = true;

 private:
  static __device__ __forceinline__ int share(const Pass& pass, unsigned block) {
    return static_cast<int>(block * (pass.groups / gridDim.x) +
                            kernel::min(block, pass.groups % gridDim.x));
  }

  const uint8_t* group_vec8s_;
  int end_group_;
};

// The eight consecutive rows that a lane holds. They belong to one group.
struct LaneRows {
  int group;
  int first_slot;
  int first_row;
  int rows;     // that exist; the others are computed from zeros, and ignored
  int repeats;  // the group's last slots, for which the first of these rows stands

  __device__ LaneRows(const Mlp& mlp, const TileGroups& tile, int vec8) {
    const int slots = slots_of(mlp);
    const int before = tile.groups_before(vec8);
    group = tile.first_group + before;
    first_slot = (before > 0 ? vec8 - tile.end_before(vec8) : vec8 + tile.skipped) * kVec8;
    first_row = group * slots + first_slot;
    const int left = kernel::min(slots - first_slot, mlp.rows.count - first_row);
    rows = vec8 < tile.vec8s ? kernel::clamp(left, 0, kVec8) : 0;
    repeats = rows > 0 && first_slot == 0
                  ? kernel::max(slots - (tile.end_after(vec8) - vec8) * kVec8, 0)
                  : 0;
  }

  [[nodiscard]] __device__ __forceinline__ Float4 copies() const {
    return splat(static_cast<float>(1 + repeats));
  }
};

}  // namespace offgrid::points::mlp::cuda
