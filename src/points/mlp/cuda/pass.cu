#include <algorithm>
#include <cstdint>

#include "points/mlp/cuda/blocks.cuh"
#include "points/mlp/cuda/pass.h"

namespace offgrid::points::mlp {
namespace cuda {
namespace {

using kernel::ceil_div;
using kernel::cuda::launch;
using kernel::cuda::thread_in_block;

constexpr int kPackThreads = 256;
constexpr int kPackBlocks = 32;  // for each layer
constexpr int kWarpsPerSm = 16;
constexpr int kMaxRowBlocks = 4;
static_assert(4 * kMaxRowBlocks < 31, "TileGroups marks the ends of a tile's groups in one word");

__global__ void __launch_bounds__(kPackThreads)
    pack(const __grid_constant__ Mlp mlp, const __grid_constant__ PackedWeights packed) {
  const int index = static_cast<int>(blockIdx.x) / kPackBlocks;
  const int first = static_cast<int>(blockIdx.x) % kPackBlocks * kPackThreads + thread_in_block();
  if (index >= mlp.depth) {
    // A thread owns a group.
    const int64_t group = kernel::cuda::thread_in_grid() - mlp.depth * kPackBlocks * kPackThreads;
    if (group < mlp.groups()) {
      packed.group_vec8s[group] = ceil_div(mlp.rows.distinct_slots(group), kVec8);
    }
    return;
  }
  const Layer& layer = mlp.layers[index];
  const auto weight = [&](int channel, int k) {
    const bool exists = channel < layer.out && k < layer.in;
    const float value =
        exists ? static_cast<const float*>(layer.weight)[channel * layer.in + k] : 0;
    return mlp.allows_tf32 ? round_to_tf32(value) : value;
  };
  const int chunks = chunks_of(mlp, index);
  for (int i = first; i < padded(layer.out) * chunks * kMmaK; i += kPackBlocks * kPackThreads) {
    const PackedPlace place(i, chunks);
    packed.forward[index][i] = weight(place.channel, place.k);
  }
  if (packed.transposed[0] != nullptr) {
    for (int i = first; i < padded(layer.in) * padded(layer.out); i += kPackBlocks * kPackThreads) {
      const PackedPlace place(i, padded(layer.out) / kMmaK);
      packed.transposed[index][i] = weight(place.k, place.channel);
    }
  } else if (first < padded(layer.out)) {
    start_norms<float>(mlp, layer, first);
  }
}

constexpr int kTotalChannels = 2;
constexpr int kTotalThreads = 512;

// A block adds up the partial sums of a sector's channels, and its first threads get the totals.
template <class Finish>
__device__ void add_partials(const Moments* moments, int partials, int channels,
                             const Finish& finish) {
  __shared__ Moments of_warp[kTotalThreads / kWarpSize][kTotalChannels];
  const int thread = thread_in_block();
  const int channel = static_cast<int>(blockIdx.x) * kTotalChannels + thread % kTotalChannels;
  Moments sums{};
#pragma unroll 4
  for (int i = thread / kTotalChannels; i < partials; i += kTotalThreads / kTotalChannels) {
    sums += moments[i * channels + channel];
  }
  for (int step = kTotalChannels; step < kWarpSize; step *= 2) {
    sums += {__shfl_xor_sync(kWholeWarp, sums.first, step),
             __shfl_xor_sync(kWholeWarp, sums.second, step)};
  }
  if (lane_id() < kTotalChannels) {
    of_warp[thread / kWarpSize][lane_id()] = sums;
  }
  __syncthreads();
  if (thread < kTotalChannels) {
    for (int warp = 1; warp < kTotalThreads / kWarpSize; ++warp) {
      sums += of_warp[warp][thread];
    }
    finish(channel, sums);
  }
}

__global__ void __launch_bounds__(kTotalThreads)
    total_norms(const __grid_constant__ Mlp mlp, int index, const Moments* moments, int partials,
                Moments* message) {
  const Layer& layer = mlp.layers[index];
  add_partials(moments, partials, padded(layer.out), [&](int channel, Moments sums) {
    if (message != nullptr) {
      post_sums(layer, message, channel, sums, mlp.rows.count);
    } else {
      finish_norms<float>(mlp, layer, channel, sums);
    }
  });
}

__global__ void __launch_bounds__(kTotalThreads)
    total_terms(const __grid_constant__ BackwardParams params, int index, const Moments* moments,
                int partials, Moments* message) {
  const Layer& layer = params.mlp.layers[index];
  add_partials(moments, partials, padded(layer.out), [&](int channel, Moments sums) {
    finish_terms<float>(params, layer, channel, sums);
    if (message != nullptr) {
      post_sums(layer, message, channel, sums, params.mlp.rows.count);
    }
  });
}

// In these two, a thread owns one of the padded channels.
__global__ void __launch_bounds__(kChannelBlock)
    shared_norms(const __grid_constant__ Mlp mlp, int index, const Moments* totals) {
  finish_shared_norms<float>(mlp, mlp.layers[index],
                             static_cast<int>(kernel::cuda::thread_in_grid()), totals);
}

__global__ void __launch_bounds__(kChannelBlock)
    shared_terms(const __grid_constant__ BackwardParams params, int index, const Moments* totals) {
  finish_shared_terms<float>(params, params.mlp.layers[index],
                             static_cast<int>(kernel::cuda::thread_in_grid()), totals);
}

}  // namespace

Pass plan_pass(const Mlp& mlp, int top, Purpose purpose) {
  const kernel::cuda::DeviceLimits limits = kernel::cuda::device_limits();
  const bool pools = purpose == Purpose::kOutput && mlp.pool != Pool::kNone;
  const int top_width = padded(mlp.layers[top].out);
  int widths[2]{};
  int widest = top_width;
  for (int i = 0; i <= top; ++i) {
    widths[i % 2] = std::max(widths[i % 2], padded(mlp.layers[i].in));
    widest = std::max(widest, padded(mlp.layers[i].in));
  }
  // Pooling leaves a value and a one-byte slot for each vec8.
  const int written = purpose == Purpose::kGradient ? top_width : top_width * 5 / 32;
  widths[1 - top % 2] =
      std::max(widths[1 - top % 2], purpose == Purpose::kGradient || pools ? written : 0);

  Pass pass;
  pass.top = top;
  pass.groups = ceil_div(mlp.rows.count, slots_of(mlp));
  pass.pools = pools;
  const int vec8s_per_group = ceil_div(slots_of(mlp), kVec8);
  const int64_t vec8s = int64_t{pass.groups} * vec8s_per_group;
  const int block_bytes = (widths[0] + widths[1]) * kBlockRows * static_cast<int>(sizeof(float));
  const int fewest = pools ? ceil_div(vec8s_per_group, 4) : 1;
  // Smaller tiles read the weights more often, but can give every SM some of a few rows.
  for (int count = 1; count <= kMaxRowBlocks && count * block_bytes <= limits.shared_bytes;
       count *= 2) {
    if (count >= fewest && (pass.row_blocks == 0 || vec8s >= 4 * count * limits.sm_count)) {
      pass.row_blocks = count;
    }
  }
  if (pass.row_blocks == 0) {
    return pass;
  }
  pass.odd_region = widths[0] * pass.row_blocks * kBlockRows;
  pass.shared_bytes = pass.row_blocks * block_bytes;

  // Registers allow 16 warps on an SM. They come in as many blocks as shared memory allows,
  // so that one block's barriers and gathers hide behind the others' GEMMs.
  constexpr int kReservedBytes = 1024;
  const int room = (limits.shared_bytes + kReservedBytes) / (pass.shared_bytes + kReservedBytes);
  int resident = room >= 4 ? 4 : std::min(room, 2);
  const int warps = std::min(kWarpsPerSm / resident, pass.row_blocks * widest / kChannelBlock);
  resident = std::min({room, kWarpsPerSm / warps, 4});
  pass.threads = warps * kWarpSize;
  const auto tiles = static_cast<int>(ceil_div<int64_t>(vec8s, 4 * pass.row_blocks));
  pass.blocks = std::min({tiles, pass.groups, resident * limits.sm_count});
  return pass;
}

Moments* take_moments(const Mlp& mlp, const kernel::CudaContext& context) {
  return context.scratch->take<Moments>(kernel::cuda::device_limits().sm_count * kWarpsPerSm *
                                        mlp.widest());
}

PackedWeights pack_weights(const Mlp& mlp, bool for_backward, const kernel::CudaContext& context) {
  const auto size = [&](int i) { return padded(mlp.layers[i].in) * padded(mlp.layers[i].out); };
  int total = 0;
  for (int i = 0; i < mlp.depth; ++i) {
    total += size(i);
  }
  auto* next = context.scratch->take<float>(2 * total + 1);
  PackedWeights packed{};
  for (int i = 0; i < mlp.depth; next += size(i), ++i) {
    packed.forward[i] = next;
    packed.transposed[i] = for_backward ? next + total : nullptr;
  }
  const int groups = slots_of(mlp) > kVec8 ? mlp.groups() : 0;
  packed.group_vec8s = groups > 0 ? context.scratch->take<uint8_t>(groups) : nullptr;
  launch(pack, mlp.depth * kPackBlocks + ceil_div(groups, kPackThreads), kPackThreads, context, mlp,
         packed);
  return packed;
}

void sum_norms(const Mlp& mlp, const Pass& pass, const kernel::CudaContext& context) {
  const int width = padded(mlp.layers[pass.top].out);
  Exchange* exchange = mlp.layers[pass.top].exchange;
  launch(total_norms, width / kTotalChannels, kTotalThreads, context, mlp, pass.top, pass.moments,
         pass.partials(), exchange != nullptr ? exchange->message() : nullptr);
  if (exchange != nullptr) {
    launch(shared_norms, width / kChannelBlock, kChannelBlock, context, mlp, pass.top,
           exchange->totals());
  }
}

void sum_terms(const BackwardParams& params, int layer, const Moments* moments, int partials,
               const kernel::CudaContext& context) {
  const int width = padded(params.mlp.layers[layer].out);
  Exchange* exchange = params.mlp.layers[layer].exchange;
  launch(total_terms, width / kTotalChannels, kTotalThreads, context, params, layer, moments,
         partials, exchange != nullptr ? exchange->message() : nullptr);
  if (exchange != nullptr) {
    launch(shared_terms, width / kChannelBlock, kChannelBlock, context, params, layer,
           exchange->totals());
  }
}

}  // namespace cuda

void run(const FitParams& params, const kernel::CudaContext& /*context*/) {
  using cuda::Purpose;
  const Mlp& mlp = params.mlp;
  *params.fits = !mlp.is_double &&
                 cuda::plan_pass(mlp, mlp.depth - 1, Purpose::kOutput).row_blocks > 0 &&
                 cuda::plan_pass(mlp, mlp.depth - 1, Purpose::kGradient).row_blocks > 0;
}

}  // namespace offgrid::points::mlp
