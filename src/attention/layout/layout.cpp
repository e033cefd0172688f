#include "attention/layout/layout.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>

#include "attention/layout/kernels.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

constexpr std::string_view kLayoutOp = "BlockLayout";

int64_t checked_block_size(std::string_view op, int64_t size) {
  TORCH_CHECK(size == 16 || size == 32 || size == 64 || size == 128, op,
              ": block_size must be 16, 32, 64 or 128, but is ", size);
  return size;
}

int64_t blocks_of(int64_t length, int64_t block_size) {
  core::check_not_negative(kLayoutOp, "a length", length);
  return kernel::ceil_div(length, checked_block_size(kLayoutOp, block_size));
}

// For as many samples and heads as `like` has.
Tensor new_bits(const Tensor& like, const SymInt& rows, const SymInt& columns) {
  return core::allocate({like.sym_size(0), like.sym_size(1), rows, core::ceil_div(columns, kTile)},
                        at::kInt, like.device());
}

BitShape shape_of(const Tensor& bits, int64_t columns) {
  return {.matrices = bits.size(0) * bits.size(1), .rows = bits.size(2), .columns = columns};
}

ops::BlockLayout marked(const Tensor& lists, int64_t rows, int64_t columns, int64_t block_size) {
  core::check_not_negative(kLayoutOp, "query_blocks", rows);
  core::check_not_negative(kLayoutOp, "key_blocks", columns);
  core::Launch launch(kLayoutOp, lists.device());
  const Tensor bits = new_bits(lists, rows, columns).zero_();
  const Tensor entries = lists.contiguous();
  launch(MarkParams{.shape = shape_of(bits, columns),
                    .is_flat = lists.dim() == 3,
                    .list_length = lists.size(-1),
                    .lists = core::index_view(entries),
                    .bits = core::output_as<uint32_t>(bits)});
  return layout_of_bits(kLayoutOp, bits, columns, block_size);
}

// The first token of each block: queries as a column, and keys as a row.
struct Starts {
  explicit Starts(const ops::BlockGrid& grid)
      : queries(
            at::arange(grid.query_blocks(), at::device(grid.device).dtype(at::kLong)).unsqueeze(1) *
            grid.block_size),
        keys(at::arange(grid.key_blocks(), queries.options()) * grid.block_size) {}

  Tensor queries;
  Tensor keys;
};

ops::BlockLayout shared_layout(const ops::BlockGrid& grid, const Tensor& mask) {
  return layout_of_mask(kLayoutOp, mask.unsqueeze(0).unsqueeze(0), grid.block_size);
}

std::optional<ops::BlockLayout::TokenRules> united_rules(const ops::BlockLayout& first,
                                                         const ops::BlockLayout& second) {
  using Rules = ops::BlockLayout::TokenRules;
  const std::optional<Rules>& either =
      first.token_rules().has_value() ? first.token_rules() : second.token_rules();
  if (!either.has_value()) {
    return std::nullopt;
  }
  const auto rules_of = [grid = *either](const ops::BlockLayout& layout) {
    return layout.token_rules().value_or(Rules{.query_length = grid.query_length,
                                               .key_length = grid.key_length,
                                               .whole_blocks = layout.by_query()});
  };
  Rules united = rules_of(first);
  const Rules other = rules_of(second);
  TORCH_CHECK(united.query_length == other.query_length && united.key_length == other.key_length,
              kLayoutOp, ": a union needs layouts of one shape, but they are for ",
              united.query_length, " x ", united.key_length, " and ", other.query_length, " x ",
              other.key_length, " tokens");
  united.window = std::max(united.window, other.window);
  united.global_tokens = std::max(united.global_tokens, other.global_tokens);
  if (other.whole_blocks.defined()) {
    united.whole_blocks = united.whole_blocks.defined() ? united.whole_blocks | other.whole_blocks
                                                        : other.whole_blocks;
  }
  return united;
}

Tensor transpose_bits(const Tensor& bits, SymInt columns, std::string_view op) {
  core::check_shape(op, "the layout", bits, {-1, -1, -1, core::ceil_div(columns, kTile)},
                    "[B, H, blocks, words]");
  TORCH_CHECK(bits.scalar_type() == at::kInt, op, ": the layout must be int32, but is ",
              bits.scalar_type());
  core::Launch launch(op, bits.device());
  Tensor turned =
      new_bits(bits, /*rows=*/columns,
               /*columns=*/bits.sym_size(2));  // NOLINT(readability-suspicious-call-argument)
  if (!bits.is_meta()) {
    const Tensor words = bits.contiguous();
    launch(TransposeParams{.shape = shape_of(words, core::fixed(columns)),
                           .source = static_cast<const uint32_t*>(core::input_data(words)),
                           .target = core::output_as<uint32_t>(turned)});
  }
  return turned;
}

Tensor pack_bits(const Tensor& block_mask, std::string_view op) {
  core::check_shape(op, "block_mask", block_mask, {-1, -1, -1, -1},
                    "[B, H, query blocks, key blocks]");
  TORCH_CHECK(block_mask.scalar_type() == at::kBool, op, ": block_mask must be bool, but is ",
              block_mask.scalar_type());
  core::Launch launch(op, block_mask.device());
  Tensor bits = new_bits(block_mask, block_mask.sym_size(2), block_mask.sym_size(3));
  if (!bits.is_meta()) {
    const Tensor flags = block_mask.contiguous();
    launch(PackParams{.shape = shape_of(bits, flags.size(3)),
                      .mask = static_cast<const bool*>(core::input_data(flags)),
                      .bits = core::output_as<uint32_t>(bits)});
  }
  return bits;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<transpose_bits>(library,
                               "_transpose_bits(Tensor bits, SymInt columns, str op) -> Tensor");
  core::define<pack_bits>(library, "_pack_bits(Tensor block_mask, str op) -> Tensor");
  core::define_composite(
      library, "block_layout(Tensor block_mask) -> Tensor[]", [](const Tensor& block_mask) {
        const ops::BlockLayout layout = layout_of_mask("block_layout", block_mask, kTile);
        return std::vector{layout.by_query(), layout.by_key()};
      });
}

}  // namespace

Tensor transposed_bits(std::string_view op, const Tensor& bits, const SymInt& columns) {
  return core::below<transpose_bits>(bits, columns, op);
}

ops::BlockLayout layout_of_bits(std::string_view op, const Tensor& bits, const SymInt& key_blocks,
                                int64_t block_size) {
  return {op, bits, transposed_bits(op, bits, key_blocks), block_size};
}

ops::BlockLayout layout_of_mask(std::string_view op, const Tensor& block_mask, int64_t block_size) {
  core::check_strided(op, "block_mask", block_mask);
  const Tensor bits = core::below<pack_bits>(block_mask, op);
  return layout_of_bits(op, bits, block_mask.sym_size(3), block_size);
}

}  // namespace offgrid::attention

namespace offgrid::ops {

using at::Tensor;
using attention::kLayoutOp;

int64_t BlockGrid::query_blocks() const { return attention::blocks_of(query_length, block_size); }

int64_t BlockGrid::key_blocks() const { return attention::blocks_of(key_length, block_size); }

BlockLayout::BlockLayout(std::string_view op, Tensor by_query, Tensor by_key, int64_t block_size)
    : by_query_(std::move(by_query)),
      by_key_(std::move(by_key)),
      block_size_(attention::checked_block_size(op, block_size)) {}

BlockLayout BlockLayout::from_mask(const Tensor& block_mask, int64_t block_size) {
  return attention::layout_of_mask(kLayoutOp, block_mask, block_size);
}

BlockLayout BlockLayout::from_indices(const Tensor& indices, int64_t query_blocks,
                                      int64_t key_blocks, int64_t block_size) {
  core::check_index(kLayoutOp, "indices", indices);
  core::check_shape(kLayoutOp, "indices", indices, {-1, -1, -1}, "[B, H, P]");
  return attention::marked(indices, query_blocks, key_blocks, block_size);
}

BlockLayout BlockLayout::from_lists(const Tensor& lists, int64_t key_blocks, int64_t block_size) {
  core::check_index(kLayoutOp, "lists", lists);
  core::check_shape(kLayoutOp, "lists", lists, {-1, -1, -1, -1}, "[B, H, query blocks, M]");
  return attention::marked(lists, lists.size(2), key_blocks, block_size);
}

BlockLayout BlockLayout::sliding_window(const BlockGrid& grid, int64_t window) {
  core::check_not_negative(kLayoutOp, "window", window);
  const attention::Starts starts(grid);
  const int64_t lead = grid.key_length - grid.query_length;
  const int64_t reach = std::min(window, grid.query_length + grid.key_length);
  const Tensor last_query = (starts.queries + grid.block_size).clamp_max(grid.query_length) - 1;
  const Tensor last_key = (starts.keys + grid.block_size).clamp_max(grid.key_length) - 1;
  BlockLayout layout =
      attention::shared_layout(grid, (starts.keys <= last_query + lead + reach) &
                                         (last_key >= starts.queries + lead - reach));
  layout.token_rules_ = {
      .query_length = grid.query_length, .key_length = grid.key_length, .window = window};
  return layout;
}

BlockLayout BlockLayout::global_tokens(const BlockGrid& grid, int64_t count) {
  core::check_not_negative(kLayoutOp, "count", count);
  const attention::Starts starts(grid);
  BlockLayout layout =
      attention::shared_layout(grid, (starts.queries < count) | (starts.keys < count));
  // Whole blocks have faster kernels, where they are the same pairs.
  if (count % grid.block_size != 0 && count < std::min(grid.query_length, grid.key_length)) {
    layout.token_rules_ = {
        .query_length = grid.query_length, .key_length = grid.key_length, .global_tokens = count};
  }
  return layout;
}

BlockLayout BlockLayout::dilated(const BlockGrid& grid, int64_t reach, int64_t dilation) {
  core::check_not_negative(kLayoutOp, "reach", reach);
  TORCH_CHECK(dilation >= 1, kLayoutOp, ": dilation must be at least 1, but is ", dilation);
  const attention::Starts starts(grid);
  const Tensor distance = ((starts.queries - starts.keys).floor_divide(grid.block_size) +
                           grid.key_blocks() - grid.query_blocks())
                              .abs();
  return attention::shared_layout(
      grid, (distance % dilation == 0) & (distance.floor_divide(dilation) <= reach));
}

BlockLayout BlockLayout::random(const BlockGrid& grid, int64_t blocks_per_row, int64_t heads) {
  core::check_not_negative(kLayoutOp, "blocks_per_row", blocks_per_row);
  core::check_not_negative(kLayoutOp, "heads", heads);
  const Tensor draws = at::rand({1, heads, grid.query_blocks(), grid.key_blocks()},
                                at::device(grid.device).dtype(at::kFloat));
  return from_lists(std::get<1>(draws.topk(std::min(blocks_per_row, grid.key_blocks()))),
                    grid.key_blocks(), grid.block_size);
}

BlockLayout BlockLayout::operator|(const BlockLayout& other) const {
  const auto sizes_of = [](const BlockLayout& layout) {
    return c10::str("[", layout.by_query_.size(0), ", ", layout.by_query_.size(1), ", ",
                    layout.query_blocks(), ", ", layout.key_blocks(), "] blocks of ",
                    layout.block_size_);
  };
  const auto broadcasts = [&](int64_t dim) {
    return by_query_.size(dim) == other.by_query_.size(dim) || by_query_.size(dim) == 1 ||
           other.by_query_.size(dim) == 1;
  };
  TORCH_CHECK(block_size_ == other.block_size_ && query_blocks() == other.query_blocks() &&
                  key_blocks() == other.key_blocks() && broadcasts(0) && broadcasts(1),
              kLayoutOp, ": a union needs layouts of one shape, but they are ", sizes_of(*this),
              " and ", sizes_of(other));
  core::check_same_device(kLayoutOp, "the second layout", other.by_query_, "the first", by_query_);
  BlockLayout layout = attention::layout_of_bits(
      kLayoutOp, (by_query_ | other.by_query_).contiguous(), key_blocks(), block_size_);
  layout.token_rules_ = attention::united_rules(*this, other);
  return layout;
}

BlockLayout BlockLayout::to(at::Device device) const {
  BlockLayout layout(kLayoutOp, by_query_.to(device), by_key_.to(device), block_size_);
  layout.token_rules_ = token_rules_;
  if (layout.token_rules_.has_value() && layout.token_rules_->whole_blocks.defined()) {
    layout.token_rules_->whole_blocks = layout.token_rules_->whole_blocks.to(device);
  }
  return layout;
}

Tensor BlockLayout::block_mask() const {
  const Tensor places = at::arange(8, by_query_.options().dtype(at::kByte));
  const Tensor bits =
      by_query_.view(at::kByte).unsqueeze(4).bitwise_right_shift(places).bitwise_and_(1);
  return bits.flatten(3).slice(3, 0, key_blocks()).to(at::kBool);
}

}  // namespace offgrid::ops
