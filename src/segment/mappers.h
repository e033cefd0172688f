// Gathers and index expansion for both engines. segments.h describes what a mapper is.
#pragma once

#include <cstdint>
#include <type_traits>

#include "segment/kernels.h"

namespace offgrid::segment {

// T is any type of the elements' size.
template <class T, class W>
struct Repeat : RowWriter<T, W, GatherParams> {
  using Shared = typename W::template Raw<T>;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t /*group*/, int64_t offset) const {
    return W::fetch(static_cast<const T*>(this->params.src) + offset);
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, Shared value, NoInput::Row /*row*/,
                               int64_t /*position*/) const {
    W::put(this->target(offset), value);
  }
};

// The backward of mean.
template <class T, class W>
struct RepeatDivided : RowWriter<T, W, GatherParams> {
  using A = kernel::Accumulator<T>;
  using Values = Elements<T, A, W>;
  using Shared = typename Values::Pack;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t group, int64_t offset) const {
    const A divisor = static_cast<const A*>(this->params.divisor)[group];
    return Values::load(this->params.src, offset) / Values::splat(divisor);
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, Shared value, NoInput::Row /*row*/,
                               int64_t /*position*/) const {
    Values::store(this->params.out, offset, value);
  }
};

// The backward of min and max. T is the unsigned type of the elements' size.
template <class T, class W>
struct RepeatAtArg : RowWriter<T, W, GatherParams> {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  using Values = Elements<T, Word, W>;
  struct Shared {
    typename Values::Pack value;
    typename Values::Pack winner;
  };
  // Sixteen one-byte lanes would need 128 bytes of arg.
  static constexpr bool kVectorizes = sizeof(T) > 1;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t /*group*/, int64_t offset) const {
    return {Values::load(this->params.src, offset),
            Elements<int64_t, Word, W>::load(this->params.arg, offset)};
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, const Shared& shared, NoInput::Row /*row*/,
                               int64_t position) const {
    const auto won = shared.winner == Values::splat(static_cast<Word>(position));
    Values::store(this->params.out, offset, W::select(won, shared.value, Values::splat(0)));
  }
};

// The three expansions. T is the unsigned type of the output's size.
enum class Expansion : uint8_t { kNumbers, kValues, kRanks };

template <class T, class W, Expansion kKind>
struct Expand : RowWriter<T, W, ExpandParams> {
  using Shared = T;
  static constexpr bool kVectorizes = false;

  [[nodiscard]] OFFGRID_KERNEL_FN Shared share(int64_t group, int64_t /*offset*/) const {
    const ExpandParams& p = this->params;
    if constexpr (kKind == Expansion::kRanks) {
      return static_cast<T>(static_cast<uint64_t>(p.values ? p.values[group] : 0) -
                            p.segments.indptr[group]);
    } else {
      return static_cast<T>(kKind == Expansion::kValues ? p.values[group] : group);
    }
  }
  OFFGRID_KERNEL_FN void write(int64_t offset, Shared value, NoInput::Row /*row*/,
                               int64_t position) const {
    const T rank = kKind == Expansion::kRanks ? static_cast<T>(position) : 0;
    W::store(this->target(offset), W::template splat<T>(value + rank));
  }
};

template <class T, class W>
using ExpandNumbers = Expand<T, W, Expansion::kNumbers>;
template <class T, class W>
using ExpandValues = Expand<T, W, Expansion::kValues>;
template <class T, class W>
using ExpandRanks = Expand<T, W, Expansion::kRanks>;

}  // namespace offgrid::segment
