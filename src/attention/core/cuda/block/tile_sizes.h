// Every tuning choice of the block kernels. Registers decide most of them: the dK, dV pass
// holds two accumulators, and the forward pass only one resident operand.
#pragma once

#include "attention/core/cuda/head_dims.h"

namespace offgrid::attention {

// The most resident tokens of a thread block, 16 to a warp. They lie in one block of the layout.
constexpr int kMaxResidentTokens = 64;

using Sm80HalfHeadDims = HeadDims<32, 64, 128, 256>;
using Sm80FloatHeadDims = HeadDims<64, 96, 128>;
using Sm90HeadDims = HeadDims<64, 96, 128>;
// Smaller heads would leave half of TMA's rows empty.
constexpr int kMinSm90HeadDim = 33;

struct TileSizes {
  int result_width;            // the features of a result that one thread block sums
  bool resident_in_registers;  // else each step reads the resident operands from shared memory
  int blocks_per_sm;           // for __launch_bounds__; 0 leaves it to the compiler
  int max_stages;              // of streamed tiles in shared memory
};

constexpr TileSizes sm80_tile_sizes(Pass pass, int head_dim, bool is_half) {
  const bool is_dkv = pass == Pass::kDkv;
  // Left alone, the compiler gives small heads in 16 bits more registers than they gain from. It
  // gives float32 dQ too few to interleave its products, though shared memory limits the blocks.
  int blocks_per_sm = 0;
  if (head_dim <= 64 && is_half) {
    blocks_per_sm = is_dkv ? 3 : 4;
  } else if (head_dim <= 64 && pass == Pass::kDq) {
    blocks_per_sm = 3;
  } else if (head_dim == 96) {
    blocks_per_sm = 2;
  }
  return {is_dkv ? kernel::min(head_dim, 128) : head_dim,
          is_half && head_dim <= (is_dkv ? 64 : 128), blocks_per_sm, 2};
}

// `tokens` is 64 for a warpgroup on wgmma, or 32 for two warps on mma.sync.
constexpr TileSizes sm90_tile_sizes(Pass pass, int head_dim, int tokens) {
  const bool is_wgmma = tokens == kMaxResidentTokens;
  const bool is_wide = head_dim > 64;
  // ptxas 13.0 overwrites a register operand of wgmma that lives from one turn of a loop to the
  // next, except with wide heads, where holding it leaves room for a third block. So wgmma reads
  // the resident tokens from shared memory, unless the build says that the other way has been
  // tested.
#ifdef OFFGRID_WGMMA_REGISTERS
  const bool can_hold = !is_wgmma || is_wide;
#else
  const bool can_hold = !is_wgmma;
#endif
  const bool holds = can_hold && (pass != Pass::kDkv || head_dim <= (is_wgmma ? 64 : 96));
  int warps_per_sm = 16;
  if (is_wide) {
    const bool is_light =
        pass == Pass::kForward || (pass == Pass::kDq && head_dim == 96 && !is_wgmma);
    warps_per_sm = is_light && holds ? 12 : 8;
  } else if (pass == Pass::kDkv) {
    warps_per_sm = 12;
  } else if (pass == Pass::kForward && is_wgmma) {
    warps_per_sm = 20;
  }
  return {head_dim, holds, warps_per_sm / (tokens / 16), 3};
}

}  // namespace offgrid::attention
