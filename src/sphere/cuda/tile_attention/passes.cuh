// Neighbourhood attention as FlashAttention 2 on mma.sync, over each band's list of cells.
//
// A block owns a tile of 8 by 8 cells of one head, and streams the cells that they see, 32 at a
// time. A warp owns two rows of the tile, and skips the steps that they do not see. A thread owns
// one column of those, in two of every eight scores. Each result has one owner and one order of
// its sum. Scores are in base 2.
#pragma once

#include "sphere/cuda/tile_attention/block.cuh"

namespace offgrid::sphere::tiled {

using kernel::cuda::exp2_approx;
using Gemm = kernel::cuda::MmaSyncGemm;
using Scores = AccTile<kStepCells>;

constexpr float kLog2E = 1.44269504F;  // NOLINT(modernize-use-std-numbers): nvcc compiles C++17
constexpr float kLowest = -kernel::kInfinity<float>;

__device__ __forceinline__ bool counts(uint32_t mask, AccIndex i) {
  return (mask >> (4 * i.tile + i.element) & 1U) != 0;
}

// acc += shares values. In 16 bits the shares are a high and a low part, so that the result is
// rounded only once.
template <int kWidth, class Tile>
__device__ __forceinline__ void add_values(AccTile<kWidth>& acc, const Scores& shares,
                                           const Tile& values) {
  using Mma = typename Tile::Mma;
  using kernel::cuda::kFragsB;
  if constexpr (Tile::kIsHalf) {
    using Pair = kernel::cuda::Unrolled<2>;
#pragma unroll
    for (int step = 0; step < kStepCells / kernel::cuda::kMmaK; ++step) {
      const typename Mma::FragA high[]{shares.frag_a<Mma>(step)};
      const typename Mma::FragA low[]{Mma::FragA::generate([&](int i) {
        const auto rounded = Pair::widen<float, typename Tile::T>({{high[0].lane[i]}});
        const AccIndex first{2 * step + i / 2, i % 2 * 2};
        return kernel::cuda::round_pair<typename Tile::T>(
            shares[first] - rounded.lane[0],
            shares[{first.tile, first.element + 1}] - rounded.lane[1]);
      })};
#pragma unroll
      for (int first = 0; first < AccTile<kWidth>::kTiles; first += kFragsB) {
        typename Mma::FragB b[kFragsB];
        values.frags_b(step, first * kernel::cuda::kMmaN, b);
        const auto acc_at = [&](int, int n) -> kernel::cuda::Float4& {
          return acc.tiles[first + n];
        };
        kernel::cuda::warp_gemm<Mma>(high, b, acc_at);
        kernel::cuda::warp_gemm<Mma>(low, b, acc_at);
      }
    }
  } else {
    Gemm::nn(acc, shares, values, 0);
  }
}

template <class Config>
__device__ __forceinline__ void attend(const TileAttentionParams& p, Block<Config>& block) {
  using Tile = typename Config::Tile;
  block.wait();
  const auto queries = block.resident(0);
  const float scale = p.scale * kLog2E;
  AccTile<Config::kWidth> acc{};
  float highest[2]{kLowest, kLowest};
  float total[2]{};
  block.stream([&](typename Config::Stage& stage, uint32_t mask) {
    Scores scores;
    Gemm::nt(scores, queries, Tile{stage.tiles[0]});
    float now[2]{highest[0], highest[1]};
    Scores::for_each_index([&](AccIndex i) {
      const float score = fmaf(scores[i], scale, stage.rules.biases[i.column()]);
      scores[i] = counts(mask, i) ? score : kLowest;
      now[i.half()] = fmaxf(now[i.half()], scores[i]);
    });
    float kept[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = highest[half];
      highest[half] = kernel::cuda::warp_max<1, 4>(now[half]);
      now[half] = highest[half] == kLowest ? 0 : highest[half];
      kept[half] = exp2_approx(before - now[half]);
      total[half] *= kept[half];
    }
    Scores::for_each_index([&](AccIndex i) {
      scores[i] = exp2_approx(scores[i] - now[i.half()]);
      total[i.half()] += scores[i];
    });
    acc.scale_rows(kept);
    add_values(acc, scores, Tile{stage.tiles[1]});
  });
  float inverses[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = kernel::cuda::warp_sum<1, 4>(total[half]);
    inverses[half] = sum == 0 ? 0 : 1 / sum;
    if (const int64_t item = block.own_item(half); item >= 0 && thread_in_group() == 0) {
      p.new_lse[item] = (highest[half] + log2f(sum)) / kLog2E;
    }
  }
  acc.scale_rows(inverses);
  block.store(acc, p.out[0], static_cast<int>(p.depths[1]));
}

// A query's lse and delta, by the four lanes that hold its row. It also saves them for the keys.
template <class Config>
__device__ __forceinline__ float2 find_statistics(const TileAttentionParams& p, int64_t item) {
  using T = typename Config::T;
  using Vector = kernel::cuda::Unrolled<Config::Tile::kVector>;
  const float lse = item >= 0 ? p.lse[item] * kLog2E : 0;
  float delta = 0;
#pragma unroll
  for (int done = 0; done < Config::kWidth; done += 4 * Vector::kLanes) {
    if (const int column = done + thread_in_group() * Vector::kLanes;
        item >= 0 && column < p.depths[1]) {
      const auto load = [&](const void* heads) {
        return Vector::template load<float>(static_cast<const T*>(heads) +
                                            (item * p.depths[1] + column));
      };
      for (const float product : (load(p.result) * load(p.own[1])).lane) {
        delta += product;
      }
    }
  }
  const float2 both{lse, kernel::cuda::warp_sum<1, 4>(delta)};
  if (item >= 0 && thread_in_group() == 0) {
    reinterpret_cast<float2*>(p.statistics)[item] = both;
  }
  return both;
}

// For the keys, the scores and their slopes are transposed.
template <class Config>
__device__ __forceinline__ void differentiate(const TileAttentionParams& p, Block<Config>& block) {
  using Tile = typename Config::Tile;
  constexpr bool kOwnsKeys = Config::kPass == TilePass::kKeys;
  float2 statistics[2]{};
  float biases[2]{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (!kOwnsKeys) {
      statistics[half] = find_statistics<Config>(p, block.own_item(half));
    } else if (block.own_ring(half) < p.tiles.own.rows) {
      biases[half] = p.tiles.own_biases[block.own_ring(half)];
    }
  }
  block.wait();
  const auto own = block.resident(0);
  const auto own_values = block.resident(1);
  const float scale = p.scale * kLog2E;
  AccTile<Config::kWidth> gradient{};
  AccTile<Config::kWidth> values_gradient{};  // NOLINT(misc-const-correctness): the keys add to it
  block.stream([&](typename Config::Stage& stage, uint32_t mask) {
    Scores shares;
    Scores slopes;
    Gemm::nt(shares, own, Tile{stage.tiles[0]});
    Gemm::nt(slopes, own_values, Tile{stage.tiles[1]});
    Scores::for_each_index([&](AccIndex i) {
      const float2 of_query = kOwnsKeys ? stage.statistics[i.column()] : statistics[i.half()];
      const float bias = kOwnsKeys ? biases[i.half()] : stage.rules.biases[i.column()];
      const float share = exp2_approx(fmaf(shares[i], scale, bias) - of_query.x);
      shares[i] = counts(mask, i) ? share : 0;
      slopes[i] = counts(mask, i) ? share * (slopes[i] - of_query.y) : 0;
    });
    if constexpr (kOwnsKeys) {
      Gemm::nn(values_gradient, shares, Tile{stage.tiles[1]}, block.first_column());
    }
    Gemm::nn(gradient, slopes, Tile{stage.tiles[0]}, block.first_column());
  });
  gradient.scale_rows({p.scale, p.scale});
  block.store(gradient, p.out[0], static_cast<int>(p.depths[0]));
  if constexpr (kOwnsKeys) {
    block.store(values_gradient, p.out[1], static_cast<int>(p.depths[1]));
  }
}

template <class Config>
__global__ void __launch_bounds__(kTileThreads, Config::kBlocksPerSm)
    tile_attention(const __grid_constant__ TileAttentionParams p) {
  Block<Config> block(p);
  if constexpr (Config::kPass == TilePass::kForward) {
    attend(p, block);
  } else {
    differentiate(p, block);
  }
}

}  // namespace offgrid::sphere::tiled
