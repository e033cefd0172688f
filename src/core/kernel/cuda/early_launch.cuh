// Programmatic dependent launch, which Hopper and newer have: a kernel starts while the one before
// it in the stream is still running.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/launch.cuh"

namespace offgrid::kernel::cuda {

// As `launch`, but the kernel may start once every block of the one before has ended or has called
// allow_early_start. Some thread of it must call wait_for_kernel_before, or later work could
// overtake that kernel too.
template <class... Params, class... Args>
void launch_early(void (*entry)(Params...), int64_t blocks, BlockShape shape,
                  const CudaContext& context, const Args&... args) {
  if (blocks == 0) {
    return;
  }
  check_grid(blocks, context);
  allow_shared_memory(entry, shape, context);
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(blocks),   dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
      context.stream, attributes,          shape.cluster > 1 ? 2U : 1U};
  cudaLaunchKernelEx(&config, entry, args...);
  check_status(cudaGetLastError(), context);
  log_launch(reinterpret_cast<const void*>(entry), shape.cluster > 1);
}

__device__ __forceinline__ void allow_early_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Until that has ended, and its writes are visible.
__device__ __forceinline__ void wait_for_kernel_before() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace offgrid::kernel::cuda
