// Sums over each node's edges, for terms that take several edges at once.
//
// An item is one pack of a node's channels, and takes the node's first kRowTile edges. The rest of
// a hub's row is summed beforehand, by an item for each pack and each tile of kRowTile places. At
// most one row has such edges in a tile. So hubs are shared out, and the order of a sum is fixed.
//
// A Term has:
//   Sum, kPlanes                               the type and number of an item's sums
//   add<W>(sums, rows, begin, end, column)     for these places of one row
//   store<W>(sums, node, column)
#pragma once

#include <cstdint>

#include "core/kernel/for_each.h"
#include "graph/edge_tables.h"

namespace offgrid::graph {

using kernel::kPackLanes;

constexpr int64_t kRowTile = 256;

OFFGRID_SHARED_FN int64_t row_tiles(const EdgeRows& rows) {
  return rows.edges > kRowTile ? kernel::ceil_div<int64_t>(rows.edges, kRowTile) : 0;
}

template <class Term>
struct RowSums {
  using A = typename Term::Sum;

  EdgeRows rows;
  int64_t width;  // a multiple of kPackLanes
  bool sums_tiles;
  A* tiles;  // [ceil(edges / kRowTile), kPlanes, width]
  Term term;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    const int64_t unit = item / (width / kPackLanes);
    const int64_t column = item * kPackLanes - unit * width;
    const int64_t node = sums_tiles ? rows.node(unit * kRowTile) : unit;
    const int64_t row_end = rows.start(node + 1);
    const int64_t rest = rows.start(node) + kRowTile;  // where the tiles take over
    const int64_t begin = sums_tiles ? kernel::max(rest, unit * kRowTile) : rest - kRowTile;
    const int64_t end = kernel::min(row_end, sums_tiles ? (unit + 1) * kRowTile : rest);
    if (sums_tiles && begin >= end) {
      return;
    }
    typename W::template Pack<A> sums[Term::kPlanes]{};
    term.template add<W>(sums, rows, begin, end, column);
    if (sums_tiles) {
      OFFGRID_UNROLL_ALL
      for (int plane = 0; plane < Term::kPlanes; ++plane) {
        W::store(tile_at(unit, plane) + column, sums[plane]);
      }
      return;
    }
    for (int64_t tile = rest / kRowTile; kernel::max(rest, tile * kRowTile) < row_end; ++tile) {
      OFFGRID_UNROLL_ALL
      for (int plane = 0; plane < Term::kPlanes; ++plane) {
        sums[plane] = sums[plane] + W::template load<A>(tile_at(tile, plane) + column);
      }
    }
    term.template store<W>(sums, node, column);
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN A* tile_at(int64_t tile, int plane) const {
    return tiles + (tile * Term::kPlanes + plane) * width;
  }
};

}  // namespace offgrid::graph
