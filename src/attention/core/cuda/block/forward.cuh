// The forward main loop, as in FlashAttention 2 (Dao, 2023). A warp owns 16 queries. Keys and
// values stream past them, and S and P live in registers alone. pipeline.cuh says what a Pipeline
// does.
#pragma once

#include "attention/core/cuda/block/epilogue.cuh"

namespace offgrid::attention {

template <class Pipeline>
__device__ __forceinline__ void mainloop(const ForwardParams& params, const WorkTile& work,
                                         Pipeline& pipeline) {
  using Gemm = typename Pipeline::Gemm;
  using Scores = AccTile<Pipeline::kStepTokens>;  // [queries, keys]

  const auto* initial_lse = static_cast<const float*>(params.initial.lse);
  const float prior =
      initial_lse != nullptr ? initial_lse[work.tile_index(params.queries)] : -kInfinity;
  OnlineSoftmax softmax({prior, prior});
  AccTile<Pipeline::kResultWidth> acc_o{};
  add_row_of_tile<typename Pipeline::StagingTile>(acc_o, params.initial.out, params.head_dim_v,
                                                  params.queries, work);

  const auto [q] = pipeline.wait_for_resident().operands;
  for (; pipeline.has_step(); pipeline.release()) {
    const auto [tiles, k, v] = pipeline.acquire();
    const KeepMask keep_mask(params, work, tiles);

    // S = scale Q K^T
    Scores s;
    Gemm::nt(s, q, k);
    pipeline.prefetch();
    Gemm::template wait<0>(s);
    const float unit = modify_and_mask(s, params, work, tiles);

    // P = exp(S - row_max)
    Scores p = softmax.step(s, unit, [&](const float (&factors)[2]) { acc_o.scale_rows(factors); });

    // O += (P * Z) V, where Z is dropout's factor for each pair
    keep_mask.apply(p);
    Gemm::nn(acc_o, p, v, work.first_feature);
    Gemm::template wait<0>(acc_o);
  }
  store_output(acc_o, softmax, params, work, pipeline.finish());
}

}  // namespace offgrid::attention
