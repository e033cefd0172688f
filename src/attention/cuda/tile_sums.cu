// The small sums around fused attention. A warp owns one tile: 8 lanes read a token's features in
// octets, and so the warp reads 4 tokens at a time.
#include <cstdint>

#include "attention/kernels.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using Octets = Unrolled<kOctet>;

constexpr int kWarps = 4;
constexpr int kTokenLanes = 8;
constexpr int kRounds = kTile * kTokenLanes / kWarpSize;

// The last tiles go first. The cache then holds what the fused kernel before left at its end, and
// is left with what the next one starts on.
struct Place {
  __device__ Place(int heads, int length, unsigned blocks_per_tile = 1) {
    const auto tiles = static_cast<unsigned>(tiles_in(length));
    tile = (gridDim.x - 1 - blockIdx.x) / blocks_per_tile * kWarps + warp_id();
    sample = tile / tiles / heads;
    head = tile / tiles % heads;
    first_token = static_cast<int>(tile % tiles * kTile);
  }

  // Within the tile.
  static __device__ __forceinline__ int token(int round) {
    return round * (kWarpSize / kTokenLanes) + lane_id() / kTokenLanes;
  }
  static __device__ __forceinline__ int first_feature() { return lane_id() % kTokenLanes * kOctet; }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Octets::Raw<T> fetch(const Tokens& tokens, int round,
                                                                int feature, uint32_t real) const {
    return (real >> token(round) & 1U) != 0
               ? Octets::fetch(tokens.at<const T>(sample, head, first_token + token(round)) +
                               feature)
               : Octets::Raw<T>{};
  }

  unsigned tile;
  unsigned sample;
  unsigned head;
  int first_token;
};

// Lane i has the weight of token i.
template <class T, class A>
__device__ __forceinline__ void sum_tokens(const Place& place, const Tokens& tokens, int features,
                                           uint32_t real, A weight, A divisor, A* sums) {
  for (int first = 0; first < features; first += kTokenLanes * kOctet) {
    const int feature = first + Place::first_feature();
    Octets::Raw<T> raw[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      raw[round] = place.fetch<T>(tokens, round, feature, feature < features ? real : 0);
    }
    Lanes<A, kOctet> sum{};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      sum = sum + Octets::splat(__shfl_sync(kWholeWarp, weight, Place::token(round))) *
                      Octets::widen<A, T>(raw[round]);
    }
    sum = Octets::each(sum, [&](A part) { return warp_sum<kTokenLanes>(part) / divisor; });
    if (lane_id() < kTokenLanes && feature < features) {
      *reinterpret_cast<Lanes<A, kOctet>*>(sums + feature) = sum;
    }
  }
}

template <class T>
__device__ __forceinline__ void write_statistics(const StatisticsParams& p, const Place& place) {
  using A = kernel::Accumulator<T>;
  const uint32_t real = ballot(place.first_token + lane_id() < p.length);
  A products[kRounds]{};
  for (int feature = Place::first_feature(); feature < p.features;
       feature += kTokenLanes * kOctet) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto terms = Octets::widen<A, T>(place.fetch<T>(p.output, round, feature, real)) *
                         Octets::widen<A, T>(place.fetch<T>(p.grad_output, round, feature, real));
#pragma unroll
      for (const A term : terms.lane) {
        products[round] += term;
      }
    }
  }
  A product = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const A sum = warp_sum<1, kTokenLanes>(products[round]);
    product = round == lane_id() % kTokenLanes ? sum : product;
  }
  const int token = Place::token(lane_id() % kTokenLanes);
  const int64_t query =
      (int64_t{place.sample} * p.heads + place.head) * p.length + place.first_token + token;
  const A lse =
      (real >> token & 1U) != 0 ? static_cast<const A*>(p.lse)[query] : -kernel::kInfinity<A>;
  Statistics<A> result{kernel::kInfinity<A>, 0};
  if (lse != -kernel::kInfinity<A>) {
    result = {lse,
              product - (p.grad_lse != nullptr ? static_cast<const A*>(p.grad_lse)[query] : 0)};
  }
  static_cast<Statistics<A>*>(p.statistics)[int64_t{place.tile} * kTile + token] = result;
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    gather_statistics(const __grid_constant__ StatisticsParams p) {
  if (const Place place(p.heads, p.length); place.sample < p.batch) {
    write_statistics<T>(p, place);
  }
}

// A block takes one of the tensors.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    pool(const __grid_constant__ PoolParams p, int64_t all_tiles) {
  using A = kernel::Accumulator<T>;
  const Place place(p.side.heads, p.side.length, p.tensors);
  if (place.sample >= p.batch) {
    return;
  }
  const uint32_t real = ballot(p.side.is_real(place.sample, place.first_token + lane_id()));
  const unsigned tensor = blockIdx.x % p.tensors;
  const Tokens& operand = tensor == 0 ? p.side.first : p.side.second;
  sum_tokens<T>(place, tensor == 2 ? p.third : operand, p.features, real, A{1},
                static_cast<A>(kernel::max(__popc(real), 1)),
                static_cast<A*>(p.means) + (tensor * all_tiles + place.tile) * p.features);
  if (tensor == 0 && lane_id() == 0) {
    p.counts[place.tile] = __popc(real);
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sum_coarse_gradient(const __grid_constant__ CoarseGradientParams p) {
  using A = kernel::Accumulator<T>;
  const Place place(p.heads, p.length);
  if (place.sample >= p.batch) {
    return;
  }
  write_statistics<T>(p, place);  // which leaves the gradient in the cache
  __syncwarp();
  const uint32_t real = ballot(p.queries.is_real(place.sample, place.first_token + lane_id()));
  const Statistics<A> query =
      static_cast<const Statistics<A>*>(p.statistics)[int64_t{place.tile} * kTile + lane_id()];
  const A share = exp(static_cast<const A*>(p.coarse_lse)[place.tile] - query.lse);
  sum_tokens<T>(place, p.queries.second, p.features, real, share, A{1},
                static_cast<A*>(p.grad_sums) + int64_t{place.tile} * p.features);
  if (const A sum = warp_sum(share * query.delta); lane_id() == 0) {
    static_cast<A*>(p.delta_sums)[place.tile] = sum;
  }
}

int64_t blocks_for(int64_t tiles) { return kernel::ceil_div<int64_t>(tiles, kWarps); }

}  // namespace

void run(const StatisticsParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(gather_statistics<decltype(element)>,
           blocks_for(params.batch * params.heads * tiles_in(params.length)), kWarps * kWarpSize,
           context, params);
  });
}

void run(const PoolParams& params, const kernel::CudaContext& context) {
  const int64_t tiles = params.batch * params.side.heads * tiles_in(params.side.length);
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(pool<decltype(element)>, params.tensors * blocks_for(tiles), kWarps * kWarpSize, context,
           params, tiles);
  });
}

void run(const CoarseGradientParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(sum_coarse_gradient<decltype(element)>,
           blocks_for(params.batch * params.queries.heads * tiles_in(params.queries.length)),
           kWarps * kWarpSize, context, params);
  });
}

}  // namespace offgrid::attention
