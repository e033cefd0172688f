// Sparse convolution as an implicit GEMM on wgmma, in 16 bits.
//
// A block owns a tile of slots and up to 128 output channels. A step is 64 input channels of one
// offset that the tile has. A warp gathers its own 16 rows into registers, one step ahead, and a
// warpgroup multiplies only at the offsets that its 64 slots have. The first thread also streams
// the weights through a ring in shared memory: a warp of its own would cost the others registers.
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/cuda/wgmma.cuh"
#include "core/kernel/fast_divisor.h"
#include "voxels/cuda/implicit_gemm.cuh"

namespace offgrid::voxels {
namespace {

constexpr int kStages = 6;
[[maybe_unused]] constexpr int kStagesAhead = 3;  // the others let warpgroups drift apart
constexpr int kStepChunks = 2;

// A swizzled row of 128 bytes for each column, as wgmma reads it.
struct SwizzledLayout {
  static constexpr int kDepth = kStepChunks * kChunk;

  static __device__ __forceinline__ int column(int vector) { return vector / 8; }
  // Lane t's accumulators of a chunk are then the 8 channels from 8 t on.
  static __device__ __forceinline__ int output(int vector, int /*e*/) {
    const int n = column(vector);
    return n / kChunk * kChunk + n % kMmaN / 2 * kRowVector + n % kChunk / kMmaN * 2 + n % 2;
  }
  // Piece i holds the terms that lane t has in register i % 4 of chunk i / 4.
  static __device__ __forceinline__ int term(int vector, int e) {
    const int piece = (vector ^ column(vector)) % 8;
    return piece / 4 * kChunk + e / 2 * kRowVector + piece % 4 * 2 + e % 2;
  }
};

template <class Element, int kWidth, int kConsumerGroups, int kBlocks>
struct Tile {
  using T = Element;
  static constexpr int kColumns = kWidth;
  static constexpr int kWarpgroups = kConsumerGroups;
  static constexpr int kBlocksPerSm = kBlocks;
  static constexpr int kSlots = kWarpgroups * kWgmmaSize;
  static constexpr int kThreads = 4 * kWarpgroups * kWarpSize;
  static constexpr int kStageBytes = kColumns * kBoxRowBytes;

  struct Shared {
    char stages[kStages][kStageBytes];
    Mbarrier full[kStages];
    Mbarrier empty[kStages];
    int count;
    // Each offset of the tile, above a bit for each warpgroup that has it. Two more are -1.
    int16_t offsets[kMaxOffsets + 2];
  };
};

[[maybe_unused]] constexpr int kOwnerBits = 4;

// By one warp. A lane owns one offset of each word.
template <class Tile>
__device__ __forceinline__ void list_offsets(const TableView& table, int64_t tile,
                                             typename Tile::Shared& shared) {
  constexpr int kGroups = kWgmmaSize / kGroupSlots;
  int count = 0;
  for (int word = 0; word < mask_words(table.offsets); ++word) {
    int owners = 0;
#pragma unroll
    for (int group = 0; group < Tile::kWarpgroups * kGroups; ++group) {
      const uint32_t mask = table.mask(tile * Tile::kWarpgroups * kGroups + group, word);
      prefetch_sources(table, tile * Tile::kWarpgroups * kGroups + group, word, mask);
      owners |= static_cast<int>(mask >> lane_id() & 1U) << group / kGroups;
    }
    const uint32_t listed = ballot(owners != 0);
    if (owners != 0) {
      shared.offsets[count + __popc(listed & ((1U << lane_id()) - 1))] =
          static_cast<int16_t>((word * kMaskBits + lane_id()) << kOwnerBits | owners);
    }
    count += __popc(listed);
  }
  if (lane_id() < 2) {
    shared.offsets[count + lane_id()] = -1;
  }
  if (lane_id() == 0) {
    shared.count = count;
  }
}

// The packed weights of a block's slice.
struct SliceWeights {
  const char* first;
  int step_bytes;             // of all slices
  kernel::FastDivisor steps;  // of an offset
};

// By one thread. Starts the copy of a turn's weights, if there is such a turn.
template <class Tile>
__device__ __forceinline__ void load_weights(typename Tile::Shared& shared,
                                             const SliceWeights& weights, int slice, int turn) {
  if (const int i = weights.steps.quotient(turn); i < shared.count) {
    const int64_t step =
        (shared.offsets[i] >> kOwnerBits) * weights.steps.value + weights.steps.remainder(turn);
    const int stage = turn % kStages;
    shared.empty[stage].wait(turn / kStages % 2 ^ 1);
    shared.full[stage].arrive_expect_tx(Tile::kStageBytes);
    shared.full[stage].bulk_load(
        shared.stages[stage], weights.first + step * weights.step_bytes + slice * Tile::kStageBytes,
        Tile::kStageBytes);
  }
}

// A lane's two rows, as the A operands of one step.
template <class T>
struct StepOperands {
  __device__ __forceinline__ StepOperands(const ConvParams& p, int upper, int lower, int step) {
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      terms[chunk][0] = gather_terms<T>(p, upper, step * kStepChunks + chunk);
      terms[chunk][1] = gather_terms<T>(p, lower, step * kStepChunks + chunk);
    }
  }

  __device__ __forceinline__ void to_fragments(Lanes<uint32_t, 4> (&a)[2 * kStepChunks]) const {
#pragma unroll
    for (int k = 0; k < 2 * kStepChunks; ++k) {
      a[k] = MmaHalf<T>::template frag_a<T>(terms[k / 2][0].steps[k % 2],
                                            terms[k / 2][1].steps[k % 2]);
    }
  }

  Terms<T> terms[kStepChunks][2];
};

template <class Tile>
__device__ __forceinline__ void multiply_tile(const ConvParams& p, typename Tile::Shared& shared,
                                              const SliceWeights& weights, int slice, int warp,
                                              int64_t slot) {
  const int steps_per_offset = weights.steps.value;
  using T = typename Tile::T;
  const auto sources_at = [&](int i) {
    const int j = shared.offsets[i] >> kOwnerBits;
    return int2{p.table.unchecked_source(j, slot), p.table.unchecked_source(j, slot + 8)};
  };
  const int count = __shfl_sync(kWholeWarp, shared.count, 0);
  int2 sources = sources_at(0);
  int2 next_sources = sources_at(1);
  StepOperands<T> next(p, sources.x, sources.y, 0);
  Float4 acc[Tile::kColumns / kMmaN]{};
  int turn = 0;
  for (int i = 0; i < count; ++i) {
    const int2 later_sources = sources_at(i + 2);
    const bool has_offset = ballot((shared.offsets[i] >> warp / 4 & 1) != 0) != 0;
#pragma unroll 1
    for (int step = 0; step < steps_per_offset; ++step, ++turn) {
      Lanes<uint32_t, 4> a[2 * kStepChunks];
      next.to_fragments(a);
      fence_operands(a);
      const bool is_last = step + 1 == steps_per_offset;
      const int2 rows = is_last ? next_sources : sources;
      next = StepOperands<T>(p, rows.x, rows.y, is_last ? 0 : step + 1);
      if (warp == 0 && elect_one()) {
        load_weights<Tile>(shared, weights, slice, turn + kStagesAhead);
      }
      __syncwarp();
      const int stage = turn % kStages;
      shared.full[stage].wait(turn / kStages % 2);
      if (has_offset) {
        const MatrixDescriptor b = MatrixDescriptor::at(shared_address(shared.stages[stage]));
        const auto multiply = [&](int steps) {
          fence_operands(acc);
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < steps; ++k) {
            wgmma<T, Tile::kColumns, false>(acc, a[k], b.plus(k * kMmaK * sizeof(T)), true);
          }
          wgmma_commit();
          wgmma_wait<0>();
          fence_operands(acc);
          fence_operands(a);
        };
        if ((step * kStepChunks + 1) * kChunk < p.x.channels) {
          multiply(2 * kStepChunks);
        } else {
          multiply(2);
        }
      }
      shared.empty[stage].arrive();
    }
    sources = next_sources;
    next_sources = later_sources;
  }
  const int targets[]{p.table.target(slot), p.table.target(slot + 8)};
#pragma unroll
  for (int chunk = 0; chunk < Tile::kColumns / kChunk; ++chunk) {
    const OutputChannels<T, kRowVector> out(
        p, slice * Tile::kColumns + chunk * kChunk + thread_in_group() * kRowVector);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      out.store(targets[half], RowVector::Pack<float>::generate([&](int e) {
                  return acc[chunk * kChunkTiles + e / 2].lane[2 * half + e % 2];
                }));
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    sparse_conv_sm90([[maybe_unused]] const __grid_constant__ ConvParams p,
                     [[maybe_unused]] const __grid_constant__ SliceWeights weights,
                     [[maybe_unused]] int slices) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
  extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(swizzled_bytes);
  const int64_t tile = blockIdx.x / slices;
  const int slice = static_cast<int>(blockIdx.x % slices);
  // In a form that the compiler knows to be uniform.
  const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
  if (warp == 1) {
    list_offsets<Tile>(p.table, tile, shared);
  } else if (const int stage = thread_in_block(); stage < kStages) {
    shared.full[stage].init(1);
    shared.empty[stage].init(Tile::kThreads);
    fence_proxy_async();
  }
  __syncthreads();
  if (warp == 0 && elect_one()) {
    for (int turn = 0; turn < kStagesAhead; ++turn) {
      load_weights<Tile>(shared, weights, slice, turn);
    }
  }
  __syncwarp();
  multiply_tile<Tile>(p, shared, weights, slice, warp,
                      tile * Tile::kSlots + warp * kMmaM + group_id());
#else
  __trap();  // Hopper prefers the sm_90a code
#endif
}

template <class Tile>
bool launch_sm90(const ConvParams& params, const kernel::CudaContext& context) {
  cudaFuncAttributes loaded{};
  check_status(cudaFuncGetAttributes(&loaded, sparse_conv_sm90<Tile>), context);
  if (loaded.binaryVersion != 90) {
    return false;
  }
  const int slices = kernel::ceil_div(params.out_channels, Tile::kColumns);
  const SliceWeights weights{
      reinterpret_cast<const char*>(packed_weights<typename Tile::T, SwizzledLayout>(
          params, slices * Tile::kColumns, context)),
      slices * Tile::kStageBytes,
      kernel::FastDivisor(kernel::ceil_div(params.x.channels, SwizzledLayout::kDepth))};
  launch(sparse_conv_sm90<Tile>,
         kernel::ceil_div<int64_t>(params.table.slots, Tile::kSlots) * slices,
         BlockShape{Tile::kThreads, sizeof(typename Tile::Shared), 1, 0}, context, params, weights,
         slices);
  return true;
}

template <class T>
bool run_as(const ConvParams& params, const kernel::CudaContext& context) {
  // The widest slices that leave no SM idle, and waste least.
  const int chunks = kernel::ceil_div(params.out_channels, kChunk);
  const auto tiles = kernel::ceil_div<int64_t>(params.table.slots, 2 * kWgmmaSize);
  const int slices =
      kernel::max<int>(kernel::ceil_div(chunks, 4),
                       kernel::min(static_cast<int>(device_limits().sm_count / tiles), chunks));
  switch (kernel::ceil_div(chunks, slices)) {
    case 1:
      return launch_sm90<Tile<T, 32, 2, 3>>(params, context);
    case 2:
      return launch_sm90<Tile<T, 64, 2, 3>>(params, context);
    case 3:
      return launch_sm90<Tile<T, 96, 2, 2>>(params, context);
    default:
      return launch_sm90<Tile<T, 128, 2, 2>>(params, context);
  }
}

}  // namespace

bool run_conv_sm90(const ConvParams& params, const kernel::CudaContext& context) {
  if (!device_limits().has_clusters ||
      kernel::max(params.x.channels, params.out_channels) <= kChunk) {
    return false;
  }
  const DType dtype = params.arithmetic.dtype;
  return (dtype == DType::kHalf && run_as<kernel::Half>(params, context)) ||
         (dtype == DType::kBFloat16 && run_as<kernel::BFloat16>(params, context));
}

}  // namespace offgrid::voxels
