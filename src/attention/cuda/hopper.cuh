// Fused attention in 16 bits on Hopper, for all three passes.
//
// A block owns kTiles tiles of tokens, 16 to a warp, and meets as many at a time. TMA streams
// those through a ring of stages; each warp asks for one tile of one tensor. Two tiles are
// four warps, which multiply together with wgmma. One tile is too few rows for that, so its two
// warps multiply each for itself.
#pragma once

#include <cstdint>

#include "attention/cuda/pass_sums.cuh"
#include "core/kernel/cuda/wgmma.cuh"

namespace offgrid::attention {

struct TensorMaps {
  CUtensorMap own[2];  // Side::first and second
  CUtensorMap other[2];
};

template <class T, int kDepth, int kTiles, Pass kPass>
class HopperPass {
  static constexpr int kTokens = kTiles * kTile;
  using Products = HalfProducts<T>;
  using Rows = SmemTile<Products, kDepth, kTokens>;
  using Sums = PassSums<SmemTile<Products, kDepth>, kDepth, kTiles, kPass>;
  static constexpr bool kIsForward = Sums::kIsForward;
  static constexpr bool kIsDeep = kDepth > kGroupSide;
  static constexpr int kPanels = kDepth / kGroupSide;
  static constexpr int kPanelBytes = kTokens * kBoxRowBytes;
  static constexpr int kSlotBytes = 2 * kPanels * kPanelBytes;

 public:
  static constexpr bool kOwnsKeys = Sums::kOwnsKeys;
  static constexpr int kThreads = kTokens / kTileRows * kWarpSize;

 private:
  // ptxas 13.0 overwrites a register operand of wgmma that lives from one turn of a loop to the
  // next, except in the deep kernels, where holding it leaves room for a third block. So wgmma
  // reads the owned tokens from shared memory wherever its code has not been checked.
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0
  static constexpr bool kCanHoldOwn = kTiles == 1 || kIsDeep;
#else
  static constexpr bool kCanHoldOwn = kTiles == 1;
#endif
  static constexpr bool kHoldsOwn = kCanHoldOwn && !(kOwnsKeys && kIsDeep);
  // As many as the registers allow, and then as many stages as shared memory does.
  static constexpr int warps_at_once() {
    if (kIsDeep) {
      return kIsForward && kHoldsOwn ? 12 : 8;
    }
    if (kOwnsKeys) {
      return 12;
    }
    return kIsForward && kTiles > 1 ? 20 : 16;
  }

 public:
  static constexpr int kBlocksAtOnce = warps_at_once() * kWarpSize / kThreads;

 private:
  // Owned tokens that move into registers pass through the last stage.
  static constexpr int kOwnBytes = kHoldsOwn ? 0 : kSlotBytes / (kIsForward ? 2 : 1);
  static constexpr int kBlockBytes = (228 << 10) / kBlocksAtOnce - (kOwnsKeys ? 3072 : 1152);
  static constexpr int kStages = kernel::min((kBlockBytes - kOwnBytes) / kSlotBytes, 3);
  static constexpr int kOwnSlot = kHoldsOwn ? kStages - 1 : kStages;
  static_assert(kStages >= 2);
  static constexpr int kTileStatisticsBytes = kOwnsKeys ? kTile * sizeof(Statistics<float>) : 0;
  static constexpr int kStatisticsOffset = kStages * kSlotBytes + kOwnBytes;
  static constexpr int kArrivalsOffset =
      kStatisticsOffset + kStages * kTiles * kTileStatisticsBytes;

 public:
  static constexpr int kSharedBytes = kArrivalsOffset + (kStages + 1) * Mbarrier::kBytes;

  __device__ HopperPass(const AttentionParams& p, const TensorMaps& maps, const Task& task)
      : p_(p),
        maps_(maps),
        task_(task),
        warp_(__shfl_sync(kWholeWarp, warp_id(), 0)),
        sums_(p, task, 0) {}

  __device__ __forceinline__ void run() {
    if (thread_in_block() <= kStages) {
      mbarrier(thread_in_block()).prepare(kThreads / kWarpSize);
      fence_proxy_async();
    }
    __syncthreads();
    request_own();
    Walk<kOwnsKeys> walk(p_, task_.sample, task_.head, task_.first_token, kTokens);
    Meeting coming[kStages - 1];
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) {
      coming[stage] = request(walk, stage);
    }
    sums_.start();
    mbarrier(kStages).wait(0);
    const Own first(rows(kOwnSlot, 0).from(kSharesOwn ? 0 : warp_id() * kTileRows));
    const Own second(rows(kOwnSlot, 1).from(kSharesOwn ? 0 : warp_id() * kTileRows));

    for (int stage = 0, parity = 0; coming[0].tiles[0].visible != 0;) {
      const Meeting meeting = coming[0];
      visit(meeting.tiles, stage, parity, first, second, [&] {
#pragma unroll
        for (int i = 0; i + 2 < kStages; ++i) {
          coming[i] = coming[i + 1];
        }
        __syncthreads();  // every warp has left the stage before this one
        coming[kStages - 2] = request(walk, (stage == 0 ? kStages : stage) - 1);
      });
      stage = stage + 1 == kStages ? 0 : stage + 1;
      parity ^= stage == 0 ? 1 : 0;
    }
    __syncthreads();
    sums_.finish(SmemTile<Products, kDepth>{rows(0, 0).data}.from(warp_id() * kTileRows));
  }

 private:
  static constexpr bool kSharesOwn = !kHoldsOwn && kTiles > 1;  // wgmma reads all 64 rows itself
  using Own = std::conditional_t<kHoldsOwn, HeldRows<typename Rows::Left, kDepth>, Rows>;
  using Tiles = typename Sums::Tiles;
  using Scores = typename Sums::Scores;
  using Weights = typename Rows::Left[kTokens / kStep];

  struct Meeting {
    Tiles tiles;
  };

  static __device__ __forceinline__ char* shared(int offset) {
    extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
    return swizzled_bytes + offset;
  }
  static __device__ __forceinline__ Rows rows(int slot, int tensor) {
    return {reinterpret_cast<T*>(shared(slot * kSlotBytes + tensor * kPanels * kPanelBytes))};
  }
  static __device__ __forceinline__ const Statistics<float>* staged_statistics(int stage) {
    return reinterpret_cast<const Statistics<float>*>(shared(kStatisticsOffset)) + stage * kTokens;
  }
  // The last is for the owned tokens.
  static __device__ __forceinline__ Mbarrier mbarrier(int stage) {
    return {shared_address(shared(kArrivalsOffset + stage * Mbarrier::kBytes))};
  }

  __device__ __forceinline__ void copy_tile(const Mbarrier& mbarrier, int slot,
                                            const CUtensorMap (&maps)[2], int head,
                                            int first_token) const {
    const uint32_t target = shared_address(rows(slot, warp_ % 2).from(warp_ / 2 * kTile).data);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      mbarrier.tma_load(target + panel * kPanelBytes, maps[warp_ % 2],
                        {panel * kGroupSide, first_token, head, task_.sample});
    }
  }

  __device__ __forceinline__ void request_own() const {
    const bool is_needed = !kIsForward || warp_ % 2 == 0;
    if (elect_one()) {
      mbarrier(kStages).arrive_expect_tx(is_needed ? kTile * kDepth * sizeof(T) : 0);
      if (is_needed) {
        copy_tile(mbarrier(kStages), kOwnSlot, maps_.own, task_.head,
                  task_.first_token + warp_ / 2 * kTile);
      }
    }
  }

  __device__ __forceinline__ Meeting request(Walk<kOwnsKeys>& walk, int stage) const {
    Meeting meeting{{walk.next()}};
    const Tile& head = meeting.tiles[0];
    if (head.visible == 0) {
      return meeting;
    }
    if constexpr (kTiles > 1) {
      // A lone last tile comes twice, and the second is hidden.
      const Tile next = walk.next();
      meeting.tiles[1] = next.visible != 0 ? next : Tile{head.query_head, head.first_token, 0};
    }
    const Tile tile = warp_ < 2 ? Tile{head} : Tile{meeting.tiles[kTiles - 1]};
    if (elect_one()) {
      const bool has_statistics = kOwnsKeys && warp_ % 2 == 0;
      mbarrier(stage).arrive_expect_tx(kTile * kDepth * sizeof(T) +
                                       (has_statistics ? kTileStatisticsBytes : 0));
      copy_tile(mbarrier(stage), stage, maps_.other, kOwnsKeys ? tile.query_head : key_head_,
                tile.first_token);
      if (has_statistics) {
        mbarrier(stage).bulk_load(shared_address(staged_statistics(stage) + warp_ / 2 * kTile),
                                  sums_.statistics(tile.query_head) + tile.first_token,
                                  kTileStatisticsBytes);
      }
    }
    return meeting;
  }

  // Masked tokens become zeros, since they may hold anything. A thread has one token of one tensor.
  __device__ __forceinline__ void receive(const Tiles& tiles, int stage, int parity) const {
    mbarrier(stage).wait(parity);
    if (sums_.other().mask == nullptr ||
        (tiles[0].visible & tiles[kTiles - 1].visible) == kWholeWarp) {
      return;
    }
    if (((warp_ < 2 ? tiles[0].visible : tiles[kTiles - 1].visible) >> lane_id() & 1U) == 0) {
      auto* row =
          reinterpret_cast<uint4*>(rows(stage, warp_ % 2).from(warp_ / 2 * kTile + lane_id()).data);
      constexpr int kPieces = kBoxRowBytes / sizeof(uint4);
#pragma unroll
      for (int i = 0; i < kPanels * kPieces; ++i) {
        row[i / kPieces * kTokens * kPieces + i % kPieces] = {};
      }
    }
    fence_proxy_async();
    __syncthreads();
  }

  // These two start what SmemTile's dot and weigh do.
  static __device__ __forceinline__ void start_dot(const Rows& tokens, const Own& own,
                                                   Scores& scores) {
    const SharedOperand right = SharedOperand::at(shared_address(tokens.data));
#pragma unroll
    for (int step = 0; step < kDepth / kStep; ++step) {
      const int offset = Rows::step_bytes(step);
      if constexpr (kHoldsOwn) {
        wgmma<T, false>(scores, own.left(step), right.plus(offset), step > 0);
      } else {
        wgmma<T, false>(scores, SharedOperand::at(shared_address(own.data)).plus(offset),
                        right.plus(offset), step > 0);
      }
    }
    wgmma_commit();
  }

  static __device__ __forceinline__ void start_weigh(const Rows& tokens, const Scores& scores,
                                                     typename Sums::Sums& sums) {
    Weights weights;
#pragma unroll
    for (int step = 0; step < kTokens / kStep; ++step) {
      weights[step] = Rows::as_left(scores + 2 * step);
    }
    const SharedOperand right = SharedOperand::at(shared_address(tokens.data));
    hold_in_place(weights);
    hold_in_place(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kPanels * kTokens / kStep; ++i) {
      wgmma<T, true>(sums + i % kPanels * kGroupSide / kTileColumns, weights[i / kPanels],
                     right.plus(i % kPanels * kPanelBytes + i / kPanels * kStep * kBoxRowBytes),
                     true);
    }
    wgmma_commit();
  }

  template <class Refill>
  __device__ __forceinline__ void visit(const Tiles& tiles, int stage, int parity, const Own& first,
                                        const Own& second, const Refill& refill) {
    if constexpr (kTiles == 1) {
      refill();
      receive(tiles, stage, parity);
      sums_.meet(tiles, first, second, rows(stage, 0), rows(stage, 1), staged_statistics(stage));
    } else {
      receive(tiles, stage, parity);
      Scores scores;
      Scores slopes;  // NOLINT(misc-const-correctness): the backward passes write it
      wgmma_fence();
      start_dot(rows(stage, 0), first, scores);
      if constexpr (!kIsForward) {
        start_dot(rows(stage, 1), second, slopes);
      }
      refill();  // while the tensor cores work
      wgmma_wait<kIsForward ? 0 : 1>();
      hold_in_place(scores);
      if constexpr (kIsForward) {
        sums_.forward(tiles, scores);
      } else {
        sums_.recompute(tiles, staged_statistics(stage), scores);
        wgmma_wait<0>();
        hold_in_place(slopes);
        sums_.backward(tiles, staged_statistics(stage), scores, slopes);
        start_weigh(rows(stage, 0), slopes, sums_.first_sums);
      }
      if constexpr (kPass != Pass::kQueryGradient) {
        start_weigh(rows(stage, 1), scores, sums_.second_sums);
      }
      wgmma_wait<0>();
      if constexpr (!kIsForward) {
        hold_in_place(sums_.first_sums);
      }
      if constexpr (kPass != Pass::kQueryGradient) {
        hold_in_place(sums_.second_sums);
      }
    }
  }

  const AttentionParams& p_;
  const TensorMaps& maps_;
  Task task_;
  int warp_;  // in a form that the compiler knows to be uniform
  int key_head_ = task_.head / (p_.queries.heads / p_.keys.heads);
  Sums sums_;
};

}  // namespace offgrid::attention
