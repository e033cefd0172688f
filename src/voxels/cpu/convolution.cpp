// A thread owns a tile of slots. For each offset it lists the rows that exist, and multiplies them
// where they lie. Neighbouring slots read the same rows, which so stay in its cache.
#include <algorithm>
#include <array>
#include <vector>

#include "core/kernel/cpu/gemm.h"
#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "voxels/conv_kernels.h"

namespace offgrid::voxels {
namespace {

using kernel::ceil_div;
using kernel::cpu::balanced_for;

constexpr int kTileSlots = 192;

int64_t padded(int channels) {
  return ceil_div<int64_t>(channels, kernel::cpu::kGemmColumns) * kernel::cpu::kGemmColumns;
}

// The slots of one tile that have a source at one offset.
struct Pairs {
  Pairs(const TableView& table, int j, int64_t first_slot) {
    for (int i = 0; i < kTileSlots; ++i) {
      slots[count] = i;
      sources[count] = table.source(j, first_slot + i);
      count += sources[count] >= 0 ? 1 : 0;
    }
  }

  int count = 0;
  std::array<int, kTileSlots> slots{};
  std::array<int, kTileSlots> sources{};
};

template <class A>
void gather_row(const Rows& rows, int row, A* target) {
  std::copy_n(static_cast<const A*>(rows.data) + int64_t{row} * rows.stride, rows.channels, target);
}

template <class A>
void add_row(A* sum, const A* terms, int64_t count) {
  using V = kernel::cpu::Simd<32 / sizeof(A)>;
  int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) {
    V::put(sum + i, V::fetch(sum + i) + V::fetch(terms + i));
  }
  for (; i < count; ++i) {
    sum[i] += terms[i];
  }
}

// [offsets, in channels, padded out channels]
template <class A>
const A* transposed_weights(const ConvParams& p, const kernel::CpuContext& context) {
  const int64_t width = padded(p.out_channels);
  const int64_t rows = int64_t{p.table.offsets} * p.x.channels;
  A* weights = context.scratch->take<A>(rows * width);
  balanced_for(rows, ceil_div<int64_t>(1 << 14, width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const A* column =
          static_cast<const A*>(p.weight) +
          p.table.weight_offset(static_cast<int>(row / p.x.channels)) * p.weight_strides[1] +
          row % p.x.channels * p.weight_strides[2];
      for (int64_t out = 0; out < width; ++out) {
        weights[row * width + out] = out < p.out_channels ? column[out * p.weight_strides[0]] : 0;
      }
    }
  });
  return weights;
}

template <class A>
void convolve(const ConvParams& p, const kernel::CpuContext& context) {
  const int64_t width = padded(p.out_channels);
  const int64_t depth = p.x.channels;
  const A* weights = transposed_weights<A>(p, context);
  balanced_for(ceil_div<int64_t>(p.table.slots, kTileSlots), 1, [&](int64_t begin, int64_t end) {
    std::vector<A> sums(kTileSlots * width);
    for (int64_t first = begin * kTileSlots; first < end * kTileSlots; first += kTileSlots) {
      std::ranges::fill(sums, 0);
      for (int j = 0; j < p.table.offsets; ++j) {
        const Pairs pairs(p.table, j, first);
        kernel::cpu::gemm_on_rows<A>(
            {sums.data(), width, pairs.slots.data()},
            {static_cast<const A*>(p.x.data), p.x.stride, pairs.sources.data()},
            weights + j * depth * width, {pairs.count, width, depth});
      }
      for (int i = 0; i < kTileSlots; ++i) {
        if (const int64_t row = p.table.target(first + i); row >= 0) {
          A* sum = sums.data() + i * width;
          if (p.bias != nullptr) {
            add_row(sum, static_cast<const A*>(p.bias), p.out_channels);
          }
          std::copy_n(sum, p.out_channels, static_cast<A*>(p.out) + row * p.out_channels);
        }
      }
    }
  });
}

// A thread owns one offset in one range of tiles.
template <class A>
void sum_weight_gradient(const WeightGradientParams& p, const kernel::CpuContext& context) {
  constexpr int64_t kItems = 128;
  const int offsets = p.table.offsets;
  const int64_t height = p.dy.channels;
  const int64_t width = padded(p.x.channels);
  const auto tiles = ceil_div<int64_t>(p.table.slots, kTileSlots);
  const auto ranges = std::clamp<int64_t>(tiles / 8, 1, ceil_div<int64_t>(kItems, offsets));
  A* partials = context.scratch->take<A>(ranges * offsets * height * width);
  balanced_for(ranges * offsets, 1, [&](int64_t begin, int64_t end) {
    std::vector<A> dy(kTileSlots * height);
    std::vector<A> x(kTileSlots * width);
    for (int64_t item = begin; item < end; ++item) {
      A* sum = partials + item * height * width;
      std::fill_n(sum, height * width, 0);
      const int64_t range = item / offsets;
      for (int64_t tile = range * tiles / ranges; tile < (range + 1) * tiles / ranges; ++tile) {
        const Pairs pairs(p.table, static_cast<int>(item % offsets), tile * kTileSlots);
        int64_t count = 0;
        for (int i = 0; i < pairs.count; ++i) {
          if (const int row = p.table.target(tile * kTileSlots + pairs.slots[i]); row >= 0) {
            gather_row(p.dy, row, dy.data() + count * height);
            gather_row(p.x, pairs.sources[i], x.data() + count++ * width);
          }
        }
        kernel::cpu::gemm<A>(sum, {dy.data(), 1, height}, x.data(), {height, width, count});
      }
    }
  });
  balanced_for(height, 8, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * offsets; row < end * offsets; ++row) {
      A* sum = static_cast<A*>(p.out) + row * p.x.channels;
      const int j = p.table.weight_offset(static_cast<int>(row % offsets));
      std::fill_n(sum, p.x.channels, 0);
      for (int64_t range = 0; range < ranges; ++range) {
        add_row(sum, partials + ((range * offsets + j) * height + row / offsets) * width,
                p.x.channels);
      }
    }
  });
}

}  // namespace

void run(const ConvParams& params, const kernel::CpuContext& context) {
  (params.arithmetic.dtype == DType::kDouble ? convolve<double> : convolve<float>)(params, context);
}

void run(const WeightGradientParams& params, const kernel::CpuContext& context) {
  (params.arithmetic.dtype == DType::kDouble ? sum_weight_gradient<double>
                                             : sum_weight_gradient<float>)(params, context);
}

}  // namespace offgrid::voxels
