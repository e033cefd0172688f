#include <algorithm>
#include <bit>
#include <cstdint>

#include "attention/layout/kernels.h"
#include "core/kernel/cpu/parallel.h"

namespace offgrid::attention {

void run(const PackParams& params, const kernel::CpuContext& /*context*/) {
  const int64_t words = tiles_in(params.shape.columns);
  kernel::cpu::parallel_for(params.shape.words(), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t word = begin; word < end; ++word) {
      const int64_t first = word % words * kTile;
      const bool* flags = params.mask + (word / words * params.shape.columns + first);
      uint32_t bits = 0;
      for (int bit = 0; bit < std::min<int64_t>(kTile, params.shape.columns - first); ++bit) {
        bits |= (flags[bit] ? 1U : 0U) << bit;
      }
      params.bits[word] = bits;
    }
  });
}

void run(const TokenMaskParams& params, const kernel::CpuContext& context) {
  for (int64_t i = 0; i < params.count; ++i) {
    convert_mask_value(params, i, context.faults);
  }
}

void run(const MarkParams& params, const kernel::CpuContext& context) {
  const int64_t count =
      params.shape.matrices * (params.is_flat ? 1 : params.shape.rows) * params.list_length;
  for (int64_t i = 0; i < count; ++i) {
    uint32_t bit = 0;
    if (uint32_t* word = marked_word(params, i, context.faults, bit); word != nullptr) {
      *word |= bit;
    }
  }
}

void run(const TransposeParams& params, const kernel::CpuContext& /*context*/) {
  const auto [matrices, rows, columns] = params.shape;
  const int64_t across = tiles_in(columns);
  const int64_t down = tiles_in(rows);
  std::fill_n(params.target, matrices * columns * down, 0);
  for (int64_t word = 0; word < params.shape.words(); ++word) {
    const int64_t row = word / across % rows;
    const int64_t first = word / across / rows * columns + word % across * kTile;
    for (uint32_t bits = params.source[word]; bits != 0; bits &= bits - 1) {
      params.target[(first + std::countr_zero(bits)) * down + row / kTile] |= 1U << (row % kTile);
    }
  }
}

}  // namespace offgrid::attention
