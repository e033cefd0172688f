// Thread block clusters. Without them, or on a GPU before Hopper, a block is a cluster of its own.
#pragma once

#if __CUDA_ARCH__ >= 900
#include <cooperative_groups.h>
#endif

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

  // The same shared variable in another block, which must have started and not ended.
  template <class T>
  __device__ __forceinline__ T* in_block(T* own, [[maybe_unused]] int other) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      return cooperative_groups::this_cluster().map_shared_rank(own, other);
    }
#endif
    return own;
  }
};

}  // namespace offgrid::kernel::cuda
