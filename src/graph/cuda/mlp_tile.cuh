// A warp's 16 rows of an MLP whose weights are in shared memory.
//
// The order of a product's terms and columns is free. In each chunk of 32 channels, lane 4 g + t
// holds the eight neighbours from 8 t on, of rows g and g + 8. With the weights staged to match, a
// layer's accumulator is the next layer's operand, and rows move in vectors of 16 bytes.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/cuda/wgmma.cuh"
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

__device__ __forceinline__ char* staged_weights() {
  extern __shared__ __align__(
      kSwizzleBytes) char swizzled_weights[];  // NOLINT(readability-redundant-declaration)
  return swizzled_weights;
}

// Where a 16-byte piece of a weight's row lies. A weight is panels of 64 columns, swizzled as wgmma
// wants them.
template <int kWidth>
__device__ __forceinline__ int piece_at(int layer, int row, int piece) {
  return ((layer * (kWidth / 64) + piece / 8) * kWidth + row) * kBoxRowBytes +
         (piece ^ row) % 8 * 16;
}

// By the whole block. A thread moves one lane's vector of a row, which is a word of four pieces.
template <int kWidth>
__device__ __forceinline__ void stage_weights(const FusedMlpParams& p) {
  constexpr int kRowVectors = kWidth / 8;
#pragma unroll 8
  for (int i = thread_in_block(); i < p.layers * kWidth * kRowVectors;
       i += static_cast<int>(blockDim.x)) {
    const int row = i / kRowVectors;
    const int vector = i % kRowVectors;
    const auto words = bit_cast<Lanes<uint32_t, 4>>(
        __ldg(static_cast<const uint4*>(p.weights) + (channel_at(row) * kRowVectors + vector)));
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      char* piece =
          staged_weights() + piece_at<kWidth>(row / kWidth, row % kWidth, vector / 4 * 4 + n);
      reinterpret_cast<uint32_t*>(piece)[vector % 4] = words.lane[n];
    }
  }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  fence_proxy_async();
#endif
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
    const auto words = bit_cast<Lanes<uint32_t, 4>>(values);
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      operand_[2 * chunk + n / 2].lane[n % 2 * 2 + half] = words.lane[n];
    }
  }

  // Adds the operand times the layer's transposed weight or, with kBackward, times the weight. The
  // four warps of a warpgroup must all call it.
  template <bool kBackward>
  __device__ __forceinline__ void multiply(int layer) {
    const uint32_t base = shared_address(staged_weights()) + piece_at<kWidth>(layer, 0, 0);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const auto weight = MatrixDescriptor::at(base, kBackward ? kWidth * kBoxRowBytes : 16);
    fence_operands(acc_);
    fence_operands(operand_);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<T, kWidth, kBackward>(acc_, operand_[step],
                                  weight.plus(kBackward ? piece_at<kWidth>(0, step * kMmaK, 0)
                                                        : piece_at<kWidth>(0, 0, 2 * step)),
                                  true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(acc_);
    fence_operands(operand_);
#else
    const int matrix = lane_id() / 8;
    const uint32_t own =
        piece_at<kWidth>(0, lane_id() % 8 + (kBackward ? matrix % 2 : matrix / 2) * 8,
                         kBackward ? matrix / 2 : matrix % 2);
#pragma unroll
    for (int i = 0; i < kSteps * kSteps; ++i) {
      const int step = i / kSteps;
      const int pair = i % kSteps;
      const int piece = 2 * (kBackward ? pair : step);
      const auto b = ldmatrix<kBackward>(
          base + piece_at<kWidth>(0, (kBackward ? step : pair) * kMmaK, piece / 8 * 8) +
          (own ^ piece % 8 * 16));
      mma_half<T>(acc_[2 * pair], operand_[step], {{b.lane[0], b.lane[1]}});
      mma_half<T>(acc_[2 * pair + 1], operand_[step], {{b.lane[2], b.lane[3]}});
    }
#endif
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
  static constexpr int kSteps = kWidth / kMmaK;

  Float4 acc_[kWidth / kMmaN];
  Lanes<uint32_t, 4> operand_[kSteps];
};

}  // namespace offgrid::graph
