#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "sphere/decode.h"

namespace offgrid::sphere {
namespace {

constexpr int kThreads = 256;
constexpr int kPlanesPerThread = 8;

__global__ void decode_pass(DecodeParams p, int pass, kernel::FaultSink faults) {
  if (const int64_t i = kernel::cuda::thread_in_grid(); i < pass_size(p, pass)) {
    decode(p, pass, i, faults);
  }
}

// A thread owns one cell of the result in a few planes, and gathers its terms.
template <class T>
__global__ void contract(EntryListParams p, Shape target, int64_t source_size) {
  using Sum = kernel::Accumulator<T>;
  using One = kernel::cuda::Unrolled<1>;
  const int64_t thread = kernel::cuda::thread_in_grid();
  const int64_t first_plane = thread / target.points() * kPlanesPerThread;
  if (first_plane >= p.planes) {
    return;
  }
  const int64_t cell = thread % target.points();
  const int64_t ring = cell / target.columns;
  const auto column = static_cast<int>(cell % target.columns);
  const Geometry& g = p.geometry;
  const auto stride = static_cast<int>(g.stride());
  const auto period = static_cast<int>(g.fine.columns);
  const T* source = static_cast<const T*>(p.source) + first_plane * source_size;

  Sum sums[kPlanesPerThread]{};
  // The offsets of a psi that was refused may be anything.
  const int64_t end = kernel::min(p.ring_starts[ring + 1], p.count);
  for (auto slot = kernel::max<int64_t>(p.ring_starts[ring], 0); slot < end; ++slot) {
    const int64_t e = p.order != nullptr ? p.order[slot] : slot;
    const Entry entry = p.entries[e];
    int64_t offset = 0;
    if (p.transposes) {
      const int distance = column - entry.longitude + (column < entry.longitude ? period : 0);
      if (distance % stride != 0) {
        continue;
      }
      offset =
          (entry.kernel * g.coarse.rows + entry.coarse_row) * g.coarse.columns + distance / stride;
    } else {
      const int longitude = entry.longitude + stride * column;
      offset = int64_t{entry.fine_row} * period + longitude - (longitude < period ? 0 : period);
    }
    const Sum value = static_cast<const Sum*>(p.values)[e];
#pragma unroll
    for (int i = 0; i < kPlanesPerThread; ++i) {
      if (first_plane + i < p.planes) {
        sums[i] += value * One::only(One::load<Sum>(source + (i * source_size + offset)));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPlanesPerThread; ++i) {
    if (first_plane + i < p.planes) {
      One::store(static_cast<T*>(p.target) + ((first_plane + i) * target.points() + cell),
                 One::splat(sums[i]));
    }
  }
}

}  // namespace

void run(const DecodeParams& params, const kernel::CudaContext& context) {
  for (int pass = 0; pass < kDecodePasses; ++pass) {
    kernel::cuda::launch(decode_pass, kernel::ceil_div<int64_t>(pass_size(params, pass), kThreads),
                         kThreads, context, params, pass, context.faults);
  }
}

void run(const EntryListParams& params, const kernel::CudaContext& context) {
  const Geometry& g = params.geometry;
  const Shape stacked{g.kernels * g.coarse.rows, g.coarse.columns};
  const Shape target = params.transposes ? g.fine : stacked;
  const int64_t threads =
      kernel::ceil_div<int64_t>(params.planes, kPlanesPerThread) * target.points();
  kernel::visit_floating(params.dtype, [&](auto element) {
    kernel::cuda::launch(contract<decltype(element)>, kernel::ceil_div<int64_t>(threads, kThreads),
                         kThreads, context, params, target,
                         (params.transposes ? stacked : g.fine).points());
  });
}

}  // namespace offgrid::sphere
