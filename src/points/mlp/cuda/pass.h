// How one pass is laid out on a GPU, and the small kernels that run between passes.
#pragma once

#include <cstdint>

#include "points/mlp/kernels.h"

namespace offgrid::points::mlp::cuda {

constexpr int kMaxPassThreads = 512;

// What all passes of one direction read: each layer's weights in the order that tensor cores take
// them, and the sizes of the groups.
struct PackedWeights {
  float* forward[kMaxLayers];
  float* transposed[kMaxLayers];  // backward only
  // The vec8s that hold each group's distinct slots. It is null where groups have just one.
  uint8_t* group_vec8s;
};

// A layer's summed axis in chunks of 16.
OFFGRID_SHARED_FN int chunks_of(const Mlp& mlp, int layer) {
  return layer > 0 ? padded(mlp.layers[layer].in) / 16 : kernel::min(mlp.layers[0].in, 1);
}

// Without pooling, every eight rows are a group.
OFFGRID_SHARED_FN int slots_of(const Mlp& mlp) {
  return mlp.pool == Pool::kNone ? kVec8 : mlp.rows.slots;
}

enum class Purpose : uint8_t { kSums, kOutput, kGradient };

// A block takes a range of groups, a tile at a time. A group fills whole vec8s, and if it is
// pooled, lies in one tile. The input of layer i is a tile in shared region i % 2, and the top
// layer writes to the other.
struct Pass {
  int top = 0;         // the last layer that it runs
  int row_blocks = 0;  // of a tile; 0 if none fits
  int groups = 0;
  bool pools = false;
  int odd_region = 0;  // its offset in floats
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  Moments* moments = nullptr;  // [partials(), channels] if the pass sums any

  // Each row block of each block has its own sums, so that their order is fixed.
  [[nodiscard]] int partials() const { return blocks * row_blocks; }
};

Pass plan_pass(const Mlp& mlp, int top, Purpose purpose);

// Room for the moments of any pass.
Moments* take_moments(const Mlp& mlp, const kernel::CudaContext& context);

// Going forward, it also starts the norms.
PackedWeights pack_weights(const Mlp& mlp, bool for_backward, const kernel::CudaContext& context);

void sum_norms(const Mlp& mlp, const Pass& pass, const kernel::CudaContext& context);
void sum_terms(const BackwardParams& params, int layer, const Moments* moments, int partials,
               const kernel::CudaContext& context);

}  // namespace offgrid::points::mlp::cuda
