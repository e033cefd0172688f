// MRA-2's attention between the block means, without its table. It has the three passes of
// FlashAttention 2 (Dao, 2023), in which a token is a mean and the selected pairs are masked. A
// warp owns 16 resident tokens, and all of the other side stream past its block, 32 to a step.
//
// Every factor is split into a high and a low bfloat16, and a b becomes a_low b_high + a_high b_low
// + a_high b_high. That keeps 16 bits of each term, at twice the rate of 3xTF32. It suits results
// in bfloat16; with large logits, float16 would show the error.
#include <cstdint>
#include <type_traits>

#include "attention/core/cuda/softmax.cuh"
#include "attention/mra/kernels.h"
#include "core/kernel/cuda/smem_tile.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using Element = kernel::BFloat16;
using Mma = MmaHalf<Element>;
using Scores = AccTile<kTile>;

// A side's operands are the keys and values, or the queries and dO.
constexpr int kKeys = 0;
constexpr int kQueries = 1;

// What the passes read. Padding makes whole blocks, so they test no bounds.
struct SplitOperands {
  int padded_tiles;
  Element* rows;  // [sides, 2, matrices, padded_tiles, high and low, width]
  // [sides, matrices, padded_tiles]. P = exp(S - a query's lse - a key's lse), where the second is
  // -ln(tokens). Either is infinite for a token that takes no part.
  Statistics<float>* statistics;
};

// Two neighbours to a word.
template <int kWords>
struct HighAndLow {
  Lanes<uint32_t, kWords> high;
  Lanes<uint32_t, kWords> low;

  __device__ __forceinline__ void set(int word, float even, float odd) {
    high.lane[word] = round_pair<Element>(even, odd);
    low.lane[word] = round_pair<Element>(even - __uint_as_float(high.lane[word] << 16U),
                                         odd - __uint_as_float(high.lane[word] & 0xffff0000U));
  }
};

__device__ __forceinline__ Statistics<float> statistics_of(const CoarseAttentionParams& p, int side,
                                                           int64_t tile) {
  if (side == kKeys) {
    return {-logf(static_cast<float>(p.counts[tile])), 0};
  }
  if (p.grads == nullptr) {
    return {p.counts[tile] > 0 ? 0 : kInfinity, 0};
  }
  return {p.lse[tile] == -kInfinity ? kInfinity : p.lse[tile], p.delta_sums[tile]};
}

// A thread owns 8 features of a row. The grid holds whole rows.
template <int kWidth>
__global__ void split_means(const __grid_constant__ CoarseAttentionParams p, SplitOperands split) {
  const int64_t row = thread_in_grid() / (kWidth / kVec8);
  const int feature = thread_in_block() % (kWidth / kVec8) * kVec8;
  const int64_t all_rows = p.matrices * split.padded_tiles;
  const auto tensor = static_cast<int>(row / all_rows);  // k, v, q or dO
  const int64_t place = row % all_rows % split.padded_tiles;
  const int64_t tile = row % all_rows / split.padded_tiles * p.tiles + place;
  Lanes<float, kVec8> values{};
  if (place < p.tiles && feature < p.features) {
    const float* source =
        tensor == 3 ? p.grad_sums : p.means + (tensor + 1) % 3 * p.matrices * p.tiles * p.features;
    values = *reinterpret_cast<const Lanes<float, kVec8>*>(source + (tile * p.features + feature));
  }
  HighAndLow<kVec4> parts;
#pragma unroll
  for (int word = 0; word < kVec4; ++word) {
    parts.set(word, values.lane[2 * word], values.lane[2 * word + 1]);
  }
  Element* target = split.rows + (row * 2 * kWidth + feature);
  *reinterpret_cast<uint4*>(target) = bit_cast<uint4>(parts.high);
  *reinterpret_cast<uint4*>(target + kWidth) = bit_cast<uint4>(parts.low);
  if (feature == 0 && tensor % 2 == 0) {
    split.statistics[tensor / 2 * all_rows + row % all_rows] =
        place < p.tiles ? statistics_of(p, tensor / 2, tile) : Statistics<float>{kInfinity, 0};
  }
}

// acc[first to first + 3] += a b
__device__ __forceinline__ void add_products(Float4* acc, const HighAndLow<kVec4>& a,
                                             const Mma::FragB (&high)[kFragsB],
                                             const Mma::FragB (&low)[kFragsB]) {
  const auto acc_at = [&](int, int n) -> Float4& { return acc[n]; };
  warp_gemm<Mma, 1>({a.low}, high, acc_at);
  warp_gemm<Mma, 1>({a.high}, low, acc_at);
  warp_gemm<Mma, 1>({a.high}, high, acc_at);
}

// a b^T
template <class A, class Tile>
__device__ __forceinline__ Scores gemm_nt(const A& a, const Tile& b) {
  constexpr int kSteps = Tile::kColumns / 2 / kMmaK;
  Scores acc{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Mma::FragB high[kFragsB];
    Mma::FragB low[kFragsB];
    b.frags_b_transposed(step, high);
    b.frags_b_transposed(kSteps + step, low);
    add_products(acc.tiles, {a.frag_a(step), a.frag_a(kSteps + step)}, high, low);
  }
  return acc;
}

// acc += a b
template <int kWidth, class Tile>
__device__ __forceinline__ void gemm_nn(AccTile<kWidth>& acc, const Scores& a, const Tile& b) {
#pragma unroll
  for (int step = 0; step < kTile / kMmaK; ++step) {
    HighAndLow<kVec4> parts;
#pragma unroll
    for (int word = 0; word < kVec4; ++word) {
      const Float4& values = a.tiles[2 * step + word / 2];
      parts.set(word, values.lane[word % 2 * 2], values.lane[word % 2 * 2 + 1]);
    }
#pragma unroll
    for (int column = 0; column < kWidth; column += kFragsB * kMmaN) {
      Mma::FragB high[kFragsB];
      Mma::FragB low[kFragsB];
      b.frags_b(step, column, high);
      b.frags_b(step, kWidth + column, low);
      add_products(acc.tiles + column / kMmaN, parts, high, low);
    }
  }
}

// A block's share of a pass. Shared memory holds two stages, each with a tile of both streamed
// operands and their statistics. The resident tokens follow, or lie over the second stage if they
// move into registers.
template <Pass kPass, int kWidth>
class MeansBlock {
  using Tile = SmemTile<Mma, 2 * kWidth>;
  static constexpr int kResidentSide = kPass == Pass::kDkv ? kKeys : kQueries;
  static constexpr int kResidentOperands = kPass == Pass::kForward ? 1 : 2;
  static constexpr bool kInRegisters = kResidentOperands * kWidth <= 128;
  static constexpr int kRowBytes = Tile::kPitch * sizeof(Element);
  static constexpr int kStageBytes = kTile * (2 * kRowBytes + sizeof(Statistics<float>));
  static constexpr int kResidentOffset = (kInRegisters ? 1 : 2) * kStageBytes;

 public:
  // Shared memory has room for only one block of a wide head, so that takes twice the warps.
  static constexpr int kRows = kWidth;
  static constexpr int kThreads = kRows / kMmaM * kWarpSize;
  static constexpr int kSharedBytes =
      kernel::max(2 * kStageBytes, kResidentOffset + kResidentOperands * kRows * kRowBytes);

  __device__ __forceinline__ MeansBlock(const CoarseAttentionParams& p, const SplitOperands& split)
      : p_(p),
        split_(split),
        matrix_(blockIdx.x / (split.padded_tiles / kRows)),
        first_row_(static_cast<int>(blockIdx.x % (split.padded_tiles / kRows)) * kRows +
                   warp_id() * kMmaM) {
#pragma unroll
    for (int operand = 0; operand < kResidentOperands; ++operand) {
      load_rows(resident_tile(operand), kResidentSide, operand, first_row_);
    }
    load_step(0);
    cp_async_wait_block();
  }

  [[nodiscard]] __device__ __forceinline__ auto resident(int operand) const {
    return std::conditional_t<kInRegisters, RegisterTile<Tile>, Tile>(resident_tile(operand));
  }

  // The place of one of the lane's two rows in [matrices, tiles], or -1 for padding.
  [[nodiscard]] __device__ __forceinline__ int64_t tile_of_lane(int half) const {
    return row_of_lane(half) < p_.tiles ? matrix_ * p_.tiles + row_of_lane(half) : -1;
  }

  // Calls body(exponents, delta, operand 0, operand 1) for each step. exponents(S / scale) gives
  // log2(P), and delta(index) a pair's delta.
  template <class Body>
  __device__ __forceinline__ void for_each_step(const Body& body) const {
    Statistics<float> rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = *statistics_at(kResidentSide, row_of_lane(half));
      rows[half].lse *= kLog2OfE;
    }
    const float unit = p_.scale * kLog2OfE;
    const auto steps = static_cast<int>(tiles_in(p_.tiles));
    uint32_t next_word = load_word(0);
    for (int step = 0; step < steps; ++step) {
      cp_async_wait_block();
      const uint32_t word = kResidentSide == kKeys ? warp_transpose(next_word) : next_word;
      if (step + 1 < steps) {
        load_step(step + 1);
        next_word = load_word(step + 1);
      }
      const Statistics<float>* columns = staged_statistics(step);
      const auto exponents = [&](const Scores& s) {
        // The lane's first column comes to bit 0, so each test below is of a constant bit.
        const auto selected_in = [&](int half) {
          return __shfl_sync(kWholeWarp, word, row_of_lane(half) % kWarpSize) >>
                 AccIndex{0, 0}.column();
        };
        const uint32_t selected[]{selected_in(0), selected_in(1)};
        return Scores::generate([&](AccIndex i) {
          const float exponent = s[i] * unit - rows[i.half()].lse - of_column(columns, i).lse;
          return (selected[i.half()] >> (i.tile * kMmaN + i.element % 2) & 1U) != 0 ? -kInfinity
                                                                                    : exponent;
        });
      };
      const auto delta = [&](AccIndex i) {
        return kResidentSide == kKeys ? of_column(columns, i).delta : rows[i.half()].delta;
      };
      body(exponents, delta, streamed_tile(step, 0), streamed_tile(step, 1));
    }
  }

  // To the lane's rows of `target`, [matrices, tiles, features].
  __device__ __forceinline__ void store(const AccTile<kWidth>& acc, float* target) const {
    acc.for_each_index([&](AccIndex i) {
      if (const int64_t tile = tile_of_lane(i.half());
          i.element % 2 == 0 && tile >= 0 && i.column() < p_.features) {
        *reinterpret_cast<float2*>(target + (tile * p_.features + i.column())) = {
            acc[i], acc[{i.tile, i.element + 1}]};
      }
    });
  }

  // Each of a tile's tokens gets an equal share of its mean's gradient.
  __device__ __forceinline__ void store_gradient(AccTile<kWidth>& acc, float factor,
                                                 int tensor) const {
    const auto share = [&](int half) {
      const int tokens = tile_of_lane(half) >= 0 ? p_.counts[tile_of_lane(half)] : 0;
      return factor / static_cast<float>(kernel::max(tokens, 1));
    };
    acc.scale_rows({share(0), share(1)});
    store(acc, p_.grads + tensor * p_.matrices * p_.tiles * p_.features);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int row_of_lane(int half) const {
    return first_row_ + group_id() + half * 8;
  }

  static __device__ __forceinline__ Tile tile_at(int offset) {
    return {reinterpret_cast<Element*>(dynamic_shared<char>() + offset)};
  }
  // The warp's 16 rows.
  static __device__ __forceinline__ Tile resident_tile(int operand) {
    return tile_at(kResidentOffset).from(operand * kRows + warp_id() * kMmaM);
  }
  static __device__ __forceinline__ Tile streamed_tile(int step, int operand) {
    return tile_at(step % 2 * kStageBytes).from(operand * kTile);
  }
  static __device__ __forceinline__ const Statistics<float>* staged_statistics(int step) {
    return reinterpret_cast<const Statistics<float>*>(streamed_tile(step, 2).data);
  }

  [[nodiscard]] __device__ __forceinline__ const Statistics<float>* statistics_at(int side,
                                                                                  int row) const {
    return split_.statistics + ((side * p_.matrices + matrix_) * split_.padded_tiles + row);
  }

  __device__ __forceinline__ void load_rows(const Tile& target, int side, int operand,
                                            int first) const {
    const int64_t matrix = (2 * side + operand) * p_.matrices + matrix_;
    target.load(split_.rows + (matrix * split_.padded_tiles + first) * Tile::kColumns,
                Tile::kColumns, Tile::kColumns, ~0U);
  }

  // Four warps take half a tile of either operand.
  __device__ __forceinline__ void load_step(int step) const {
    if (const int row = warp_id() / 2 * kMmaM; row < kTile) {
      load_rows(streamed_tile(step, warp_id() % 2).from(row), 1 - kResidentSide, warp_id() % 2,
                step * kTile + row);
    }
    if (thread_in_block() < kTile / 2) {
      cp_async(shared_address(staged_statistics(step) + 2 * thread_in_block()),
               statistics_at(1 - kResidentSide, step * kTile + 2 * thread_in_block()));
    }
    cp_async_commit();
  }

  // Of the 32 x 32 bits that hold the warp's pairs, those of one query.
  [[nodiscard]] __device__ __forceinline__ uint32_t load_word(int step) const {
    const int own = first_row_ / kWordBits;
    const int query = (kResidentSide == kKeys ? step : own) * kWordBits + lane_id();
    const int word = kResidentSide == kKeys ? own : step;
    const int64_t words = words_for(p_.tiles);
    return query < p_.tiles && word < words
               ? __ldg(p_.bits + ((matrix_ * p_.tiles + query) * words + word))
               : 0;
  }

  const CoarseAttentionParams& p_;
  const SplitOperands& split_;
  int64_t matrix_;
  int first_row_;  // of the warp
};

template <int kWidth>
__device__ __forceinline__ void mainloop(const CoarseAttentionParams& p,
                                         const MeansBlock<Pass::kForward, kWidth>& block) {
  OnlineSoftmax softmax({-kInfinity, -kInfinity});
  AccTile<kWidth> acc_o{};
  const auto q = block.resident(0);
  block.for_each_step([&](const auto& exponents, const auto&, const auto& k, const auto& v) {
    const Scores weights = softmax.step(
        exponents(gemm_nt(q, k)), 1, [&](const float (&factors)[2]) { acc_o.scale_rows(factors); });
    gemm_nn(acc_o, weights, v);
  });
  softmax.finish(acc_o, [&](int half, float lse) {
    if (block.tile_of_lane(half) >= 0) {
      p.lse[block.tile_of_lane(half)] = lse;
    }
  });
  block.store(acc_o, p.out);
}

// The keys' pass has the transposes of S, P, dP and dS, and adds up dV too.
template <Pass kPass, int kWidth>
__device__ __forceinline__ void mainloop(const CoarseAttentionParams& p,
                                         const MeansBlock<kPass, kWidth>& block) {
  constexpr bool kIsDkv = kPass == Pass::kDkv;
  AccTile<kWidth> acc_dq_or_dk{};
  [[maybe_unused]] AccTile<kWidth> acc_dv{};  // NOLINT(misc-const-correctness): one pass adds
  const auto q_or_k = block.resident(0);
  const auto dout_or_v = block.resident(1);
  block.for_each_step([&](const auto& exponents, const auto& delta, const auto& k_or_q,
                          const auto& v_or_dout) {
    const Scores log_p = exponents(gemm_nt(q_or_k, k_or_q));
    const Scores dp = gemm_nt(dout_or_v, v_or_dout);
    const auto weights = Scores::generate([&](AccIndex i) { return exp2_approx(log_p[i]); });
    if constexpr (kIsDkv) {
      gemm_nn(acc_dv, weights, v_or_dout);
    }
    const auto ds = Scores::generate([&](AccIndex i) { return weights[i] * (dp[i] - delta(i)); });
    gemm_nn(acc_dq_or_dk, ds, k_or_q);
  });
  block.store_gradient(acc_dq_or_dk, p.scale, kIsDkv ? 1 : 0);
  if constexpr (kIsDkv) {
    block.store_gradient(acc_dv, 1, 2);
  }
}

template <Pass kPass, int kWidth>
__global__ void __launch_bounds__(MeansBlock<kPass, kWidth>::kThreads)
    coarse_attention(const __grid_constant__ CoarseAttentionParams p,
                     const __grid_constant__ SplitOperands split) {
  mainloop(p, MeansBlock<kPass, kWidth>(p, split));
}

template <Pass kPass, int kWidth>
void launch_pass(const CoarseAttentionParams& p, const SplitOperands& split,
                 const kernel::CudaContext& context) {
  using Block = MeansBlock<kPass, kWidth>;
  launch(coarse_attention<kPass, kWidth>, p.matrices * split.padded_tiles / Block::kRows,
         BlockShape{Block::kThreads, Block::kSharedBytes}, context, p, split);
}

template <int kWidth>
void launch_passes(const CoarseAttentionParams& p, const kernel::CudaContext& context) {
  constexpr int kRows = MeansBlock<Pass::kForward, kWidth>::kRows;
  constexpr int kThreads = 256;
  static_assert(kRows * kWidth / kVec8 % kThreads == 0);
  const int padded_tiles = kernel::ceil_div(p.tiles, kRows) * kRows;
  const int64_t rows = p.matrices * padded_tiles;
  const int tensors = p.grads == nullptr ? 3 : 4;
  const SplitOperands split{padded_tiles,
                            context.scratch->take<Element>(tensors * rows * 2 * kWidth),
                            context.scratch->take<Statistics<float>>(2 * rows)};
  launch(split_means<kWidth>, tensors * rows * kWidth / kVec8 / kThreads, kThreads, context, p,
         split);
  if (p.grads == nullptr) {
    launch_pass<Pass::kForward, kWidth>(p, split, context);
  } else {
    launch_pass<Pass::kDq, kWidth>(p, split, context);
    launch_pass<Pass::kDkv, kWidth>(p, split, context);
  }
}

constexpr int kNarrow = 64;

}  // namespace

bool has_room_for_coarse_attention(int features) {
  return features <= kNarrow ||
         MeansBlock<Pass::kDkv, kMaxFusedFeatures>::kSharedBytes <= device_limits().shared_bytes;
}

void run(const CoarseAttentionParams& params, const kernel::CudaContext& context) {
  (params.features <= kNarrow ? launch_passes<kNarrow> : launch_passes<kMaxFusedFeatures>)(params,
                                                                                           context);
}

}  // namespace offgrid::attention
