// What the CPU and CUDA kernels must agree on.
#pragma once

#include <cstdint>
#include <cstring>

#include "attention/kernels.h"

namespace offgrid::attention {

OFFGRID_KERNEL_FN bool has_bit(const uint32_t* row, int64_t column) {
  return (row[column / kTile] >> (column % kTile) & 1U) != 0;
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
  bit = 1U << (column % kTile);
  return p.bits + (row * tiles_in(p.shape.columns) + column / kTile);
}

OFFGRID_KERNEL_FN void convert_mask_value(const TokenMaskParams& p, int64_t i,
                                          const kernel::FaultSink& faults) {
  const int64_t value = p.values[i];
  if (value < 0) {
    faults.report({kernel::FaultKind::kNegativeMask, i, value, 0});
  }
  p.mask[i] = value != 0;
}

struct BlockPair {
  int64_t row;
  int64_t column;
  bool is_valid;
};

// Entry i, counted over all matrices. One that is out of range is reported.
OFFGRID_KERNEL_FN BlockPair pair_at(const Entries& entries, int64_t i,
                                    const kernel::FaultSink& faults) {
  const int64_t index = entries.indices[i];
  if (!kernel::in_range(index, entries.rows * entries.columns)) {
    faults.report({kernel::FaultKind::kIndexOutOfRange, i, index, entries.rows * entries.columns});
    return {0, 0, false};
  }
  if (const auto low = static_cast<uint32_t>(index); (index | entries.columns) >> 32 == 0) {
    // Far fewer instructions on a GPU.
    return {low / static_cast<uint32_t>(entries.columns),
            low % static_cast<uint32_t>(entries.columns), true};
  }
  return {index / entries.columns, index % entries.columns, true};
}

// The layout's row for a block of the owned side. `head` is the query's.
OFFGRID_KERNEL_FN const uint32_t* layout_row(const AttentionParams& p, int64_t sample, int head,
                                             int block, int words) {
  return p.bits +
         (sample * p.bits_batch_stride + head * p.bits_head_stride + int64_t{block} * words);
}

OFFGRID_KERNEL_FN bool is_in_future(const AttentionParams& p, int query, int key) {
  return p.causal && key - query > p.keys.length - p.queries.length;
}

// Philox 4x32-10. One call decides the four pairs of queries {i, i ^ 8} and keys {j, j ^ 8}, which
// one lane of a tensor core tile holds whichever side it owns.
class Dropout {
 public:
  struct Patch {
    uint32_t word[4];
  };

  OFFGRID_KERNEL_FN explicit Dropout(const AttentionParams& p)
      : seed_(p.seeds != nullptr ? p.seeds[0] : 0),
        offset_(p.seeds != nullptr ? p.seeds[1] : 0),
        threshold_(static_cast<uint32_t>(p.dropout * 0x1p32)) {}

  // `head` counts over all samples.
  [[nodiscard]] OFFGRID_KERNEL_FN Patch patch(int64_t head, int query, int key) const {
    const uint64_t stream = offset_ + head;
    Patch state{{query & ~8U, key & ~8U, static_cast<uint32_t>(stream),
                 static_cast<uint32_t>(stream >> 32U)}};
    auto low_key = static_cast<uint32_t>(seed_);
    auto high_key = static_cast<uint32_t>(seed_ >> 32U);
    for (int round = 0; round < 10; ++round) {
      const uint64_t a = uint64_t{0xD2511F53} * state.word[0];
      const uint64_t b = uint64_t{0xCD9E8D57} * state.word[2];
      state = {{static_cast<uint32_t>(b >> 32U) ^ state.word[1] ^ low_key, static_cast<uint32_t>(b),
                static_cast<uint32_t>(a >> 32U) ^ state.word[3] ^ high_key,
                static_cast<uint32_t>(a)}};
      low_key += 0x9E3779B9;
      high_key += 0xBB67AE85;
    }
    return state;
  }

  // The halves are bit 3 of the query and of the key.
  [[nodiscard]] OFFGRID_KERNEL_FN bool keeps(const Patch& patch, int query_half,
                                             int key_half) const {
    return patch.word[2 * query_half + key_half] >= threshold_;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool keeps(int64_t head, int query, int key) const {
    return keeps(patch(head, query, key), query / 8 % 2, key / 8 % 2);
  }

 private:
  uint64_t seed_;
  uint64_t offset_;
  uint32_t threshold_;
};

// An unsigned number that sorts as `value` does. Every NaN is the highest.
template <class A>
OFFGRID_KERNEL_FN kernel::Bits<sizeof(A)> sortable(A value) {
  using Key = kernel::Bits<sizeof(A)>;
  constexpr Key kSign = Key{1} << (8 * sizeof(A) - 1);
  Key bits = 0;
  memcpy(&bits, &value, sizeof bits);
  const Key key = (bits & kSign) != 0 ? ~bits : bits | kSign;
  return value <= kernel::kInfinity<A> ? key : ~Key{0};
}

// A live pair's rank in MRA-2's selection. It is never 0, which stands for a pair that is not live.
template <class A>
OFFGRID_KERNEL_FN kernel::Bits<sizeof(A)> selection_key(const SelectParams& p, int row, int column,
                                                        A logit, A row_max) {
  constexpr A kPriorBonus = 5000;
  const int distance = row < column ? column - row : row - column;
  const int priors = (row < p.first_blocks ? 1 : 0) + (column < p.first_blocks ? 1 : 0) +
                     (p.diagonal_blocks > 0 && distance <= p.diagonal_blocks / 2 ? 1 : 0);
  return sortable(logit - row_max + kPriorBonus * static_cast<A>(priors));
}

}  // namespace offgrid::attention
