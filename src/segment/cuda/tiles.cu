#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {
namespace {

constexpr int kEdgeThreads = 64;

// A thread owns one edge, and probes a few places at a time. A warp's 32 would read more of the
// indptr than all the tiles do.
__global__ void find_edges(const Segments segments, const Grid grid, int64_t* edge_slots) {
  constexpr int kParts = 6;
  kernel::cuda::take_turn();
  const int64_t edge = kernel::cuda::thread_in_grid();
  if (edge > grid.tiles) {
    return;
  }
  DiagonalSearch search(segments, min(edge * grid.tile_items(), segments.items()));
  while (search.low < search.high) {
    const auto step = ceil_div<int64_t>(search.high - search.low, kParts);
    int passed = 0;
#pragma unroll
    for (int part = 1; part <= kParts; ++part) {
      passed += search(min(search.low + part * step, search.high) - 1) ? 0 : 1;
    }
    search.low = min(search.low + passed * step, search.high);
    search.high = min(search.low + step - 1, search.high);
  }
  edge_slots[edge] = search.high;
}

}  // namespace

Grid with_edges(Grid grid, const Segments& segments, const kernel::CudaContext& context) {
  constexpr int64_t kManyTiles = 4096;
  if (grid.blocks(segments.slices) >= kManyTiles) {
    auto* edge_slots = context.scratch->take<int64_t>(grid.tiles + 1);
    launch_dependent(find_edges, ceil_div<int64_t>(grid.tiles + 1, kEdgeThreads), kEdgeThreads,
                     context, segments, grid, edge_slots);
    grid.edge_slots = edge_slots;
  }
  return grid;
}

}  // namespace offgrid::segment::cuda
