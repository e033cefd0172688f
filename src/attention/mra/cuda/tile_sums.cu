// MRA-2's sums over each tile's tokens, with a warp for each tile as in core/cuda/statistics.cuh.
#include <cstdint>

#include "attention/core/cuda/statistics.cuh"
#include "attention/mra/kernels.h"

namespace offgrid::attention {

namespace {

// Lane i has the weight of token i.
template <class T, class A>
__device__ __forceinline__ void sum_tokens(const WarpTile& place, const Tokens& tokens,
                                           int features, uint32_t real, A weight, A divisor,
                                           A* sums) {
  for (int first = 0; first < features; first += kTokenLanes * kVec8) {
    const int feature = first + WarpTile::first_feature();
    Vec8::Raw<T> raw[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      raw[round] = place.fetch<T>(tokens, round, feature, feature < features ? real : 0);
    }
    Lanes<A, kVec8> sum{};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      sum = sum + Vec8::splat(__shfl_sync(kWholeWarp, weight, WarpTile::token(round))) *
                      Vec8::widen<A, T>(raw[round]);
    }
    sum = Vec8::each(sum, [&](A part) { return warp_sum<kTokenLanes>(part) / divisor; });
    if (lane_id() < kTokenLanes && feature < features) {
      *reinterpret_cast<Lanes<A, kVec8>*>(sums + feature) = sum;
    }
  }
}

// A block takes one of the tensors.
template <class T>
__global__ void __launch_bounds__(kTileWarps* kWarpSize)
    pool(const __grid_constant__ PoolParams p, int64_t all_tiles) {
  using A = kernel::Accumulator<T>;
  const WarpTile place(p.sequence.heads, p.sequence.length, p.tensors);
  if (place.sample >= p.batch) {
    return;
  }
  const uint32_t real = ballot(p.sequence.is_real(place.sample, place.first_token + lane_id()));
  const unsigned tensor = blockIdx.x % p.tensors;
  const Tokens& operand = tensor == 0 ? p.q : p.k;
  sum_tokens<T>(place, tensor == 2 ? p.v : operand, p.features, real, A{1},
                static_cast<A>(kernel::max(__popc(real), 1)),
                static_cast<A*>(p.means) + (tensor * all_tiles + place.tile) * p.features);
  if (tensor == 0 && lane_id() == 0) {
    p.counts[place.tile] = __popc(real);
  }
}

template <class T>
__global__ void __launch_bounds__(kTileWarps* kWarpSize)
    sum_coarse_gradient(const __grid_constant__ CoarseGradientParams p) {
  using A = kernel::Accumulator<T>;
  const WarpTile place(p.heads, p.length);
  if (place.sample >= p.batch) {
    return;
  }
  write_statistics<T>(p, place);  // which leaves the gradient in the cache
  __syncwarp();
  const uint32_t real = ballot(p.queries.is_real(place.sample, place.first_token + lane_id()));
  const Statistics<A> query =
      static_cast<const Statistics<A>*>(p.statistics)[int64_t{place.tile} * kTile + lane_id()];
  const A share = exp(static_cast<const A*>(p.coarse_lse)[place.tile] - query.lse);
  sum_tokens<T>(place, p.dout, p.head_dim_v, real, share, A{1},
                static_cast<A*>(p.grad_sums) + int64_t{place.tile} * p.head_dim_v);
  if (const A sum = warp_sum(share * query.delta); lane_id() == 0) {
    static_cast<A*>(p.delta_sums)[place.tile] = sum;
  }
}

}  // namespace

void run(const PoolParams& params, const kernel::CudaContext& context) {
  const int64_t tiles = params.batch * params.sequence.heads * tiles_in(params.sequence.length);
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(pool<decltype(element)>, params.tensors * blocks_for(tiles), kTileWarps * kWarpSize,
           context, params, tiles);
  });
}

void run(const CoarseGradientParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(sum_coarse_gradient<decltype(element)>,
           blocks_for(params.batch * params.queries.heads * tiles_in(params.queries.length)),
           kTileWarps * kWarpSize, context, params);
  });
}

}  // namespace offgrid::attention
