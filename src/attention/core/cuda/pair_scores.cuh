// The mask, score and dropout policies, applied to a warp's accumulator for any pattern. Its rows
// are 16 resident tokens, and its columns the kColumns tokens of a step.
#pragma once

#include <cstdint>

#include "attention/core/cuda/softmax.cuh"
#include "attention/core/patterns/iterator.h"
#include "attention/core/roles.h"

namespace offgrid::attention {

// Which pairs count in a lane's two rows.
template <int kColumns>
class PairMask {
 public:
  static constexpr int kWords = kColumns / kWordBits;

  // word_of(half, word) has a bit for each column.
  template <class WordOf>
  __device__ __forceinline__ explicit PairMask(const WordOf& word_of) {
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      // The lane has two bits of each byte. The product brings them together in the last byte,
      // from which one instruction sets several predicates.
      const uint32_t own = word_of(i / kWords, i % kWords) >> AccIndex{0, 0}.column() & 0x03030303U;
      bits_[i / kWords][i % kWords] = own * 0x01041040U >> 24;
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool counts(AccIndex i) const {
    return (bits_[i.half()][i.tile / kTiles] >> (i.tile % kTiles * 2 + i.element % 2) & 1U) != 0;
  }

  __device__ __forceinline__ void apply(AccTile<kColumns>& s) const {
    s.for_each_index([&](AccIndex i) { s[i] = counts(i) ? s[i] : -kInfinity; });
  }

  // Sets s to exp2(exponent(index)), and to 0 where a pair does not count. It skips each 32 columns
  // in which no pair of the warp does, as at the edge of a window. The whole warp calls it.
  template <class Exponent>
  __device__ __forceinline__ void exponentiate(AccTile<kColumns>& s,
                                               const Exponent& exponent) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const auto set = [&](const auto& value) {
        AccTile<kWordBits>::for_each_index([&](AccIndex i) {
          i.tile += word * kTiles;
          s[i] = value(i);
        });
      };
      if (kWords == 1 || ballot((bits_[0][word] | bits_[1][word]) != 0) != 0) {
        set([&](AccIndex i) { return exp2_approx(counts(i) ? exponent(i) : -kInfinity); });
      } else {
        set([](AccIndex) { return 0.0F; });
      }
    }
  }

 private:
  static constexpr int kTiles = kWordBits / kMmaN;  // of a word

  uint32_t bits_[2][kWords];
};

// Where a lane's pairs lie. Only patterns whose columns are consecutive tokens change their scores
// or have dropout.
template <class Params, int kColumns>
struct Pairs {
  using Role = Roles<Params>;
  using Scores = AccTile<kColumns>;

  const Params& params;
  int sample;
  Document document;
  Token rows[2];
  Token first_column;

  [[nodiscard]] __device__ __forceinline__ Token query(AccIndex i) const {
    return Role::of_query(rows[i.half()], column(i));
  }
  [[nodiscard]] __device__ __forceinline__ Token key(AccIndex i) const {
    return Role::of_key(rows[i.half()], column(i));
  }

  // Calls body(index, score in base 2, derivative of the cap) for each pair, counted or not.
  template <class Body>
  __device__ __forceinline__ void for_each_score(const Scores& dots, const Body& body) const {
    const ScoreMod& score_mod = params.score_mod;
    const auto each = [&](bool caps) {
      Scores::for_each_index([&](AccIndex i) {
        const CappedScore<float> capped = score_mod.capped(dots[i], caps);
        const auto bias =
            score_mod.bias<float>(sample, query(i).head, query(i).index + document.offset(),
                                  kernel::clamp(key(i).index, 0, params.keys.length - 1));
        body(i, (capped.score + bias) * kLog2OfE, capped.derivative);
      });
    };
    if (score_mod.softcap > 0) {
      each(true);
    } else {
      each(false);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Token column(AccIndex i) const {
    return {first_column.index + i.column(), first_column.head};
  }
};

// Which of a lane's pairs dropout keeps in one step.
template <int kColumns>
class KeptPairs {
 public:
  template <class Params>
  __device__ __forceinline__ explicit KeptPairs(const Pairs<Params, kColumns>& pairs) {
    using Role = Roles<Params>;
    const Dropout& dropout = pairs.params.dropout;
    if (!dropout.is_on()) {
      return;
    }
    factor_ = dropout.factor<float>();
    bits_ = 0;
    const Philox philox(dropout);
    // A Philox patch is the lane's two rows, in two columns that are 8 apart.
#pragma unroll 1
    for (int i = 0; i < kColumns / kMmaN; ++i) {
      const AccIndex first{i / 2 * 2, i % 2};
      const Token query = pairs.query({first.tile, first.element & 1});
      const auto patch = philox.patch(
          pairs.params.queries.head_index(pairs.sample + pairs.document.number, query.head),
          query.index - pairs.document.queries.begin,
          pairs.key({first.tile, first.element & 1}).index - pairs.document.keys.begin);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int row_half = corner % 2;
        const int column_half = corner / 2;
        const bool keeps = philox.keeps(patch, Role::of_query(row_half, column_half),
                                        Role::of_key(row_half, column_half));
        bits_ |= uint64_t{keeps ? 1U : 0U}
                 << bit_of({first.tile + column_half, 2 * row_half + first.element});
      }
    }
  }

  // Z, which is 1 / (1 - probability) for a pair that is kept, and else 0.
  [[nodiscard]] __device__ __forceinline__ float factor(AccIndex i) const {
    return (bits_ >> bit_of(i) & 1U) != 0 ? factor_ : 0;
  }

 private:
  static __device__ __forceinline__ int bit_of(AccIndex i) { return i.tile * 4 + i.element; }

  uint64_t bits_ = ~uint64_t{0};
  float factor_ = 1;
};

}  // namespace offgrid::attention
