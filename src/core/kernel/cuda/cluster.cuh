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
  int block_rank = 0;

  __device__ __forceinline__ Cluster() {  // NOLINT(modernize-use-equals-default): not on Hopper
#if __CUDA_ARCH__ >= 900
    size = static_cast<int>(cooperative_groups::this_cluster().num_blocks());
    block_rank = static_cast<int>(cooperative_groups::this_cluster().block_rank());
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
      barrier_.init(1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
#endif
  }

  // Writes `part` to `place`, within `value`, in block `other`.
  template <class Part>
  __device__ __forceinline__ void send([[maybe_unused]] const Cluster& cluster,
                                       [[maybe_unused]] int other, Part& place, const Part& part) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      Part* target = cooperative_groups::cluster_group::map_shared_rank(&place, other);
      Mbarrier& barrier = *cooperative_groups::cluster_group::map_shared_rank(&barrier_, other);
      if constexpr (alignof(Part) == sizeof(uint4)) {
#pragma unroll
        for (uint32_t i = 0; i < sizeof(Part) / sizeof(uint4); ++i) {
          const uint4 words = reinterpret_cast<const uint4*>(&part)[i];
          const uint32_t vector[]{words.x, words.y, words.z, words.w};
          barrier.store_async(reinterpret_cast<uint32_t*>(target) + 4 * i, vector);
        }
      } else {
        barrier.store_async(target, part);
      }
      return;
    }
#endif
    place = part;
  }

  // The whole block calls this. It returns once every byte of `value` has been sent for this use,
  // counted from 0. The bytes land in this block's own shared memory, so the wait needs only block
  // scope. Cluster scope would empty the L1 cache.
  __device__ __forceinline__ void wait([[maybe_unused]] const Cluster& cluster,
                                       [[maybe_unused]] int use) {
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) {
      if (threadIdx.x == 0) {
        barrier_.arrive_expect_tx(sizeof(T));
      }
      barrier_.wait(use % 2);
      return;
    }
#endif
    __syncthreads();
  }

 private:
  Mbarrier barrier_;
};

}  // namespace offgrid::kernel::cuda
