// Scores the blocks' means and keeps each list's best, so that no table of scores is stored.
//
// A block owns 64 rows: some tokens of one document, each with the query heads of its list. A warp
// multiplies 16 of them with 32 means at a time. The scores pass through shared memory to the
// thread that owns the token's list, or to a whole warp if the block has few lists. NSA first goes
// over the means once more, for each row's lse.
#include "attention/core/cuda/head_dims.h"
#include "attention/core/cuda/softmax.cuh"
#include "attention/selected/kernels.h"
#include "core/kernel/cuda/tile_gemm.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

constexpr int kRows = ChooseOnTensorCores::kRows;
constexpr int kWarps = kRows / kMmaM;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kScorePitch = kTile + 1;
constexpr int kFewLists = 16;

template <class Mma, int kHeadDim>
class MeanStream {
 public:
  using Tile = SmemTile<Mma, kHeadDim>;
  using T = typename Tile::T;
  static constexpr int kBytes = (kRows + 2 * kTile) * Tile::kPitch * sizeof(T);

  static __device__ __forceinline__ Tile queries() {
    return Tile{dynamic_shared<T>()}.from(2 * kTile + warp_id() * kMmaM);
  }

  // Calls body(dot products, first block) for the `count` means from row `first_mean` on, each
  // as the sum of its largest `terms` terms.
  template <class Queries, class Body>
  static __device__ __forceinline__ void for_each_tile(const ChooseOnTensorCores& p,
                                                       const Queries& q, int64_t first_mean,
                                                       int count, int terms, const Body& body) {
    const Choice& choice = p.choice;
    const int64_t term_rows =
        choice.batch * choice.key_heads * choice.tokens.blocks(choice.block_size);
    const auto request = [&](int first, int term, int stage) {
      constexpr int kOwnRows = kTile * kWarpSize / kThreads;
      const int block = first + warp_id() * kOwnRows + Tile::template gathered_row<kOwnRows>();
      const T* row = static_cast<const T*>(p.means) +
                     (term * term_rows + first_mean + block) * choice.head_dim;
      if (first < count) {
        means(stage)
            .from(warp_id() * kOwnRows)
            .template gather<kOwnRows>(block < count ? row : nullptr, choice.head_dim);
      }
      cp_async_commit();
    };
    __syncthreads();
    request(0, terms - 1, 0);
    int stage = 0;
    for (int first = 0; first < count; first += kTile) {
      AccTile<kTile> dots{};
      for (int term = terms - 1; term >= 0; --term, stage ^= 1) {  // the smallest first
        cp_async_wait_block();
        request(term > 0 ? first : first + kTile, term > 0 ? term - 1 : terms - 1, stage ^ 1);
        AccTile<kTile> part;
        MmaSyncGemm::nt(part, q, means(stage));
        dots.for_each_index([&](AccIndex i) { dots[i] += part[i]; });
      }
      body(dots, first);
    }
  }

 private:
  static __device__ __forceinline__ Tile means(int stage) {
    return Tile{dynamic_shared<T>()}.from(stage * kTile);
  }
};

// TopBlocks for a whole warp, on the same arrays. Lane i owns the i-th best, so a new block moves
// those that it beats up by a lane. A free place has the key 0 and the block -1.
class WarpTopBlocks {
 public:
  __device__ WarpTopBlocks(uint32_t* keys, int* blocks, int stride, int capacity)
      : key_(keys + lane_id() * stride), block_(blocks + lane_id() * stride), capacity_(capacity) {}

  __device__ void clear() const { keep(0, -1); }

  // Each lane has the score of block `first` plus its own number.
  __device__ __forceinline__ void offer(float score, int first, Interval candidates) const {
    const int own = first + lane_id();
    const bool is_candidate = own >= candidates.begin && own < candidates.end;
    const uint32_t offered = is_candidate ? kernel::max(kernel::ordered_key(score + 0), 1U) : 0;
    uint32_t key = lane_id() < capacity_ ? *key_ : 0;
    int block = lane_id() < capacity_ ? *block_ : -1;
    const auto beat_the_worst = [&] {
      return ballot(offered > __shfl_sync(kWholeWarp, key, capacity_ - 1));
    };
    for (uint32_t lanes = beat_the_worst(); lanes != 0; lanes &= (lanes - 1) & beat_the_worst()) {
      const int lane = lowest_bit(lanes);
      const uint32_t next = __shfl_sync(kWholeWarp, offered, lane);
      const uint32_t key_before = __shfl_up_sync(kWholeWarp, key, 1);
      const int block_before = __shfl_up_sync(kWholeWarp, block, 1);
      if (next > key) {
        const bool moves_up = lane_id() > 0 && next > key_before;
        key = moves_up ? key_before : next;
        block = moves_up ? block_before : first + lane;
      }
    }
    keep(key, block);
  }

 private:
  __device__ void keep(uint32_t key, int block) const {
    if (lane_id() < capacity_) {
      *key_ = key;
      *block_ = block;
    }
  }

  uint32_t* key_;
  int* block_;
  int capacity_;
};

// Moves a warp's choice into `best`, which has room for all of it whatever the scores.
__device__ void take_over(TopBlocks<float>& best, const int* blocks, int stride, int count) {
  for (int i = 0; i < count; ++i) {
    if (const int block = blocks[i * stride]; block >= 0) {
      best.offer(0, block);
    }
  }
}

// The sum over a token's heads, for this lane's block.
__device__ __forceinline__ float group_score(const float* scores, int token, int group) {
  float sum = 0;
  for (int member = 0; member < group; ++member) {
    sum += scores[(token * group + member) * kScorePitch + lane_id()];
  }
  return sum;
}

template <class Mma, int kHeadDim>
__global__ void __launch_bounds__(kThreads)
    choose_blocks(const __grid_constant__ ChooseOnTensorCores p) {
  using Stream = MeanStream<Mma, kHeadDim>;
  using Tile = typename Stream::Tile;
  const Choice& choice = p.choice;
  const int tokens = kRows / choice.group;
  // The last tokens have the most blocks, so they go first.
  const auto heads = static_cast<unsigned>(choice.batch * choice.list_heads);
  const auto tile = static_cast<int>((gridDim.x - 1 - blockIdx.x) / heads);
  const auto head = static_cast<int>(blockIdx.x % heads);
  const int sample = head / choice.list_heads;
  const int list_head = head % choice.list_heads;
  const int document = choice.tokens.document_of_block(tile, tokens);
  const Interval own = choice.tokens.block(document, tile, tokens);
  if (own.is_empty()) {
    return;
  }
  const int first_place = own.begin - choice.tokens.tokens(document).begin;
  const int last_place = first_place + own.size() - 1;

  const int row = warp_id() * kMmaM + Tile::template gathered_row<kMmaM>();
  Stream::queries().template gather<kMmaM>(
      row / choice.group < own.size() ? choice.q.at<const typename Tile::T>(
                                            sample, list_head * choice.group + row % choice.group,
                                            own.begin + row / choice.group)
                                      : nullptr,
      choice.head_dim);
  cp_async_commit();
  cp_async_wait_block();
  const std::conditional_t<Tile::kIsHalf && kHeadDim <= 128, RegisterTile<Tile>, Tile> q(
      Stream::queries());

  const int64_t first_mean = choice.first_mean(sample, list_head, document);
  const Interval candidates = choice.candidates(last_place);
  const int count = choice.capacity() > 0 && !candidates.is_empty() ? candidates.end : 0;
  const float unit = static_cast<float>(choice.scale) * kLog2OfE;
  const auto row_of_lane = [](int half) { return warp_id() * kMmaM + group_id() + half * 8; };
  float lse[2]{};
  if (choice.is_nsa && count > 0) {
    const int complete[]{choice.complete_blocks(first_place + row_of_lane(0) / choice.group),
                         choice.complete_blocks(first_place + row_of_lane(1) / choice.group)};
    OnlineSoftmax softmax({-kInfinity, -kInfinity});
    // Two terms hold 16 bits of a mean or more, which is ample for the weight of a head.
    const int terms = kernel::min(p.terms, 2);
    const int blocks = choice.complete_blocks(last_place);
    Stream::for_each_tile(p, q, first_mean, blocks, terms, [&](AccTile<kTile>& s, int first) {
      s.for_each_index([&](AccIndex i) {
        s[i] = first + i.column() < complete[i.half()] ? s[i] * unit : -kInfinity;
      });
      softmax.step(s, 1, [](const float (&)[2]) {});
    });
    lse[0] = softmax.lse_in_base_2(0);
    lse[1] = softmax.lse_in_base_2(1);
  }

  auto* scores = reinterpret_cast<float*>(dynamic_shared<char>() + Stream::kBytes);
  auto* keys = reinterpret_cast<uint32_t*>(scores + kRows * kScorePitch);
  auto* chosen = reinterpret_cast<int*>(keys) + choice.capacity() * tokens;
  const int token = thread_in_block();
  TopBlocks<float> best(keys + token, chosen + token, tokens, choice.capacity());
  const bool selects_by_warps = tokens <= kFewLists && choice.capacity() <= kWarpSize;
  const auto best_of_warp = [&](int i) {
    return WarpTopBlocks(keys + i, chosen + i, tokens, choice.capacity());
  };
  for (int i = warp_id(); selects_by_warps && i < tokens; i += kWarps) {
    best_of_warp(i).clear();
  }
  Stream::for_each_tile(p, q, first_mean, count, p.terms, [&](const AccTile<kTile>& s, int first) {
    s.for_each_index([&](AccIndex i) {
      scores[row_of_lane(i.half()) * kScorePitch + i.column()] =
          choice.is_nsa ? exp2_approx(s[i] * unit - lse[i.half()]) : s[i];
    });
    __syncthreads();
    if (selects_by_warps) {
      for (int i = warp_id(); i < tokens; i += kWarps) {
        best_of_warp(i).offer(group_score(scores, i, choice.group), first,
                              choice.candidates(first_place + i));
      }
      return;
    }
    if (choice.group > 1) {
      for (int i = warp_id(); i < tokens; i += kWarps) {
        scores[i * choice.group * kScorePitch + lane_id()] = group_score(scores, i, choice.group);
      }
      __syncthreads();
    }
    if (token < own.size()) {
      const Interval blocks =
          choice.candidates(first_place + token) & Interval{first, first + kTile};
      for (int block = blocks.begin; block < blocks.end; ++block) {
        best.offer(scores[token * choice.group * kScorePitch + block - first], block);
      }
    }
  });
  __syncthreads();
  if (token < own.size()) {
    take_over(best, chosen + token, tokens, selects_by_warps ? choice.capacity() : 0);
    choice.write_list(int64_t{head} * choice.tokens.length + own.begin + token, document,
                      first_place + token, best);
  }
}

template <class Mma, int... kSizes>
void launch_choice(HeadDims<kSizes...> sizes, const ChooseOnTensorCores& p,
                   const kernel::CudaContext& context) {
  const Choice& choice = p.choice;
  const int tokens = kRows / choice.group;
  visit_head_dim(sizes, choice.head_dim, [&](auto head_dim) {
    constexpr int kHeadDim = decltype(head_dim)::value;
    const int bytes = MeanStream<Mma, kHeadDim>::kBytes +
                      (kRows * kScorePitch + 2 * tokens * choice.capacity()) * sizeof(float);
    launch(choose_blocks<Mma, kHeadDim>,
           choice.batch * choice.list_heads * choice.tokens.blocks(tokens),
           BlockShape{kThreads, bytes}, context, p);
    return true;
  });
}

}  // namespace

void run(const ChooseOnTensorCores& params, const kernel::CudaContext& context) {
  if (params.dtype == DType::kHalf) {
    launch_choice<MmaHalf<kernel::Half>>(HeadDims<64, 128, 256>{}, params, context);
  } else if (params.dtype == DType::kBFloat16) {
    launch_choice<MmaHalf<kernel::BFloat16>>(HeadDims<64, 128, 256>{}, params, context);
  } else {
    launch_choice<MmaTf32<true>>(HeadDims<64, 128>{}, params, context);
  }
}

}  // namespace offgrid::attention
