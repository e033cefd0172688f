#include "attention/core/patterns/tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <vector>

namespace offgrid::attention {
namespace {

using kernel::ceil_div;
using kernel::FastDivisor;

int largest_divisor(int number, int limit) {
  int divisor = std::clamp(number, 1, limit);
  while (number % divisor != 0) {
    --divisor;
  }
  return divisor;
}

Box box_of(int slots, int middle_bits, int inner_bits) {
  Box box{.extent = {slots >> (middle_bits + inner_bits), 1 << middle_bits, 1 << inner_bits},
          .shift = {middle_bits + inner_bits, inner_bits, 0}};
  for (int axis = 1; axis < kMaxAxes; ++axis) {
    for (int bit = 0; bit < kWordBits; bit += box.extent[axis] << box.shift[axis]) {
      box.repeat[axis] |= 1U << bit;
    }
  }
  return box;
}

// Those with long inner axes come first, since their tokens are neighbours in memory.
std::vector<Box> boxes_of(int slots, const Neighborhood& neighborhood) {
  const int bits = std::countr_zero(static_cast<unsigned>(slots));
  const auto most_bits = [&](int axis) {
    return static_cast<int>(std::bit_width(neighborhood.axes[axis].size - 1U));
  };
  std::vector<Box> boxes;
  for (int inner = std::min(bits, most_bits(2)); inner >= 0; --inner) {
    for (int middle = std::min(bits - inner, most_bits(1)); middle >= 0; --middle) {
      boxes.push_back(box_of(slots, middle, inner));
    }
  }
  return boxes;
}

// The halo of a tile in the middle of the axis.
int halo_of(const Axis& axis, int extent, bool is_transposed) {
  const int count = axis.count_of(0);
  const int first = ceil_div(count, extent) / 2 * extent;
  const int last = std::min(first + extent, count) - 1;
  return is_transposed ? axis.queries_of(last, count).end - axis.queries_of(first, count).begin
                       : axis.keys_of(last, count).end - axis.keys_of(first, count).begin;
}

// Tries all pairs of boxes for the fewest steps.
void choose_boxes(const Neighborhood& neighborhood, bool is_transposed, Tiling& tiling) {
  const std::vector<Box> streamed_boxes = boxes_of(tiling.columns, neighborhood);
  double fewest = std::numeric_limits<double>::infinity();
  for (const Box& resident : boxes_of(tiling.rows, neighborhood)) {
    std::array<int, kMaxAxes> halo{};
    double tiles = 1;
    for (int a = 0; a < kMaxAxes; ++a) {
      halo[a] = halo_of(neighborhood.axes[a], resident.extent[a], is_transposed);
      tiles *= ceil_div(neighborhood.axes[a].count_of(0), resident.extent[a]);
    }
    for (const Box& streamed : streamed_boxes) {
      int64_t steps = 1;
      for (int a = 0; a < kMaxAxes; ++a) {
        steps *= ceil_div(halo[a], streamed.extent[a]);
      }
      // A tile's prologue and epilogue cost about as much as a step.
      if (const double cost = tiles * static_cast<double>(steps + 1); cost < fewest) {
        fewest = cost;
        tiling.resident_box = resident;
        tiling.streamed_box = streamed;
        tiling.max_steps = steps;
      }
    }
  }
  tiling.tiles = 1;
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = neighborhood.axes[a];
    tiling.tiles_along[a] = FastDivisor(ceil_div(axis.count_of(0), tiling.resident_box.extent[a]));
    tiling.residues[a] = FastDivisor(axis.dilation);
    tiling.streamed_box.by_extent[a] = FastDivisor(tiling.streamed_box.extent[a]);
    tiling.tiles *= tiling.tiles_along[a].value * axis.dilation;
  }
}

int heads_to_pack(const AttentionParams& params, Pass pass, int rows) {
  if (pass == Pass::kDkv || params.pattern == PatternKind::kNeighborhood) {
    return 1;
  }
  if (params.pattern != PatternKind::kRanges) {
    return largest_divisor(params.selection.group.value, rows);
  }
  // A layout differs between heads, and dropout draws for the neighbouring queries of one.
  return params.layout.bits != nullptr || params.dropout.is_on()
             ? 1
             : largest_divisor(params.group_size(), rows);
}

}  // namespace

Tiling make_tiling(const AttentionParams& params, Pass pass, int rows, int columns) {
  const bool is_transposed = pass == Pass::kDkv;
  const Offsets& resident = is_transposed ? params.documents.keys : params.documents.queries;
  const Offsets& streamed = is_transposed ? params.documents.queries : params.documents.keys;
  const Selection& selection = params.selection;
  const int packed = heads_to_pack(params, pass, rows);

  Tiling tiling{.rows = rows,
                .columns = columns,
                .packed_heads = FastDivisor(packed),
                .tokens = rows / packed};
  tiling.tiles = resident.blocks(tiling.tokens);
  tiling.head_packs = FastDivisor((is_transposed ? params.keys : params.queries).heads / packed);
  tiling.all_packs = static_cast<int>(params.batch) * tiling.head_packs.value;
  // A layout's long rows are those of its global tokens, which come first.
  tiling.is_reversed = !is_transposed && params.layout.bits == nullptr;
  const int64_t reach = std::min<int64_t>(
      streamed.length, int64_t{params.mask.window_left} + params.mask.window_right +
                           params.mask.first_tokens + tiling.tokens);
  tiling.max_steps = ceil_div<int64_t>(reach, columns);

  if (params.pattern == PatternKind::kNeighborhood) {
    choose_boxes(params.neighborhood, is_transposed, tiling);
  } else if (params.pattern == PatternKind::kLists) {
    tiling.tiles = resident.length;
    tiling.max_steps = ceil_div<int64_t>(
        int64_t{selection.list_length.value} * selection.block_size.value, columns);
  } else if (params.pattern == PatternKind::kSortedLists && !is_transposed) {
    // Segments take the place of samples, and entries that of tokens.
    tiling.tiles = ceil_div(selection.stretch * selection.list_length.value, tiling.tokens);
    tiling.head_packs = FastDivisor(selection.group.value / packed);
    tiling.all_packs = selection.segments * tiling.head_packs.value;
    tiling.is_reversed = false;
  }
  tiling.max_steps *= is_transposed ? params.group_size() : 1;

  constexpr int64_t kCacheBytes = 24 << 20;
  const int64_t token_bytes =
      (params.head_dim + params.head_dim_v) * (params.arithmetic.dtype == DType::kFloat ? 4 : 2);
  const int64_t head_bytes = std::max<int64_t>(reach * token_bytes, 1);
  const int64_t packs =
      is_transposed ? kCacheBytes / (head_bytes * params.group_size())
                    : std::max<int64_t>(kCacheBytes / head_bytes, 1) * params.group_size() / packed;
  const int64_t section = std::clamp<int64_t>(packs, 1, std::max(tiling.all_packs, 1));
  tiling.section_tiles = FastDivisor(std::clamp<int64_t>(section * tiling.tiles, 1, INT32_MAX));
  tiling.section_packs[0] = FastDivisor(section);
  tiling.section_packs[1] = FastDivisor(std::max<int64_t>(tiling.all_packs % section, 1));
  tiling.by_columns = FastDivisor(columns);
  tiling.group = FastDivisor(params.group_size());
  return tiling;
}

}  // namespace offgrid::attention
