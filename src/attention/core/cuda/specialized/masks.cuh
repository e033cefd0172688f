// How a producer warp turns a step of the pattern into bit masks. It owns a group of 32 rows, and a
// thread one of them.
#pragma once

#include "attention/core/cuda/specialized/config.cuh"

namespace offgrid::attention {

__device__ __forceinline__ bool is_real(const Sequence& sequence, int sample, Token token) {
  return token.exists() && (sequence.mask == nullptr || sequence.is_real(sample, token.index));
}

// What a row that does not exist computes is never stored.
__device__ __forceinline__ uint8_t state_of_rows(Token row, bool sees_all, bool sees_any) {
  return (ballot(row.exists() && !sees_all) == 0 ? kAllCount : 0) |
         (ballot(row.exists() && sees_any) == 0 ? kNoneCount : 0);
}

// This and the next return the rows' state.
template <int kWords>
__device__ __forceinline__ uint8_t mask_interval(uint32_t (&mask)[kWords], Token row,
                                                 Interval columns) {
  constexpr int kColumns = kWords * kWordBits;
  const int seen = (columns & Interval{0, kColumns}).size();
  const uint8_t state = state_of_rows(row, seen == kColumns, seen > 0);
  if ((state & kAllCount) == 0) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      mask[word] = row.exists() ? columns.bits_from(word * kWordBits) : 0;
    }
  }
  return state;
}

template <class Config, class Iterator, class Row>
__device__ __forceinline__ uint8_t mask_pairs(uint32_t (&mask)[Config::kWords],
                                              const Sequence& keys, const Iterator& iterator,
                                              const Row& row, int group) {
  constexpr bool kTransposed = Config::Role::kTransposed;
  const int sample = iterator.sample();
  uint32_t all = ~0U;
  uint32_t any = 0;
#pragma unroll(std::is_same_v<Iterator, RangeIterator<kTransposed>> ? 1 : Config::kWords)
  for (int word = 0; word < Config::kWords; ++word) {
    const int column = word * kWordBits + lane_id();
    uint32_t bits = 0;
    if constexpr (Iterator::kMasksByColumn) {
      // Most columns see all of the rows or none, which needs no transposition.
      const uint32_t rows = iterator.visible_rows(column, group);
      bits = ballot(rows != 0 && rows != ~0U) == 0 ? ballot(rows != 0) : warp_transpose(rows);
    } else {
      bits = iterator.visible(row, word);
    }
    if (keys.mask != nullptr && kTransposed) {
      bits = is_real(keys, sample, row) ? bits : 0;
    } else if (keys.mask != nullptr) {
      bits &= ballot(is_real(keys, sample, iterator.streamed(column)));
    }
    mask[word] = bits;
    all &= bits;
    any |= bits;
  }
  return state_of_rows(row, all == ~0U, any != 0);
}

template <class Config, class Message, class Iterator, class Row>
__device__ __forceinline__ void write_masks(Message& message, const Sequence& keys,
                                            const Iterator& iterator, const Row& row, int group) {
  auto& mask = message.masks[group * kWarpSize + lane_id()];
  uint8_t state = kAllCount;
  if (keys.mask == nullptr && iterator.has_intervals()) {
    state = mask_interval(mask, row, iterator.columns_seen(row));
  } else if (keys.mask != nullptr || ballot(!iterator.sees_all(row)) != 0) {
    state = mask_pairs<Config>(mask, keys, iterator, row, group);
  }
  if (lane_id() == 0) {
    message.states[group] = state;
  }
}

}  // namespace offgrid::attention
