#include <algorithm>
#include <cstdint>

#include "points/cuda/tree.cuh"
#include "segment/kernels.h"

namespace offgrid::points::cuda {
namespace {

using kernel::cuda::launch;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;
using kernel::cuda::thread_in_warp;
using kernel::cuda::warp_in_block;

constexpr int kKeyThreads = 256;

// The cube that a cloud's curve fills. It decides speed only, so float32 serves every dtype.
struct Frame {
  Xyz<float> corner;
  float side;
};

template <class T>
__device__ Box<T> box_of_warp(Box<T> box) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const auto swap = [&](const Xyz<T>& p) {
      return Xyz<T>{__shfl_xor_sync(kWholeWarp, p.x, step), __shfl_xor_sync(kWholeWarp, p.y, step),
                    __shfl_xor_sync(kWholeWarp, p.z, step)};
    };
    box.include({swap(box.low), swap(box.high)});
  }
  return box;
}

template <class T>
__device__ Box<T> box_around(const Xyz<T>& p) {
  Box<T> box = Box<T>::empty();
  if (p.is_finite()) {
    box = {p, p};
  }
  return box;
}

// The third lowest of the warp's values.
__device__ float trimmed_low(float value) {
  int below = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float other = __shfl_sync(kWholeWarp, value, lane);
    below += other < value || (other == value && lane < thread_in_warp()) ? 1 : 0;
  }
  return __shfl_sync(kWholeWarp, value, first_lane_with(below == 2));
}

// A block owns a cloud, and a thread one sample of it. The outermost warps are left out, so that a
// stray point cannot squeeze all others into one cell.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    find_frames(const Xyz<T>* xyz, const Clouds clouds, Frame* frames) {
  __shared__ Box<float> boxes[kWarpSize];
  const Span cloud = clouds.span(static_cast<int>(blockIdx.x));
  if (cloud.size() == 0) {
    return;
  }
  const int64_t sample = thread_in_warp() * kWarpSize + warp_in_block();
  const Xyz<T> p = xyz[cloud.begin + sample * cloud.size() / kBranchSize];
  const Box<float> own = box_of_warp(box_around<float>(
      {static_cast<float>(p.x), static_cast<float>(p.y), static_cast<float>(p.z)}));
  if (thread_in_warp() == 0) {
    boxes[warp_in_block()] = own;
  }
  __syncthreads();
  if (warp_in_block() == 0) {
    const auto [low, high] = boxes[thread_in_warp()];
    const Xyz<float> corner{trimmed_low(low.x), trimmed_low(low.y), trimmed_low(low.z)};
    const float side =
        fmaxf(fmaxf(-trimmed_low(-high.x) - corner.x, -trimmed_low(-high.y) - corner.y),
              -trimmed_low(-high.z) - corner.z);
    frames[blockIdx.x] = {corner, side};
  }
}

// A thread owns a point. One outside the frame goes to the nearest cell.
template <class T>
__global__ void __launch_bounds__(kKeyThreads)
    find_keys(const Xyz<T>* xyz, const Clouds clouds, const Frame* frames, int bits, uint32_t* keys,
              uint32_t* rows) {
  const auto row = static_cast<int>(thread_in_grid());
  if (row >= clouds.rows) {
    return;
  }
  const Xyz<T> p = xyz[row];
  const int cloud = clouds.cloud_of(row);
  const Frame frame = frames[cloud];
  const auto cells = static_cast<float>(1U << bits);
  const float scale = cells / frame.side;
  const auto cell = [&](T at, float from) {
    return static_cast<uint32_t>(
        fminf(fmaxf((static_cast<float>(at) - from) * scale, 0), cells - 1));
  };
  keys[row] = static_cast<uint32_t>(cloud) << (3 * bits) |
              curve_key(cell(p.x, frame.corner.x), cell(p.y, frame.corner.y),
                        cell(p.z, frame.corner.z), bits);
  rows[row] = row;
}

// A block owns a branch, a warp a leaf and a thread a point.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    fill_tree(const Xyz<T>* xyz, const uint32_t* order, int rows, const Tree<T> tree) {
  __shared__ Box<T> leaves[kWarpSize];
  constexpr T kNone = kernel::kNotANumber<T>;
  const int64_t position = thread_in_grid();
  Point<T> point{{kNone, kNone, kNone}, -1};
  if (position < rows) {
    point.row = static_cast<int>(order[position]);
    if (const Xyz<T> p = xyz[point.row]; p.is_finite()) {
      point.at = p;
    }
  }
  tree.points[position] = point;
  const Box<T> leaf = box_of_warp(box_around(point.at));
  if (thread_in_warp() == 0) {
    leaves[warp_in_block()] = leaf;
    tree.leaves[position / kLeafSize] = leaf;
  }
  __syncthreads();
  if (warp_in_block() == 0) {
    const Box<T> branch = box_of_warp(leaves[thread_in_warp()]);
    if (thread_in_block() == 0) {
      tree.branches[blockIdx.x] = branch;
    }
  }
}

}  // namespace

template <class T>
Tree<T> build_tree(const Xyz<T>* xyz, const Clouds& clouds, const kernel::CudaContext& context) {
  int cloud_bits = 0;
  while ((int64_t{1} << cloud_bits) < clouds.count) {
    ++cloud_bits;
  }
  const int bits = std::min(curve_bits(clouds.size_bound()), (32 - cloud_bits) / 3);
  const int64_t rows = clouds.rows;
  const auto branches = kernel::ceil_div<int64_t>(rows, kBranchSize);

  auto* frames = context.scratch->take<Frame>(clouds.count);
  auto* words = context.scratch->take<uint32_t>(4 * branches * kBranchSize);
  const auto array = [&](int i) { return words + i * branches * kBranchSize; };
  launch(find_frames<T>, clouds.count, kBranchSize, context, xyz, clouds, frames);
  launch(find_keys<T>, kernel::ceil_div<int64_t>(rows, kKeyThreads), kKeyThreads, context, xyz,
         clouds, frames, bits, array(0), array(1));
  run(segment::PairSortParams{array(0), array(1), rows, cloud_bits + 3 * bits, array(2), array(3)},
      context);

  Tree<T> tree;
  tree.points = context.scratch->take<Point<T>>(branches * kBranchSize);
  tree.leaves = context.scratch->take<Box<T>>(branches * (kWarpSize + 1));
  tree.branches = tree.leaves + branches * kWarpSize;
  launch(fill_tree<T>, branches, kBranchSize, context, xyz, array(3), clouds.rows, tree);
  return tree;
}

template Tree<float> build_tree(const Xyz<float>*, const Clouds&, const kernel::CudaContext&);
template Tree<double> build_tree(const Xyz<double>*, const Clouds&, const kernel::CudaContext&);

}  // namespace offgrid::points::cuda
