// Gathering, grouping and interpolation, and their derivatives. Each kernel first checks the index
// and turns it into rows of the stack, once for all channels.
#include <algorithm>
#include <span>
#include <vector>

#include "points/cpu/octets.h"
#include "points/kernels.h"

namespace offgrid::points {
namespace cpu {
namespace {

using kernel::Accumulator;
using kernel::cpu::parallel_for;
using Scalar = kernel::cpu::Simd<1>;

constexpr int64_t kGrainElements = 1 << 15;

int64_t grain_for(int64_t elements_each) {
  return kGrainElements / std::max<int64_t>(elements_each, 1) + 1;
}

void resolve(const Taps& taps, int* rows, const kernel::FaultSink& faults) {
  const int64_t per_item = taps.slots * taps.taps;
  parallel_for(taps.entries(), kGrainElements, [&](int64_t entry, int64_t end) {
    for (int cloud = taps.items.cloud_of(static_cast<int>(entry / per_item)); entry < end;
         ++cloud) {
      const Span points = taps.points.span(cloud);
      for (const int64_t last = std::min(end, taps.items.span(cloud).end * per_item); entry < last;
           ++entry) {
        rows[entry] = taps.row(entry, points, faults);
      }
    }
  });
}

// Calls body(lane policy, channel) on whole packs where channels are neighbours, then on the rest.
template <class Body>
void for_channels(const Taps& taps, const Body& body) {
  int channel = 0;
  for (; taps.slots == 1 && channel + kLanes <= taps.channels; channel += kLanes) {
    body(Simd{}, channel);
  }
  for (; channel < taps.channels; ++channel) {
    body(Scalar{}, channel);
  }
}

template <class T, int kTaps>
class Map {
 public:
  using A = Accumulator<T>;

  Map(const Taps& taps, const kernel::CpuContext& context)
      : taps_(taps), rows_(context.scratch->take<int>(taps.entries())) {
    resolve(taps, rows_, context.faults);
  }

  void collect(const T* features, T* values) const {
    const int64_t channels = taps_.channels;
    const int64_t slots = taps_.slots;
    if (taps_.channels_first) {
      for_cloud_channels([&](int64_t cloud, int64_t channel) {
        const int64_t column = column_origin(cloud, channel);
        T* out = values + (cloud * channels + channel) * slots;
        for (int64_t slot = 0; slot < slots; ++slot) {
          Scalar::store(out + slot, blend<Scalar>(cloud * slots + slot, features, column, 1));
        }
      });
      return;
    }
    in_parallel(taps_.items.rows, slots * channels, [&](int64_t item) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        T* out = values + item * channels * slots + slot;
        for_channels(taps_, [&]<class W>(W /*lanes*/, int channel) {
          W::store(out + channel * slots,
                   blend<W>(item * slots + slot, features, channel, channels));
        });
      }
    });
  }

  // Each sum belongs to one thread, which adds to it in the order of the slots.
  void spread(const T* values, A* sums) const {
    const int64_t channels = taps_.channels;
    const int64_t slots = taps_.slots;
    if (taps_.channels_first) {
      for_cloud_channels([&](int64_t cloud, int64_t channel) {
        A* column = sums + column_origin(cloud, channel);
        const Span points = taps_.points.span(static_cast<int>(cloud));
        std::fill_n(column + points.begin, points.size(), A{0});
        const T* in = values + (cloud * channels + channel) * slots;
        for (int64_t slot = 0; slot < slots; ++slot) {
          for_taps(cloud * slots + slot,
                   [&](int row, A weight) { column[row] += weight * Scalar::load<A>(in + slot); });
        }
      });
      return;
    }
    const int64_t work = taps_.entries() * channels / std::max(taps_.points.rows, 1) + channels;
    parallel_for(taps_.points.rows, grain_for(work), [&](int64_t begin, int64_t end) {
      std::fill(sums + begin * channels, sums + end * channels, A{0});
      vectorised(
          [&] { spread_to_rows(values, sums, {static_cast<int>(begin), static_cast<int>(end)}); });
    });
  }

  void correlate(const T* features, const T* values, A* out) const {
    const int64_t channels = taps_.channels;
    const int64_t slots = taps_.slots;
    const int64_t stride = taps_.channels_first ? taps_.points.common_size : 1;
    in_parallel(taps_.entries(), channels, [&](int64_t entry) {
      const int64_t item = entry / kTaps / slots;
      const int64_t row = rows_[entry];
      const int64_t first = taps_.channels_first ? column_origin(item, 0) + row : row * channels;
      const int64_t in = item * (channels - 1) * slots + entry / kTaps;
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
    const int64_t channels = taps_.channels;
    in_parallel(taps_.points.count * channels, taps_.slots + taps_.points.common_size,
                [&](int64_t i) { body(i / channels, i % channels); });
  }

  // In channels-first features, a row of the stack lies this far on.
  [[nodiscard]] int64_t column_origin(int64_t cloud, int64_t channel) const {
    return (cloud * (taps_.channels - 1) + channel) * taps_.points.common_size;
  }

  template <class Body>
  void for_taps(int64_t slot, const Body& body) const {
#pragma GCC unroll 3
    for (int tap = 0; tap < kTaps; ++tap) {
      if (const int row = rows_[slot * kTaps + tap]; row >= 0) {
        body(row, kTaps > 1 ? static_cast<const A*>(taps_.weight)[slot * kTaps + tap] : A{1});
      }
    }
  }

  template <class W>
  auto blend(int64_t slot, const T* features, int64_t origin, int64_t row_stride) const {
    typename W::template Pack<A> sum{};
    for_taps(slot, [&](int row, A weight) {
      const auto part = W::template load<A>(features + (origin + row * row_stride));
      sum = kTaps > 1 ? sum + weight * part : part;
    });
    return sum;
  }

  void spread_to_rows(const T* values, A* sums, Span own) const {
    const int64_t channels = taps_.channels;
    const int64_t slots = taps_.slots;
    for (int64_t item = 0; item < taps_.items.rows; ++item) {
      for (int64_t slot = 0; slot < slots; ++slot) {
        const T* in = values + item * channels * slots + slot;
        for_taps(item * slots + slot, [&](int row, A weight) {
          if (own.holds(row)) {
            for_channels(taps_, [&]<class W>(W /*lanes*/, int channel) {
              A* sum = sums + row * channels + channel;
              W::store(sum, W::template load<A>(sum) +
                                weight * W::template load<A>(in + channel * slots));
            });
          }
        });
      }
    }
  }

  Taps taps_;
  int* rows_;
};

}  // namespace
}  // namespace cpu

void run(const ResolveParams& params, const kernel::CpuContext& context) {
  cpu::resolve(params.taps, params.out, context.faults);
  if (params.points.xyz == nullptr) {
    return;
  }
  const int64_t each = params.centre_entries;
  cpu::parallel_for(params.taps.entries() / each, cpu::grain_for(each),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t centre = begin; centre < end; ++centre) {
                        for (int& row : std::span(params.out + centre * each, each)) {
                          row = params.without_holes(row, centre);
                        }
                      }
                    });
}

void run(const CollectParams& params, const kernel::CpuContext& context) {
  visit_taps(params.taps, [&]<class T>(T /*element*/, auto taps) {
    cpu::Map<T, taps>(params.taps, context)
        .collect(static_cast<const T*>(params.features), static_cast<T*>(params.values));
  });
}

void run(const SpreadParams& params, const kernel::CpuContext& context) {
  visit_taps(params.taps, [&]<class T>(T /*element*/, auto taps) {
    using A = kernel::Accumulator<T>;
    constexpr bool kRounds = kernel::kIsHalfWidth<T>;
    const int64_t count = int64_t{params.taps.points.rows} * params.taps.channels;
    A* sums = kRounds ? context.scratch->take<A>(count) : static_cast<A*>(params.features);
    cpu::Map<T, taps>(params.taps, context).spread(static_cast<const T*>(params.values), sums);
    if constexpr (kRounds) {
      cpu::parallel_for(count, cpu::kGrainElements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          cpu::Scalar::store(static_cast<T*>(params.features) + i, sums[i]);
        }
      });
    }
  });
}

void run(const CorrelateParams& params, const kernel::CpuContext& context) {
  kernel::visit_floating(params.taps.dtype, [&]<class T>(T /*element*/) {
    cpu::Map<T, 3>(params.taps, context)
        .correlate(static_cast<const T*>(params.features), static_cast<const T*>(params.values),
                   static_cast<kernel::Accumulator<T>*>(params.out));
  });
}

}  // namespace offgrid::points
