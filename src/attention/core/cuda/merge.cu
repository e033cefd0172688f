// Joins partial results, and finds the queries that key ranges give to each tile of keys.
#include "attention/core/patterns/iterator.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using Vec8 = Unrolled<kVec8>;

constexpr int kThreads = 256;

// A lane owns 8 features of one row, and `row_lanes` of them span the row. With many parts, `teams`
// such sets of lanes take turns at them, and are added up through shared memory.
template <class T>
__global__ void __launch_bounds__(kThreads)
    merge_partials(const __grid_constant__ MergeParams p, int row_lanes, int teams) {
  using A = kernel::Accumulator<T>;
  __shared__ Vec8::Pack<A> sums[kThreads];
  __shared__ A maxima[kThreads];
  __shared__ A totals[kThreads];
  const int64_t index = thread_in_grid() / (row_lanes * teams);
  const int team = thread_in_block() / row_lanes % teams;
  const int feature = thread_in_block() % row_lanes * kVec8;
  const bool is_busy = index < int64_t{p.lists} * p.group && feature < p.features;
  const MergeParams::Row row = p.row(is_busy ? static_cast<int>(index) : 0);
  const auto* lse = static_cast<const A*>(p.partials.lse);

  // The online softmax, over parts. Without an lse, each has the weight exp(0).
  Vec8::Pack<A> sum{};
  A largest = -kernel::kInfinity<A>;
  A total = 0;
  const auto add = [&](const Vec8::Pack<A>& values, A logit, A count) {
    const A next = fmax(largest, logit);
    const A shift = next == -kernel::kInfinity<A> ? 0 : next;
    const A kept = std::exp(largest - shift);
    const A weight = std::exp(logit - shift);
    sum = sum * Vec8::splat(kept) + values * Vec8::splat(weight);
    total = total * kept + count * weight;
    largest = next;
  };
  constexpr int kBatch = 4;  // loads in flight
  for (int first = team; is_busy && first < p.parts; first += kBatch * teams) {
    Vec8::Raw<T> values[kBatch]{};
    A logits[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * teams;
      const int64_t partial = row.first_partial + int64_t{part} * p.group;
      logits[i] = -kernel::kInfinity<A>;
      if (part < p.parts && row.has(part)) {
        values[i] =
            Vec8::fetch(static_cast<const T*>(p.partials.rows) + (partial * p.features + feature));
        logits[i] = lse != nullptr ? lse[partial] : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      add(Vec8::widen<A, T>(values[i]), logits[i], 1);
    }
  }
  for (int half = teams / 2; half > 0; half /= 2) {
    if (team >= half) {
      sums[threadIdx.x] = sum;
      maxima[threadIdx.x] = largest;
      totals[threadIdx.x] = total;
    }
    __syncthreads();
    if (const int other = thread_in_block() + half * row_lanes; team < half) {
      add(sums[other], maxima[other], totals[other]);
    }
    __syncthreads();
  }
  if (is_busy && team == 0) {
    Vec8::store(p.out.at<T>(row.sample, row.head, row.query) + feature,
                sum * Vec8::splat<A>(lse != nullptr && total != 0 ? 1 / total : 1));
    if (lse != nullptr && feature == 0) {
      static_cast<A*>(
          p.lse)[p.queries.head_index(row.sample, row.head) * p.queries.length + row.query] =
          largest + std::log(total);
    }
  }
}

// A warp owns 32 queries, and its lanes share the tiles of keys in their hull.
__global__ void find_query_hulls(QueryHullParams p) {
  const int64_t index = thread_in_grid() / kWarpSize;
  const auto sample = static_cast<int>(index / tiles_in(p.queries));
  if (sample >= p.batch) {
    return;
  }
  const auto first = static_cast<int>(index % tiles_in(p.queries) * kTile);
  const int count = kernel::min(kTile, p.queries - first);
  const Interval keys =
      hull_over(count, [&](int i) { return p.mask.range_of(sample, first + i, p.keys); });
  Interval* hulls = p.hulls + sample * tiles_in(p.keys);
  for (int tile = keys.begin / kTile + lane_id(); tile < tiles_in(keys.end); tile += kWarpSize) {
    atomicMin(&hulls[tile].begin, first);
    atomicMax(&hulls[tile].end, first + count);
  }
}

}  // namespace

void run(const MergeParams& params, const kernel::CudaContext& context) {
  constexpr int64_t kBusyThreads = 1 << 18;
  int row_lanes = 1;
  while (row_lanes * kVec8 < params.features) {
    row_lanes *= 2;
  }
  const int64_t lanes = int64_t{params.lists} * params.group * row_lanes;
  int teams = 1;
  while (teams * row_lanes < kThreads && 4 * teams < params.parts && lanes * teams < kBusyThreads) {
    teams *= 2;
  }
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(merge_partials<decltype(element)>, kernel::ceil_div<int64_t>(lanes * teams, kThreads),
           kThreads, context, params, row_lanes, teams);
  });
}

void run(const QueryHullParams& params, const kernel::CudaContext& context) {
  const int64_t threads = params.batch * tiles_in(params.queries) * kWarpSize;
  launch(find_query_hulls, kernel::ceil_div<int64_t>(threads, kThreads), kThreads, context, params);
}

}  // namespace offgrid::attention
