// Sparse convolution as an implicit GEMM on mma.sync, in every dtype.
//
// A warp owns 32 slots and 32 or 64 output channels, and adds their offsets in ascending order.
// Warps share nothing but the L1 cache, from which the packed weights come, so each skips the
// offsets that its own slots lack and waits at no barrier. The weights are the A operand and the
// rows B, so that each load lands in the registers where the instruction wants it.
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
    const auto pairs = bit_cast<Lanes<Lanes<T, 2>, 4>>(RowVector::fetch(packed));
    const auto row = [&](int half) {
      return bit_cast<RawVec4<T>>(Lanes<Lanes<T, 2>, 2>{{pairs.lane[half], pairs.lane[half + 2]}});
    };
    return Mma::template frag_a<T>(row(0), row(1));
  }
};

// The offsets of one group of slots, in ascending order.
class GroupOffsets {
 public:
  __device__ GroupOffsets(const TableView& table, int64_t group)
      : table_(table), group_(group), bits_(table.mask(group, 0)) {
    prefetch_sources(table, group, 0, bits_);
  }

  // -1 after the last.
  __device__ __forceinline__ int next() {
    while (bits_ == 0) {
      if (word_ + 1 >= mask_words(table_.offsets)) {
        return -1;
      }
      bits_ = table_.mask(group_, ++word_);
      prefetch_sources(table_, group_, word_, bits_);
    }
    const int j = word_ * kMaskBits + kernel::lowest_bit(bits_);
    bits_ &= bits_ - 1;
    return j;
  }

 private:
  const TableView& table_;
  int64_t group_;
  int word_ = 0;
  uint32_t bits_;
};

// One chunk of one offset. The lane has its terms of slots g, g + 8, g + 16 and g + 24.
template <class T>
struct Step {
  Terms<T> rows[4];
  int number;  // among the packed weights; negative after the last
};

// Goes through a group's steps. Sources are loaded an offset ahead of their rows.
class GroupSteps {
 public:
  __device__ __forceinline__ GroupSteps(const ConvParams& p, int64_t group)
      : p_(p),
        offsets_(p.table, group),
        slot_(group * kGroupSlots + lane_id()),
        chunks_(kernel::ceil_div(p.x.channels, kChunk)),
        chunk_(chunks_),
        next_j_(offsets_.next()),
        next_source_(p.table.unchecked_source(next_j_, slot_)) {}

  template <class T>
  __device__ __forceinline__ void load(Step<T>& step) {
    if (chunk_ >= chunks_) {
      chunk_ = 0;
      j_ = next_j_;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sources_[i] = __shfl_sync(kWholeWarp, next_source_, group_id() + 8 * i);
      }
      next_j_ = offsets_.next();
      next_source_ = p_.table.unchecked_source(next_j_, slot_);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      step.rows[i] = gather_terms<T>(p_, sources_[i], chunk_);
    }
    step.number = j_ >= 0 ? j_ * chunks_ + chunk_ : -1;
    ++chunk_;
  }

 private:
  const ConvParams& p_;
  GroupOffsets offsets_;
  int64_t slot_;
  int chunks_;
  int chunk_;
  int next_j_;
  int next_source_;
  int j_ = -1;
  int sources_[4]{};
};

template <class Mma, int kColumns>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sparse_conv_sm80(const __grid_constant__ ConvParams p, const typename Mma::Element* weights,
                     int slices) {
  using T = typename Mma::Element;
  constexpr int kFragment = kMmaM * kMmaK;
  const int first_column = static_cast<int>(blockIdx.x % slices) * kColumns;
  const int64_t group = int64_t{blockIdx.x / slices} * kWarps + warp_id();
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
  GroupSteps steps(p, group);
  Step<T> even;
  Step<T> odd;
  for (steps.load(even); even.number >= 0;) {
    steps.load(odd);
    multiply(even);
    steps.load(even);
    if (odd.number >= 0) {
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
