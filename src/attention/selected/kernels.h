// The kernels that check lists of blocks, and those that choose them for NSA and MoBA.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/core/kernels.h"
#include "core/kernel/for_each.h"
#include "core/kernel/ordered_key.h"

namespace offgrid::attention {

// Makes Selection::entries from block_indices. An item is an entry.
struct ListEntries {
  kernel::IndexView indices;
  int list_length;
  bool is_sorted;  // so that a repeat follows its first
  bool causal;
  int block_size;
  Documents documents;
  Interval* entries;
  int* blocks;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& faults) const {
    const auto query = static_cast<int>(i / list_length % documents.queries.length);
    const Document document = documents.at(0, documents.queries.document_of_token(query));
    const int64_t index = indices[i];
    const int count = document.is_padding ? 0 : kernel::ceil_div(document.keys.size(), block_size);
    bool counts = kernel::in_range(index, count);
    if (!counts && index != -1 && !document.is_padding) {
      faults.report({kernel::FaultKind::kBlockOutsideDocument, i, index, count});
    }
    const int64_t first = i - i % list_length;
    for (int64_t j = is_sorted ? kernel::max(i - 1, first) : first; j < i; ++j) {
      counts = indices[j] != index && counts;
    }
    const int number = documents.keys.first_block(document.number, block_size) +
                       (counts ? static_cast<int>(index) : 0);
    Interval keys = documents.keys.block(document.number, number, block_size);
    keys.end = causal ? kernel::min(keys.end, query + document.offset() + 1) : keys.end;
    counts = counts && !keys.is_empty();
    entries[i] = counts ? keys : Interval{0, 0};
    blocks[i] = counts ? number : documents.keys.blocks(block_size);
  }
};

// What averaging the blocks, and attending to their means, needs. An item is an element of each
// array that is long enough.
struct DescribeBlocks {
  Offsets tokens;
  int block_size;
  int* indptr;     // [blocks + 1]: the tokens of each block
  int* offsets;    // [tokens.count + 1]: the blocks of each document
  int* key_range;  // [tokens, 2]: the blocks that are complete at each token

  [[nodiscard]] OFFGRID_SHARED_FN int items() const {
    return kernel::max(tokens.length, kernel::max(tokens.blocks(block_size), tokens.count) + 1);
  }

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const auto i = static_cast<int>(item);
    const int blocks = tokens.blocks(block_size);
    if (i <= blocks) {
      indptr[i] = i == blocks
                      ? tokens.length
                      : tokens.block(tokens.document_of_block(i, block_size), i, block_size).begin;
    }
    if (i <= tokens.count) {
      offsets[i] = i == tokens.count ? blocks : tokens.first_block(i, block_size);
    }
    if (i < tokens.length) {
      const int document = tokens.document_of_token(i);
      key_range[2 * item] = tokens.first_block(document, block_size);
      key_range[2 * item + 1] =
          key_range[2 * item] + (i - tokens.tokens(document).begin + 1) / block_size;
    }
  }
};

// The best blocks so far, in no order. Blocks are offered in rising order, so a tie goes to the
// lower.
template <class A>
class TopBlocks {
 public:
  using Key = kernel::Bits<sizeof(A)>;

  // Both arrays have `capacity` elements that lie `stride` apart.
  OFFGRID_KERNEL_FN TopBlocks(Key* keys, int* blocks, int64_t stride, int capacity)
      : keys_(keys), blocks_(blocks), stride_(stride), capacity_(capacity) {}

  OFFGRID_KERNEL_FN void offer(A score, int block) {
    const Key key = kernel::ordered_key<A>(score + 0);  // -0 ties with 0
    if (size_ == capacity_ && key <= threshold_) {
      return;
    }
    const int place = size_ < capacity_ ? size_++ : worst_;
    keys_[place * stride_] = key;
    blocks_[place * stride_] = block;
    if (size_ == capacity_) {
      find_worst();
    }
  }

  // Writes them in rising order, and returns their number.
  OFFGRID_KERNEL_FN int write(int* target) const {
    for (int i = 0; i < size_; ++i) {
      int rank = 0;
      for (int j = 0; j < size_; ++j) {
        rank += blocks_[j * stride_] < blocks_[i * stride_] ? 1 : 0;
      }
      target[rank] = blocks_[i * stride_];
    }
    return size_;
  }

 private:
  OFFGRID_KERNEL_FN void find_worst() {
    threshold_ = ~Key{0};
    int block = -1;
    for (int i = 0; i < size_; ++i) {
      const Key key = keys_[i * stride_];
      const int other = blocks_[i * stride_];
      const bool is_worse = key < threshold_ || (key == threshold_ && other > block);
      threshold_ = is_worse ? key : threshold_;
      block = is_worse ? other : block;
      worst_ = is_worse ? i : worst_;
    }
  }

  Key* keys_;
  int* blocks_;
  int64_t stride_;
  int capacity_;
  int size_ = 0;
  int worst_ = 0;
  Key threshold_ = ~Key{0};  // without capacity, nothing passes it
};

// A list is for one sample, list head and token. For NSA, a block's score is its probability in the
// softmax over the complete blocks, summed over the group. For MoBA, it is the dot product itself.
struct Choice {
  bool is_nsa;
  int64_t batch;
  int list_heads;
  int group;  // the query heads of a list
  int key_heads;
  int head_dim;
  double scale;
  Offsets tokens;
  int block_size;
  int list_length;
  Tokens q;
  int* indices;  // [batch, list heads, tokens, list_length]

  // The blocks that a list takes by their scores.
  [[nodiscard]] OFFGRID_SHARED_FN int capacity() const {
    return kernel::min(list_length - (is_nsa ? 3 : 1), tokens.blocks(block_size));
  }

  // `place` is a token's within its document, and so are the blocks.
  [[nodiscard]] OFFGRID_KERNEL_FN int complete_blocks(int place) const {
    return (place + 1) / block_size;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval candidates(int place) const {
    return is_nsa ? Interval{1, place / block_size - 1} : Interval{0, place / block_size};
  }

  // In [batch, key heads, blocks, head_dim], the row of a document's first mean.
  [[nodiscard]] OFFGRID_KERNEL_FN int64_t first_mean(int64_t sample, int list_head,
                                                     int document) const {
    return (sample * key_heads + list_head / (list_heads / key_heads)) * tokens.blocks(block_size) +
           tokens.first_block(document, block_size);
  }

  template <class A>
  OFFGRID_KERNEL_FN void write_list(int64_t list, int document, int place,
                                    const TopBlocks<A>& best) const {
    int* target = indices + list * list_length;
    int size = 0;
    if (tokens.offsets == nullptr || document < tokens.count - 1) {
      const int own = place / block_size;
      if (is_nsa && own >= 2) {
        target[size++] = 0;
      }
      size += best.write(target + size);
      if (is_nsa && own >= 1) {
        target[size++] = own - 1;
      }
      target[size++] = own;
    }
    while (size < list_length) {
      target[size++] = -1;
    }
  }
};

// For the CPU, and for what tensor cores cannot hold. An item is a list. All arrays are of A.
template <class A>
struct ChooseBlocks {
  Choice choice;
  const A* means;
  A* lse;                         // [lists, group]
  kernel::Bits<sizeof(A)>* keys;  // [lists, capacity]
  int* blocks;                    // likewise

  OFFGRID_KERNEL_FN void operator()(int64_t list, const kernel::FaultSink& /*faults*/) const {
    const auto token = static_cast<int>(list % choice.tokens.length);
    const auto list_head = static_cast<int>(list / choice.tokens.length % choice.list_heads);
    const int64_t sample = list / choice.tokens.length / choice.list_heads;
    const int document = choice.tokens.document_of_token(token);
    const int place = token - choice.tokens.tokens(document).begin;
    const A* first = means + choice.first_mean(sample, list_head, document) * choice.head_dim;
    const auto score = [&](int member, int block) {
      return dot(choice.q.at<const A>(sample, list_head * choice.group + member, token),
                 first + int64_t{block} * choice.head_dim) *
             static_cast<A>(choice.scale);
    };
    const Interval candidates = choice.candidates(place);
    A* own_lse = lse + list * choice.group;
    for (int member = 0; choice.is_nsa && !candidates.is_empty() && member < choice.group;
         ++member) {
      A largest = score(member, 0);
      A sum = 1;
      for (int block = 1; block < choice.complete_blocks(place); ++block) {
        const A next = score(member, block);
        const A ratio = std::exp(-std::abs(next - largest));
        sum = next > largest ? sum * ratio + 1 : sum + ratio;
        largest = kernel::max(largest, next);
      }
      own_lse[member] = largest + std::log(sum);
    }
    TopBlocks<A> best(keys + list * choice.capacity(), blocks + list * choice.capacity(), 1,
                      choice.capacity());
    for (int block = candidates.begin; block < candidates.end; ++block) {
      A total = choice.is_nsa ? 0 : score(0, block);
      for (int member = 0; choice.is_nsa && member < choice.group; ++member) {
        total += std::exp(score(member, block) - own_lse[member]);
      }
      best.offer(total, block);
    }
    choice.write_list(list, document, place, best);
  }

 private:
  // In several sums, so that the additions do not wait for each other.
  OFFGRID_KERNEL_FN A dot(const A* a, const A* b) const {
    A sums[4]{};
    int d = 0;
    for (; d + 4 <= choice.head_dim; d += 4) {
      for (int i = 0; i < 4; ++i) {
        sums[i] += a[d + i] * b[d + i];
      }
    }
    for (; d < choice.head_dim; ++d) {
      sums[0] += a[d] * b[d];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// On tensor cores. Each float32 mean is the sum of `terms` values in the queries' dtype.
struct ChooseOnTensorCores {
  static constexpr int kRows = 64;
  static constexpr int kMaxChosen = 2048;  // of all the lists in those rows

  Choice choice;
  DType dtype;
  const void* means;  // [terms, batch, key heads, blocks, head_dim]
  int terms;

  [[nodiscard]] static bool can_hold(const Choice& choice, DType dtype) {
    return dtype != DType::kDouble && (dtype != DType::kFloat || choice.head_dim <= 128) &&
           choice.group <= kRows && kRows / choice.group * choice.capacity() <= kMaxChosen;
  }
};

void run(const ChooseOnTensorCores& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
