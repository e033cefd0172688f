// Sparse convolution as an implicit GEMM on mma.sync, in every dtype.
//
// A warp owns 32 slots and 32 or 64 output channels, and adds their offsets in ascending order.
// Warps share nothing but the L1 cache, from which the packed weights come, so each skips the
// offsets that its own slots lack and waits at no barrier.
#include "voxels/cuda/implicit_gemm.cuh"

namespace offgrid::voxels {
namespace {

constexpr int kWarps = 4;

// For each 8 columns, the lanes' terms of B follow each other.
struct FragmentLayout {
  static constexpr int kDepth = kChunk;

  static __device__ __forceinline__ int column(int vector) { return vector / kVec4; }
  static __device__ __forceinline__ int term(int vector, int e) {
    return vector % kVec4 * kRowVector + e;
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

// The lane's four rows: g and g + 8 of both halves of the group.
template <class T>
struct GatheredRows {
  // `source` is that of the lane's own slot.
  __device__ __forceinline__ GatheredRows(const ConvParams& p, int source, int chunk) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows[i] = gather_terms<T>(p, __shfl_sync(kWholeWarp, source, group_id() + 8 * i), chunk);
    }
  }

  Terms<T> rows[4];
};

template <class Mma, int kTiles>
__device__ __forceinline__ void multiply_chunk(Lanes<typename Mma::Sum, kVec4> (&acc)[2][kTiles],
                                               const GatheredRows<typename Mma::Element>& a,
                                               const typename Mma::Element* weights) {
  using T = typename Mma::Element;
#pragma unroll
  for (int first = 0; first < kTiles; first += kChunkTiles) {
    Terms<T> b[kChunkTiles];
#pragma unroll
    for (int n = 0; n < kChunkTiles; ++n) {
      b[n] = bit_cast<Terms<T>>(RowVector::fetch(weights + (first + n) * kMmaN * kChunk));
    }
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const typename Mma::FragA frags_a[]{
          Mma::template frag_a<T>(a.rows[0].steps[step], a.rows[1].steps[step]),
          Mma::template frag_a<T>(a.rows[2].steps[step], a.rows[3].steps[step])};
      typename Mma::FragB frags_b[kChunkTiles];
#pragma unroll
      for (int n = 0; n < kChunkTiles; ++n) {
        frags_b[n] = Mma::template frag_b<T>(b[n].steps[step]);
      }
      warp_gemm<Mma>(frags_a, frags_b, [&](int m, int n) -> auto& { return acc[m][first + n]; });
    }
  }
}

template <class Mma, int kColumns>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sparse_conv_sm80(const __grid_constant__ ConvParams p, const typename Mma::Element* weights,
                     int slices) {
  using T = typename Mma::Element;
  const int first_column = static_cast<int>(blockIdx.x % slices) * kColumns;
  const int64_t group = int64_t{blockIdx.x / slices} * kWarps + warp_id();
  const int64_t slot = group * kGroupSlots + lane_id();
  const int chunks = kernel::ceil_div(p.x.channels, kChunk);
  const int64_t chunk_size = int64_t{slices} * kColumns * kChunk;
  weights += first_column * kChunk + lane_id() * kRowVector;
  const int target = p.table.target(slot);

  // Rows are loaded one chunk ahead of their product, and their numbers one offset ahead of that.
  GroupOffsets offsets(p.table, group);
  int j = offsets.next();
  int next_j = offsets.next();
  int source = p.table.unchecked_source(j, slot);
  int next_source = p.table.unchecked_source(next_j, slot);
  GatheredRows<T> a(p, source, 0);
  Lanes<typename Mma::Sum, kVec4> acc[2][kColumns / kMmaN]{};
  while (j >= 0) {
    const int later_j = offsets.next();
    const int later_source = p.table.unchecked_source(later_j, slot);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const bool is_last = chunk + 1 == chunks;
      const GatheredRows<T> next(p, is_last ? next_source : source, is_last ? 0 : chunk + 1);
      multiply_chunk<Mma>(acc, a, weights + (j * chunks + chunk) * chunk_size);
      a = next;
    }
    j = next_j;
    source = next_source;
    next_j = later_j;
    next_source = later_source;
  }
#pragma unroll
  for (int m = 0; m < 2; ++m) {
    const int first = m * kMmaM + group_id();
    store_rows<T>(
        p, acc[m],
        {__shfl_sync(kWholeWarp, target, first), __shfl_sync(kWholeWarp, target, first + 8)},
        first_column);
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
