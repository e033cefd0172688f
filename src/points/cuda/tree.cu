#include <cstdint>

#include "points/cuda/curve_order.cuh"

namespace offgrid::points::cuda {
namespace {

using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;
using kernel::cuda::thread_in_warp;
using kernel::cuda::warp_in_block;

// The thread whose key has this thread's place in the block. Keys are cut to 21 bits of their range
// to make room for its number. That also decides ties, so clouds stay in order.
__device__ __forceinline__ int source_in_order(uint32_t key, bool has_point) {
  __shared__ uint32_t lows[kWarpSize];
  __shared__ uint32_t highs[kWarpSize];
  const uint32_t own_low = __reduce_min_sync(kWholeWarp, key);
  const uint32_t own_high = __reduce_max_sync(kWholeWarp, key);
  if (thread_in_warp() == 0) {
    lows[warp_in_block()] = own_low;
    highs[warp_in_block()] = own_high;
  }
  __syncthreads();
  const uint32_t low = __reduce_min_sync(kWholeWarp, lows[thread_in_warp()]);
  const uint32_t range = __reduce_max_sync(kWholeWarp, highs[thread_in_warp()]) - low;
  const int shift = kernel::greater(11 - __clz(static_cast<int>(range)), 0);
  const uint32_t cut = (has_point ? key - low : range) >> shift;
  return static_cast<int>(sort_in_block(cut * kBranchSize + threadIdx.x) % kBranchSize);
}

// A block owns a branch, a warp a leaf and a thread a point.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    fill_tree(const Xyz<T>* xyz, const CurveOrder order, int rows, const Tree<T> tree) {
  __shared__ Box<T> leaves[kWarpSize];
  constexpr T kNone = kernel::kNotANumber<T>;
  const int64_t position = thread_in_grid();
  int64_t source = position;
  if (order.keys != nullptr) {
    const uint32_t key = order.keys[kernel::lesser<int64_t>(position, rows - 1)];
    source += source_in_order(key, position < rows) - thread_in_block();
  }
  Point<T> point{{kNone, kNone, kNone}, -1};
  if (source < rows) {
    point.row = static_cast<int>(order.rows[source]);
    if (const Xyz<T> p = xyz[point.row]; p.is_finite()) {
      point.at = p;
    }
  }
  tree.points[position] = point;
  const Box<T> leaf = Box<T>::around(point.at, point.row).of_warp();
  if (thread_in_warp() == 0) {
    leaves[warp_in_block()] = leaf;
    tree.leaves[position / kLeafSize] = leaf;
  }
  __syncthreads();
  if (warp_in_block() == 0) {
    const Box<T> branch = leaves[thread_in_warp()].of_warp();
    if (thread_in_block() == 0) {
      tree.branches[blockIdx.x] = branch;
    }
  }
}

// A warp owns a trunk.
template <class T>
__global__ void __launch_bounds__(kWarpSize) fill_trunks(const Tree<T> tree, int branches) {
  const int64_t branch = thread_in_grid();
  const Box<T> trunk = (branch < branches ? tree.branches[branch] : Box<T>::empty()).of_warp();
  if (thread_in_warp() == 0) {
    tree.trunks[blockIdx.x] = trunk;
  }
}

}  // namespace

template <class T>
Tree<T> with_trunks(Tree<T> tree, const Clouds& clouds, const kernel::CudaContext& context) {
  // A stack's sizes are on the device, so its largest cloud may have nearly all the points.
  if (clouds.mean_size() > 8 * kTrunkSize || clouds.size_bound() > 32 * kTrunkSize) {
    const int trunks = kernel::ceil_div(clouds.rows, kTrunkSize);
    tree.trunks = context.scratch->take<Box<T>>(trunks);
    kernel::cuda::launch(fill_trunks<T>, trunks, kWarpSize, context, tree,
                         kernel::ceil_div(clouds.rows, kBranchSize));
  }
  return tree;
}

template <class T>
Tree<T> build_tree(const Xyz<T>* xyz, const Clouds& clouds, const kernel::CudaContext& context) {
  const CurveOrder order = order_along_curve(xyz, clouds, context);
  const auto branches = kernel::ceil_div<int64_t>(clouds.rows, kBranchSize);
  Tree<T> tree;
  tree.points = context.scratch->take<Point<T>>(branches * kBranchSize);
  tree.leaves = context.scratch->take<Box<T>>(branches * (kWarpSize + 1));
  tree.branches = tree.leaves + branches * kWarpSize;
  kernel::cuda::launch(fill_tree<T>, branches, kBranchSize, context, xyz, order, clouds.rows, tree);
  return tree;
}

template Tree<float> with_trunks(Tree<float>, const Clouds&, const kernel::CudaContext&);
template Tree<double> with_trunks(Tree<double>, const Clouds&, const kernel::CudaContext&);
template Tree<float> build_tree(const Xyz<float>*, const Clouds&, const kernel::CudaContext&);
template Tree<double> build_tree(const Xyz<double>*, const Clouds&, const kernel::CudaContext&);

}  // namespace offgrid::points::cuda
