// Shares out the rows of a graph in one launch, however long they are.
//
// A unit is a row's first tile of edges, or the rest of a hub's row that lies in one tile of
// places. Tiles come first, so that the longest work starts early. The units of a hub write parts,
// which a second kernel joins in order. A tile holds the rest of at most one hub and the start of
// at most one, so two parts for each tile are enough.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "graph/row_sums.h"

namespace offgrid::graph {

using namespace kernel::cuda;
using kernel::ceil_div;

// Rows with tiles of 2^bits edges. Plain rows have those of kRowTile.
struct TiledRows : EdgeRows {
  // NOLINTNEXTLINE(google-explicit-constructor)
  __host__ __device__ TiledRows(const EdgeRows& rows, int bits_ = 8)
      : EdgeRows(rows), bits(bits_) {}
  static_assert(kRowTile == 1 << 8);

  [[nodiscard]] __host__ __device__ int64_t tile() const { return int64_t{1} << bits; }
  [[nodiscard]] __host__ __device__ int64_t tiles_before(int64_t place) const {
    return (place + tile() - 1) >> bits;
  }
  [[nodiscard]] __host__ __device__ int64_t tiles() const {
    return edges > tile() ? tiles_before(edges) : 0;
  }
  [[nodiscard]] __host__ __device__ int64_t units() const { return tiles() + nodes; }

  int bits;
};

struct RowUnit {
  int64_t node;
  int64_t begin;
  int64_t end;
  int64_t part;  // -1 unless the row is a hub
  bool is_first;

  [[nodiscard]] __device__ bool has_result() const { return is_first || begin < end; }
};

// Past the last unit, it has neither edges nor a result.
__device__ __forceinline__ RowUnit row_unit(const TiledRows& rows, int64_t unit) {
  const int64_t tiles = rows.tiles();
  if (unit >= tiles + rows.nodes) {
    return {};
  }
  const int64_t node = unit < tiles ? rows.node(unit * rows.tile()) : unit - tiles;
  const int64_t start = rows.start(node);
  const int64_t end = rows.start(node + 1);
  if (unit < tiles) {
    return {node, kernel::max(start + rows.tile(), unit * rows.tile()),
            kernel::min(end, (unit + 1) * rows.tile()), 2 * unit, false};
  }
  return {node, start, kernel::min(end, start + rows.tile()),
          end - start > rows.tile() ? 2 * (start >> rows.bits) + 1 : -1, true};
}

// The hub whose row starts in a tile, if there is one.
class Hub {
 public:
  __device__ Hub(const TiledRows& rows, int64_t tile) : tile_(tile) {
    if ((tile + 1) * rows.tile() < rows.edges) {
      node = rows.node((tile + 1) * rows.tile() - 1);
      const int64_t start = rows.start(node);
      const int64_t end = rows.start(node + 1);
      parts = start >> rows.bits == tile && end - start > rows.tile()
                  ? rows.tiles_before(end) - tile
                  : 0;
    }
  }

  [[nodiscard]] __device__ int64_t part(int64_t i) const {
    return i == 0 ? 2 * tile_ + 1 : 2 * (tile_ + i);
  }

  int64_t node = 0;
  int64_t parts = 0;

 private:
  int64_t tile_;
};

constexpr int kHubThreads = 128;
constexpr int kHubWarps = kHubThreads / kWarpSize;

// A warp owns a tile, and a lane four columns at a time.
template <class T>
__global__ void __launch_bounds__(kHubThreads)
    add_hub_parts(const __grid_constant__ TiledRows rows, int64_t width, const float* parts,
                  T* out) {
  using W = Unrolled<4>;
  const Hub hub(rows, thread_in_grid() / kWarpSize);
  for (int64_t column = int64_t{W::kLanes} * lane_id(); hub.parts > 0 && column < width;
       column += int64_t{W::kLanes} * kWarpSize) {
    W::Pack<float> sum{};
#pragma unroll 8
    for (int64_t i = 0; i < hub.parts; ++i) {
      sum = sum + W::load<float>(parts + (hub.part(i) * width + column));
    }
    W::store(out + (hub.node * width + column), sum);
  }
}

// Where a kernel puts the sums of its units. `out` is [nodes, width].
template <class T>
struct RowResults {
  RowResults(const TiledRows& rows, int64_t width_, T* out_, const kernel::CudaContext& context)
      : width(width_), out(out_), parts(context.scratch->take<float>(2 * rows.tiles() * width)) {}

  template <int kLanes>
  __device__ __forceinline__ void store(const RowUnit& unit, int64_t column,
                                        const Lanes<float, kLanes>& sums) const {
    if (unit.has_result() && unit.part >= 0) {
      Unrolled<kLanes>::store(parts + (unit.part * width + column), sums);
    } else if (unit.has_result()) {
      Unrolled<kLanes>::store(out + (unit.node * width + column), sums);
    }
  }

  void add_parts(const TiledRows& rows, const kernel::CudaContext& context) const {
    launch(add_hub_parts<T>, ceil_div<int64_t>(rows.tiles(), kHubWarps), kHubThreads, context, rows,
           width, parts, out);
  }

  int64_t width;
  T* out;
  float* parts;
};

}  // namespace offgrid::graph
