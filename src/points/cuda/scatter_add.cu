// The backward pass of gathering, grouping and interpolation. All but small ones sum in rows, where
// one atomic instruction adds a whole sector.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/add_to.cuh"
#include "points/cuda/patches.cuh"
#include "segment/cuda/hub_copies.cuh"

namespace offgrid::points {
namespace cuda {
namespace {

using kernel::Accumulator;
using kernel::ceil_div;
using kernel::cuda::Lanes;
using kernel::cuda::launch_dependent;
using kernel::cuda::Unrolled;
using segment::cuda::HubCopies;

// [points, pitch] sums of some of the channels.
template <class A>
struct Sums {
  A* data;
  int first_channel;
  int channels;
  int pitch;
  HubCopies<A> hubs;

  // A hub's row becomes a number below -1 that names its slot.
  [[nodiscard]] __device__ __forceinline__ int encode(int row) const {
    const int slot = hubs.slot_of(row);
    return slot < 0 ? row : -2 - slot;
  }

  [[nodiscard]] __device__ __forceinline__ A* target(int encoded) const {
    return encoded >= 0 ? data + int64_t{encoded} * pitch : hubs.copy(-2 - encoded);
  }
};

struct RowOfEntry {
  NeighbourIndices indices;

  __device__ int operator()(int64_t entry) const {
    const Span cloud = indices.cloud_of(entry / (indices.slots * indices.neighbours));
    const int64_t point = indices.index[entry];
    return kernel::in_range(point, cloud.size()) ? cloud.begin + static_cast<int>(point) : -1;
  }
};

// The spare slots of a ball all name one point, so a thread first adds up its runs of equal rows.
// If kRagged, it reads its patch an element at a time, and adds zeros for what lies beyond the
// values.
template <class T, int kNeighbours, int kSlots, int kChannels, bool kRagged>
__global__ void __launch_bounds__(kPatchThreads)
    scatter_to_rows(const ScatterAddParams params, const PatchGrid grid,
                    const Sums<Accumulator<T>> sums, const kernel::FaultSink faults) {
  using A = Accumulator<T>;
  using Row = Unrolled<kChannels>;
  kernel::cuda::take_turn();
  const NeighbourIndices& indices = params.indices;
  Patch<A, kNeighbours, kSlots, kRagged> patch;
  if (!patch.find(indices, grid, faults)) {
    return;
  }
#pragma unroll
  for (int i = 0; i < kSlots * kNeighbours; ++i) {
    int& row = patch.rows[i / kNeighbours][i % kNeighbours];
    row = sums.encode(row);
  }
  const auto* __restrict__ values = static_cast<const T*>(params.values);
  for (int channel = patch.first_patch * kChannels; channel < sums.channels;
       channel += patch.patch_step * kChannels) {
    const T* first = values + patch.value_offset(indices, sums.first_channel + channel);
    Lanes<A, kChannels> parts[kSlots];
    if constexpr (kRagged) {
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        parts[s] = Lanes<A, kChannels>::generate([&](int c) {
          return s < patch.slots_left(indices) && channel + c < sums.channels
                     ? Unrolled<1>::load<A>(first + c * indices.slots + s).lane[0]
                     : A{0};
        });
      }
    } else if constexpr (kSlots == 1) {
      parts[0] = Row::template load<A>(first);
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const auto run = Unrolled<kSlots>::template load<A>(first + c * indices.slots);
#pragma unroll
        for (int s = 0; s < kSlots; ++s) {
          parts[s].lane[c] = run.lane[s];
        }
      }
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const int next = kernel::min(s + 1, kSlots - 1);
      if (kNeighbours == 1 && next > s && patch.rows[next][0] == patch.rows[s][0]) {
        parts[next] = parts[next] + parts[s];
        continue;
      }
#pragma unroll
      for (int t = 0; t < kNeighbours; ++t) {
        if (const int row = patch.rows[s][t];
            row != -1 && (!kRagged || kNeighbours == 1 || s < patch.slots_left(indices))) {
          kernel::cuda::add_to(sums.target(row) + channel,
                               parts[s] * Row::splat(patch.weights[s][t]));
        }
      }
    }
  }
}

// A thread owns one channel of an entry, and adds it straight to the features. Neighbouring threads
// take neighbouring channels if the features are rows.
template <class A, int kNeighbours>
__global__ void __launch_bounds__(kPatchThreads)
    scatter_elements(const ScatterAddParams params, const kernel::FaultSink faults) {
  kernel::cuda::take_turn();
  const NeighbourIndices& indices = params.indices;
  const auto element = static_cast<int>(kernel::cuda::thread_in_grid());
  const auto entries = static_cast<int>(indices.entries());
  if (element >= entries * indices.channels) {
    return;
  }
  const int entry = indices.channels_first ? element % entries : element / indices.channels;
  const int channel = indices.channels_first ? element / entries : element % indices.channels;
  const auto slots = static_cast<int>(indices.slots);
  const int item = entry / kNeighbours / slots;
  const A value = static_cast<const A*>(
      params.values)[(item * (indices.channels - 1) + channel) * slots + entry / kNeighbours];
  const A weight = kNeighbours > 1 ? static_cast<const A*>(indices.weight)[entry] : 1;
  const Span cloud = indices.cloud_of(item);
  if (const int64_t row = indices.row(entry, cloud, faults); row >= 0) {
    const int64_t offset = indices.channels_first ? int64_t{cloud.begin} * (indices.channels - 1) +
                                                        int64_t{channel} * cloud.size() + row
                                                  : row * indices.channels + channel;
    atomicAdd(static_cast<A*>(params.features) + offset, weight * value);
  }
}

// Whether passes over a workspace, or patches that no vector fits, would cost more than they save.
// Atomics on one address wait for each other, so there must be few entries, and few for each point.
bool goes_by_element(const NeighbourIndices& indices) {
  const int64_t elements = indices.entries() * indices.channels;
  const bool has_vectors =
      !indices.channels_first && indices.aligned && indices.channels % kWide == 0;
  return !has_vectors && elements > 0 && indices.entries() < 1 << 18 &&
         indices.entries() <= int64_t{128} * indices.points.rows &&
         (elements < 3 << 18 ||
          (elements < 1 << 30 &&
           (indices.channels_first ? 2 : 1) * indices.entries() < indices.points.rows));
}

constexpr int kTilePoints = 128;
constexpr int kTileChannels = 16;

// Moves sums to the features, in their dtype and layout, and clears them for the next channels. A
// block owns a tile, which it transposes in shared memory.
template <class T>
__global__ void __launch_bounds__(kPatchThreads)
    deliver(const ScatterAddParams params, const Sums<Accumulator<T>> sums) {
  using A = Accumulator<T>;
  __shared__ A tile[kTileChannels][kTilePoints + 2];
  kernel::cuda::take_turn();
  const NeighbourIndices& indices = params.indices;
  const int channel_tiles = ceil_div(sums.channels, kTileChannels);
  const int first_channel = static_cast<int>(blockIdx.x % channel_tiles) * kTileChannels;
  const int first_row = static_cast<int>(blockIdx.x / channel_tiles) * kTilePoints;
  const int channels = kernel::min(kTileChannels, sums.channels - first_channel);
  const int thread = kernel::cuda::thread_in_block();
  auto* features = static_cast<T*>(params.features);

  constexpr int kRowsAtOnce = kPatchThreads / kTileChannels;
  const int own_channel = thread % kTileChannels;
  A loaded[kTilePoints / kRowsAtOnce];
  const auto for_each_row = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kTilePoints / kRowsAtOnce; ++i) {
      const int place = i * kRowsAtOnce + thread / kTileChannels;
      if (const int64_t row = first_row + place;
          row < indices.points.rows && own_channel < channels) {
        body(loaded[i], sums.data[row * sums.pitch + first_channel + own_channel], place);
      }
    }
  };
  const auto load = [](A& value, const A& sum, int /*place*/) { value = sum; };
  for_each_row(load);
  // Hubs are rare, so the loads above do not wait for this test.
  if (sums.hubs.has_any(first_row, kTilePoints) && own_channel < channels) {
#pragma unroll 1
    for (int row = first_row + thread / kTileChannels; row - first_row < kTilePoints;
         row += kRowsAtOnce) {
      if (const int slot = sums.hubs.slot_of(row); slot >= 0) {
        const int column = first_channel + own_channel;
        sums.data[int64_t{row} * sums.pitch + column] += sums.hubs.take(slot, column);
      }
    }
    for_each_row(load);
  }
  for_each_row([&](A value, A& sum, int place) {
    sum = 0;
    if (indices.channels_first) {
      tile[own_channel][place] = value;
    } else {
      Unrolled<1>::store(features + int64_t{first_row + place} * indices.channels +
                             sums.first_channel + first_channel + own_channel,
                         Unrolled<1>::splat(value));
    }
  });
  __syncthreads();

  const int place = thread % kTilePoints;
  if (const int row = first_row + place; indices.channels_first && row < indices.points.rows) {
    const int64_t size = indices.points.common_size;
    const int64_t cloud = indices.points.cloud_of(row);
    T* column = features +
                (cloud * (indices.channels - 1) + sums.first_channel + first_channel) * size + row;
    for (int c = thread / kTilePoints; c < channels; c += kPatchThreads / kTilePoints) {
      Unrolled<1>::store(column + c * size, Unrolled<1>::splat(tile[c][place]));
    }
  }
}

template <class T, int kNeighbours>
void scatter_add(const ScatterAddParams& params, const kernel::CudaContext& context) {
  using A = Accumulator<T>;
  const NeighbourIndices& indices = params.indices;
  const int64_t rows = indices.points.rows;
  if constexpr (std::is_same_v<T, A>) {
    if (goes_by_element(indices)) {
      segment::cuda::clear(static_cast<A*>(params.features), rows * indices.channels, context);
      launch_dependent(scatter_elements<A, kNeighbours>,
                       ceil_div<int64_t>(indices.entries() * indices.channels, kPatchThreads),
                       kPatchThreads, context, params, context.faults);
      return;
    }
  }
  const bool has_whole_rows = indices.aligned && indices.channels % kWide == 0;
  const auto add_up = [&](const Sums<A>& sums) {
    const auto start = [&](auto* entry, int slots, int channels) {
      const PatchGrid grid(indices, sums.pitch, slots, channels);
      launch_dependent(entry, grid.blocks(indices), kPatchThreads, context, params, grid, sums,
                       context.faults);
    };
    if (indices.slots > 1 && (has_whole_rows || sums.data != params.features)) {
      start(has_whole_rows && indices.slots % kWide == 0
                ? scatter_to_rows<T, kNeighbours, kWide, kWide, false>
                : scatter_to_rows<T, kNeighbours, kWide, kWide, true>,
            kWide, kWide);
    } else if (has_whole_rows) {
      start(scatter_to_rows<T, kNeighbours, 1, kWide, false>, 1, kWide);
    } else {
      start(scatter_to_rows<T, kNeighbours, 1, 1, false>, 1, 1);
    }
  };
  const auto cleared = [&](A* data, int columns) {
    const auto hubs = HubCopies<A>::for_rows(indices.entries(), rows, columns, context);
    clear_and_find_hubs(data, rows * columns, hubs, indices.entries(), RowOfEntry{indices},
                        context);
    return hubs;
  };
  // Padded rows take four channels to an atomic, which repays moving them if each is hit often.
  const bool pads = !has_whole_rows && indices.slots > 1 && indices.entries() >= 4 * rows;
  if (std::is_same_v<T, A> && !indices.channels_first && !pads) {
    A* features = static_cast<A*>(params.features);
    const HubCopies<A> hubs = cleared(features, indices.channels);
    add_up({features, 0, indices.channels, indices.channels, hubs});
    add_hub_copies(hubs, features, 1, rows, indices.channels, context);
    return;
  }
  const auto in_patches = [](int channels) { return ceil_div(channels, kWide) * kWide; };
  // Taking a few channels at a time bounds the workspace, and keeps it in the L2 cache.
  constexpr int64_t kWorkspaceBytes = 24 << 20;
  const int64_t tiles = kWorkspaceBytes / (std::max<int64_t>(rows, 1) * kTileChannels * sizeof(A));
  const auto step = static_cast<int>(
      std::min<int64_t>(std::max<int64_t>(tiles, 1) * kTileChannels, in_patches(indices.channels)));
  A* workspace = context.scratch->take<A>(rows * step);
  const HubCopies<A> hubs = cleared(workspace, step);
  for (int first = 0; first < indices.channels; first += step) {
    const int channels = std::min(step, indices.channels - first);
    const Sums<A> sums{workspace, first, channels, in_patches(channels), hubs};
    add_up(sums);
    launch_dependent(deliver<T>,
                     ceil_div<int64_t>(rows, kTilePoints) * ceil_div(sums.channels, kTileChannels),
                     kPatchThreads, context, params, sums);
  }
}

}  // namespace
}  // namespace cuda

void run(const ScatterAddParams& params, const kernel::CudaContext& context) {
  visit_neighbours(params.indices, [&](auto element, auto count) {
    cuda::scatter_add<decltype(element), decltype(count)::value>(params, context);
  });
}

}  // namespace offgrid::points
