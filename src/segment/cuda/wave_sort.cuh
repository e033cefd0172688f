// A stable sort in one cooperative kernel, for keys that fit the registers of one wave of blocks.
// Each pass of CUB's radix sort costs about 15 us, however few keys there are.
//
// `Keys` says where they come from, and where they go:
//   uint64_t load(int position)
//   uint64_t checked(uint64_t loaded, int position)   the key, which is zero above the sorted bits
//   void store(int place, uint64_t key, int position)
#pragma once

#include <cstdint>

#include <cooperative_groups.h>

#include "core/kernel/cuda/warp.cuh"

namespace offgrid::segment::wave_sort {

using namespace kernel::cuda;

constexpr int kSortWarps = 32;
constexpr int kSortThreads = kSortWarps * kWarpSize;
constexpr int kMaxRounds = 8;  // the keys of a thread
constexpr int kMaxDigitBits = 9;
constexpr int kMaxDigits = 1 << kMaxDigitBits;

// A word is a key above its position.
struct WaveSort {
  int count;
  int position_bits;
  int digit_bits;
  int passes;
  int rounds;
  uint64_t* words;
  uint16_t* counts;  // [blocks, digits]
};

// The lanes whose digits equal this one's, among `lanes`.
__device__ __forceinline__ uint32_t peers_of(uint32_t digit, uint32_t lanes) {
#pragma unroll
  for (int bit = 0; bit < kMaxDigitBits; ++bit) {
    const bool is_set = (digit >> bit & 1U) != 0;
    lanes &= ballot(is_set) ^ (is_set ? 0 : ~0U);
  }
  return lanes;
}

struct SortShared {
  union {
    alignas(16) uint16_t counts[kSortWarps][kMaxDigits];  // and then those of the earlier warps
    uint64_t words[kMaxRounds * kSortThreads];            // the block's, by digit
  };
  int totals[kMaxDigits];
  int starts[kMaxDigits];
  int of_warps[kSortWarps];
};

// The sum over the threads before this one.
__device__ __forceinline__ int block_prefix_sum(int value, SortShared& shared) {
  const int through = warp_prefix_sum(value);
  if (lane_id() == kWarpSize - 1) {
    shared.of_warps[warp_id()] = through;
  }
  __syncthreads();
  return through - value +
         static_cast<int>(
             __reduce_add_sync(kWholeWarp, lane_id() < warp_id() ? shared.of_warps[lane_id()] : 0));
}

// Counts the word, and returns how many of the warp's earlier ones have its digit.
__device__ __forceinline__ int rank_in_warp(uint32_t digit, bool exists, uint16_t* counts) {
  const uint32_t peers = peers_of(digit, ballot(exists));
  const int rank = counts[digit] + __popc(peers & ((1U << lane_id()) - 1));
  __syncwarp();
  if (peers >> lane_id() == 1) {
    counts[digit] = static_cast<uint16_t>(rank + 1);
  }
  __syncwarp();
  return rank;
}

// Publishes the block's counts, and sets `starts` to minus where each digit starts in the block. A
// thread owns a digit.
__device__ __forceinline__ void count_in_block(const WaveSort& sort, SortShared& shared) {
  const int digit = thread_in_block();
  int total = 0;
  if (digit < 1 << sort.digit_bits) {
#pragma unroll
    for (auto& of_warp : shared.counts) {
      const int count = of_warp[digit];
      of_warp[digit] = static_cast<uint16_t>(total);
      total += count;
    }
    sort.counts[(blockIdx.x << sort.digit_bits) + digit] = static_cast<uint16_t>(total);
  }
  const int start = block_prefix_sum(total, shared);
  if (digit < kMaxDigits) {
    shared.totals[digit] = 0;
    shared.starts[digit] = -start;
  }
  __syncthreads();
}

// Adds to `starts` where this block's words of each digit go. A thread adds up four digits over
// some of the blocks.
__device__ __forceinline__ void find_starts(const WaveSort& sort, SortShared& shared) {
  const int vector_bits = sort.digit_bits - 2;
  const int vector = thread_in_block() & ((1 << vector_bits) - 1);
  int totals[4]{};
  int earlier[4]{};
#pragma unroll 6
  for (unsigned block = threadIdx.x >> vector_bits; block < gridDim.x;
       block += kSortThreads >> vector_bits) {
    const uint2 pairs =
        __ldcg(reinterpret_cast<const uint2*>(sort.counts) + ((block << vector_bits) + vector));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto count = static_cast<int>((i < 2 ? pairs.x : pairs.y) >> i % 2 * 16 & 0xffffU);
      totals[i] += count;
      earlier[i] += block < blockIdx.x ? count : 0;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (totals[i] > 0) {
      atomicAdd(&shared.totals[4 * vector + i], totals[i]);
      atomicAdd(&shared.starts[4 * vector + i], earlier[i]);
    }
  }
  __syncthreads();
  const int digit = thread_in_block();
  const int start = block_prefix_sum(digit < kMaxDigits ? shared.totals[digit] : 0, shared);
  if (digit < kMaxDigits) {
    shared.starts[digit] += start;
  }
  __syncthreads();
}

// A radix sort from the lowest digit on. A warp owns a run of words, and ranks 32 at a time by
// votes. The block orders its words in shared memory, so that its stores fill sectors. The grid
// meets twice in a pass: when all have counted, and when all have placed their words.
template <class Keys>
__global__ void __launch_bounds__(kSortThreads, 1)
    sort_in_one_wave(const __grid_constant__ Keys keys, const __grid_constant__ WaveSort sort) {
  SortShared& shared = *dynamic_shared<SortShared>();
  const int first =
      static_cast<int>(thread_in_grid() / kWarpSize) * kWarpSize * sort.rounds + lane_id();
  const int end = kernel::min(first + kWarpSize * sort.rounds, sort.count);
  uint16_t* const counts = shared.counts[warp_id()];
  for (int pass = 0; pass < sort.passes; ++pass) {
    uint64_t words[kMaxRounds];
#pragma unroll
    for (int i = 0; i < kMaxRounds; ++i) {
      const int place = first + i * kWarpSize;
      words[i] = 0;
      if (place < end) {
        words[i] = pass == 0 ? keys.load(place) : sort.words[place];
      }
    }
    for (int i = lane_id(); i < kMaxDigits / 8; i += kWarpSize) {
      reinterpret_cast<uint4*>(counts)[i] = {};
    }
    __syncwarp();
    const auto digit_of = [&](uint64_t word) {
      return static_cast<uint32_t>(word >> (sort.position_bits + pass * sort.digit_bits)) &
             ((1U << sort.digit_bits) - 1);
    };
    int ranks[kMaxRounds];
#pragma unroll
    for (int i = 0; i < kMaxRounds; ++i) {
      if (i < sort.rounds) {
        const int place = first + i * kWarpSize;
        if (pass == 0 && place < end) {
          words[i] = keys.checked(words[i], place) << sort.position_bits | place;
        }
        ranks[i] = rank_in_warp(digit_of(words[i]), place < end, counts);
      }
    }
    __syncthreads();
    count_in_block(sort, shared);
#pragma unroll
    for (int i = 0; i < kMaxRounds; ++i) {
      if (i < sort.rounds) {
        ranks[i] += counts[digit_of(words[i])] - shared.starts[digit_of(words[i])];
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kMaxRounds; ++i) {
      if (first + i * kWarpSize < end) {
        shared.words[ranks[i]] = words[i];
      }
    }
    cooperative_groups::this_grid().sync();
    find_starts(sort, shared);
    const bool is_last = pass + 1 == sort.passes;
    const int size =
        kernel::min<int>(sort.count - static_cast<int>(blockIdx.x) * sort.rounds * kSortThreads,
                         sort.rounds * kSortThreads);
#pragma unroll 2
    for (int i = thread_in_block(); i < size; i += kSortThreads) {
      const uint64_t word = shared.words[i];
      const int place = shared.starts[digit_of(word)] + i;
      if (is_last) {
        keys.store(place, word >> sort.position_bits,
                   static_cast<int>(word & ((1U << sort.position_bits) - 1)));
      } else {
        sort.words[place] = word;
      }
    }
    if (!is_last) {
      cooperative_groups::this_grid().sync();
    }
  }
}

// Sorts `count` keys, of which there must be some, on their lowest `bits`. Returns false, and runs
// nothing, where the words or the wave are too small.
template <class Keys>
bool run(const Keys& keys, int64_t count, int bits, const kernel::CudaContext& context) {
  constexpr int kLeastRounds = 2;
  if (count > int64_t{kMaxRounds} * kSortThreads * device_limits().sm_count) {
    return false;
  }
  WaveSort sort{};
  sort.count = static_cast<int>(count);
  sort.position_bits = 32 - __builtin_clz((sort.count - 1U) | 1U);
  sort.passes = kernel::max(kernel::ceil_div(bits, kMaxDigitBits), 1);
  sort.rounds =
      kernel::max((sort.count - 1) / (device_limits().sm_count * kSortThreads) + 1, kLeastRounds);
  if (bits + sort.position_bits > 64) {
    return false;
  }
  sort.digit_bits = kernel::max(kernel::ceil_div(bits, sort.passes), 2);
  const int blocks = kernel::ceil_div(sort.count, sort.rounds * kSortThreads);
  sort.words = context.scratch->take<uint64_t>(sort.count);
  sort.counts = context.scratch->take<uint16_t>(blocks << sort.digit_bits);
  allow_shared_memory(sort_in_one_wave<Keys>, {kSortThreads, sizeof(SortShared)}, context);
  Keys argument = keys;
  void* arguments[]{&argument, &sort};
  const cudaError_t status = cudaLaunchCooperativeKernel(
      sort_in_one_wave<Keys>, blocks, kSortThreads, arguments, sizeof(SortShared), context.stream);
  // A process may have only a part of the device.
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorNotSupported) {
    cudaGetLastError();
    return false;
  }
  check_status(status, context);
  log_launch(reinterpret_cast<const void*>(sort_in_one_wave<Keys>), /*has_cluster=*/false);
  return true;
}

}  // namespace offgrid::segment::wave_sort
