// The order in which blocks take work. Each starts with the item of its own number, and then claims
// the next one from a counter.
#pragma once

#include "attention/core/cuda/splits.h"
#include "core/kernel/cuda/tma.cuh"

namespace offgrid::attention {

struct WorkItem {
  int work;  // the tile, or -1 if other items cover it
  int piece;
  int pieces;
  int slot;  // in KeyPieces, or -1
  int slice;
};

struct Schedule {
  Tiling tiling;
  int* counter;  // null if there are no more items than blocks
  int pieces;    // of every tile
  KeyPieces key_pieces;

  template <int kSlices>
  [[nodiscard]] __device__ __forceinline__ int items() const {
    return (static_cast<int>(tiling.work_tiles()) * pieces + slots()) * kSlices;
  }

  // The pieces of long key tiles come first.
  template <int kSlices>
  [[nodiscard]] __device__ __forceinline__ WorkItem item(int index) const {
    const int slice = index % kSlices;
    index /= kSlices;
    if (key_pieces.steps == nullptr) {
      return pieces == 1 ? WorkItem{index, 0, 1, -1, slice}
                         : WorkItem{index / pieces, index % pieces, pieces, -1, slice};
    }
    if (index < slots()) {
      const KeyPieces::Piece piece = key_pieces.pieces[index];
      return {piece.work, piece.piece, piece.pieces, index, slice};
    }
    index -= slots();
    return {key_pieces.steps[index] >= 0 ? index : -1, 0, 1, -1, slice};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int slots() const {
    return key_pieces.steps != nullptr ? key_pieces.totals->slots : 0;
  }
};

// For both streamed operands.
struct StreamedMaps {
  CUtensorMap operands[2];
  bool exist;
};

}  // namespace offgrid::attention
