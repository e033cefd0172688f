// Sorts keys and ranks them.
#include <cstddef>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include "segment/cuda/wave_sort.cuh"
#include "voxels/key_kernels.h"

namespace offgrid::voxels {
namespace {

using namespace kernel::cuda;

// Calls an algorithm of CUB, which first says how much workspace it needs.
template <class Algorithm>
void with_workspace(const kernel::CudaContext& context, const Algorithm& algorithm) {
  size_t bytes = 0;
  check_status(algorithm(nullptr, bytes), context);
  check_status(algorithm(context.scratch->take<std::byte>(static_cast<int64_t>(bytes)), bytes),
               context);
}

__global__ void count_up(int* numbers, int count) {
  if (thread_in_grid() < count) {
    numbers[thread_in_grid()] = static_cast<int>(thread_in_grid());
  }
}

struct PlainKeys {
  SortKeysParams params;

  [[nodiscard]] __device__ uint64_t load(int position) const { return params.keys[position]; }
  static __device__ uint64_t checked(uint64_t key, int /*position*/) { return key; }
  __device__ void store(int place, uint64_t key, int position) const {
    params.sorted[place] = key;
    params.order[place] = position;
  }
};

}  // namespace

void run(const SortKeysParams& params, const kernel::CudaContext& context) {
  if (params.count == 0 ||
      segment::wave_sort::run(PlainKeys{params}, params.count, params.bits, context)) {
    return;
  }
  constexpr int kThreads = 256;
  int* positions = context.scratch->take<int>(params.count);
  launch(count_up, kernel::ceil_div<int64_t>(params.count, kThreads), kThreads, context, positions,
         params.count);
  with_workspace(context, [&](void* workspace, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(workspace, bytes, params.keys, params.sorted, positions,
                                           params.order, params.count, 0,
                                           kernel::max(params.bits, 1), context.stream);
  });
}

void run(const RankKeysParams& params, const kernel::CudaContext& context) {
  const auto heads = thrust::make_transform_iterator(thrust::make_counting_iterator(0), params);
  with_workspace(context, [&](void* workspace, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(workspace, bytes, heads, params.ranks, params.count,
                                         context.stream);
  });
}

}  // namespace offgrid::voxels
