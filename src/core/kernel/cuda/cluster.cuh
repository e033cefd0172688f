// Thread block clusters. Without them, or on a GPU before Hopper, a block is a cluster of its own.
#pragma once

#include <cstdint>

#if __CUDA_ARCH__ >= 900
#include <cooperative_groups.h>
#endif

#include "core/kernel/cuda/tma.cuh"

namespace offgrid::kernel::cuda {

struct Cluster {
  int size = 1;
  int rank = 0;

  __device__ __forceinline__ Cluster() {  // NOLINT(modernize-use-equals-default): not on Hopper
#if __CUDA_ARCH__ >= 900
    size = static_cast<int>(cooperative_groups::this_cluster().num_blocks());
    rank = static_cast<int>(cooperative_groups::this_cluster().block_rank());
#endif
  }

  // Writes to any block's shared memory before it are seen after it.
  __device__ __forceinline__ void synchronize() const {
    if (size == 1) {
      __syncthreads();
      return;
    }
#if __CUDA_ARCH__ >= 900
    cooperative_groups::this_cluster().sync();
#endif
  }
};

// A T in each block's shared memory, of which every block of the cluster writes some parts. Its
// stores count themselves off on a barrier. Cluster::synchronize would also wait for all stores to
// global memory, and empty the L1 cache. A block must not send for a use until all are done with
// the use before.
template <class T>
class AllGather {
 public:
  T value;

  // One thread of each block calls this, and the cluster then synchronises.
  __device__ __forceinline__ void prepare([[maybe_unused]] const Cluster& cluster) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      Mbarrier{address_of(&barrier_)}.prepare(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
#endif
  }

  // Writes `part` to `place`, within `value`, in block `other`.
  template <class Part>
  __device__ __forceinline__ void send([[maybe_unused]] const Cluster& cluster,
                                       [[maybe_unused]] int other, Part& place, const Part& part) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      const uint32_t target = in_block(&place, other);
      const uint32_t barrier = in_block(&barrier_, other);
      if constexpr (alignof(Part) == sizeof(uint4)) {
#pragma unroll
        for (uint32_t i = 0; i < sizeof(Part) / sizeof(uint4); ++i) {
          const uint4 words = reinterpret_cast<const uint4*>(&part)[i];
          asm volatile(
              "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], "
              "{%1, %2, %3, %4}, [%5];" ::"r"(target + 16 * i),
              "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
              : "memory");
        }
      } else if constexpr (sizeof(Part) == sizeof(int64_t)) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                target),
            "l"(part), "r"(barrier)
            : "memory");
      } else {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                target),
            "r"(part), "r"(barrier)
            : "memory");
      }
      return;
    }
#endif
    place = part;
  }

  // The whole block calls this. It returns once every byte of `value` has been sent for this use,
  // counted from 0.
  __device__ __forceinline__ void wait([[maybe_unused]] const Cluster& cluster,
                                       [[maybe_unused]] int use) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      const Mbarrier mbarrier{address_of(&barrier_)};
      if (threadIdx.x == 0) {
        mbarrier.arrive_expect_tx(sizeof(T));
      }
      mbarrier.wait(use % 2);
      return;
    }
#endif
    __syncthreads();
  }

 private:
  static __device__ __forceinline__ uint32_t address_of(const void* own) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(own));
  }

  static __device__ __forceinline__ uint32_t in_block(const void* own, int other) {
    uint32_t address = 0;  // NOLINT(misc-const-correctness): the asm writes it
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(own)), "r"(other));
    return address;
  }

  uint64_t barrier_;
};

}  // namespace offgrid::kernel::cuda
