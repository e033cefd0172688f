// Attention without tensor cores or shared memory, for what the fused kernels cannot hold: float64,
// and very deep heads. A warp owns one token, and its lanes share the features.
#include <cstdint>

#include "attention/cuda/fused.h"
#include "attention/cuda/walk.cuh"
#include "core/kernel/cuda/lanes.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kWarps = 4;

template <class T, bool kOwnsKeys>
class TokenPass {
 public:
  __device__ TokenPass(const AttentionParams& p, int64_t index)
      : p_(p),
        own_(kOwnsKeys ? p.keys : p.queries),
        index_(index),
        token_(static_cast<int>(index % own_.length)),
        head_(static_cast<int>(index / own_.length % own_.heads)),
        sample_(static_cast<int>(index / own_.length / own_.heads)) {}

  __device__ void run() {
    const bool is_forward = p_.pass == Pass::kForward;
    if (!own_.is_real(sample_, token_)) {
      finish();
      return;
    }
    own_first_ = load(own_.first.at<const T>(sample_, head_, token_), p_.depth);
    if (!is_forward) {
      own_second_ = load(own_.second.at<const T>(sample_, head_, token_), p_.value_depth);
      first_sum_ = per_tile(p_.first, p_.depth);
    } else if (p_.initial_lse != nullptr) {
      highest_ = static_cast<const A*>(p_.initial_lse)[tile()];
      total_ = highest_ == -kernel::kInfinity<A> ? 0 : 1;
    }
    second_sum_ = per_tile(p_.second, p_.value_depth);
    Walk<kOwnsKeys> walk(p_, sample_, head_, token_, 1);
    for (Tile next = walk.next(); next.visible != 0; next = walk.next()) {
      for (uint32_t bits = next.visible; bits != 0; bits &= bits - 1) {
        visit(next.query_head, next.first_token + lowest_bit(bits));
      }
    }
    finish();
  }

 private:
  using A = kernel::Accumulator<T>;
  using One = Unrolled<1>;
  using Share = Unrolled<kMaxFeatures / kWarpSize>;
  using Features = Share::Pack<A>;

  [[nodiscard]] __device__ int64_t tile() const {
    return index_ / own_.length * tiles_in(own_.length) + token_ / kTile;
  }

  template <class Source>
  static __device__ Features load(const Source* token, int features) {
    return Features::generate([&](int i) {
      const int feature = i * kWarpSize + lane_id();
      return feature < features ? One::only(One::load<A>(token + feature)) : 0;
    });
  }

  [[nodiscard]] __device__ Features per_tile(const Target& target, int features) const {
    return target.per_tile != nullptr
               ? load(static_cast<const A*>(target.per_tile) + tile() * features, features)
               : Features{};
  }

  static __device__ A dot(const Features& a, const Features& b) {
    A sum = 0;
#pragma unroll
    for (const A term : (a * b).lane) {
      sum += term;
    }
    return warp_sum(sum);
  }

  __device__ void visit(int query_head, int streamed) {
    const int query = kOwnsKeys ? streamed : token_;
    const int key = kOwnsKeys ? token_ : streamed;
    if (is_in_future(p_, query, key)) {
      return;
    }
    const Side& other = kOwnsKeys ? p_.queries : p_.keys;
    const int head = kOwnsKeys ? query_head : head_ / (p_.queries.heads / p_.keys.heads);
    const Features first = load(other.first.at<const T>(sample_, head, streamed), p_.depth);
    const Features second = load(other.second.at<const T>(sample_, head, streamed), p_.value_depth);
    const int64_t stream = int64_t{sample_} * p_.queries.heads + query_head;
    const auto kept = static_cast<A>(
        p_.seeds == nullptr || Dropout(p_).keeps(stream, query, key) ? 1 / (1 - p_.dropout) : 0);
    const auto scale = static_cast<A>(p_.scale);
    const A score = scale * dot(own_first_, first);
    A weight = 0;
    if (p_.pass == Pass::kForward) {
      const A before = highest_;
      highest_ = fmax(highest_, score);
      const A decay = exp(before - highest_);
      weight = exp(score - highest_);
      total_ = total_ * decay + weight;
      second_sum_ = second_sum_ * Share::splat(decay);
    } else {
      const Statistics<A> known = static_cast<const Statistics<A>*>(
          p_.statistics)[stream * tiles_in(p_.queries.length) * kTile + query];
      weight = exp(score - known.lse);
      first_sum_ =
          first_sum_ +
          first * Share::splat(scale * weight * (kept * dot(own_second_, second) - known.delta));
    }
    second_sum_ = second_sum_ + second * Share::splat(weight * kept);
  }

  __device__ void store(const Target& target, int features, const Features& values) const {
#pragma unroll
    for (int i = 0; i < Share::kLanes; ++i) {
      if (const int feature = i * kWarpSize + lane_id(); feature < features) {
        One::store(target.tokens.at<T>(sample_, head_, token_) + feature,
                   One::splat(values.lane[i]));
      }
    }
  }

  __device__ void finish() const {
    if (p_.pass == Pass::kForward) {
      store(p_.second, p_.value_depth, second_sum_ * Share::splat(total_ == 0 ? 0 : 1 / total_));
      if (lane_id() == 0) {
        static_cast<A*>(p_.lse)[index_] = highest_ + log(total_);
      }
      return;
    }
    store(p_.first, p_.depth, first_sum_);
    if (kOwnsKeys) {
      store(p_.second, p_.value_depth, second_sum_);
    }
  }

  const AttentionParams& p_;
  const Side& own_;
  int64_t index_;
  int token_;
  int head_;
  int sample_;
  A highest_ = -kernel::kInfinity<A>;
  A total_ = 0;
  Features own_first_{};
  Features own_second_{};
  Features first_sum_{};
  Features second_sum_{};
};

template <class T, bool kOwnsKeys>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    token_by_token(const __grid_constant__ AttentionParams p, int64_t tokens) {
  if (const int64_t index = thread_in_grid() / kWarpSize; index < tokens) {
    TokenPass<T, kOwnsKeys>(p, index).run();
  }
}

}  // namespace

void run(const AttentionParams& params, const kernel::CudaContext& context) {
  const DType dtype = params.arithmetic.dtype;
  if (dtype != DType::kDouble &&
      (dtype == DType::kFloat ? run_in_float32 : run_in_16_bits)(params, context)) {
    return;
  }
  const bool owns_keys = params.pass == Pass::kKeyGradient;
  const Side& own = owns_keys ? params.keys : params.queries;
  const int64_t tokens = params.batch * own.heads * own.length;
  kernel::visit_floating(dtype, [&](auto element) {
    using T = decltype(element);
    launch(owns_keys ? token_by_token<T, true> : token_by_token<T, false>,
           kernel::ceil_div<int64_t>(tokens, kWarps), kWarps * kWarpSize, context, params, tokens);
  });
}

}  // namespace offgrid::attention
