// Sparse convolution as an implicit GEMM on mma.sync, in every dtype.
//
// A warp owns 32 slots and 32 or 64 output channels, and adds their offsets in ascending order.
// Warps share nothing but the L1 cache, from which the packed weights come, so each skips the
// offsets that its own slots lack and waits at no barrier. The weights are the A operand and the
// rows B, so that each load lands in the registers where the instruction wants it. In each chunk of
// 32 channels, lane 4 g + t reads the 8 neighbours from 8 t on.
#include "voxels/cuda/implicit_gemm.cuh"

namespace offgrid::voxels {
namespace {

constexpr int kWarps = 4;

// For each 32 outputs: two steps of two A fragments, in which the lanes follow each other. Lane
// 4 g + t's accumulators are then the outputs from 4 g on.
struct FragmentLayout {
  static constexpr int kDepth = kChunk;

  static __device__ __forceinline__ int output(int vector, int e) {
    const int fragment = vector / kWarpSize;
    return fragment / 4 * kChunk + vector % kWarpSize / kVec4 * kVec4 + fragment % 2 * 2 +
           e / 2 % 2;
  }
  static __device__ __forceinline__ int term(int vector, int e) {
    return vector % kVec4 * kRowVector + vector / kWarpSize / 2 % 2 * kVec4 + e / kVec4 * 2 + e % 2;
  }

  template <class Mma>
  static __device__ __forceinline__ typename Mma::FragA load(const typename Mma::Element* packed) {
    using T = typename Mma::Element;
    // The compiler would take pairs of 16-bit elements apart, and join them again.
    using Pair = Words<2 * sizeof(T)>;
    const auto pairs = bit_cast<Lanes<Pair, 4>>(RowVector::fetch(packed));
    const auto row = [&](int half) {
      return bit_cast<RawVec4<T>>(Lanes<Pair, 2>{{pairs.lane[half], pairs.lane[half + 2]}});
    };
    return Mma::template frag_a<T>(row(0), row(1));
  }
};

// A lane's terms of one row, in the two steps of a chunk.
template <class T>
struct Terms {
  RawVec4<T> steps[2];
};

// A lane's terms of one chunk, in any row.
template <class T>
class ChunkGather {
 public:
  __device__ __forceinline__ ChunkGather(const ConvParams& p, int chunk)
      : row_bytes_(p.x.stride * sizeof(T)) {
    const int channel = chunk * kChunk + thread_in_group() * kRowVector;
    first_ =
        keep_in_register(reinterpret_cast<const char*>(static_cast<const T*>(p.x.data) + channel));
    rows_ = channel < p.x.channels ? p.table.source_rows : 0;
  }

  // Zeros for what is no source, and beyond the channels. A row is seldom read again by the same
  // SM, so it passes the L1 cache by, and leaves that to the weights.
  [[nodiscard]] __device__ __forceinline__ Terms<T> terms(uint32_t row) const {
    const auto* source = reinterpret_cast<const uint4*>(first_ + uint64_t{row} * row_bytes_);
    RowVector::Raw<T> raw{};
    if (row < rows_) {
#pragma unroll
      for (int i = 0; i < RowVector::Raw<T>::kCount; ++i) {
        raw.word[i] = __ldcg(source + i);
      }
    }
    return bit_cast<Terms<T>>(raw);
  }

 private:
  const char* first_;
  uint32_t row_bytes_;
  uint32_t rows_;
};

// One chunk of one offset. The lane has its terms of slots g, g + 8, g + 16 and g + 24.
template <class T>
struct Step {
  Terms<T> rows[4];
  int number;  // among the packed weights; negative after the last
};

// Goes through a group's steps at the offsets of one word of its mask. Sources are loaded an offset
// ahead of their rows.
class GroupSteps {
 public:
  __device__ __forceinline__ GroupSteps(const ConvParams& p, int64_t group, int word)
      : p_(p),
        column_(p.table, group * kGroupSlots + lane_id()),
        first_j_(word * kMaskBits),
        // In a form that the compiler knows to be uniform.
        left_(__shfl_sync(kWholeWarp, p.table.mask(group, word), 0)),
        chunks_(kernel::ceil_div(p.x.channels, kChunk)),
        chunk_(chunks_) {
    prefetch_sources(p.table, group, word, left_);
    advance();
  }

  template <class T>
  __device__ __forceinline__ void load(Step<T>& step) {
    if (chunk_ >= chunks_) {
      chunk_ = 0;
      j_ = next_j_;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sources_[i] = __shfl_sync(kWholeWarp, next_source_, group_id() + 8 * i);
      }
      advance();
    }
    const ChunkGather<T> rows(p_, chunk_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      step.rows[i] = rows.terms(sources_[i]);
    }
    step.number = j_ * chunks_ + chunk_++;
  }

 private:
  __device__ __forceinline__ void advance() {
    next_j_ = left_ != 0 ? first_j_ + kernel::lowest_bit(left_) : -1;
    left_ &= left_ - 1;
    next_source_ = column_[next_j_];
  }

  const ConvParams& p_;
  SlotSources column_;
  int first_j_;
  uint32_t left_;
  int chunks_;
  int chunk_;
  int next_j_;
  int next_source_;
  int j_ = -1;
  int sources_[4]{};
};

// In 16 bits, registers are rationed, since more warps hide more of the gathers' latency.
template <int kColumns>
constexpr int kHalfBlocksPerSm = kColumns == kChunk ? 5 : 3;
template <class Mma, int kColumns>
constexpr int kBlocksPerSm = sizeof(typename Mma::Element) == 2 ? kHalfBlocksPerSm<kColumns> : 0;

template <class Mma, int kColumns>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm<Mma, kColumns>)
    sparse_conv_sm80(const __grid_constant__ ConvParams p, const typename Mma::Element* weights,
                     int slices) {
  using T = typename Mma::Element;
  constexpr int kFragment = kMmaM * kMmaK;
  const int first_column = static_cast<int>(blockIdx.x % slices) * kColumns;
  const int64_t group = tile_of_block(slices) * kWarps + warp_id();
  const int step_size = slices * kColumns * kChunk;
  weights += first_column * kChunk + lane_id() * kRowVector;
  const int target = p.table.target(group * kGroupSlots + lane_id());

  Lanes<typename Mma::Sum, kVec4> acc[kColumns / kChunk][2][4]{};
  const auto multiply = [&](const Step<T>& step) {
    const T* packed = weights + int64_t{step.number} * step_size;
#pragma unroll
    for (int i = 0; i < kColumns / kChunk * 2; ++i) {
      const typename Mma::FragA a[]{FragmentLayout::load<Mma>(packed + 2 * i * kFragment),
                                    FragmentLayout::load<Mma>(packed + (2 * i + 1) * kFragment)};
      typename Mma::FragB b[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        b[n] = Mma::template frag_b<T>(step.rows[n].steps[i % 2]);
      }
      warp_gemm<Mma>(a, b, [&](int m, int n) -> auto& { return acc[i / 2][m][n]; });
    }
  };
  // Two steps take turns, since a copy from one to the other would wait for its loads.
  for (int word = 0; word < mask_words(p.table.offsets); ++word) {
    GroupSteps steps(p, group, word);
    Step<T> even;
    Step<T> odd;
    for (steps.load(even); even.number >= 0;) {
      steps.load(odd);
      multiply(even);
      if (odd.number < 0) {
        break;
      }
      steps.load(even);
      multiply(odd);
    }
  }

#pragma unroll
  for (int chunk = 0; chunk < kColumns / kChunk; ++chunk) {
    using Out = OutputChannels<T, kVec4>;
    const Out out(p, first_column + chunk * kChunk + group_id() * kVec4);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out.store(__shfl_sync(kWholeWarp, target, i / 2 * kMmaN + 2 * thread_in_group() + i % 2),
                Out::Sums::generate(
                    [&](int c) { return acc[chunk][c / 2][i / 2].lane[c % 2 * 2 + i % 2]; }));
    }
  }
}

template <class Mma, int kColumns>
void launch_sm80(const ConvParams& params, const kernel::CudaContext& context) {
  const int slices = kernel::ceil_div(params.out_channels, kColumns);
  const auto* weights =
      packed_weights<typename Mma::Element, FragmentLayout>(params, slices * kColumns, context);
  launch(sparse_conv_sm80<Mma, kColumns>,
         kernel::ceil_div<int64_t>(params.table.slots, kWarps * kGroupSlots) * slices,
         kWarps * kWarpSize, context, params, weights, slices);
}

}  // namespace

void run(const ConvParams& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_conv_sm90(params, context)) {
    return;
  }
#endif
  if (params.arithmetic.dtype == DType::kDouble) {
    launch_sm80<MmaDouble, kChunk>(params, context);
    return;
  }
  // Wide slices gather each row less often, and narrow ones fill the device sooner.
  const int chunks = kernel::ceil_div(params.out_channels, kChunk);
  const bool is_wide = chunks % 2 == 0 && int64_t{params.table.slots} / kGroupSlots * chunks >=
                                              16 * int64_t{device_limits().sm_count};
  visit_mma(params.arithmetic, params.arithmetic.dtype, [&](auto mma, auto /*source*/) {
    using Mma = decltype(mma);
    (is_wide ? launch_sm80<Mma, 2 * kChunk> : launch_sm80<Mma, kChunk>)(params, context);
  });
}

}  // namespace offgrid::voxels
