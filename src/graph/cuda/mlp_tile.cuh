// A warp's 16 rows of an MLP whose weights are in shared memory.
//
// The order of a product's terms and columns is free. In each chunk of 32 channels, lane 4 g + t
// holds the eight neighbours from 8 t on, of rows g and g + 8. With the weights staged to match, a
// layer's accumulator is the next layer's operand, and rows move in vectors of 16 bytes.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "graph/mlp/kernels.h"

namespace offgrid::graph {

using namespace kernel::cuda;

constexpr int kChunk = 32;
constexpr int kChunkTiles = kChunk / kMmaN;
using Vec8 = Unrolled<8>;
using Float8 = Vec8::Pack<float>;

// The channel of a product's column, or of its term.
__device__ __forceinline__ int channel_at(int column) {
  return column / kChunk * kChunk + column % kMmaN / 2 * 8 + column % kChunk / kMmaN * 2 +
         column % 2;
}

// By the whole block. The 16-byte pieces of a row are swizzled by its number.
template <int kWidth>
__device__ __forceinline__ void stage_weights(const FusedMlpParams& p) {
  constexpr int kRowWords = kWidth / 2;
#pragma unroll 8
  for (int i = thread_in_block(); i < p.layers * kWidth * kRowWords;
       i += static_cast<int>(blockDim.x)) {
    const int row = i / kRowWords;
    const int word = i % kRowWords;
    dynamic_shared<uint32_t>()[row * kRowWords + (word ^ row % 8 * 4)] =
        __ldg(static_cast<const uint32_t*>(p.weights) +
              (channel_at(row) * kRowWords + channel_at(2 * word) / 2));
  }
  __syncthreads();
}

// Calls body(chunk, half) for each vector of a lane.
template <int kWidth, class Body>
__device__ __forceinline__ void for_vectors(const Body& body) {
#pragma unroll
  for (int i = 0; i < 2 * kWidth / kChunk; ++i) {
    body(i / 2, i % 2);
  }
}

// Where a lane's vector starts in rows of kWidth.
template <int kWidth>
__device__ __forceinline__ int64_t vector_at(int64_t row, int chunk) {
  return row * kWidth + (chunk * kChunk + thread_in_group() * 8);
}

template <class T>
__device__ __forceinline__ Vec8::Raw<T> rounded_vector(const Float8& values) {
  return bit_cast<Vec8::Raw<T>>(Lanes<uint32_t, 4>::generate(
      [&](int i) { return round_pair<T>(values.lane[2 * i], values.lane[2 * i + 1]); }));
}

template <class T, int kWidth>
class MlpTile {
 public:
  [[nodiscard]] __device__ __forceinline__ Float8 get(int chunk, int half) const {
    return Float8::generate(
        [&](int e) { return acc_[chunk * kChunkTiles + e / 2].lane[2 * half + e % 2]; });
  }
  __device__ __forceinline__ void set(int chunk, int half, const Float8& values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      acc_[chunk * kChunkTiles + e / 2].lane[2 * half + e % 2] = values.lane[e];
    }
  }
  __device__ __forceinline__ void set_operand(int chunk, int half, Vec8::Raw<T> values) {
    operand_[chunk][half] = bit_cast<Lanes<uint32_t, 4>>(values);
  }

  // Adds the operand times the layer's transposed weight or, with kBackward, times the weight.
  template <bool kBackward>
  __device__ __forceinline__ void multiply(int layer) {
    constexpr int kRowBytes = 2 * kWidth;
    const int matrix = lane_id() / 8;
    const int own_row = lane_id() % 8 + (kBackward ? matrix % 2 : matrix / 2) * 8;
    const int own_piece = (kBackward ? matrix / 2 : matrix % 2) ^ lane_id() % 8;
    const uint32_t base =
        shared_address(dynamic_shared<char>()) + (layer * kWidth + own_row) * kRowBytes;
#pragma unroll
    for (int step = 0; step < kWidth / kMmaK; ++step) {
      const auto& words = operand_[step / 2];
      const int i = step % 2 * 2;
      const Lanes<uint32_t, 4> a{
          {words[0].lane[i], words[1].lane[i], words[0].lane[i + 1], words[1].lane[i + 1]}};
#pragma unroll
      for (int pair = 0; pair < kWidth / kMmaK; ++pair) {
        const int row = (kBackward ? step : pair) * kMmaK;
        const int piece = 2 * (kBackward ? pair : step);
        const auto b = ldmatrix<kBackward>(base + row * kRowBytes +
                                           (piece / 8 * 8 + (piece % 8 ^ own_piece)) * 16);
        mma_half<T>(acc_[2 * pair], a, {{b.lane[0], b.lane[1]}});
        mma_half<T>(acc_[2 * pair + 1], a, {{b.lane[2], b.lane[3]}});
      }
    }
  }

  // Leaves each row with a mean of 0 and a variance of 1, and returns the factors.
  __device__ __forceinline__ Lanes<float, 2> normalise(float eps) {
    return Lanes<float, 2>::generate([&](int half) {
      const auto each = [&](const auto& body) {
#pragma unroll
        for (int i = 0; i < kWidth / 4; ++i) {
          body(acc_[i / 2].lane[2 * half + i % 2]);
        }
      };
      float sum = 0;
      each([&](float value) { sum += value; });
      const float mean = warp_sum<1, 4>(sum) / kWidth;
      float squares = 0;
      each([&](float& value) {
        value -= mean;
        squares += value * value;
      });
      const float factor = rsqrtf(warp_sum<1, 4>(squares) / kWidth + eps);
      each([&](float& value) { value *= factor; });
      return factor;
    });
  }

 private:
  Float4 acc_[kWidth / kMmaN];
  Lanes<uint32_t, 4> operand_[kWidth / kChunk][2];
};

}  // namespace offgrid::graph
