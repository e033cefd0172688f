// The kernels that make layouts and token masks. A layout has a bit for each pair of blocks: for
// each matrix and row, a bit for each column, in whole words.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"

namespace offgrid::attention {

// The tokens that a fused kernel takes at a time, and those of an MRA block.
constexpr int kTile = 32;

OFFGRID_SHARED_FN constexpr int64_t tiles_in(int64_t count) {
  return kernel::ceil_div<int64_t>(count, kTile);
}

constexpr int kWordBits = 32;

OFFGRID_SHARED_FN constexpr int64_t words_for(int64_t bits) {
  return kernel::ceil_div<int64_t>(bits, kWordBits);
}

struct BitShape {
  int64_t matrices;
  int64_t rows;
  int64_t columns;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t words() const {
    return matrices * rows * words_for(columns);
  }
};

struct PackParams {
  BitShape shape;
  const bool* mask;
  uint32_t* bits;
};

// Turns an integer mask into a bool one. A negative value means an additive mask, and is a fault.
struct TokenMaskParams {
  int64_t count;
  kernel::IndexView values;
  bool* mask;
};

// Sets bits in zeroed words. With `is_flat`, each matrix lists row * columns + column. Without,
// each row lists its columns, or -1.
struct MarkParams {
  BitShape shape;
  bool is_flat;
  int64_t list_length;
  kernel::IndexView lists;
  uint32_t* bits;
};

struct TransposeParams {
  BitShape shape;  // of the source
  const uint32_t* source;
  uint32_t* target;
};

OFFGRID_KERNEL_FN bool has_bit(const uint32_t* row, int64_t column) {
  return (row[column / kWordBits] >> (column % kWordBits) & 1U) != 0;
}

// The word that entry i of the lists sets a bit in, or null.
OFFGRID_KERNEL_FN uint32_t* marked_word(const MarkParams& p, int64_t i,
                                        const kernel::FaultSink& faults, uint32_t& bit) {
  const int64_t value = p.lists[i];
  const int64_t limit = p.shape.columns * (p.is_flat ? p.shape.rows : 1);
  if (!kernel::in_range(value, limit)) {
    if (p.is_flat || value != -1) {
      faults.report({kernel::FaultKind::kIndexOutOfRange, i, value, limit});
    }
    return nullptr;
  }
  const int64_t row = i / p.list_length * (p.is_flat ? p.shape.rows : 1) + value / p.shape.columns;
  const int64_t column = value % p.shape.columns;
  bit = 1U << (column % kWordBits);
  return p.bits + (row * words_for(p.shape.columns) + column / kWordBits);
}

OFFGRID_KERNEL_FN void convert_mask_value(const TokenMaskParams& p, int64_t i,
                                          const kernel::FaultSink& faults) {
  const int64_t value = p.values[i];
  if (value < 0) {
    faults.report({kernel::FaultKind::kNegativeMask, i, value, 0});
  }
  p.mask[i] = value != 0;
}

void run(const PackParams& params, const kernel::CpuContext& context);
void run(const TokenMaskParams& params, const kernel::CpuContext& context);
void run(const MarkParams& params, const kernel::CpuContext& context);
void run(const TransposeParams& params, const kernel::CpuContext& context);

void run(const PackParams& params, const kernel::CudaContext& context);
void run(const TokenMaskParams& params, const kernel::CudaContext& context);
void run(const MarkParams& params, const kernel::CudaContext& context);
void run(const TransposeParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
