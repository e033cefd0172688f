// Fused attention on tensor cores, for all three passes.
//
// A block owns up to 64 tokens of one layout block, 16 to a warp. It streams the tiles that they
// see through two stages of shared memory. Scores live in registers alone, and every result has one
// owner, so there are no atomics.
#pragma once

#include <cstdint>

#include "attention/cuda/sheet.cuh"
#include "attention/cuda/walk.cuh"

namespace offgrid::attention {

constexpr int kMostOwned = 64;
constexpr float kLog2OfE = 1.4426950408889634F;  // NOLINT(modernize-use-std-numbers): C++17

__device__ __forceinline__ float power_of_two(float x) {
  float result = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <class Products, int kDepth, Pass kPass>
class FusedPass {
 public:
  using Rows = Sheet<Products, kDepth>;
  using T = typename Rows::T;
  static constexpr bool kIsForward = kPass == Pass::kForward;
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGradient;
  // The features of a result that one block sums. Two results of more would not fit in registers.
  static constexpr int kWidth = kOwnsKeys ? kernel::lesser(kDepth, 128) : kDepth;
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
    return kernel::greater(2 * kStageBytes, kOwnOffset + (kIsForward ? 1 : 2) * owned * kRowBytes);
  }

  __device__ FusedPass(const AttentionParams& p, unsigned per_head)
      : p_(p),
        owned_(warps_in_block() * kTileRows),
        first_feature_(static_cast<int>(blockIdx.x % kSlices) * kWidth) {
    const unsigned task = blockIdx.x / kSlices;
    first_own_ = static_cast<int>(task % per_head) * owned_;
    head_ = static_cast<int>(task / per_head % own().heads);
    sample_ = static_cast<int>(task / per_head / own().heads);
  }

  __device__ __forceinline__ void run() {
    const Rows own_first = Rows{reinterpret_cast<T*>(dynamic_shared<char>() + kOwnOffset)}.from(
        warp_in_block() * kTileRows);
    const Rows own_second = kIsForward ? own_first : own_first.from(owned_);
    const uint32_t real = warp_votes(own().is_real(sample_, first_of_warp() + thread_in_warp()));
    own_first.load(own().first.template at<const T>(sample_, head_, first_of_warp()),
                   own().first.token_stride, p_.depth, real);
    if constexpr (!kIsForward) {
      own_second.load(own().second.template at<const T>(sample_, head_, first_of_warp()),
                      own().second.token_stride, p_.value_depth, real);
    }
    Walk<kOwnsKeys> walk(p_, sample_, head_, first_own_, owned_);
    const int key_head = kOwnsKeys ? 0 : head_ / (p_.queries.heads / p_.keys.heads);
    const T* first_base = pinned(other().first.template at<const T>(sample_, key_head, 0));
    const T* second_base = pinned(other().second.template at<const T>(sample_, key_head, 0));
    const auto stream = [&](const Tile& tile, int stage) {
      if (tile.visible == 0) {
        return;
      }
      // The warps share four pieces: half a tile of either tensor.
#pragma unroll 1
      for (int piece = warp_in_block(); piece < 4; piece += warps_in_block()) {
        const int row = piece / 2 * kTileRows;
        const bool is_second = piece % 2 == 1;
        const Tokens& tokens = is_second ? other().second : other().first;
        const T* head = (is_second ? second_base : first_base) +
                        (kOwnsKeys ? tile.query_head * tokens.head_stride : 0);
        sheet(stage)
            .from(piece % 2 * kTile + row)
            .load(head +
                      uint64_t{tokens.token_stride} * static_cast<uint32_t>(tile.first_token + row),
                  tokens.token_stride, is_second ? p_.value_depth : p_.depth, tile.visible >> row);
      }
      if (kOwnsKeys && thread_in_block() < kTile / 2) {
        copy_async(static_cast<uint32_t>(
                       __cvta_generic_to_shared(staged_statistics(stage) + 2 * thread_in_block())),
                   statistics(tile.query_head) + (tile.first_token + 2 * thread_in_block()), true);
      }
    };
    Tile tile = walk.next();
    stream(tile, 0);
    start();
    wait_for_copies();
    const Own first(own_first);
    const Own second(own_second);
    __syncthreads();

    for (int stage = 0; tile.visible != 0; stage ^= 1) {
      const Tile following = walk.next();
      stream(following, stage ^ 1);
      visit(tile, stage, first, second);
      tile = following;
      wait_for_copies();
    }
    finish();
  }

 private:
  using Scores = FloatQuad[kScoreTiles];
  using Sums = FloatQuad[kWidth / kTileColumns];
  static constexpr float kInfinity = kernel::kInfinity<float>;

  struct Held {
    __device__ explicit Held(const Rows& rows) {
#pragma unroll
      for (int step = 0; step < kDepth / kStep; ++step) {
        steps[step] = rows.left(step);
      }
    }
    [[nodiscard]] __device__ __forceinline__ typename Rows::Left left(int step) const {
      return steps[step];
    }

    typename Rows::Left steps[kDepth / kStep];
  };
  using Own = std::conditional_t<kHoldsOwn, Held, Rows>;

  [[nodiscard]] __device__ __forceinline__ const Side& own() const {
    return kOwnsKeys ? p_.keys : p_.queries;
  }
  [[nodiscard]] __device__ __forceinline__ const Side& other() const {
    return kOwnsKeys ? p_.queries : p_.keys;
  }
  [[nodiscard]] __device__ __forceinline__ int first_of_warp() const {
    return first_own_ + warp_in_block() * kTileRows;
  }
  // Of element e of a tile of sums.
  [[nodiscard]] __device__ __forceinline__ int own_token(int e) const {
    return first_of_warp() + own_row() + e / 2 * 8;
  }
  static __device__ __forceinline__ int streamed_column(int n, int e) {
    return n * kTileColumns + 2 * own_quad() + e % 2;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t own_head() const {
    return int64_t{sample_} * own().heads + head_;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t own_tile() const {
    return own_head() * tiles_in(own().length) + first_own_ / kTile;
  }

  static __device__ __forceinline__ Rows sheet(int stage) {
    return {reinterpret_cast<T*>(dynamic_shared<char>() + stage * kStageBytes)};
  }
  static __device__ __forceinline__ const Statistics<float>* staged_statistics(int stage) {
    return reinterpret_cast<const Statistics<float>*>(sheet(stage).from(2 * kTile).data);
  }
  [[nodiscard]] __device__ __forceinline__ const Statistics<float>* statistics(int head) const {
    return static_cast<const Statistics<float>*>(p_.statistics) +
           (int64_t{sample_} * p_.queries.heads + head) * tiles_in(p_.queries.length) * kTile;
  }

  template <int kTiles, class Body>
  static __device__ __forceinline__ void each(FloatQuad (&tiles)[kTiles], const Body& body) {
#pragma unroll
    for (int i = 0; i < kTiles * kQuad; ++i) {
      body(tiles[i / kQuad].lane[i % kQuad], i / kQuad, i % kQuad);
    }
  }

  __device__ __forceinline__ void add_per_tile(const Target& target, int features,
                                               Sums& sums) const {
    if (target.per_tile != nullptr) {
      const float* values = static_cast<const float*>(target.per_tile) + own_tile() * features;
      each(sums, [&](float& sum, int n, int e) {
        const int feature = first_feature_ + Rows::feature_of(n, e);
        sum += feature < features ? __ldg(values + feature) : 0;
      });
    }
  }

  __device__ __forceinline__ void start() {
    if constexpr (kIsForward) {
      const float lse = p_.initial_lse != nullptr
                            ? static_cast<const float*>(p_.initial_lse)[own_tile()]
                            : -kInfinity;
      shift_[0] = shift_[1] = lse * kLog2OfE;
      total_[0] = total_[1] = lse != -kInfinity && own_quad() == 0 ? 1 : 0;
      add_per_tile(p_.second, p_.value_depth, second_sums_);
    } else if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int query = own_token(2 * lower);
        const Statistics<float> saved =
            query < own().length ? statistics(head_)[query] : Statistics<float>{kInfinity, 0};
        shift_[lower] = saved.lse * kLog2OfE;
        total_[lower] = saved.delta;
      }
    }
  }

  // Scaled, to base 2, and -infinity where a pair is hidden.
  __device__ __forceinline__ void score(const Tile& tile, const Rows& tokens, const Own& first,
                                        Scores& scores) const {
    tokens.dot(first, scores);
    const float factor = static_cast<float>(p_.scale) * kLog2OfE;
    each(scores, [&](float& value, int, int) { value *= factor; });
    const auto is_ahead = [&](int own_index, int streamed) {
      return kOwnsKeys ? is_in_future(p_, streamed, own_index)
                       : is_in_future(p_, own_index, streamed);
    };
    if (tile.visible != kWholeWarp || is_ahead(first_of_warp() + (kOwnsKeys ? kTileRows - 1 : 0),
                                               tile.first_token + (kOwnsKeys ? 0 : kTile - 1))) {
      each(scores, [&](float& value, int n, int e) {
        const int column = streamed_column(n, e);
        value =
            (tile.visible >> column & 1U) == 0 || is_ahead(own_token(e), tile.first_token + column)
                ? -kInfinity
                : value;
      });
    }
  }

  // Bit 4 n + e is set if element e of tile n survives dropout.
  [[nodiscard]] __device__ __forceinline__ uint32_t survivors(const Tile& tile) const {
    const Dropout dropout(p_);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < kQuad; ++i) {
      const int streamed = tile.first_token + streamed_column(i / 2 * 2, i);
      const auto patch =
          dropout.patch(int64_t{sample_} * p_.queries.heads + tile.query_head,
                        kOwnsKeys ? streamed : own_token(0), kOwnsKeys ? own_token(0) : streamed);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int lower = corner % 2;
        const int far = corner / 2;
        const bool keeps = dropout.keeps(patch, kOwnsKeys ? far : lower, kOwnsKeys ? lower : far);
        bits |= (keeps ? 1U : 0U) << ((i / 2 * 2 + far) * kQuad + 2 * lower + i % 2);
      }
    }
    return bits;
  }

  __device__ __forceinline__ void drop(Scores& scores, uint32_t kept) const {
    if (p_.seeds != nullptr) {
      const float factor = 1 / (1 - static_cast<float>(p_.dropout));
      each(scores, [&](float& value, int n, int e) {
        value *= (kept >> (n * kQuad + e) & 1U) != 0 ? factor : 0;
      });
    }
  }

  // Turns scores into weights. The shift follows the running maximum only once a weight would pass
  // 2^kSlack, which spares most tiles the rescaling of their sums.
  __device__ __forceinline__ void update_softmax(Scores& scores) {
    constexpr float kSlack = 4;
    float highest[2]{shift_[0], shift_[1]};
    each(scores, [&](float value, int, int e) { highest[e / 2] = fmaxf(highest[e / 2], value); });
    if (warp_votes(highest[0] > shift_[0] + kSlack || highest[1] > shift_[1] + kSlack) != 0) {
      float decay[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float before = shift_[lower];
        shift_[lower] = warp_max<1, kQuad>(highest[lower]);
        decay[lower] = before == -kInfinity ? 0 : power_of_two(before - shift_[lower]);
        total_[lower] *= decay[lower];
      }
      each(second_sums_, [&](float& sum, int, int e) { sum *= decay[e / 2]; });
    }
    each(scores, [&](float& value, int, int e) {
      value = power_of_two(value - (shift_[e / 2] == -kInfinity ? 0 : shift_[e / 2]));
      total_[e / 2] += value;
    });
  }

  // For the query of element e of tile n, with lse to base 2.
  [[nodiscard]] __device__ __forceinline__ Statistics<float> known(int stage, int n, int e) const {
    if constexpr (kOwnsKeys) {
      const FloatQuad pair =
          *reinterpret_cast<const FloatQuad*>(staged_statistics(stage) + streamed_column(n, 0));
      return {pair.lane[e % 2 * 2] * kLog2OfE, pair.lane[e % 2 * 2 + 1]};
    } else {
      return {shift_[e / 2], total_[e / 2]};
    }
  }

  __device__ __forceinline__ void visit(const Tile& tile, int stage, const Own& first,
                                        const Own& second) {
    const Rows streamed_first = sheet(stage);
    const Rows streamed_second = streamed_first.from(kTile);
    const uint32_t kept = p_.seeds != nullptr ? survivors(tile) : 0;
    Scores scores{};
    score(tile, streamed_first, first, scores);
    if constexpr (kIsForward) {
      update_softmax(scores);
    } else {
      Scores slopes{};
      streamed_second.dot(second, slopes);
      drop(slopes, kept);
      each(scores, [&](float& value, int n, int e) {
        const Statistics<float> query = known(stage, n, e);
        value = power_of_two(value - query.lse);
        slopes[n].lane[e] = value * (slopes[n].lane[e] - query.delta);
      });
      streamed_first.weigh(slopes, first_feature_, first_sums_);
    }
    if constexpr (kPass != Pass::kQueryGradient) {
      drop(scores, kept);
      streamed_second.weigh(scores, first_feature_, second_sums_);
    }
  }

  __device__ __forceinline__ void store(const Target& target, int features, Sums& sums,
                                        const float (&factors)[2]) const {
    each(sums, [&](float& sum, int, int e) { sum *= factors[e / 2]; });
    if constexpr (!kIsForward) {
      add_per_tile(target, features, sums);
    }
    if (own().mask != nullptr) {
      const bool is_real[]{own().is_real(sample_, own_token(0)),
                           own().is_real(sample_, own_token(2))};
      each(sums, [&](float& sum, int, int e) { sum = is_real[e / 2] ? sum : 0; });
    }
    sheet(0)
        .from(warp_in_block() * kTileRows)
        .store(sums, target.tokens.at<T>(sample_, head_, first_of_warp()) + first_feature_,
               target.tokens.token_stride, features - first_feature_,
               own().length - first_of_warp());
  }

  __device__ __forceinline__ void finish() {
    if constexpr (kIsForward) {
      float factors[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int query = own_token(2 * lower);
        const float total = warp_sum<1, kQuad>(total_[lower]);
        factors[lower] = total == 0 ? 0 : 1 / total;
        if (own_quad() == 0 && query < own().length) {
          static_cast<float*>(p_.lse)[own_head() * own().length + query] =
              own().is_real(sample_, query) ? shift_[lower] / kLog2OfE + logf(total) : -kInfinity;
        }
      }
      store(p_.second, p_.value_depth, second_sums_, factors);
    } else {
      store(p_.first, p_.depth, first_sums_,
            {static_cast<float>(p_.scale), static_cast<float>(p_.scale)});
    }
    if constexpr (kOwnsKeys) {
      store(p_.second, p_.value_depth, second_sums_, {1, 1});
    }
  }

  const AttentionParams& p_;
  int owned_;
  int first_feature_;
  int first_own_;
  int head_;
  int sample_;
  // For the lane's two queries. Forward: the shift of the scores, and its part of the sum of
  // weights. Backward: lse and delta.
  float shift_[2]{};
  float total_[2]{};
  Sums first_sums_{};
  Sums second_sums_{};
};

template <class Work>
__global__ void __launch_bounds__(kMostOwned / kTileRows * kWarpSize, Work::kBlocksAtOnce)
    fused(const __grid_constant__ AttentionParams p, unsigned per_head) {
  Work(p, per_head).run();
}

// Returns false if the card has too little shared memory.
template <class Products, int kDepth, Pass kPass>
bool launch_pass(const AttentionParams& p, const kernel::CudaContext& context) {
  using Work = FusedPass<Products, kDepth, kPass>;
  const Side& own = Work::kOwnsKeys ? p.keys : p.queries;
  const int owned = kernel::lesser(p.block_size, kMostOwned);
  const int per_head = kernel::ceil_div(own.length, owned);
  if (Work::shared_bytes(owned) > device_limits().shared_bytes) {
    return false;
  }
  launch(fused<Work>, p.batch * own.heads * per_head * Work::kSlices,
         BlockShape{owned / kTileRows * kWarpSize, Work::shared_bytes(owned)}, context, p,
         static_cast<unsigned>(per_head));
  return true;
}

// The first of kDepths that holds the features. Returns false if there is none.
template <class Products, int kDepth, int... kDepths>
bool launch_depth(const AttentionParams& p, const kernel::CudaContext& context) {
  if (kernel::greater(p.depth, p.value_depth) > kDepth) {
    if constexpr (sizeof...(kDepths) > 0) {
      return launch_depth<Products, kDepths...>(p, context);
    } else {
      return false;
    }
  }
  if (p.pass == Pass::kForward) {
    return launch_pass<Products, kDepth, Pass::kForward>(p, context);
  }
  return p.pass == Pass::kQueryGradient
             ? launch_pass<Products, kDepth, Pass::kQueryGradient>(p, context)
             : launch_pass<Products, kDepth, Pass::kKeyGradient>(p, context);
}

}  // namespace offgrid::attention
