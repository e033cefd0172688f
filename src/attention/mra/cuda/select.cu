// MRA-2's choice of pairs in a large head. A warp owns a row. Each phase is a launch, so that the
// head's blocks can share their counts: one for each digit, one that counts ties, and one that
// writes the bits.
#include <cstdint>

#include "attention/mra/cuda/radix_select.cuh"
#include "attention/mra/cuda/select_small.h"
#include "attention/mra/rules.h"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kMaxWarps = 32;
constexpr int kBatch = 8;  // loads that a lane has under way

template <class A>
struct Workspace {
  A* maxima;  // both are [matrices, rows]
  uint32_t* tie_counts;
  uint32_t* histograms;  // [matrices, digits, kBins], zeroed
};

template <class A>
struct Row {
  using Key = kernel::Bits<sizeof(A)>;

  const SelectParams& p;
  int64_t first_of_head;
  int index;  // may lie beyond the last, and then has no keys
  A highest;

  [[nodiscard]] __device__ __forceinline__ bool leads() const {
    return lane_id() == 0 && index < p.table.tiles;
  }

  // Calls body(word, logit, is_live) on all lanes, for each 32 columns in turn.
  template <class Body>
  __device__ __forceinline__ void each_logit(const Body& body) const {
    const int n = index < p.table.tiles ? p.table.tiles : 0;
    const int32_t* counts = p.table.counts + first_of_head;
    const A* logits = static_cast<const A*>(p.table.logits) + (first_of_head + index) * n;
    const bool is_live_row = n > 0 && __ldg(counts + index) > 0;
    for (int first = 0; first < n; first += kBatch * kWarpSize) {
      A values[kBatch];
      int32_t tokens[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kWarpSize + lane_id();
        values[i] = column < n ? __ldg(logits + column) : 0;
        tokens[i] = column < n ? __ldg(counts + column) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < n) {
          body(first / kWarpSize + i, values[i], is_live_row && tokens[i] > 0);
        }
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void each_key(const Body& body) const {
    each_logit([&](int word, A logit, bool is_live) {
      body(word, is_live ? selection_key(p, index, word * kWarpSize + lane_id(), logit, highest)
                         : Key{0});
    });
  }
};

template <class Body>
__device__ __forceinline__ void each_bin(const Body& body) {
  for (int bin = thread_in_block(); bin < kBins; bin += static_cast<int>(blockDim.x)) {
    body(bin);
  }
  __syncthreads();
}

// Decides the digits that earlier phases have counted. Returns false in a phase that has only added
// its rows to the next digit's counts.
template <class A, class Key>
__device__ __forceinline__ bool find_threshold(const Row<A>& row, uint32_t* histograms, int phase,
                                               Threshold<Key>& threshold) {
  __shared__ uint32_t histogram[kBins];
  for (int digit = 0; digit < kDigits<Key> && threshold.splits_a_bin(); ++digit) {
    each_bin(
        [&](int bin) { histogram[bin] = digit < phase ? histograms[digit * kBins + bin] : 0; });
    if (digit == phase) {
      row.each_key([&](int, Key key) { threshold.count(key, histogram); });
      __syncthreads();
      each_bin([&](int bin) {
        if (histogram[bin] > 0) {
          atomicAdd(histograms + (digit * kBins + bin), histogram[bin]);
        }
      });
      return false;
    }
    threshold.decide(histogram);
  }
  return true;
}

template <class A>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    select(const __grid_constant__ SelectParams p, Workspace<A> shared, unsigned blocks_per_head,
           int phase) {
  using Key = typename Row<A>::Key;
  const int n = p.table.tiles;
  const int64_t head = blockIdx.x / blocks_per_head;
  Row<A> row{p, head * n, static_cast<int>(blockIdx.x % blocks_per_head) * kMaxWarps + warp_id(),
             -kernel::kInfinity<A>};
  if (phase == 0) {
    row.each_logit([&](int, A logit, bool is_live) {
      row.highest = is_live ? fmax(row.highest, logit) : row.highest;
    });
    row.highest = warp_max(row.highest);
    if (row.leads()) {
      shared.maxima[head * n + row.index] = row.highest;
    }
  } else if (row.index < n) {
    row.highest = shared.maxima[head * n + row.index];
  }
  int64_t live = 0;
  for (int first = 0; first < n; first += static_cast<int>(blockDim.x)) {
    const int other = first + thread_in_block();
    live += __syncthreads_count(other < n && p.table.counts[head * n + other] > 0 ? 1 : 0);
  }

  Threshold<Key> threshold(p.budget, live);
  if (!find_threshold(row, shared.histograms + head * kDigits<Key> * kBins, phase, threshold)) {
    return;
  }
  uint32_t* tie_counts = shared.tie_counts + head * n;
  if (phase == kDigits<Key> && threshold.splits_a_bin()) {
    uint32_t ties = 0;
    row.each_key([&](int, Key key) { ties += threshold.ties(key); });
    if (row.leads()) {
      tie_counts[row.index] = ties;
    }
  } else if (phase > kDigits<Key>) {
    uint32_t ties_before = threshold.ties_above(kernel::min(row.index, n), tie_counts);
    row.each_key([&](int word, Key key) {
      const uint32_t bits = ballot(threshold.takes(key, ties_before));
      if (row.leads()) {
        p.table.bits[(row.first_of_head + row.index) * tiles_in(n) + word] = bits;
      }
    });
  }
}

template <class A>
void launch_select(const SelectParams& p, const kernel::CudaContext& context) {
  constexpr int kPhases = kDigits<A> + 2;
  const int64_t rows = p.table.matrices * p.table.tiles;
  const int64_t bins = p.table.matrices * kDigits<A> * kBins;
  const auto blocks_per_head = static_cast<unsigned>(kernel::ceil_div(p.table.tiles, kMaxWarps));
  const Workspace<A> shared{context.scratch->take<A>(rows), context.scratch->take<uint32_t>(rows),
                            context.scratch->take<uint32_t>(bins)};
  fill_zero(shared.histograms, bins, context);
  for (int phase = 0; phase < kPhases; ++phase) {
    launch(select<A>, p.table.matrices * blocks_per_head,
           kernel::min(p.table.tiles, kMaxWarps) * kWarpSize, context, p, shared, blocks_per_head,
           phase);
  }
}

}  // namespace

void run(const SelectParams& params, const kernel::CudaContext& context) {
  if (select_if_small(params, context)) {
    return;
  }
  (params.table.is_double ? launch_select<double> : launch_select<float>)(params, context);
  if (params.lse != nullptr) {
    run(CoarseWeightsParams{params.table, params.lse}, context);
  }
}

}  // namespace offgrid::attention
