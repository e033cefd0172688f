#include <cstdint>

#include "attention/layout/kernels.h"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kThreads = 256;

int64_t blocks_for(int64_t threads) { return kernel::ceil_div<int64_t>(threads, kThreads); }

// A warp owns one word.
__global__ void pack(PackParams p) {
  if (const int64_t word = thread_in_grid() / kWarpSize; word < p.shape.words()) {
    const int64_t row = word / tiles_in(p.shape.columns);
    const int64_t column = word % tiles_in(p.shape.columns) * kTile + lane_id();
    const unsigned bits =
        kernel::cuda::ballot(column < p.shape.columns && p.mask[row * p.shape.columns + column]);
    if (lane_id() == 0) {
      p.bits[word] = bits;
    }
  }
}

__global__ void convert_mask(TokenMaskParams p, kernel::FaultSink faults) {
  if (thread_in_grid() < p.count) {
    convert_mask_value(p, thread_in_grid(), faults);
  }
}

__global__ void mark(MarkParams p, int64_t count, kernel::FaultSink faults) {
  uint32_t bit = 0;
  if (uint32_t* word =
          thread_in_grid() < count ? marked_word(p, thread_in_grid(), faults, bit) : nullptr;
      word != nullptr) {
    atomicOr(word, bit);
  }
}

// A warp owns 32 x 32 bits.
__global__ void transpose(TransposeParams p) {
  const int64_t across = tiles_in(p.shape.columns);
  const int64_t down = tiles_in(p.shape.rows);
  const int64_t square = thread_in_grid() / kWarpSize;
  const int64_t matrix = square / (across * down);
  if (matrix >= p.shape.matrices) {
    return;
  }
  const int64_t row = square / across % down * kTile + lane_id();
  const uint32_t word =
      row < p.shape.rows ? p.source[(matrix * p.shape.rows + row) * across + square % across] : 0;
  uint32_t turned = 0;
#pragma unroll
  for (int bit = 0; bit < kTile; ++bit) {
    const unsigned votes = kernel::cuda::ballot((word >> bit & 1U) != 0);
    turned = bit == lane_id() ? votes : turned;
  }
  if (const int64_t column = square % across * kTile + lane_id(); column < p.shape.columns) {
    p.target[(matrix * p.shape.columns + column) * down + row / kTile] = turned;
  }
}

}  // namespace

void run(const PackParams& params, const kernel::CudaContext& context) {
  launch(pack, blocks_for(params.shape.words() * kWarpSize), kThreads, context, params);
}

void run(const TokenMaskParams& params, const kernel::CudaContext& context) {
  launch(convert_mask, blocks_for(params.count), kThreads, context, params, context.faults);
}

void run(const MarkParams& params, const kernel::CudaContext& context) {
  const int64_t count =
      params.shape.matrices * (params.is_flat ? 1 : params.shape.rows) * params.list_length;
  launch(mark, blocks_for(count), kThreads, context, params, count, context.faults);
}

void run(const TransposeParams& params, const kernel::CudaContext& context) {
  const int64_t squares =
      params.shape.matrices * tiles_in(params.shape.rows) * tiles_in(params.shape.columns);
  launch(transpose, blocks_for(squares * kWarpSize), kThreads, context, params);
}

}  // namespace offgrid::attention
