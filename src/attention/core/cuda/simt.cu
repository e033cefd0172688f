// Attention without tensor cores or shared memory, for what the other kernels cannot hold: float64,
// and very wide heads. A warp owns one resident token, and its lanes share the features. The
// mathematics is that of block/forward.cuh and block/backward.cuh, one pair at a time.
#include <cstdint>

#include "attention/core/cuda/launchers.h"
#include "attention/core/patterns/visit.h"
#include "attention/core/roles.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {

namespace {

using namespace kernel::cuda;

constexpr int kWarps = 4;

using One = Unrolled<1>;
using Share = Unrolled<kMaxHeadDim / kWarpSize>;  // a lane's share of a token's features

template <class A>
struct Pair {
  Token streamed;
  A bias;
  A z;  // dropout's factor
};

template <class T, class Params>
class ResidentToken {
 public:
  using A = kernel::Accumulator<T>;
  using Row = Share::Pack<A>;

  __device__ ResidentToken(const Params& params, const Tiling& tiling, int work)
      : params_(params), tiling_(tiling), work_(work) {
    visit_iterator(params, tiling, work, [&](const auto& iterator) {
      sample = iterator.sample();
      token = iterator.has_rows() ? Token{iterator.resident(0)} : Token{-1, 0};
      partial = token.exists() ? iterator.partial(iterator.resident(0)) : -1;
    });
  }

  [[nodiscard]] __device__ bool is_real() const { return sequence().is_real(sample, token.index); }

  // The features of any token, and of this one.
  [[nodiscard]] __device__ Row load(const Tokens& tokens, int head_dim, Token other) const {
    return load_row(tokens.at<const T>(sample, other.head, other.index), head_dim);
  }
  [[nodiscard]] __device__ Row load(const Tokens& tokens, int head_dim) const {
    return load(tokens, is_real() ? head_dim : 0, token);
  }

  // The place of the token's tile in an array of [batch, heads, tiles].
  [[nodiscard]] __device__ int64_t tile_index() const {
    return sequence().head_index(sample, token.head) * tiles_in(sequence().length) +
           token.index / kTile;
  }
  // From [batch, heads, tiles, head_dim], which may be null.
  [[nodiscard]] __device__ Row row_of_tile(const void* rows, int head_dim) const {
    return rows != nullptr && is_real()
               ? load_row(static_cast<const A*>(rows) + tile_index() * head_dim, head_dim)
               : Row{};
  }

  __device__ void store(const Tokens& tokens, int head_dim, const Row& row,
                        const Partials& partials = {}) const {
    T* features = partial >= 0 ? static_cast<T*>(partials.rows) + int64_t{partial} * head_dim
                               : tokens.at<T>(sample, token.head, token.index);
#pragma unroll
    for (int i = 0; i < Share::kLanes; ++i) {
      if (const int feature = i * kWarpSize + lane_id(); feature < head_dim) {
        One::store(features + feature, One::splat(row.lane[i]));
      }
    }
  }

  [[nodiscard]] __device__ CappedScore<A> score(A dot, const Pair<A>& pair) const {
    const CappedScore<A> capped = params_.score_mod.capped(dot, params_.score_mod.softcap > 0);
    return {capped.score + pair.bias, capped.derivative};
  }

  // Calls body(Pair) for each pair that counts. A lane finds that of one column in each step.
  template <class Body>
  __device__ void for_each_pair(const Body& body) const {
    if (!is_real()) {
      return;
    }
    visit_iterator(params_, tiling_, work_, [&](auto iterator) {
      const auto row = iterator.resident(0);
      while (iterator.next()) {
        const Token column = iterator.streamed(lane_id());
        bool counts = false;
        if constexpr (decltype(iterator)::kMasksByColumn) {
          counts = (iterator.visible_rows(lane_id(), 0) & 1U) != 0;
        } else {
          counts = (iterator.visible(row, 0) >> lane_id() & 1U) != 0;
        }
        counts = counts && Role::streamed(params_).is_real(sample, column.index);
        const Pair<A> own = counts ? pair_with(column, iterator.document()) : Pair<A>{};
        for (uint32_t lanes = ballot(counts); lanes != 0; lanes &= lanes - 1) {
          const auto take = [&](auto value) {
            return __shfl_sync(kWholeWarp, value, lowest_bit(lanes));
          };
          body(Pair<A>{{take(column.index), take(column.head)}, take(own.bias), take(own.z)});
        }
      }
    });
  }

  int sample = 0;
  Token token{};
  int partial = -1;

 private:
  using Role = Roles<Params>;

  [[nodiscard]] __device__ const Sequence& sequence() const { return Role::resident(params_); }

  [[nodiscard]] __device__ __noinline__ Pair<A> pair_with(Token streamed,
                                                          const Document& document) const {
    const Token query = Role::of_query(token, streamed);
    const Token key = Role::of_key(token, streamed);
    const Dropout& dropout = params_.dropout;
    const bool keeps = !dropout.is_on() ||
                       Philox(dropout).keeps(
                           params_.queries.head_index(sample + document.number, query.head),
                           query.index - document.queries.begin, key.index - document.keys.begin);
    return {streamed,
            params_.score_mod.template bias<A>(sample, query.head, query.index + document.offset(),
                                               key.index),
            keeps ? dropout.factor<A>() : 0};
  }

  template <class Source>
  static __device__ Row load_row(const Source* features, int count) {
    return Row::generate([&](int i) {
      const int feature = i * kWarpSize + lane_id();
      return feature < count ? One::only(One::load<A>(features + feature)) : 0;
    });
  }

  const Params& params_;
  const Tiling& tiling_;
  int work_;
};

template <class A>
__device__ A dot(const Share::Pack<A>& a, const Share::Pack<A>& b) {
  A sum = 0;
#pragma unroll
  for (const A term : (a * b).lane) {
    sum += term;
  }
  return warp_sum(sum);
}

template <class T, class A = kernel::Accumulator<T>>
__device__ void attend_token(const ForwardParams& params,
                             const ResidentToken<T, ForwardParams>& query) {
  const auto q = query.load(params.q, params.head_dim);
  const auto* initial_lse = static_cast<const A*>(params.initial.lse);
  A row_max = initial_lse != nullptr && query.is_real()
                  ? initial_lse[query.tile_index()]
                  : params.score_mod.sink<A>(query.token.head);
  A row_sum = row_max == -kernel::kInfinity<A> ? 0 : 1;
  auto acc_o = query.row_of_tile(params.initial.out, params.head_dim_v);
  query.for_each_pair([&](const Pair<A>& pair) {
    const auto k = query.load(params.k, params.head_dim, pair.streamed);
    const auto v = query.load(params.v, params.head_dim_v, pair.streamed);
    const A s = query.score(dot(q, k), pair).score;
    const A old_max = row_max;
    row_max = fmax(row_max, s);
    const A shift = row_max == -kernel::kInfinity<A> ? 0 : row_max;
    const A rescale = std::exp(old_max - shift);
    const A p = std::exp(s - shift);
    row_sum = row_sum * rescale + p;
    acc_o = acc_o * Share::splat(rescale) + v * Share::splat(p * pair.z);
  });
  query.store(params.out, params.head_dim_v, acc_o * Share::splat(row_sum == 0 ? 0 : 1 / row_sum),
              params.partials);
  if (lane_id() == 0) {
    *params.lse_of<A>(query.sample, query.token.head, query.token.index, query.partial) =
        row_max + log(row_sum);
  }
}

template <class T, class A = kernel::Accumulator<T>>
__device__ void attend_token(const DqParams& params, const ResidentToken<T, DqParams>& query) {
  const auto q = query.load(params.q, params.head_dim);
  const auto dout = query.load(params.dout, params.head_dim_v);
  const Statistics<A> saved =
      params.statistics_of<A>(query.sample, query.token.head)[query.token.index];
  auto acc_dq = query.row_of_tile(params.dq.addend, params.head_dim);
  query.for_each_pair([&](const Pair<A>& pair) {
    const auto k = query.load(params.k, params.head_dim, pair.streamed);
    const auto v = query.load(params.v, params.head_dim_v, pair.streamed);
    const CappedScore<A> s = query.score(dot(q, k), pair);
    const A ds = std::exp(s.score - saved.lse) * (pair.z * dot(dout, v) - saved.delta);
    acc_dq = acc_dq + k * Share::splat(params.score_mod.derivative<A>() * s.derivative * ds);
  });
  query.store(params.dq.tokens, params.head_dim, acc_dq, params.partials);
}

template <class T, class A = kernel::Accumulator<T>>
__device__ void attend_token(const DkvParams& params, const ResidentToken<T, DkvParams>& key) {
  const auto k = key.load(params.k, params.head_dim);
  const auto v = key.load(params.v, params.head_dim_v);
  auto acc_dk = key.row_of_tile(params.dk.addend, params.head_dim);
  auto acc_dv = key.row_of_tile(params.dv.addend, params.head_dim_v);
  key.for_each_pair([&](const Pair<A>& pair) {
    const Token query = pair.streamed;
    const auto q = key.load(params.q, params.head_dim, query);
    const auto dout = key.load(params.dout, params.head_dim_v, query);
    const Statistics<A> saved = params.statistics_of<A>(key.sample, query.head)[query.index];
    const CappedScore<A> s = key.score(dot(k, q), pair);
    const A p = std::exp(s.score - saved.lse);
    const A ds = p * (pair.z * dot(v, dout) - saved.delta);
    acc_dk = acc_dk + q * Share::splat(params.score_mod.derivative<A>() * s.derivative * ds);
    acc_dv = acc_dv + dout * Share::splat(p * pair.z);
    if (params.key_bias_gradient != nullptr && lane_id() == 0) {
      static_cast<A*>(params.key_bias_gradient)[params.queries.head_index(key.sample, query.head) *
                                                    params.keys.length +
                                                key.token.index] += ds;
    }
  });
  key.store(params.dk.tokens, params.head_dim, acc_dk);
  key.store(params.dv.tokens, params.head_dim_v, acc_dv);
}

template <class Params, class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_simt(const __grid_constant__ Params params, const __grid_constant__ Tiling tiling) {
  if (const int64_t work = thread_in_grid() / kWarpSize; work < tiling.work_tiles()) {
    if (const ResidentToken<T, Params> resident(params, tiling, static_cast<int>(work));
        resident.token.exists()) {
      attend_token<T>(params, resident);
    }
  }
}

}  // namespace

// The other kernels hold everything in 16 bits.
template <class Params>
void run_simt(const Params& params, const kernel::CudaContext& context) {
  const Tiling tiling = make_tiling(params, Params::kPass, /*rows=*/1, kTile);
  check_grid(tiling.work_tiles(), context);
  launch(params.arithmetic.dtype == DType::kFloat ? attention_simt<Params, float>
                                                  : attention_simt<Params, double>,
         kernel::ceil_div<int64_t>(tiling.work_tiles(), kWarps), kWarps * kWarpSize, context,
         params, tiling);
}

template void run_simt(const ForwardParams& params, const kernel::CudaContext& context);
template void run_simt(const DqParams& params, const kernel::CudaContext& context);
template void run_simt(const DkvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
