// Neighbourhood attention on tensor cores, in tiles of 8 rows by 8 columns.
//
// Turning the sphere by one cell of the coarser grid, a period, maps neighbours to neighbours. So a
// tile's columns lie a period apart, and all tiles of the same rows and phase form a band. They
// share one list of the cells that any of their own cells sees, and one mask for each 32 of those.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {

constexpr int kTileSide = 8;
constexpr int kTileThreads = 128;  // a warp has two rows of the tile
constexpr int kStepCells = 32;

struct alignas(16) TileBand {
  int first_row;
  int phase;  // its first column
  int first_step;
  int steps;
};

// For the band's first tile.
struct alignas(8) StepCell {
  int row_start;  // in cells, or -1 if the step is not full
  int column;
};

struct alignas(16) StepRules {
  uint16_t masks[kTileThreads];  // a bit for each of a thread's scores, in an AccTile's order
  float biases[kStepCells];      // log2 of the keys' weights, where the cells are keys
};

// Of the queries, or of the keys.
struct TileLists {
  Shape own;
  Shape other;
  int periods;  // in a ring
  int64_t band_count;
  const TileBand* bands;    // the longest first
  const StepCell* cells;    // [steps, kStepCells]
  const StepRules* rules;   // [steps]
  const float* own_biases;  // [own.rows], where those are keys
};

// Besides the forward pass, one gives the queries' gradient and the statistics, and the next those
// of the keys and values.
enum class TilePass : uint8_t { kForward, kQueries, kKeys };

// Heads are dense [batch, cells, heads, depth], where a depth is a multiple of 16 bytes.
struct TileAttentionParams {
  TilePass pass;
  kernel::DType dtype;
  int64_t batch;
  int64_t heads;
  int64_t depths[2];  // of queries and keys, and of values and results
  float scale;
  TileLists tiles;
  const void* own[2];    // queries and cotangents, or keys and values
  const void* other[2];  // the other pair
  void* out[2];          // the result, or the gradients of `own`
  float* new_lse;
  const void* result;
  const float* lse;
  float* statistics;  // of each query: its lse in base 2, and its result . its cotangent
};

// Sets *fits if the device can take that dtype and those depths.
struct TileAttentionQuestion {
  TileAttentionParams params;
  bool* fits;
};

void run(const TileAttentionParams& params, const kernel::CudaContext& context);
void run(const TileAttentionQuestion& question, const kernel::CudaContext& context);

}  // namespace offgrid::sphere
