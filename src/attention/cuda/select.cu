// MRA-2's choice of pairs. It finds the budget's last key by radix selection, and then takes all
// higher keys and the first of the equal ones.
//
// A small head has one block, which keeps its keys in shared memory and does everything. A larger
// one has a warp for each row, and each phase is then a launch, so that its blocks can share their
// counts.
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
constexpr int kAllPhases = -1;

// A phase for each digit, then one that counts ties, and one that writes the bits.
template <class A>
constexpr int kDigits = kernel::ceil_div<int>(8 * sizeof(A), kDigitBits);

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
  Key* kept;  // the keys of the whole head, or null

  [[nodiscard]] __device__ __forceinline__ bool leads() const {
    return thread_in_warp() == 0 && index < p.table.tiles;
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
        const int column = first + i * kWarpSize + thread_in_warp();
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

  // Calls body(row) for each of the warp's rows. This one is the first.
  template <class Body>
  __device__ __forceinline__ void each_row(const Body& body) const {
    for (Row row = *this; row.index < (kept != nullptr ? p.table.tiles : index + 1);
         row.index += kMostWarps) {
      body(row);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Key& kept_key(int word) const {
    return kept[(index * static_cast<int>(tiles_in(p.table.tiles)) + word) * kWarpSize +
                thread_in_warp()];
  }

  template <class Body>
  __device__ __forceinline__ void each_key(const Body& body) const {
    if (kept == nullptr) {
      each_new_key(body);
      return;
    }
    for (int word = 0; word * kWarpSize < p.table.tiles; ++word) {
      body(word, kept_key(word));
    }
  }

  template <class Body>
  __device__ __forceinline__ void each_new_key(const Body& body) const {
    each_logit([&](int word, A logit, bool is_live) {
      body(word, is_live
                     ? selection_key(p, index, word * kWarpSize + thread_in_warp(), logit, highest)
                     : Key{0});
    });
  }
};

struct Cut {
  int bin;
  uint32_t wanted;  // from that bin
  uint32_t present;
};

// A lane adds up one run of kWidth bins below cut.bin. The result is the top of the run that holds
// the wanted key.
template <int kWidth>
__device__ __forceinline__ Cut narrow_down(const uint32_t* histogram, const Cut& cut) {
  const int top = cut.bin - thread_in_warp() * kWidth;
  uint32_t count = 0;
  if (top > 0) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      count += histogram[top - 1 - (i ^ (thread_in_warp() % kWidth))];  // a bank for each lane
    }
  }
  const uint32_t through = warp_prefix_sum(count);
  const int lane = lowest_bit(warp_votes(through >= cut.wanted));
  return {cut.bin - lane * kWidth, cut.wanted - __shfl_sync(kWholeWarp, through - count, lane),
          __shfl_sync(kWholeWarp, count, lane)};
}

// One warp finds the bin that holds the `wanted`th highest key.
__device__ __forceinline__ Cut find_cut(const uint32_t* histogram, uint32_t wanted) {
  Cut cut = narrow_down<kBins / kWarpSize>(histogram, {kBins, wanted, 0});
  cut = narrow_down<1>(histogram, narrow_down<kBins / kWarpSize / kWarpSize>(histogram, cut));
  --cut.bin;
  return cut;
}

template <class Body>
__device__ __forceinline__ void each_bin(const Body& body) {
  for (int bin = thread_in_block(); bin < kBins; bin += static_cast<int>(blockDim.x)) {
    body(bin);
  }
  __syncthreads();
}

// Decides the budget's last key, from its top digit down, and stops early once a whole bin is
// wanted. Returns false in a phase that has only added its rows to a digit's counts.
template <class A, class Key>
__device__ __forceinline__ bool find_threshold(const Row<A>& rows, uint32_t* histograms, int phase,
                                               Cut& cut, Key& threshold) {
  auto* histogram = dynamic_shared<uint32_t>();
  __shared__ Cut shared_cut;
  int known = 8 * sizeof(Key);
  for (int digit = 0; digit < kDigits<A> && cut.wanted != cut.present; ++digit) {
    const int shift = kernel::greater(known - kDigitBits, 0);
    each_bin(
        [&](int bin) { histogram[bin] = digit < phase ? histograms[digit * kBins + bin] : 0; });
    if (digit >= phase) {
      rows.each_row([&](const Row<A>& row) {
        row.each_key([&](int, Key key) {
          if (const Key bin = (key ^ threshold) >> shift;
              key != 0 && bin < (Key{1} << (known - shift))) {
            atomicAdd(histogram + bin, 1U);
          }
        });
      });
      __syncthreads();
    }
    if (digit == phase) {
      each_bin([&](int bin) {
        if (histogram[bin] > 0) {
          atomicAdd(histograms + (digit * kBins + bin), histogram[bin]);
        }
      });
      return false;
    }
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
  return true;
}

// Without `tie_counts`, every key that equals the threshold is wanted.
template <class A, class Key>
__device__ __forceinline__ void write_bits(const Row<A>& row, Key threshold, uint32_t wanted_ties,
                                           const uint32_t* tie_counts) {
  const int n = row.p.table.tiles;
  uint32_t ties_before = 0;
  for (int above = thread_in_warp(); tie_counts != nullptr && above < kernel::lesser(row.index, n);
       above += kWarpSize) {
    ties_before += tie_counts[above];
  }
  ties_before = warp_sum(ties_before);
  row.each_key([&](int word, Key key) {
    const uint32_t ties = warp_votes(key == threshold);
    const uint32_t rank = ties_before + __popc(ties & ((1U << thread_in_warp()) - 1));
    const uint32_t bits =
        warp_votes(key != 0 && (key > threshold || (key == threshold && rank < wanted_ties)));
    ties_before += __popc(ties);
    if (row.leads()) {
      row.p.table.bits[(row.first_of_head + row.index) * tiles_in(n) + word] = bits;
    }
  });
}

template <class A>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    select(const __grid_constant__ SelectParams p, Workspace<A> shared, unsigned blocks_per_head,
           int phase) {
  using Key = typename Row<A>::Key;
  const int n = p.table.tiles;
  const int64_t head = blockIdx.x / blocks_per_head;
  Row<A> rows{
      p, head * n, static_cast<int>(blockIdx.x % blocks_per_head) * kMostWarps + warp_in_block(),
      -kernel::kInfinity<A>,
      phase == kAllPhases ? reinterpret_cast<Key*>(dynamic_shared<uint32_t>() + kBins) : nullptr};
  if (phase <= 0) {
    rows.each_row([&](Row<A> row) {
      row.each_logit([&](int, A logit, bool is_live) {
        row.highest = is_live ? fmax(row.highest, logit) : row.highest;
      });
      row.highest = warp_max(row.highest);
      if (phase == kAllPhases) {
        row.each_new_key([&](int word, Key key) { row.kept_key(word) = key; });
      } else {
        rows.highest = row.highest;
      }
    });
    if (phase == 0 && rows.leads()) {
      shared.maxima[head * n + rows.index] = rows.highest;
    }
  } else if (rows.index < n) {
    rows.highest = shared.maxima[head * n + rows.index];
  }
  int64_t live = 0;
  for (int first = 0; first < n; first += static_cast<int>(blockDim.x)) {
    const int other = first + thread_in_block();
    live += __syncthreads_count(other < n && p.table.counts[head * n + other] > 0 ? 1 : 0);
  }

  Cut cut{0, static_cast<uint32_t>(kernel::lesser(p.budget, live * live)), 0};
  Key threshold = cut.wanted == 0 ? ~Key{0} : 0;
  if (!find_threshold(rows, shared.histograms + head * kDigits<A> * kBins, phase, cut, threshold)) {
    return;
  }

  uint32_t* tie_counts = shared.tie_counts + head * n;
  const bool splits_ties = cut.wanted != cut.present;
  if (splits_ties && phase <= kDigits<A>) {
    rows.each_row([&](const Row<A>& row) {
      uint32_t ties = 0;
      row.each_key([&](int, Key key) { ties += __popc(warp_votes(key == threshold)); });
      if (row.leads()) {
        tie_counts[row.index] = ties;
      }
    });
    __syncthreads();
  }
  if (phase != kAllPhases && phase <= kDigits<A>) {
    return;
  }
  rows.each_row([&](const Row<A>& row) {
    write_bits(row, threshold, cut.wanted, splits_ties ? tie_counts : nullptr);
  });
}

template <class A>
void launch_select(const SelectParams& p, const kernel::CudaContext& context) {
  const int64_t rows = p.table.matrices * p.table.tiles;
  const auto key_bytes =
      static_cast<int64_t>(p.table.tiles * tiles_in(p.table.tiles) * kTile * sizeof(A));
  const bool is_small = key_bytes <= 64 << 10;
  const auto blocks_per_head =
      static_cast<unsigned>(is_small ? 1 : kernel::ceil_div(p.table.tiles, kMostWarps));
  Workspace<A> shared{context.scratch->take<A>(rows), context.scratch->take<uint32_t>(rows),
                      nullptr};
  const auto run_phase = [&](int phase) {
    launch(select<A>, p.table.matrices * blocks_per_head,
           BlockShape{kernel::lesser(p.table.tiles, kMostWarps) * kWarpSize,
                      kBins * int64_t{sizeof(uint32_t)} + (is_small ? key_bytes : 0)},
           context, p, shared, blocks_per_head, phase);
  };
  if (is_small) {
    run_phase(kAllPhases);
    return;
  }
  shared.histograms = context.scratch->take<uint32_t>(p.table.matrices * kDigits<A> * kBins);
  fill_zero(shared.histograms, p.table.matrices * kDigits<A> * kBins, context);
  for (int phase = 0; phase <= kDigits<A> + 1; ++phase) {
    run_phase(phase);
  }
}

}  // namespace

void run(const SelectParams& params, const kernel::CudaContext& context) {
  (params.table.is_double ? launch_select<double> : launch_select<float>)(params, context);
}

}  // namespace offgrid::attention
