#include "core/kernel/cuda/dependent_launch.cuh"
#include "segment/cuda/clear.h"

namespace offgrid::segment::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockVectors = 4 * kThreads;

// A block owns consecutive vectors, and the first also the bytes past the last.
__global__ void __launch_bounds__(kThreads) clear_vectors(uint4* data, int64_t vectors, int rest) {
  kernel::cuda::take_turn();
  const int64_t first = int64_t{blockIdx.x} * kBlockVectors + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kBlockVectors; i += kThreads) {
    if (first + i < vectors) {
      data[first + i] = {};
    }
  }
  if (first < rest) {
    reinterpret_cast<char*>(data + vectors)[first] = 0;
  }
}

}  // namespace

void clear_bytes(void* data, int64_t bytes, const kernel::CudaContext& context) {
  constexpr int64_t kVectorBytes = sizeof(uint4);
  kernel::cuda::launch_dependent(clear_vectors, bytes / kVectorBytes / kBlockVectors + 1, kThreads,
                                 context, static_cast<uint4*>(data), bytes / kVectorBytes,
                                 static_cast<int>(bytes % kVectorBytes));
}

}  // namespace offgrid::segment::cuda
