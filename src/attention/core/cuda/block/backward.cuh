// The two backward main loops. With * for the product of elements, and Z for dropout's factors:
//
//   S  = scale Q K^T         dP = (dO V^T) * Z       dV = (P * Z)^T dO
//   P  = exp(S - lse)        dS = P * (dP - delta)   dQ = scale dS K
//                                                    dK = scale dS^T Q
//
// lse and delta = rowsum(O * dO) - dlse have a value for each query, from statistics.cu. dlse is
// the gradient of the lse that the op returns. The code holds S and lse times log2(e), so its exp
// is exp2.
//
// FlashAttention 2 (Dao, 2023) computes all three gradients in one loop, and adds up dQ with
// atomics. Here each loop computes S and dP for itself. That is seven products and not five, but
// every result has one owner, and so repeats bit for bit. pipeline.cuh says what a Pipeline does.
#pragma once

#include "attention/core/cuda/block/epilogue.cuh"

namespace offgrid::attention {

// dQ. A warp owns 16 queries, and keys and values stream past them.
template <class Pipeline>
__device__ __forceinline__ void mainloop(const DqParams& params, const WorkTile& work,
                                         Pipeline& pipeline) {
  using Gemm = typename Pipeline::Gemm;
  using Scores = AccTile<Pipeline::kStepTokens>;  // [queries, keys]

  // Of the lane's two queries.
  float lse[2];
  float delta[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = work.token_of_lane(half);
    const Statistics<float> saved = query < params.queries.length
                                        ? params.statistics_of<float>(work.sample, work.head)[query]
                                        : Statistics<float>{kInfinity, 0};
    lse[half] = saved.lse * kLog2OfE;
    delta[half] = saved.delta;
  }
  AccTile<Pipeline::kResultWidth> acc_dq{};

  const auto [q, dout] = pipeline.wait_for_resident().operands;
  for (; pipeline.has_step(); pipeline.release()) {
    const auto [tiles, k, v] = pipeline.acquire();
    const KeepMask keep_mask(params, work, tiles);
    Scores s;
    Scores dp;
    Gemm::nt(s, q, k);
    Gemm::nt(dp, dout, v);
    pipeline.prefetch();

    // S = scale Q K^T, and P = exp(S - lse)
    Gemm::template wait<1>(s);
    const float unit = modify_and_mask(s, params, work, tiles);
    const auto p =
        Scores::generate([&](AccIndex i) { return exp2_approx(s[i] * unit - lse[i.half()]); });

    // dP = (dO V^T) * Z, and dS = P * (dP - delta)
    Gemm::template wait<0>(dp);
    keep_mask.apply(dp);
    const auto ds = Scores::generate([&](AccIndex i) { return p[i] * (dp[i] - delta[i.half()]); });

    // dQ += dS K
    Gemm::nn(acc_dq, ds, k, work.first_feature);
    Gemm::template wait<0>(acc_dq);
  }
  store_gradient(acc_dq, params.score_mod.derivative<float>(), params.dq, params.head_dim,
                 params.queries, work, pipeline.finish());
}

// dK and dV. A warp owns 16 keys, and the queries of all heads in their group stream past them. It
// computes the transposes of S, P, dP and dS, which are the A operands that dK and dV need.
template <class Pipeline>
__device__ __forceinline__ void mainloop(const DkvParams& params, const WorkTile& work,
                                         Pipeline& pipeline) {
  using Gemm = typename Pipeline::Gemm;
  using Scores = AccTile<Pipeline::kStepTokens>;  // [keys, queries]

  AccTile<Pipeline::kResultWidth> acc_dk{};
  AccTile<Pipeline::kResultWidth> acc_dv{};

  const auto [k, v] = pipeline.wait_for_resident().operands;
  for (; pipeline.has_step(); pipeline.release()) {
    const auto [tiles, q, dout] = pipeline.acquire();
    const KeepMask keep_mask(params, work, tiles);
    Scores s_t;
    Scores dp_t;
    Gemm::nt(s_t, k, q);
    Gemm::nt(dp_t, v, dout);
    pipeline.prefetch();

    // S^T = scale K Q^T, and P^T = exp(S^T - lse)
    Gemm::template wait<1>(s_t);
    const float unit = modify_and_mask(s_t, params, work, tiles);
    auto p_t = Scores::generate(
        [&](AccIndex i) { return exp2_approx(s_t[i] * unit - pipeline.statistics(i).lse); });

    // dP^T = (V dO^T) * Z^T, and dS^T = P^T * (dP^T - delta)
    Gemm::template wait<0>(dp_t);
    keep_mask.apply(dp_t);
    const auto ds_t = Scores::generate(
        [&](AccIndex i) { return p_t[i] * (dp_t[i] - pipeline.statistics(i).delta); });

    // dK += dS^T Q. It goes first, since that frees the registers of dS.
    Gemm::nn(acc_dk, ds_t, q, work.first_feature);

    // dV += (P * Z)^T dO
    keep_mask.apply(p_t);
    Gemm::nn(acc_dv, p_t, dout, work.first_feature);
    Gemm::template wait<0>(acc_dk, acc_dv);
  }
  const auto staging = pipeline.finish();
  store_gradient(acc_dk, params.score_mod.derivative<float>(), params.dk, params.head_dim,
                 params.keys, work, staging);
  store_gradient(acc_dv, 1, params.dv, params.head_dim_v, params.keys, work, staging);
}

}  // namespace offgrid::attention
