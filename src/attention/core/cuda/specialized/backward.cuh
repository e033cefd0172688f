// The two backward main loops of a consumer. block/backward.cuh gives their mathematics. Where
// scores are capped, dQ and dK take dS times the cap's derivative, and the bias's gradient takes dS
// itself.
//
// A warpgroup waits for its own products, and the other warpgroup's fill the gaps.
#pragma once

#include "attention/core/cuda/specialized/consumer.cuh"
#include "attention/core/cuda/specialized/schedule.cuh"

namespace offgrid::attention {

// From the running products Q K^T and dO V^T, or their transposes, to P * Z and dS in their places.
// statistics_of(index) gives a pair's lse, in base 2, and delta.
template <class Config, class StatisticsOf>
__device__ __forceinline__ void differentiate(AccTile<Config::kColumns>& s,
                                              AccTile<Config::kColumns>& dp,
                                              const typename Config::Params& params,
                                              const Consumer<Config>& consumer,
                                              typename Consumer<Config>::Stage stage, bool sees_all,
                                              const StatisticsOf& statistics_of) {
  using Gemm = typename Config::Gemm;
  if (consumer.is_plain()) {
    // P = exp(scale S - lse)
    Gemm::template wait<1>(s);
    const float unit = params.score_mod.score(1.0F, kLog2OfE);
    const auto exponent = [&](AccIndex i) { return s[i] * unit - statistics_of(i).lse; };
    if (sees_all) {
      s.for_each_index([&](AccIndex i) { s[i] = exp2_approx(exponent(i)); });
    } else {
      consumer.mask(stage).exponentiate(s, exponent);
    }

    // dS = P * (dP - delta)
    Gemm::template wait<0>(dp);
    s.for_each_index([&](AccIndex i) { dp[i] = s[i] * (dp[i] - statistics_of(i).delta); });
    return;
  }
  const auto pairs = consumer.pairs(stage);
  const KeptPairs kept(pairs);
  const auto mask = consumer.mask(stage, sees_all);
  Gemm::template wait<0>(s, dp);
  float row_sums[2]{};  // of dS
  pairs.for_each_score(s, [&](AccIndex i, float score, float cap_derivative) {
    const Statistics<float> saved = statistics_of(i);
    const float p = mask.counts(i) ? exp2_approx(score - saved.lse) : 0;
    const float ds = p * (dp[i] * kept.factor(i) - saved.delta);
    row_sums[i.half()] += ds;
    s[i] = p * kept.factor(i);
    dp[i] = ds * cap_derivative;
  });
  if constexpr (Config::Role::kTransposed) {
    if (params.key_bias_gradient != nullptr && consumer.work().first_feature == 0) {
      float* of_head =
          static_cast<float*>(params.key_bias_gradient) +
          params.queries.head_index(pairs.sample, pairs.first_column.head) * params.keys.length;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Only this lane ever adds there, so the order is fixed.
        const float sum = warp_sum<1, 4>(row_sums[half]);
        if (thread_in_group() == 0 && pairs.rows[half].exists()) {
          atomicAdd(of_head + pairs.rows[half].index, sum);
        }
      }
    }
  }
}

// Calls body(stage, sees_all, operand 0, operand 1) for each step in which the warp's rows see
// something.
template <class Config, class Body>
__device__ __forceinline__ void for_each_step(Consumer<Config>& consumer, const Body& body) {
  for (bool is_last = !consumer.work().has_steps; !is_last;) {
    const auto stage = consumer.next_stage();
    const auto operand_0 = consumer.acquire(stage, 0);
    const auto operand_1 = consumer.acquire(stage, 1);
    const StepFlags flags = consumer.flags(stage);
    is_last = flags.is_last;
    if (!flags.sees_nothing) {
      consumer.order_gather();
      body(stage, flags.sees_all, operand_0, operand_1);
    }
    consumer.release(stage, 0);
    consumer.release(stage, 1);
  }
  consumer.release_resident();
}

// dQ. The rows are queries, and keys and values stream past them.
template <class Config>
__device__ __forceinline__ void consume(const DqParams& params, const Schedule& /*schedule*/,
                                        Consumer<Config>& consumer) {
  using Gemm = typename Config::Gemm;
  for (; consumer.acquire_work(); consumer.end_work()) {
    Statistics<float> saved[]{consumer.row_statistics(0), consumer.row_statistics(1)};
    saved[0].lse *= kLog2OfE;
    saved[1].lse *= kLog2OfE;
    const auto q = consumer.resident(0);
    const auto dout = consumer.resident(1);
    AccTile<Config::kResultWidth> acc_dq{};
    for_each_step(consumer, [&](auto stage, bool sees_all, const auto& k, const auto& v) {
      AccTile<Config::kColumns> s;
      AccTile<Config::kColumns> dp;
      Gemm::nt(s, q, k);
      Gemm::nt(dp, dout, v);
      differentiate(s, dp, params, consumer, stage, sees_all,
                    [&](AccIndex i) { return saved[i.half()]; });

      // dQ += dS K
      Gemm::nn(acc_dq, dp, k, 0);
      Gemm::template wait<0>(acc_dq);
    });
    const auto scale = params.score_mod.derivative<float>();
    acc_dq.scale_rows({scale, scale});
    consumer.store(acc_dq, params.dq.tokens, params.head_dim, params.partials);
  }
}

// To the piece's slot, in which dK is `result` 0 and dV is 1.
template <class Config>
__device__ __forceinline__ void store_piece(const AccTile<Config::kResultWidth>& acc, float factor,
                                            const Schedule& schedule,
                                            const Consumer<Config>& consumer, int result) {
  const int64_t row =
      int64_t{consumer.work().slot} * schedule.tiling.rows + consumer.row_of_lane(0);
  float* sums =
      keep_in_register(schedule.key_pieces.sums + (2 * row + result) * Config::kHeadDim +
                       consumer.work().first_feature + Config::StagingTile::result_column({0, 0}));
  acc.for_each_index([&](AccIndex i) {
    const int column =
        Config::StagingTile::result_column(i) - Config::StagingTile::result_column({0, 0});
    // A lane's second row is 8 further on, and each row has two results.
    sums[i.half() * 16 * Config::kHeadDim + column] = acc[i] * factor;
  });
}

// dK and dV. The rows are keys, and the queries of all heads in their group stream past them. It
// computes the transposes of S, P, dP and dS, which are the A operands that dK and dV need.
template <class Config>
__device__ __forceinline__ void consume(const DkvParams& params, const Schedule& schedule,
                                        Consumer<Config>& consumer) {
  using Gemm = typename Config::Gemm;
  for (; consumer.acquire_work(); consumer.end_work()) {
    const auto k = consumer.resident(0);
    const auto v = consumer.resident(1);
    const int first_feature = Config::kSlices > 1 ? consumer.work().first_feature : 0;
    AccTile<Config::kResultWidth> acc_dk{};
    AccTile<Config::kResultWidth> acc_dv{};
    for_each_step(consumer, [&](auto stage, bool sees_all, const auto& q, const auto& dout) {
      AccTile<Config::kColumns> s_t;
      AccTile<Config::kColumns> dp_t;
      Gemm::nt(s_t, k, q);
      Gemm::nt(dp_t, v, dout);
      differentiate(s_t, dp_t, params, consumer, stage, sees_all,
                    [&](AccIndex i) { return of_column(consumer.step(stage).statistics, i); });

      // dK += dS^T Q, and dV += (P * Z)^T dO
      Gemm::nn(acc_dk, dp_t, q, first_feature);
      Gemm::nn(acc_dv, s_t, dout, first_feature);
      Gemm::template wait<0>(acc_dk, acc_dv);
    });
    const auto scale = params.score_mod.derivative<float>();
    if (consumer.work().slot >= 0) {
      store_piece(acc_dk, scale, schedule, consumer, 0);
      store_piece(acc_dv, 1, schedule, consumer, 1);
    } else {
      acc_dk.scale_rows({scale, scale});
      consumer.store(acc_dk, params.dk.tokens, params.head_dim);
      consumer.store(acc_dv, params.dv.tokens, params.head_dim_v);
    }
  }
}

}  // namespace offgrid::attention
