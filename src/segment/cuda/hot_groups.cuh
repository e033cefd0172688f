// A block's sums of the groups that it meets most often. Atomics on one address take turns, so a
// hub would hold up the whole kernel. A slot goes to the first group that asks, most likely a hub.
#pragma once

#include <cstdint>

#include "segment/cuda/hub_copies.cuh"
#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

// It lives in shared memory. Groups fit in 31 bits.
template <class Cell>
class HotGroups {
 public:
  static constexpr int kSlotBits = 10;
  static constexpr int kSlots = 1 << kSlotBits;

  // The whole block calls this, and synchronises before add.
  __device__ __forceinline__ void clear() {
    for (int slot = thread_in_block(); slot < kSlots; slot += kThreads) {
      groups_[slot] = kFree;
      sums_[slot] = 0;
    }
  }

  // Returns the slot that took the value, or -1 if it belongs to another group.
  __device__ __forceinline__ int add(int group, Cell value) {
    const auto slot = static_cast<int>(hash_of(group, kSlotBits));
    int owner = *static_cast<volatile int*>(groups_ + slot);
    if (owner == kFree) {
      owner = atomicCAS(groups_ + slot, kFree, group);
    }
    if (owner != kFree && owner != group) {
      return -1;
    }
    atomicAdd(sums_ + slot, value);
    return slot;
  }

  // The whole block synchronises, and then shares out the calls of commit(group, sum, slot).
  template <class Commit>
  __device__ __forceinline__ void drain(const Commit& commit) const {
    for (int slot = thread_in_block(); slot < kSlots; slot += kThreads) {
      if (groups_[slot] != kFree) {
        commit(groups_[slot], sums_[slot], slot);
      }
    }
  }

 private:
  static constexpr int kFree = -1;

  Cell sums_[kSlots];
  int groups_[kSlots];
};

}  // namespace offgrid::segment::cuda
