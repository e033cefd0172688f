// The best points that a warp has met so far, in order across its lanes.
#pragma once

#include <cstdint>

#include "spatial/cuda/ranks.cuh"
#include "spatial/cuda/warp_sort.cuh"

namespace offgrid::points::cuda {

using namespace spatial::cuda;
using kernel::min;
using kernel::cuda::lane_id;

// Up to 32 points. With kByDistance false, every rank is 0 and rows alone decide.
template <class T, bool kByDistance>
class WarpTopK {
 public:
  // Takes the first `length` points after `floor`.
  __device__ WarpTopK(Ranked<T> floor, int length)
      : floor_(floor), last_(nothing()), own_(nothing()), length_(length) {}

  // Goes on with a list whose own() was kept.
  __device__ WarpTopK(Ranked<T> floor, int length, Ranked<T> own)
      : floor_(floor), own_(own), length_(length) {
    last_ = from_lane(length - 1);
  }

  // It follows every point at a finite distance, and no other.
  static __device__ Ranked<T> nothing() {
    return {kByDistance ? infinite_rank<T>() - 1 : 0, kHighest<int>};
  }

  // Each lane brings one point. The best goes in first, which shuts most of the others out.
  __device__ __forceinline__ void offer(Ranked<T> point, bool is_valid) {
    is_valid = is_valid && precedes(floor_, point) && precedes(point, last_);
    if constexpr (kByDistance && std::is_same_v<T, float>) {
      if (__popc(ballot(is_valid)) > kMostInsertions) {
        merge(is_valid ? point : nothing());
        return;
      }
    }
    if constexpr (kByDistance) {
      while (ballot(is_valid) != 0) {
        const Ranked<T> best = (is_valid ? point : nothing()).nearest_in_warp();
        const Ranked<T> above = from_lane(lane_id() - 1);
        if (precedes(best, own_)) {
          own_ = lane_id() > 0 && precedes(best, above) ? above : best;
        }
        last_ = from_lane(length_ - 1);
        is_valid = is_valid && point.row != best.row && precedes(point, last_);
      }
    } else {
      insert_rows(is_valid ? point.row : kHighest<int>);
    }
  }

  [[nodiscard]] __device__ Ranked<T> own() const { return own_; }
  [[nodiscard]] __device__ Ranked<T> last() const { return last_; }
  [[nodiscard]] __device__ int found() const {
    return min(length_, __popc(ballot(own_.row != kHighest<int>)));
  }

 private:
  static constexpr int kMostInsertions = 6;  // that cost less than a merge

  __device__ __forceinline__ void merge(Ranked<T> point) {
    const auto key_of = [](Ranked<T> ranked) {
      return kernel::cuda::bit_cast<int64_t>(int2{ranked.row, ranked.rank});
    };
    int64_t own = key_of(own_);
    keep_lowest(own, sorted_lanes(key_of(point)));
    own_ = {static_cast<int>(own >> 32), static_cast<int>(own)};
    last_ = from_lane(length_ - 1);
  }

  // Plain integers need no vote and no comparison to find their place.
  __device__ __forceinline__ void insert_rows(int row) {
    for (int best = warp_min(row); best < last_.row; best = warp_min(row)) {
      const int above = __shfl_up_sync(kWholeWarp, own_.row, 1);
      own_.row = min(own_.row, lane_id() > 0 ? kernel::max(best, above) : best);
      last_.row = __shfl_sync(kWholeWarp, own_.row, length_ - 1);
      row = row == best ? kHighest<int> : row;
    }
  }

  static __device__ __forceinline__ bool precedes(const Ranked<T>& a, const Ranked<T>& b) {
    return kByDistance ? a.is_nearer_than(b) : a.row < b.row;
  }
  [[nodiscard]] __device__ __forceinline__ Ranked<T> from_lane(int lane) const {
    return {__shfl_sync(kWholeWarp, own_.rank, lane), __shfl_sync(kWholeWarp, own_.row, lane)};
  }

  Ranked<T> floor_;
  Ranked<T> last_;
  Ranked<T> own_;
  int length_;
};

// The lowest rows after a floor, for more than 32. New ones wait in shared memory, and are merged
// in 32 at a time.
class WarpRowList {
 public:
  static constexpr int kRegisters = 3;
  static constexpr int kCapacity = kRegisters * kWarpSize;
  using Waiting = int[2 * kWarpSize];

  __device__ WarpRowList(int floor, int length, Waiting& waiting)
      : waiting_(waiting), floor_(floor), length_(length) {}

  __device__ __forceinline__ void offer(Ranked<float> point, bool is_valid) {
    is_valid = is_valid && floor_ < point.row && point.row < last_;
    const uint32_t votes = ballot(is_valid);
    if (is_valid) {
      waiting_[count_ + __popc(votes & ((1U << lane_id()) - 1))] = point.row;
    }
    count_ += __popc(votes);
    if (count_ >= kWarpSize) {
      merge();
    }
  }

  [[nodiscard]] __device__ Ranked<float> last() const { return {0, last_}; }

  // Writes the rows less `origin`, and returns their number.
  __device__ __forceinline__ int write(int* slots, int origin) {
    if (count_ > 0) {
      merge();
    }
    int found = 0;
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      const bool exists = own_[i] != kHighest<int> && i * kWarpSize + lane_id() < length_;
      if (exists) {
        slots[i * kWarpSize + lane_id()] = own_[i] - origin;
      }
      found += __popc(ballot(exists));
    }
    return found;
  }

  [[nodiscard]] __device__ int first() const { return __shfl_sync(kWholeWarp, own_[0], 0); }

 private:
  // The last 32 that wait, or all.
  __device__ __forceinline__ void merge() {
    __syncwarp();
    const int place = count_ - 1 - lane_id();
    int rows = sorted_lanes(place >= 0 ? waiting_[place] : kHighest<int>);
    __syncwarp();
    count_ = kernel::max(count_ - kWarpSize, 0);
    int last = kHighest<int>;
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      if (i < merges_) {
        rows = keep_lowest(own_[i], rows);
      } else if (i == merges_) {
        own_[i] = rows;
      }
      last = i * kWarpSize < length_ ? own_[i] : last;
    }
    ++merges_;
    last_ = __shfl_sync(kWholeWarp, last, (length_ - 1) % kWarpSize);
  }

  Waiting& waiting_;
  int floor_;
  int length_;
  int own_[kRegisters]{kHighest<int>, kHighest<int>, kHighest<int>};
  int last_ = kHighest<int>;
  int count_ = 0;
  int merges_ = 0;
};

}  // namespace offgrid::points::cuda
