// Long work tiles are cut into pieces that run side by side, and a second kernel adds up their
// results in a fixed order.
#pragma once

#include <cstdint>

#include "attention/core/patterns/tiling.h"

namespace offgrid::attention {

// The steps of piece `piece` of `pieces` equal ones.
OFFGRID_KERNEL_FN Interval steps_of_piece(int total, int piece, int pieces) {
  const int length = kernel::ceil_div(total, pieces);
  return Interval{piece * length, (piece + 1) * length} & Interval{0, total};
}

// Forward, with few queries: every tile is cut into as many pieces, as in FlashDecoding (Dao et
// al., 2023). `blocks` of the kernel run at once.
int forward_pieces(const Tiling& tiling, int blocks);
// Returns `params` with Partials for the pieces.
ForwardParams with_pieces(const ForwardParams& params, int pieces,
                          const kernel::CudaContext& context);
void merge_pieces(const ForwardParams& params, int pieces, const kernel::CudaContext& context);

OFFGRID_KERNEL_FN int partial_of_piece(const AttentionParams& params, int sample, int head,
                                       int query, int piece, int pieces) {
  return static_cast<int>(params.queries.head_index(sample, head) * params.queries.length + query) *
             pieces +
         piece;
}

// dK and dV: a few keys may be seen by far more queries than the rest, so the device decides which
// tiles to cut. A piece's slot holds its sums in float32.
struct KeyPieces {
  struct Piece {
    int work;
    int piece;
    int pieces;
  };
  struct Totals {
    unsigned long long steps;  // NOLINT(google-runtime-int): as atomicAdd takes it
    int slots;
  };

  int* steps;  // for each work tile, or -1 if it is cut; null if none is
  Totals* totals;
  Piece* pieces;  // for each slot; those of a tile are neighbours
  float* sums;    // [slots, rows, dK and dV, width]
  int width;      // the kernel's padded head size
  int max_slots;
};

// For a kernel of which `blocks` run at once.
KeyPieces plan_key_pieces(const DkvParams& params, const Tiling& tiling, int width, int blocks,
                          const kernel::CudaContext& context);
void add_key_pieces(const DkvParams& params, const Tiling& tiling, const KeyPieces& plan,
                    const kernel::CudaContext& context);

}  // namespace offgrid::attention
