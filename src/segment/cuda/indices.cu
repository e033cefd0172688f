// Conversions between indices, indptrs and sorted orders.
#include <cstddef>
#include <cstdint>

#include <cub/device/device_radix_sort.cuh>

#include "core/kernel/cuda/dependent_launch.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "segment/cuda/wave_sort.cuh"
#include "segment/elementwise.h"

namespace offgrid::segment {
namespace {

using kernel::ceil_div;
using kernel::FaultKind;
using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;
using kernel::cuda::lane_id;
using kernel::cuda::launch;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;
constexpr int kRowsPerBlock = kThreads * kRowsPerThread;

// Offsets come in aligned pages. One that lies wholly in a run of empty groups has a warp of its
// own, so that no row has to write a long run.
constexpr int64_t kPage = 1024;

template <class Offset>
__device__ void fill_by_warp(Offset* indptr, int64_t begin, int64_t end, int64_t row) {
  for (int64_t i = begin + lane_id(); i < end; i += kWarpSize) {
    indptr[i] = static_cast<Offset>(row);
  }
}

// Called by whole warps: each thread's offsets [begin, end) become its `row`, less whole pages.
template <class Offset>
__device__ void write_run(Offset* indptr, int64_t begin, int64_t end, int64_t row) {
  constexpr int64_t kShortRun = 8;
  const bool is_long = end - begin > kShortRun;
  for (int64_t i = begin; !is_long && i < end; ++i) {
    indptr[i] = static_cast<Offset>(row);
  }
  for (unsigned waiting = kernel::cuda::ballot(is_long); waiting != 0; waiting &= waiting - 1) {
    const int owner = kernel::cuda::lowest_bit(waiting);
    const int64_t first = __shfl_sync(kWholeWarp, begin, owner);
    const int64_t last = __shfl_sync(kWholeWarp, end, owner);
    const int64_t value = __shfl_sync(kWholeWarp, row, owner);
    const int64_t first_page = kernel::min(ceil_div(first, kPage) * kPage, last);
    fill_by_warp(indptr, first, first_page, value);
    fill_by_warp(indptr, kernel::max(last / kPage * kPage, first_page), last, value);
  }
}

template <class Key, class Offset>
__device__ void fill_empty_page(const Key* keys, int64_t rows, int64_t groups, Offset* indptr,
                                int64_t page) {
  const int64_t begin = page * kPage;
  if (begin + kPage > groups + 1) {
    return;
  }
  const int64_t row = kernel::cuda::warp_search(
      0, rows, [&](int64_t i) { return static_cast<int64_t>(keys[i]) >= begin; });
  if (row == rows || static_cast<int64_t>(keys[row]) >= begin + kPage - 1) {
    fill_by_warp(indptr, begin, begin + kPage, row);
  }
}

// In the first blocks a warp owns a page. In the others a thread owns a few rows, and writes the
// offsets of the groups that start at them; the row past the end writes the rest.
template <class Key, class Offset>
__global__ void __launch_bounds__(kThreads)
    find_offsets(const Key* keys, int64_t rows, int64_t groups, Offset* indptr, int64_t page_blocks,
                 const kernel::FaultSink faults) {
  kernel::cuda::take_turn();
  if (blockIdx.x < page_blocks) {
    fill_empty_page(keys, rows, groups, indptr, thread_in_grid() / kWarpSize);
    return;
  }
  const int64_t first = (blockIdx.x - page_blocks) * kRowsPerBlock + thread_in_block();
  int64_t current[kRowsPerThread];
  int64_t previous[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = first + int64_t{i} * kThreads;
    current[i] = row < rows ? static_cast<int64_t>(keys[row]) : groups;
    previous[i] = row > 0 && row <= rows ? static_cast<int64_t>(keys[row - 1]) : -1;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = first + int64_t{i} * kThreads;
    // Most warps meet no empty group and no fault.
    const bool is_plain = row < rows && kernel::in_range(current[i], groups) &&
                          static_cast<uint64_t>(current[i]) - previous[i] <= 1;
    if (kernel::cuda::ballot(is_plain) == kWholeWarp) {
      if (current[i] != previous[i]) {
        indptr[current[i]] = static_cast<Offset>(row);
      }
      continue;
    }
    // A bad key before this one is reported by its own row.
    bool valid = row <= rows && (row == 0 || kernel::in_range(previous[i], groups));
    if (row < rows && !kernel::in_range(current[i], groups)) {
      faults.report({FaultKind::kIndexOutOfRange, row, current[i], groups});
      valid = false;
    } else if (valid && current[i] < previous[i]) {
      faults.report({FaultKind::kIndexNotSorted, row, current[i], previous[i]});
      valid = false;
    }
    write_run(indptr, valid ? previous[i] + 1 : 0, valid ? current[i] + 1 : 0, row);
  }
}

template <class Key, class Offset>
void write_indptr(const Key* keys, int64_t rows, int64_t groups, Offset* indptr,
                  const kernel::CudaContext& context) {
  const auto page_blocks = ceil_div<int64_t>((groups + 1) / kPage, kThreads / kWarpSize);
  kernel::cuda::launch_dependent(find_offsets<Key, Offset>,
                                 page_blocks + ceil_div<int64_t>(rows + 1, kRowsPerBlock), kThreads,
                                 context, keys, rows, groups, indptr, page_blocks, context.faults);
}

// The keys of a sort by group. A bad one counts as group 0.
struct GroupKeys {
  SortParams params;
  uint32_t* sorted;
  kernel::FaultSink faults;

  [[nodiscard]] __device__ uint64_t load(int64_t row) const {
    return kernel::cuda::read_once(params.index, row);
  }
  [[nodiscard]] __device__ uint64_t checked(uint64_t group, int64_t row) const {
    if (group < static_cast<uint64_t>(params.groups)) {
      return group;
    }
    faults.report({FaultKind::kIndexOutOfRange, row, static_cast<int64_t>(group), params.groups});
    return 0;
  }
  __device__ void store(int place, uint64_t group, int row) const {
    sorted[place] = static_cast<uint32_t>(group);
    params.order[place] = row;
  }
};

// A thread checks and narrows a few keys, and pairs them with their positions.
__global__ void __launch_bounds__(kThreads)
    make_pairs(const GroupKeys groups, uint32_t* keys, uint32_t* positions) {
  const int64_t first = static_cast<int64_t>(blockIdx.x) * kRowsPerBlock + thread_in_block();
  uint64_t loaded[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const int64_t row = first + int64_t{i} * kThreads;
    loaded[i] = row < groups.params.rows ? groups.load(row) : 0;
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (const int64_t row = first + int64_t{i} * kThreads; row < groups.params.rows) {
      keys[row] = static_cast<uint32_t>(groups.checked(loaded[i], row));
      positions[row] = static_cast<uint32_t>(row);
    }
  }
}

void sort_with_cub(const GroupKeys& groups, int bits, const kernel::CudaContext& context) {
  const int64_t rows = groups.params.rows;
  auto* keys = context.scratch->take<uint32_t>(rows);
  auto* positions = context.scratch->take<uint32_t>(rows);
  launch(make_pairs, ceil_div<int64_t>(rows, kRowsPerBlock), kThreads, context, groups, keys,
         positions);
  size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    kernel::cuda::check_status(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, groups.sorted, positions,
                                        groups.params.order, static_cast<uint32_t>(rows), 0, bits,
                                        context.stream),
        context);
  };
  sort(nullptr);
  sort(context.scratch->take<std::byte>(static_cast<int64_t>(bytes)));
}

// A thread owns one value.
__global__ void join_elements(const JoinParams params, const kernel::FaultSink faults) {
  if (const int64_t i = thread_in_grid(); i < params.batches * params.length) {
    join_element(params, i, faults);
  }
}

}  // namespace

void run(const IndptrParams& params, const kernel::CudaContext& context) {
  kernel::visit_integer(params.index.is_int64, [&](auto key) {
    kernel::visit_integer(params.indptr_is_int64, [&](auto offset) {
      write_indptr(static_cast<const decltype(key)*>(params.index.data), params.rows, params.groups,
                   static_cast<decltype(offset)*>(params.indptr), context);
    });
  });
}

// Sorts on only the bits that a group number can have.
void run(const SortParams& params, const kernel::CudaContext& context) {
  constexpr int64_t kOneTile = 4096;  // which CUB sorts faster, in a single block
  const GroupKeys groups{params, context.scratch->take<uint32_t>(params.rows), context.faults};
  int bits = 1;
  while ((int64_t{1} << bits) < params.groups) {
    ++bits;
  }
  if (params.rows <= kOneTile || !wave_sort::run(groups, params.rows, bits, context)) {
    sort_with_cub(groups, bits, context);
  }
  write_indptr(groups.sorted, params.rows, params.groups, params.indptr, context);
}

void run(const JoinParams& params, const kernel::CudaContext& context) {
  launch(join_elements, ceil_div<int64_t>(params.batches * params.length, kThreads), kThreads,
         context, params, context.faults);
}

}  // namespace offgrid::segment
