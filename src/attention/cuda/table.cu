// MRA-2's table of coarse logits: the selection, and the softmax over what it leaves.
#include <cstdint>

#include "attention/cuda/warp.cuh"
#include "attention/rules.h"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kMostWarps = 32;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBatch = 4;  // loads that a lane has under way

// One head's table, as a block's warps share its rows.
template <class A>
struct Rows {
  using Key = kernel::Bits<sizeof(A)>;

  const SelectParams& p;
  const A* logits;
  const int32_t* counts;
  A* maxima;

  template <class Body>
  __device__ __forceinline__ void each_row(const Body& body) const {
    for (int row = warp_in_block(); row < p.table.tiles; row += warps_in_block()) {
      body(row);
    }
  }

  // Calls body(word, logit, is_live) on all lanes, for each 32 columns in turn.
  template <class Body>
  __device__ __forceinline__ void each_logit(int row, const Body& body) const {
    const int n = p.table.tiles;
    const bool is_live_row = counts[row] > 0;
    for (int first = 0; first < n; first += kBatch * kWarpSize) {
      A values[kBatch];
      int32_t tokens[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + i * kWarpSize + thread_in_warp();
        values[i] = column < n ? __ldg(logits + (int64_t{row} * n + column)) : 0;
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
  __device__ __forceinline__ void each_key(int row, const Body& body) const {
    const A highest = maxima[row];
    each_logit(row, [&](int word, A logit, bool is_live) {
      body(word, is_live
                     ? selection_key(p, row, word * kWarpSize + thread_in_warp(), logit, highest)
                     : Key{0});
    });
  }
};

struct Cut {
  int bin;
  uint32_t wanted;  // from that bin
  uint32_t present;
};

// One warp finds the bin that holds the `wanted`th highest key: first a run of bins, then the bin.
__device__ __forceinline__ Cut find_cut(const uint32_t* histogram, uint32_t wanted) {
  Cut cut{kBins, wanted, 0};
  for (const int width : {kBins / kWarpSize, kBins / kWarpSize / kWarpSize, 1}) {
    const int top = cut.bin - thread_in_warp() * width;
    uint32_t count = 0;
    for (int i = 0; i < width && top > 0; ++i) {
      count += histogram[top - 1 - (i + thread_in_warp()) % width];
    }
    const uint32_t through = warp_prefix_sum(count);
    const int lane = lowest_bit(warp_votes(through >= cut.wanted));
    cut = {cut.bin - lane * width, cut.wanted - __shfl_sync(kWholeWarp, through - count, lane),
           __shfl_sync(kWholeWarp, count, lane)};
  }
  --cut.bin;
  return cut;
}

// A block owns one head. It finds the budget's last key by radix selection, and then takes all
// higher keys and the first of the equal ones.
template <class A>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    select(const __grid_constant__ SelectParams p, A* maxima, uint32_t* tie_counts) {
  using Key = typename Rows<A>::Key;
  __shared__ uint32_t histogram[kBins];
  __shared__ Cut shared_cut;
  const int n = p.table.tiles;
  const int64_t first_row = int64_t{blockIdx.x} * n;
  const Rows<A> rows{p, static_cast<const A*>(p.table.logits) + first_row * n,
                     p.table.counts + first_row, maxima + first_row};
  int64_t live = 0;
  for (int first = 0; first < n; first += static_cast<int>(blockDim.x)) {
    const int row = first + thread_in_block();
    live += __syncthreads_count(row < n && rows.counts[row] > 0 ? 1 : 0);
  }
  rows.each_row([&](int row) {
    A highest = -kernel::kInfinity<A>;
    rows.each_logit(row, [&](int, A logit, bool is_live) {
      highest = is_live ? fmax(highest, logit) : highest;
    });
    if (highest = warp_max(highest); thread_in_warp() == 0) {
      rows.maxima[row] = highest;
    }
  });

  // Keys are known from their top down to `known`. The search ends early once a whole bin is
  // wanted.
  Cut cut{0, static_cast<uint32_t>(kernel::lesser(p.budget, live * live)), 0};
  Key threshold = cut.wanted == 0 ? ~Key{0} : 0;
  for (int known = 8 * sizeof(Key); known > 0 && cut.wanted != cut.present;) {
    const int shift = kernel::greater(known - kDigitBits, 0);
    for (int bin = thread_in_block(); bin < kBins; bin += static_cast<int>(blockDim.x)) {
      histogram[bin] = 0;
    }
    __syncthreads();
    rows.each_row([&](int row) {
      rows.each_key(row, [&](int, Key key) {
        if (const Key digit = (key ^ threshold) >> shift;
            key != 0 && digit < (Key{1} << (known - shift))) {
          atomicAdd(histogram + digit, 1U);
        }
      });
    });
    __syncthreads();
    if (warp_in_block() == 0) {
      if (const Cut found = find_cut(histogram, cut.wanted); thread_in_warp() == 0) {
        shared_cut = found;
      }
    }
    __syncthreads();
    cut = shared_cut;
    threshold |= Key{static_cast<uint32_t>(cut.bin)} << shift;
    known = shift;
  }

  tie_counts += first_row;
  const bool splits_ties = cut.wanted != cut.present;
  if (splits_ties) {
    rows.each_row([&](int row) {
      uint32_t ties = 0;
      rows.each_key(row, [&](int, Key key) { ties += __popc(warp_votes(key == threshold)); });
      if (thread_in_warp() == 0) {
        tie_counts[row] = ties;
      }
    });
  }
  __syncthreads();
  uint32_t ties_above = 0;
  rows.each_row([&](int row) {
    if (const int earlier = row - 1 - thread_in_warp(); splits_ties) {
      ties_above +=
          warp_sum(earlier >= 0 && thread_in_warp() < warps_in_block() ? tie_counts[earlier] : 0);
    }
    uint32_t ties_before = ties_above;
    rows.each_key(row, [&](int word, Key key) {
      const uint32_t ties = warp_votes(key == threshold);
      const uint32_t rank = ties_before + __popc(ties & ((1U << thread_in_warp()) - 1));
      const uint32_t bits =
          warp_votes(key != 0 && (key > threshold || (key == threshold && rank < cut.wanted)));
      ties_before += __popc(ties);
      if (thread_in_warp() == 0) {
        p.table.bits[(first_row + row) * tiles_in(n) + word] = bits;
      }
    });
  });
}

// A warp owns one row.
template <class A>
__global__ void weigh(const __grid_constant__ CoarseWeightsParams p) {
  const int n = p.table.tiles;
  const int64_t row = thread_in_grid() / kWarpSize;
  if (row >= p.table.matrices * n) {
    return;
  }
  A* logits = static_cast<A*>(p.table.logits) + row * n;
  const int32_t* counts = p.table.counts + row / n * n;
  const bool is_live_row = p.table.counts[row] > 0;
  // Calls body(logit, tokens), where a pair that is not coarse has no tokens.
  const auto each_pair = [&](const auto& body) {
#pragma unroll kBatch
    for (int column = thread_in_warp(); column < n; column += kWarpSize) {
      const int32_t tokens = __ldg(counts + column);
      const uint32_t word = __ldg(p.table.bits + (row * tiles_in(n) + column / kTile));
      body(logits[column],
           static_cast<A>(is_live_row && (word >> thread_in_warp() & 1U) == 0 ? tokens : 0));
    }
  };
  A highest = -kernel::kInfinity<A>;
  each_pair([&](A logit, A tokens) { highest = tokens > 0 ? fmax(highest, logit) : highest; });
  highest = warp_max(highest);
  const auto weight = [&](A logit, A tokens) {
    return tokens > 0 ? tokens * exp(logit - highest) : 0;
  };
  A total = 0;
  each_pair([&](A logit, A tokens) { total += weight(logit, tokens); });
  total = warp_sum(total);
  const A factor = total == 0 ? 0 : 1 / total;
  each_pair([&](A& logit, A tokens) { logit = weight(logit, tokens) * factor; });
  if (thread_in_warp() == 0) {
    static_cast<A*>(p.lse)[row] = highest + log(total);
  }
}

template <class A>
void launch_select(const SelectParams& p, const kernel::CudaContext& context) {
  const int64_t rows = p.table.matrices * p.table.tiles;
  launch(select<A>, p.table.matrices, kernel::lesser(p.table.tiles, kMostWarps) * kWarpSize,
         context, p, context.scratch->take<A>(rows), context.scratch->take<uint32_t>(rows));
}

}  // namespace

void run(const SelectParams& params, const kernel::CudaContext& context) {
  (params.table.is_double ? launch_select<double> : launch_select<float>)(params, context);
}

void run(const CoarseWeightsParams& params, const kernel::CudaContext& context) {
  constexpr int kWarps = 4;
  launch(params.table.is_double ? weigh<double> : weigh<float>,
         kernel::ceil_div<int64_t>(params.table.matrices * params.table.tiles, kWarps),
         kWarps * kWarpSize, context, params);
}

}  // namespace offgrid::attention
