// The weight gradient of a sparse convolution: for each offset, dy^T x over that offset's pairs.
//
// A block owns one offset, one range of slots and a square tile of channels. It compacts the pairs
// of 2048 slots at a time into a list, so that no product is wasted, and streams their rows through
// a ring with cp.async. Its warps share out the tile, and where that is small the pairs too. The
// blocks of one range run together, which keeps its rows in the L2 cache. A second kernel adds the
// ranges in order.
#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "voxels/conv_kernels.h"

namespace offgrid::voxels {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::kVec4;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRounds = 8;
constexpr int kBatchSlots = kRounds * kThreads;
constexpr int kPanel = 32;  // the channels that a warp reads at once
constexpr int kPanelTiles = kPanel / kMmaN;

template <class MmaType, int kChannels>
struct Tile {
  using Mma = MmaType;
  using T = typename Mma::Element;
  using Sum = typename Mma::Sum;
  static constexpr int kSize = kChannels;
  static constexpr bool kIsHalf = sizeof(T) == 2;
  static constexpr int kWarpPanels = kIsHalf && kSize > kPanel ? 2 : 1;  // of dy; x has one
  static constexpr int kWarpsOfX = kSize / kPanel;
  static constexpr int kTeamWarps = kWarpsOfX * kWarpsOfX / kWarpPanels;
  static constexpr int kTeams = kWarps / kTeamWarps;  // each covers the tile, on its own pairs
  static constexpr int kSteps = kTeams == 1 ? 2 : 1;
  static constexpr int kStagePairs = kTeams * kSteps * kMmaK;
  static constexpr int kVector = kAccessBytes / sizeof(T);
  static constexpr int kPitch = kSize + kVector;
  static constexpr int kStages = kStagePairs * kPitch * sizeof(T) <= 10 << 10 ? 3 : 2;
  static constexpr int kUsualBlocksPerSm = sizeof(T) < 8 ? 2 : 1;
  static constexpr int kBlocksPerSm = kIsHalf && kSize == kPanel ? 3 : kUsualBlocksPerSm;

  struct Shared {
    union {
      alignas(32) T stages[kStages][2][kStagePairs * kPitch];  // of dy and of x
      Sum sums[kTeams > 1 ? kSize : 1][kSize + 1];
    };
    int rows[2][kBatchSlots];
    int counts[kRounds * kWarps];
  };

  // Which of a panel's channels is the column `column` of fragment n.
  static __device__ __forceinline__ int channel(int n, int column) {
    return kIsHalf ? n * kMmaN + column : column * kPanelTiles + n;
  }

  // The lane's four pairs, in column g of each fragment of a panel. `rows` has 16 pairs.
  static __device__ __forceinline__ void read_panel(const T* rows,
                                                    RawVec4<T> (&terms)[kPanelTiles]) {
    if constexpr (kIsHalf) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto words = ldmatrix<true>(
            shared_address(rows + (lane_id() % 16 * kPitch + i * kMmaK + lane_id() / 16 * kMmaN)));
        terms[2 * i] = bit_cast<RawVec4<T>>(uint2{words.lane[0], words.lane[1]});
        terms[2 * i + 1] = bit_cast<RawVec4<T>>(uint2{words.lane[2], words.lane[3]});
      }
    } else {
      RawVec4<T> raw[kVec4];
#pragma unroll
      for (int e = 0; e < kVec4; ++e) {
        const int pair = e / 2 * 8 + 2 * thread_in_group() + e % 2;
        raw[e] = *reinterpret_cast<const RawVec4<T>*>(rows + (pair * kPitch + group_id() * kVec4));
      }
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        terms[n] = column_of<T>(raw, n);
      }
    }
  }
};

struct Ranges {
  int count;
  int64_t slots;  // of each
};

// Lists the pairs of up to kBatchSlots slots in their order, and returns how many there are.
template <class Shared>
__device__ __forceinline__ int list_pairs(const TableView& table, int j, int64_t first, int64_t end,
                                          Shared& shared) {
  int targets[kRounds];
  int sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int64_t slot = first + i * kThreads + thread_in_block();
    sources[i] = table.source(slot < end ? j : -1, slot);
    targets[i] = table.target(slot);
    if (slot + kBatchSlots < end) {
      table.prefetch_source(j, slot + kBatchSlots);
    }
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int count = __popc(ballot(sources[i] >= 0));
    if (lane_id() == 0) {
      shared.counts[i * kWarps + warp_id()] = count;
    }
  }
  __syncthreads();
  static_assert(kRounds * kWarps == 2 * kWarpSize);
  const int even = shared.counts[2 * lane_id()];
  const int odd = shared.counts[2 * lane_id() + 1];
  const int through = warp_prefix_sum(even + odd);
  const int before = through - odd - (warp_id() % 2 == 0 ? even : 0);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int place = __shfl_sync(kWholeWarp, before, (i * kWarps + warp_id()) / 2) +
                      __popc(ballot(sources[i] >= 0) & ((1U << lane_id()) - 1));
    if (sources[i] >= 0) {
      shared.rows[0][place] = targets[i];
      shared.rows[1][place] = sources[i];
    }
  }
  __syncthreads();
  return __shfl_sync(kWholeWarp, through, kWarpSize - 1);
}

// Starts to copy the rows of one stage's pairs, with zeros from `count` on.
template <class Tile>
__device__ __forceinline__ void load_rows(typename Tile::T* stage, const Rows& operand,
                                          int first_channel, const int* rows, int count) {
  constexpr int kRowThreads = Tile::kSize / Tile::kVector;
  const int channel = thread_in_block() % kRowThreads * Tile::kVector;
  const auto* source = static_cast<const typename Tile::T*>(operand.data) + first_channel + channel;
#pragma unroll
  for (int first = 0; first < Tile::kStagePairs; first += kThreads / kRowThreads) {
    const int pair = first + thread_in_block() / kRowThreads;
    const int row = pair < count && first_channel + channel < operand.channels ? rows[pair] : -1;
    cp_async(shared_address(stage + (pair * Tile::kPitch + channel)),
             source + int64_t{row} * operand.stride, row >= 0);
  }
}

template <class Tile>
class WarpSums {
  using Mma = typename Tile::Mma;
  using T = typename Tile::T;

 public:
  [[nodiscard]] static __device__ __forceinline__ int team() {
    return warp_id() / Tile::kTeamWarps;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_x() {
    return warp_id() % Tile::kWarpsOfX * kPanel;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_dy() {
    return warp_id() % Tile::kTeamWarps / Tile::kWarpsOfX * Tile::kWarpPanels * kPanel;
  }

  __device__ __forceinline__ void add_stage(const T* dy, const T* x) {
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) {
      const int first = (team() * Tile::kSteps + step) * kMmaK * Tile::kPitch;
      RawVec4<T> terms[kPanelTiles];
      Tile::read_panel(x + first + first_of_x(), terms);
      typename Mma::FragB b[kPanelTiles];
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        b[n] = Mma::template frag_b<T>(terms[n]);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kWarpPanels; ++panel) {
        Tile::read_panel(dy + first + first_of_dy() + panel * kPanel, terms);
        const typename Mma::FragA a[]{Mma::template frag_a<T>(terms[0], terms[1]),
                                      Mma::template frag_a<T>(terms[2], terms[3])};
        warp_gemm<Mma>(a, b, [&](int m, int n) -> auto& { return acc_[2 * panel + m][n]; });
      }
    }
  }

  // Calls body(channel of dy, channel of x, sum), with the channels counted within the tile.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kWarpPanels * kPanelTiles * kVec4; ++i) {
      const int m = i / (kPanelTiles * kVec4);
      const int n = i / kVec4 % kPanelTiles;
      const int e = i % kVec4;
      body(first_of_dy() + m / 2 * kPanel + Tile::channel(m % 2 * 2 + e / 2, group_id()),
           first_of_x() + Tile::channel(n, 2 * thread_in_group() + e % 2), acc_[m][n].lane[e]);
    }
  }

 private:
  Lanes<typename Tile::Sum, kVec4> acc_[2 * Tile::kWarpPanels][kPanelTiles]{};
};

// `partials` is [ranges, dy.channels, offsets, x.channels].
template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksPerSm)
    sparse_weight_gradient(const __grid_constant__ WeightGradientParams p, Ranges ranges,
                           typename Tile::Sum* partials) {
  using Sum = typename Tile::Sum;
  auto& shared = *dynamic_shared<typename Tile::Shared>();
  const int tiles_of_x = ceil_div(p.x.channels, Tile::kSize);
  const int tiles = tiles_of_x * ceil_div(p.dy.channels, Tile::kSize);
  const auto item = static_cast<int>(blockIdx.x);
  const int first_of_x = item % tiles_of_x * Tile::kSize;
  const int first_of_dy = item % tiles / tiles_of_x * Tile::kSize;
  const int j = item / tiles % p.table.offsets;
  const int range = item / tiles / p.table.offsets;
  const bool is_busy = first_of_x + WarpSums<Tile>::first_of_x() < p.x.channels &&
                       first_of_dy + WarpSums<Tile>::first_of_dy() < p.dy.channels;

  WarpSums<Tile> sums;
  const auto end = kernel::min<int64_t>((range + 1) * ranges.slots, p.table.slots);
  for (int64_t first = range * ranges.slots; first < end; first += kBatchSlots) {
    const int count = list_pairs(p.table, j, first, end, shared);
    const auto load = [&](int turn) {
      if (const int pair = turn * Tile::kStagePairs; pair < count) {
        auto& stage = shared.stages[turn % Tile::kStages];
        load_rows<Tile>(stage[0], p.dy, first_of_dy, shared.rows[0] + pair, count - pair);
        load_rows<Tile>(stage[1], p.x, first_of_x, shared.rows[1] + pair, count - pair);
      }
      cp_async_commit();
    };
#pragma unroll
    for (int turn = 0; turn < Tile::kStages - 1; ++turn) {
      load(turn);
    }
    for (int turn = 0; turn * Tile::kStagePairs < count; ++turn) {
      cp_async_wait<Tile::kStages - 2>();
      __syncthreads();
      load(turn + Tile::kStages - 1);
      if (is_busy) {
        sums.add_stage(shared.stages[turn % Tile::kStages][0],
                       shared.stages[turn % Tile::kStages][1]);
      }
    }
  }

  const auto store = [&](int of_dy, int of_x, Sum sum) {
    if (first_of_dy + of_dy < p.dy.channels && first_of_x + of_x < p.x.channels) {
      const int64_t row = (int64_t{range} * p.dy.channels + first_of_dy + of_dy) * p.table.offsets +
                          p.table.weight_offset(j);
      partials[row * p.x.channels + first_of_x + of_x] = sum;
    }
  };
  if constexpr (Tile::kTeams == 1) {
    sums.for_each(store);
  } else {
#pragma unroll 1
    for (int team = 0; team < Tile::kTeams; ++team) {
      __syncthreads();
      if (team == WarpSums<Tile>::team()) {
        sums.for_each([&](int of_dy, int of_x, Sum sum) {
          shared.sums[of_dy][of_x] = team == 0 ? sum : shared.sums[of_dy][of_x] + sum;
        });
      }
    }
    __syncthreads();
    for (int i = thread_in_block(); i < Tile::kSize * Tile::kSize; i += kThreads) {
      store(i / Tile::kSize, i % Tile::kSize, shared.sums[i / Tile::kSize][i % Tile::kSize]);
    }
  }
}

// A thread owns one weight.
template <class T>
__global__ void add_ranges(const kernel::Accumulator<T>* partials, int ranges, int64_t count,
                           T* out) {
  if (const int64_t i = thread_in_grid(); i < count) {
    kernel::Accumulator<T> sum = 0;
#pragma unroll 8
    for (int range = 0; range < ranges; ++range) {
      sum += partials[range * count + i];
    }
    Unrolled<1>::store(out + i, Unrolled<1>::splat(sum));
  }
}

template <class Tile>
void launch_tiles(const WeightGradientParams& p, const kernel::CudaContext& context) {
  using Sum = typename Tile::Sum;
  // Several blocks for each place on a large GPU, since offsets differ in their number of pairs.
  constexpr int64_t kBlocks = Tile::kSize < 128 ? 2048 : 1536;
  constexpr int64_t kMinSlots = 1024;
  const int64_t items = int64_t{ceil_div(p.x.channels, Tile::kSize)} *
                        ceil_div(p.dy.channels, Tile::kSize) * p.table.offsets;
  const int64_t slots =
      ceil_div<int64_t>(p.table.slots, ceil_div(kBlocks, items) * kMinSlots) * kMinSlots;
  const Ranges ranges{static_cast<int>(ceil_div<int64_t>(p.table.slots, slots)), slots};
  const int64_t count = int64_t{p.dy.channels} * p.table.offsets * p.x.channels;
  const bool is_final = ranges.count == 1 && (p.weight_dtype == DType::kFloat || !Tile::kIsHalf);
  Sum* partials =
      is_final ? static_cast<Sum*>(p.out) : context.scratch->take<Sum>(ranges.count * count);
  launch(sparse_weight_gradient<Tile>, items * ranges.count,
         BlockShape{kThreads, sizeof(typename Tile::Shared)}, context, p, ranges, partials);
  const auto add_up = [&](auto element) {
    using T = decltype(element);
    launch(add_ranges<T>, is_final ? 0 : ceil_div<int64_t>(count, kThreads), kThreads, context,
           partials, ranges.count, count, static_cast<T*>(p.out));
  };
  if (p.weight_dtype == DType::kFloat) {
    add_up(Sum{});
  } else {
    add_up(typename Tile::T{});
  }
}

}  // namespace

void run(const WeightGradientParams& params, const kernel::CudaContext& context) {
  if (params.arithmetic.dtype == DType::kDouble) {
    launch_tiles<Tile<MmaDouble, 64>>(params, context);
    return;
  }
  const int widest = kernel::max(params.x.channels, params.dy.channels);
  visit_mma(params.arithmetic, params.arithmetic.dtype, [&](auto mma, auto /*source*/) {
    using Mma = decltype(mma);
    constexpr int kLargest = sizeof(typename Mma::Element) == 2 ? 128 : 64;
    if (widest <= 32) {
      launch_tiles<Tile<Mma, 32>>(params, context);
    } else if (widest <= 64) {
      launch_tiles<Tile<Mma, 64>>(params, context);
    } else {
      launch_tiles<Tile<Mma, kLargest>>(params, context);
    }
  });
}

}  // namespace offgrid::voxels
