// A row-major matrix in shared memory, and the MMA fragments that a warp loads from it. Rows are
// padded by 16 bytes or swizzled, so that no way of reading them has bank conflicts.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/acc_tile.cuh"

namespace offgrid::kernel::cuda {

// The B fragments that are loaded together: 32 columns of a product.
constexpr int kFragsB = 4;

// With kSwizzledRows, that many rows lie as TMA leaves them, in a panel for each 64 columns. Such a
// tile offers fragments and `gather` alone.
template <class MmaType, int kWidthOfRow, int kSwizzledRows = 0>
struct SmemTile {
  using Mma = MmaType;
  using T = typename Mma::Element;
  using FragA = typename Mma::FragA;
  using FragB = typename Mma::FragB;
  static constexpr int kColumns = kWidthOfRow;
  static constexpr bool kIsHalf = sizeof(T) == 2;
  static constexpr int kVector = kAccessBytes / sizeof(T);
  static constexpr int kPitch = kSwizzledRows > 0 ? 64 : kColumns + kVector;
  static constexpr int kPanelBytes = kSwizzledRows * kPitch * sizeof(T);

  T* data;

  [[nodiscard]] __device__ __forceinline__ SmemTile from(int row) const {
    return {data + row * kPitch};
  }

  // One warp starts to copy 16 rows with cp.async. Those without a bit in `rows`, and columns from
  // `columns` on, become zeros.
  __device__ __forceinline__ void load(const T* first, uint32_t stride, int columns,
                                       uint32_t rows) const {
    constexpr int kRowThreads = kColumns / kVector;
    constexpr int kRowsAtOnce = kWarpSize / kRowThreads;
    const int column = lane_id() % kRowThreads * kVector;
    const int row = lane_id() / kRowThreads;
    const uint32_t target = shared_address(data + (row * kPitch + column));
    const T* source = keep_in_register(first + (row * stride + column));
    const auto copy = [&](const auto& exists) {

#pragma unroll
      for (int done = 0; done < kMmaM; done += kRowsAtOnce) {
        cp_async(target + done * kPitch * sizeof(T), source + uint64_t{stride} * done,
                 exists(done));
      }
    };
    if ((rows & 0xffffU) == 0xffffU && columns == kColumns) {
      copy([](int) { return true; });
    } else {
      const uint32_t own_bits = column < columns ? rows >> row : 0;
      copy([&](int done) { return (own_bits >> done & 1U) != 0; });
    }
  }

  // The row whose address this lane gives to `gather`. With 32 rows it is the lane's number.
  template <int kRows>
  static __device__ __forceinline__ int gathered_row() {
    constexpr int kEach = kRows * kRowLanes / kWarpSize;
    return lane_id() / kRowLanes * kEach + lane_id() % kRowLanes % kEach;
  }

  // One warp starts to copy kRows rows from anywhere, or only those of its first `lanes` lanes.
  // Null rows, and columns from `columns` on, become zeros. Eight lanes copy each of their rows
  // together.
  template <int kRows>
  __device__ __forceinline__ void gather(const T* own_row, int columns,
                                         int lanes = kWarpSize) const {
    constexpr int kEach = kRows * kRowLanes / kWarpSize;
    const int piece = lane_id() % kRowLanes;
    const int first_row = lane_id() / kRowLanes * kEach;
    const uint32_t start =
        keep_in_register(shared_address(data + (first_row * kPitch + piece * kVector)));
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const T* source = row_of_lane(own_row, i);
      const uint32_t swizzle = kSwizzledRows > 0 ? (first_row + i) % 8 * kAccessBytes : 0;
#pragma unroll
      for (int first = 0; first < kColumns; first += kRowLanes * kVector) {
        const int column = first + piece * kVector;
        const int offset = kSwizzledRows > 0 ? first / kPitch * kPanelBytes : first * sizeof(T);
        if (lanes >= kWarpSize || lane_id() < lanes) {
          cp_async((start ^ swizzle) + (i * kPitch * sizeof(T) + offset), source + column,
                   source != nullptr && column < columns);
        }
      }
    }
  }

  // A is rows 0 to 15, and k runs along them.
  [[nodiscard]] __device__ __forceinline__ FragA frag_a(int step) const {
    if constexpr (kIsHalf) {
      return load_matrices<false>(0, step, lane_id() % 16, lane_id() / 16);
    } else {
      return Mma::template frag_a<T>(along_k(group_id(), step), along_k(group_id() + 8, step));
    }
  }

  // B is the transpose of rows 0 to 31, so k runs along them.
  __device__ __forceinline__ void frags_b_transposed(int step, FragB (&b)[kFragsB]) const {
#pragma unroll
    for (int n = 0; n < kFragsB; n += 2) {
      if constexpr (kIsHalf) {
        const int lane = lane_id();
        split(load_matrices<false>(n * kMmaN, step, lane / 16 * 8 + lane % 8, lane / 8 % 2), b + n);
      } else {
        b[n] = Mma::template frag_b<T>(along_k(n * kMmaN + group_id(), step));
        b[n + 1] = Mma::template frag_b<T>(along_k((n + 1) * kMmaN + group_id(), step));
      }
    }
  }

  // B is 32 columns of the tile itself, so k runs down them, in the order of AccTile::frag_a. In
  // float32 the columns are permuted: see result_column.
  __device__ __forceinline__ void frags_b(int step, int first_column, FragB (&b)[kFragsB]) const {
    if constexpr (kIsHalf) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        split(load_matrices<true>(step * kMmaK, first_column / kMmaK + i, lane_id() % 16,
                                  lane_id() / 16),
              b + 2 * i);
      }
    } else {
      RawVec4<T> raw[kVec4];
#pragma unroll
      for (int e = 0; e < kVec4; ++e) {
        raw[e] = at(step * kMmaK + e / 2 * 8 + 2 * thread_in_group() + e % 2,
                    first_column + group_id() * kVec4);
      }
#pragma unroll
      for (int n = 0; n < kFragsB; ++n) {
        b[n] = Mma::template frag_b<T>(column_of<T>(raw, n));
      }
    }
  }

  // The column that an accumulator holds after a product with frags_b.
  static __device__ __forceinline__ int result_column(AccIndex i) {
    const int column = 2 * thread_in_group() + i.element % 2;
    return kIsHalf ? i.column()
                   : i.tile / kFragsB * kFragsB * kMmaN + column * kFragsB + i.tile % kFragsB;
  }

  // One warp writes such an accumulator to global memory by way of 16 rows of this tile, so that
  // each lane stores 16 bytes.
  template <int kWidth>
  __device__ __forceinline__ void store(const AccTile<kWidth>& acc, T* first, int64_t stride,
                                        int columns, int rows) const {
    stage<kWidth>(acc, 0);
    constexpr int kVectors = kWidth / kVector;
#pragma unroll
    for (int i = 0; i < kMmaM * kVectors; i += kWarpSize) {
      const int row = (i + lane_id()) / kVectors;
      if (const int column = (i + lane_id()) % kVectors * kVector; row < rows && column < columns) {
        *reinterpret_cast<uint4*>(first + (row * stride + column)) =
            *reinterpret_cast<const uint4*>(data + (row * kPitch + column));
      }
    }
  }

  // The same, to the addresses that the lanes give for gathered_row<16>, or null. The tile needs
  // only 128 bytes in a row, since the columns take turns.
  template <int kWidth>
  __device__ __forceinline__ void scatter(const AccTile<kWidth>& acc, T* own_row,
                                          int columns) const {
    constexpr int kEach = kMmaM * kRowLanes / kWarpSize;
    constexpr int kTurn = kRowLanes * kVector;
    const int column = lane_id() % kRowLanes * kVector;
    T* rows[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      rows[i] = row_of_lane(own_row, i);
    }
#pragma unroll
    for (int first = 0; first < kWidth; first += kTurn) {
      stage<kTurn>(acc, first / kMmaN);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const uint4 words = *reinterpret_cast<const uint4*>(
            data + ((lane_id() / kRowLanes * kEach + i) * kPitch + column));
        if (rows[i] != nullptr && first + column < columns) {
          __stcs(reinterpret_cast<uint4*>(rows[i] + (first + column)), words);
        }
      }
    }
  }

  // How far along a swizzled row a step of 16 columns lies, before the swizzle.
  static __device__ __forceinline__ int step_bytes(int step) {
    return (step / 4 * kSwizzledRows * kPitch + step % 4 * kMmaK) * sizeof(T);
  }

 private:
  static constexpr int kRowLanes = 8;

  // `lane` counts within each eight.
  template <class Pointer>
  static __device__ __forceinline__ Pointer row_of_lane(Pointer own, int lane) {
    return bit_cast<Pointer>(__shfl_sync(kWholeWarp, bit_cast<uint64_t>(own), lane, kRowLanes));
  }

  // Writes kCount of an accumulator's columns to 16 rows.
  template <int kCount, class Acc>
  __device__ __forceinline__ void stage(const Acc& acc, int first_tile) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kCount / kMmaN; ++i) {
      const AccIndex even{i / 2, i % 2 * 2};
      const AccIndex odd{i / 2, i % 2 * 2 + 1};
      const float low = acc[{first_tile + even.tile, even.element}];
      const float high = acc[{first_tile + odd.tile, odd.element}];
      T* row = data + (group_id() + i % 2 * 8) * kPitch;
      if constexpr (kIsHalf) {
        *reinterpret_cast<uint32_t*>(row + result_column(even)) = round_pair<T>(low, high);
      } else {
        row[result_column(even)] = low;
        row[result_column(odd)] = high;
      }
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ RawVec4<T> at(int row, int column) const {
    return *reinterpret_cast<const RawVec4<T>*>(data + (row * kPitch + column));
  }

  // Two steps interleave along 32 columns, which spreads a quarter warp over all banks.
  [[nodiscard]] __device__ __forceinline__ RawVec4<T> along_k(int row, int step) const {
    return at(row, step / 2 * 2 * kMmaK + (2 * thread_in_group() + step % 2) * kVec4);
  }

  // Each lane names a row, and one half of a step of 16 columns.
  template <bool kTransposes>
  [[nodiscard]] __device__ __forceinline__ Lanes<uint32_t, 4> load_matrices(int first_row, int step,
                                                                            int row,
                                                                            int half) const {
    if constexpr (kSwizzledRows > 0) {
      // In this order, all but the exclusive or is per lane or constant.
      return ldmatrix<kTransposes>(
          (shared_address(data + (row * kPitch + (half ^ row % 8) * kVector)) ^
           step_bytes(step % 4)) +
          step_bytes(step / 4 * 4) + first_row * kPitch * sizeof(T));
    } else {
      return ldmatrix<kTransposes>(
          shared_address(data + ((first_row + row) * kPitch + step * kMmaK + half * kVector)));
    }
  }

  static __device__ __forceinline__ void split(const Lanes<uint32_t, 4>& words, FragB* pair) {
    pair[0] = {{words.lane[0], words.lane[1]}};
    pair[1] = {{words.lane[2], words.lane[3]}};
  }
};

// The A fragments of a tile's first 16 rows, loaded once and kept.
template <class Tile>
class RegisterTile {
 public:
  __device__ explicit RegisterTile(const Tile& tile) {
#pragma unroll
    for (int step = 0; step < Tile::kColumns / kMmaK; ++step) {
      steps_[step] = tile.frag_a(step);
    }
  }

  [[nodiscard]] __device__ __forceinline__ const typename Tile::FragA& frag_a(int step) const {
    return steps_[step];
  }

 private:
  typename Tile::FragA steps_[Tile::kColumns / kMmaK];
};

}  // namespace offgrid::kernel::cuda
