#include "attention/core/cuda/splits.h"
#include "attention/core/patterns/visit.h"
#include "core/kernel/arithmetic.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using kernel::kVec4;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kShortestPiece = 16;  // steps

// A warp owns a work tile.
__global__ void count_steps(const __grid_constant__ DkvParams params,
                            const __grid_constant__ Tiling tiling, KeyPieces plan) {
  if (const int64_t work = thread_in_grid() / kWarpSize; work < tiling.work_tiles()) {
    visit_iterator(params, tiling, static_cast<int>(work), [&](const auto& iterator) {
      if (lane_id() == 0) {
        plan.steps[work] = iterator.steps();
        atomicAdd(&plan.totals->steps, iterator.steps());
      }
    });
  }
}

// A thread owns a work tile. Which slots it gets may vary, but not where its pieces are cut.
__global__ void cut_long_tiles(KeyPieces plan, int64_t work_tiles, int even_pieces) {
  const int64_t work = thread_in_grid();
  const auto longest = kernel::max<int64_t>(
      kernel::ceil_div<int64_t>(static_cast<int64_t>(plan.totals->steps), even_pieces),
      kShortestPiece);
  if (work < work_tiles && plan.steps[work] > longest) {
    const auto pieces = static_cast<int>(kernel::ceil_div<int64_t>(plan.steps[work], longest));
    const int first = atomicAdd(&plan.totals->slots, pieces);
    for (int piece = 0; piece < pieces; ++piece) {
      plan.pieces[first + piece] = {static_cast<int>(work), piece, pieces};
    }
    plan.steps[work] = -1;
  }
}

// A warp owns one row of a tile's first slot.
template <class T>
__global__ void add_pieces(const __grid_constant__ DkvParams params,
                           const __grid_constant__ Tiling tiling, KeyPieces plan) {
  const int64_t index = thread_in_grid() / kWarpSize;
  const int64_t slot = index / tiling.rows;
  if (slot >= plan.totals->slots || plan.pieces[slot].piece > 0) {
    return;
  }
  Token key{};
  int sample = 0;
  visit_iterator(params, tiling, plan.pieces[slot].work, [&](const auto& iterator) {
    key = iterator.resident(static_cast<int>(index % tiling.rows));
    sample = iterator.sample();
  });
  const int width = 2 * plan.width;
  for (int feature = lane_id() * kVec4; key.exists() && feature < width;
       feature += kWarpSize * kVec4) {
    using Vec = Unrolled<kVec4>;
    Vec::Pack<float> sum{};
#pragma unroll 4
    for (int64_t piece = 0; piece < plan.pieces[slot].pieces; ++piece) {
      sum = sum + Vec::load<float>(plan.sums + ((index + piece * tiling.rows) * width + feature));
    }
    const bool is_dk = feature < plan.width;
    if (const int column = feature % plan.width;
        column < (is_dk ? params.head_dim : params.head_dim_v)) {
      Vec::store((is_dk ? params.dk : params.dv).tokens.at<T>(sample, key.head, key.index) + column,
                 sum);
    }
  }
}

}  // namespace

// One wave of blocks. Decoding takes several if pieces stay long, which evens out samples of
// unequal length.
int forward_pieces(const Tiling& tiling, int blocks) {
  constexpr int64_t kShortest = 2;  // steps
  constexpr int64_t kLong = 64;
  constexpr int64_t kMaxWaves = 4;
  constexpr int64_t kMaxPieces = 256;
  const auto waves =
      kernel::clamp<int64_t>(tiling.work_tiles() * tiling.max_steps / (blocks * kLong), 1,
                             tiling.tiles == 1 ? kMaxWaves : 1);
  return static_cast<int>(kernel::clamp<int64_t>(
      kernel::min(waves * blocks / tiling.work_tiles(), tiling.max_steps / kShortest), 1,
      kMaxPieces));
}

ForwardParams with_pieces(const ForwardParams& params, int pieces,
                          const kernel::CudaContext& context) {
  ForwardParams result = params;
  if (pieces > 1) {
    const int64_t rows = params.batch * params.queries.heads * params.queries.length * pieces;
    const int bytes = params.arithmetic.dtype == DType::kFloat ? 4 : 2;
    result.partials = {context.scratch->take<char>(rows * params.head_dim_v * bytes),
                       context.scratch->take<float>(rows)};
  }
  return result;
}

void merge_pieces(const ForwardParams& params, int pieces, const kernel::CudaContext& context) {
  if (pieces > 1) {
    const auto lists =
        static_cast<int>(params.batch * params.queries.heads * params.queries.length);
    run(MergeParams{params.arithmetic.dtype, params.queries, /*group=*/1, /*first_list=*/0, lists,
                    pieces, params.head_dim_v, params.partials, /*entries=*/nullptr, params.out,
                    params.lse},
        context);
  }
}

KeyPieces plan_key_pieces(const DkvParams& params, const Tiling& tiling, int width, int blocks,
                          const kernel::CudaContext& context) {
  const int64_t work_tiles = tiling.work_tiles();
  const bool may_be_uneven = params.pattern == PatternKind::kSortedLists ||
                             params.mask.first_tokens > 0 || params.mask.key_range;
  // Each key adds up its bias's gradient in one place.
  if ((work_tiles >= blocks && !may_be_uneven) || tiling.max_steps <= kShortestPiece ||
      params.key_bias_gradient != nullptr) {
    return {};
  }
  // A tile that is cut has over one even piece's steps, so rounding up less than doubles its
  // pieces.
  const int even_pieces = 2 * blocks;
  const int slots = 2 * even_pieces;
  kernel::Scratch& scratch = *context.scratch;
  const KeyPieces plan{scratch.take<int>(work_tiles),
                       scratch.take<KeyPieces::Totals>(1),
                       scratch.take<KeyPieces::Piece>(slots),
                       scratch.take<float>(int64_t{slots} * tiling.rows * 2 * width),
                       width,
                       slots};
  fill_zero(plan.totals, 1, context);
  launch(count_steps, kernel::ceil_div<int64_t>(work_tiles, kWarps), kThreads, context, params,
         tiling, plan);
  launch(cut_long_tiles, kernel::ceil_div<int64_t>(work_tiles, kThreads), kThreads, context, plan,
         work_tiles, even_pieces);
  return plan;
}

void add_key_pieces(const DkvParams& params, const Tiling& tiling, const KeyPieces& plan,
                    const kernel::CudaContext& context) {
  kernel::visit_floating(params.arithmetic.dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      launch(add_pieces<decltype(element)>, plan.max_slots * tiling.rows / kWarps, kThreads,
             context, params, tiling, plan);
    }
  });
}

}  // namespace offgrid::attention
