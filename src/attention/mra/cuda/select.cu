// MRA-2's choice of pairs in a large head. A warp owns a row. Each phase is a launch, so that the
// head's blocks can share their counts: one for each digit, one that counts ties, and one that
// writes the bits.
//
// A launch before them finds the peak, or highest logit, of each word of 32 columns. The budget's
// last key is no lower than the last of as many peaks, so the phases skip the words below that.
#include <cstdint>

#include "attention/mra/cuda/radix_select.cuh"
#include "attention/mra/cuda/select_small.h"
#include "attention/mra/rules.h"
#include "core/kernel/cuda/ptx.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBatch = 8;  // loads that a lane has under way

template <class A>
using KeyOf = kernel::Bits<sizeof(A)>;

template <class A>
struct Workspace {
  A* maxima;  // both are [matrices, rows]
  uint32_t* tie_counts;
  KeyOf<A>* peaks;   // [matrices, rows, words], as ordered keys; 0 without a live pair
  uint32_t* counts;  // [matrices, kCounts], zeroed

  // A histogram for each digit and one of the peaks' first digits, and then the live rows.
  static constexpr int kCounts = (kDigits<A> + 1) * kBins + 1;

  [[nodiscard]] __device__ __forceinline__ uint32_t* histogram(int64_t head, int digit) const {
    return counts + (head * kCounts + digit * kBins);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t* peak_histogram(int64_t head) const {
    return histogram(head, kDigits<A>);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t* live_rows(int64_t head) const {
    return histogram(head, kDigits<A> + 1);
  }
};

__device__ __forceinline__ uint32_t highest_key(uint32_t key) {
  return __reduce_max_sync(kWholeWarp, key);
}
__device__ __forceinline__ uint64_t highest_key(uint64_t key) {
  const uint64_t high = highest_key(static_cast<uint32_t>(key >> 32U));
  return high << 32U | highest_key(key >> 32U == high ? static_cast<uint32_t>(key) : 0);
}

template <class A>
struct Row {
  using Key = KeyOf<A>;

  __device__ __forceinline__ Row(const SelectParams& params, const Workspace<A>& shared)
      : p(params),
        head(blockIdx.x / kernel::ceil_div(p.table.tiles, kWarps)),
        index(static_cast<int>(blockIdx.x % kernel::ceil_div(p.table.tiles, kWarps)) * kWarps +
              warp_id()),
        words(index < p.table.tiles ? static_cast<int>(tiles_in(p.table.tiles)) : 0),
        place(head * p.table.tiles + index),
        counts(keep_in_register(p.table.counts + head * p.table.tiles)),
        logits(keep_in_register(static_cast<const A*>(p.table.logits) + place * p.table.tiles)),
        peaks(shared.peaks + place * words) {}

  [[nodiscard]] __device__ __forceinline__ bool leads() const {
    return lane_id() == 0 && words > 0;
  }

  // The lane's column of a word. Any word may be asked for, which spares the loads their branches.
  struct Entry {
    A logit;
    int32_t tokens;
  };
  [[nodiscard]] __device__ __forceinline__ Entry load(int word) const {
    const unsigned column = word * kWarpSize + lane_id();
    const unsigned last = p.table.tiles - 1;
    const int32_t tokens = __ldg(counts + kernel::min(column, last));
    return {__ldg(logits + kernel::min(column, last)), column <= last ? tokens : 0};
  }

  // Calls body(word, key) on all lanes, in order, for each of the 32 words from `first` on that may
  // hold a key of `floor` or more.
  template <class Body>
  __device__ __forceinline__ void each_key(int first, Key floor, const Body& body) const {
    const int own = first + lane_id();
    const Key peak = own < words ? __ldg(peaks + own) : 0;
    const Key bound =
        selection_key(kernel::from_ordered_key<A>(peak), highest,
                      priors_of(p, index, own * kWarpSize, own * kWarpSize + kWarpSize - 1));
    for (uint32_t pending = ballot(peak != 0 && bound >= floor); pending != 0;) {
      Entry entries[kBatch];
      uint32_t ahead = pending;
#pragma unroll
      for (Entry& entry : entries) {
        entry = load(ahead != 0 ? first + lowest_bit(ahead) : -1);
        ahead &= ahead - 1;
      }
#pragma unroll
      for (const Entry& entry : entries) {
        if (pending != 0) {
          const int word = first + lowest_bit(pending);
          const Key key =
              selection_key(p, index, word * kWarpSize + lane_id(), entry.logit, highest);
          body(word, entry.tokens > 0 ? key : 0);
        }
        pending &= pending - 1;
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void each_key(Key floor, const Body& body) const {
    for (int first = 0; first < words; first += kWarpSize) {
      each_key(first, floor, body);
    }
  }

  const SelectParams& p;
  int64_t head;
  int index;
  int words;  // none beyond the last row
  int64_t place;
  const int32_t* counts;
  const A* logits;
  Key* peaks;
  A highest = -kernel::kInfinity<A>;
};

// The block's counts, in shared memory. All its threads call each function.
struct Histogram {
  uint32_t bins[kBins];

  // Null gives zeros.
  __device__ __forceinline__ void load(const uint32_t* source) {
#pragma unroll
    for (int first = 0; first < kBins; first += kThreads) {
      bins[first + thread_in_block()] = source != nullptr ? source[first + thread_in_block()] : 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_to(uint32_t* target) const {
    __syncthreads();
    for (int bin = thread_in_block(); bin < kBins; bin += kThreads) {
      if (bins[bin] > 0) {
        atomicAdd(target + bin, bins[bin]);
      }
    }
  }
};

template <class A>
__global__ void __launch_bounds__(kThreads)
    find_peaks(const __grid_constant__ SelectParams p, Workspace<A> shared) {
  using Key = KeyOf<A>;
  __shared__ Histogram histogram;
  histogram.load(nullptr);
  Row<A> row(p, shared);
  const bool is_live = row.words > 0 && row.counts[row.index] > 0;
  for (int first = 0; first < row.words; first += kWarpSize) {
    Key peak = 0;
    for (int done = 0; is_live && done < kernel::min(row.words - first, kWarpSize);
         done += kBatch) {
      typename Row<A>::Entry entries[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        entries[i] = row.load(first + done + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool counts = entries[i].tokens > 0;
        row.highest = counts ? fmax(row.highest, entries[i].logit) : row.highest;
        const Key of_word = highest_key(counts ? kernel::ordered_key(entries[i].logit) : Key{0});
        peak = lane_id() == done + i ? of_word : peak;
      }
    }
    if (first + lane_id() < row.words) {
      row.peaks[first + lane_id()] = peak;
    }
  }
  row.highest = warp_max(row.highest);
  if (row.leads()) {
    shared.maxima[row.place] = row.highest;
  }
  // Priors can only raise a key. Words without a live pair fill the lowest bin.
  for (int word = lane_id(); word < row.words; word += kWarpSize) {
    const Key peak = row.peaks[word];
    const Key key = selection_key(kernel::from_ordered_key<A>(peak), row.highest, 0);
    atomicAdd(histogram.bins + (peak != 0 ? key >> (8 * sizeof(Key) - kDigitBits) : 0), 1U);
  }
  histogram.add_to(shared.peak_histogram(row.head));
  if (const int live = __syncthreads_count(is_live && row.leads() ? 1 : 0);
      thread_in_block() == 0) {
    atomicAdd(shared.live_rows(row.head), live);
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads)
    select(const __grid_constant__ SelectParams p, Workspace<A> shared, int phase) {
  using Key = KeyOf<A>;
  __shared__ Histogram histogram;
  const int n = p.table.tiles;
  Row<A> row(p, shared);
  if (row.words > 0) {
    row.highest = shared.maxima[row.place];
  }
  Threshold<Key> threshold(p.budget, *shared.live_rows(row.head));
  for (int digit = 0; digit < kernel::min(phase, kDigits<Key>) && threshold.splits_a_bin();
       ++digit) {
    histogram.load(shared.histogram(row.head, digit));
    threshold.decide(histogram.bins);
  }

  uint32_t* tie_counts = shared.tie_counts + row.head * n;
  if (phase < kDigits<Key> && threshold.splits_a_bin()) {
    Threshold<Key> lowest = threshold;
    if (phase == 0 && p.budget <= n * tiles_in(n)) {
      histogram.load(shared.peak_histogram(row.head));
      lowest.decide(histogram.bins);
    }
    histogram.load(nullptr);
    row.each_key(lowest.floor(), [&](int, Key key) {
      threshold.count(key >= lowest.floor() ? key : 0, histogram.bins);
    });
    histogram.add_to(shared.histogram(row.head, phase));
  } else if (phase == kDigits<Key> && threshold.splits_a_bin()) {
    uint32_t ties = 0;
    row.each_key(threshold.floor(), [&](int, Key key) { ties += threshold.ties(key); });
    if (row.leads()) {
      tie_counts[row.index] = ties;
    }
  } else if (phase > kDigits<Key>) {
    uint32_t ties_before = threshold.ties_above(kernel::min(row.index, n), tie_counts);
    for (int first = 0; first < row.words; first += kWarpSize) {
      uint32_t own_bits = 0;
      row.each_key(first, threshold.floor(), [&](int word, Key key) {
        const uint32_t bits = ballot(threshold.takes(key, ties_before));
        own_bits = word == first + lane_id() ? bits : own_bits;
      });
      if (first + lane_id() < row.words) {
        p.table.bits[row.place * row.words + first + lane_id()] = own_bits;
      }
    }
  }
}

template <class A>
void launch_select(const SelectParams& p, const kernel::CudaContext& context) {
  constexpr int kPhases = kDigits<A> + 2;
  const int64_t rows = p.table.matrices * p.table.tiles;
  const int64_t counts = p.table.matrices * Workspace<A>::kCounts;
  const int64_t blocks = p.table.matrices * kernel::ceil_div(p.table.tiles, kWarps);
  const Workspace<A> shared{context.scratch->take<A>(rows), context.scratch->take<uint32_t>(rows),
                            context.scratch->take<KeyOf<A>>(rows * tiles_in(p.table.tiles)),
                            context.scratch->take<uint32_t>(counts)};
  fill_zero(shared.counts, counts, context);
  launch(find_peaks<A>, blocks, kThreads, context, p, shared);
  for (int phase = 0; phase < kPhases; ++phase) {
    launch(select<A>, blocks, kThreads, context, p, shared, phase);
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
