// Float32 sums of many narrow unsorted rows. Memory delivers such rows faster than the L2 cache
// takes atomics, and far faster than they can be read in sorted order. So each tile of rows is
// sorted by bucket, a set of groups whose sums fit in shared memory, and buckets.cu then adds up
// each bucket. It adds in fixed point, so the result does not depend on the order of the atomics.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/choices.h"
#include "segment/cuda/clear.h"
#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

constexpr int kBucketThreads = 512;

struct Buckets {
  static constexpr int kThreadRows = 16;
  static constexpr int kTileRows = kBucketThreads * kThreadRows;
  static constexpr int kSlots = 4 * kBucketThreads;  // more than there can be buckets
  // Buckets take turns at runs of groups, which evens out hubs that have neighbouring numbers.
  static constexpr int kRun = kSectorBytes / sizeof(float);

  kernel::FastDivisor count;
  int key_count;  // a key is a group's number in its bucket
  int groups;
  int columns;
  int tiles;
  uint32_t* sizes;   // [kSlots]: each bucket's entries, and last the highest finite exponent
  uint16_t* starts;  // [tiles, count + 1]
  uint16_t* keys;    // [tiles, kTileRows]
  float* values;     // [columns, tiles, kTileRows]
  int* first_parts;  // [count + 1]: several blocks may share a bucket
  float* parts;      // [those blocks, columns, key_count]

  // With room for `rows` rows at a time.
  Buckets(const Segments& segments, int64_t rows, const kernel::CudaContext& context);

  // Adds the tiles to `sums`, which are [groups, columns].
  void add_up(float* sums, const kernel::CudaContext& context) const;

  [[nodiscard]] __device__ __forceinline__ int bucket_of(uint32_t group) const {
    return count.remainder(static_cast<int>(group / kRun));
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t key_of(uint32_t group) const {
    return count.quotient(static_cast<int>(group / kRun)) * kRun + group % kRun;
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t group_of(int bucket, uint32_t key) const {
    return (key / kRun * count.value + bucket) * kRun + key % kRun;
  }
};

constexpr int kNotFinite = 255;

// Biased. Subnormal numbers have that of the smallest normal ones.
__device__ __forceinline__ int exponent_of(float value) {
  return max(static_cast<int>(__float_as_uint(value) >> 23U & 0xffU), 1);
}

// Called by the whole block, once for each `warp_sums`. Each of a thread's four numbers becomes the
// sum of all those before it. Returns the total.
__device__ __forceinline__ int scan_block(int4& own, int* warp_sums) {
  const int sum = own.x + own.y + own.z + own.w;
  const int through = kernel::cuda::warp_prefix_sum(sum);
  const int lane = kernel::cuda::lane_id();
  if (lane == kernel::cuda::kWarpSize - 1) {
    warp_sums[kernel::cuda::warp_id()] = through;
  }
  __syncthreads();
  const int other = lane < kBucketThreads / kernel::cuda::kWarpSize ? warp_sums[lane] : 0;
  const auto add_lanes = [](int value) {
    return static_cast<int>(__reduce_add_sync(kernel::cuda::kWholeWarp, value));
  };
  const int before = through - sum + add_lanes(lane < kernel::cuda::warp_id() ? other : 0);
  own = {before, before + own.x, before + own.x + own.y, before + sum - own.w};
  return add_lanes(other);
}

// Called by a whole warp. The last lane of each run gets the run's sum.
__device__ __forceinline__ float sum_runs(float value, bool ends_run) {
  const uint32_t ends = kernel::cuda::ballot(ends_run);
  if (ends != kernel::cuda::kWholeWarp) {
    const int lane = kernel::cuda::lane_id();
    const int earlier_lanes = lane - 32 + __clz(static_cast<int>(ends & ((1U << lane) - 1)));
#pragma unroll 1
    for (int step = 1; step < kernel::cuda::kWarpSize; step *= 2) {
      const float earlier = __shfl_up_sync(kernel::cuda::kWholeWarp, value, step);
      value += step <= earlier_lanes ? earlier : 0;
    }
  }
  return value;
}

struct SortedTile {
  float values[Buckets::kTileRows];
  uint16_t keys[Buckets::kTileRows];
  int starts[Buckets::kSlots];
};

// A counting sort. A block owns a tile of the rows from `first_row` on, and a thread 16 of them.
// Neighbouring rows of one group make a single entry, which spares sorted input most of the work.
template <class Accumulation, class Index>
__global__ void __launch_bounds__(kBucketThreads, 2)
    deal_rows(const __grid_constant__ Accumulation accumulation, const Buckets buckets,
              int64_t slice, int64_t first_row, const kernel::FaultSink faults) {
  constexpr int kRows = Buckets::kThreadRows;
  constexpr int kRankBits = 16;
  __shared__ int warp_sums[kBucketThreads / kernel::cuda::kWarpSize];
  kernel::cuda::take_turn();
  SortedTile& tile = *kernel::cuda::dynamic_shared<SortedTile>();
  const Segments& segments = accumulation.segments();
  const int thread = thread_in_block();
  const int count = buckets.count.value;
  const int64_t first_entry = int64_t{blockIdx.x} * Buckets::kTileRows;
  const int64_t begin = first_row + first_entry;
  const auto rows = static_cast<int>(min<int64_t>(segments.rows - begin, Buckets::kTileRows));
  const int64_t origin = segments.row_offset(slice, begin);
  const auto row = [&](int i) { return thread + i * kBucketThreads; };

  const Index* index = static_cast<const Index*>(segments.index.data) + begin;
  Index given[kRows];
  for_first<kRows>(kRows, [&](int i) { given[i] = row(i) < rows ? __ldcs(index + row(i)) : -1; });
  for (int i = thread * kRows; i < rows * buckets.columns; i += Buckets::kTileRows) {
    accumulation.reducer.input().prefetch(origin + i);
  }
  auto* own_starts = reinterpret_cast<int4*>(tile.starts) + thread;
  *own_starts = {};
  __syncthreads();

  // Rows of no group go to a bucket past the last.
  uint32_t groups[kRows];
  int places[kRows];  // -1 within a run
  for_first<kRows>(kRows, [&](int i) {
    const bool is_valid = kernel::in_range(given[i], buckets.groups);
    groups[i] = is_valid ? static_cast<uint32_t>(given[i]) : ~0U;
  });
  for_first<kRows>(kRows, [&](int i) {
    const int bucket = groups[i] != ~0U ? buckets.bucket_of(groups[i]) : count;
    const bool ends_run = __shfl_down_sync(kernel::cuda::kWholeWarp, groups[i], 1) != groups[i] ||
                          kernel::cuda::lane_id() == kernel::cuda::kWarpSize - 1;
    places[i] = ends_run ? bucket << kRankBits | atomicAdd(tile.starts + bucket, 1) : -1;
  });
  __syncthreads();
  for (int bucket = thread; bucket < count; bucket += kBucketThreads) {
    atomicAdd(buckets.sizes + bucket, tile.starts[bucket]);
  }
  const bool has_strays = tile.starts[count] > 0;
  int4 starts = *own_starts;
  scan_block(starts, warp_sums);
  *own_starts = starts;
  __syncthreads();
  for (int bucket = thread; bucket <= count; bucket += kBucketThreads) {
    buckets.starts[int64_t{blockIdx.x} * (count + 1) + bucket] =
        static_cast<uint16_t>(tile.starts[bucket]);
  }
  for_first<kRows>(kRows, [&](int i) {
    if (places[i] >= 0) {
      places[i] = tile.starts[places[i] >> kRankBits] + (places[i] & ((1 << kRankBits) - 1));
      tile.keys[places[i]] = static_cast<uint16_t>(buckets.key_of(groups[i]));
    }
  });

  const int entries = tile.starts[count];
  const auto copy_out = [&](const auto* from, auto* to) {
    constexpr int kPerAccess = sizeof(uint4) / sizeof(*to);
    for (int i = thread; i * kPerAccess < entries; i += kBucketThreads) {
      reinterpret_cast<uint4*>(to + first_entry)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
  };
  int highest = 1;
#pragma unroll 1
  for (int column = 0; column < buckets.columns; ++column) {
    typename Accumulation::Row batch[kRows];
    for_first<kRows>(kRows, [&](int i) {
      batch[i] = accumulation.load(origin + (min(row(i), rows - 1) * buckets.columns + column), 1);
    });
    if (column > 0) {
      __syncthreads();
    }
    for_first<kRows>(kRows, [&](int i) {
      const float value = sum_runs(accumulation.encode(batch[i], 0, 0), places[i] >= 0);
      if (places[i] >= 0) {
        tile.values[places[i]] = value;
        highest = exponent_of(value) != kNotFinite ? max(highest, exponent_of(value)) : highest;
      }
    });
    __syncthreads();
    copy_out(tile.values, buckets.values + int64_t{column} * buckets.tiles * Buckets::kTileRows);
  }
  copy_out(tile.keys, buckets.keys);
  uint32_t* top = buckets.sizes + Buckets::kSlots - 1;
  highest = __reduce_max_sync(kernel::cuda::kWholeWarp, highest);
  if (kernel::cuda::lane_id() == 0 && static_cast<uint32_t>(highest) > __ldcg(top)) {
    atomicMax(top, highest);
  }
#pragma unroll 1
  for (int i = thread; has_strays && i < rows && segments.check_group(begin + i, index[i], faults);
       i += kBucketThreads) {
  }
}

// Adds to `sums`, if sums_in_buckets allows it. The accumulation's encode must need only the row.
template <class Accumulation>
void sum_in_buckets(const Accumulation& accumulation, float* sums,
                    const kernel::CudaContext& context) {
  const Segments& segments = accumulation.segments();
  const int64_t step =
      ceil_div<int64_t>(rows_dealt_at_once(segments), Buckets::kTileRows) * Buckets::kTileRows;
  Buckets buckets(segments, step, context);
  for (int64_t slice = 0; slice < segments.slices; ++slice) {
    for (int64_t first = 0; first < segments.rows; first += step) {
      buckets.tiles = static_cast<int>(
          ceil_div<int64_t>(std::min(step, segments.rows - first), Buckets::kTileRows));
      clear(buckets.sizes, Buckets::kSlots, context);
      launch_dependent(segments.index.is_int64 ? deal_rows<Accumulation, int64_t>
                                               : deal_rows<Accumulation, int32_t>,
                       buckets.tiles, {kBucketThreads, sizeof(SortedTile)}, context, accumulation,
                       buckets, slice, first, context.faults);
      buckets.add_up(sums + segments.group_offset(slice, 0), context);
    }
  }
}

}  // namespace offgrid::segment::cuda
