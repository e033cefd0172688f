// A tile's sizes, and how the rows of its pairs reach shared memory and lie there.
#pragma once

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/tma.cuh"
#include "voxels/cuda/weight_gradient/pairs.cuh"

namespace offgrid::voxels::weight_gradient {

using kernel::kVec4;

constexpr int kPanel = 32;  // the channels that a warp reads at once
constexpr int kPanelTiles = kPanel / kMmaN;

template <class MmaType, int kChannels>
struct Tile {
  using Mma = MmaType;
  using T = typename Mma::Element;
  using Sum = typename Mma::Sum;
  static constexpr int kSize = kChannels;
  static constexpr bool kIsHalf = sizeof(T) == 2;
  static constexpr int kWarpPanels = kIsHalf && kSize > kPanel ? 2 : 1;  // of dy; x has one
  static constexpr int kWarpsOfX = kSize / kPanel;
  static constexpr int kTeamWarps = kWarpsOfX * kWarpsOfX / kWarpPanels;
  static constexpr int kTeams = kWarps / kTeamWarps;  // each covers the tile, on its own pairs
  static constexpr int kSteps = kTeams == 1 ? 2 : 1;
  static constexpr int kStagePairs = kTeams * kSteps * kMmaK;
  static constexpr int kVector = kAccessBytes / sizeof(T);
  static constexpr int kSlab = kernel::min<int>(kSize, kBoxRowBytes / sizeof(T));
  static constexpr int kStageBytes = 2 * kStagePairs * kSize * sizeof(T);
  static constexpr int kUsualBlocksPerSm = sizeof(T) < 8 ? 2 : 1;
  static constexpr int kBlocksPerSm = kIsHalf && kSize == kPanel ? 3 : kUsualBlocksPerSm;
  static constexpr int kStages = kBlocksPerSm == 3 ? 3 : (64 << 10) / kStageBytes;

  struct Shared {
    union {
      T stages[kStages][2][kStagePairs * kSize];  // of dy and of x
      Sum sums[kTeams > 1 ? kSize : 1][kSize + 1];
    };
    int2 pairs[kBatchSlots];  // the rows of dy and of x
    int counts[kRounds * kWarps];
    Share share;
  };

  // Where a channel lies in a stage, which is slabs of up to 128 bytes of each row. They are
  // swizzled, since cp.async into padded rows reads half as many sectors again.
  static __device__ __forceinline__ int place(int pair, int channel) {
    constexpr int kPiece = kernel::max(kVector, kVec4);
    constexpr int kPieces = kSlab / kPiece;
    return (channel / kSlab * kStagePairs + pair) * kSlab +
           (channel % kSlab ^ pair / (8 / kPieces) % kPieces * kPiece);
  }

  // Which of a panel's channels is the column `column` of fragment n.
  static __device__ __forceinline__ int channel(int n, int column) {
    return kIsHalf ? n * kMmaN + column : column * kPanelTiles + n;
  }

  // The lane's four pairs, in column g of each fragment of a panel. `rows` has 16 pairs.
  static __device__ __forceinline__ void read_panel(const T* rows, int first,
                                                    RawVec4<T> (&terms)[kPanelTiles]) {
    if constexpr (kIsHalf) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto words = ldmatrix<true>(shared_address(
            rows + place(lane_id() % 16, first + i * kMmaK + lane_id() / 16 * kMmaN)));
        terms[2 * i] = bit_cast<RawVec4<T>>(uint2{words.lane[0], words.lane[1]});
        terms[2 * i + 1] = bit_cast<RawVec4<T>>(uint2{words.lane[2], words.lane[3]});
      }
    } else {
      RawVec4<T> raw[kVec4];
#pragma unroll
      for (int e = 0; e < kVec4; ++e) {
        const int pair = e / 2 * 8 + 2 * thread_in_group() + e % 2;
        raw[e] =
            *reinterpret_cast<const RawVec4<T>*>(rows + place(pair, first + group_id() * kVec4));
      }
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        terms[n] = column_of<T>(raw, n);
      }
    }
  }
};

// A thread's vector of each row of one operand.
template <class Tile>
class RowCopier {
  using T = typename Tile::T;
  static constexpr int kRowThreads = Tile::kSize / Tile::kVector;

 public:
  static constexpr int kPairStep = kThreads / kRowThreads;

  __device__ RowCopier(const Rows& operand, int first_channel)
      : operand_(operand),
        first_(keep_in_register(static_cast<const T*>(operand.data) + (first_channel + channel()))),
        exists_(first_channel + channel() < operand.channels) {}

  [[nodiscard]] static __device__ __forceinline__ int first_pair() {
    return static_cast<int>(threadIdx.x / kRowThreads);
  }

  // Starts the copy for the thread's ith pair, which gives zeros for row -1.
  __device__ __forceinline__ void start(T* stage, int i, int row) const {
    const uint32_t row_bytes = operand_.stride * sizeof(T);
    cp_async(
        shared_address(stage +
                       (Tile::place(first_pair(), channel()) + i * kPairStep * Tile::kSlab)),
        reinterpret_cast<const char*>(first_) + uint64_t{static_cast<uint32_t>(row)} * row_bytes,
        exists_ && row >= 0);
  }

 private:
  static_assert(kPairStep % 8 == 0);  // the swizzle's period

  [[nodiscard]] static __device__ __forceinline__ int channel() {
    return static_cast<int>(threadIdx.x % kRowThreads) * Tile::kVector;
  }

  const Rows& operand_;
  const T* first_;
  bool exists_;
};

}  // namespace offgrid::voxels::weight_gradient
