// The MLP's GEMMs on mma.sync, in blocks of 32 rows by 32 channels. z is a layer's pre-activation.
//
// Weights are the A operand and rows the B operand, and both are permuted. Lane 4 g + t of a warp
// then holds channels 4 g .. 4 g + 3 of rows 8 t .. 8 t + 7, so that every access moves 16 bytes,
// and pooling and statistics over those rows need no other lane.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/fragments.cuh"
#include "points/mlp/kernels.h"

namespace offgrid::points::mlp::cuda {

using kernel::kVec4;
using kernel::cuda::Float4;
using kernel::cuda::group_id;
using kernel::cuda::kMmaK;
using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;
using kernel::cuda::lane_id;
using kernel::cuda::max_or_nan;
using kernel::cuda::round_to_tf32;
using kernel::cuda::store_shared;
using kernel::cuda::thread_in_group;

constexpr int kBlockRows = 32;

__device__ __forceinline__ Float4 splat(float value) {
  return kernel::cuda::Unrolled<kVec4>::splat(value);
}

// For memory that the running kernel does not write.
__device__ __forceinline__ Float4 fetch_vec4(const void* values, int64_t offset) {
  return kernel::cuda::Unrolled<kVec4>::load<float>(static_cast<const float*>(values) + offset);
}

__device__ __forceinline__ Float4& vec4_at(void* values, int64_t offset) {
  return *reinterpret_cast<Float4*>(static_cast<float*>(values) + offset);
}

__device__ __forceinline__ const Float4& vec4_at(const void* values, int64_t offset) {
  return *reinterpret_cast<const Float4*>(static_cast<const float*>(values) + offset);
}

// A lane's part of a block.
struct Block {
  Float4 rows[kVec8];

  template <class Function>
  __device__ __forceinline__ void each_row(const Function& function) {
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      function(rows[i], i);
    }
  }
};

// The same values in the register order of the instruction: tiles[m][j] holds channels 2 m and 2 m
// + 1 of rows 2 j and 2 j + 1. Keeping the two apart keeps register moves out of the inner loops.
struct Acc {
  Float4 tiles[2][4];

  [[nodiscard]] __device__ __forceinline__ Block as_block() const {
    Block block;
    block.each_row([&](Float4& row, int i) {
      row = Float4::generate([&](int c) { return tiles[c / 2][i / 2].lane[c % 2 * 2 + i % 2]; });
    });
    return block;
  }
};

// A tile's rows in shared memory. Columns are swizzled so that neither way of reading conflicts.
struct ActivationTile {
  float* data;
  int width;

  static __device__ __forceinline__ int swizzle(int row) { return ((row & 1) << 4) ^ (row & 24); }

  [[nodiscard]] __device__ __forceinline__ Float4& at(int row, int column) const {
    return vec4_at(data + (row * width + (column ^ swizzle(row))), 0);
  }

  // Row i of the lane's part of a block.
  [[nodiscard]] __device__ __forceinline__ Float4& own(int row_block, int channel_block,
                                                       int i) const {
    const int column = (group_id() * kVec4) ^ (thread_in_group() * kVec8) ^ ((i & 1) << 4);
    return vec4_at(data + ((row_block * kBlockRows + thread_in_group() * kVec8 + i) * width +
                           channel_block * kChannelBlock + column),
                   0);
  }
};

// Where packed weights keep weight[channel, k]: in the order that gemm_nt reads them.
struct PackedPlace {
  int channel;
  int k;

  __device__ PackedPlace(int i, int chunks) {
    const int lane = i / kVec4 % kWarpSize;
    const int fragment = i / (kVec4 * kWarpSize) % 4;
    const int chunk = i / (kChannelBlock * kMmaK);
    channel = chunk / chunks * kChannelBlock + lane / 4 * kVec4 + fragment % 2 * 2 + i % 2;
    k = chunk % chunks * kMmaK + lane % 4 * kVec4 + fragment / 2 * 2 + i / 2 % 2;
  }
};

// 3xTF32 with kExact. Without it, operands must have gone through `operand`, which rounds them to
// TF32 once as they are stored, and not at each use.
template <bool kExact>
struct BlockGemm {
  static __device__ __forceinline__ Float4 operand(Float4 values) {
    return kExact ? values : kernel::cuda::Unrolled<kVec4>::each(values, round_to_tf32);
  }

  // rows x weights^T, in `chunks` steps along k. `weights` are those of one channel block.
  static __device__ __forceinline__ Block gemm_nt(const float* weights, int chunks,
                                                  const ActivationTile& smem_tile, int row_block) {
    const int row = row_block * kBlockRows + group_id() / 2 * kVec8 + group_id() % 2;
    const float* rows = smem_tile.data + row * smem_tile.width;
    const int column = (thread_in_group() * kVec4) ^ ActivationTile::swizzle(row);
    weights += lane_id() * kVec4;
    Acc acc{};
    const auto load = [&](Float4(&fragments)[4], int chunk) {
#pragma unroll
      for (int f = 0; f < 4; ++f) {
        fragments[f] = fetch_vec4(weights + chunk * kChannelBlock * kMmaK, f * kWarpSize * kVec4);
      }
    };
    const auto apply = [&](const Float4(&fragments)[4], int chunk) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Float4 b = *reinterpret_cast<const Float4*>(
            rows + (2 * j * smem_tile.width + (column ^ (chunk * kMmaK))));
        mma_step(acc.tiles[0][j], fragments[0], fragments[2], b);
        mma_step(acc.tiles[1][j], fragments[1], fragments[3], b);
      }
    };
    // Weights come from the cache, so they are loaded a chunk ahead. An odd count is 1.
    Float4 even[4];
    Float4 odd[4];
    load(even, 0);
    if (chunks == 1) {
      apply(even, 0);
      return acc.as_block();
    }
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk += 2) {
      load(odd, chunk + 1);
      apply(even, chunk);
      if (chunk + 2 < chunks) {
        load(even, chunk + 2);
      }
      apply(odd, chunk + 1);
    }
    return acc.as_block();
  }

  // left^T x right: the sum over rows of left[row, channel] right[row, k], for a block of each.
  // Element e of tiles[m][j] belongs to channel 16 m + 2 g + e / 2 and k = 8 j + 2 t + e % 2. The
  // loads are narrow so that each lands in the register where the instruction wants it.
  static __device__ __forceinline__ Acc gemm_tn(const ActivationTile& left, int left_block,
                                                const ActivationTile& right, int right_block,
                                                int row_blocks) {
    const int first_row = thread_in_group() * kVec8;
    const float* a = left.data + first_row * left.width + left_block * kChannelBlock;
    const float* b = right.data + first_row * right.width + right_block * kChannelBlock;
    const auto offset = [&](const ActivationTile& smem_tile, int i, int column) {
      return i * smem_tile.width + (column ^ first_row ^ (i % 2 * 16));
    };
    Acc acc{};
#pragma unroll 1
    for (int row_block = 0; row_block < row_blocks; ++row_block) {
#pragma unroll
      for (int first = 0; first < kVec8; first += 4) {
        const auto frag_a = [&](int i, int m) {
          const auto upper =
              *reinterpret_cast<const float2*>(a + offset(left, i, 16 * m + 2 * group_id()));
          const auto lower =
              *reinterpret_cast<const float2*>(a + offset(left, i + 1, 16 * m + 2 * group_id()));
          return Float4{{upper.x, upper.y, lower.x, lower.y}};
        };
        const Float4 fragments[4]{frag_a(first, 0), frag_a(first, 1), frag_a(first + 2, 0),
                                  frag_a(first + 2, 1)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Float4 column = Float4::generate(
              [&](int i) { return b[offset(right, first + i, 8 * j + group_id())]; });
          mma_step(acc.tiles[0][j], fragments[0], fragments[2], column);
          mma_step(acc.tiles[1][j], fragments[1], fragments[3], column);
        }
      }
      a += kBlockRows * left.width;
      b += kBlockRows * right.width;
    }
    return acc;
  }

 private:
  using Mma = kernel::cuda::MmaTf32<kExact>;

  static __device__ __forceinline__ typename Mma::FragB fragment(const Float4& values) {
    return kExact ? Mma::split(values) : typename Mma::FragB{values};
  }

  // One m16n8k16 step, whose A comes as the registers of two m16n8k8 instructions.
  static __device__ __forceinline__ void mma_step(Float4& acc, const Float4& a0, const Float4& a1,
                                                  const Float4& b) {
    const typename Mma::FragA frag_a[]{{{fragment(a0), fragment(a1)}}};
    const typename Mma::FragB frag_b[]{fragment(b)};
    kernel::cuda::warp_gemm<Mma>(frag_a, frag_b, [&](int, int) -> Float4& { return acc; });
  }
};

// Adds `values` over the four lanes of a group. Lane t gets the total of element t.
__device__ __forceinline__ float sum_over_group(const Float4& values) {
  const auto exchange = [](float low, float high, int bit) {
    const bool is_high = (lane_id() & bit) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kWholeWarp, is_high ? low : high, bit);
  };
  return exchange(exchange(values.lane[0], values.lane[2], 2),
                  exchange(values.lane[1], values.lane[3], 2), 1);
}

}  // namespace offgrid::points::mlp::cuda
