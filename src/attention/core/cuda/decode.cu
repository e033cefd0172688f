// Attention for few queries, which only streams the keys and values. As in FlashDecoding (Dao et
// al., 2023), the keys are cut into pieces, whose results a second kernel joins.
//
// A block is one warp, and owns one piece of up to 16 rows: the heads and queries that share a key
// head, or a list. It multiplies one step of 32 keys while the next is on its way.
#include "attention/core/cuda/head_dims.h"
#include "attention/core/cuda/launchers.h"
#include "attention/core/cuda/pair_scores.cuh"
#include "attention/core/cuda/splits.h"
#include "attention/core/patterns/visit.h"
#include "core/kernel/cuda/tile_gemm.cuh"

namespace offgrid::attention {
namespace {

template <class Mma, int kHeadDim>
struct DecodeStorage {
  using Tile = SmemTile<Mma, kHeadDim>;
  using T = typename Tile::T;
  // The queries then pass through the second stage.
  static constexpr bool kInRegisters = Tile::kIsHalf && kHeadDim <= 128;
  static constexpr int kBytes = (4 * kTile + (kInRegisters ? 0 : kMmaM)) * Tile::kPitch * sizeof(T);

  static __device__ __forceinline__ Tile streamed(int stage, int operand) {
    return Tile{dynamic_shared<T>()}.from((2 * stage + operand) * kTile);
  }
  static __device__ __forceinline__ Tile queries() { return streamed(kInRegisters ? 1 : 2, 0); }
};

// What a lane keeps of a step from when it is asked for until it is multiplied.
struct PendingStep {
  bool exists;
  Token first_column;
  uint32_t visible[2];
};

template <class Storage, class Iterator>
__device__ __forceinline__ PendingStep request_step(const ForwardParams& params, Iterator& iterator,
                                                    const typename Iterator::Row (&rows)[2],
                                                    int stage) {
  using T = typename Storage::T;
  PendingStep step{iterator.next(), {}, {}};
  if (step.exists) {
    const Token key = iterator.streamed(lane_id());
    const bool is_real = key.exists() && params.keys.is_real(iterator.sample(), key.index);
    const auto features = [&](const Tokens& operand) {
      return is_real ? operand.at<const T>(iterator.sample(), key.head, key.index) : nullptr;
    };
    Storage::streamed(stage, 0).template gather<kTile>(features(params.k), params.head_dim);
    Storage::streamed(stage, 1).template gather<kTile>(features(params.v), params.head_dim_v);
    const uint32_t real = ballot(is_real);
    step.first_column = {iterator.corner().inner, key.head};
    step.visible[0] = real & iterator.visible(rows[0], 0);
    step.visible[1] = real & iterator.visible(rows[1], 0);
  }
  cp_async_commit();
  return step;
}

template <class Mma, int kHeadDim, class Iterator>
__device__ __forceinline__ void decode(const ForwardParams& params, Iterator& iterator, int piece,
                                       int pieces) {
  using Storage = DecodeStorage<Mma, kHeadDim>;
  using Tile = typename Storage::Tile;
  using T = typename Tile::T;
  const int sample = iterator.sample();
  const Interval steps = steps_of_piece(iterator.steps(), piece, pieces);
  iterator.seek(steps.is_empty() ? 0 : steps.begin, steps.size());
  const typename Iterator::Row rows[]{iterator.resident(group_id()),
                                      iterator.resident(group_id() + 8)};
  const Token own = iterator.resident(Tile::template gathered_row<kMmaM>());
  const auto partial_of = [&](Token query) {
    return pieces > 1 ? partial_of_piece(params, sample, query.head, query.index, piece, pieces)
                      : -1;
  };

  Storage::queries().template gather<kMmaM>(
      own.exists() ? params.q.at<const T>(sample, own.head, own.index) : nullptr, params.head_dim);
  cp_async_commit();
  PendingStep step = request_step<Storage>(params, iterator, rows, 0);
  const auto sink = [&](int half) {
    return piece == 0 ? params.score_mod.sink<float>(rows[half].head) : -kInfinity;
  };
  OnlineSoftmax softmax({sink(0), sink(1)});
  AccTile<kHeadDim> acc_o{};
  cp_async_wait<1>();
  __syncwarp();
  const std::conditional_t<Storage::kInRegisters, RegisterTile<Tile>, Tile> q(Storage::queries());

  for (int stage = 0; step.exists; stage ^= 1) {
    __syncwarp();  // all lanes have left the other stage
    const PendingStep next = request_step<Storage>(params, iterator, rows, stage ^ 1);
    cp_async_wait<1>();
    __syncwarp();

    // S = scale Q K^T
    AccTile<kTile> s;
    MmaSyncGemm::nt(s, q, Storage::streamed(stage, 0));
    if (params.score_mod.only_scales()) {
      s.for_each_index([&](AccIndex i) { s[i] = params.score_mod.score(s[i], kLog2OfE); });
    } else {
      const Pairs<ForwardParams, kTile> pairs{
          params, sample, iterator.document(), {rows[0], rows[1]}, step.first_column};
      pairs.for_each_score(s, [&](AccIndex i, float score, float /*derivative*/) { s[i] = score; });
    }
    PairMask<kTile>([&](int half, int /*word*/) { return step.visible[half]; }).apply(s);

    // O += exp(S - row_max) V
    s = softmax.step(s, 1, [&](const float (&factors)[2]) { acc_o.scale_rows(factors); });
    MmaSyncGemm::nn(acc_o, s, Storage::streamed(stage, 1), 0);
    step = next;
  }

  softmax.finish(acc_o, [&](int half, float lse) {
    if (const Token query = rows[half]; query.exists()) {
      *params.lse_of<float>(sample, query.head, query.index, partial_of(query)) = lse;
    }
  });
  T* features = pieces > 1 ? static_cast<T*>(params.partials.rows) +
                                 int64_t{partial_of(own)} * params.head_dim_v
                           : params.out.at<T>(sample, own.head, own.index);
  Storage::streamed(0, 0).scatter(acc_o, own.exists() ? features : nullptr, params.head_dim_v);
}

template <class Mma, int kHeadDim, unsigned kPattern>
__global__ void __launch_bounds__(kWarpSize)
    attention_decode(const __grid_constant__ ForwardParams params,
                     const __grid_constant__ Tiling tiling, int pieces) {
  // Tiles that read the same piece are neighbours, so that they share it in the L2 cache.
  const auto tiles = static_cast<unsigned>(tiling.work_tiles());
  std::conditional_t<kPattern == kLists, ListIterator, RangeIterator<false>> iterator(
      params, tiling, static_cast<int>(blockIdx.x % tiles));
  decode<Mma, kHeadDim>(params, iterator, static_cast<int>(blockIdx.x / tiles), pieces);
}

template <class Mma, class Sizes>
bool launch_decode(Sizes head_dims, const ForwardParams& params,
                   const kernel::CudaContext& context) {
  return visit_head_dim(head_dims, params, [&](auto head_dim) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    const auto entry = params.pattern == PatternKind::kLists
                           ? attention_decode<Mma, kHeadDim, kLists>
                           : attention_decode<Mma, kHeadDim, kRanges>;
    const BlockShape shape{kWarpSize, DecodeStorage<Mma, kHeadDim>::kBytes, /*cluster=*/1,
                           /*static_bytes=*/0};
    const Tiling tiling = make_tiling(params, Pass::kForward, kMmaM, kTile);
    const int pieces = forward_pieces(tiling, resident_blocks(entry, shape, context));
    const ForwardParams in_pieces = with_pieces(params, pieces, context);
    launch(entry, tiling.work_tiles() * pieces, shape, context, in_pieces, tiling, pieces);
    merge_pieces(in_pieces, pieces, context);
    return true;
  });
}

}  // namespace

bool run_decode(const ForwardParams& params, const kernel::CudaContext& context) {
  // More rows would read the keys more often than the L2 cache can hide.
  constexpr int64_t kMaxRows = 2 * kMmaM;
  const bool has_few_queries = params.pattern == PatternKind::kRanges &&
                               int64_t{params.queries.length} * params.group_size() <= kMaxRows &&
                               !params.documents.are_packed() && !params.dropout.is_on();
  if (!has_few_queries && params.pattern != PatternKind::kLists) {
    return false;
  }
  switch (params.arithmetic.dtype) {
    case DType::kHalf:
      return launch_decode<MmaHalf<kernel::Half>>(HeadDims<64, 128, 256>{}, params, context);
    case DType::kBFloat16:
      return launch_decode<MmaHalf<kernel::BFloat16>>(HeadDims<64, 128, 256>{}, params, context);
    case DType::kFloat:
      return launch_decode<MmaTf32<true>>(HeadDims<64, 128>{}, params, context);
    default:
      return false;
  }
}

}  // namespace offgrid::attention
