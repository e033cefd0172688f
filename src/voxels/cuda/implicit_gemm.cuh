// What the two convolution kernels share. Both gather their A operand from global memory straight
// into registers, and store their results straight from the accumulator.
//
// That works since the order of a product's terms and columns is free. In each chunk of 32
// channels, lane 4 g + t reads and writes the 8 neighbours from 8 t on, and the weights are packed
// to match.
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

// A lane's terms of one row, in the two steps of a chunk.
template <class T>
struct Terms {
  RawVec4<T> steps[2];
};

// Zeros for what is no source, and beyond the channels. A row is seldom read again by the same SM,
// so it passes the L1 cache by, and leaves that to the weights.
template <class T>
__device__ __forceinline__ Terms<T> gather_terms(const ConvParams& p, int row, int chunk) {
  const int channel = chunk * kChunk + thread_in_group() * kRowVector;
  const auto* source = reinterpret_cast<const uint4*>(static_cast<const T*>(p.x.data) +
                                                      (row * p.x.stride + channel));
  RowVector::Raw<T> raw{};
  if (p.table.is_source(row) && channel < p.x.channels) {
#pragma unroll
    for (int i = 0; i < RowVector::Raw<T>::kCount; ++i) {
      raw.word[i] = __ldcg(source + i);
    }
  }
  return bit_cast<Terms<T>>(raw);
}

// The table is read once, from memory. A lane starts the load of one offset of a word, for a group.
__device__ __forceinline__ void prefetch_sources(const TableView& table, int64_t group, int word,
                                                 uint32_t mask) {
  if ((mask >> lane_id() & 1U) != 0) {
    table.prefetch_source(word * kMaskBits + lane_id(), group * kGroupSlots);
    table.prefetch_source(word * kMaskBits + lane_id(), (group + 1) * kGroupSlots - 1);
  }
}

// The output channel of a column of the product.
__device__ __forceinline__ int channel_of_column(int column) {
  const int tile = column % kChunk / kMmaN;
  return column / kChunk * kChunk + column % kMmaN / 2 * kRowVector + 2 * tile + column % 2;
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
// Layout::kDepth], and Layout::find gives the column and input channel of each element within the
// last two axes.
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
  const int out = channel_of_column(Layout::column(vector));
  const int64_t first =
      out * p.weight_strides[0] + p.table.weight_offset(matrix / chunks) * p.weight_strides[1];
  const auto values = RowVector::Pack<A>::generate([&](int e) {
    const int in = matrix % chunks * Layout::kDepth + Layout::term(vector, e);
    return out < p.out_channels && in < p.x.channels
               ? read_parameter<T>(p, p.weight, first + in * p.weight_strides[2])
               : 0;
  });
  RowVector::store(packed + index * kRowVector, values);
}

template <class T, class Layout>
const T* packed_weights(const ConvParams& params, int columns, const kernel::CudaContext& context) {
  constexpr int kThreads = 128;
  const int chunks = kernel::ceil_div(params.x.channels, Layout::kDepth);
  const int64_t count = int64_t{params.table.offsets} * chunks * columns * Layout::kDepth;
  T* packed = context.scratch->take<T>(count);
  launch(pack_weights<T, Layout>, kernel::ceil_div<int64_t>(count / kRowVector, kThreads), kThreads,
         context, params, chunks, columns, packed);
  return packed;
}

// A warp's 16 slots, and the columns from `first_column` on.
template <class T, class Sum, int kTiles>
__device__ __forceinline__ void store_rows(const ConvParams& p,
                                           const Lanes<Sum, kVec4> (&acc)[kTiles],
                                           const int (&rows)[2], int first_column) {
#pragma unroll
  for (int chunk = 0; chunk < kTiles / kChunkTiles; ++chunk) {
    const int channel = first_column + chunk * kChunk + thread_in_group() * kRowVector;
    const auto bias = RowVector::Pack<Sum>::generate([&](int e) {
      return p.bias != nullptr && channel + e < p.out_channels
                 ? read_parameter<T>(p, p.bias, channel + e)
                 : 0;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half] < 0 || channel >= p.out_channels) {
        continue;
      }
      const auto values = bias + RowVector::Pack<Sum>::generate([&](int e) {
                            return acc[chunk * kChunkTiles + e / 2].lane[2 * half + e % 2];
                          });
      T* target = static_cast<T*>(p.out) + (int64_t{rows[half]} * p.out_channels + channel);
      if (p.out_channels % kRowVector == 0) {
        RowVector::store(target, values);
        continue;
      }
#pragma unroll
      for (int e = 0; e < kRowVector; ++e) {
        if (channel + e < p.out_channels) {
          Unrolled<1>::store(target + e, Unrolled<1>::splat(values.lane[e]));
        }
      }
    }
  }
}

// Returns false, and runs nothing, where the portable kernel is the better one.
bool run_conv_sm90(const ConvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::voxels
