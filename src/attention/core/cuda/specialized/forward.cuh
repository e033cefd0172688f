// The forward main loops of a consumer. With * for the product of elements, and Z for dropout's
// factors:
//
//   S = scale Q K^T      P = exp(S - row_max)      O += (P * Z) V
#pragma once

#include "attention/core/cuda/specialized/consumer.cuh"
#include "attention/core/cuda/specialized/schedule.cuh"

namespace offgrid::attention {

// From the running product Q K^T, after which kPending more were started, to P * Z in its place. It
// releases the step's keys, and calls `rescale` as OnlineSoftmax::step does.
template <int kPending, class Config, class Rescale>
__device__ __forceinline__ void exponentiate(AccTile<Config::kColumns>& s,
                                             const ForwardParams& params,
                                             const Consumer<Config>& consumer,
                                             typename Consumer<Config>::Stage stage, bool sees_all,
                                             OnlineSoftmax& softmax, const Rescale& rescale) {
  Config::Gemm::template wait<kPending>(s);
  const auto mask_and_release = [&] {
    if (!sees_all) {
      consumer.mask(stage).apply(s);
    }
    consumer.release(stage, 0);
  };
  if (consumer.is_plain()) {
    mask_and_release();
    s = softmax.step(s, params.score_mod.score(1.0F, kLog2OfE), rescale);
  } else {
    const auto pairs = consumer.pairs(stage);
    pairs.for_each_score(s, [&](AccIndex i, float score, float /*derivative*/) { s[i] = score; });
    mask_and_release();
    s = softmax.step(s, 1, rescale);
    const KeptPairs kept(pairs);
    s.for_each_index([&](AccIndex i) { s[i] *= kept.factor(i); });
  }
}

// O += P V. Four warpgroups have no registers for all of a rounded P beside S and O, and ptxas
// would answer by making every wgmma of the kernel wait for the one before. So they take it in
// parts.
template <class Config>
__device__ __forceinline__ void add_values(AccTile<Config::kHeadDim>& acc_o,
                                           const AccTile<Config::kColumns>& p,
                                           const typename Config::StreamedTile& v) {
  constexpr int kPart = Config::kRows == 4 * kWgmmaSize ? kTile : Config::kColumns;
#pragma unroll
  for (int first = 0; first < Config::kColumns; first += kPart) {
    const auto part = AccTile<kPart>::generate(
        [&](AccIndex i) { return p[{first / kMmaN + i.tile, i.element}]; });
    Config::Gemm::nn(acc_o, part, v.from(first), 0);
    Config::Gemm::template wait<0>(acc_o);
  }
}

// One thing follows the other.
template <class Config>
__device__ __forceinline__ void serial_loop(const ForwardParams& params, Consumer<Config>& consumer,
                                            OnlineSoftmax& softmax,
                                            AccTile<Config::kHeadDim>& acc_o) {
  for (bool is_last = false; !is_last;) {
    const auto stage = consumer.next_stage();
    const auto k = consumer.acquire(stage, 0);
    const StepFlags flags = consumer.flags(stage);
    is_last = flags.is_last;
    if (flags.sees_nothing) {
      consumer.release(stage, 0);
      consumer.acquire(stage, 1);
    } else {
      AccTile<Config::kColumns> s;
      consumer.order_gather();
      Config::Gemm::nt(s, consumer.resident(0), k);
      exponentiate<0>(s, params, consumer, stage, flags.sees_all, softmax,
                      [&](const float (&factors)[2]) { acc_o.scale_rows(factors); });
      const auto v = consumer.acquire(stage, 1);
      consumer.order_gather();
      add_values<Config>(acc_o, s, v);
    }
    consumer.release(stage, 1);
  }
  consumer.release_resident();
}

// As in FlashAttention 3 (Shah et al., 2024), a step's softmax runs while the tensor cores multiply
// the P of the step before with its V.
template <class Config>
__device__ __forceinline__ void overlapped_loop(const ForwardParams& params,
                                                Consumer<Config>& consumer, OnlineSoftmax& softmax,
                                                AccTile<Config::kHeadDim>& acc_o) {
  using Gemm = WgmmaGemm;
  using Rounded = RoundedTile<typename Config::Mma, Config::kColumns>;
  const auto q = consumer.resident(0);

  auto stage = consumer.next_stage();
  auto k = consumer.acquire(stage, 0);
  StepFlags flags = consumer.flags(stage);
  consumer.order_gather();
  AccTile<Config::kColumns> first;
  Gemm::nt(first, q, k);
  exponentiate<0>(first, params, consumer, stage, flags.sees_all, softmax,
                  [](const float (&)[2]) {});
  Rounded p(first);

  while (!flags.is_last) {
    const auto earlier = stage;
    stage = consumer.next_stage();
    k = consumer.acquire(stage, 0);
    flags = consumer.flags(stage);
    consumer.order_gather();

    AccTile<Config::kColumns> s;
    Gemm::nt(s, q, k);
    const auto v = consumer.acquire(earlier, 1);
    consumer.order_gather();
    Gemm::nn(acc_o, p, v, 0);

    float factors[2]{1, 1};
    bool rescales = false;
    exponentiate<1>(s, params, consumer, stage, flags.sees_all, softmax,
                    [&](const float (&needed)[2]) {
                      factors[0] = needed[0];
                      factors[1] = needed[1];
                      rescales = true;
                    });
    consumer.pin(s);

    Gemm::wait<0>(acc_o);
    fence_operands(p.steps);
    consumer.release(earlier, 1);
    if (rescales) {
      acc_o.scale_rows(factors);
    }
    p = Rounded(s);
  }
  consumer.release_resident();
  const auto v = consumer.acquire(stage, 1);
  consumer.order_gather();
  Gemm::nn(acc_o, p, v, 0);
  Gemm::wait<0>(acc_o);
  consumer.release(stage, 1);
}

template <class Config>
__device__ __forceinline__ void consume(const ForwardParams& params, const Schedule& /*schedule*/,
                                        Consumer<Config>& consumer) {
  for (; consumer.acquire_work(); consumer.end_work()) {
    const auto& work = consumer.work();
    const auto sink = [&](int half) {
      return work.piece == 0
                 ? params.score_mod.sink<float>(work.rows[consumer.row_of_lane(half)].head)
                 : -kInfinity;
    };
    OnlineSoftmax softmax({sink(0), sink(1)});
    AccTile<Config::kHeadDim> acc_o{};
    if (!work.has_steps) {
      consumer.release_resident();
    } else if constexpr (Config::kOverlaps) {
      overlapped_loop(params, consumer, softmax, acc_o);
    } else {
      serial_loop(params, consumer, softmax, acc_o);
    }
    softmax.finish(acc_o, [&](int half, float lse) {
      const int row = consumer.row_of_lane(half);
      if (const Token query = work.rows[row]; query.exists()) {
        *params.lse_of<float>(work.sample, query.head, query.index, work.partials[row]) = lse;
      }
    });
    consumer.store(acc_o, params.out, params.head_dim_v, params.partials);
  }
}

}  // namespace offgrid::attention
