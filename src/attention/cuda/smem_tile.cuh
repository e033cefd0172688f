// Tokens in shared memory, and a warp's two products with them. Rows are padded by 16 bytes or
// swizzled, so that no way of reading them has bank conflicts.
#pragma once

#include <cstdint>

#include "attention/kernels.h"
#include "core/kernel/cuda/products.cuh"

namespace offgrid::attention {

using namespace kernel::cuda;

constexpr int kStep = 16;                          // terms of a product
constexpr int kScoreTiles = kTile / kTileColumns;  // that cover a tile of tokens

// 16 bytes to an address in shared memory; zeros unless `exists`.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{.reg .pred absent; setp.eq.s32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, "
      "absent;}" ::"r"(target),
      "l"(source), "r"(exists ? 1 : 0));
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// A warp's 16 rows of a shared-memory tile, in registers.
template <class Left, int kDepth>
struct HeldRows {
  template <class Rows>
  __device__ explicit HeldRows(const Rows& rows) {
#pragma unroll
    for (int step = 0; step < kDepth / kStep; ++step) {
      steps[step] = rows.left(step);
    }
  }
  [[nodiscard]] __device__ __forceinline__ const Left& left(int step) const { return steps[step]; }

  Left steps[kDepth / kStep];
};

// With kSwizzledRows, that many tokens lie as TMA leaves them, in a panel for each 64 features.
// Such a shared-memory tile is only read.
template <class Products, int kDepth, int kSwizzledRows = 0>
struct SmemTile {
  using T = typename Products::Element;
  using Left = typename Products::Left;
  using Right = typename Products::Right;
  static constexpr bool kIsHalf = sizeof(T) == 2;
  static constexpr int kVector = kAccessBytes / sizeof(T);
  static constexpr int kPitch = kSwizzledRows > 0 ? 64 : kDepth + kVector;
  static constexpr int kRowThreads = kDepth / kVector;

  T* data;

  [[nodiscard]] __device__ __forceinline__ SmemTile from(int row) const {
    return {data + row * kPitch};
  }

  // One warp copies 16 tokens. Those that are not `real`, and features beyond the last, become
  // zeros.
  __device__ __forceinline__ void load(const T* first, uint32_t stride, int features,
                                       uint32_t real) const {
    constexpr int kRowsAtOnce = kWarpSize / kRowThreads;
    const int feature = lane_id() % kRowThreads * kVector;
    const int row = lane_id() / kRowThreads;
    const uint32_t target = shared_address(data + (row * kPitch + feature));
    const T* source = pinned(first + (row * stride + feature));
    const auto copy = [&](const auto& exists) {

#pragma unroll
      for (int done = 0; done < kTileRows; done += kRowsAtOnce) {
        copy_async(target + done * kPitch * sizeof(T), source + uint64_t{stride} * done,
                   exists(done));
      }
    };
    if ((real & 0xffffU) == 0xffffU && features == kDepth) {
      copy([](int) { return true; });
    } else {
      const uint32_t own_bits = feature < features ? real >> row : 0;
      copy([&](int done) { return (own_bits >> done & 1U) != 0; });
    }
  }

  // Rows 0 to 15, for one step along the features.
  [[nodiscard]] __device__ __forceinline__ Left left(int step) const {
    if constexpr (kIsHalf) {
      return load_matrices<false>(0, step, lane_id() % 16, lane_id() / 16);
    } else {
      return Products::template left<T>(quad(own_row(), step), quad(own_row() + 8, step));
    }
  }

  // scores[row, token] += own[row, :] . this[token, :], for the first 32 tokens.
  template <class Own>
  __device__ __forceinline__ void dot(const Own& own, FloatQuad (&scores)[kScoreTiles]) const {
#pragma unroll(kIsHalf ? kDepth / kStep : 2)
    for (int step = 0; step < kDepth / kStep; ++step) {
      const Left rows[]{own.left(step)};
      Right tokens[kScoreTiles];
#pragma unroll
      for (int n = 0; n < kScoreTiles; n += 2) {
        if constexpr (kIsHalf) {
          const int lane = lane_id();
          split(load_matrices<false>(n * 8, step, lane / 16 * 8 + lane % 8, lane / 8 % 2),
                tokens + n);
        } else {
          tokens[n] = Products::template right<T>(quad(n * 8 + own_row(), step));
          tokens[n + 1] = Products::template right<T>(quad(n * 8 + 8 + own_row(), step));
        }
      }
      accumulate<Products>(rows, tokens, [&](int, int n) -> FloatQuad& { return scores[n]; });
    }
  }

  // The layout of two tiles of sums is that of the next product's left operand.
  static __device__ __forceinline__ Left as_left(const FloatQuad* pair) {
    const auto row = [&](int lower) {
      return bit_cast<RawQuad<float>>(
          FloatQuad::generate([&](int e) { return pair[e / 2].lane[2 * lower + e % 2]; }));
    };
    return Products::template left<float>(row(0), row(1));
  }

  // How far along a swizzled row a step lies, before the swizzle.
  static __device__ __forceinline__ int step_bytes(int step) {
    return (step / 4 * kSwizzledRows * kPitch + step % 4 * kStep) * sizeof(T);
  }

  // sums[row, :] += weights[row, token] this[token, first_feature:].
  template <int kTiles>
  __device__ __forceinline__ void weigh(const FloatQuad (&weights)[kScoreTiles], int first_feature,
                                        FloatQuad (&sums)[kTiles]) const {
#pragma unroll
    for (int step = 0; step < kTile / kStep; ++step) {
      const Left rows[]{as_left(weights + 2 * step)};
#pragma unroll
      for (int first = 0; first < kTiles; first += kQuad) {
        const int feature = first_feature + first * kTileColumns;
        Right columns[kQuad];
        if constexpr (kIsHalf) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            split(load_matrices<true>(step * kStep, feature / kStep + i, lane_id() % 16,
                                      lane_id() / 16),
                  columns + 2 * i);
          }
        } else {
          RawQuad<T> raw[kQuad];
#pragma unroll
          for (int e = 0; e < kQuad; ++e) {
            raw[e] =
                at(step * kStep + e / 2 * 8 + 2 * own_quad() + e % 2, feature + own_row() * kQuad);
          }
#pragma unroll
          for (int j = 0; j < kQuad; ++j) {
            columns[j] = Products::template right<T>(column_of<T>(raw, j));
          }
        }
        accumulate<Products>(rows, columns,
                             [&](int, int j) -> FloatQuad& { return sums[first + j]; });
      }
    }
  }

  // The feature that `weigh` leaves in element e of sums[tile].
  static __device__ __forceinline__ int feature_of(int tile, int e) {
    const int column = 2 * own_quad() + e % 2;
    return kIsHalf ? tile * kTileColumns + column
                   : tile / kQuad * kTile + column * kQuad + tile % kQuad;
  }

  // One warp writes its 16 rows of sums through this shared-memory tile, so that each lane stores
  // 16 bytes.
  template <int kTiles>
  __device__ __forceinline__ void store(const FloatQuad (&sums)[kTiles], T* first, int64_t stride,
                                        int features, int rows) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const FloatQuad& tile = sums[i / 2];
      T* row = data + (own_row() + i % 2 * 8) * kPitch;
      if constexpr (kIsHalf) {
        *reinterpret_cast<uint32_t*>(row + feature_of(i / 2, 0)) =
            round_pair<T>(tile.lane[i % 2 * 2], tile.lane[i % 2 * 2 + 1]);
      } else {
        row[feature_of(i / 2, 0)] = tile.lane[i % 2 * 2];
        row[feature_of(i / 2, 1)] = tile.lane[i % 2 * 2 + 1];
      }
    }
    __syncwarp();
    constexpr int kVectors = kTiles * kTileColumns / kVector;
#pragma unroll
    for (int i = 0; i < kTileRows * kVectors; i += kWarpSize) {
      const int row = (i + lane_id()) / kVectors;
      if (const int feature = (i + lane_id()) % kVectors * kVector;
          row < rows && feature < features) {
        *reinterpret_cast<uint4*>(first + (row * stride + feature)) =
            *reinterpret_cast<const uint4*>(data + (row * kPitch + feature));
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ RawQuad<T> at(int row, int feature) const {
    return *reinterpret_cast<const RawQuad<T>*>(data + (row * kPitch + feature));
  }

  // Two steps take turns along 32 features, which spreads a quarter warp over all banks.
  [[nodiscard]] __device__ __forceinline__ RawQuad<T> quad(int row, int step) const {
    return at(row, step / 2 * 2 * kStep + (2 * own_quad() + step % 2) * kQuad);
  }

  // Four 8 x 8 matrices, whose rows the lanes name: each a row and one half of a step.
  template <bool kTransposes>
  [[nodiscard]] __device__ __forceinline__ Lanes<uint32_t, 4> load_matrices(int first_row, int step,
                                                                            int row,
                                                                            int half) const {
    Lanes<uint32_t, 4> words;
    uint32_t address = 0;
    if constexpr (kSwizzledRows > 0) {
      // In this order, all but the exclusive or is per lane or constant.
      address = (shared_address(data + (row * kPitch + (half ^ row % 8) * kVector)) ^
                 step_bytes(step % 4)) +
                step_bytes(step / 4 * 4) + first_row * kPitch * sizeof(T);
    } else {
      address = shared_address(data + ((first_row + row) * kPitch + step * kStep + half * kVector));
    }
#define OFFGRID_LDMATRIX(options)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.lane[0]), "=r"(words.lane[1]), "=r"(words.lane[2]),              \
                 "=r"(words.lane[3])                                                         \
               : "r"(address)                                                                \
               : "memory")
    if constexpr (kTransposes) {  // NOLINT(bugprone-branch-clone): the asm differs
      OFFGRID_LDMATRIX(".trans");
    } else {
      OFFGRID_LDMATRIX("");
    }
#undef OFFGRID_LDMATRIX
    return words;
  }

  static __device__ __forceinline__ void split(const Lanes<uint32_t, 4>& words, Right* pair) {
    pair[0] = {{words.lane[0], words.lane[1]}};
    pair[1] = {{words.lane[2], words.lane[3]}};
  }
};

}  // namespace offgrid::attention
