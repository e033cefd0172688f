// The arithmetic of a fused pass between its matrix products, for a warp that owns 16 tokens and
// meets kTiles tiles at a time. Scores live in registers alone.
#pragma once

#include <cstdint>

#include "attention/cuda/smem_tile.cuh"
#include "attention/cuda/task.cuh"
#include "attention/cuda/walk.cuh"

namespace offgrid::attention {

constexpr float kLog2OfE = 1.4426950408889634F;  // NOLINT(modernize-use-std-numbers): C++17

__device__ __forceinline__ float power_of_two(float x) {
  float result = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// `Rows` is the shared-memory tile that results leave through. The warp sums kWidth of their
// features.
template <class Rows, int kWidth, int kTiles, Pass kPass>
class PassSums {
 public:
  static constexpr bool kIsForward = kPass == Pass::kForward;
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGradient;
  using Tiles = Tile[kTiles];
  using Scores = FloatQuad[kTiles * kScoreTiles];
  using Sums = FloatQuad[kWidth / kTileColumns];

  __device__ PassSums(const AttentionParams& p, const Task& task, int first_feature)
      : p_(p), task_(task), first_feature_(first_feature) {}

  [[nodiscard]] __device__ __forceinline__ const Side& own() const {
    return kOwnsKeys ? p_.keys : p_.queries;
  }
  [[nodiscard]] __device__ __forceinline__ const Side& other() const {
    return kOwnsKeys ? p_.queries : p_.keys;
  }
  [[nodiscard]] __device__ __forceinline__ int first_of_warp() const {
    return task_.first_token + warp_id() * kTileRows;
  }
  [[nodiscard]] __device__ __forceinline__ const Statistics<float>* statistics(int head) const {
    return static_cast<const Statistics<float>*>(p_.statistics) +
           (int64_t{task_.sample} * p_.queries.heads + head) * tiles_in(p_.queries.length) * kTile;
  }

  __device__ __forceinline__ void start() {
    if constexpr (kIsForward) {
      const float lse = p_.initial_lse != nullptr
                            ? static_cast<const float*>(p_.initial_lse)[own_tile()]
                            : -kInfinity;
      shift_[0] = shift_[1] = lse * kLog2OfE;
      total_[0] = total_[1] = lse != -kInfinity && own_quad() == 0 ? 1 : 0;
      add_per_tile(p_.second, p_.value_depth, second_sums);
    } else if constexpr (!kOwnsKeys) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int query = own_token(2 * lower);
        const Statistics<float> saved =
            query < own().length ? statistics(task_.head)[query] : Statistics<float>{kInfinity, 0};
        shift_[lower] = saved.lse * kLog2OfE;
        total_[lower] = saved.delta;
      }
    }
  }

  // Turns dot products into the weights of the values.
  __device__ __forceinline__ void forward(const Tiles& tiles, Scores& scores) {
    scale_and_hide(tiles, scores);
    update_softmax(scores);
    drop(scores, survivors(tiles));
  }

  // The same from the saved statistics, before dropout. `staged` holds those of streamed queries.
  __device__ __forceinline__ void recompute(const Tiles& tiles, const Statistics<float>* staged,
                                            Scores& scores) const {
    scale_and_hide(tiles, scores);
    each(scores, [&](float& value, int n, int e) {
      value = power_of_two(value - known(staged, n, e).lse);
    });
  }

  // Turns the gradients of the weights into those of the scores, and applies dropout.
  __device__ __forceinline__ void backward(const Tiles& tiles, const Statistics<float>* staged,
                                           Scores& weights, Scores& slopes) const {
    const uint32_t kept = survivors(tiles);
    drop(slopes, kept);
    each(slopes, [&](float& slope, int n, int e) {
      slope = weights[n].lane[e] * (slope - known(staged, n, e).delta);
    });
    if constexpr (kOwnsKeys) {
      drop(weights, kept);
    }
  }

  // All of the above, with a warp's own products, on one tile in two shared-memory tiles.
  template <class Own, class Streamed>
  __device__ __forceinline__ void meet(const Tiles& tile, const Own& own_first,
                                       const Own& own_second, const Streamed& first,
                                       const Streamed& second, const Statistics<float>* staged) {
    Scores scores{};
    first.dot(own_first, scores);
    if constexpr (kIsForward) {
      forward(tile, scores);
    } else {
      Scores slopes{};
      second.dot(own_second, slopes);
      recompute(tile, staged, scores);
      backward(tile, staged, scores, slopes);
      first.weigh(slopes, first_feature_, first_sums);
    }
    if constexpr (kPass != Pass::kQueryGradient) {
      second.weigh(scores, first_feature_, second_sums);
    }
  }

  // No warp may still be using the 16 rows of `smem_tile`.
  __device__ __forceinline__ void finish(const Rows& smem_tile) {
    if constexpr (kIsForward) {
      float factors[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int query = own_token(2 * lower);
        const float total = warp_sum<1, kQuad>(total_[lower]);
        factors[lower] = total == 0 ? 0 : 1 / total;
        if (own_quad() == 0 && query < own().length) {
          static_cast<float*>(p_.lse)[own_head() * own().length + query] =
              own().is_real(task_.sample, query) ? shift_[lower] / kLog2OfE + logf(total)
                                                 : -kInfinity;
        }
      }
      store(smem_tile, p_.second, p_.value_depth, second_sums, factors);
    } else {
      store(smem_tile, p_.first, p_.depth, first_sums,
            {static_cast<float>(p_.scale), static_cast<float>(p_.scale)});
    }
    if constexpr (kOwnsKeys) {
      store(smem_tile, p_.second, p_.value_depth, second_sums, {1, 1});
    }
  }

  Sums first_sums{};
  Sums second_sums{};

 private:
  static constexpr float kInfinity = kernel::kInfinity<float>;

  // Of element e of a tile of sums.
  [[nodiscard]] __device__ __forceinline__ int own_token(int e) const {
    return first_of_warp() + own_row() + e / 2 * 8;
  }
  static __device__ __forceinline__ int streamed_column(int n, int e) {
    return n * kTileColumns + 2 * own_quad() + e % 2;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t own_head() const {
    return int64_t{task_.sample} * own().heads + task_.head;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t own_tile() const {
    return own_head() * tiles_in(own().length) + task_.first_token / kTile;
  }

  template <int kCount, class Body>
  static __device__ __forceinline__ void each(FloatQuad (&tiles)[kCount], const Body& body) {
#pragma unroll
    for (int i = 0; i < kCount * kQuad; ++i) {
      body(tiles[i / kQuad].lane[i % kQuad], i / kQuad, i % kQuad);
    }
  }

  __device__ __forceinline__ void add_per_tile(const Target& target, int features,
                                               Sums& sums) const {
    if (target.per_tile != nullptr) {
      const float* values = static_cast<const float*>(target.per_tile) + own_tile() * features;
      each(sums, [&](float& sum, int n, int e) {
        if constexpr (Rows::kIsHalf) {
          // A tile is an octet of features, so one test and one load serve its four sums.
          if (first_feature_ + n * kOctet < features) {
            const float2 pair = __ldg(reinterpret_cast<const float2*>(
                values + (first_feature_ + Rows::feature_of(n, 0))));
            sum += e % 2 == 0 ? pair.x : pair.y;
          }
        } else {
          const int feature = first_feature_ + Rows::feature_of(n, e);
          sum += feature < features ? __ldg(values + feature) : 0;
        }
      });
    }
  }

  // To base 2, and -infinity where a pair is hidden.
  __device__ __forceinline__ void scale_and_hide(const Tiles& tiles, Scores& scores) const {
    const float factor = static_cast<float>(p_.scale) * kLog2OfE;
    each(scores, [&](float& value, int, int) { value *= factor; });
    const auto is_ahead = [&](int own_index, int streamed) {
      return kOwnsKeys ? is_in_future(p_, streamed, own_index)
                       : is_in_future(p_, own_index, streamed);
    };
    bool hides = false;
#pragma unroll
    for (const Tile& tile : tiles) {
      hides |=
          tile.visible != kWholeWarp || is_ahead(first_of_warp() + (kOwnsKeys ? kTileRows - 1 : 0),
                                                 tile.first_token + (kOwnsKeys ? 0 : kTile - 1));
    }
    if (!hides) {
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const uint32_t seen = seen_by(own_token(i % 2 * 2), tiles[i / 2]) >> streamed_column(0, 0);
#pragma unroll
      for (int j = 0; j < 2 * kScoreTiles; ++j) {
        float& value = scores[i / 2 * kScoreTiles + j / 2].lane[i % 2 * 2 + j % 2];
        value = (seen >> (j / 2 * kTileColumns + j % 2) & 1U) != 0 ? value : -kInfinity;
      }
    }
  }

  // A bit for each token of the tile that makes a pair with this owned one.
  [[nodiscard]] __device__ __forceinline__ uint32_t seen_by(int token, const Tile& tile) const {
    const int lead = p_.keys.length - p_.queries.length;
    const int edge = (kOwnsKeys ? token - lead : token + lead + 1) - tile.first_token;
    const uint32_t below = __funnelshift_lc(kWholeWarp, 0, kernel::max(edge, 0));
    return p_.causal ? tile.visible & (kOwnsKeys ? ~below : below) : tile.visible;
  }

  // Bit 4 n + e is set if element e of scores[n] survives dropout.
  [[nodiscard]] __device__ __forceinline__ uint32_t survivors(const Tiles& tiles) const {
    static_assert(kTiles <= 2);
    if (p_.seeds == nullptr) {
      return 0;
    }
    const Dropout dropout(p_);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < kTiles * kQuad; ++i) {
      const int head = i < kQuad ? tiles[0].query_head : tiles[kTiles - 1].query_head;
      const int streamed = (i < kQuad ? tiles[0].first_token : tiles[kTiles - 1].first_token) +
                           streamed_column(i & 2, i);
      const auto patch =
          dropout.patch(int64_t{task_.sample} * p_.queries.heads + head,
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
    if (ballot(highest[0] > shift_[0] + kSlack || highest[1] > shift_[1] + kSlack) != 0) {
      float decay[2];
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float before = shift_[lower];
        shift_[lower] = warp_max<1, kQuad>(highest[lower]);
        decay[lower] = before == -kInfinity ? 0 : power_of_two(before - shift_[lower]);
        total_[lower] *= decay[lower];
      }
      each(second_sums, [&](float& sum, int, int e) { sum *= decay[e / 2]; });
    }
    each(scores, [&](float& value, int, int e) {
      value = power_of_two(value - (shift_[e / 2] == -kInfinity ? 0 : shift_[e / 2]));
      total_[e / 2] += value;
    });
  }

  // For the query of element e of scores[n], with lse to base 2.
  [[nodiscard]] __device__ __forceinline__ Statistics<float> known(const Statistics<float>* staged,
                                                                   int n, int e) const {
    if constexpr (kOwnsKeys) {
      const FloatQuad pair = *reinterpret_cast<const FloatQuad*>(staged + streamed_column(n, 0));
      return {pair.lane[e % 2 * 2] * kLog2OfE, pair.lane[e % 2 * 2 + 1]};
    } else {
      return {shift_[e / 2], total_[e / 2]};
    }
  }

  __device__ __forceinline__ void store(const Rows& smem_tile, const Target& target, int features,
                                        Sums& sums, const float (&factors)[2]) const {
    each(sums, [&](float& sum, int, int e) { sum *= factors[e / 2]; });
    if constexpr (!kIsForward) {
      add_per_tile(target, features, sums);
    }
    if (own().mask != nullptr) {
      const bool is_real[]{own().is_real(task_.sample, own_token(0)),
                           own().is_real(task_.sample, own_token(2))};
      each(sums, [&](float& sum, int, int e) { sum = is_real[e / 2] ? sum : 0; });
    }
    smem_tile.store(
        sums,
        target.tokens.template at<typename Rows::T>(task_.sample, task_.head, first_of_warp()) +
            first_feature_,
        target.tokens.token_stride, features - first_feature_, own().length - first_of_warp());
  }

  const AttentionParams& p_;
  Task task_;
  int first_feature_;
  // For the lane's two queries. Forward: the shift of the scores, and its part of the sum of
  // weights. Backward: lse and delta.
  float shift_[2]{};
  float total_[2]{};
};

// Calls visitor(std::integral_constant<Pass, pass>{}).
template <class Visitor>
bool visit_pass(Pass pass, const Visitor& visitor) {
  if (pass == Pass::kForward) {
    return visitor(std::integral_constant<Pass, Pass::kForward>{});
  }
  return pass == Pass::kQueryGradient
             ? visitor(std::integral_constant<Pass, Pass::kQueryGradient>{})
             : visitor(std::integral_constant<Pass, Pass::kKeyGradient>{});
}

}  // namespace offgrid::attention
