// The pipeline for 16 bits on Hopper: TMA fills a ring of stages, each with an mbarrier.
//
// A block has kTiles tiles of resident tokens, and a step is as many streamed ones. There is no
// producer warp: warp w asks for tile w / 2 of operand w % 2. Two tiles are a warpgroup, which
// multiplies with wgmma. One tile has too few rows for that, so its two warps use mma.sync.
// Shared memory holds
//
//   stages       each has both streamed operands
//   resident     absent if they move into registers, by way of the last stage
//   statistics   for each stage, if queries are streamed
//   mbarriers    one for each stage, and a last one for the resident tokens
#pragma once

#include <cstdint>

#include "attention/core/cuda/block/pipeline.cuh"

namespace offgrid::attention {

// For each operand, in the order of Roles.
struct TensorMaps {
  CUtensorMap resident[2];
  CUtensorMap streamed[2];
};

template <class Params, class T, int kHeadDim, int kTiles>
class TmaPipeline {
  using Role = Roles<Params>;
  static constexpr int kTokens = kTiles * kTile;
  using Tile = SmemTile<MmaHalf<T>, kHeadDim, kTokens>;
  static constexpr bool kUsesWgmma = kTokens == kWgmmaSize;
  static constexpr TileSizes kSizes = sm90_tile_sizes(Params::kPass, kHeadDim, kTokens);
  static constexpr bool kInRegisters = kSizes.resident_in_registers;

  static constexpr int kPanels = kernel::ceil_div(kHeadDim, Tile::kPitch);
  static constexpr int kOperandBytes = kPanels * Tile::kPanelBytes;
  static constexpr int kSlotBytes = 2 * kOperandBytes;
  static constexpr int kResidentBytes = kInRegisters ? 0 : Role::kResidentOperands * kOperandBytes;
  static constexpr int kTileBytes = kOperandBytes / kTiles;
  static constexpr int kTileStatisticsBytes =
      Role::kTransposed ? kTile * sizeof(Statistics<float>) : 0;
  // A block's share of an SM's 228 KB, less the driver's 1 KB, the statistics and the mbarriers.
  static constexpr int kBudget =
      (228 << 10) / kSizes.blocks_per_sm - (Role::kTransposed ? 3072 : 1152);
  static constexpr int kStages =
      kernel::min((kBudget - kResidentBytes) / kSlotBytes, kSizes.max_stages);
  static_assert(kStages >= 2);
  static constexpr int kResidentSlot = kInRegisters ? kStages - 1 : kStages;
  static constexpr int kStatisticsOffset = kStages * kSlotBytes + kResidentBytes;
  static constexpr int kMbarriersOffset =
      kStatisticsOffset + kStages * kTiles * kTileStatisticsBytes;

 public:
  using Gemm = std::conditional_t<kUsesWgmma, WgmmaGemm, MmaSyncGemm>;
  using StagingTile = SmemTile<MmaHalf<T>, kHeadDim>;
  static constexpr int kStepTokens = kTokens;
  static constexpr int kResultWidth = kSizes.result_width;
  static constexpr int kThreads = kTokens / kMmaM * kWarpSize;
  static constexpr int kBlocksPerSm = kSizes.blocks_per_sm;
  static constexpr int kSharedBytes = kMbarriersOffset + (kStages + 1) * sizeof(Mbarrier);

  __device__ __forceinline__ TmaPipeline(const Params& params, const TensorMaps& maps,
                                         const WorkTile& work)
      : params_(params),
        maps_(maps),
        sample_(work.sample),
        warp_(__shfl_sync(kWholeWarp, warp_id(), 0)),
        key_head_(work.head / params.group_size()),
        iterator_(params, work, kTokens) {
    if (thread_in_block() <= kStages) {
      mbarrier(thread_in_block()).init(kThreads / kWarpSize);
      fence_proxy_async();
    }
    __syncthreads();
    request_resident(work);
    iterator_.start();
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      requested_[stage] = request_step(stage);
    }
  }

  __device__ __forceinline__ auto wait_for_resident() const {
    mbarrier(kStages).wait(0);
    // From shared memory, wgmma reads the rows of all four warps itself.
    const int row = kUsesWgmma && !kInRegisters ? 0 : warp_id() * kMmaM;
    return take_resident<Params, kInRegisters>(tile(kResidentSlot, 0).from(row),
                                               tile(kResidentSlot, 1).from(row));
  }

  [[nodiscard]] __device__ __forceinline__ bool has_step() const { return requested_[0].exist(); }

  __device__ __forceinline__ Step<Tile, kTiles> acquire() {
    const Tiles tiles = requested_[0];
    if constexpr (!kUsesWgmma) {
      refill();
    }
    mbarrier(stage_).wait(parity_);
    clear_padding(tiles);
    return {tiles, tile(stage_, 0), tile(stage_, 1)};
  }

  [[nodiscard]] __device__ __forceinline__ Statistics<float> statistics(AccIndex i) const {
    return of_column(staged_statistics(stage_), i);
  }

  __device__ __forceinline__ void prefetch() {
    if constexpr (kUsesWgmma) {
      refill();
    }
  }

  __device__ __forceinline__ void release() {
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    parity_ ^= stage_ == 0 ? 1 : 0;
  }

  [[nodiscard]] __device__ __forceinline__ StagingTile finish() const {
    __syncthreads();
    return StagingTile{tile(0, 0).data}.from(warp_id() * kMmaM);
  }

 private:
  using Tiles = StreamedTiles<kTiles>;

  static __device__ __forceinline__ char* shared(int offset) {
    extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
    return swizzled_bytes + offset;
  }
  static __device__ __forceinline__ Tile tile(int slot, int operand) {
    return {reinterpret_cast<T*>(shared(slot * kSlotBytes + operand * kOperandBytes))};
  }
  static __device__ __forceinline__ Statistics<float>* staged_statistics(int stage) {
    return reinterpret_cast<Statistics<float>*>(shared(kStatisticsOffset)) + stage * kTokens;
  }
  static __device__ __forceinline__ Mbarrier& mbarrier(int stage) {
    return reinterpret_cast<Mbarrier*>(shared(kMbarriersOffset))[stage];
  }

  [[nodiscard]] __device__ __forceinline__ int own_operand() const { return warp_ % 2; }
  [[nodiscard]] __device__ __forceinline__ int own_first_row() const { return warp_ / 2 * kTile; }
  // By value, since a choice between references would put the tiles in local memory.
  [[nodiscard]] __device__ __forceinline__ StreamedTile own_tile(const Tiles& tiles) const {
    return warp_ < 2 ? StreamedTile{tiles.tile[0]} : StreamedTile{tiles.tile[kTiles - 1]};
  }

  __device__ __forceinline__ void load_own_tile(Mbarrier& barrier, int slot,
                                                const CUtensorMap (&maps)[2], int head,
                                                int first_token) const {
    T* target = tile(slot, own_operand()).from(own_first_row()).data;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      barrier.tma_load(target + panel * kTokens * Tile::kPitch, maps[own_operand()],
                       {panel * Tile::kPitch, first_token, head, sample_});
    }
  }

  __device__ __forceinline__ void request_resident(const WorkTile& work) const {
    const bool is_needed = Role::kResidentOperands == 2 || own_operand() == 0;
    if (elect_one()) {
      mbarrier(kStages).arrive_expect_tx(is_needed ? kTileBytes : 0);
      if (is_needed) {
        load_own_tile(mbarrier(kStages), kResidentSlot, maps_.resident, work.head,
                      work.first_token + own_first_row());
      }
    }
  }

  // Takes the next tiles from the iterator, and asks for them.
  __device__ __forceinline__ Tiles request_step(int stage) {
    const Tiles tiles = iterator_.next();
    if (!tiles.exist()) {
      return tiles;
    }
    const StreamedTile own = own_tile(tiles);
    if (elect_one()) {
      const bool has_statistics = Role::kTransposed && own_operand() == 0;
      mbarrier(stage).arrive_expect_tx(kTileBytes + (has_statistics ? kTileStatisticsBytes : 0));
      load_own_tile(mbarrier(stage), stage, maps_.streamed,
                    Role::kTransposed ? own.query_head : key_head_, own.first_token);
      if constexpr (Role::kTransposed) {
        if (has_statistics) {
          mbarrier(stage).bulk_load(
              staged_statistics(stage) + own_first_row(),
              params_.template statistics_of<float>(sample_, own.query_head) + own.first_token,
              kTileStatisticsBytes);
        }
      }
    }
    return tiles;
  }

  // Gives the stage of the step before this one to a new step.
  __device__ __forceinline__ void refill() {
#pragma unroll
    for (int i = 0; i + 2 < kStages; ++i) {
      requested_[i] = requested_[i + 1];
    }
    __syncthreads();  // every warp has left that stage
    requested_[kStages - 2] = request_step((stage_ == 0 ? kStages : stage_) - 1);
  }

  // TMA fills in zeros beyond the last token, but masked tokens may hold anything, even NaN. A
  // thread clears one token of one operand.
  __device__ __forceinline__ void clear_padding(const Tiles& tiles) const {
    if (Role::streamed(params_).mask == nullptr ||
        (tiles.tile[0].visible & tiles.tile[kTiles - 1].visible) == kAllTokens) {
      return;
    }
    if ((own_tile(tiles).visible >> lane_id() & 1U) == 0) {
      auto* row = reinterpret_cast<uint4*>(
          tile(stage_, own_operand()).from(own_first_row() + lane_id()).data);
      constexpr int kPieces = kBoxRowBytes / sizeof(uint4);
#pragma unroll
      for (int i = 0; i < kPanels * kPieces; ++i) {
        row[i / kPieces * kTokens * kPieces + i % kPieces] = {};
      }
    }
    fence_proxy_async();
    __syncthreads();
  }

  const Params& params_;
  const TensorMaps& maps_;
  int sample_;
  int warp_;      // in a form that the compiler knows to be uniform
  int key_head_;  // if queries are resident
  BlockIterator<Params, kTiles, /*kBlockIsTile=*/kTiles == 1> iterator_;
  Tiles requested_[kStages - 1];  // the steps on their way, the next one first
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace offgrid::attention
