// Sparse convolution as an implicit GEMM on wgmma, in 16 bits.
//
// A block owns a tile of slots and up to 128 output channels. A step is 64 input channels of one
// offset that the tile has. A warp gathers its own 16 rows some steps ahead, into a ring of its
// own, and a warpgroup multiplies only at the offsets that its 64 slots have. The first thread also
// streams the weights through a ring: a warp of its own would cost the others registers.
#include "core/kernel/cuda/warp.cuh"
#include "core/kernel/cuda/wgmma.cuh"
#include "core/kernel/fast_divisor.h"
#include "voxels/cuda/implicit_gemm.cuh"

namespace offgrid::voxels {
namespace {

constexpr int kStepChunks = 2;
constexpr int kBatch = 4;  // offsets whose sources are loaded at once
[[maybe_unused]] constexpr int kSpareStages =
    2;  // of the weights, so that warpgroups may drift apart

// A swizzled row of 128 bytes for each column, as wgmma reads it.
struct SwizzledLayout {
  static constexpr int kDepth = kStepChunks * kChunk;

  static __device__ __forceinline__ int column(int vector) { return vector / 8; }
  // Lane t's accumulators of a chunk are then the 8 channels from 8 t on.
  static __device__ __forceinline__ int output(int vector, int /*e*/) {
    const int n = column(vector);
    return n / kChunk * kChunk + n % kMmaN / 2 * kRowVector + n % kChunk / kMmaN * 2 + n % 2;
  }
  static __device__ __forceinline__ int term(int vector, int e) {
    return (vector ^ column(vector)) % 8 * kRowVector + e;
  }
};

template <class Element, int kWidth, int kRowSteps, int kWeightSteps, int kBlocks>
struct Tile {
  using T = Element;
  static constexpr int kColumns = kWidth;
  static constexpr int kWarpgroups = 2;
  static constexpr int kRowStages = kRowSteps;
  static constexpr int kStages = kWeightSteps;
  static constexpr int kBlocksPerSm = kBlocks;
  static constexpr int kSlots = kWarpgroups * kWgmmaSize;
  static constexpr int kThreads = 4 * kWarpgroups * kWarpSize;
  static constexpr int kStageBytes = kColumns * kBoxRowBytes;

  struct Shared {
    char stages[kStages][kStageBytes];
    char rows[4 * kWarpgroups][kRowStages][kMmaM * kBoxRowBytes];
    Mbarrier full[kStages];
    Mbarrier empty[kStages];
    int count;
    // Each offset of the tile, above a bit for each warpgroup that has it. Two batches of -1
    // follow.
    int16_t offsets[kMaxOffsets + 2 * kBatch];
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
  if (lane_id() < 2 * kBatch) {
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
    const int stage = turn % Tile::kStages;
    shared.empty[stage].wait(turn / Tile::kStages % 2 ^ 1);
    shared.full[stage].arrive_expect_tx(Tile::kStageBytes);
    shared.full[stage].bulk_load(
        shared.stages[stage], weights.first + step * weights.step_bytes + slice * Tile::kStageBytes,
        Tile::kStageBytes);
  }
}

// Gathers a warp's rows, step after step. Eight lanes copy a row, swizzled. The sources of
// four offsets are loaded at once, while the four before them are gathered.
template <class T>
class RowGather {
 public:
  __device__ __forceinline__ RowGather(const ConvParams& p, const int16_t* offsets,
                                       int64_t first_slot)
      : p_(p),
        column_(p.table, first_slot + lane_id() % kMmaM),
        offsets_(offsets),
        first_(keep_in_register(static_cast<const T*>(p.x.data) + lane_id() % 8 * kRowVector)) {
    load_sources();
    sources_ = next_sources_;
    load_sources();
  }

  // Zeros for what is no source, and beyond the channels.
  __device__ __forceinline__ void start(uint32_t stage) {
    if (channel_ >= p_.x.channels) {
      channel_ = 0;
      if (++offset_ == kBatch) {
        offset_ = 0;
        sources_ = next_sources_;
        load_sources();
      }
    }
    const int sources = offset_ < 2 ? sources_.x : sources_.y;
    const auto* const column = reinterpret_cast<const char*>(first_ + channel_);
    const uint32_t row_bytes = p_.x.stride * sizeof(T);
    const uint32_t rows =
        channel_ + lane_id() % 8 * kRowVector < p_.x.channels ? p_.table.source_rows : 0;
#pragma unroll
    for (int i = 0; i < kMmaM; i += 4) {
      const int slot = i + lane_id() / 8;
      const uint32_t row = __shfl_sync(kWholeWarp, sources, offset_ * kMmaM + slot);
      cp_async(stage + place(slot, lane_id() % 8), column + uint64_t{row} * row_bytes, row < rows);
    }
    cp_async_commit();
    channel_ += SwizzledLayout::kDepth;
  }

  static __device__ __forceinline__ uint32_t place(uint32_t slot, uint32_t piece) {
    return slot * kBoxRowBytes + (piece ^ slot % 8) * kAccessBytes;
  }

 private:
  // Each half of the warp loads two offsets.
  __device__ __forceinline__ void load_sources() {
    const auto source = [&](int i) {
      return column_[offsets_[i + lane_id() / kMmaM] >> kOwnerBits];
    };
    next_sources_ = {source(0), source(2)};
    offsets_ += offsets_[0] >= 0 ? kBatch : 0;
  }

  const ConvParams& p_;
  SlotSources column_;
  const int16_t* offsets_;
  const T* first_;
  int channel_ = 0;
  int offset_ = 0;  // in the batch
  int2 sources_;
  int2 next_sources_;
};

template <class Tile>
__device__ __forceinline__ void multiply_tile(const ConvParams& p, typename Tile::Shared& shared,
                                              const SliceWeights& weights, int slice, int warp,
                                              int64_t first_slot) {
  using T = typename Tile::T;
  const int count = __shfl_sync(kWholeWarp, shared.count, 0);
  const auto rows_at = [&](uint32_t turn) {
    return shared_address(shared.rows[warp][turn % Tile::kRowStages]);
  };
  RowGather<T> gather(p, shared.offsets, first_slot);
#pragma unroll
  for (int turn = 0; turn < Tile::kRowStages; ++turn) {
    gather.start(rows_at(turn));
  }
  kernel::prefetch(p.table.targets + kernel::min<int64_t>(first_slot, p.table.slots - 1));
  Float4 acc[Tile::kColumns / kMmaN]{};
  uint32_t turn = 0;
  for (int i = 0; i < count; ++i) {
    const bool has_offset = ballot((shared.offsets[i] >> warp / 4 & 1) != 0) != 0;
#pragma unroll 1
    for (int step = 0; step < weights.steps.value; ++step, ++turn) {
      if (warp == 0 && elect_one()) {
        load_weights<Tile>(shared, weights, slice, turn + Tile::kStages - kSpareStages);
      }
      cp_async_wait<Tile::kRowStages - 1>();
      __syncwarp();
      Lanes<uint32_t, 4> a[2 * kStepChunks];
#pragma unroll
      for (int k = 0; k < 2 * kStepChunks; ++k) {
        a[k] = ldmatrix<false>(rows_at(turn) +
                               gather.place(lane_id() % kMmaM, 2 * k + lane_id() / kMmaM));
      }
      fence_operands(a);
      __syncwarp();
      gather.start(rows_at(turn));
      const uint32_t stage = turn % Tile::kStages;
      shared.full[stage].wait(turn / Tile::kStages % 2);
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
  }
  cp_async_wait<0>();
  const int64_t slot = first_slot + group_id();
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
  const int64_t tile = tile_of_block(slices);
  const int slice = static_cast<int>(blockIdx.x % slices);
  // In a form that the compiler knows to be uniform.
  const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
  if (warp == 1) {
    list_offsets<Tile>(p.table, tile, shared);
  } else if (const int stage = thread_in_block(); stage < Tile::kStages) {
    shared.full[stage].init(1);
    shared.empty[stage].init(Tile::kThreads);
    fence_proxy_async();
  }
  __syncthreads();
  if (warp == 0 && elect_one()) {
    for (int turn = 0; turn < Tile::kStages - kSpareStages; ++turn) {
      load_weights<Tile>(shared, weights, slice, turn);
    }
  }
  __syncwarp();
  multiply_tile<Tile>(p, shared, weights, slice, warp, tile * Tile::kSlots + warp * kMmaM);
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
      return launch_sm90<Tile<T, 32, 4, 8, 2>>(params, context);
    case 2:
      return launch_sm90<Tile<T, 64, 2, 5, 3>>(params, context);
    case 3:
      return launch_sm90<Tile<T, 96, 2, 5, 2>>(params, context);
    default:
      return launch_sm90<Tile<T, 128, 2, 4, 2>>(params, context);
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
