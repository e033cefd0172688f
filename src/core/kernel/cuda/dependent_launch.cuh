// Programmatic dependent launch: on Hopper, a kernel can start while the one before it in the
// stream still runs. That hides much of the gap between them, which is most of a small call.
//
// A kernel that was launched so must call await_earlier_kernels before it touches what they write,
// or writes what they read, and at least one of its threads must call it. What they write is not
// read-only during its life. So it must not take __ldg, which the compiler may move above the wait,
// unless that load depends on an ordinary one or follows a barrier.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::kernel::cuda {

__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this, or has ended.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// How most kernels start. The next one then overlaps only with this one.
__device__ __forceinline__ void take_turn() {
  await_earlier_kernels();
  release_next_kernel();
}

// Code for an older architecture would not wait, whatever GPU it runs on. That for newer ones has
// not been tried.
inline bool can_await(const void* entry, const CudaContext& context) {
  if (!device_limits().has_clusters) {
    return false;
  }
  static const bool is_hopper = [&] {
    cudaFuncAttributes attributes{};
    check_status(cudaFuncGetAttributes(&attributes, entry), context);
    return attributes.ptxVersion == 90;
  }();
  return is_hopper;
}

// Like launch, without clusters.
template <class... Params, class... Args>
void launch_dependent(void (*entry)(Params...), int64_t blocks, BlockShape shape,
                      const CudaContext& context, const Args&... args) {
  if (blocks == 0) {
    return;
  }
  check_grid(blocks, context);
  allow_shared_memory(entry, shape, context);
  const auto* address = reinterpret_cast<const void*>(entry);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks),
                                  dim3(shape.threads),
                                  static_cast<size_t>(shape.shared_bytes),
                                  context.stream,
                                  &overlap,
                                  can_await(address, context) ? 1U : 0U};
  cudaLaunchKernelEx(&config, entry, args...);
  check_status(cudaGetLastError(), context);
  log_launch(address, false);
}

template <class... Params, class... Args>
void launch_dependent(void (*entry)(Params...), int64_t blocks, int threads,
                      const CudaContext& context, const Args&... args) {
  launch_dependent(entry, blocks, BlockShape{threads}, context, args...);
}

}  // namespace offgrid::kernel::cuda
