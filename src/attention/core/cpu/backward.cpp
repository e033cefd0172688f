// The two backward main loops on the CPU, with the mathematics of cuda/backward.cuh.
#include <array>

#include "attention/core/cpu/work_tile.h"

namespace offgrid::attention {

namespace {

using namespace cpu;

// Of the queries of one tile.
template <class A>
struct TileStatistics {
  std::array<A, kTile> lse{};
  std::array<A, kTile> delta{};

  TileStatistics(const Statistics<A>* first, int count) {
    for (int i = 0; i < count; ++i) {
      lse[i] = first[i].lse;
      delta[i] = first[i].delta;
    }
  }
};

template <class T>
struct DqMainloop {
  using A = kernel::Accumulator<T>;

  const DqParams& params;
  Panel<A> q{params.head_dim};
  Panel<A> dout{params.head_dim_v};
  StreamedRows<A> k{params.head_dim};
  StreamedRows<A> v{params.head_dim_v};
  Panel<A> s{kTile};
  Panel<A> dp{kTile};
  Panel<A> ds{kTile};
  Panel<A> acc_dq{params.head_dim};

  void run(WorkTile<T, DqParams>& work) {
    work.load_resident(params.q, q);
    work.load_resident(params.dout, dout);
    const TileStatistics<A> saved(
        params.statistics_of<A>(work.sample, work.head) + work.first_token, work.tokens(params));
    acc_dq.clear();
    work.for_each_streamed([&] {
      work.load_streamed(params.k, k);
      work.load_streamed(params.v, v);
      gemm_nt(s, q, k);
      gemm_nt(dp, dout, v);
      work.modify_and_mask(s);
      for (int j = 0; j < kTile; ++j) {
        each_vector<A>([&](int i) {
          const Pack<A> p = Simd<A>::exp_nonpositive(get(s.row(j) + i) - get(&saved.lse[i]));
          put(ds.row(j) + i, p * (work.dropped(get(dp.row(j) + i), j, i) - get(&saved.delta[i])));
        });
      }
      gemm_nn(acc_dq, ds, k);
    });
    work.store(params.dq, acc_dq, params.score_mod.derivative<A>());
  }
};

template <class T>
struct DkvMainloop {
  using A = kernel::Accumulator<T>;

  const DkvParams& params;
  Panel<A> k{params.head_dim};
  Panel<A> v{params.head_dim_v};
  StreamedRows<A> q{params.head_dim};
  StreamedRows<A> dout{params.head_dim_v};
  Panel<A> s_t{kTile};
  Panel<A> p_t{kTile};
  Panel<A> dp_t{kTile};
  Panel<A> ds_t{kTile};
  Panel<A> acc_dk{params.head_dim};
  Panel<A> acc_dv{params.head_dim_v};

  void run(WorkTile<T, DkvParams>& work) {
    work.load_resident(params.k, k);
    work.load_resident(params.v, v);
    acc_dk.clear();
    acc_dv.clear();
    work.for_each_streamed([&] {
      work.load_streamed(params.q, q);
      work.load_streamed(params.dout, dout);
      const TileStatistics<A> saved(
          params.statistics_of<A>(work.sample, work.query_head) + work.first_streamed,
          work.tokens(params));
      gemm_nt(s_t, k, q);
      gemm_nt(dp_t, v, dout);
      work.modify_and_mask(s_t);
      for (int j = 0; j < kTile; ++j) {
        const Pack<A> lse = Simd<A>::splat(saved.lse[j]);
        const Pack<A> delta = Simd<A>::splat(saved.delta[j]);
        each_vector<A>([&](int i) {
          const Pack<A> p = Simd<A>::exp_nonpositive(get(s_t.row(j) + i) - lse);
          put(ds_t.row(j) + i, p * (work.dropped(get(dp_t.row(j) + i), j, i) - delta));
          put(p_t.row(j) + i, work.dropped(p, j, i));
        });
      }
      gemm_nn(acc_dk, ds_t, q);
      gemm_nn(acc_dv, p_t, dout);
    });
    work.store(params.dk, acc_dk, params.score_mod.derivative<A>());
    work.store(params.dv, acc_dv, 1);
  }
};

}  // namespace

void run(const DqParams& params, const kernel::CpuContext& /*context*/) {
  run_pass<DqMainloop>(params);
}

void run(const DkvParams& params, const kernel::CpuContext& /*context*/) {
  run_pass<DkvMainloop>(params);
}

}  // namespace offgrid::attention
