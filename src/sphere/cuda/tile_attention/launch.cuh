// Chooses the kernel for a pass and a depth. Each dtype has a file, so that they compile apart.
#pragma once

#include "sphere/cuda/tile_attention/passes.cuh"

namespace offgrid::sphere::tiled {

template <class T>
using MmaFor = std::conditional_t<kernel::kIsHalfWidth<T>, kernel::cuda::MmaHalf<T>,
                                  kernel::cuda::MmaTf32</*kExact=*/true>>;

// Calls visitor(Config{}) for the narrowest kernel that holds both depths, if there is one.
template <TilePass kPass, class T, int kDim = 32, class Visitor>
void visit_depth(const TileAttentionParams& params, const Visitor& visitor) {
  if (kernel::max(params.depths[0], params.depths[1]) <= kDim) {
    visitor(Config<kPass, MmaFor<T>, kDim>{});
  } else if constexpr (kDim * sizeof(T) < 512) {
    visit_depth<kPass, T, 2 * kDim>(params, visitor);
  }
}

template <class T>
void launch_pass(const TileAttentionParams& params, const kernel::CudaContext& context) {
  const auto launch = [&](auto config) {
    using Config = decltype(config);
    kernel::cuda::launch(tile_attention<Config>,
                         params.tiles.band_count * params.batch * tiles_in_band(params.tiles) *
                             params.heads * Config::kSlices,
                         {kTileThreads, sizeof(typename Config::Shared)}, context, params);
  };
  if (params.pass == TilePass::kForward) {
    visit_depth<TilePass::kForward, T>(params, launch);
  } else if (params.pass == TilePass::kQueries) {
    visit_depth<TilePass::kQueries, T>(params, launch);
  } else {
    visit_depth<TilePass::kKeys, T>(params, launch);
  }
}

extern template void launch_pass<kernel::Half>(const TileAttentionParams&,
                                               const kernel::CudaContext&);
extern template void launch_pass<kernel::BFloat16>(const TileAttentionParams&,
                                                   const kernel::CudaContext&);

}  // namespace offgrid::sphere::tiled
