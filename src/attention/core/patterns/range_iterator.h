// The iterator for documents, windows, key ranges and layouts. Tiles start at their document's
// first token, and steps at the edge of the band that the tile sees, so neither reaches another
// document.
#pragma once

#include "attention/core/patterns/iterator.h"

namespace offgrid::attention {

template <bool kTransposed>
class RangeIterator : public IteratorBase {
 public:
  static constexpr bool kMasksByColumn = kTransposed;

  struct Row : Token {
    VisibleKeys keys;  // of a query
  };

  // `query_hulls` is that of DkvParams.
  OFFGRID_KERNEL_FN RangeIterator(const AttentionParams& params, const Tiling& tiling, int work,
                                  const Interval* query_hulls = nullptr)
      : IteratorBase(params, tiling, work) {
    const Offsets& side = kTransposed ? params.documents.keys : params.documents.queries;
    const int number = document_of_tile(side, place_.tile, tiling.tokens);
    document_ = params.documents.at(sample(), number);
    rows_ = side.block(number, place_.tile, tiling.tokens);
    if (has_rows() && !document_.is_padding) {
      if constexpr (kTransposed) {
        find_queries(query_hulls);
      } else {
        find_keys();
      }
    }
    seek(0, steps());
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Document document() const { return document_; }
  [[nodiscard]] OFFGRID_KERNEL_FN bool has_rows() const { return !rows_.is_empty(); }

  [[nodiscard]] OFFGRID_KERNEL_FN Row resident(int row) const {
    const int index = rows_.begin + tiling_.packed_heads.quotient(row);
    if (index >= rows_.end) {
      return {{-1, 0}, {}};
    }
    const VisibleKeys keys = kTransposed ? VisibleKeys{} : keys_of(index);
    return {{index, place_.head + tiling_.packed_heads.remainder(row)}, keys};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int steps() const {
    return steps_per_head_ * (kTransposed ? tiling_.group.value : 1);
  }

  OFFGRID_KERNEL_FN void seek(int first, int count) {
    const int heads_done = first > 0 ? first / steps_per_head_ : 0;
    head_ = kTransposed ? place_.head * tiling_.group.value + heads_done
                        : tiling_.group.quotient(place_.head);
    step_ = first - heads_done * steps_per_head_ - 1;
    remaining_ = count;
  }

  OFFGRID_KERNEL_FN bool next() {
    OFFGRID_NO_UNROLL
    while (remaining_ > 0) {
      if (++step_ == steps_per_head_) {
        step_ = 0;
        ++head_;
      }
      const int unlisted = params_.layout.bits != nullptr ? unlisted_steps() : 0;
      if (unlisted == 0) {
        --remaining_;
        return true;
      }
      step_ += unlisted - 1;
      remaining_ -= unlisted;
    }
    return false;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN Corner corner() const { return {first_streamed(), 0, sample()}; }
  [[nodiscard]] OFFGRID_KERNEL_FN Token streamed(int column) const {
    const int index = first_streamed() + column;
    return {index < streamed_side().end ? index : -1, head_};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN bool is_box() const {
    return first_streamed() + tiling_.columns <= streamed_side().end;
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool sees_all(Token /*row*/) const {
    const Interval columns{first_streamed(), first_streamed() + tiling_.columns};
    const auto is_in_one_block = [&](Interval tokens) {
      return (tokens.begin ^ (tokens.end - 1)) < params_.layout.block_size;
    };
    return core_.begin <= columns.begin && columns.end <= core_.end &&
           (params_.layout.bits == nullptr || (params_.listed.are_whole_blocks() &&
                                               is_in_one_block(rows_) && is_in_one_block(columns)));
  }

  [[nodiscard]] OFFGRID_KERNEL_FN bool has_intervals() const {
    return params_.layout.bits == nullptr &&
           (kTransposed ? !params_.mask.key_range : step_ >= leading_steps_);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval columns_seen(const Row& row) const {
    const Interval tokens = kTransposed
                                ? params_.mask.queries_of_any(document_, {row.index, row.index + 1})
                                : row.keys.window;
    return {tokens.begin - first_streamed(), tokens.end - first_streamed()};
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible(const Row& row, int word) const {
    return row.exists() ? bits_of(row, first_streamed() + word * kWordBits) : 0;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t visible_rows(int column, int word) const {
    const Token query = streamed(column);
    return query.exists() ? bits_of({query, keys_of(query.index)}, rows_.begin + word * kWordBits)
                          : 0;
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN int first_streamed() const {
    return !kTransposed && step_ < leading_steps_
               ? streamed_side().begin + step_ * tiling_.columns
               : band_begin_ + (step_ - leading_steps_) * tiling_.columns;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Interval streamed_side() const {
    return kTransposed ? document_.queries : document_.keys;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN VisibleKeys keys_of(int query) const {
    return params_.mask.keys_of(document_, sample(), query);
  }

  [[nodiscard]] OFFGRID_KERNEL_FN uint32_t bits_of(const Row& query, int key) const {
    uint32_t bits = query.keys.bits_from(key);
    if (params_.layout.bits != nullptr) {
      const int keys = params_.keys.length;
      bits &= params_.listed.bits_from(sample(), query.head, query.index,
                                       query.index + keys - params_.queries.length, key, keys);
    }
    return bits;
  }

  OFFGRID_KERNEL_FN void find_keys() {
    const VisibleKeys first = keys_of(rows_.begin);
    const VisibleKeys last = keys_of(rows_.end - 1);
    Interval leading = last.leading;
    Interval band{first.window.begin, last.window.end};
    core_ = first.window & last.window;
    // Without key ranges, the first and the last query bound all the others.
    if (params_.mask.key_range) {
      const int count = rows_.size();
      const auto window = [&](int i) { return keys_of(rows_.begin + i).window; };
      band = hull_over(count, window);
      core_ = {-min_over(count, [&](int i) { return -window(i).begin; }),
               min_over(count, [&](int i) { return window(i).end; })};
      leading = hull_over(params_.mask.first_tokens > 0 ? count : 0,
                          [&](int i) { return keys_of(rows_.begin + i).leading; });
    }
    leading_steps_ = leading.is_empty() ? 0 : steps_over(leading.end - document_.keys.begin);
    set_band({kernel::max(band.begin, document_.keys.begin + leading_steps_ * tiling_.columns),
              band.end});
  }

  OFFGRID_KERNEL_FN void find_queries(const Interval* hulls) {
    Interval band = params_.mask.queries_of_any(document_, rows_);
    if (params_.mask.key_range) {
      const int first = rows_.begin / kTile;
      hulls += (params_.mask.key_range_stride > 0 ? sample() : 0) * tiles_in(params_.keys.length);
      band = band & hull_over((rows_.end - 1) / kTile - first + 1,
                              [&](int i) { return hulls[first + i]; });
    } else {
      core_ = params_.mask.queries_of_all(document_, rows_);
    }
    set_band(band);
  }

  // Steps follow a layout's blocks, and the patches in which dropout is drawn.
  OFFGRID_KERNEL_FN void set_band(Interval band) {
    constexpr int kPatchTokens = 16;
    const int depth = band.begin - streamed_side().begin;
    band_begin_ = band.begin;
    if (params_.layout.bits != nullptr) {
      band_begin_ -= tiling_.by_columns.remainder(kernel::max(depth, 0));
    } else if (params_.dropout.is_on()) {
      band_begin_ -= depth % kPatchTokens;
    }
    steps_per_head_ = leading_steps_ + (band.is_empty() ? 0 : steps_over(band.end - band_begin_));
  }

  // How many steps, from this one on, hold no block that the layout lists for a resident token.
  [[nodiscard]] OFFGRID_KERNEL_FN int unlisted_steps() const {
    const int token = kernel::max(next_listed_token() - first_streamed(), 0);
    return kernel::min(tiling_.by_columns.quotient(token),
                       (step_ < leading_steps_ ? leading_steps_ : steps_per_head_) - step_);
  }

  [[nodiscard]] OFFGRID_KERNEL_FN int next_listed_token() const {
    const LayoutView& layout = params_.layout;
    const int shift = layout.block_bits;
    const auto words = static_cast<int>(
        words_for(layout.blocks_in((kTransposed ? params_.queries : params_.keys).length)));
    const int from = first_streamed() >> shift;
    int found = kNever;
    OFFGRID_NO_UNROLL
    for (int first = from / kWordBits; first < words && found == kNever; first += kWordBits) {
      found = min_over(kernel::min(words - first, kWordBits), [&](int i) {
        uint32_t bits = 0;
        OFFGRID_NO_UNROLL
        for (int row = rows_.begin >> shift; row < layout.blocks_in(rows_.end); ++row) {
          bits |= layout.row(sample(), kTransposed ? head_ : place_.head, row, words)[first + i];
        }
        bits &= ~low_bits(from - (first + i) * kWordBits);
        return bits != 0 ? ((first + i) * kWordBits + kernel::lowest_bit(bits)) << shift : kNever;
      });
    }
    return found;
  }

  Document document_{};
  Interval rows_{};
  Interval core_{};        // the streamed tokens that all rows see
  int leading_steps_ = 0;  // over the document's first tokens
  int band_begin_ = 0;
  int steps_per_head_ = 0;
  int head_ = 0;  // of the streamed tokens
  int step_ = 0;  // within that head
  int remaining_ = 0;
};

}  // namespace offgrid::attention
