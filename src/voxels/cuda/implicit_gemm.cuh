// What the two convolution kernels share. The order of a product's terms and columns is free, so
// both pack the weights such that a lane's results are neighbouring channels, which it stores
// straight from its accumulator.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "voxels/conv_kernels.h"

namespace offgrid::voxels {

using namespace kernel::cuda;
using kernel::kVec4;

constexpr int kChunk = 32;
constexpr int kChunkTiles = kChunk / kMmaN;

using RowVector = Unrolled<kRowVector>;

// A slot's source at each offset, unchecked. Slots past the last repeat it, and have no target.
class SlotSources {
 public:
  __device__ __forceinline__ SlotSources(const TableView& table, int64_t slot)
      : first_(keep_in_register(table.sources + kernel::min<int64_t>(slot, table.slots - 1))),
        slots_(table.slots) {}

  // -1 for offset -1.
  [[nodiscard]] __device__ __forceinline__ int operator[](int j) const {
    return j >= 0 ? __ldg(first_ + uint64_t{static_cast<uint32_t>(j)} * slots_) : -1;
  }

 private:
  const int* first_;
  uint32_t slots_;
};

// The table's order puts the slots with the most offsets last. They start first, so that the grid
// ends on short blocks.
__device__ __forceinline__ int64_t tile_of_block(int slices) {
  return (gridDim.x - 1 - blockIdx.x) / slices;
}

// The table is read once, from memory. A lane starts the load of one offset of a word, for a group.
__device__ __forceinline__ void prefetch_sources(const TableView& table, int64_t group, int word,
                                                 uint32_t mask) {
  if ((mask >> lane_id() & 1U) != 0) {
    table.prefetch_source(word * kMaskBits + lane_id(), group * kGroupSlots);
    table.prefetch_source(word * kMaskBits + lane_id(), (group + 1) * kGroupSlots - 1);
  }
}

// An element that has the dtype of the weights.
template <class T>
__device__ __forceinline__ kernel::Accumulator<T> read_parameter(const ConvParams& p,
                                                                 const void* data, int64_t i) {
  using A = kernel::Accumulator<T>;
  return p.weight_dtype == DType::kFloat
             ? static_cast<const float*>(data)[i]
             : Unrolled<1>::only(Unrolled<1>::load<A>(static_cast<const T*>(data) + i));
}

// A thread owns 8 packed weights. The result is [offsets, depth / Layout::kDepth, columns,
// Layout::kDepth], and within the last two axes Layout says which output and input channel each
// element of a vector is.
template <class T, class Layout>
__global__ void pack_weights(const __grid_constant__ ConvParams p, int chunks, int columns,
                             T* packed) {
  using A = kernel::Accumulator<T>;
  const int vectors = columns * Layout::kDepth / kRowVector;
  const int64_t index = thread_in_grid();
  const auto matrix = static_cast<int>(index / vectors);
  if (matrix >= p.table.offsets * chunks) {
    return;
  }
  const int vector = static_cast<int>(index - int64_t{matrix} * vectors);
  const int64_t first = p.table.weight_offset(matrix / chunks) * p.weight_strides[1];
  const auto values = RowVector::Pack<A>::generate([&](int e) {
    const int out = Layout::output(vector, e);
    const int in = matrix % chunks * Layout::kDepth + Layout::term(vector, e);
    return out < p.out_channels && in < p.x.channels
               ? read_parameter<T>(p, p.weight,
                                   first + out * p.weight_strides[0] + in * p.weight_strides[2])
               : 0;
  });
  RowVector::store(packed + index * kRowVector, values);
}

template <class T, class Layout>
const T* packed_weights(const ConvParams& params, int columns, const kernel::CudaContext& context) {
  constexpr int kThreads = 128;
  const int chunks = kernel::ceil_div(params.x.channels, Layout::kDepth);
  const int64_t count = int64_t{params.table.offsets} * chunks * columns * Layout::kDepth;
  // NOLINTNEXTLINE(misc-const-correctness): the kernel writes it.
  T* packed = context.scratch->take<T>(count);
  launch(pack_weights<T, Layout>, kernel::ceil_div<int64_t>(count / kRowVector, kThreads), kThreads,
         context, params, chunks, columns, packed);
  return packed;
}

// A lane's kCount neighbouring output channels.
template <class T, int kCount>
class OutputChannels {
 public:
  using Sums = Lanes<kernel::Accumulator<T>, kCount>;

  __device__ __forceinline__ OutputChannels(const ConvParams& p, int first)
      : p_(p), first_(first), bias_(Sums::generate([&](int e) {
          return p.bias != nullptr && first + e < p.out_channels
                     ? read_parameter<T>(p, p.bias, first + e)
                     : 0;
        })) {}

  // Nothing for row -1.
  __device__ __forceinline__ void store(int row, const Sums& sums) const {
    if (row < 0 || first_ >= p_.out_channels) {
      return;
    }
    const Sums values = sums + bias_;
    T* target = static_cast<T*>(p_.out) + (int64_t{row} * p_.out_channels + first_);
    if (p_.out_channels % kCount == 0) {
      Unrolled<kCount>::store(target, values);
      return;
    }
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (first_ + e < p_.out_channels) {
        Unrolled<1>::store(target + e, Unrolled<1>::splat(values.lane[e]));
      }
    }
  }

 private:
  const ConvParams& p_;
  int first_;
  Sums bias_;
};

// Returns false, and runs nothing, where the portable kernel is the better one.
bool run_conv_sm90(const ConvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::voxels
