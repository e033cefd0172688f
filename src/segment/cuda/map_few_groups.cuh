// Writes sorted rows from so few groups that every block can keep all their offsets in shared
// memory. A thread owns a few packs, and searches there for the group of each.
#pragma once

#include <cstdint>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::segment::cuda {

// The first block checks the offsets.
template <class Mapper, int kColumns>
__global__ void __launch_bounds__(kThreads)
    map_few_groups(const __grid_constant__ Mapper mapper, const kernel::FastDivisor packs,
                   int turns, const kernel::FaultSink faults) {
  __shared__ int offsets[kFewGroups + 1];
  kernel::cuda::take_turn();
  const Segments& segments = mapper.params.segments;
  const auto groups = static_cast<int>(segments.groups);
  const auto load = [&](const auto* indptr) {
#pragma unroll
    for (int i = 0; i <= kFewGroups; i += kThreads) {
      if (i + thread_in_block() <= groups) {
        offsets[i + thread_in_block()] = static_cast<int>(indptr[i + thread_in_block()]);
      }
    }
  };
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (int i = thread_in_block();
         i <= groups && segments.check_offset(i, segments.indptr[i], faults); i += kThreads) {
    }
    return;
  }
  segments.indptr.is_int64 ? load(static_cast<const int64_t*>(segments.indptr.data))
                           : load(static_cast<const int32_t*>(segments.indptr.data));
  __syncthreads();
  int pack = static_cast<int>(blockIdx.x - 1) * turns * kThreads + thread_in_block();
  const int end = min(pack + turns * kThreads, static_cast<int>(segments.rows) * packs.value);
  int passed = 0;  // the offsets up to the row
#pragma unroll 1
  for (; pack < end; pack += kThreads) {
    const int row = packs.quotient(pack);
    for (int high = passed <= groups && offsets[passed] <= row ? groups + 1 : 0; passed < high;) {
      const int middle = (passed + high) / 2;
      const bool is_passed = offsets[middle] <= row;
      passed = is_passed ? middle + 1 : passed;
      high = is_passed ? high : middle;
    }
    const int64_t offset = int64_t{pack} * kColumns;
    if (const int group = passed - 1; kernel::in_range(group, groups)) {
      mapper.write(offset, mapper.share(group, offset + (group - row) * segments.width),
                   mapper.input().load(offset), row);
    } else {
      mapper.clear(offset);
    }
  }
}

// The engine, with this kernel.
struct EngineOfGathers : Engine {
  template <template <class, class> class Mapper, class T, class Params>
  void map(const Params& params) const {
    using Scalar = Mapper<T, Unrolled<1>>;
    const Segments& segments = params.segments;
    if (!visit_aligned<Scalar, typename Scalar::Shared, T>(segments, [&](auto policy) {
          using W = decltype(policy);
          const int turns = turns_for_few_groups(segments, W::kLanes);
          const int64_t packs = segments.width / W::kLanes;
          if (turns > 0) {
            launch_dependent(map_few_groups<Mapper<T, W>, W::kLanes>,
                             1 + ceil_div<int64_t>(segments.rows * packs, turns * kThreads),
                             kThreads, context, Mapper<T, W>{{params}}, kernel::FastDivisor(packs),
                             turns, context.faults);
          }
          return turns > 0;
        })) {
      Engine::map<Mapper, T>(params);
    }
  }
};

}  // namespace offgrid::segment::cuda
