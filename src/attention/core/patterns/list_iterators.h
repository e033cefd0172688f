// The iterators for selected blocks.
#pragma once

#include "attention/core/patterns/iterator.h"

namespace offgrid::attention {

// Query by query, as in NSA's kernel (Yuan et al., 2025): the rows are the heads that share one
// list, and the columns run through its blocks. It reads a block once for each list, so it suits
// decoding.
class ListIterator : public IteratorBase {
 public:
  using Row = Token;

  OFFGRID_KERNEL_FN ListIterator(const AttentionParams& params, const Tiling& tiling, int work)
      : IteratorBase(params, tiling, work) {
    const Selection& selection = params.selection;
    const int64_t head =
        sample() * selection.list_heads.value + selection.group.quotient(place_.head);
    entries_ = selection.entries +
               (head * params.queries.length + place_.tile) * selection.list_length.value;
    seek(0, steps());
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Row resident(int row) const {
    return {row < tiling_.packed_heads.value ? place_.tile : -1, place_.head + row};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int steps() const { return static_cast<int>(tiling_.max_steps); }
  OFFGRID_KERNEL_FN void seek(int first, int count) {
    step_ = first - 1;
    end_ = first + count;
  }

  OFFGRID_KERNEL_FN bool next() {
    while (++step_ < end_) {
      OFFGRID_NO_UNROLL
      for (int word = 0; word * kWordBits < tiling_.columns; ++word) {
        if (visible({}, word) != 0) {
          return true;
        }
      }
    }
    return false;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Token streamed(int column) const {
    const Selection& selection = params_.selection;
    const int slot = step_ * tiling_.columns + column;
    const int entry = selection.block_size.quotient(slot);
    const Interval keys = entry < selection.list_length.value ? entries_[entry] : Interval{0, 0};
    const int key = keys.begin + selection.block_size.remainder(slot);
    return {key < keys.end ? key : -1, tiling_.group.quotient(place_.head)};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible(const Row& /*row*/, int word) const {
    return bits_where([&](int i) { return streamed(word * kWordBits + i).exists(); });
  }

 private:
  const Interval* entries_;
  int step_ = 0;
  int end_ = 0;
};

// Sorted entries are read once, and the addresses of rows wait for them. This starts the loads of
// those `distance` further on.
OFFGRID_KERNEL_FN void prefetch_entry(const Selection& selection, int sorted, int distance) {
  if (distance < selection.sorted_entries - sorted) {
    kernel::prefetch(selection.order + sorted + distance);
    kernel::prefetch(selection.entries + sorted + distance);
  }
}

// The query of an entry, with the head that is `member` in its group.
OFFGRID_KERNEL_FN Token query_of_entry(const Selection& selection, int entry, int member) {
  const int list = selection.list_length.quotient(entry);
  const int list_head = selection.list_heads.remainder(selection.queries.quotient(list));
  return {selection.queries.remainder(list), list_head * selection.group.value + member};
}

// Block by block, as in FSA (Yan et al., 2025): the rows are neighbours among the sorted entries,
// so they share one block or a few. Each gets a partial result. Its speed depends neither on the
// size of a group, nor on whether neighbouring queries choose alike.
class SortedEntryIterator : public IteratorBase {
 public:
  struct Row : Token {
    Interval keys;
    int partial;
  };

  OFFGRID_KERNEL_FN SortedEntryIterator(const AttentionParams& params, const Tiling& tiling,
                                        int work)
      : IteratorBase(params, tiling, work) {
    const Selection& selection = params.selection;
    const int segment = selection.first_segment + place_.sample;
    const int list_head = selection.stretches.quotient(segment);
    const int length = selection.list_length.value;
    const int begin = selection.first_list_of(segment) * length + place_.tile * tiling.tokens;
    sorted_ = Interval{begin, begin + tiling.tokens} &
              Interval{0, selection.first_list_of(segment + 1) * length};
    place_.sample = selection.list_heads.quotient(list_head);
    key_head_ =
        tiling.group.quotient(selection.list_heads.remainder(list_head) * selection.group.value);
    hull_ = hull_over(sorted_.size(), [&](int i) { return selection.entries[begin + i]; });
    first_key_ = hull_.begin - tiling.columns;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool has_rows() const { return !hull_.is_empty(); }

  [[nodiscard]] OFFGRID_KERNEL_FN Row resident(int row) const {
    const Selection& selection = params_.selection;
    const int sorted = sorted_.begin + tiling_.packed_heads.quotient(row);
    const int member = place_.head + tiling_.packed_heads.remainder(row);
    constexpr int kTilesAhead = 512;  // more than a device has in work
    prefetch_entry(selection, sorted, kTilesAhead * tiling_.tokens);
    const Interval keys = sorted < sorted_.end ? selection.entries[sorted] : Interval{0, 0};
    const int entry = sorted < sorted_.end ? selection.order[sorted] : selection.first_entry;
    const Token query = keys.is_empty() ? Token{-1, 0} : query_of_entry(selection, entry, member);
    return {query, keys, (entry - selection.first_entry) * selection.group.value + member};
  }
  [[nodiscard]] static OFFGRID_KERNEL_FN int partial(const Row& row) { return row.partial; }

  // Its work tiles are short, and never split.
  [[nodiscard]] static OFFGRID_KERNEL_FN int steps() { return 1; }
  static OFFGRID_KERNEL_FN void seek(int /*first*/, int /*count*/) {}

  OFFGRID_KERNEL_FN bool next() {
    const int from = first_key_ + tiling_.columns;
    if (from >= hull_.end) {
      return false;
    }
    first_key_ = from == hull_.begin ? from : min_over(sorted_.size(), [&](int i) {
      const Interval rest = params_.selection.entries[sorted_.begin + i] & Interval{from, kNever};
      return rest.is_empty() ? kNever : rest.begin;
    });
    return true;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Corner corner() const { return {first_key_, 0, sample()}; }
  [[nodiscard]] OFFGRID_KERNEL_FN bool is_box() const {
    return first_key_ + tiling_.columns <= hull_.end;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Token streamed(int column) const {
    return {first_key_ + column < hull_.end ? first_key_ + column : -1, key_head_};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible(const Row& row, int word) const {
    return row.keys.bits_from(first_key_ + word * kWordBits);
  }
  [[nodiscard]] static OFFGRID_KERNEL_FN bool has_intervals() { return true; }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval columns_seen(const Row& row) const {
    return {row.keys.begin - first_key_, row.keys.end - first_key_};
  }

 private:
  Interval sorted_{};
  Interval hull_{};
  int key_head_ = 0;
  int first_key_ = 0;
};

// For dK and dV: the rows are keys, and the columns the queries whose entries hold their blocks.
class SelectedKeyIterator : public IteratorBase {
 public:
  static constexpr bool kMasksByColumn = true;
  using Row = Token;

  OFFGRID_KERNEL_FN SelectedKeyIterator(const AttentionParams& params, const Tiling& tiling,
                                        int work)
      : IteratorBase(params, tiling, work) {
    const Offsets& keys = params.documents.keys;
    const kernel::FastDivisor& size = params.selection.block_size;
    const int document = document_of_tile(keys, place_.tile, tiling.tokens);
    rows_ = keys.block(document, place_.tile, tiling.tokens);
    if (has_rows()) {
      const int first_key = keys.tokens(document).begin;
      const int64_t* indptr =
          params.selection.indptr +
          params.keys.head_index(sample(), place_.head) * (keys.blocks(size.value) + 1) +
          keys.first_block(document, size.value);
      first_entry_ = static_cast<int>(indptr[size.quotient(rows_.begin - first_key)]);
      columns_ =
          (static_cast<int>(indptr[size.quotient(rows_.end - 1 - first_key) + 1]) - first_entry_) *
          params.selection.group.value;
    }
    seek(0, steps());
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool has_rows() const { return !rows_.is_empty(); }
  [[nodiscard]] OFFGRID_KERNEL_FN Row resident(int row) const {
    return {row < rows_.size() ? rows_.begin + row : -1, place_.head};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int steps() const { return steps_over(columns_); }
  OFFGRID_KERNEL_FN void seek(int first, int count) {
    step_ = first - 1;
    end_ = first + count;
  }
  OFFGRID_KERNEL_FN bool next() { return ++step_ < end_; }

  [[nodiscard]] OFFGRID_KERNEL_FN Token streamed(int column) const {
    const Selection& selection = params_.selection;
    const int slot = step_ * tiling_.columns + column;
    const int sorted = first_entry_ + selection.group.quotient(slot);
    prefetch_entry(selection, sorted, tiling_.columns);
    return slot < columns_
               ? query_of_entry(selection, selection.order[sorted], selection.group.remainder(slot))
               : Token{-1, 0};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_rows(int column, int word) const {
    const Selection& selection = params_.selection;
    const int slot = step_ * tiling_.columns + column;
    return slot < columns_
               ? selection.entries[first_entry_ + selection.group.quotient(slot)].bits_from(
                     rows_.begin + word * kWordBits)
               : 0;
  }

 private:
  Interval rows_{};
  int first_entry_ = 0;
  int columns_ = 0;  // of all steps
  int step_ = 0;
  int end_ = 0;
};

}  // namespace offgrid::attention
