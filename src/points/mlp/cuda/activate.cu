// BatchNorm and ReLU on stored pre-activations, in two sweeps each way. A block owns 32 channels of
// a share of the rows: a lane one channel, and a warp every eighth run of rows.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "points/mlp/kernels.h"

namespace offgrid::points::mlp {
namespace {

using kernel::ceil_div;
using kernel::cuda::kWarpSize;
using kernel::cuda::lane_id;
using kernel::cuda::warp_id;
using One = kernel::cuda::Unrolled<1>;

constexpr int kWarps = 8;
constexpr int kRun = 8;

template <class T>
class Column {
 public:
  __device__ Column(const ActivateParams& params, int shares)
      : channel(static_cast<int>(blockIdx.x) / shares * kWarpSize + lane_id()),
        share(static_cast<int>(blockIdx.x) % shares),
        params_(params),
        shares_(shares) {}

  [[nodiscard]] __device__ bool exists() const { return channel < params_.layer.out; }

  // Calls body(first row, rows, z, gradients) on each of the thread's runs.
  template <class Body>
  __device__ __forceinline__ void for_runs(const Body& body) const {
    for (int64_t first = (share * kWarps + warp_id()) * kRun; exists() && first < params_.rows;
         first += shares_ * kWarps * kRun) {
      const auto rows = static_cast<int>(kernel::min<int64_t>(kRun, params_.rows - first));
      float z[kRun];
      float gradients[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int64_t row = first + kernel::min(i, rows - 1);
        z[i] = load(params_.z, row);
        gradients[i] = params_.gradient != nullptr && params_.slots == 0 && i < rows
                           ? load(params_.gradient, row)
                           : 0;
      }
      if (params_.gradient != nullptr && params_.slots > 0) {
        load_winners_gradients(first, rows, gradients);
      }
      body(first, rows, z, gradients);
    }
  }

  [[nodiscard]] __device__ Moments own_sums() const {
    const bool is_backward = params_.gradient != nullptr;
    const Norms<float> norms = is_backward && exists() ? params_.norms[channel] : Norms<float>{};
    Moments sums{};
    for_runs([&](int64_t /*first*/, int rows, const float* z, const float* gradients) {
      const float pivot = is_backward ? norms.mean : z[0];
      float first = 0;
      float second = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float gap = i < rows ? z[i] - pivot : 0;
        const float factor = is_backward ? norms.if_active(z[i], gradients[i]) : gap;
        first += factor;
        second += factor * gap;
      }
      sums += is_backward ? Moments{first, second} : moments_around(pivot, rows, {first, second});
    });
    return sums;
  }

  // The first best output of each group, where NaN is best. Here a warp owns whole groups.
  __device__ void pool(const Norms<float>& norms) const {
    const int slots = params_.slots;
    for (int64_t group = warp_id() * shares_ + share; group * slots < params_.rows;
         group += shares_ * kWarps) {
      float best = -1;
      int winner = 0;
#pragma unroll 16
      for (int slot = 0; slot < slots; ++slot) {
        const float output = norms.output(load(params_.z, group * slots + slot));
        const bool wins = !(output <= best) && !isnan(best);
        best = wins ? output : best;
        winner = wins ? slot : winner;
      }
      One::store(static_cast<T*>(params_.out) + offset(group), One::splat(best));
      params_.winners[offset(group)] = static_cast<uint8_t>(winner);
    }
  }

  [[nodiscard]] __device__ int64_t offset(int64_t row) const {
    return row * params_.layer.out + channel;
  }

  int channel;
  int share;

 private:
  [[nodiscard]] __device__ __forceinline__ float load(const void* values, int64_t row) const {
    return One::load<float>(static_cast<const T*>(values) + offset(row)).lane[0];
  }

  __device__ __forceinline__ void load_winners_gradients(int64_t first, int rows,
                                                         float (&gradients)[kRun]) const {
    int64_t group = first / params_.slots;
    auto slot = static_cast<int>(first - group * params_.slots);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float gradient = load(params_.gradient, group);
      gradients[i] = __ldg(params_.winners + offset(group)) == slot && i < rows ? gradient : 0;
      if (++slot == params_.slots && i + 1 < rows) {
        slot = 0;
        ++group;
      }
    }
  }

  const ActivateParams& params_;
  int shares_;
};

// Every thread gets its channel's total.
__device__ Moments sum_over_warps(Moments own) {
  __shared__ Moments of_warp[kWarps][kWarpSize];
  of_warp[warp_id()][lane_id()] = own;
  __syncthreads();
  Moments total{};
  for (const auto& sums : of_warp) {
    total += sums[lane_id()];
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sum_columns(const __grid_constant__ ActivateParams params, int shares, Moments* partials) {
  const Moments sums = sum_over_warps(Column<T>(params, shares).own_sums());
  if (warp_id() == 0) {
    partials[blockIdx.x * kWarpSize + lane_id()] = sums;
  }
}

// Without partial sums, a block that needs the totals has all the rows.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    activate_columns(const __grid_constant__ ActivateParams params, int shares,
                     const Moments* partials) {
  const Column<T> column(params, shares);
  const Layer& layer = params.layer;
  const bool is_backward = params.gradient != nullptr;
  Moments sums =
      partials == nullptr && (is_backward || layer.uses_batch) ? column.own_sums() : Moments{};
  for (int share = warp_id(); partials != nullptr && share < shares; share += kWarps) {
    sums += partials[(blockIdx.x - column.share + share) * kWarpSize + lane_id()];
  }
  sums = sum_over_warps(sums);
  if (!column.exists()) {
    return;
  }

  const int channel = column.channel;
  const bool keeps = column.share == 0 && warp_id() == 0;
  Norms<float> norms{};
  Terms<float> terms{};
  if (is_backward) {
    norms = params.norms[channel];
    terms = terms_of(layer, norms, sums, params.rows);
    if (keeps) {
      params.of_gamma[channel] = terms.of_gamma;
      params.of_beta[channel] = terms.of_beta;
    }
  } else {
    norms = layer.uses_batch ? batch_norms<float>(layer, channel, sums, params.rows, keeps)
                             : given_norms<float>(layer, channel);
    if (keeps) {
      params.norms[channel] = norms;
    }
    if (params.slots > 0) {
      column.pool(norms);
      return;
    }
  }
  column.for_runs([&](int64_t first, int rows, const float* z, const float* gradients) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float result = is_backward ? norms.if_active(z[i], gradients[i]) * norms.scale +
                                             (terms.slope * (z[i] - norms.mean) + terms.offset)
                                       : norms.output(z[i]);
      if (i < rows) {
        One::store(static_cast<T*>(params.out) + column.offset(first + i), One::splat(result));
      }
    }
  });
}

}  // namespace

void run(const ActivateParams& params, const kernel::CudaContext& context) {
  constexpr int64_t kMaxShares = 256;
  const int64_t columns = ceil_div(params.layer.out, kWarpSize);
  const auto wanted = ceil_div<int64_t>(8 * kernel::cuda::device_limits().sm_count, columns);
  const auto shares = static_cast<int>(
      std::min({wanted, ceil_div<int64_t>(params.rows, 2 * kWarps * kRun), kMaxShares}));
  const bool needs_partials = shares > 1 && (params.gradient != nullptr || params.layer.uses_batch);
  Moments* partials =
      needs_partials ? context.scratch->take<Moments>(columns * shares * kWarpSize) : nullptr;
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      kernel::cuda::launch(sum_columns<T>, needs_partials ? columns * shares : 0,
                           kWarps * kWarpSize, context, params, shares, partials);
      kernel::cuda::launch(activate_columns<T>, columns * shares, kWarps * kWarpSize, context,
                           params, shares, partials);
    }
  });
}

}  // namespace offgrid::points::mlp
