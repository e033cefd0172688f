// Documents, the runs of tokens that attend among themselves. A sample is one document, unless
// several are packed into it.
#pragma once

#include <cstdint>

#include "attention/core/interval.h"
#include "core/kernel/dtype.h"
#include "core/kernel/fault.h"

namespace offgrid::attention {

struct Document {
  int number;  // among those that are packed together
  Interval queries;
  Interval keys;
  bool is_padding;  // it holds the tokens after the last document, which see nothing

  // Added to a query, it gives the query's position among the keys. The two sides end together.
  [[nodiscard]] OFFGRID_SHARED_FN int offset() const { return keys.end - queries.end; }
};

// One side of the packed documents. Each is cut into blocks from its own first token on, and block
// c of document n has the number offsets[n] / size + n + c. That leaves a few numbers unused, but
// needs no prefix sum.
struct Offsets {
  const int* offsets;  // [count + 1], from 0 to the length; null for one document
  int count;           // with the padding
  int length;

  [[nodiscard]] OFFGRID_SHARED_FN Interval tokens(int document) const {
    return offsets != nullptr ? Interval{offsets[document], offsets[document + 1]}
                              : Interval{0, length};
  }

  [[nodiscard]] OFFGRID_SHARED_FN int blocks(int size) const {
    return offsets != nullptr ? length / size + count : kernel::ceil_div(length, size);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int first_block(int document, int size) const {
    return offsets != nullptr ? offsets[document] / size + document : 0;
  }
  // Empty for an unused number.
  [[nodiscard]] OFFGRID_SHARED_FN Interval block(int document, int number, int size) const {
    const Interval all = tokens(document);
    const int64_t begin = all.begin + int64_t{number - first_block(document, size)} * size;
    return {static_cast<int>(kernel::min<int64_t>(begin, all.end)),
            static_cast<int>(kernel::min<int64_t>(begin + size, all.end))};
  }

  // Whether first_block(document, size) > number, without its division.
  [[nodiscard]] OFFGRID_SHARED_FN bool starts_after(int document, int number, int size) const {
    return offsets[document] >= int64_t{number - document + 1} * size;
  }
  [[nodiscard]] OFFGRID_SHARED_FN int document_of_block(int number, int size) const {
    return last_where([&](int n) { return !starts_after(n, number, size); });
  }
  [[nodiscard]] OFFGRID_SHARED_FN int document_of_token(int token) const {
    return last_where([&](int n) { return offsets[n] <= token; });
  }

 private:
  template <class Predicate>
  [[nodiscard]] OFFGRID_SHARED_FN int last_where(const Predicate& holds) const {
    int low = 0;
    int high = offsets != nullptr ? count : 1;
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      const bool is_reached = holds(middle);
      low = is_reached ? middle : low;
      high = is_reached ? high : middle;
    }
    return low;
  }
};

// Makes Offsets::offsets from cu_seqlens. An item is an offset. Even after a fault, each lies
// within the tokens, which keeps the kernels in bounds.
struct CheckOffsets {
  kernel::IndexView given;
  int64_t given_count;
  int length;
  int* offsets;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& faults) const {
    const int64_t value = i < given_count ? given[i] : length;
    if (i == 0 && value != 0) {
      faults.report({kernel::FaultKind::kFirstDocument, i, value, 0});
    } else if (i > 0 && i < given_count && value < given[i - 1]) {
      faults.report({kernel::FaultKind::kDocumentsFall, i, value, given[i - 1]});
    } else if (value > length) {
      faults.report({kernel::FaultKind::kDocumentPastEnd, i, value, length});
    }
    offsets[i] = i == 0 ? 0 : static_cast<int>(kernel::clamp<int64_t>(value, 0, length));
  }
};

struct Documents {
  Offsets queries;
  Offsets keys;
  const int* key_lengths;  // [batch] if the keys are a cache, else null

  [[nodiscard]] OFFGRID_SHARED_FN bool are_packed() const { return queries.offsets != nullptr; }

  [[nodiscard]] OFFGRID_SHARED_FN Document at(int sample, int number) const {
    Interval of_keys = keys.tokens(number);
    of_keys.end = key_lengths != nullptr ? key_lengths[sample] : of_keys.end;
    return {number, queries.tokens(number), of_keys, are_packed() && number == queries.count - 1};
  }
};

}  // namespace offgrid::attention
