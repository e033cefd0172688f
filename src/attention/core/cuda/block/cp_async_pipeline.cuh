// The pipeline for any GPU since Ampere: double buffering with cp.async, for mma.sync. A step is
// one tile. Shared memory holds
//
//   stage 0, stage 1   each a tile of both streamed operands, with its statistics in the padding
//   resident tokens    over stage 1 if they move into registers, else after it
#pragma once

#include <cstdint>

#include "attention/core/cuda/block/pipeline.cuh"

namespace offgrid::attention {

template <class Params, class Mma, int kHeadDim>
class CpAsyncPipeline {
  using Role = Roles<Params>;
  using Tile = SmemTile<Mma, kHeadDim>;
  using T = typename Tile::T;
  static constexpr TileSizes kSizes = sm80_tile_sizes(Params::kPass, kHeadDim, Tile::kIsHalf);
  static constexpr bool kInRegisters = kSizes.resident_in_registers;
  static_assert(kSizes.max_stages == 2);
  static constexpr int kRowBytes = Tile::kPitch * sizeof(T);
  static constexpr int kStageBytes = 2 * kTile * kRowBytes;
  static constexpr int kResidentOffset = (kInRegisters ? 1 : 2) * kStageBytes;

 public:
  using Gemm = MmaSyncGemm;
  using StagingTile = Tile;
  static constexpr int kStepTokens = kTile;
  static constexpr int kResultWidth = kSizes.result_width;
  static constexpr int kSlices = kHeadDim / kResultWidth;  // blocks that share their tokens
  static constexpr int kBlocksPerSm = kSizes.blocks_per_sm;

  static constexpr int shared_bytes(int resident_tokens) {
    return kernel::max(2 * kStageBytes,
                       kResidentOffset + Role::kResidentOperands * resident_tokens * kRowBytes);
  }

  __device__ __forceinline__ CpAsyncPipeline(const Params& params, const WorkTile& work)
      : params_(params), sample_(work.sample), iterator_(params, work, resident_tokens()) {
    const uint32_t real =
        ballot(Role::resident(params).is_real(work.sample, work.first_of_warp() + lane_id()));
#pragma unroll
    for (int operand = 0; operand < Role::kResidentOperands; ++operand) {
      const Tokens& tokens = Role::resident_operand(params, operand);
      load_rows(resident_tile(operand),
                tokens.at<const T>(work.sample, work.head, work.first_of_warp()),
                tokens.token_stride, Role::head_dim(params, operand), real);
    }
    iterator_.start();
    // Streamed queries change heads, so `load` adds theirs.
    const int head = Role::kTransposed ? 0 : work.head / params.group_size();
    base_0_ =
        keep_in_register(Role::streamed_operand(params, 0).template at<const T>(sample_, head, 0));
    base_1_ =
        keep_in_register(Role::streamed_operand(params, 1).template at<const T>(sample_, head, 0));
    current_ = iterator_.next().tile[0];
    load(current_, 0);
  }

  __device__ __forceinline__ auto wait_for_resident() const {
    cp_async_commit();
    cp_async_wait_block();
    const auto resident = take_resident<Params, kInRegisters>(resident_tile(0), resident_tile(1));
    __syncthreads();  // stage 1 is free now
    return resident;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_step() const { return current_.visible != 0; }

  __device__ __forceinline__ Step<Tile, 1> acquire() {
    next_ = iterator_.next().tile[0];
    load(next_, stage_ ^ 1);
    return {{{current_}}, streamed_tile(stage_, 0), streamed_tile(stage_, 1)};
  }

  [[nodiscard]] __device__ __forceinline__ Statistics<float> statistics(AccIndex i) const {
    // of_column adds the lane's place in the first 8 columns.
    const AccIndex first{0, i.element};
    return of_column(
        staged_pair(stage_, i.tile * kMmaN / 2 + thread_in_group()) - 2 * thread_in_group(), first);
  }

  // mma.sync does not run in the background, so `acquire` has started the loads already.
  __device__ __forceinline__ void prefetch() const {}

  __device__ __forceinline__ void release() {
    current_ = next_;
    stage_ ^= 1;
    cp_async_commit();
    cp_async_wait_block();
  }

  [[nodiscard]] __device__ __forceinline__ StagingTile finish() const {
    return streamed_tile(0, 0).from(warp_id() * kMmaM);
  }

 private:
  static __device__ __forceinline__ int resident_tokens() { return warps_in_block() * kMmaM; }

  static __device__ __forceinline__ Tile tile_at(int offset) {
    return {reinterpret_cast<T*>(dynamic_shared<char>() + offset)};
  }
  // The warp's 16 rows.
  static __device__ __forceinline__ Tile resident_tile(int operand) {
    return tile_at(kResidentOffset).from(warp_id() * kMmaM).from(operand * resident_tokens());
  }
  static __device__ __forceinline__ Tile streamed_tile(int stage, int operand) {
    return tile_at(stage * kStageBytes).from(operand * kTile);
  }
  // The padding of a row has room for two queries' statistics.
  static __device__ __forceinline__ const Statistics<float>* staged_pair(int stage, int pair) {
    return reinterpret_cast<const Statistics<float>*>(streamed_tile(stage, 0).from(pair).data +
                                                      kHeadDim);
  }

  // Only the lanes that make up whole rows take part.
  static __device__ __forceinline__ void load_rows(const Tile& tile, const T* first,
                                                   uint32_t stride, int columns, uint32_t rows) {
    constexpr int kSpareLanes = kWarpSize % (kHeadDim / Tile::kVector);
    if (kSpareLanes == 0 || lane_id() < kWarpSize - kSpareLanes) {
      tile.load(first, stride, columns, rows);
    }
  }

  __device__ __forceinline__ void load(const StreamedTile& tile, int stage) const {
    if (tile.visible == 0) {
      return;
    }
    // The warps share four pieces: half a tile of either operand.
#pragma unroll 1
    for (int piece = warp_id(); piece < 4; piece += warps_in_block()) {
      const int row = piece / 2 * kMmaM;
      const int operand = piece % 2;
      const Tokens& tokens = Role::streamed_operand(params_, operand);
      const T* head = (operand == 0 ? base_0_ : base_1_) +
                      (Role::kTransposed ? tile.query_head * tokens.head_stride : 0);
      load_rows(
          streamed_tile(stage, operand).from(row),
          head + uint64_t{tokens.token_stride} * static_cast<uint32_t>(tile.first_token + row),
          tokens.token_stride, Role::head_dim(params_, operand), tile.visible >> row);
    }
    if constexpr (Role::kTransposed) {
      if (thread_in_block() < kTile / 2) {
        cp_async(shared_address(staged_pair(stage, thread_in_block())),
                 params_.template statistics_of<float>(sample_, tile.query_head) +
                     (tile.first_token + 2 * thread_in_block()));
      }
    }
  }

  const Params& params_;
  int sample_;
  BlockIterator<Params> iterator_;
  const T* base_0_;  // of the streamed operands
  const T* base_1_;
  StreamedTile current_;
  StreamedTile next_{};
  int stage_ = 0;
};

}  // namespace offgrid::attention
