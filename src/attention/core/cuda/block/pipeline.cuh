// A Pipeline brings a pass's operands into shared memory, ahead of their use. All threads of the
// block call each of its functions. Its constructor starts the first loads, and then a main loop
// calls:
//
//   wait_for_resident()   the resident operands, as A operands for Pipeline::Gemm
//   has_step()            whether streamed tiles are left
//   acquire()             the next kStepTokens streamed tokens, with zeros for padding
//   statistics(index)     a column's lse, in base 2, and delta, if those tokens are queries
//   prefetch()            may start loads, while the step's first products run
//   release()             ends the step
//   finish()              16 rows of shared memory for the warp's epilogue
#pragma once

#include "attention/core/cuda/block/block_iterator.cuh"
#include "attention/core/cuda/block/tile_sizes.h"
#include "attention/core/cuda/softmax.cuh"
#include "core/kernel/cuda/tile_gemm.cuh"

namespace offgrid::attention {

template <class Operand, int kCount>
struct Resident {
  Operand operands[kCount];
};

template <class Tile, int kTiles>
struct Step {
  StreamedTiles<kTiles> tiles;
  Tile operand_0;  // k, or q
  Tile operand_1;  // v, or dout
};

// The resident operands from their tiles in shared memory, which go to registers if kInRegisters.
template <class Params, bool kInRegisters, class Tile>
__device__ __forceinline__ auto take_resident(const Tile& tile_0,
                                              [[maybe_unused]] const Tile& tile_1) {
  using Operand = std::conditional_t<kInRegisters, RegisterTile<Tile>, Tile>;
  if constexpr (Roles<Params>::kResidentOperands == 1) {
    return Resident<Operand, 1>{{Operand(tile_0)}};
  } else {
    return Resident<Operand, 2>{{Operand(tile_0), Operand(tile_1)}};
  }
}

}  // namespace offgrid::attention
