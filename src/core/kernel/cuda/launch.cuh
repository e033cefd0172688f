// The one way to start a CUDA kernel, and warp-level helpers that several kernels share.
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
  int64_t shared_bytes = 0;  // what dynamic_shared points to
  int cluster = 1;           // blocks that run together, if DeviceLimits::has_clusters
};

// Runs a one-dimensional grid on the context's stream; no blocks means no work.
template <class... Params, class... Args>
void launch(void (*entry)(Params...), int64_t blocks, BlockShape shape, const CudaContext& context,
            const Args&... args) {
  constexpr int64_t kSharedWithoutAsking = (48 << 10) - kStaticSharedBytes;
  if (blocks == 0) {
    return;
  }
  check_grid(blocks, context);
  if (shape.shared_bytes > kSharedWithoutAsking) {
    // Always the same value, since other threads may be launching this kernel too.
    check_status(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device_limits().shared_bytes),
                 context);
  }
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

template <class T>
void fill_zero(T* data, int64_t count, const CudaContext& context) {
  check_status(cudaMemsetAsync(data, 0, count * sizeof(T), context.stream), context);
}

__device__ __forceinline__ int thread_in_block() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_in_warp() { return thread_in_block() % kWarpSize; }
__device__ __forceinline__ int warp_in_block() { return thread_in_block() / kWarpSize; }
__device__ __forceinline__ int warps_in_block() { return static_cast<int>(blockDim.x) / kWarpSize; }
__device__ __forceinline__ int64_t thread_in_grid() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

// Keeps `value` in registers. The compiler would otherwise repeat the 64-bit arithmetic behind it
// at every use.
__device__ __forceinline__ int64_t keep(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

// An entry that is not read again, and so should not push anything out of the cache.
__device__ __forceinline__ int64_t read_once(const IndexView& index, int64_t i) {
  return index.is_int64 ? __ldcs(static_cast<const int64_t*>(index.data) + i)
                        : __ldcs(static_cast<const int32_t*>(index.data) + i);
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T warp_prefix_sum(T value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, step);
    value += thread_in_warp() >= step ? earlier : 0;
  }
  return value;
}

// The first i in [low, high) for which reached(i), else high. A whole warp probes 32 places at a
// time, so a million entries take four dependent loads. If `reached` is not monotonic, the result
// still lies in [low, high] and is the same for every caller.
template <class Predicate>
__device__ __forceinline__ int64_t warp_search(int64_t low, int64_t high,
                                               const Predicate& reached) {
  while (low < high) {
    const auto step = ceil_div<int64_t>(high - low, kWarpSize);
    const int64_t probe = low + (thread_in_warp() + 1) * step - 1;
    const unsigned votes = __ballot_sync(kWholeWarp, probe >= high || reached(probe));
    if (votes == 0) {
      return high;
    }
    low += (__ffs(static_cast<int>(votes)) - 1) * step;
    high = lesser(high, low + step - 1);
  }
  return high;
}

}  // namespace offgrid::kernel::cuda
