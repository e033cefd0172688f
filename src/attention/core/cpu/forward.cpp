// The forward main loop on the CPU, with the mathematics of cuda/block/forward.cuh.
#include <algorithm>
#include <array>
#include <cmath>

#include "attention/core/cpu/work_tile.h"

namespace offgrid::attention {

namespace {

using namespace cpu;

template <class T>
struct ForwardMainloop {
  using A = kernel::Accumulator<T>;
  static constexpr A kInfinity = kernel::kInfinity<A>;

  const ForwardParams& params;
  WorkTile<T, ForwardParams>& work;
  Panel<A> q{params.head_dim};
  StreamedRows<A> k{params.head_dim};
  StreamedRows<A> v{params.head_dim_v};
  Panel<A> s{kTile};
  Panel<A> p{kTile};
  Panel<A> acc_o{params.head_dim_v};
  std::array<A, kTile> row_max{};
  std::array<A, kTile> row_sum{};

  void prologue() {
    work.load_resident(params.q, q);
    const auto* lse = static_cast<const A*>(params.initial.lse);
    const auto* out = static_cast<const A*>(params.initial.out);
    for (int i = 0; i < kTile; ++i) {
      row_max[i] = lse != nullptr ? lse[work.tile_index()]
                                  : params.score_mod.sink<A>(work.rows->tokens[i].head);
      row_sum[i] = row_max[i] == -kInfinity ? 0 : 1;
    }
    for (int d = 0; d < params.head_dim_v; ++d) {
      std::fill_n(acc_o.row(d), kTile,
                  out != nullptr ? out[work.tile_index() * params.head_dim_v + d] : 0);
    }
  }

  void step() {
    work.load_streamed(params.k, k);
    work.load_streamed(params.v, v);
    gemm_nt(s, q, k);
    work.modify_and_mask(s);
    each_vector<A>([&](int i) { online_softmax(i); });
    gemm_nn(acc_o, p, v);
  }

  // P = exp(S - row_max) * Z for one vector of queries. Their sums so far follow row_max.
  void online_softmax(int i) {
    Pack<A> new_max = get(&row_max[i]);
    for (int j = 0; j < kTile; ++j) {
      const Pack<A> score = get(s.row(j) + i);
      new_max = score > new_max ? score : new_max;
    }
    const Pack<A> shift = new_max == -kInfinity ? Pack<A>{} : new_max;
    const Pack<A> rescale = Simd<A>::exp_nonpositive(get(&row_max[i]) - shift);
    Pack<A> sum{};
    for (int j = 0; j < kTile; ++j) {
      const Pack<A> probability = Simd<A>::exp_nonpositive(get(s.row(j) + i) - shift);
      sum += probability;
      put(p.row(j) + i, work.dropped(probability, j, i));
    }
    put(&row_max[i], new_max);
    put(&row_sum[i], get(&row_sum[i]) * rescale + sum);
    for (int d = 0; d < params.head_dim_v; ++d) {
      put(acc_o.row(d) + i, get(acc_o.row(d) + i) * rescale);
    }
  }

  void epilogue() const {
    const ResidentRows& rows = *work.rows;
    for (int i = 0; i < kTile; ++i) {
      if (const Token query = rows.tokens[i]; query.exists()) {
        const bool is_empty = row_sum[i] == 0 || !work.is_real(i);
        *params.lse_of<A>(rows.sample, query.head, query.index, rows.partials[i]) =
            is_empty ? -kInfinity : row_max[i] + std::log(row_sum[i]);
        work.store(params.out, params.partials, acc_o, i, is_empty ? 0 : 1 / row_sum[i]);
      }
    }
  }
};

}  // namespace

void run(const ForwardParams& params, const kernel::CpuContext& /*context*/) {
  run_pass<ForwardMainloop>(params);
}

}  // namespace offgrid::attention
