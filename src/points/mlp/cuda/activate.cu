// BatchNorm and the activation on stored pre-activations. One kernel sums, a second makes each
// channel's factors from the sums, and a third applies them.
//
// A thread owns four channels, or one if four do not divide them, in runs of eight rows. A block
// spans up to 32 such threads of a row, and as many runs as it then has room for.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "points/mlp/kernels.h"

namespace offgrid::points::mlp {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;

constexpr int kThreads = 256;
constexpr int kRun = 8;

struct Shares {
  int row_threads;  // of a block
  int count;        // of the rows; each has a block for every so many channels
};

template <class T, int kLanes>
class Columns {
  using W = Unrolled<kLanes>;

 public:
  using Pack = Lanes<float, kLanes>;

  __device__ Columns(const ActivateParams& params, Shares shares)
      : channel((static_cast<int>(blockIdx.x) / shares.count * shares.row_threads +
                 thread_in_block() % shares.row_threads) *
                kLanes),
        params_(params),
        first_(blockIdx.x % shares.count * (kThreads / shares.row_threads) +
               thread_in_block() / shares.row_threads),
        step_(int64_t{shares.count} * (kThreads / shares.row_threads)),
        exists_(channel < params.layer.out &&
                thread_in_block() < kThreads / shares.row_threads * shares.row_threads) {}

  // Zeros where the thread has no channels.
  template <class Value>
  [[nodiscard]] __device__ __forceinline__ Value of_lane(const Value* values, int lane) const {
    return exists_ ? values[channel + lane] : Value{};
  }

  // Calls body(first row, rows, z, gradients) on each of the thread's runs.
  template <bool kBackward, class Body>
  __device__ __forceinline__ void for_runs(const Body& body) const {
    for (int64_t first = first_ * kRun; exists_ && first < params_.rows; first += step_ * kRun) {
      const auto rows = static_cast<int>(kernel::min<int64_t>(kRun, params_.rows - first));
      Pack z[kRun];
      Pack gradients[kRun]{};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        z[i] = load(params_.z, first + kernel::min(i, rows - 1));
        if (kBackward && params_.slots == 0 && i < rows) {
          gradients[i] = load(params_.gradient, first + i);
        }
      }
      if (kBackward && params_.slots > 0) {
        load_winners_gradients(first, rows, gradients);
      }
      body(first, rows, z, gradients);
    }
  }

  // Calls body(z, gradient) with each group's winners. Here too a thread owns whole groups.
  template <class Body>
  __device__ __forceinline__ void for_winners(const Body& body) const {
    for (int64_t group = first_; exists_ && group * params_.slots < params_.rows; group += step_) {
      const auto winners = W::template load<int>(params_.winners + offset(group));
      body(Pack::generate([&](int c) {
             const T* z =
                 static_cast<const T*>(params_.z) + offset(group * params_.slots + winners.lane[c]);
             return Unrolled<1>::only(Unrolled<1>::load<float>(z + c));
           }),
           load(params_.gradient, group));
    }
  }

  // The first best output of each group, where NaN is best. Here a thread owns whole groups.
  __device__ __forceinline__ void pool(const Norms<float> (&norms)[kLanes], float leak) const {
    const int slots = params_.slots;
    for (int64_t group = first_; exists_ && group * slots < params_.rows; group += step_) {
      Pack best = W::splat(-kernel::kInfinity<float>);
      Lanes<uint8_t, kLanes> winners{};
#pragma unroll 8
      for (int slot = 0; slot < slots; ++slot) {
        const Pack z = load(params_.z, group * slots + slot);
#pragma unroll
        for (int c = 0; c < kLanes; ++c) {
          const float output = norms[c].output(z.lane[c], leak);
          const bool wins = !(output <= best.lane[c]) && !isnan(best.lane[c]);
          best.lane[c] = wins ? output : best.lane[c];
          winners.lane[c] = wins ? slot : winners.lane[c];
        }
      }
      store(group, best);
      *reinterpret_cast<Lanes<uint8_t, kLanes>*>(params_.winners + offset(group)) = winners;
    }
  }

  __device__ __forceinline__ void store(int64_t row, const Pack& values) const {
    W::store(static_cast<T*>(params_.out) + offset(row), values);
  }

  int channel;

 private:
  [[nodiscard]] __device__ int64_t offset(int64_t row) const {
    return row * params_.layer.out + channel;
  }

  [[nodiscard]] __device__ __forceinline__ Pack load(const void* values, int64_t row) const {
    return W::template load<float>(static_cast<const T*>(values) + offset(row));
  }

  __device__ __forceinline__ void load_winners_gradients(int64_t first, int rows,
                                                         Pack (&gradients)[kRun]) const {
    int64_t group = first / params_.slots;
    auto slot = static_cast<int>(first - group * params_.slots);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Pack gradient = load(params_.gradient, group);
      const auto winners = W::template load<int>(params_.winners + offset(group));
      gradients[i] = Pack::generate(
          [&](int c) { return winners.lane[c] == slot && i < rows ? gradient.lane[c] : 0; });
      if (++slot == params_.slots && i + 1 < rows) {
        slot = 0;
        ++group;
      }
    }
  }

  const ActivateParams& params_;
  int64_t first_;
  int64_t step_;
  bool exists_;
};

// `partials` is [channels, shares]. A run is summed in float32, going forward around its first row.
template <class T, int kLanes, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    sum_columns(const __grid_constant__ ActivateParams params, Shares shares, Moments* partials) {
  __shared__ Moments of_thread[kLanes][kThreads];
  const Columns<T, kLanes> columns(params, shares);
  const auto leak = static_cast<float>(params.layer.leak);
  Norms<float> norms[kLanes]{};
#pragma unroll
  for (int c = 0; kBackward && c < kLanes; ++c) {
    norms[c] = columns.of_lane(params.norms, c);
  }
  Moments sums[kLanes]{};
  const auto add_run = [&](int64_t /*first*/, int rows, const auto* z, const auto* gradients) {
#pragma unroll
    for (int c = 0; c < kLanes; ++c) {
      const float pivot = kBackward ? norms[c].mean : z[0].lane[c];
      float first = 0;
      float second = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float gap = i < rows ? z[i].lane[c] - pivot : 0;
        const float factor =
            kBackward ? norms[c].passed(z[i].lane[c], gradients[i].lane[c], leak) : gap;
        first += factor;
        second += factor * gap;
      }
      sums[c] += kBackward ? Moments{first, second} : moments_around(pivot, rows, {first, second});
    }
  };
  if (kBackward && params.slots > 0) {
    // The other slots have no gradient.
    columns.for_winners([&](const auto& z, const auto& gradient) {
#pragma unroll
      for (int c = 0; c < kLanes; ++c) {
        const float passed = norms[c].passed(z.lane[c], gradient.lane[c], leak);
        sums[c] += Moments{passed, passed * (z.lane[c] - norms[c].mean)};
      }
    });
  } else {
    columns.template for_runs<kBackward>(add_run);
  }
#pragma unroll
  for (int c = 0; c < kLanes; ++c) {
    of_thread[c][threadIdx.x] = sums[c];
  }
  __syncthreads();
  const int own = thread_in_block();
  const int channel =
      static_cast<int>(blockIdx.x) / shares.count * shares.row_threads * kLanes + own;
  if (own < shares.row_threads * kLanes && channel < params.layer.out) {
    Moments total{};
    for (int thread = own / kLanes; thread < kThreads; thread += shares.row_threads) {
      total += of_thread[own % kLanes][thread];
    }
    partials[int64_t{channel} * shares.count + blockIdx.x % shares.count] = total;
  }
}

// A warp owns a channel.
__global__ void __launch_bounds__(kThreads)
    finish_columns(const __grid_constant__ ActivateParams params, int shares,
                   const Moments* partials, Terms<float>* terms, Moments* message) {
  const Layer& layer = params.layer;
  const auto channel = static_cast<int>(thread_in_grid() / kWarpSize);
  Moments sums{};
  for (int i = lane_id(); partials != nullptr && channel < layer.out && i < shares;
       i += kWarpSize) {
    sums += partials[int64_t{channel} * shares + i];
  }
  sums = {warp_sum(sums.first), warp_sum(sums.second)};
  if (channel >= layer.out || lane_id() != 0) {
    return;
  }
  if (message != nullptr) {
    post_sums(layer, message, channel, sums, params.rows);
  }
  if (params.gradient != nullptr) {
    terms[channel] = terms_of(layer, params.norms[channel], sums, params.rows);
    params.of_gamma[channel] = terms[channel].of_gamma;
    params.of_beta[channel] = terms[channel].of_beta;
  } else if (message == nullptr) {
    params.norms[channel] = layer.uses_batch
                                ? batch_norms<float>(layer, channel, sums, params.rows, true)
                                : given_norms<float>(layer, channel);
  }
}

// The factors from the totals of an Exchange. A thread owns a channel.
__global__ void __launch_bounds__(kThreads)
    finish_shared_columns(const __grid_constant__ ActivateParams params, const Moments* totals,
                          Terms<float>* terms) {
  const Layer& layer = params.layer;
  const auto channel = static_cast<int>(thread_in_grid());
  if (channel >= layer.out) {
    return;
  }
  const int64_t rows = total_rows(layer, totals);
  if (params.gradient != nullptr) {
    terms[channel] = terms_of(layer, params.norms[channel], totals[channel], rows);
  } else {
    params.norms[channel] = batch_norms<float>(layer, channel, totals[channel], rows, true);
  }
}

template <class T, int kLanes, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    activate_columns(const __grid_constant__ ActivateParams params, Shares shares,
                     const Terms<float>* all_terms) {
  const Columns<T, kLanes> columns(params, shares);
  const auto leak = static_cast<float>(params.layer.leak);
  Norms<float> norms[kLanes];
  Terms<float> terms[kLanes]{};
#pragma unroll
  for (int c = 0; c < kLanes; ++c) {
    norms[c] = columns.of_lane(params.norms, c);
    terms[c] = kBackward ? columns.of_lane(all_terms, c) : Terms<float>{};
  }
  if (!kBackward && params.slots > 0) {
    columns.pool(norms, leak);
    return;
  }
  columns.template for_runs<kBackward>(
      [&](int64_t first, int rows, const auto* z, const auto* gradients) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const auto result = Lanes<float, kLanes>::generate([&](int c) {
            const float value = z[i].lane[c];
            return kBackward ? norms[c].passed(value, gradients[i].lane[c], leak) * norms[c].scale +
                                   (terms[c].slope * (value - norms[c].mean) + terms[c].offset)
                             : norms[c].output(value, leak);
          });
          if (i < rows) {
            columns.store(first + i, result);
          }
        }
      });
}

template <class T, int kLanes, bool kBackward>
void launch_all(const ActivateParams& params, const kernel::CudaContext& context) {
  const int width = params.layer.out;
  const int columns = ceil_div(width / kLanes, kWarpSize);
  const int row_threads = ceil_div(width / kLanes, columns);
  const auto wanted = ceil_div<int64_t>(4 * device_limits().sm_count, columns);
  const Shares shares{row_threads,
                      static_cast<int>(std::min(
                          wanted, ceil_div<int64_t>(params.rows, kThreads / row_threads * kRun)))};
  const int64_t blocks = int64_t{columns} * shares.count;
  Moments* partials = nullptr;  // NOLINT(misc-const-correctness): a kernel writes it.
  if (kBackward || params.layer.uses_batch) {
    partials = context.scratch->take<Moments>(int64_t{width} * shares.count);
    launch(sum_columns<T, kLanes, kBackward>, blocks, kThreads, context, params, shares, partials);
  }
  // NOLINTNEXTLINE(misc-const-correctness): a kernel writes it.
  Terms<float>* terms = kBackward ? context.scratch->take<Terms<float>>(width) : nullptr;
  Exchange* exchange = params.layer.exchange;
  launch(finish_columns, ceil_div(width, kThreads / kWarpSize), kThreads, context, params,
         shares.count, partials, terms, exchange != nullptr ? exchange->message() : nullptr);
  if (exchange != nullptr) {
    launch(finish_shared_columns, ceil_div(width, kThreads), kThreads, context, params,
           exchange->totals(), terms);
  }
  launch(activate_columns<T, kLanes, kBackward>, blocks, kThreads, context, params, shares, terms);
}

}  // namespace

void run(const ActivateParams& params, const kernel::CudaContext& context) {
  constexpr int kWide = 4;
  const bool is_wide = params.is_aligned && params.layer.out % kWide == 0;
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      if (params.gradient != nullptr) {
        (is_wide ? launch_all<T, kWide, true> : launch_all<T, 1, true>)(params, context);
      } else {
        (is_wide ? launch_all<T, kWide, false> : launch_all<T, 1, false>)(params, context);
      }
    }
  });
}

}  // namespace offgrid::points::mlp
