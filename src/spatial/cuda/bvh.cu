#include <cstdint>

#include "spatial/cuda/curve_order.cuh"

namespace offgrid::spatial::cuda {
namespace {

using kernel::cuda::lane_id;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;
using kernel::cuda::warp_id;

// The thread whose key has this thread's place in the block. Keys are cut to 21 bits of their range
// to make room for its number. That also decides ties, so clouds stay in order.
__device__ __forceinline__ int source_in_order(uint32_t key, bool has_point) {
  __shared__ uint32_t lows[kWarpSize];
  __shared__ uint32_t highs[kWarpSize];
  const uint32_t own_low = __reduce_min_sync(kWholeWarp, key);
  const uint32_t own_high = __reduce_max_sync(kWholeWarp, key);
  if (lane_id() == 0) {
    lows[warp_id()] = own_low;
    highs[warp_id()] = own_high;
  }
  __syncthreads();
  const uint32_t low = __reduce_min_sync(kWholeWarp, lows[lane_id()]);
  const uint32_t range = __reduce_max_sync(kWholeWarp, highs[lane_id()]) - low;
  const int shift = kernel::max(11 - __clz(static_cast<int>(range)), 0);
  const uint32_t cut = (has_point ? key - low : range) >> shift;
  return static_cast<int>(sort_in_block(cut * kBranchSize + threadIdx.x) % kBranchSize);
}

// A block owns a branch, a warp a leaf and a thread a point.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    fill_bvh(const Xyz<T>* xyz, const CurveOrder order, int rows, const Bvh<T> bvh) {
  __shared__ Aabb<T> leaves[kWarpSize];
  constexpr T kNone = kernel::kNotANumber<T>;
  const int64_t position = thread_in_grid();
  int64_t source = position;
  if (order.keys != nullptr) {
    const uint32_t key = order.keys[kernel::min<int64_t>(position, rows - 1)];
    source += source_in_order(key, position < rows) - thread_in_block();
  }
  Point<T> point{{kNone, kNone, kNone}, -1};
  if (source < rows) {
    point.row = static_cast<int>(order.rows[source]);
    if (const Xyz<T> p = xyz[point.row]; p.is_finite()) {
      point.at = p;
    }
  }
  bvh.points[position] = point;
  const Aabb<T> leaf = Aabb<T>::around(point.at, point.row).of_warp();
  if (lane_id() == 0) {
    leaves[warp_id()] = leaf;
    bvh.leaves[position / kLeafSize] = leaf;
  }
  __syncthreads();
  if (warp_id() == 0) {
    const Aabb<T> branch = leaves[lane_id()].of_warp();
    if (thread_in_block() == 0) {
      bvh.branches[blockIdx.x] = branch;
    }
  }
}

// A warp owns a trunk.
template <class T>
__global__ void __launch_bounds__(kWarpSize) fill_trunks(const Bvh<T> bvh, int branches) {
  const int64_t branch = thread_in_grid();
  const Aabb<T> trunk = (branch < branches ? bvh.branches[branch] : Aabb<T>::empty()).of_warp();
  if (lane_id() == 0) {
    bvh.trunks[blockIdx.x] = trunk;
  }
}

}  // namespace

template <class T>
Bvh<T> with_trunks(Bvh<T> bvh, const Clouds& clouds, const kernel::CudaContext& context) {
  // A stack's sizes are on the device, so its largest cloud may have nearly all the points.
  if (clouds.mean_size() > 8 * kTrunkSize || clouds.size_bound() > 32 * kTrunkSize) {
    const int trunks = kernel::ceil_div(clouds.rows, kTrunkSize);
    bvh.trunks = context.scratch->take<Aabb<T>>(trunks);
    kernel::cuda::launch(fill_trunks<T>, trunks, kWarpSize, context, bvh,
                         kernel::ceil_div(clouds.rows, kBranchSize));
  }
  return bvh;
}

template <class T>
Bvh<T> build_bvh(const Xyz<T>* xyz, const Clouds& clouds, const kernel::CudaContext& context) {
  const CurveOrder order = order_along_curve(xyz, clouds, context);
  const auto branches = kernel::ceil_div<int64_t>(clouds.rows, kBranchSize);
  Bvh<T> bvh;
  bvh.points = context.scratch->take<Point<T>>(branches * kBranchSize);
  bvh.leaves = context.scratch->take<Aabb<T>>(branches * (kWarpSize + 1));
  bvh.branches = bvh.leaves + branches * kWarpSize;
  kernel::cuda::launch(fill_bvh<T>, branches, kBranchSize, context, xyz, order, clouds.rows, bvh);
  return bvh;
}

template Bvh<float> with_trunks(Bvh<float>, const Clouds&, const kernel::CudaContext&);
template Bvh<double> with_trunks(Bvh<double>, const Clouds&, const kernel::CudaContext&);
template Bvh<float> build_bvh(const Xyz<float>*, const Clouds&, const kernel::CudaContext&);
template Bvh<double> build_bvh(const Xyz<double>*, const Clouds&, const kernel::CudaContext&);

}  // namespace offgrid::spatial::cuda
