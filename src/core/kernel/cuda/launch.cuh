// The one way to start a CUDA kernel, and a thread's place in it.
#pragma once

#include <cstdint>

#include <cuda_runtime.h>

#include "core/kernel/cuda/runtime.h"
#include "core/kernel/dtype.h"

namespace offgrid::kernel::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;

struct BlockShape {
  int threads;
  int64_t shared_bytes = 0;               // what dynamic_shared points to
  int cluster = 1;                        // blocks that run together, if DeviceLimits::has_clusters
  int static_bytes = kStaticSharedBytes;  // at most; the same in every launch of a kernel
};

template <class... Params>
void allow_shared_memory(void (*entry)(Params...), BlockShape shape, const CudaContext& context) {
  constexpr int64_t kSharedWithoutAsking = (48 << 10) - kStaticSharedBytes;
  if (shape.shared_bytes > kSharedWithoutAsking) {
    check_shared_memory(shape.shared_bytes + shape.static_bytes, context);
    // Always the same value, since other threads may be launching this kernel too.
    check_status(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device_limits().total_shared_bytes - shape.static_bytes),
                 context);
  }
}

// Runs a one-dimensional grid on the context's stream; no blocks means no work.
template <class... Params, class... Args>
void launch(void (*entry)(Params...), int64_t blocks, BlockShape shape, const CudaContext& context,
            const Args&... args) {
  if (blocks == 0) {
    return;
  }
  check_grid(blocks, context);
  allow_shared_memory(entry, shape, context);
  if (shape.cluster > 1) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(blocks),
                                    dim3(shape.threads),
                                    static_cast<size_t>(shape.shared_bytes),
                                    context.stream,
                                    &cluster,
                                    1};
    cudaLaunchKernelEx(&config, entry, args...);
  } else {
    entry<<<static_cast<unsigned>(blocks), shape.threads, shape.shared_bytes, context.stream>>>(
        args...);
  }
  check_status(cudaGetLastError(), context);
  log_launch(reinterpret_cast<const void*>(entry), shape.cluster > 1);
}

template <class... Params, class... Args>
void launch(void (*entry)(Params...), int64_t blocks, int threads, const CudaContext& context,
            const Args&... args) {
  launch(entry, blocks, BlockShape{threads}, context, args...);
}

template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 shared_words[];  // NOLINT(readability-redundant-declaration)
  return reinterpret_cast<T*>(shared_words);
}

// The blocks of a kernel that the device runs at once.
template <class... Params>
int resident_blocks(void (*entry)(Params...), BlockShape shape, const CudaContext& context) {
  allow_shared_memory(entry, shape, context);
  int per_sm = 0;
  check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, entry, shape.threads,
                                                             shape.shared_bytes),
               context);
  return max(per_sm, 1) * device_limits().sm_count;
}

template <class T>
void fill_zero(T* data, int64_t count, const CudaContext& context) {
  check_status(cudaMemsetAsync(data, 0, count * sizeof(T), context.stream), context);
}

__device__ __forceinline__ int thread_in_block() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int lane_id() { return thread_in_block() % kWarpSize; }
__device__ __forceinline__ int warp_id() { return thread_in_block() / kWarpSize; }
__device__ __forceinline__ int warps_in_block() { return static_cast<int>(blockDim.x) / kWarpSize; }
__device__ __forceinline__ int64_t thread_in_grid() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// An entry that is not read again, and so should not push anything out of the cache.
__device__ __forceinline__ int64_t read_once(const IndexView& index, int64_t i) {
  return index.is_int64 ? __ldcs(static_cast<const int64_t*>(index.data) + i)
                        : __ldcs(static_cast<const int32_t*>(index.data) + i);
}

}  // namespace offgrid::kernel::cuda
