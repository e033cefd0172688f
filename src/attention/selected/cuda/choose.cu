// Scores the blocks' means and keeps each list's best, so that no table of scores is stored.
//
// A block owns 64 rows: some tokens of one document, each with the query heads of its list. A warp
// multiplies 16 of them with 32 means at a time. The scores pass through shared memory to the
// thread that owns the token's list. NSA first goes over the means once more, for each row's lse.
#include "attention/core/cuda/head_dims.h"
#include "attention/core/cuda/softmax.cuh"
#include "attention/selected/kernels.h"
#include "core/kernel/cuda/tile_gemm.cuh"

namespace offgrid::attention {
namespace {

constexpr int kRows = ChooseOnTensorCores::kRows;
constexpr int kThreads = kRows / kMmaM * kWarpSize;
constexpr int kScorePitch = kTile + 1;

template <class Mma, int kHeadDim>
class MeanStream {
 public:
  using Tile = SmemTile<Mma, kHeadDim>;
  using T = typename Tile::T;
  static constexpr int kBytes = (kRows + 2 * kTile) * Tile::kPitch * sizeof(T);

  static __device__ __forceinline__ Tile queries() {
    return Tile{dynamic_shared<T>()}.from(2 * kTile + warp_id() * kMmaM);
  }

  // Calls body(dot products, first block) for the `count` means from row `first_mean` on.
  template <class Queries, class Body>
  static __device__ __forceinline__ void for_each_tile(const ChooseOnTensorCores& p,
                                                       const Queries& q, int64_t first_mean,
                                                       int count, const Body& body) {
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
    request(0, p.terms - 1, 0);
    int stage = 0;
    for (int first = 0; first < count; first += kTile) {
      AccTile<kTile> dots{};
      for (int term = p.terms - 1; term >= 0; --term, stage ^= 1) {  // the smallest first
        cp_async_wait_block();
        request(term > 0 ? first : first + kTile, term > 0 ? term - 1 : p.terms - 1, stage ^ 1);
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
    Stream::for_each_tile(
        p, q, first_mean, choice.complete_blocks(last_place), [&](AccTile<kTile>& s, int first) {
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
  const int token = thread_in_block();
  TopBlocks<float> best(keys + token,
                        reinterpret_cast<int*>(keys) + (choice.capacity() * tokens + token), tokens,
                        choice.capacity());
  Stream::for_each_tile(p, q, first_mean, count, [&](const AccTile<kTile>& s, int first) {
    s.for_each_index([&](AccIndex i) {
      scores[row_of_lane(i.half()) * kScorePitch + i.column()] =
          choice.is_nsa ? exp2_approx(s[i] * unit - lse[i.half()]) : s[i];
    });
    __syncthreads();
    if (choice.group > 1) {
      for (int i = warp_id(); i < tokens; i += kThreads / kWarpSize) {
        float* column = scores + (i * choice.group * kScorePitch + lane_id());
        float sum = 0;
        for (int member = 0; member < choice.group; ++member) {
          sum += column[member * kScorePitch];
        }
        *column = sum;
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
  if (token < own.size()) {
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
