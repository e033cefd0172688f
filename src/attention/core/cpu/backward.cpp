// The two backward main loops on the CPU, with the mathematics of cuda/block/backward.cuh.
#include <array>

#include "attention/core/cpu/work_tile.h"

namespace offgrid::attention {

namespace {

using namespace cpu;

template <class T>
struct DqMainloop {
  using A = kernel::Accumulator<T>;

  const DqParams& params;
  WorkTile<T, DqParams>& work;
  Panel<A> q{params.head_dim};
  Panel<A> dout{params.head_dim_v};
  StreamedRows<A> k{params.head_dim};
  StreamedRows<A> v{params.head_dim_v};
  Panel<A> s{kTile};
  Panel<A> dp{kTile};
  Panel<A> ds{kTile};
  Panel<A> acc_dq{params.head_dim};
  std::array<A, kTile> lse{};
  std::array<A, kTile> delta{};

  void prologue() {
    work.load_resident(params.q, q);
    work.load_resident(params.dout, dout);
    work.load_statistics(work.rows->tokens, lse, delta);
    acc_dq.clear();
  }

  void step() {
    work.load_streamed(params.k, k);
    work.load_streamed(params.v, v);
    gemm_nt(s, q, k);
    gemm_nt(dp, dout, v);
    work.modify_and_mask(s);
    for (int j = 0; j < kTile; ++j) {
      each_vector<A>([&](int i) {
        const Pack<A> p = Simd<A>::exp_nonpositive(get(s.row(j) + i) - get(&lse[i]));
        const Pack<A> gradient = p * (work.dropped(get(dp.row(j) + i), j, i) - get(&delta[i]));
        put(ds.row(j) + i, work.before_cap(gradient, j, i));
      });
    }
    gemm_nn(acc_dq, ds, k);
  }

  void epilogue() const {
    work.store(params.dq, params.partials, acc_dq, params.score_mod.derivative<A>());
  }
};

template <class T>
struct DkvMainloop {
  using A = kernel::Accumulator<T>;

  const DkvParams& params;
  WorkTile<T, DkvParams>& work;
  Panel<A> k{params.head_dim};
  Panel<A> v{params.head_dim_v};
  StreamedRows<A> q{params.head_dim};
  StreamedRows<A> dout{params.head_dim_v};
  Panel<A> s_t{kTile};  // and then its gradient
  Panel<A> p_t{kTile};
  Panel<A> dp_t{kTile};
  Panel<A> ds_t{kTile};
  Panel<A> acc_dk{params.head_dim};
  Panel<A> acc_dv{params.head_dim_v};
  std::array<A, kTile> lse{};
  std::array<A, kTile> delta{};

  void prologue() {
    work.load_resident(params.k, k);
    work.load_resident(params.v, v);
    acc_dk.clear();
    acc_dv.clear();
  }

  void step() {
    work.load_streamed(params.q, q);
    work.load_streamed(params.dout, dout);
    work.load_statistics(work.step->tokens, lse, delta);
    gemm_nt(s_t, k, q);
    gemm_nt(dp_t, v, dout);
    work.modify_and_mask(s_t);
    for (int j = 0; j < kTile; ++j) {
      each_vector<A>([&](int i) {
        const Pack<A> p = Simd<A>::exp_nonpositive(get(s_t.row(j) + i) - lse[j]);
        const Pack<A> gradient = p * (work.dropped(get(dp_t.row(j) + i), j, i) - delta[j]);
        put(s_t.row(j) + i, gradient);
        put(ds_t.row(j) + i, work.before_cap(gradient, j, i));
        put(p_t.row(j) + i, work.dropped(p, j, i));
      });
    }
    if (auto* bias_gradient = static_cast<A*>(params.key_bias_gradient); bias_gradient != nullptr) {
      work.each_visible_pair([&](int j, int i, Token query, Token key) {
        bias_gradient[params.queries.head_index(work.rows->sample, query.head) *
                          params.keys.length +
                      key.index] += s_t.row(j)[i];
      });
    }
    gemm_nn(acc_dk, ds_t, q);
    gemm_nn(acc_dv, p_t, dout);
  }

  void epilogue() const {
    work.store(params.dk, {}, acc_dk, params.score_mod.derivative<A>());
    work.store(params.dv, {}, acc_dv, 1);
  }
};

}  // namespace

void run(const DqParams& params, const kernel::CpuContext& /*context*/) {
  run_pass<DqMainloop>(params);
}

void run(const DkvParams& params, const kernel::CpuContext& /*context*/) {
  run_pass<DkvMainloop>(params);
}

void run(const QueryHullParams& params, const kernel::CpuContext& /*context*/) {
  for (int sample = 0; sample < params.batch; ++sample) {
    Interval* hulls = params.hulls + sample * tiles_in(params.keys);
    for (int query = 0; query < params.queries; ++query) {
      const Interval keys = params.mask.range_of(sample, query, params.keys);
      for (int tile = keys.begin / kTile; !keys.is_empty() && tile < tiles_in(keys.end); ++tile) {
        hulls[tile] = {.begin = std::min(hulls[tile].begin, query), .end = query + 1};
      }
    }
  }
}

}  // namespace offgrid::attention
