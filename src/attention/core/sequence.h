// The length policy: which tokens exist, and where their features lie.
#pragma once

#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::attention {

// The tokens of a tile are then within a 32-bit offset.
constexpr int64_t kMaxTokenStride = int64_t{1} << 26;

// [batch, heads, tokens, features], with dense features.
struct Tokens {
  void* data;
  int64_t batch_stride;
  int64_t head_stride;
  uint32_t token_stride;  // below kMaxTokenStride

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* at(int64_t sample, int64_t head, int64_t token) const {
    return static_cast<T*>(data) +
           (sample * batch_stride + head * head_stride + token * token_stride);
  }
};

// The queries, or the keys. A token that is not real is padding: it affects no other, and its
// results are 0.
struct Sequence {
  int heads;
  int length;
  const bool* mask;  // [batch, length], or null

  [[nodiscard]] OFFGRID_SHARED_FN bool is_real(int64_t sample, int token) const {
    return token < length && (mask == nullptr || mask[sample * length + token]);
  }

  // The place of a head in an array of [batch, heads, ...].
  [[nodiscard]] OFFGRID_SHARED_FN int64_t head_index(int64_t sample, int head) const {
    return sample * heads + head;
  }
};

}  // namespace offgrid::attention
