// Most clouds are dealt into buckets between the keys of 1024 samples, in two launches. Buckets of
// a very large cloud would span many branches, so it takes a radix sort.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <cub/device/device_radix_sort.cuh>

#include "spatial/cuda/curve_keys.cuh"

namespace offgrid::spatial::cuda {
namespace {

using kernel::cuda::lane_id;
using kernel::cuda::launch;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;
using kernel::cuda::warp_id;

constexpr int kBuckets = kSamples;

// A block owns a share of one cloud. A cloud has a block for each `share_rows` rows, and one more.
struct Shares {
  Clouds clouds;
  int share_rows;

  // About a block for each multiprocessor.
  static Shares of(const Clouds& clouds) {
    const int sm_count = kernel::cuda::device_limits().sm_count;
    const int blocks = std::max(sm_count - clouds.count, kernel::ceil_div(sm_count, 2));
    return {clouds, std::max(kernel::ceil_div(clouds.rows, blocks), 2 * kBuckets)};
  }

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
    rows = {first, kernel::min(first + each, cloud.end)};
  }
};

// A thread owns some rows of its block's share. A key is the cloud, the cell, and the place in it.
template <class T>
__global__ void __launch_bounds__(kSamples)
    find_keys(const Xyz<T>* xyz, const Shares shares, int bits, int fine_bits, uint64_t* keys,
              uint32_t* rows) {
  __shared__ Curve<T> curve;
  const Share share(shares);
  if (share.cloud.size() == 0) {
    return;
  }
  const Xyz<T> sample = sample_of(xyz, share.cloud);
  const Frame<T> frame = find_frame(sample);
  const bool is_crowded =
      share.cloud.size() > kBranchSize && curve.fit(sample, frame, bits, share.cloud.size());
  if (is_crowded) {
    curve.fit_cells(sample, frame, bits);
  }
  for (int row = share.rows.begin + thread_in_block(); row < share.rows.end; row += kSamples) {
    const uint32_t key = frame.key(xyz[row], bits);
    const uint32_t fine = is_crowded ? curve.fine_key(xyz[row], key, frame, bits) : 0;
    keys[row] = (static_cast<uint64_t>(share.number) << (3 * bits) | key) << fine_bits |
                fine >> (3 * kFineBits - fine_bits);
    rows[row] = row;
  }
}

template <class T>
CurveOrder sort_by_radix(const Xyz<T>* xyz, const Clouds& clouds, int cloud_bits, int bits,
                         const kernel::CudaContext& context) {
  const int64_t count = clouds.rows;
  const int fine_bits = clouds.size_bound() > kBranchSize ? 3 * kFineBits : 0;
  auto* keys = context.scratch->take<uint64_t>(2 * count);
  auto* rows = context.scratch->take<uint32_t>(2 * count);
  const Shares shares = Shares::of(clouds);
  launch(find_keys<T>, shares.blocks(), kSamples, context, xyz, shares, bits, fine_bits, keys,
         rows);
  cub::DoubleBuffer<uint64_t> key_buffers(keys, keys + count);
  cub::DoubleBuffer<uint32_t> row_buffers(rows, rows + count);
  size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    kernel::cuda::check_status(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, key_buffers, row_buffers, clouds.rows, 0,
                                        cloud_bits + 3 * bits + fine_bits, context.stream),
        context);
  };
  sort(nullptr);
  sort(context.scratch->take<std::byte>(static_cast<int64_t>(bytes)));
  return {row_buffers.Current(), nullptr};
}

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
  __shared__ Curve<T> curve;
  __shared__ uint32_t joined_keys[kBuckets];
  __shared__ uint32_t own_counts[kBuckets];
  const Share share(shares);
  if (share.cloud.size() == 0) {
    return;
  }
  const Xyz<T> sample = sample_of(xyz, share.cloud);
  const Frame<T> frame = find_frame(sample);
  own_counts[thread_in_block()] = 0;
  const auto deal = [&](const uint32_t* lowest_keys, const auto& key_of) {
    for (int row = share.rows.begin + thread_in_block(); row < share.rows.end; row += kBuckets) {
      const uint32_t key = key_of(xyz[row]);
      const uint32_t bucket = last_not_above(lowest_keys, key);
      tickets[row] = {static_cast<uint32_t>(share.number) << (3 * bits) | key,
                      atomicAdd(own_counts + bucket, 1U) * kBuckets + bucket};
    }
  };
  if (curve.fit(sample, frame, bits, share.cloud.size())) {
    curve.fit_cells(sample, frame, bits);
    joined_keys[thread_in_block()] = sort_in_block(curve.joined_key(sample, frame, bits));
    __syncthreads();
    deal(joined_keys, [&](const Xyz<T>& p) { return curve.joined_key(p, frame, bits); });
  } else {
    deal(curve.sorted, [&](const Xyz<T>& p) { return frame.key(p, bits); });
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
  if (lane_id() == kWarpSize - 1) {
    of_warp[warp_id()] = through_lane;
  }
  __syncthreads();
  const uint32_t of_earlier_warps =
      __reduce_add_sync(kWholeWarp, lane_id() < warp_id() ? of_warp[lane_id()] : 0);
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
  const Shares shares = Shares::of(clouds);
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

}  // namespace offgrid::spatial::cuda
