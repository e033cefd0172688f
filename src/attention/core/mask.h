// The mask policy: which keys of its document a query sees. Kernels ask about rows or whole tiles,
// and know no rule themselves.
#pragma once

#include <cstdint>

#include "attention/core/documents.h"
#include "attention/layout/kernels.h"

namespace offgrid::attention {

// All rules about positions reduce to these two intervals.
struct VisibleKeys {
  Interval leading;  // the document's first tokens
  Interval window;

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t bits_from(int key) const {
    return leading.bits_from(key) | window.bits_from(key);
  }
};

struct Mask {
  int window_left;   // at most the number of keys, which is no limit
  int window_right;  // at most the number of queries; 0 if causal
  int first_tokens;
  kernel::IndexView key_range;  // [batch or 1, queries, 2], or null
  int64_t key_range_stride;     // between samples

  [[nodiscard]] OFFGRID_KERNEL_FN VisibleKeys keys_of(const Document& document, int sample,
                                                      int query) const {
    const int position = query + document.offset();
    Interval keys = document.keys;
    keys.end = kernel::max(kernel::min(position + window_right, keys.end - 1) + 1, 0);
    keys = key_range ? keys & range_of(sample, query, document.keys.end) : keys;
    return {{keys.begin, kernel::min(keys.end, leading_end(document))},
            {kernel::max(keys.begin, position - window_left), keys.end}};
  }

  // Without key_range, the queries that see some of `keys`, and those whose window has them all.
  [[nodiscard]] OFFGRID_KERNEL_FN Interval queries_of_any(const Document& document,
                                                          Interval keys) const {
    const Interval queries = queries_between(document, keys.begin, keys.end - 1);
    return {queries.begin, keys.begin < leading_end(document) ? document.queries.end : queries.end};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval queries_of_all(const Document& document,
                                                          Interval keys) const {
    return queries_between(document, keys.end - 1, keys.begin);
  }

  // Clipped to `limit` keys.
  [[nodiscard]] OFFGRID_KERNEL_FN Interval range_of(int sample, int query, int limit) const {
    const int64_t place = sample * key_range_stride + 2 * int64_t{query};
    return {static_cast<int>(kernel::clamp<int64_t>(key_range[place], 0, limit)),
            static_cast<int>(kernel::clamp<int64_t>(key_range[place + 1], 0, limit))};
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN int leading_end(const Document& document) const {
    return document.keys.begin + kernel::min(first_tokens, document.keys.size());
  }

  // From the first query whose window reaches `low_key` to the last that still has `high_key`.
  [[nodiscard]] OFFGRID_KERNEL_FN Interval queries_between(const Document& document, int low_key,
                                                           int high_key) const {
    const Interval all = document.queries;
    return {kernel::max(low_key - document.offset() - window_right, all.begin),
            kernel::min(high_key - document.offset() + window_left, all.end - 1) + 1};
  }
};

// A row for each block of one sequence, with a bit for each block of the other.
struct LayoutView {
  const uint32_t* bits;  // or null
  int64_t batch_stride;  // 0 along an axis that the layout shares
  int64_t head_stride;
  int block_size;  // a power of two
  int block_bits;  // its logarithm

  [[nodiscard]] OFFGRID_KERNEL_FN const uint32_t* row(int64_t sample, int query_head, int block,
                                                      int words) const {
    return bits + (sample * batch_stride + query_head * head_stride + int64_t{block} * words);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int blocks_in(int tokens) const {
    return (tokens + block_size - 1) >> block_bits;
  }
};

// The pairs that a layout lists: the union of whole blocks, a window and global tokens.
struct ListedPairs {
  LayoutView whole;  // by query
  int window;        // -1 for none
  int global_tokens;

  [[nodiscard]] OFFGRID_SHARED_FN bool are_whole_blocks() const {
    return window < 0 && global_tokens == 0;
  }

  // Bit i is for the key `key` + i, of `keys`. `position` is the query's among those.
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t bits_from(int sample, int head, int query, int position,
                                                     int key, int keys) const {
    uint32_t bits = query < global_tokens ? ~0U : low_bits(global_tokens - key);
    if (window >= 0) {
      bits |= Interval{kernel::max(position - window, 0),
                       kernel::max(kernel::min(position + window, keys - 1) + 1, 0)}
                  .bits_from(key);
    }
    if (whole.bits != nullptr) {
      const int shift = whole.block_bits;
      const uint32_t* row = whole.row(sample, head, query >> shift,
                                      static_cast<int>(words_for(whole.blocks_in(keys))));
      OFFGRID_NO_UNROLL
      for (int block = key >> shift; block < whole.blocks_in(kernel::min(key + kWordBits, keys));
           ++block) {
        bits |=
            has_bit(row, block) ? Interval{block << shift, (block + 1) << shift}.bits_from(key) : 0;
      }
    }
    return bits;
  }
};

// The tokens from `first` to `last`, both included.
struct TokenRange {
  int first;
  int last;
};

// The block kernels take no rule but this one, in the form that costs them least.
struct CausalMask {
  bool causal;
  int causal_offset;  // keys - queries, which aligns the last query with the last key

  [[nodiscard]] OFFGRID_KERNEL_FN bool hides(int query, int key) const {
    return causal && key - query > causal_offset;
  }

  // Such a tile is skipped.
  [[nodiscard]] OFFGRID_KERNEL_FN bool hides_all(TokenRange queries, TokenRange keys) const {
    return hides(queries.last, keys.first);
  }

  // Only such a tile runs the code that masks.
  [[nodiscard]] OFFGRID_KERNEL_FN bool hides_any(TokenRange queries, TokenRange keys) const {
    return hides(queries.first, keys.last);
  }

  // Bit i is !hides(query, first_key + i).
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_keys(int query, int first_key) const {
    return causal ? low_bits(query + causal_offset + 1 - first_key) : ~0U;
  }

  // Bit i is !hides(first_query + i, key).
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_queries(int key, int first_query) const {
    return causal ? ~low_bits(key - causal_offset - first_query) : ~0U;
  }
};

}  // namespace offgrid::attention
