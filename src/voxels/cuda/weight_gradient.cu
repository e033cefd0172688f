// The weight gradient of a sparse convolution: for each offset, dy^T x over that offset's pairs.
//
// A block owns a square tile of channels and a share of one offset. Offsets get blocks in
// proportion to their pairs, and an offset's blocks take its groups of slots in turn. So one wave
// of blocks does equal work and sweeps the table together, which keeps its rows in the L2 cache.
//
// A block compacts the pairs of 64 groups at a time into a list, so that no product is wasted, and
// streams their rows through a ring with cp.async. Its warps share out the tile, and where that is
// small the pairs too. Hopper multiplies the larger 16-bit tiles with wgmma. A second kernel adds
// an offset's shares in order.
#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/cuda/wgmma.cuh"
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

// A block takes the groups `index`, `index + count` and so on of offset j. It is idle if j is -1.
struct Share {
  int j;
  int index;
  int count;
};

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
  static constexpr int kSlab = kernel::min<int>(kSize, kBoxRowBytes / sizeof(T));
  static constexpr int kStageBytes = 2 * kStagePairs * kSize * sizeof(T);
  static constexpr int kUsualBlocksPerSm = sizeof(T) < 8 ? 2 : 1;
  static constexpr int kBlocksPerSm = kIsHalf && kSize == kPanel ? 3 : kUsualBlocksPerSm;
  static constexpr int kStages = kBlocksPerSm == 3 ? 3 : (64 << 10) / kStageBytes;

  struct Shared {
    union {
      T stages[kStages][2][kStagePairs * kSize];  // of dy and of x
      Sum sums[kTeams > 1 ? kSize : 1][kSize + 1];
    };
    int2 pairs[kBatchSlots];  // the rows of dy and of x
    int counts[kRounds * kWarps];
    Share share;
  };

  // Where a channel lies in a stage, which is slabs of up to 128 bytes of each row. They are
  // swizzled, since cp.async into padded rows reads half as many sectors again.
  static __device__ __forceinline__ int place(int pair, int channel) {
    constexpr int kPiece = kernel::max(kVector, kVec4);
    constexpr int kPieces = kSlab / kPiece;
    return (channel / kSlab * kStagePairs + pair) * kSlab +
           (channel % kSlab ^ pair / (8 / kPieces) % kPieces * kPiece);
  }

  // Which of a panel's channels is the column `column` of fragment n.
  static __device__ __forceinline__ int channel(int n, int column) {
    return kIsHalf ? n * kMmaN + column : column * kPanelTiles + n;
  }

  // The lane's four pairs, in column g of each fragment of a panel. `rows` has 16 pairs.
  static __device__ __forceinline__ void read_panel(const T* rows, int first,
                                                    RawVec4<T> (&terms)[kPanelTiles]) {
    if constexpr (kIsHalf) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto words = ldmatrix<true>(shared_address(
            rows + place(lane_id() % 16, first + i * kMmaK + lane_id() / 16 * kMmaN)));
        terms[2 * i] = bit_cast<RawVec4<T>>(uint2{words.lane[0], words.lane[1]});
        terms[2 * i + 1] = bit_cast<RawVec4<T>>(uint2{words.lane[2], words.lane[3]});
      }
    } else {
      RawVec4<T> raw[kVec4];
#pragma unroll
      for (int e = 0; e < kVec4; ++e) {
        const int pair = e / 2 * 8 + 2 * thread_in_group() + e % 2;
        raw[e] =
            *reinterpret_cast<const RawVec4<T>*>(rows + place(pair, first + group_id() * kVec4));
      }
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        terms[n] = column_of<T>(raw, n);
      }
    }
  }
};

// Each offset gets one of a tile's `shares`, and the others by how often a sample of the groups has
// it. Every block works this out alike, and the first writes each offset's range to `bounds`.
template <class Shared>
__device__ __forceinline__ Share find_share(const TableView& table, int shares, int number,
                                            int* bounds, Shared& shared) {
  constexpr int kSamples = 8 * kThreads;
  static_assert(kMaxOffsets <= 2 * kBatchSlots);
  int* const counts = &shared.pairs[0].x;
  const int words = mask_words(table.offsets);
  for (int j = thread_in_block(); j < words * kMaskBits; j += kThreads) {
    counts[j] = 0;
  }
  __syncthreads();
  const auto groups = kernel::max<int64_t>(ceil_div<int64_t>(table.slots, kGroupSlots), kSamples);
  for (int word = 0; word < words && shares > table.offsets; ++word) {
    const auto masks = Lanes<uint32_t, kSamples / kThreads>::generate([&](int i) {
      return table.mask((i * kThreads + thread_in_block()) * groups / kSamples, word);
    });
    int count = 0;
#pragma unroll
    for (const uint32_t mask : masks.lane) {
      count += __popc(warp_transpose(mask));
    }
    atomicAdd(&counts[word * kMaskBits + lane_id()], count);
  }
  if (thread_in_block() == 0) {
    shared.share = {-1, 0, 1};
  }
  __syncthreads();
  if (warp_id() == 0) {
    int total = 0;
    for (int word = 0; word < words; ++word) {
      total += warp_sum(counts[word * kMaskBits + lane_id()]);
    }
    int end = 0;
    for (int j = lane_id(); j < words * kMaskBits; j += kWarpSize) {
      const int count = j < table.offsets
                            ? 1 + static_cast<int>(int64_t{counts[j]} * (shares - table.offsets) /
                                                   kernel::max(total, 1))
                            : 0;
      end = __shfl_sync(kWholeWarp, end, kWarpSize - 1) + warp_prefix_sum(count);
      if (number >= end - count && number < end) {
        shared.share = {j, number - (end - count), count};
      }
      if (blockIdx.x == 0 && j < table.offsets) {
        bounds[2 * j] = end - count;
        bounds[2 * j + 1] = end;
      }
    }
  }
  __syncthreads();
  return shared.share;
}

// The groups of a share that have its offset. The warps take the share's groups in turn.
class WarpGroups {
 public:
  __device__ explicit WarpGroups(const Share& share)
      : first_(share.index + (warp_id() - kThreads) * share.count) {}

  // Lane i below kRounds gets the next group but i, or -1, and starts the load of its sources.
  __device__ __forceinline__ int next(const TableView& table, const Share& share) {
    const int step = kWarps * share.count;
    const auto groups = static_cast<int>(ceil_div<int64_t>(table.slots, kGroupSlots));
    int own = -1;
    for (int taken = 0; taken < kRounds;) {
      if (left_ != 0) {
        own = lane_id() == taken++ ? first_ + lowest_bit(left_) * step : own;
        left_ &= left_ - 1;
      } else if (first_ + kWarpSize * step < groups) {
        first_ += kWarpSize * step;
        const uint32_t mask = table.mask(first_ + lane_id() * step, share.j / kMaskBits);
        left_ = ballot((mask >> share.j % kMaskBits & 1U) != 0);
      } else {
        break;
      }
    }
    if (own >= 0) {
      table.prefetch_source(share.j, int64_t{own} * kGroupSlots);
      table.prefetch_source(share.j, int64_t{own} * kGroupSlots + kGroupSlots - 1);
    }
    return own;
  }

 private:
  int first_;
  uint32_t left_ = 0;  // of the 32 groups from `first_` on
};

// Lists the pairs of the groups that each warp's first lanes have, and returns how many there are.
template <class Shared>
__device__ __forceinline__ int list_pairs(const TableView& table, int j, int groups,
                                          Shared& shared) {
  int targets[kRounds];
  int sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int group = __shfl_sync(kWholeWarp, groups, i);
    const int64_t slot = group >= 0 ? int64_t{group} * kGroupSlots + lane_id() : table.slots;
    sources[i] = table.source(j, slot);
    targets[i] = table.target(slot);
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
      shared.pairs[place] = {targets[i], sources[i]};
    }
  }
  __syncthreads();
  return __shfl_sync(kWholeWarp, through, kWarpSize - 1);
}

// A thread's vector of each row of one operand.
template <class Tile>
class RowCopier {
  using T = typename Tile::T;
  static constexpr int kRowThreads = Tile::kSize / Tile::kVector;

 public:
  static constexpr int kPairStep = kThreads / kRowThreads;

  __device__ RowCopier(const Rows& operand, int first_channel)
      : operand_(operand),
        first_(keep_in_register(static_cast<const T*>(operand.data) + (first_channel + channel()))),
        exists_(first_channel + channel() < operand.channels) {}

  [[nodiscard]] static __device__ __forceinline__ int first_pair() {
    return static_cast<int>(threadIdx.x / kRowThreads);
  }

  // Starts the copy for the thread's ith pair, which gives zeros for row -1.
  __device__ __forceinline__ void start(T* stage, int i, int row) const {
    const uint32_t row_bytes = operand_.stride * sizeof(T);
    cp_async(
        shared_address(stage +
                       (Tile::place(first_pair(), channel()) + i * kPairStep * Tile::kSlab)),
        reinterpret_cast<const char*>(first_) + uint64_t{static_cast<uint32_t>(row)} * row_bytes,
        exists_ && row >= 0);
  }

 private:
  static_assert(kPairStep % 8 == 0);  // the swizzle's period

  [[nodiscard]] static __device__ __forceinline__ int channel() {
    return static_cast<int>(threadIdx.x % kRowThreads) * Tile::kVector;
  }

  const Rows& operand_;
  const T* first_;
  bool exists_;
};

template <class Tile>
class WarpSums {
  using Mma = typename Tile::Mma;
  using T = typename Tile::T;

 public:
  static constexpr int kTeams = Tile::kTeams;

  // The tile has so many channels of each operand.
  __device__ WarpSums(int of_dy, int of_x)
      : is_busy_(first_of_dy() < of_dy && first_of_x() < of_x) {}

  static __device__ __forceinline__ void publish_copies() {}

  [[nodiscard]] static __device__ __forceinline__ int team() {
    return warp_id() / Tile::kTeamWarps;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_x() {
    return warp_id() % Tile::kWarpsOfX * kPanel;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_dy() {
    return warp_id() % Tile::kTeamWarps / Tile::kWarpsOfX * Tile::kWarpPanels * kPanel;
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_stage(const T* dy, const T* x, const Meanwhile& meanwhile) {
    meanwhile();
    if (!is_busy_) {
      return;
    }
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) {
      const int first = (team() * Tile::kSteps + step) * kMmaK * Tile::kSlab;
      RawVec4<T> terms[kPanelTiles];
      Tile::read_panel(x + first, first_of_x(), terms);
      typename Mma::FragB b[kPanelTiles];
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        b[n] = Mma::template frag_b<T>(terms[n]);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kWarpPanels; ++panel) {
        Tile::read_panel(dy + first, first_of_dy() + panel * kPanel, terms);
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
  bool is_busy_;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// The same on wgmma. A warpgroup has 64 channels of dy, and reads all of x from shared memory.
template <class Tile>
class WarpgroupSums {
  using T = typename Tile::T;
  static constexpr int kTeamWarps = Tile::kSize / kMmaM;

 public:
  static constexpr int kTeams = kWarps / kTeamWarps;

  __device__ WarpgroupSums(int /*of_dy*/, int /*of_x*/) {}

  static __device__ __forceinline__ void publish_copies() { fence_proxy_async(); }

  // In a form that the compiler knows to be uniform.
  [[nodiscard]] static __device__ __forceinline__ int team() {
    return kTeams == 1 ? 0 : __shfl_sync(kWholeWarp, warp_id() / kTeamWarps, 0);
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_stage(const T* dy, const T* x, const Meanwhile& meanwhile) {
    constexpr int kSteps = Tile::kStagePairs / kMmaK / kTeams;
    Lanes<uint32_t, 4> a[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a[step] = ldmatrix<true>(shared_address(
          dy + first_ + step * kMmaK * Tile::kSlab +
          Tile::place(lane_id() / 16 * 8 + lane_id() % 8, first_of_dy() + lane_id() / 8 % 2 * 8)));
    }
    const auto b =
        MatrixDescriptor::at(shared_address(x + first_), Tile::kStagePairs * kBoxRowBytes);
    fence_operands(acc_);
    fence_operands(a);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<T, Tile::kSize, true>(acc_, a[step], b.plus(step * kMmaK * kBoxRowBytes), true);
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    fence_operands(acc_);
    fence_operands(a);
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < Tile::kSize / 2; ++i) {
      body(first_of_dy() + group_id() + i % kVec4 / 2 * 8,
           i / kVec4 * kMmaN + 2 * thread_in_group() + i % 2, acc_[i / kVec4].lane[i % kVec4]);
    }
  }

 private:
  static __device__ __forceinline__ int first_of_dy() { return warp_id() % kTeamWarps * kMmaM; }

  Float4 acc_[Tile::kSize / kMmaN]{};
  int first_ = team() * (Tile::kStagePairs / kTeams) * Tile::kSlab;
};

template <class Tile>
using TileSums = std::conditional_t<Tile::kIsHalf && Tile::kSize >= kWgmmaSize, WarpgroupSums<Tile>,
                                    WarpSums<Tile>>;
#else
template <class Tile>
using TileSums = WarpSums<Tile>;
#endif

// Calls store(channel of dy, channel of x, sum) with the teams' total.
template <class Tile, class Sums, class Store>
__device__ __forceinline__ void join_teams(const Sums& sums, typename Tile::Shared& shared,
                                           const Store& store) {
  using Sum = typename Tile::Sum;
  if constexpr (Sums::kTeams == 1) {
    sums.for_each(store);
  } else {
#pragma unroll 1
    for (int team = 0; team < Sums::kTeams; ++team) {
      __syncthreads();
      if (team == Sums::team()) {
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

// `partials` is [shares, dy.channels, x.channels].
template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksPerSm)
    sparse_weight_gradient(const __grid_constant__ WeightGradientParams p, int shares, int* bounds,
                           typename Tile::Sum* partials) {
  using Sum = typename Tile::Sum;
  extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(swizzled_bytes);
  const int tiles_of_x = ceil_div(p.x.channels, Tile::kSize);
  const auto tile = static_cast<int>(blockIdx.x / shares);
  const auto number = static_cast<int>(blockIdx.x % shares);
  const int first_of_x = tile % tiles_of_x * Tile::kSize;
  const int first_of_dy = tile / tiles_of_x * Tile::kSize;
  const Share share = find_share(p.table, shares, number, bounds, shared);
  if (share.j < 0) {
    return;
  }

  using Sums = TileSums<Tile>;
  using Copier = RowCopier<Tile>;
  Sums sums(p.dy.channels - first_of_dy, p.x.channels - first_of_x);
  const Copier dy(p.dy, first_of_dy);
  const Copier x(p.x, first_of_x);
  WarpGroups source(share);
  for (int groups = source.next(p.table, share); __syncthreads_or(groups >= 0 ? 1 : 0) != 0;) {
    const int count = list_pairs(p.table, share.j, groups, shared);
    const auto load = [&](uint32_t turn) {
      constexpr int kCopies = Tile::kStagePairs / Copier::kPairStep;
      if (const int first = turn * Tile::kStagePairs; first < count) {
        int2 pairs[kCopies];
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          const int pair = first + Copier::first_pair() + i * Copier::kPairStep;
          pairs[i] = pair < count ? shared.pairs[pair] : int2{-1, -1};
        }
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          dy.start(shared.stages[turn % Tile::kStages][0], i, pairs[i].x);
          x.start(shared.stages[turn % Tile::kStages][1], i, pairs[i].y);
        }
      }
      cp_async_commit();
    };
#pragma unroll
    for (int turn = 0; turn < Tile::kStages - 1; ++turn) {
      load(turn);
    }
    groups = source.next(p.table, share);
    for (uint32_t turn = 0; turn * Tile::kStagePairs < static_cast<uint32_t>(count); ++turn) {
      cp_async_wait<Tile::kStages - 2>();
      Sums::publish_copies();
      __syncthreads();
      const auto& stage = shared.stages[turn % Tile::kStages];
      sums.add_stage(stage[0], stage[1], [&] { load(turn + Tile::kStages - 1); });
    }
  }

  const auto store = [&](int of_dy, int of_x, Sum sum) {
    if (first_of_dy + of_dy < p.dy.channels && first_of_x + of_x < p.x.channels) {
      const int64_t row = int64_t{number} * p.dy.channels + first_of_dy + of_dy;
      partials[row * p.x.channels + first_of_x + of_x] = sum;
    }
  };
  join_teams<Tile>(sums, shared, store);
}

// A thread owns one weight.
template <class T>
__global__ void add_shares(const __grid_constant__ WeightGradientParams p, const int* bounds,
                           const kernel::Accumulator<T>* partials) {
  const int64_t size = int64_t{p.dy.channels} * p.x.channels;
  const auto j = static_cast<int>(blockIdx.x % p.table.offsets);
  const int64_t i = int64_t{blockIdx.x / p.table.offsets} * kThreads + thread_in_block();
  if (i < size) {
    kernel::Accumulator<T> sum = 0;
    const int end = bounds[2 * j + 1];
#pragma unroll 8
    for (int share = bounds[2 * j]; share < end; ++share) {
      sum += partials[share * size + i];
    }
    const int64_t row = i / p.x.channels * p.table.offsets + p.table.weight_offset(j);
    Unrolled<1>::store(static_cast<T*>(p.out) + (row * p.x.channels + i % p.x.channels),
                       Unrolled<1>::splat(sum));
  }
}

template <class Tile>
void launch_tiles(const WeightGradientParams& p, const kernel::CudaContext& context) {
  using Sum = typename Tile::Sum;
  // A tile's shares are one wave, unless there are few slots, or so many tiles that their partial
  // sums would take too much memory. Long tables take more, since tensor cores truncate their sums.
  constexpr int64_t kMinSlots = 1024;
  constexpr int64_t kWaveSlots = 1 << 20;
  constexpr int64_t kMostWaves = 4;
  const int64_t offsets = p.table.offsets;
  const int64_t tiles =
      int64_t{ceil_div(p.x.channels, Tile::kSize)} * ceil_div(p.dy.channels, Tile::kSize);
  const int64_t wave = int64_t{Tile::kBlocksPerSm} * device_limits().sm_count;
  const auto shares = static_cast<int>(
      kernel::clamp(kernel::min(kernel::max(wave, 3 * offsets), kMostWaves * wave / tiles) *
                        ceil_div<int64_t>(p.table.slots, kWaveSlots),
                    offsets, offsets * ceil_div<int64_t>(p.table.slots, kMinSlots)));
  const int64_t size = int64_t{p.dy.channels} * p.x.channels;
  // NOLINTBEGIN(misc-const-correctness): a kernel writes them.
  Sum* partials = context.scratch->take<Sum>(shares * size + 2 * offsets);
  int* bounds = reinterpret_cast<int*>(partials + shares * size);
  // NOLINTEND(misc-const-correctness)
  launch(sparse_weight_gradient<Tile>, tiles * shares,
         BlockShape{kThreads, sizeof(typename Tile::Shared)}, context, p, shares, bounds, partials);
  const auto add_up = [&](auto element) {
    launch(add_shares<decltype(element)>, offsets * ceil_div<int64_t>(size, kThreads), kThreads,
           context, p, bounds, partials);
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
