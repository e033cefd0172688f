// Products of 32 x 32 blocks on tensor cores.
//
// Weights are the A operand and rows the B operand, and both are permuted. Lane 4 q + o of a warp
// then holds channels 4 q .. 4 q + 3 of rows 8 o .. 8 o + 7, so that every access moves 16 bytes,
// and pooling and statistics over those rows need no other lane.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/cuda/mma.cuh"
#include "points/mlp/kernels.h"

namespace offgrid::points::mlp::cuda {

using kernel::cuda::kWarpSize;
using kernel::cuda::kWholeWarp;
using kernel::cuda::lane_id;
using kernel::cuda::round_to_tf32;

constexpr int kQuad = 4;
constexpr int kBlockRows = 32;
constexpr int kChunk = 16;  // of the summed axis: two steps of the instruction

using Quad = kernel::cuda::Lanes<float, kQuad>;

__device__ __forceinline__ int own_octet() { return lane_id() % 4; }
__device__ __forceinline__ int own_quad() { return lane_id() / 4; }

__device__ __forceinline__ Quad splat(float value) {
  return kernel::cuda::Unrolled<kQuad>::splat(value);
}

// For memory that the running kernel does not write.
__device__ __forceinline__ Quad fetch_quad(const void* values, int64_t offset) {
  return kernel::cuda::Unrolled<kQuad>::load<float>(static_cast<const float*>(values) + offset);
}

__device__ __forceinline__ Quad& quad_at(void* values, int64_t offset) {
  return *reinterpret_cast<Quad*>(static_cast<float*>(values) + offset);
}

__device__ __forceinline__ const Quad& quad_at(const void* values, int64_t offset) {
  return *reinterpret_cast<const Quad*>(static_cast<const float*>(values) + offset);
}

// The compiler splits a plain assignment to shared memory into four stores, whose banks conflict.
__device__ __forceinline__ void put_shared(Quad& target, const Quad& values) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(&target))),
               "f"(values.lane[0]), "f"(values.lane[1]), "f"(values.lane[2]), "f"(values.lane[3]));
}

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// A lane's part of a block.
struct Block {
  Quad rows[kOctet];

  template <class Function>
  __device__ __forceinline__ void each_row(const Function& function) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      function(rows[i], i);
    }
  }
};

// The same values in the register order of the instruction: tiles[m][j] holds channels 2 m and 2 m
// + 1 of rows 2 j and 2 j + 1. Keeping the two apart keeps register moves out of the inner loops.
struct Tiles {
  Quad tiles[2][4];

  [[nodiscard]] __device__ __forceinline__ Block as_block() const {
    Block block;
    block.each_row([&](Quad& row, int i) {
      row = Quad::generate([&](int c) { return tiles[c / 2][i / 2].lane[c % 2 * 2 + i % 2]; });
    });
    return block;
  }
};

// A tile's rows in shared memory. Columns are swizzled so that neither way of reading conflicts.
struct SmemTile {
  float* data;
  int width;

  static __device__ __forceinline__ int swizzle(int row) { return ((row & 1) << 4) ^ (row & 24); }

  [[nodiscard]] __device__ __forceinline__ Quad& at(int row, int column) const {
    return quad_at(data + (row * width + (column ^ swizzle(row))), 0);
  }

  // Row i of the lane's part of a block.
  [[nodiscard]] __device__ __forceinline__ Quad& own(int row_block, int channel_block,
                                                     int i) const {
    const int column = (own_quad() * kQuad) ^ (own_octet() * kOctet) ^ ((i & 1) << 4);
    return quad_at(data + ((row_block * kBlockRows + own_octet() * kOctet + i) * width +
                           channel_block * kChannelBlock + column),
                   0);
  }
};

// Where packed weights keep weight[channel, k]: in the order that `multiply` reads them.
struct PackedPlace {
  int channel;
  int k;

  __device__ PackedPlace(int i, int chunks) {
    const int lane = i / kQuad % kWarpSize;
    const int fragment = i / (kQuad * kWarpSize) % 4;
    const int chunk = i / (kChannelBlock * kChunk);
    channel = chunk / chunks * kChannelBlock + lane / 4 * kQuad + fragment % 2 * 2 + i % 2;
    k = chunk % chunks * kChunk + lane % 4 * kQuad + fragment / 2 * 2 + i / 2 % 2;
  }
};

// With kExact, each operand is split in two and three products give float32 accuracy. Without it,
// operands must have been rounded.
template <bool kExact>
struct Products {
  static __device__ __forceinline__ Quad operand(Quad values) {
    return kExact ? values : kernel::cuda::Unrolled<kQuad>::each(values, round_to_tf32);
  }

  // weights x rows. `weights` are those of one channel block.
  static __device__ __forceinline__ Block multiply(const float* weights, int chunks,
                                                   const SmemTile& smem_tile, int row_block) {
    const int row = row_block * kBlockRows + own_quad() / 2 * kOctet + own_quad() % 2;
    const float* rows = smem_tile.data + row * smem_tile.width;
    const int column = (own_octet() * kQuad) ^ SmemTile::swizzle(row);
    weights += lane_id() * kQuad;
    Tiles sums{};
    const auto load = [&](Quad(&fragments)[4], int chunk) {
#pragma unroll
      for (int f = 0; f < 4; ++f) {
        fragments[f] = fetch_quad(weights + chunk * kChannelBlock * kChunk, f * kWarpSize * kQuad);
      }
    };
    const auto apply = [&](const Quad(&fragments)[4], int chunk) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Quad b = *reinterpret_cast<const Quad*>(
            rows + (2 * j * smem_tile.width + (column ^ (chunk * kChunk))));
        add_chunk(sums.tiles[0][j], fragments[0], fragments[2], b);
        add_chunk(sums.tiles[1][j], fragments[1], fragments[3], b);
      }
    };
    // Weights come from the cache, so they are loaded a chunk ahead. An odd count is 1.
    Quad even[4];
    Quad odd[4];
    load(even, 0);
    if (chunks == 1) {
      apply(even, 0);
      return sums.as_block();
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
    return sums.as_block();
  }

  // The sum over rows of left[row, channel] right[row, k], for a block of each. Element e of
  // tiles[m][j] belongs to channel 16 m + 2 q + e / 2 and k = 8 j + 2 o + e % 2. The loads are
  // narrow so that each lands in the register where the instruction wants it.
  static __device__ __forceinline__ Tiles outer(const SmemTile& left, int left_block,
                                                const SmemTile& right, int right_block,
                                                int row_blocks) {
    const int first_row = own_octet() * kOctet;
    const float* a = left.data + first_row * left.width + left_block * kChannelBlock;
    const float* b = right.data + first_row * right.width + right_block * kChannelBlock;
    const auto offset = [&](const SmemTile& smem_tile, int i, int column) {
      return i * smem_tile.width + (column ^ first_row ^ (i % 2 * 16));
    };
    Tiles sums{};
#pragma unroll 1
    for (int row_block = 0; row_block < row_blocks; ++row_block) {
#pragma unroll
      for (int first = 0; first < kOctet; first += 4) {
        const auto fragment = [&](int i, int m) {
          const auto upper =
              *reinterpret_cast<const float2*>(a + offset(left, i, 16 * m + 2 * own_quad()));
          const auto lower =
              *reinterpret_cast<const float2*>(a + offset(left, i + 1, 16 * m + 2 * own_quad()));
          return Quad{{upper.x, upper.y, lower.x, lower.y}};
        };
        const Quad fragments[4]{fragment(first, 0), fragment(first, 1), fragment(first + 2, 0),
                                fragment(first + 2, 1)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Quad column = Quad::generate(
              [&](int i) { return b[offset(right, first + i, 8 * j + own_quad())]; });
          add_chunk(sums.tiles[0][j], fragments[0], fragments[2], column);
          add_chunk(sums.tiles[1][j], fragments[1], fragments[3], column);
        }
      }
      a += kBlockRows * left.width;
      b += kBlockRows * right.width;
    }
    return sums;
  }

 private:
  static __device__ __forceinline__ void two_steps(Quad& sum, const Quad& a0, const Quad& a1,
                                                   const Quad& b) {
    kernel::cuda::mma_tf32(sum, a0, b.lane[0], b.lane[1]);
    kernel::cuda::mma_tf32(sum, a1, b.lane[2], b.lane[3]);
  }

  static __device__ __forceinline__ void add_chunk(Quad& sum, const Quad& a0, const Quad& a1,
                                                   const Quad& b) {
    if constexpr (kExact) {
      // Tensor cores truncate their sums too, so each chunk starts from zero, with its small terms.
      const auto high = [](const Quad& x) { return Products<false>::operand(x); };
      Quad part{};
      two_steps(part, a0 - high(a0), a1 - high(a1), high(b));
      two_steps(part, high(a0), high(a1), b - high(b));
      two_steps(part, high(a0), high(a1), high(b));
      sum = sum + part;
    } else {
      two_steps(sum, a0, a1, b);
    }
  }
};

// Adds `values` over the four lanes that share a quad. Lane o gets the total of element o.
__device__ __forceinline__ float sum_over_octets(const Quad& values) {
  const auto exchange = [](float low, float high, int bit) {
    const bool is_high = (lane_id() & bit) != 0;
    return (is_high ? high : low) + __shfl_xor_sync(kWholeWarp, is_high ? low : high, bit);
  };
  return exchange(exchange(values.lane[0], values.lane[2], 2),
                  exchange(values.lane[1], values.lane[3], 2), 1);
}

}  // namespace offgrid::points::mlp::cuda
