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
#include "voxels/cuda/weight_gradient/sums.cuh"

namespace offgrid::voxels {
namespace {

using namespace weight_gradient;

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
