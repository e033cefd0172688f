// Dropout of attention probabilities. Whether a pair is kept is a function of the seeds, the head,
// the document and the two places in it, so the backward passes compute it again and nothing is
// stored.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::attention {

struct Dropout {
  const int64_t* seeds;  // two words, or null for no dropout
  double probability;

  [[nodiscard]] OFFGRID_SHARED_FN bool is_on() const { return seeds != nullptr; }

  // Of a probability that is kept.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A factor() const {
    return 1 / (1 - static_cast<A>(probability));
  }
};

// Philox 4x32-10 (Salmon et al., 2011). One call decides the four pairs of queries {i, i ^ 8} and
// keys {j, j ^ 8}, which one lane of an accumulator holds, be it of S or of its transpose.
class Philox {
 public:
  struct Patch {
    uint32_t word[4];
  };

  OFFGRID_KERNEL_FN explicit Philox(const Dropout& p)
      : seed_(p.seeds != nullptr ? p.seeds[0] : 0),
        offset_(p.seeds != nullptr ? p.seeds[1] : 0),
        threshold_(static_cast<uint32_t>(p.probability * 0x1p32)) {}

  // `head` counts over all samples, or over all packed documents.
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

}  // namespace offgrid::attention
