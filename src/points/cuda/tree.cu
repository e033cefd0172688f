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

// A whole block finds the frame of a cloud with points, from one sample for each thread. The
// outermost warps are left out, so that a stray point cannot squeeze all others into one cell.
template <class T>
__device__ Frame find_frame(const Xyz<T>* xyz, Span cloud) {
  constexpr int kFaces = 6;
  __shared__ float faces[kFaces][kWarpSize];
  __shared__ float trimmed[kFaces];
  const int64_t sample = thread_in_warp() * kWarpSize + warp_in_block();
  const Xyz<T> p = xyz[cloud.begin + sample * cloud.size() / kBranchSize];
  const auto [low, high] = box_of_warp(box_around<float>(
      {static_cast<float>(p.x), static_cast<float>(p.y), static_cast<float>(p.z)}));
  if (thread_in_warp() == 0) {
    const float own[kFaces]{low.x, low.y, low.z, -high.x, -high.y, -high.z};
    for (int face = 0; face < kFaces; ++face) {
      faces[face][warp_in_block()] = own[face];
    }
  }
  __syncthreads();
  if (warp_in_block() < kFaces) {
    const float face = trimmed_low(faces[warp_in_block()][thread_in_warp()]);
    if (thread_in_warp() == 0) {
      trimmed[warp_in_block()] = face;
    }
  }
  __syncthreads();
  const auto side = [&](int axis) { return -trimmed[3 + axis] - trimmed[axis]; };
  return {{trimmed[0], trimmed[1], trimmed[2]}, fmaxf(fmaxf(side(0), side(1)), side(2))};
}

// A point outside the frame goes to the nearest cell.
template <class T>
__device__ uint32_t key_of(const Xyz<T>& p, const Frame& frame, int bits) {
  const auto cells = static_cast<float>(1U << bits);
  const float scale = cells / frame.side;
  const auto cell = [&](T at, float from) {
    return static_cast<uint32_t>(
        fminf(fmaxf((static_cast<float>(at) - from) * scale, 0), cells - 1));
  };
  return curve_key(cell(p.x, frame.corner.x), cell(p.y, frame.corner.y), cell(p.z, frame.corner.z),
                   bits);
}

// A block owns a cloud.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    find_frames(const Xyz<T>* xyz, const Clouds clouds, Frame* frames) {
  if (const Span cloud = clouds.span(static_cast<int>(blockIdx.x)); cloud.size() > 0) {
    const Frame frame = find_frame(xyz, cloud);
    if (thread_in_block() == 0) {
      frames[blockIdx.x] = frame;
    }
  }
}

// A thread owns a point.
template <class T>
__global__ void __launch_bounds__(kKeyThreads)
    find_keys(const Xyz<T>* xyz, const Clouds clouds, const Frame* frames, int bits, uint32_t* keys,
              uint32_t* rows) {
  if (const auto row = static_cast<int>(thread_in_grid()); row < clouds.rows) {
    const int cloud = clouds.cloud_of(row);
    keys[row] = static_cast<uint32_t>(cloud) << (3 * bits) | key_of(xyz[row], frames[cloud], bits);
    rows[row] = row;
  }
}

constexpr int kSmallCloud = 16 * kBranchSize;
constexpr int kSmallBits = 5;
constexpr int kSmallWords = (1 << (3 * kSmallBits)) / 2;

// A counting sort in shared memory saves a dozen launches. A block owns a cloud, and a word counts
// two cells. The order within a cell varies, which changes no result.
template <class T>
__global__ void __launch_bounds__(kBranchSize)
    sort_small_clouds(const Xyz<T>* xyz, const Clouds clouds, uint32_t* order) {
  constexpr int kWordsPerThread = kSmallWords / kBranchSize;
  __shared__ uint32_t of_warp[kWarpSize];
  auto* words = kernel::cuda::dynamic_shared<uint32_t>();
  const Span cloud = clouds.span(static_cast<int>(blockIdx.x));
  if (cloud.size() == 0) {
    return;
  }
  const auto own = [&](int i) -> uint32_t& {
    return words[(warp_in_block() * kWordsPerThread + i) * kWarpSize + thread_in_warp()];
  };
  for (int i = 0; i < kWordsPerThread; ++i) {
    own(i) = 0;
  }
  const Frame frame = find_frame(xyz, cloud);
  const auto place_points = [&](bool writes) {
    for (int row = cloud.begin + thread_in_block(); row < cloud.end; row += kBranchSize) {
      const uint32_t cell = key_of(xyz[row], frame, kSmallBits);
      const uint32_t shift = cell % 2 * 16;
      const uint32_t place = (atomicAdd(&words[cell / 2], 1U << shift) >> shift) & 0xffffU;
      if (writes) {
        order[cloud.begin + place] = row;
      }
    }
    __syncthreads();
  };
  place_points(false);

  const auto both = [](uint32_t word) { return (word & 0xffffU) + (word >> 16U); };
  uint32_t count = 0;
  for (int i = 0; i < kWordsPerThread; ++i) {
    count += both(own(i));
  }
  count = __reduce_add_sync(kWholeWarp, count);
  if (thread_in_warp() == 0) {
    of_warp[warp_in_block()] = count;
  }
  __syncthreads();
  uint32_t before = __reduce_add_sync(
      kWholeWarp, thread_in_warp() < warp_in_block() ? of_warp[thread_in_warp()] : 0);
#pragma unroll 4
  for (int i = 0; i < kWordsPerThread; ++i) {
    const uint32_t word = own(i);
    const uint32_t first = before + kernel::cuda::warp_prefix_sum(both(word)) - both(word);
    own(i) = first | (first + (word & 0xffffU)) << 16U;
    before += __reduce_add_sync(kWholeWarp, both(word));
  }
  __syncthreads();
  place_points(true);
}

// The rows in order of cloud, then of the curve.
template <class T>
const uint32_t* sort_along_curve(const Xyz<T>* xyz, const Clouds& clouds,
                                 const kernel::CudaContext& context) {
  const int64_t rows = clouds.rows;
  auto* order = context.scratch->take<uint32_t>(rows);
  if (clouds.size_bound() <= kSmallCloud) {
    launch(sort_small_clouds<T>, clouds.count, {kBranchSize, kSmallWords * sizeof(uint32_t)},
           context, xyz, clouds, order);
    return order;
  }
  int cloud_bits = 0;
  while ((int64_t{1} << cloud_bits) < clouds.count) {
    ++cloud_bits;
  }
  const int bits = std::min(curve_bits(clouds.size_bound()), (32 - cloud_bits) / 3);
  auto* frames = context.scratch->take<Frame>(clouds.count);
  auto* keys = context.scratch->take<uint32_t>(3 * rows);
  launch(find_frames<T>, clouds.count, kBranchSize, context, xyz, clouds, frames);
  launch(find_keys<T>, kernel::ceil_div<int64_t>(rows, kKeyThreads), kKeyThreads, context, xyz,
         clouds, frames, bits, keys, keys + rows);
  run(segment::PairSortParams{keys, keys + rows, rows, cloud_bits + 3 * bits, keys + 2 * rows,
                              order},
      context);
  return order;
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
  const uint32_t* order = sort_along_curve(xyz, clouds, context);
  const auto branches = kernel::ceil_div<int64_t>(clouds.rows, kBranchSize);
  Tree<T> tree;
  tree.points = context.scratch->take<Point<T>>(branches * kBranchSize);
  tree.leaves = context.scratch->take<Box<T>>(branches * (kWarpSize + 1));
  tree.branches = tree.leaves + branches * kWarpSize;
  launch(fill_tree<T>, branches, kBranchSize, context, xyz, order, clouds.rows, tree);
  return tree;
}

template Tree<float> build_tree(const Xyz<float>*, const Clouds&, const kernel::CudaContext&);
template Tree<double> build_tree(const Xyz<double>*, const Clouds&, const kernel::CudaContext&);

}  // namespace offgrid::points::cuda
