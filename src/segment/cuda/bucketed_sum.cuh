// The float32 sum of one long column over an unsorted index. The L2 cache takes fewer atomics than
// memory can deliver rows, so most rows go round it: they are dealt into buckets of neighbouring
// groups, and each bucket is then summed in shared memory. A tile has little room for each bucket,
// and rows that find none take the atomic after all, which keeps both routes busy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "segment/cuda/fold_runs.cuh"
#include "segment/cuda/hot_groups.cuh"

namespace offgrid::segment::cuda {

struct Buckets {
  static constexpr int kMost = kThreads;
  static constexpr int kGrain = 16;     // entries whose keys fill a sector
  static constexpr int kSizeStep = 32;  // which keeps the sizes in different cache lines

  int count;
  int key_bits;      // a bucket has 2^key_bits groups
  int copies;        // of a bucket's sums in a block, a power of two
  int room;          // for each bucket in a tile, a multiple of kGrain
  int64_t capacity;  // of each bucket
  uint32_t* sizes;   // [count, kSizeStep]
  float* values;     // [count, capacity]; zero is padding
  uint16_t* keys;    // the same
};

// The start of deal_rows's shared memory. Each bucket's values follow, and then their keys.
struct alignas(float4) Tally {
  int counts[Buckets::kMost];
  uint32_t starts[Buckets::kMost];
  HotGroups<float> hot;
};

// A block owns a tile of rows. It collects them by bucket, and appends each bucket's in one piece.
template <class Accumulation>
__global__ void __launch_bounds__(kThreads)
    deal_rows(const __grid_constant__ Accumulation accumulation, const Grid grid,
              const Buckets buckets, float* sums, const kernel::FaultSink faults) {
  auto* tally = kernel::cuda::dynamic_shared<Tally>();
  int* counts = tally->counts;
  uint32_t* starts = tally->starts;
  HotGroups<float>& hot = tally->hot;
  auto* values = reinterpret_cast<float*>(tally + 1);
  auto* keys = reinterpret_cast<uint16_t*>(values + buckets.count * buckets.room);
  const int thread = thread_in_block();
  counts[thread] = 0;
  hot.clear();
  __syncthreads();
  fold_runs(accumulation, grid, grid.place</*kOneColumn=*/true>(),
            {0, static_cast<int>(accumulation.segments().groups)}, faults,
            [&](int group, float value, unsigned /*rows*/) {
              const int bucket = group >> buckets.key_bits;
              if (const int turn = atomicAdd(counts + bucket, 1); turn < buckets.room) {
                values[bucket * buckets.room + turn] = value;
                keys[bucket * buckets.room + turn] = group - (bucket << buckets.key_bits);
              } else if (hot.add(group, value) < 0) {
                atomicAdd(sums + group, value);
              }
            });
  __syncthreads();
  hot.drain([&](int group, float sum, int /*slot*/) { atomicAdd(sums + group, sum); });
  if (const int count = min(counts[thread], buckets.room); count > 0) {
    const int padded = ceil_div(count, Buckets::kGrain) * Buckets::kGrain;
    starts[thread] = atomicAdd(buckets.sizes + thread * Buckets::kSizeStep, padded);
    for (int turn = count; turn < padded; ++turn) {
      values[thread * buckets.room + turn] = 0;
    }
  }
  __syncthreads();
  for (int entry = 4 * thread; entry < buckets.count * buckets.room; entry += 4 * kThreads) {
    const int bucket = entry / buckets.room;
    const int turn = entry - bucket * buckets.room;
    if (turn - turn % Buckets::kGrain < counts[bucket]) {
      const int64_t vec4 = (bucket * buckets.capacity + starts[bucket] + turn) / 4;
      reinterpret_cast<float4*>(buckets.values)[vec4] =
          reinterpret_cast<const float4*>(values)[entry / 4];
      reinterpret_cast<ushort4*>(buckets.keys)[vec4] =
          reinterpret_cast<const ushort4*>(keys)[entry / 4];
    }
  }
}

constexpr int kBucketThreads = 1024;

// A float atomic in shared memory is a loop of tries. Here a value that loses its one try goes to
// `sums`, since trying again would make a much used group hold up the whole block.
__device__ __forceinline__ void add_entries(const float4& vec4, const ushort4& key_vec4,
                                            uint32_t* cells, float* sums) {
  const float values[]{vec4.x, vec4.y, vec4.z, vec4.w};
  const uint32_t keys[]{key_vec4.x, key_vec4.y, key_vec4.z, key_vec4.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (values[i] != 0) {
      const uint32_t seen = *static_cast<volatile uint32_t*>(cells + keys[i]);
      const uint32_t sum = __float_as_uint(__uint_as_float(seen) + values[i]);
      if (atomicCAS(cells + keys[i], seen, sum) != seen) {
        atomicAdd(sums + keys[i], values[i]);
      }
    }
  }
}

// A bucket's `parts` blocks take turns at its entries, and each keeps all of its groups. Where
// there are few, warps keep copies of their own, so that they seldom meet.
static __global__ void __launch_bounds__(kBucketThreads)
    sum_buckets(const Buckets buckets, int parts, float* sums) {
  constexpr int kVectors = 4;
  auto* cells = kernel::cuda::dynamic_shared<uint32_t>();
  const int bucket = static_cast<int>(blockIdx.x) / parts;
  const int part = static_cast<int>(blockIdx.x) % parts;
  const int groups = 1 << buckets.key_bits;
  const auto vec4s = static_cast<int>(buckets.sizes[bucket * Buckets::kSizeStep] / 4);
  const auto* values = reinterpret_cast<const float4*>(buckets.values + bucket * buckets.capacity);
  const auto* keys = reinterpret_cast<const ushort4*>(buckets.keys + bucket * buckets.capacity);
  sums += bucket * groups;
  for (int key = thread_in_block(); key < groups * buckets.copies; key += kBucketThreads) {
    cells[key] = 0;
  }
  uint32_t* own_cells = cells + (kernel::cuda::warp_id() & (buckets.copies - 1)) * groups;
  __syncthreads();
  const int step = parts * kBucketThreads;
  for (int first = part * kBucketThreads + thread_in_block(); first < vec4s;
       first += kVectors * step) {
    float4 own_values[kVectors]{};
    ushort4 own_keys[kVectors]{};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (first + i * step < vec4s) {
        own_values[i] = __ldcs(values + first + i * step);
        own_keys[i] = __ldcs(keys + first + i * step);
      }
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      add_entries(own_values[i], own_keys[i], own_cells, sums);
    }
  }
  __syncthreads();
  for (int key = thread_in_block(); key < groups; key += kBucketThreads) {
    float sum = 0;
    for (int copy = 0; copy < buckets.copies; ++copy) {
      sum += __uint_as_float(cells[copy * groups + key]);
    }
    if (sum != 0) {
      atomicAdd(sums + key, sum);
    }
  }
}

// Adds to `sums`, or returns false if plain atomics are faster.
template <class Accumulation>
bool sum_in_buckets(const Accumulation& accumulation, float* sums,
                    const kernel::CudaContext& context) {
  constexpr int64_t kMinRows = 1 << 22;  // which repay two more launches
  constexpr int kWantedBuckets = 32;     // with fewer, a warp's lanes queue for their turns
  constexpr int kThreadRows = 32;
  constexpr int kBytesPerRow = 4;  // of scratch memory
  constexpr int kEntryBytes = sizeof(float) + sizeof(uint16_t);
  static_assert(kThreadRows * kBytesPerRow >= kEntryBytes * Buckets::kGrain,
                "a tile must have room for every bucket");
  const Segments& segments = accumulation.segments();
  const kernel::cuda::DeviceLimits& limits = kernel::cuda::device_limits();
  int key_bits = 0;
  while (int64_t{kWantedBuckets} << key_bits < segments.groups &&
         int64_t{sizeof(float)} << (key_bits + 1) <= limits.shared_bytes) {
    ++key_bits;
  }
  const int64_t count = ceil_div(segments.groups, int64_t{1} << key_bits);
  if (segments.width != 1 || segments.slices != 1 || count > Buckets::kMost ||
      segments.rows < std::max(kMinRows, 4 * segments.groups) || segments.rows > INT32_MAX) {
    return false;
  }
  const Grid grid = Grid::across(1, {}).split(segments.rows, 1, kThreadRows, kThreadRows);
  Buckets buckets{};
  buckets.count = static_cast<int>(count);
  buckets.key_bits = key_bits;
  buckets.copies = kBucketThreads / kernel::cuda::kWarpSize;
  const auto bucket_bytes = [&] { return (int64_t{sizeof(float)} * buckets.copies) << key_bits; };
  while (bucket_bytes() > limits.shared_bytes) {
    buckets.copies /= 2;
  }
  buckets.room = grid.tile_items() * kBytesPerRow / kEntryBytes / buckets.count / Buckets::kGrain *
                 Buckets::kGrain;
  buckets.capacity = grid.tiles * buckets.room;
  buckets.sizes = context.scratch->take<uint32_t>(count * Buckets::kSizeStep);
  buckets.values = context.scratch->take<float>(count * buckets.capacity);
  buckets.keys = context.scratch->take<uint16_t>(count * buckets.capacity);
  kernel::cuda::fill_zero(buckets.sizes, count * Buckets::kSizeStep, context);
  kernel::cuda::launch(deal_rows<Accumulation>, grid.tiles,
                       {kThreads, int64_t{sizeof(Tally)} + count * buckets.room * kEntryBytes},
                       context, accumulation, grid, buckets, sums, context.faults);
  const int parts = std::max(limits.sm_count / buckets.count, 1);
  kernel::cuda::launch(sum_buckets, count * parts, {kBucketThreads, bucket_bytes()}, context,
                       buckets, parts, sums);
  return true;
}

}  // namespace offgrid::segment::cuda
