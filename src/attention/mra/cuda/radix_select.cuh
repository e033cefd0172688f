// Radix selection, for MRA-2's choice of pairs. It finds the budget's last key, and then takes all
// higher keys and the first of the equal ones.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;

template <class Key>
constexpr int kDigits = kernel::ceil_div<int>(8 * sizeof(Key), kDigitBits);

struct Cut {
  int bin;
  uint32_t wanted;  // from that bin
  uint32_t present;
};

// A lane adds up one run of kWidth bins below cut.bin. The result is the top of the run that holds
// the wanted key.
template <int kWidth>
__device__ __forceinline__ Cut narrow_down(const uint32_t* histogram, const Cut& cut) {
  const int top = cut.bin - lane_id() * kWidth;
  uint32_t count = 0;
  if (top > 0) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      count += histogram[top - 1 - (i ^ (lane_id() % kWidth))];  // a bank for each lane
    }
  }
  const uint32_t through = warp_prefix_sum(count);
  const int lane = first_lane_with(through >= cut.wanted);
  return {cut.bin - lane * kWidth, cut.wanted - __shfl_sync(kWholeWarp, through - count, lane),
          __shfl_sync(kWholeWarp, count, lane)};
}

// One warp finds the bin that holds the `wanted`th highest key.
__device__ __forceinline__ Cut find_cut(const uint32_t* histogram, uint32_t wanted) {
  Cut cut = narrow_down<kBins / kWarpSize>(histogram, {kBins, wanted, 0});
  cut = narrow_down<1>(histogram, narrow_down<kBins / kWarpSize / kWarpSize>(histogram, cut));
  --cut.bin;
  return cut;
}

// The budget's last key, decided from its top digit down. Every thread has the same copy.
template <class Key>
class Threshold {
 public:
  // `live` blocks have real tokens.
  __device__ __forceinline__ Threshold(int64_t budget, int64_t live)
      : cut_{0, static_cast<uint32_t>(kernel::min(budget, live * live)), 0},
        key_(cut_.wanted == 0 ? ~Key{0} : 0) {}

  // Once a whole bin is wanted, the lower digits do not matter. Otherwise the last digit leaves
  // equal keys, of which only some are.
  [[nodiscard]] __device__ __forceinline__ bool splits_a_bin() const {
    return cut_.wanted != cut_.present;
  }

  // No key below this is taken.
  [[nodiscard]] __device__ __forceinline__ Key floor() const { return key_; }

  // Adds a key that agrees with the decided digits to the counts of the next.
  __device__ __forceinline__ void count(Key key, uint32_t* histogram) const {
    if (const Key bin = (key ^ key_) >> shift(); key != 0 && bin < (Key{1} << (open_ - shift()))) {
      atomicAdd(histogram + bin, 1U);
    }
  }

  // The whole block calls this, after a barrier behind the counting.
  __device__ __forceinline__ void decide(const uint32_t* histogram) {
    __shared__ Cut found;
    if (warp_id() == 0) {
      if (const Cut cut = find_cut(histogram, cut_.wanted); lane_id() == 0) {
        found = cut;
      }
    }
    __syncthreads();
    cut_ = found;
    open_ = shift();
    key_ |= Key{static_cast<uint32_t>(cut_.bin)} << open_;
  }

  // The next two take 32 columns of a row, one from each lane.
  [[nodiscard]] __device__ __forceinline__ uint32_t ties(Key key) const {
    return __popc(ballot(key == key_));
  }
  [[nodiscard]] __device__ __forceinline__ bool takes(Key key, uint32_t& ties_before) const {
    const uint32_t equal = ballot(key == key_);
    const uint32_t rank = ties_before + __popc(equal & ((1U << lane_id()) - 1));
    ties_before += __popc(equal);
    return key != 0 && (key > key_ || (key == key_ && rank < cut_.wanted));
  }

  // From each row's number of ties, which is only read if they are split.
  [[nodiscard]] __device__ __forceinline__ uint32_t ties_above(int row,
                                                               const uint32_t* tie_counts) const {
    if (!splits_a_bin()) {
      return 0;
    }
    uint32_t sum = 0;
    for (int above = lane_id(); above < row; above += kWarpSize) {
      sum += tie_counts[above];
    }
    return warp_sum(sum);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int shift() const {
    return kernel::max(open_ - kDigitBits, 0);
  }

  Cut cut_;
  Key key_;
  int open_ = 8 * sizeof(Key);  // bits
};

}  // namespace offgrid::attention
