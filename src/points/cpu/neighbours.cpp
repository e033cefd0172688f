// Gathering, grouping and interpolation, and their derivatives. Each kernel first checks the index
// and turns it into rows of the stack, once for all channels.
#include <algorithm>
#include <array>
#include <span>
#include <type_traits>

#include "points/kernels.h"
#include "segment/cpu/tiles.h"
#include "spatial/cpu/vec8.h"

namespace offgrid::points {
namespace cpu {
namespace {

using namespace spatial;
using namespace spatial::cpu;

using kernel::Accumulator;
using kernel::cpu::parallel_for;
using segment::cpu::Packs;
using Scalar = kernel::cpu::Simd<1>;

constexpr int64_t kGrainElements = 1 << 15;

int64_t grain_for(int64_t elements_each) {
  return kGrainElements / std::max<int64_t>(elements_each, 1) + 1;
}

// Resolves entries of one cloud in blocks without a branch, which the compiler makes vector code.
// Returns how many it did: it leaves a last short block, and stops at one with a bad index.
template <class Index>
int64_t resolve_blocks(const Index* __restrict__ given, int64_t count, Span cloud,
                       int* __restrict__ rows) {
  using Unsigned = std::make_unsigned_t<Index>;
  constexpr int kBlock = 32;
  const auto size = static_cast<Unsigned>(cloud.size());
  int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    Index is_bad = 0;
    for (int i = 0; i < kBlock; ++i) {
      const Index point = given[done + i];
      is_bad |= static_cast<Unsigned>(point) + 1 > size ? 1 : 0;  // -1 is allowed
      rows[done + i] =
          static_cast<int>(static_cast<uint32_t>(point) + (point < 0 ? 0 : cloud.begin));
    }
    if (is_bad != 0) {
      break;
    }
  }
  return done;
}

void resolve(const NeighbourIndices& indices, int* rows, const kernel::FaultSink& faults) {
  const int64_t per_item = indices.slots * indices.neighbours;
  parallel_for(indices.entries(), kGrainElements, [&](int64_t entry, int64_t end) {
    for (int cloud = indices.items.cloud_of(static_cast<int>(entry / per_item)); entry < end;
         ++cloud) {
      const Span points = indices.points.span(cloud);
      const int64_t last = std::clamp(indices.items.span(cloud).end * per_item, entry, end);
      kernel::visit_integer(indices.index.is_int64, [&]<class Index>(Index /*key*/) {
        const auto* given = static_cast<const Index*>(indices.index.data);
        vectorised(
            [&] { entry += resolve_blocks(given + entry, last - entry, points, rows + entry); });
      });
      for (; entry < last; ++entry) {
        rows[entry] = indices.row(entry, points, faults);
      }
    }
  });
}

// Calls body(lane policy, channel) on whole packs where channels are contiguous, then on the rest.
template <class Body>
void for_channels(int channels, bool are_contiguous, const Body& body) {
  int channel = 0;
  for (; are_contiguous && channel + kLanes <= channels; channel += kLanes) {
    body(Simd{}, channel);
  }
  for (; channel < channels; ++channel) {
    body(Scalar{}, channel);
  }
}

// The rows that slots read, and their weights. Loops take a copy, which their stores cannot alias.
template <class T, int kNeighbours>
struct Taps {
  using A = Accumulator<T>;

  const int* rows;
  const A* weights;

  template <class Body>
  void for_each(int64_t slot, const Body& body) const {
#pragma GCC unroll 3
    for (int neighbour = 0; neighbour < kNeighbours; ++neighbour) {
      if (const int row = rows[slot * kNeighbours + neighbour]; row >= 0) [[likely]] {
        body(row, kNeighbours > 1 ? weights[slot * kNeighbours + neighbour] : A{1});
      }
    }
  }

  template <class W>
  auto blend(int64_t slot, const T* features, int64_t origin, int64_t row_stride) const {
    typename W::template Pack<A> sum{};
    for_each(slot, [&](int row, A weight) {
      const auto part = W::template load<A>(features + (origin + row * row_stride));
      sum = kNeighbours > 1 ? sum + W::splat(weight) * part : part;
    });
    return sum;
  }

  // One channel of `count` slots from `first` on.
  static void blend_run(Taps taps, int64_t first, int64_t count, const T* features, int64_t origin,
                        int64_t row_stride, T* out) {
#pragma GCC unroll 4
    for (int64_t slot = 0; slot < count; ++slot) {
      Scalar::store(out + slot,
                    taps.template blend<Scalar>(first + slot, features, origin, row_stride));
    }
  }

  // All channels of one slot, whose taps are copied so that they stay in registers.
  template <class W>
  void blend_row(int64_t slot, const Packs<W>& packs, int64_t channels, const T* features,
                 T* out) const {
    std::array<int, kNeighbours> own_rows;
    std::array<A, kNeighbours> own_weights;
#pragma GCC unroll 3
    for (int neighbour = 0; neighbour < kNeighbours; ++neighbour) {
      own_rows[neighbour] = rows[slot * kNeighbours + neighbour];
      own_weights[neighbour] = kNeighbours > 1 ? weights[slot * kNeighbours + neighbour] : A{1};
    }
    const Taps own{own_rows.data(), own_weights.data()};
    packs.for_each([&](int64_t /*pack*/, int64_t channel) {
      W::store(out + channel, own.template blend<W>(0, features, channel, channels));
    });
  }

  static void add_run(Taps taps, int64_t first, int64_t count, const T* in, A* column) {
    for (int64_t slot = 0; slot < count; ++slot) {
      taps.for_each(first + slot,
                    [&](int row, A weight) { column[row] += weight * Scalar::load<A>(in + slot); });
    }
  }
};

template <class T, int kNeighbours>
class Map {
 public:
  using A = Accumulator<T>;

  Map(const NeighbourIndices& indices, const kernel::CpuContext& context) : indices_(indices) {
    int* rows = context.scratch->take<int>(indices.entries());
    resolve(indices, rows, context.faults);
    taps_ = {rows, static_cast<const A*>(indices.weight)};
  }

  void gather(const T* features, T* values) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    if (indices_.channels_first) {
      for_cloud_channels([&](int64_t cloud, int64_t channel) {
        OwnTaps::blend_run(taps_, cloud * slots, slots, features, column_origin(cloud, channel), 1,
                           values + (cloud * channels + channel) * slots);
      });
      return;
    }
    if (slots == 1) {
      gather_rows(features, values);
      return;
    }
    in_parallel(indices_.items.rows, slots * channels, [&](int64_t item) {
      T* out = values + item * channels * slots;
      for (int64_t channel = 0; channel < channels; ++channel) {
        OwnTaps::blend_run(taps_, item * slots, slots, features, channel, channels,
                           out + channel * slots);
      }
    });
  }

  // Each sum belongs to one thread, which adds to it in the order of the slots.
  void scatter_add(const T* values, A* sums) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    if (indices_.channels_first) {
      for_cloud_channels([&](int64_t cloud, int64_t channel) {
        A* column = sums + column_origin(cloud, channel);
        const Span points = indices_.points.span(static_cast<int>(cloud));
        std::fill_n(column + points.begin, points.size(), A{0});
        OwnTaps::add_run(taps_, cloud * slots, slots, values + (cloud * channels + channel) * slots,
                         column);
      });
      return;
    }
    const int64_t work =
        indices_.entries() * channels / std::max(indices_.points.rows, 1) + channels;
    parallel_for(indices_.points.rows, grain_for(work), [&](int64_t begin, int64_t end) {
      std::fill(sums + begin * channels, sums + end * channels, A{0});
      vectorised(
          [&] { scatter_to_rows(values, sums, {static_cast<int>(begin), static_cast<int>(end)}); });
    });
  }

  void weight_gradient(const T* features, const T* values, A* out) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    const int64_t stride = indices_.channels_first ? indices_.points.common_size : 1;
    in_parallel(indices_.entries(), channels, [&](int64_t entry) {
      const int64_t item = entry / kNeighbours / slots;
      const int64_t row = taps_.rows[entry];
      const int64_t first = indices_.channels_first ? column_origin(item, 0) + row : row * channels;
      const int64_t in = item * (channels - 1) * slots + entry / kNeighbours;
      A sum = 0;
      for (int64_t c = 0; row >= 0 && c < channels; ++c) {
        sum += Scalar::load<A>(features + first + c * stride) *
               Scalar::load<A>(values + (in + c * slots));
      }
      out[entry] = sum;
    });
  }

 private:
  using OwnTaps = Taps<T, kNeighbours>;

  template <class Body>
  static void in_parallel(int64_t count, int64_t elements_each, const Body& body) {
    parallel_for(count, grain_for(elements_each), [&](int64_t begin, int64_t end) {
      vectorised([&] {
        for (int64_t i = begin; i < end; ++i) {
          body(i);
        }
      });
    });
  }

  void gather_rows(const T* features, T* values) const {
    constexpr int64_t kRowElements = 16;  // that take as long as a row's taps do
    const int64_t channels = indices_.channels;
    segment::cpu::visit_sum_lanes<T>(channels, [&]<class W>(W /*lanes*/) {
      parallel_for(indices_.items.rows, grain_for(channels + kRowElements),
                   [&](int64_t begin, int64_t end) {
                     segment::cpu::compiled_for<W>([=, taps = taps_] {
                       const auto packs = Packs<W>::whole_row(channels);
                       for (int64_t item = begin; item < end; ++item) {
                         taps.blend_row(item, packs, channels, features, values + item * channels);
                       }
                     });
                   });
    });
  }

  template <class Body>
  void for_cloud_channels(const Body& body) const {
    const int64_t channels = indices_.channels;
    in_parallel(indices_.points.count * channels, indices_.slots + indices_.points.common_size,
                [&](int64_t i) { body(i / channels, i % channels); });
  }

  // In channels-first features, a row of the stack lies this far on.
  [[nodiscard]] int64_t column_origin(int64_t cloud, int64_t channel) const {
    return (cloud * (indices_.channels - 1) + channel) * indices_.points.common_size;
  }

  void scatter_to_rows(const T* values, A* sums, Span own) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    for (int64_t item = 0; item < indices_.items.rows; ++item) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        const T* in = values + item * channels * slots + slot;
        taps_.for_each(item * slots + slot, [&](int row, A weight) {
          if (own.holds(row)) {
            for_channels(indices_.channels, slots == 1, [&]<class W>(W /*lanes*/, int channel) {
              A* sum = sums + row * channels + channel;
              W::store(sum, W::template load<A>(sum) +
                                weight * W::template load<A>(in + channel * slots));
            });
          }
        });
      }
    }
  }

  NeighbourIndices indices_;
  OwnTaps taps_{};
};

}  // namespace
}  // namespace cpu

void run(const ResolveParams& params, const kernel::CpuContext& context) {
  cpu::resolve(params.indices, params.out, context.faults);
  if (params.points.xyz == nullptr) {
    return;
  }
  const int64_t each = params.centre_entries;
  cpu::parallel_for(params.indices.entries() / each, cpu::grain_for(each),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t centre = begin; centre < end; ++centre) {
                        for (int& row : std::span(params.out + centre * each, each)) {
                          row = params.without_holes(row, centre);
                        }
                      }
                    });
}

void run(const GatherParams& params, const kernel::CpuContext& context) {
  visit_neighbours(params.indices, [&]<class T>(T /*element*/, auto neighbours) {
    cpu::Map<T, neighbours>(params.indices, context)
        .gather(static_cast<const T*>(params.features), static_cast<T*>(params.values));
  });
}

void run(const ScatterAddParams& params, const kernel::CpuContext& context) {
  visit_neighbours(params.indices, [&]<class T>(T /*element*/, auto neighbours) {
    using A = kernel::Accumulator<T>;
    constexpr bool kRounds = kernel::kIsHalfWidth<T>;
    const int64_t count = int64_t{params.indices.points.rows} * params.indices.channels;
    A* sums = kRounds ? context.scratch->take<A>(count) : static_cast<A*>(params.features);
    cpu::Map<T, neighbours>(params.indices, context)
        .scatter_add(static_cast<const T*>(params.values), sums);
    if constexpr (kRounds) {
      cpu::parallel_for(count, cpu::kGrainElements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          cpu::Scalar::store(static_cast<T*>(params.features) + i, sums[i]);
        }
      });
    }
  });
}

void run(const WeightGradientParams& params, const kernel::CpuContext& context) {
  kernel::visit_floating(params.indices.dtype, [&]<class T>(T /*element*/) {
    cpu::Map<T, 3>(params.indices, context)
        .weight_gradient(static_cast<const T*>(params.features),
                         static_cast<const T*>(params.values),
                         static_cast<kernel::Accumulator<T>*>(params.out));
  });
}

}  // namespace offgrid::points
