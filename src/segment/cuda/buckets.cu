// Adds up the buckets of buckets.cuh. A sum is a 96-bit integer in shared memory, which holds
// exactly every value within a window of exponents below the highest. Smaller values, which are
// rare, are left to another sweep with a lower window.
#include "segment/cuda/buckets.cuh"

namespace offgrid::segment::cuda {
namespace {

using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;
using kernel::cuda::lane_id;
using kernel::cuda::warp_id;

constexpr int kWarps = kBucketThreads / kWarpSize;
constexpr int kWaveBlocks = 2 * kSms;
constexpr int kWords = 3;
constexpr int kWindow = 45;
constexpr uint32_t kZero = 1U << 31U;
constexpr int kCells = kMostBucketGroups + kBucketThreads;
static_assert(kMostRowsDealt << 24 <= int64_t{1} << (32 * kWords - 1 - kWindow),
              "a sum of mantissas must fit");
static_assert(kMostBuckets < Buckets::kSlots - 1 && kMostBuckets % kWaveBlocks == 0);

// Atomics on one address take turns. So of the keys that leave the same remainder, the most
// frequent is hot: it has a cell for each lane, past those of the keys.
struct Sums {
  // The lowest word comes first. Each starts at kZero, so that sums near 0 seldom carry.
  uint32_t words[kWords][kCells];
  uint32_t hot[kWarps];  // how often it was met, above the key

  [[nodiscard]] __device__ __forceinline__ uint32_t hot_key(uint32_t slot) const {
    return hot[slot] & 0xffffU;
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t cell_of(uint32_t key) const {
    const uint32_t slot = key % kWarps;
    return hot_key(slot) == key ? kMostBucketGroups + slot * kWarpSize + lane_id() : key;
  }

  // Adds value * 2^(32 word), where word is 0 or 1.
  __device__ __forceinline__ void add(uint32_t cell, int word, int64_t value) {
    const auto add_word = [](uint32_t* target, int64_t addend) {
      return static_cast<int>((addend + atomicAdd(target, static_cast<uint32_t>(addend))) >> 32);
    };
    uint32_t* first = &words[word][cell];
    const int carry = add_word(first + kCells, add_word(first, value));
    if (carry != 0 && word == 0) {
      atomicAdd(&words[2][cell], carry);
    }
  }

  // A cell's value is high * 2^32 + low.
  [[nodiscard]] __device__ __forceinline__ int low(int cell) const {
    return static_cast<int>(words[0][cell] - kZero);
  }
  [[nodiscard]] __device__ __forceinline__ int64_t high(int cell) const {
    return static_cast<int>(words[2][cell] - kZero) * (int64_t{1} << 32) +
           static_cast<int>(words[1][cell] - kZero);
  }
};

// The values whose exponents lie from `top` down by kWindow, as whole numbers of one unit.
class ExponentWindow {
 public:
  __device__ __forceinline__ explicit ExponentWindow(int top)
      : bottom_(max(top - kWindow, 1)),
        lowest_(bottom_ > 1 ? power(bottom_) : 0x1p-149F),
        upper_(power(bottom_ + 32)),
        end_(power(top + 1)),
        // The scale may be too large for one float.
        first_scale_(power(kBias + (kUnit - bottom_) / 2)),
        second_scale_(power(kBias + (kUnit - bottom_) - (kUnit - bottom_) / 2)) {}

  [[nodiscard]] __device__ __forceinline__ bool holds(float value) const {
    return fabsf(value) >= lowest_ && fabsf(value) < end_;
  }
  [[nodiscard]] __device__ __forceinline__ bool lies_above(float value) const {
    return fabsf(value) < lowest_;
  }
  __device__ __forceinline__ void add(Sums& sums, uint32_t cell, float value) const {
    const bool is_upper = fabsf(value) >= upper_;
    const float units = value * first_scale_ * second_scale_;
    sums.add(cell, is_upper ? 1 : 0, __float2ll_rz(is_upper ? units * 0x1p-32F : units));
  }
  [[nodiscard]] __device__ __forceinline__ double read(const Sums& sums, int cell) const {
    const double unit = __hiloint2double((1023 + bottom_ - kUnit) << 20, 0);
    return (static_cast<double>(sums.high(cell)) * 0x1p32 + sums.low(cell)) * unit;
  }

 private:
  static constexpr int kBias = 127;
  static constexpr int kUnit = kBias + 23;  // the exponent of numbers whose last bit is 1

  static __device__ __forceinline__ float power(int exponent) {
    return __int_as_float(exponent << 23);
  }

  int bottom_;
  float lowest_;
  float upper_;  // from here on, the lowest word would get nothing
  float end_;
  float first_scale_;
  float second_scale_;
};

// A block's work: one column of a bucket's entries in the tiles [first_tile, end_tile).
struct Share {
  int bucket;
  int first_tile;
  int end_tile;
  bool is_whole;
};

// Called by the whole block. The buckets get a wave of blocks between them, by their sizes.
__device__ __forceinline__ Share find_share(const Buckets& buckets, int part) {
  __shared__ int warp_sums[2][kWarps];
  __shared__ Share found;
  const int first = 4 * thread_in_block();
  const int count = buckets.count.value;
  const auto size = [&](int i) {
    return first + i < count ? static_cast<int>(buckets.sizes[first + i]) : 0;
  };
  const int sizes[]{size(0), size(1), size(2), size(3)};
  int4 before{sizes[0], sizes[1], sizes[2], sizes[3]};
  if (first == 0) {
    found.bucket = -1;
  }
  const int quarter_share = scan_block(before, warp_sums[0]) / (4 * kWaveBlocks) + 1;
  const auto parts_of = [&](int i) {
    return sizes[i] > 0 ? max((sizes[i] / quarter_share + 1) / 4, 1) : 0;
  };
  const int parts[]{parts_of(0), parts_of(1), parts_of(2), parts_of(3)};
  before = {parts[0], parts[1], parts[2], parts[3]};
  scan_block(before, warp_sums[1]);
  for_first<4>(count + 1 - first, [&](int i) {
    if (blockIdx.x == 0) {
      buckets.first_parts[first + i] = before.x;
    }
    if (const int own = part - before.x; kernel::in_range(own, parts[i])) {
      found = {first + i, buckets.tiles * own / parts[i], buckets.tiles * (own + 1) / parts[i],
               parts[i] == 1};
    }
    before.x += parts[i];
  });
  __syncthreads();
  return found;
}

// Where a share's entries lie in a tile, which may be past its last.
__device__ __forceinline__ int2 entries_in(const Buckets& buckets, const Share& share, int tile) {
  const uint16_t* starts = buckets.starts + (tile * (buckets.count.value + 1) + share.bucket);
  return tile < share.end_tile ? int2{starts[0], starts[1]} : int2{};
}

// Called by the whole block, and ends in a barrier. A thread owns a sample, and the cells count
// them.
__device__ __forceinline__ void find_hot_keys(const Buckets& buckets, const Share& share,
                                              Sums& sums) {
  const int thread = thread_in_block();
  const int tiles = max(share.end_tile - share.first_tile, 1);
  const int tile = share.first_tile + thread % tiles;
  const int2 range = entries_in(buckets, share, tile);
  const int entry = range.x + thread / tiles;
  const bool exists = entry < range.y;
  const uint32_t key = exists ? buckets.keys[tile * Buckets::kTileRows + entry] : 0;
  if (thread < kWarps) {
    sums.hot[thread] = thread;
  }
  atomicExch(&sums.words[0][key], 0);
  __syncthreads();
  const uint32_t met = exists ? atomicAdd(&sums.words[0][key], 1) : 0;
  if (met > 0) {
    atomicMax(&sums.hot[key % kWarps], met << 16U | key);
  }
  __syncthreads();
}

// Calls visit(key, value) for a share's entries. A warp takes 32
// tiles at a time, and its lanes take turns at the aligned vectors that hold their entries.
template <class Visit>
__device__ __forceinline__ void for_each_entry(const Buckets& buckets, const Share& share,
                                               int column, const Visit& visit) {
  constexpr int kBatch = 3;
  const auto* keys = reinterpret_cast<const uint2*>(buckets.keys);
  const auto* values = reinterpret_cast<const float4*>(
      buckets.values + int64_t{column} * buckets.tiles * Buckets::kTileRows);
  int first_tile = share.first_tile + warp_id();
  int2 next = entries_in(buckets, share, first_tile + lane_id() * kWarps);
  for (; first_tile < share.end_tile; first_tile += kBucketThreads) {
    const int range = next.x | next.y << 16;
    const int own = next.x < next.y ? ceil_div<int>(next.y, 4) - next.x / 4 : 0;
    const int through = kernel::cuda::warp_prefix_sum(own);
    const int shift = next.x / 4 - (through - own);
    const int total = __shfl_sync(kWholeWarp, through, kWarpSize - 1);
    next = entries_in(buckets, share, first_tile + kBucketThreads + lane_id() * kWarps);
    for (int first = 0; first < total; first += kBatch * kWarpSize) {
      uint2 key_batch[kBatch]{};
      float4 value_batch[kBatch]{};
      uint32_t masks[kBatch];  // of the entries that are the share's
      for_first<kBatch>(kBatch, [&](int i) {
        const int turn = first + i * kWarpSize + lane_id();
        int owner = 0;
#pragma unroll
        for (int step = kWarpSize / 2; step > 0; step /= 2) {
          owner += __shfl_sync(kWholeWarp, through, owner + step - 1) <= turn ? step : 0;
        }
        const int vector = turn + __shfl_sync(kWholeWarp, shift, owner);
        const int limits = __shfl_sync(kWholeWarp, range, owner);
        masks[i] = ~0U << max((limits & 0xffff) - 4 * vector, 0) &
                   ~(~0U << kernel::clamp((limits >> 16) - 4 * vector, 0, 4));
        if (turn < total) {
          const int at = (first_tile + owner * kWarps) * (Buckets::kTileRows / 4) + vector;
          key_batch[i] = __ldg(keys + at);
          value_batch[i] = __ldg(values + at);
        }
      });
      for_first<kBatch>(kBatch, [&](int i) {
        const auto take = [&](int entry, uint32_t key, float value) {
          if ((masks[i] >> entry & 1U) != 0) {
            visit(key, value);
          }
        };
        take(0, key_batch[i].x & 0xffffU, value_batch[i].x);
        take(1, key_batch[i].x >> 16U, value_batch[i].y);
        take(2, key_batch[i].y & 0xffffU, value_batch[i].z);
        take(3, key_batch[i].y >> 16U, value_batch[i].w);
      });
    }
  }
}

// A block owns a share. It adds to `out` if that is a whole bucket, and else writes a part.
__global__ void __launch_bounds__(kBucketThreads, 2)
    sum_buckets(const __grid_constant__ Buckets buckets, float* out) {
  __shared__ int next_top;
  kernel::cuda::take_turn();
  Sums& sums = *kernel::cuda::dynamic_shared<Sums>();
  const int thread = thread_in_block();
  const auto column = static_cast<int>(blockIdx.x % buckets.columns);
  auto top = static_cast<int>(buckets.sizes[Buckets::kSlots - 1]);
  const Share share = find_share(buckets, static_cast<int>(blockIdx.x / buckets.columns));
  if (share.bucket < 0) {
    return;
  }
  find_hot_keys(buckets, share, sums);
  float* part = buckets.parts + int64_t{blockIdx.x} * buckets.key_count;
  const auto result = [&](uint32_t group) { return out + (group * buckets.columns + column); };
  for (bool is_first = true; top > 0; is_first = false) {
    for (int i = thread; i < kWords * kCells / 4; i += kBucketThreads) {
      reinterpret_cast<uint4*>(sums.words)[i] = {kZero, kZero, kZero, kZero};
    }
    if (thread == 0) {
      next_top = 0;
    }
    __syncthreads();
    const ExponentWindow window(top);
    float below = 0;  // the largest value that is left
    for_each_entry(buckets, share, column, [&](uint32_t key, float value) {
      if (window.holds(value)) {
        window.add(sums, sums.cell_of(key), value);
      } else if (window.lies_above(value)) {
        below = fmaxf(below, fabsf(value));
      } else if (exponent_of(value) == kNotFinite) {
        // These give the same sum in any order, and however often each is added.
        atomicAdd(result(buckets.group_of(share.bucket, key)), value);
      }
    });
    if (below > 0) {
      atomicMax(&next_top, exponent_of(below));
    }
    __syncthreads();
    if (const int copy = kMostBucketGroups + thread; sums.low(copy) != 0 || sums.high(copy) != 0) {
      sums.add(sums.hot_key(warp_id()), 0, sums.low(copy));
      sums.add(sums.hot_key(warp_id()), 1, sums.high(copy));
    }
    top = next_top;
    __syncthreads();
    constexpr int kBatch = 5;
    for (int first = thread; first < buckets.key_count; first += kBatch * kBucketThreads) {
      float* targets[kBatch];
      float earlier[kBatch];
      for_first<kBatch>(kBatch, [&](int i) {
        const int key = first + i * kBucketThreads;
        const uint32_t group = buckets.group_of(share.bucket, key);
        const bool exists = key < buckets.key_count && kernel::in_range(group, buckets.groups);
        float* target = share.is_whole ? result(group) : part + key;
        targets[i] = exists ? target : nullptr;
        earlier[i] = exists && (share.is_whole || !is_first) ? __ldcg(targets[i]) : 0;
      });
      for_first<kBatch>(kBatch, [&](int i) {
        if (targets[i] != nullptr) {
          *targets[i] =
              static_cast<float>(earlier[i] + window.read(sums, first + i * kBucketThreads));
        }
      });
    }
    __syncthreads();
  }
}

// A block owns every `stride`-th run of a bucket's keys, and a thread one key of each.
__global__ void __launch_bounds__(kThreads)
    join_parts(const Buckets buckets, int stride, float* out) {
  kernel::cuda::take_turn();
  const int bucket = static_cast<int>(blockIdx.x) / stride;
  const int first = buckets.first_parts[bucket];
  const int end = buckets.first_parts[bucket + 1];
  for (int key = static_cast<int>(blockIdx.x) % stride * kThreads + thread_in_block();
       end - first > 1 && key < buckets.key_count; key += stride * kThreads) {
    const auto group = static_cast<int>(buckets.group_of(bucket, key));
    for (int column = 0; group < buckets.groups && column < buckets.columns; ++column) {
      float sum = out[group * buckets.columns + column];
#pragma unroll 8
      for (int part = first; part < end; ++part) {
        sum +=
            __ldcs(buckets.parts + ((part * buckets.columns + column) * buckets.key_count + key));
      }
      out[group * buckets.columns + column] = sum;
    }
  }
}

// As few as hold the groups, since a tile then has long runs of each, and such that even shares
// make whole waves.
int bucket_count(int64_t groups) {
  const auto needed = static_cast<int>(ceil_div<int64_t>(groups, kMostBucketGroups));
  int count = kWaveBlocks / 8;
  while (count < needed) {
    count += std::min(count, kWaveBlocks);
  }
  return count;
}

int64_t most_blocks(const Buckets& buckets) {
  return int64_t{kWaveBlocks + buckets.count.value} * buckets.columns;
}

}  // namespace

Buckets::Buckets(const Segments& segments, int64_t rows, const kernel::CudaContext& context)
    : count(bucket_count(segments.groups)),
      key_count(static_cast<int>(ceil_div(segments.groups, int64_t{kRun} * count.value) * kRun)),
      groups(static_cast<int>(segments.groups)),
      columns(static_cast<int>(segments.width)),
      tiles(static_cast<int>(rows / kTileRows)),
      sizes(context.scratch->take<uint32_t>(kSlots)),
      starts(context.scratch->take<uint16_t>(int64_t{tiles} * (count.value + 1))),
      keys(context.scratch->take<uint16_t>(rows)),
      values(context.scratch->take<float>(rows * columns)),
      first_parts(context.scratch->take<int>(count.value + 1)),
      parts(context.scratch->take<float>(most_blocks(*this) * key_count)) {}

void Buckets::add_up(float* sums, const kernel::CudaContext& context) const {
  launch_dependent(sum_buckets, most_blocks(*this), {kBucketThreads, sizeof(Sums)}, context, *this,
                   sums);
  const int stride =
      std::min(ceil_div(key_count, kThreads), ceil_div(16 * kWaveBlocks, count.value));
  launch_dependent(join_parts, int64_t{count.value} * stride, kThreads, context, *this, stride,
                   sums);
}

}  // namespace offgrid::segment::cuda
