// Attention without tensor cores or shared memory, for what the other kernels cannot hold: float64,
// and very wide heads. A warp owns one resident token, and its lanes share the features. The
// mathematics is that of forward.cuh and backward.cuh, one pair at a time.
#include <cstdint>

#include "attention/core/cuda/block_iterator.cuh"
#include "attention/core/cuda/launchers.h"

namespace offgrid::attention {

namespace {

constexpr int kWarps = 4;

using One = Unrolled<1>;
using Share = Unrolled<kMaxHeadDim / kWarpSize>;  // a lane's share of a token's features

template <class T, class Params>
class ResidentToken {
 public:
  using A = kernel::Accumulator<T>;
  using Row = Share::Pack<A>;

  __device__ ResidentToken(const Params& params, int64_t index)
      : params_(params),
        work_{static_cast<int>(index / sequence().length / sequence().heads),
              static_cast<int>(index / sequence().length % sequence().heads),
              static_cast<int>(index % sequence().length), 0} {}

  [[nodiscard]] __device__ const WorkTile& work() const { return work_; }
  [[nodiscard]] __device__ bool is_real() const {
    return sequence().is_real(work_.sample, work_.first_token);
  }

  // The features of any token, and of this one.
  [[nodiscard]] __device__ Row load(const Tokens& tokens, int head_dim, int head, int token) const {
    return load_row(tokens.at<const T>(work_.sample, head, token), head_dim);
  }
  [[nodiscard]] __device__ Row load(const Tokens& tokens, int head_dim) const {
    return load(tokens, is_real() ? head_dim : 0, work_.head, work_.first_token);
  }

  // From [batch, heads, tiles, head_dim], which may be null.
  [[nodiscard]] __device__ Row row_of_tile(const void* rows, int head_dim) const {
    return rows != nullptr && is_real()
               ? load_row(static_cast<const A*>(rows) + work_.tile_index(sequence()) * head_dim,
                          head_dim)
               : Row{};
  }

  __device__ void store(const Tokens& tokens, int head_dim, const Row& row) const {
#pragma unroll
    for (int i = 0; i < Share::kLanes; ++i) {
      if (const int feature = i * kWarpSize + lane_id(); feature < head_dim) {
        One::store(tokens.at<T>(work_.sample, work_.head, work_.first_token) + feature,
                   One::splat(row.lane[i]));
      }
    }
  }

  // Calls body(query head, streamed token, Z) for each pair that counts. Z is dropout's factor.
  template <class Body>
  __device__ void for_each_pair(const Body& body) const {
    if (!is_real()) {
      return;
    }
    BlockIterator<Params> iterator(params_, work_, 1);
    iterator.start();
    for (StreamedTile tile = iterator.next(); tile.visible != 0; tile = iterator.next()) {
      const int64_t head = params_.queries.head_index(work_.sample, tile.query_head);
      for (uint32_t bits =
               tile.visible & Role::visible_columns(params_, work_.first_token, tile.first_token);
           bits != 0; bits &= bits - 1) {
        const int streamed = tile.first_token + lowest_bit(bits);
        const Dropout& dropout = params_.dropout;
        const bool keeps = !dropout.is_on() ||
                           Philox(dropout).keeps(head, Role::of_query(work_.first_token, streamed),
                                                 Role::of_key(work_.first_token, streamed));
        body(tile.query_head, streamed, keeps ? dropout.factor<A>() : 0);
      }
    }
  }

 private:
  using Role = Roles<Params>;

  [[nodiscard]] __device__ const Sequence& sequence() const { return Role::resident(params_); }

  template <class Source>
  static __device__ Row load_row(const Source* features, int count) {
    return Row::generate([&](int i) {
      const int feature = i * kWarpSize + lane_id();
      return feature < count ? One::only(One::load<A>(features + feature)) : 0;
    });
  }

  const Params& params_;
  WorkTile work_;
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
__device__ void attend_token(const ForwardParams& params, int64_t index) {
  const ResidentToken<T, ForwardParams> query(params, index);
  const auto q = query.load(params.q, params.head_dim);
  const int key_head = query.work().head / params.group_size();
  const auto* initial_lse = static_cast<const A*>(params.initial.lse);
  A row_max = initial_lse != nullptr && query.is_real()
                  ? initial_lse[query.work().tile_index(params.queries)]
                  : -kernel::kInfinity<A>;
  A row_sum = row_max == -kernel::kInfinity<A> ? 0 : 1;
  auto acc_o = query.row_of_tile(params.initial.out, params.head_dim_v);
  query.for_each_pair([&](int /*query_head*/, int key, A z) {
    const auto k = query.load(params.k, params.head_dim, key_head, key);
    const auto v = query.load(params.v, params.head_dim_v, key_head, key);
    const A s = params.score_mod.score<A>(dot(q, k));
    const A old_max = row_max;
    row_max = fmax(row_max, s);
    const A rescale = std::exp(old_max - row_max);
    const A p = std::exp(s - row_max);
    row_sum = row_sum * rescale + p;
    acc_o = acc_o * Share::splat(rescale) + v * Share::splat(p * z);
  });
  query.store(params.out, params.head_dim_v, acc_o * Share::splat(row_sum == 0 ? 0 : 1 / row_sum));
  if (lane_id() == 0) {
    static_cast<A*>(params.lse)[index] = row_max + log(row_sum);
  }
}

template <class T, class A = kernel::Accumulator<T>>
__device__ void attend_token(const DqParams& params, int64_t index) {
  const ResidentToken<T, DqParams> query(params, index);
  const WorkTile& work = query.work();
  const auto q = query.load(params.q, params.head_dim);
  const auto dout = query.load(params.dout, params.head_dim_v);
  const Statistics<A> saved = params.statistics_of<A>(work.sample, work.head)[work.first_token];
  const int key_head = work.head / params.group_size();
  auto acc_dq = query.row_of_tile(params.dq.addend, params.head_dim);
  query.for_each_pair([&](int /*query_head*/, int key, A z) {
    const auto k = query.load(params.k, params.head_dim, key_head, key);
    const auto v = query.load(params.v, params.head_dim_v, key_head, key);
    const A p = std::exp(params.score_mod.score<A>(dot(q, k)) - saved.lse);
    const A ds = p * (z * dot(dout, v) - saved.delta);
    acc_dq = acc_dq + k * Share::splat(params.score_mod.derivative<A>() * ds);
  });
  query.store(params.dq.tokens, params.head_dim, acc_dq);
}

template <class T, class A = kernel::Accumulator<T>>
__device__ void attend_token(const DkvParams& params, int64_t index) {
  const ResidentToken<T, DkvParams> key(params, index);
  const auto k = key.load(params.k, params.head_dim);
  const auto v = key.load(params.v, params.head_dim_v);
  auto acc_dk = key.row_of_tile(params.dk.addend, params.head_dim);
  auto acc_dv = key.row_of_tile(params.dv.addend, params.head_dim_v);
  key.for_each_pair([&](int query_head, int query, A z) {
    const auto q = key.load(params.q, params.head_dim, query_head, query);
    const auto dout = key.load(params.dout, params.head_dim_v, query_head, query);
    const Statistics<A> saved = params.statistics_of<A>(key.work().sample, query_head)[query];
    const A p = std::exp(params.score_mod.score<A>(dot(k, q)) - saved.lse);
    const A ds = p * (z * dot(v, dout) - saved.delta);
    acc_dk = acc_dk + q * Share::splat(params.score_mod.derivative<A>() * ds);
    acc_dv = acc_dv + dout * Share::splat(p * z);
  });
  key.store(params.dk.tokens, params.head_dim, acc_dk);
  key.store(params.dv.tokens, params.head_dim_v, acc_dv);
}

template <class Params, class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_simt(const __grid_constant__ Params params, int64_t tokens) {
  if (const int64_t index = thread_in_grid() / kWarpSize; index < tokens) {
    attend_token<T>(params, index);
  }
}

}  // namespace

template <class Params>
void run_simt(const Params& params, const kernel::CudaContext& context) {
  const Sequence& resident = Roles<Params>::resident(params);
  const int64_t tokens = params.batch * resident.heads * resident.length;
  kernel::visit_floating(params.arithmetic.dtype, [&](auto element) {
    launch(attention_simt<Params, decltype(element)>, kernel::ceil_div<int64_t>(tokens, kWarps),
           kWarps * kWarpSize, context, params, tokens);
  });
}

template void run_simt(const ForwardParams& params, const kernel::CudaContext& context);
template void run_simt(const DqParams& params, const kernel::CudaContext& context);
template void run_simt(const DkvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
