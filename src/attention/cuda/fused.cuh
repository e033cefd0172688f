// Fused attention on the tensor cores of any GPU, for all three passes.
//
// A block owns up to 64 tokens of one layout block, 16 to a warp. It streams the tiles that they
// see through two stages of shared memory. Every result has one owner, so there are no atomics.
#pragma once

#include <cstdint>

#include "attention/cuda/pass_sums.cuh"

namespace offgrid::attention {

constexpr int kMaxOwned = 64;

template <class Products, int kDepth, Pass kPass>
class FusedPass {
 public:
  using Rows = SmemTile<Products, kDepth>;
  using T = typename Rows::T;
  static constexpr bool kIsForward = kPass == Pass::kForward;
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGradient;
  // The features of a result that one block sums. Two results of more would not fit in registers.
  static constexpr int kWidth = kOwnsKeys ? kernel::min(kDepth, 128) : kDepth;
  static constexpr int kSlices = kDepth / kWidth;
  static constexpr bool kHoldsOwn = Rows::kIsHalf && kDepth <= (kOwnsKeys ? 64 : 128);
  // Left alone, the compiler gives shallow heads more registers than they gain from.
  static constexpr int kBlocksAtOnce =
      Rows::kIsHalf && kDepth <= 64 ? 4 - static_cast<int>(kOwnsKeys) : 0;
  static constexpr int kRowBytes = Rows::kPitch * sizeof(T);
  static constexpr int kStageBytes =
      2 * kTile * kRowBytes + (kOwnsKeys ? kTile * sizeof(Statistics<float>) : 0);
  // Owned tokens that move into registers need their shared memory only before the second stage
  // does.
  static constexpr int kOwnOffset = (kHoldsOwn ? 1 : 2) * kStageBytes;

  static constexpr int shared_bytes(int owned) {
    return kernel::max(2 * kStageBytes, kOwnOffset + (kIsForward ? 1 : 2) * owned * kRowBytes);
  }

  __device__ FusedPass(const AttentionParams& p, const Task& task)
      : p_(p), task_(task), sums_(p, task, first_feature()) {}

  __device__ __forceinline__ void run() {
    const Side& own = sums_.own();
    const Side& other = sums_.other();
    const int owned = warps_in_block() * kTileRows;
    const Rows own_first =
        Rows{reinterpret_cast<T*>(dynamic_shared<char>() + kOwnOffset)}.from(warp_id() * kTileRows);
    const Rows own_second = kIsForward ? own_first : own_first.from(owned);
    const uint32_t real = ballot(own.is_real(task_.sample, sums_.first_of_warp() + lane_id()));
    own_first.load(own.first.template at<const T>(task_.sample, task_.head, sums_.first_of_warp()),
                   own.first.token_stride, p_.depth, real);
    if constexpr (!kIsForward) {
      own_second.load(
          own.second.template at<const T>(task_.sample, task_.head, sums_.first_of_warp()),
          own.second.token_stride, p_.value_depth, real);
    }
    Walk<kOwnsKeys> walk(p_, task_.sample, task_.head, task_.first_token, owned);
    const int key_head = kOwnsKeys ? 0 : task_.head / (p_.queries.heads / p_.keys.heads);
    const T* first_base = pinned(other.first.template at<const T>(task_.sample, key_head, 0));
    const T* second_base = pinned(other.second.template at<const T>(task_.sample, key_head, 0));
    const auto stream = [&](const Tile& tile, int stage) {
      if (tile.visible == 0) {
        return;
      }
      // The warps share four pieces: half a tile of either tensor.
#pragma unroll 1
      for (int piece = warp_id(); piece < 4; piece += warps_in_block()) {
        const int row = piece / 2 * kTileRows;
        const bool is_second = piece % 2 == 1;
        const Tokens& tokens = is_second ? other.second : other.first;
        const T* head = (is_second ? second_base : first_base) +
                        (kOwnsKeys ? tile.query_head * tokens.head_stride : 0);
        smem_tile(stage)
            .from(piece % 2 * kTile + row)
            .load(head +
                      uint64_t{tokens.token_stride} * static_cast<uint32_t>(tile.first_token + row),
                  tokens.token_stride, is_second ? p_.value_depth : p_.depth, tile.visible >> row);
      }
      if (kOwnsKeys && thread_in_block() < kTile / 2) {
        copy_async(shared_address(staged_statistics(stage) + 2 * thread_in_block()),
                   sums_.statistics(tile.query_head) + (tile.first_token + 2 * thread_in_block()),
                   true);
      }
    };
    Tile tile = walk.next();
    stream(tile, 0);
    sums_.start();
    wait_for_copies();
    const Own first(own_first);
    const Own second(own_second);
    __syncthreads();

    for (int stage = 0; tile.visible != 0; stage ^= 1) {
      const Tile following = walk.next();
      stream(following, stage ^ 1);
      sums_.meet({tile}, first, second, smem_tile(stage), smem_tile(stage).from(kTile),
                 staged_statistics(stage));
      tile = following;
      wait_for_copies();
    }
    sums_.finish(smem_tile(0).from(warp_id() * kTileRows));
  }

 private:
  using Sums = PassSums<Rows, kWidth, 1, kPass>;
  using Own = std::conditional_t<kHoldsOwn, HeldRows<typename Rows::Left, kDepth>, Rows>;

  static __device__ __forceinline__ int first_feature() {
    return static_cast<int>(blockIdx.x % kSlices) * kWidth;
  }
  static __device__ __forceinline__ Rows smem_tile(int stage) {
    return {reinterpret_cast<T*>(dynamic_shared<char>() + stage * kStageBytes)};
  }
  static __device__ __forceinline__ const Statistics<float>* staged_statistics(int stage) {
    return reinterpret_cast<const Statistics<float>*>(smem_tile(stage).from(2 * kTile).data);
  }

  const AttentionParams& p_;
  Task task_;
  Sums sums_;
};

template <class Work>
__global__ void __launch_bounds__(kMaxOwned / kTileRows * kWarpSize, Work::kBlocksAtOnce)
    fused(const __grid_constant__ AttentionParams p, TaskGrid grid) {
  if (Task task{}; grid.find<Work::kOwnsKeys>(p, blockIdx.x / Work::kSlices, task)) {
    Work(p, task).run();
  }
}

// Returns false if the card has too little shared memory.
template <class Products, int kDepth, Pass kPass>
bool launch_pass(const AttentionParams& p, const kernel::CudaContext& context) {
  using Work = FusedPass<Products, kDepth, kPass>;
  const TaskGrid grid(p, kernel::min(p.block_size, kMaxOwned));
  if (Work::shared_bytes(grid.owned) > device_limits().shared_bytes) {
    return false;
  }
  launch(fused<Work>, grid.size(p) * Work::kSlices,
         BlockShape{grid.owned / kTileRows * kWarpSize, Work::shared_bytes(grid.owned)}, context, p,
         grid);
  return true;
}

// The first of kDepths that holds the features. Returns false if there is none.
template <class Products, int kDepth, int... kDepths>
bool launch_depth(const AttentionParams& p, const kernel::CudaContext& context) {
  if (kernel::max(p.depth, p.value_depth) > kDepth) {
    if constexpr (sizeof...(kDepths) > 0) {
      return launch_depth<Products, kDepths...>(p, context);
    } else {
      return false;
    }
  }
  return visit_pass(p.pass, [&](auto pass) {
    return launch_pass<Products, kDepth, decltype(pass)::value>(p, context);
  });
}

}  // namespace offgrid::attention
