// LayerNorm in one pass each way. A team of 2^bits lanes owns a row, so that a warp takes several
// short rows at once. A lane owns every 2^bits-th pack of its columns, or single columns if the row
// has no whole number of packs.
#include <algorithm>
#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "norm/kernels.h"

namespace offgrid::norm {
namespace {

using namespace kernel::cuda;
using kernel::kPackLanes;

constexpr int kThreads = 256;
constexpr int kWarpBits = 5;
constexpr int kWarps = kThreads / kWarpSize;

// Of the lanes whose numbers differ in the bits from `low` up to `end`.
__device__ __forceinline__ float sum_over_bits(float value, int low, int end) {
  for (int bit = low; bit < end; ++bit) {
    value += __shfl_xor_sync(kWholeWarp, value, 1 << bit);
  }
  return value;
}

template <int kLanes>
__device__ __forceinline__ float row_mean(const Lanes<float, kLanes>& sums, int bits,
                                          int64_t width) {
  float sum = 0;
#pragma unroll
  for (const float lane : sums.lane) {
    sum += lane;
  }
  return sum_over_bits(sum, 0, bits) / static_cast<float>(width);
}

// A team reads its row three times, the last two from the L1 cache.
template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads)
    layer_norm(const __grid_constant__ LayerNormParams p, int bits) {
  using W = Unrolled<kLanes>;
  using Pack = Lanes<float, kLanes>;
  const bool exists = thread_in_grid() >> bits < p.rows;
  const int64_t row = exists ? thread_in_grid() >> bits : p.rows - 1;
  const int first = (thread_in_block() & ((1 << bits) - 1)) * kLanes;
  const T* x = static_cast<const T*>(p.x.data) + row * p.width;
  const auto mean_of = [&](const auto& term) {
    Pack sums{};
#pragma unroll 2
    for (int64_t column = first; column < p.width; column += kLanes << bits) {
      sums = sums + term(W::template load<float>(x + column));
    }
    return row_mean(sums, bits, p.width);
  };
  for (int64_t column = first; p.residual.data != nullptr && column < p.width;
       column += kLanes << bits) {
    p.residual.prefetch<float>(row * p.width + column);
  }
  // Taken from the first element, the mean of a constant row is exact.
  const Pack origin = W::splat(Unrolled<1>::load<float>(x).lane[0]);
  const Pack mean = origin + W::splat(mean_of([&](Pack values) { return values - origin; }));
  const float factor =
      rsqrtf(mean_of([&](Pack values) { return (values - mean) * (values - mean); }) + p.eps);
#pragma unroll 2
  for (int64_t column = first; exists && column < p.width; column += kLanes << bits) {
    const int64_t at = row * p.width + column;
    const Pack normed = (W::template load<float>(x + column) - mean) * W::splat(factor) *
                            p.weight.load<W, float>(column) +
                        p.bias.load<W, float>(column);
    p.y.store<W, float>(
        at, p.residual.data != nullptr ? normed + p.residual.load<W, float>(at) : normed);
  }
  if (exists && first == 0) {
    p.means[row] = mean.lane[0];
    p.factors[row] = factor;
  }
}

// The backward pass takes only whole packs.
using W = Unrolled<kPackLanes>;
using Pack = W::Pack<float>;

// Called by the whole block. Its teams' sums of the same columns become one row of `parts`.
template <int kPacks>
__device__ __forceinline__ void write_part(const Pack (&sums)[kPacks], int bits, int width,
                                           float* part) {
  __shared__ Pack of_warps[kWarps][kPacks * kWarpSize];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const Pack sum =
        W::each(sums[i], [&](float value) { return sum_over_bits(value, bits, kWarpBits); });
    if (lane_id() < 1 << bits) {
      of_warps[warp_id()][(i << bits) + lane_id()] = sum;
    }
  }
  __syncthreads();
  for (int column = thread_in_block(); column < width; column += kThreads) {
    float sum = 0;
#pragma unroll
    for (const auto& packs : of_warps) {
      sum += packs[column / kPackLanes].lane[column % kPackLanes];
    }
    part[column] = sum;
  }
}

// The blocks take turns at the rows. A lane keeps its kPacks packs of a row in registers, beside
// its sums for the parameters.
template <class T, int kPacks>
__global__ void __launch_bounds__(kThreads, 4 / kPacks)
    layer_norm_gradient(const __grid_constant__ LayerNormGradientParams p, int bits) {
  const auto width = static_cast<int>(p.width);
  const int teams = kThreads >> bits;
  const auto column_of = [&](int i) {
    return ((i << bits) + (thread_in_block() & ((1 << bits) - 1))) * kPackLanes;
  };
  Pack of_weight[kPacks]{};
  Pack of_bias[kPacks]{};
  for (int64_t first = int64_t{blockIdx.x} * teams; first < p.rows;
       first += int64_t{gridDim.x} * teams) {
    const int64_t row = first + (thread_in_block() >> bits);
    const auto exists = [&](int i) { return row < p.rows && column_of(i) < width; };
    const int64_t last_row = kernel::min(row, p.rows - 1);
    const Pack mean = W::splat(p.means[last_row]);
    const Pack factor = W::splat(p.factors[last_row]);
    // Lanes with nothing to do load too, so that the loads start together.
    W::Raw<T> x[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t at = last_row * width + kernel::min(column_of(i), width - kPackLanes);
      x[i] = W::fetch(static_cast<const T*>(p.x.data) + at);
      if (i > 0) {
        p.dy.prefetch<float>(at);
      }
    }
    Pack n[kPacks];
    Pack g[kPacks];
    Pack sums{};
    Pack products{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (exists(i)) {
        const Pack dy = p.dy.load<W, float>(row * width + column_of(i));
        n[i] = (W::widen<float, T>(x[i]) - mean) * factor;
        g[i] = dy * p.weight.load<W, float>(column_of(i));
        of_weight[i] = of_weight[i] + dy * n[i];
        of_bias[i] = of_bias[i] + dy;
        sums = sums + g[i];
        products = products + g[i] * n[i];
      }
    }
    const Pack mean_g = W::splat(row_mean(sums, bits, width));
    const Pack mean_gn = W::splat(row_mean(products, bits, width));
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (exists(i)) {
        W::store(static_cast<T*>(p.dx) + (row * width + column_of(i)),
                 factor * (g[i] - mean_g - n[i] * mean_gn));
      }
    }
  }
  float* part = p.parts + int64_t{2} * width * blockIdx.x;
  write_part(of_weight, bits, width, part);
  write_part(of_bias, bits, width, part + width);
}

// The fewest with which no lane has more than `columns`, up to a warp.
int team_bits(int64_t width, int columns) {
  int bits = 0;
  while (bits < kWarpBits && columns << bits < width) {
    ++bits;
  }
  return bits;
}

template <class Visitor>
void visit_below_double(kernel::DType dtype, const Visitor& visitor) {
  kernel::visit_floating(dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      visitor(element);
    }
  });
}

}  // namespace

void run(const LayerNormParams& params, const kernel::CudaContext& context) {
  const bool has_packs = params.width % kPackLanes == 0;
  const int lanes = has_packs ? kPackLanes : 1;
  // Several packs pay for a lane's shuffles, but a team's load should span a few sectors.
  const int bits = std::max(team_bits(params.width, has_packs ? 4 * kPackLanes : 8),
                            std::min(team_bits(params.width, lanes), has_packs ? 2 : 3));
  visit_below_double(params.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(has_packs ? layer_norm<T, kPackLanes> : layer_norm<T, 1>,
           kernel::ceil_div<int64_t>(params.rows << bits, kThreads), kThreads, context, params,
           bits);
  });
}

void run(const LayerNormGradientParams& params, const kernel::CudaContext& context) {
  static_assert(kMostGradientWidth == 2 * kPackLanes * kWarpSize);
  const int packs = params.width > kMostGradientWidth / 2 ? 2 : 1;
  visit_below_double(params.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch(packs == 1 ? layer_norm_gradient<T, 1> : layer_norm_gradient<T, 2>,
           gradient_parts(params.rows, params.width), kThreads, context, params,
           team_bits(params.width, packs * kPackLanes));
  });
}

}  // namespace offgrid::norm
