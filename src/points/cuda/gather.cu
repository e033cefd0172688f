// Gathering, grouping and interpolation, and the derivative of interpolation in its weights.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "points/cuda/patches.cuh"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::Accumulator;
using kernel::ceil_div;
using kernel::cuda::Lanes;
using kernel::cuda::launch;
using kernel::cuda::launch_dependent;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_grid;
using kernel::cuda::Unrolled;

template <class T, int kNeighbours, int kSlots, int kChannels>
__global__ void __launch_bounds__(kPatchThreads)
    gather_rows(const GatherParams params, const PatchGrid grid, const kernel::FaultSink faults) {
  using A = Accumulator<T>;
  using Row = Unrolled<kChannels>;
  kernel::cuda::take_turn();
  const NeighbourIndices& indices = params.indices;
  Patch<A, kNeighbours, kSlots> patch;
  if (!patch.find(indices, grid, faults)) {
    return;
  }
  const auto* __restrict__ features = static_cast<const T*>(params.features);
  auto* __restrict__ values = static_cast<T*>(params.values);
#pragma unroll 2
  for (int channel = patch.first_patch * kChannels; channel < indices.channels;
       channel += patch.patch_step * kChannels) {
    Lanes<A, kChannels> sums[kSlots];
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      sums[s] = Row::splat(A{0});
#pragma unroll
      for (int t = 0; t < kNeighbours; ++t) {
        if (const int64_t row = patch.rows[s][t]; row >= 0) {
          const auto part = Row::template load<A>(features + row * indices.channels + channel);
          sums[s] = kNeighbours > 1 ? sums[s] + part * Row::splat(patch.weights[s][t]) : part;
        }
      }
    }
    if constexpr (kSlots == 1) {
      Row::store(values + patch.value_offset(indices, channel), sums[0]);
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        Unrolled<kSlots>::store(values + patch.value_offset(indices, channel + c),
                                Lanes<A, kSlots>::generate([&](int s) { return sums[s].lane[c]; }));
      }
    }
  }
}

// Calls visitor(slots, channels) with the largest patch that fits, as integral constants. A patch
// of one slot and several channels is used only if those channels are contiguous in the values too.
template <class Visitor>
void visit_patch(const NeighbourIndices& indices, const Visitor& visitor) {
  constexpr std::integral_constant<int, 1> kOne;
  constexpr std::integral_constant<int, kWide> kMany;
  const bool wide_channels = indices.aligned && indices.channels % kWide == 0;
  const bool wide_slots = indices.aligned && indices.slots % kWide == 0;
  if (wide_slots && wide_channels) {
    visitor(kMany, kMany);
  } else if (wide_slots) {
    visitor(kMany, kOne);
  } else if (wide_channels && indices.slots == 1) {
    visitor(kOne, kMany);
  } else {
    visitor(kOne, kOne);
  }
}

// A block owns a few channels of one cloud, and a range of its slots.
struct ChannelGrid {
  int channels;
  int channel_blocks;
  int64_t slots;
  int64_t slot_blocks;
};

constexpr int kMaxChannelThreads = 1024;

template <class T>
__device__ void stage(const T* source, int64_t count, T* target) {
  constexpr int kPerWord = sizeof(uint4) / sizeof(T);
  const int64_t words =
      reinterpret_cast<uintptr_t>(source) % sizeof(uint4) == 0 ? count / kPerWord : 0;
#pragma unroll 8
  for (int i = thread_in_block(); i < words; i += static_cast<int>(blockDim.x)) {
    reinterpret_cast<uint4*>(target)[i] = __ldg(reinterpret_cast<const uint4*>(source) + i);
  }
#pragma unroll 8
  for (int64_t i = words * kPerWord + thread_in_block(); i < count; i += blockDim.x) {
    target[i] = source[i];
  }
}

// kSlots neighbouring slots of a cloud, and the points that they read.
template <class A, int kNeighbours, int kSlots>
struct SlotRun {
  int points[kSlots * kNeighbours];
  A weights[kSlots * kNeighbours];

  __device__ __forceinline__ SlotRun(const NeighbourIndices& indices, int64_t first, Span cloud,
                                     const kernel::FaultSink& faults) {
    using Run = Unrolled<kSlots>;
#pragma unroll
    for (int part = 0; part < kNeighbours; ++part) {
      const int64_t at = first + part * kSlots;
      const void* address = indices.index.address(at);
      const auto index = indices.index.is_int64
                             ? Run::template load<int64_t>(static_cast<const int64_t*>(address))
                             : Run::template load<int64_t>(static_cast<const int32_t*>(address));
      const auto weight = kNeighbours > 1
                              ? Run::template load<A>(static_cast<const A*>(indices.weight) + at)
                              : Run::splat(A{1});
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        points[part * kSlots + i] = NeighbourIndices::checked(index.lane[i], at + i, cloud, faults);
        weights[part * kSlots + i] = weight.lane[i];
      }
    }
  }

  template <class T>
  __device__ __forceinline__ Lanes<A, kSlots> read(const T* channel) const {
    return Lanes<A, kSlots>::generate([&](int s) {
      A sum = 0;
#pragma unroll
      for (int i = s * kNeighbours; i < (s + 1) * kNeighbours; ++i) {
        if (points[i] >= 0) {
          const auto raw = kernel::cuda::bit_cast<Unrolled<1>::Raw<T>>(channel[points[i]]);
          const A value = Unrolled<1>::widen<A, T>(raw).lane[0];
          sum = kNeighbours > 1 ? sum + weights[i] * value : value;
        }
      }
      return sum;
    });
  }
};

// Channels-first features are read one element at a time, which shared memory does far faster than
// the cache. A thread owns runs of slots, and reads each index once for all the block's channels.
template <class T, int kNeighbours, int kSlots, bool kStaged>
__global__ void __launch_bounds__(kMaxChannelThreads)
    gather_channels(const GatherParams params, const ChannelGrid grid,
                    const kernel::FaultSink faults) {
  kernel::cuda::take_turn();
  const NeighbourIndices& indices = params.indices;
  const auto slot_blocks = static_cast<unsigned>(grid.slot_blocks);
  const int64_t first_slot = blockIdx.x % slot_blocks * grid.slots;
  const int first_channel =
      static_cast<int>(blockIdx.x / slot_blocks % grid.channel_blocks) * grid.channels;
  const int64_t cloud = blockIdx.x / slot_blocks / grid.channel_blocks;
  const int channels = kernel::min(grid.channels, indices.channels - first_channel);
  const int64_t size = indices.points.common_size;

  const T* features =
      static_cast<const T*>(params.features) + (cloud * indices.channels + first_channel) * size;
  if constexpr (kStaged) {
    stage(features, channels * size, kernel::cuda::dynamic_shared<T>());
    features = kernel::cuda::dynamic_shared<T>();
    __syncthreads();
  }
  T* values =
      static_cast<T*>(params.values) + (cloud * indices.channels + first_channel) * indices.slots;
  const int64_t end = kernel::min(first_slot + grid.slots, indices.slots);
  for (int64_t slot = first_slot + thread_in_block() * kSlots; slot < end;
       slot += blockDim.x * kSlots) {
    const SlotRun<Accumulator<T>, kNeighbours, kSlots> run(
        indices, (cloud * indices.slots + slot) * kNeighbours, {0, indices.points.common_size},
        faults);
#pragma unroll 2
    for (int c = 0; c < channels; ++c) {
      Unrolled<kSlots>::store(values + c * indices.slots + slot, run.read(features + c * size));
    }
  }
}

template <class T, int kNeighbours, int kSlots>
void launch_by_channel(const GatherParams& params, const kernel::CudaContext& context) {
  constexpr int64_t kUsualStage = kNeighbours > 1 ? 64 << 10 : 16 << 10;
  constexpr int64_t kMaxChannels = 8;
  const NeighbourIndices& indices = params.indices;
  const kernel::cuda::DeviceLimits limits = kernel::cuda::device_limits();
  const int64_t size = indices.points.common_size;
  const int64_t channel_bytes = std::max<int64_t>(size, 1) * sizeof(T);
  // Staging reads every point, so it needs about as many reads as there are sectors.
  // A small gather is over before a block could have staged anything.
  constexpr int64_t kFewReads = 1 << 20;
  const int64_t reads = indices.entries() * indices.channels;
  const bool is_staged = channel_bytes <= limits.shared_bytes &&
                         indices.slots * kNeighbours * 4 >= size && reads > kFewReads;

  ChannelGrid grid{};
  grid.channels = static_cast<int>(std::min<int64_t>(
      indices.channels,
      is_staged ? std::clamp<int64_t>(kUsualStage / channel_bytes, 1, kMaxChannels)
                : std::clamp<int64_t>(kMaxChannels * reads / kFewReads / kSlots, 1, kMaxChannels)));
  grid.channel_blocks = ceil_div(indices.channels, grid.channels);
  const int64_t shared_bytes = is_staged ? grid.channels * channel_bytes : 0;
  const int threads = shared_bytes > (100 << 10) ? kMaxChannelThreads : kMaxChannelThreads / 2;

  // One wave of blocks that fills the SMs, if each then writes more than it stages, or SMs would
  // else be idle.
  const int64_t columns = int64_t{indices.points.count} * grid.channel_blocks;
  const int64_t step = int64_t{threads} * kSlots;
  const int resident = (kNeighbours > 1 ? 1024 : 2048) / threads;  // by registers
  const int64_t wanted = std::max<int64_t>(1, resident * limits.sm_count / columns);
  const int64_t for_every_sm =
      ceil_div(indices.slots, std::max<int64_t>(1, limits.sm_count / columns));
  const int64_t fewest = is_staged ? std::min(4 * size, for_every_sm) : 0;
  grid.slots = ceil_div(std::max(ceil_div(indices.slots, wanted), fewest), step) * step;
  grid.slot_blocks = ceil_div(indices.slots, grid.slots);
  grid.slots = ceil_div(ceil_div(indices.slots, grid.slot_blocks), int64_t{128}) * 128;
  launch_dependent(is_staged ? gather_channels<T, kNeighbours, kSlots, true>
                             : gather_channels<T, kNeighbours, kSlots, false>,
                   columns * grid.slot_blocks, {threads, shared_bytes}, context, params, grid,
                   context.faults);
}

// A team of lanes owns an entry: a warp where channels are contiguous, else one thread.
template <class T>
__global__ void __launch_bounds__(kPatchThreads)
    weight_gradient(const WeightGradientParams params, int team_bits,
                    const kernel::FaultSink faults) {
  using A = Accumulator<T>;
  const NeighbourIndices& indices = params.indices;
  const int64_t entry = thread_in_grid() >> team_bits;
  if (entry >= indices.entries()) {
    return;
  }
  const int team = 1 << team_bits;
  const int64_t item = entry / indices.neighbours / indices.slots;
  const Span cloud = indices.cloud_of(item);
  const int64_t row = indices.row(entry, cloud, faults);
  const int64_t stride = indices.channels_first ? cloud.size() : 1;
  const int64_t first = indices.channels_first ? int64_t{cloud.begin} * (indices.channels - 1) + row
                                               : row * indices.channels;
  const T* values = static_cast<const T*>(params.values) +
                    item * (indices.channels - 1) * indices.slots + entry / indices.neighbours;
  A sum = 0;
  for (int c = thread_in_block() % team; row >= 0 && c < indices.channels; c += team) {
    sum +=
        Unrolled<1>::load<A>(static_cast<const T*>(params.features) + first + c * stride).lane[0] *
        Unrolled<1>::load<A>(values + c * indices.slots).lane[0];
  }
  for (int step = 1; step < team; step *= 2) {
    sum += __shfl_xor_sync(kernel::cuda::kWholeWarp, sum, step);
  }
  if (thread_in_block() % team == 0) {
    static_cast<A*>(params.out)[entry] = sum;
  }
}

// A thread owns an entry.
__global__ void __launch_bounds__(kPatchThreads)
    resolve(const ResolveParams params, const kernel::FaultSink faults) {
  const NeighbourIndices& indices = params.indices;
  if (const int64_t entry = thread_in_grid(); entry < indices.entries()) {
    const int row =
        indices.row(entry, indices.cloud_of(entry / (indices.slots * indices.neighbours)), faults);
    params.out[entry] = params.without_holes(row, entry / params.centre_entries);
  }
}

}  // namespace
}  // namespace cuda

void run(const GatherParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const NeighbourIndices& indices = params.indices;
  visit_neighbours(indices, [&](auto element, auto count) {
    using T = decltype(element);
    constexpr int kNeighbours = decltype(count)::value;
    if (indices.channels_first && indices.aligned && indices.slots % kWide == 0) {
      launch_by_channel<T, kNeighbours, kWide>(params, context);
    } else if (indices.channels_first) {
      launch_by_channel<T, kNeighbours, 1>(params, context);
    } else {
      visit_patch(indices, [&](auto slots, auto channels) {
        const PatchGrid grid(indices, indices.channels, slots, channels);
        launch_dependent(
            gather_rows<T, kNeighbours, decltype(slots)::value, decltype(channels)::value>,
            grid.blocks(indices), kPatchThreads, context, params, grid, context.faults);
      });
    }
  });
}

void run(const WeightGradientParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const int team_bits = params.indices.channels_first ? 0 : 5;
  kernel::visit_floating(params.indices.dtype, [&](auto element) {
    launch(weight_gradient<decltype(element)>,
           ceil_div<int64_t>(params.indices.entries(), kPatchThreads >> team_bits), kPatchThreads,
           context, params, team_bits, context.faults);
  });
}

void run(const ResolveParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  launch(resolve, ceil_div<int64_t>(params.indices.entries(), kPatchThreads), kPatchThreads,
         context, params, context.faults);
}

}  // namespace offgrid::points
