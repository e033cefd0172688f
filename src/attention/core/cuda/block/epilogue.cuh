// The epilogue policy: how accumulators become results. `staging` is 16 rows of shared memory that
// the warp has to itself.
#pragma once

#include "attention/core/cuda/block/scores.cuh"

namespace offgrid::attention {

// Adds the work tile's row of `rows`, [batch, heads, tiles, head_dim], to every row of `acc`, whose
// columns are in the order that `Tile` gives them.
template <class Tile, class Acc>
__device__ __forceinline__ void add_row_of_tile(Acc& acc, const void* rows, int head_dim,
                                                const Sequence& resident, const WorkTile& work) {
  if (rows == nullptr) {
    return;
  }
  const float* row = static_cast<const float*>(rows) + work.tile_index(resident) * head_dim;
  acc.for_each_index([&](AccIndex i) {
    if constexpr (Tile::kIsHalf) {
      // Features come in eights, so one test and one load serve a lane's four values.
      if (work.first_feature + i.tile * kVec8 < head_dim) {
        const float2 pair = __ldg(reinterpret_cast<const float2*>(
            row + (work.first_feature + Tile::result_column({i.tile, 0}))));
        acc[i] += i.element % 2 == 0 ? pair.x : pair.y;
      }
    } else {
      const int feature = work.first_feature + Tile::result_column(i);
      acc[i] += feature < head_dim ? __ldg(row + feature) : 0;
    }
  });
}

// Padding gets zeros.
template <class Acc, class Tile>
__device__ __forceinline__ void store_rows(Acc& acc, const Tokens& target, int head_dim,
                                           const Sequence& resident, const WorkTile& work,
                                           const Tile& staging) {
  if (resident.mask != nullptr) {
    const bool is_real[]{resident.is_real(work.sample, work.token_of_lane(0)),
                         resident.is_real(work.sample, work.token_of_lane(1))};
    acc.for_each_index([&](AccIndex i) { acc[i] = is_real[i.half()] ? acc[i] : 0; });
  }
  staging.store(acc,
                target.at<typename Tile::T>(work.sample, work.head, work.first_of_warp()) +
                    work.first_feature,
                target.token_stride, head_dim - work.first_feature,
                resident.length - work.first_of_warp());
}

template <class Acc, class Tile>
__device__ __forceinline__ void store_output(Acc& acc_o, const OnlineSoftmax& softmax,
                                             const ForwardParams& params, const WorkTile& work,
                                             const Tile& staging) {
  const Sequence& queries = params.queries;
  softmax.finish(acc_o, [&](int half, float lse) {
    if (const int query = work.token_of_lane(half); query < queries.length) {
      *params.lse_of<float>(work.sample, work.head, query, -1) =
          queries.is_real(work.sample, query) ? lse : -kInfinity;
    }
  });
  store_rows(acc_o, params.out, params.head_dim_v, queries, work, staging);
}

// gradient = factor acc + its addend.
template <class Acc, class Tile>
__device__ __forceinline__ void store_gradient(Acc& acc, float factor, const Gradient& gradient,
                                               int head_dim, const Sequence& resident,
                                               const WorkTile& work, const Tile& staging) {
  acc.scale_rows({factor, factor});
  add_row_of_tile<Tile>(acc, gradient.addend, head_dim, resident, work);
  store_rows(acc, gradient.tokens, head_dim, resident, work, staging);
}

}  // namespace offgrid::attention
