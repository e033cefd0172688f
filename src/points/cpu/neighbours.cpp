// Gathering, grouping and interpolation, and their derivatives. Each kernel first checks the index
// and turns it into rows of the stack, once for all channels.
#include <algorithm>
#include <span>
#include <vector>

#include "points/kernels.h"
#include "spatial/cpu/vec8.h"

namespace offgrid::points {
namespace cpu {
namespace {

using namespace spatial;
using namespace spatial::cpu;

using kernel::Accumulator;
using kernel::cpu::parallel_for;
using Scalar = kernel::cpu::Simd<1>;

constexpr int64_t kGrainElements = 1 << 15;

int64_t grain_for(int64_t elements_each) {
  return kGrainElements / std::max<int64_t>(elements_each, 1) + 1;
}

void resolve(const NeighbourIndices& indices, int* rows, const kernel::FaultSink& faults) {
  const int64_t per_item = indices.slots * indices.neighbours;
  parallel_for(indices.entries(), kGrainElements, [&](int64_t entry, int64_t end) {
    for (int cloud = indices.items.cloud_of(static_cast<int>(entry / per_item)); entry < end;
         ++cloud) {
      const Span points = indices.points.span(cloud);
      for (const int64_t last = std::min(end, indices.items.span(cloud).end * per_item);
           entry < last; ++entry) {
        rows[entry] = indices.row(entry, points, faults);
      }
    }
  });
}

// Calls body(lane policy, channel) on whole packs where channels are contiguous, then on the rest.
template <class Body>
void for_channels(const NeighbourIndices& indices, const Body& body) {
  int channel = 0;
  for (; indices.slots == 1 && channel + kLanes <= indices.channels; channel += kLanes) {
    body(Simd{}, channel);
  }
  for (; channel < indices.channels; ++channel) {
    body(Scalar{}, channel);
  }
}

template <class T, int kNeighbours>
class Map {
 public:
  using A = Accumulator<T>;

  Map(const NeighbourIndices& indices, const kernel::CpuContext& context)
      : indices_(indices), rows_(context.scratch->take<int>(indices.entries())) {
    resolve(indices, rows_, context.faults);
  }

  void gather(const T* features, T* values) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    if (indices_.channels_first) {
      for_cloud_channels([&](int64_t cloud, int64_t channel) {
        const int64_t column = column_origin(cloud, channel);
        T* out = values + (cloud * channels + channel) * slots;
        for (int64_t slot = 0; slot < slots; ++slot) {
          Scalar::store(out + slot, blend<Scalar>(cloud * slots + slot, features, column, 1));
        }
      });
      return;
    }
    in_parallel(indices_.items.rows, slots * channels, [&](int64_t item) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        T* out = values + item * channels * slots + slot;
        for_channels(indices_, [&]<class W>(W /*lanes*/, int channel) {
          W::store(out + channel * slots,
                   blend<W>(item * slots + slot, features, channel, channels));
        });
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
        const T* in = values + (cloud * channels + channel) * slots;
        for (int64_t slot = 0; slot < slots; ++slot) {
          for_taps(cloud * slots + slot,
                   [&](int row, A weight) { column[row] += weight * Scalar::load<A>(in + slot); });
        }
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
      const int64_t row = rows_[entry];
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

  template <class Body>
  void for_taps(int64_t slot, const Body& body) const {
#pragma GCC unroll 3
    for (int neighbour = 0; neighbour < kNeighbours; ++neighbour) {
      if (const int row = rows_[slot * kNeighbours + neighbour]; row >= 0) {
        body(row, kNeighbours > 1
                      ? static_cast<const A*>(indices_.weight)[slot * kNeighbours + neighbour]
                      : A{1});
      }
    }
  }

  template <class W>
  auto blend(int64_t slot, const T* features, int64_t origin, int64_t row_stride) const {
    typename W::template Pack<A> sum{};
    for_taps(slot, [&](int row, A weight) {
      const auto part = W::template load<A>(features + (origin + row * row_stride));
      sum = kNeighbours > 1 ? sum + weight * part : part;
    });
    return sum;
  }

  void scatter_to_rows(const T* values, A* sums, Span own) const {
    const int64_t channels = indices_.channels;
    const int64_t slots = indices_.slots;
    for (int64_t item = 0; item < indices_.items.rows; ++item) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        const T* in = values + item * channels * slots + slot;
        for_taps(item * slots + slot, [&](int row, A weight) {
          if (own.holds(row)) {
            for_channels(indices_, [&]<class W>(W /*lanes*/, int channel) {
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
  int* rows_;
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
