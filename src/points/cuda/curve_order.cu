// Most clouds are dealt into buckets between the keys of 1024 samples, in two launches. Buckets of
// a very large cloud would span many branches, so it takes a radix sort, in a dozen.
#include <algorithm>
#include <cstdint>

#include "points/cuda/curve_order.cuh"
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

// The third lowest of the warp's values.
__device__ float trimmed_low(float value) {
  int below = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float other = __shfl_sync(kWholeWarp, value, lane);
    below += other < value || (other == value && lane < thread_in_warp()) ? 1 : 0;
  }
  return __shfl_sync(kWholeWarp, value, first_lane_with(below == 2));
}

// The thread's sample of a cloud with points.
template <class T>
__device__ Xyz<T> sample_of(const Xyz<T>* xyz, Span cloud) {
  const int64_t sample = thread_in_warp() * kWarpSize + warp_in_block();
  return xyz[cloud.begin + sample * cloud.size() / kBranchSize];
}

// A whole block finds the frame of its samples. The outermost warps are left out, so that a stray
// point cannot squeeze all others into one cell.
template <class T>
__device__ Frame find_frame(const Xyz<T>& sample) {
  constexpr int kFaces = 6;
  __shared__ float faces[kFaces][kWarpSize];
  __shared__ float trimmed[kFaces];
  const Xyz<float> at{static_cast<float>(sample.x), static_cast<float>(sample.y),
                      static_cast<float>(sample.z)};
  const auto [low, high] = Box<float>::around(at).of_warp();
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
    const Frame frame = find_frame(sample_of(xyz, cloud));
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

template <class T>
CurveOrder sort_by_radix(const Xyz<T>* xyz, const Clouds& clouds, int cloud_bits, int bits,
                         const kernel::CudaContext& context) {
  const int64_t rows = clouds.rows;
  auto* frames = context.scratch->take<Frame>(clouds.count);
  auto* keys = context.scratch->take<uint32_t>(3 * rows);
  auto* order = context.scratch->take<uint32_t>(rows);
  launch(find_frames<T>, clouds.count, kBranchSize, context, xyz, clouds, frames);
  launch(find_keys<T>, kernel::ceil_div<int64_t>(rows, kKeyThreads), kKeyThreads, context, xyz,
         clouds, frames, bits, keys, keys + rows);
  run(segment::PairSortParams{keys, keys + rows, rows, cloud_bits + 3 * bits, keys + 2 * rows,
                              order},
      context);
  return {order, nullptr};
}

constexpr int kBuckets = kBranchSize;

// A block owns a share of one cloud. A cloud has a block for each `share_rows` rows, and one more.
struct Shares {
  Clouds clouds;
  int share_rows;

  [[nodiscard]] int64_t blocks() const { return int64_t{clouds.rows / share_rows} + clouds.count; }
};

struct Share {
  int number;  // of the cloud
  Span cloud;
  Span blocks;  // of the cloud
  Span rows;

  __device__ explicit Share(const Shares& shares) {
    const auto block = static_cast<int>(blockIdx.x);
    int low = 0;
    for (int high = shares.clouds.count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      const int first_block = shares.clouds.span(middle).begin / shares.share_rows + middle;
      (first_block <= block ? low : high) = middle;
    }
    number = low;
    cloud = shares.clouds.span(low);
    blocks = {cloud.begin / shares.share_rows + low, cloud.end / shares.share_rows + low + 1};
    const int each = kernel::ceil_div(cloud.size(), blocks.size());
    const int first = cloud.begin + (block - blocks.begin) * each;
    rows = {first, kernel::lesser(first + each, cloud.end)};
  }
};

// A row's key, and its turn among the rows of its block in the same bucket.
struct alignas(8) Ticket {
  uint32_t key;
  uint32_t turn_and_bucket;
};

// Each block of a cloud finds the same frame and buckets for itself, which is sooner than a launch.
template <class T>
__global__ void __launch_bounds__(kBuckets)
    count_buckets(const Xyz<T>* xyz, const Shares shares, int bits, Ticket* tickets,
                  uint32_t* counts) {
  __shared__ uint32_t lowest_keys[kBuckets];
  __shared__ uint32_t own_counts[kBuckets];
  const Share share(shares);
  if (share.cloud.size() == 0) {
    return;
  }
  const Xyz<T> sample = sample_of(xyz, share.cloud);
  const Frame frame = find_frame(sample);
  lowest_keys[thread_in_block()] = sort_in_block(key_of(sample, frame, bits));
  own_counts[thread_in_block()] = 0;
  __syncthreads();
  for (int row = share.rows.begin + thread_in_block(); row < share.rows.end; row += kBuckets) {
    const uint32_t key = key_of(xyz[row], frame, bits);
    uint32_t bucket = 0;
#pragma unroll
    for (uint32_t step = kBuckets / 2; step > 0; step /= 2) {
      bucket += lowest_keys[bucket + step] <= key ? step : 0;
    }
    tickets[row] = {static_cast<uint32_t>(share.number) << (3 * bits) | key,
                    atomicAdd(own_counts + bucket, 1U) * kBuckets + bucket};
  }
  __syncthreads();
  counts[thread_in_grid()] = own_counts[thread_in_block()];
}

// A thread first finds where its block's rows of one bucket begin, and then moves rows.
__global__ void __launch_bounds__(kBuckets)
    fill_buckets(const Shares shares, const Ticket* tickets, const uint32_t* counts, uint32_t* rows,
                 uint32_t* keys) {
  __shared__ uint32_t of_warp[kWarpSize];
  __shared__ uint32_t starts[kBuckets];
  const Share share(shares);
  if (share.cloud.size() == 0) {
    return;
  }
  uint32_t total = 0;
  uint32_t of_earlier_blocks = 0;
#pragma unroll 16
  for (int block = share.blocks.begin; block < share.blocks.end; ++block) {
    const uint32_t count = __ldg(counts + (int64_t{block} * kBuckets + thread_in_block()));
    total += count;
    of_earlier_blocks += block < static_cast<int>(blockIdx.x) ? count : 0;
  }
  const uint32_t through_lane = kernel::cuda::warp_prefix_sum(total);
  if (thread_in_warp() == kWarpSize - 1) {
    of_warp[warp_in_block()] = through_lane;
  }
  __syncthreads();
  const uint32_t of_earlier_warps = __reduce_add_sync(
      kWholeWarp, thread_in_warp() < warp_in_block() ? of_warp[thread_in_warp()] : 0);
  starts[thread_in_block()] =
      share.cloud.begin + of_earlier_warps + (through_lane - total) + of_earlier_blocks;
  __syncthreads();
#pragma unroll 4
  for (int row = share.rows.begin + thread_in_block(); row < share.rows.end; row += kBuckets) {
    const Ticket ticket = fetch(tickets + row);
    const uint32_t position =
        starts[ticket.turn_and_bucket % kBuckets] + ticket.turn_and_bucket / kBuckets;
    rows[position] = row;
    keys[position] = ticket.key;
  }
}

template <class T>
CurveOrder deal_into_buckets(const Xyz<T>* xyz, const Clouds& clouds, int bits,
                             const kernel::CudaContext& context) {
  const int processors = kernel::cuda::device_limits().processors;
  const int blocks = std::max(processors - clouds.count, kernel::ceil_div(processors, 2));
  const Shares shares{clouds, std::max(kernel::ceil_div(clouds.rows, blocks), 2 * kBuckets)};
  auto* tickets = context.scratch->take<Ticket>(clouds.rows);
  auto* rows = context.scratch->take<uint32_t>(2 * clouds.rows + shares.blocks() * kBuckets);
  uint32_t* keys = rows + clouds.rows;
  auto* counts = keys + clouds.rows;
  launch(count_buckets<T>, shares.blocks(), kBuckets, context, xyz, shares, bits, tickets, counts);
  launch(fill_buckets, shares.blocks(), kBuckets, context, shares, tickets, counts, rows, keys);
  return {rows, keys};
}

}  // namespace

template <class T>
CurveOrder order_along_curve(const Xyz<T>* xyz, const Clouds& clouds,
                             const kernel::CudaContext& context) {
  int cloud_bits = 0;
  while ((int64_t{1} << cloud_bits) < clouds.count) {
    ++cloud_bits;
  }
  const int bits = std::min(curve_bits(clouds.size_bound()), (32 - cloud_bits) / 3);
  // A turn has 22 bits, and tiny clouds would have far more counts than rows.
  const bool suits_buckets = clouds.size_bound() <= 1 << 22 &&
                             clouds.mean_size() <= 256 * kBuckets &&
                             clouds.mean_size() >= kBuckets / 8;
  return suits_buckets ? deal_into_buckets(xyz, clouds, bits, context)
                       : sort_by_radix(xyz, clouds, cloud_bits, bits, context);
}

template CurveOrder order_along_curve(const Xyz<float>*, const Clouds&, const kernel::CudaContext&);
template CurveOrder order_along_curve(const Xyz<double>*, const Clouds&,
                                      const kernel::CudaContext&);

}  // namespace offgrid::points::cuda
