#include "attention/core/cuda/statistics.cuh"
#include "core/kernel/cuda/dependent_launch.cuh"

namespace offgrid::attention {

namespace {

template <class T>
__global__ void __launch_bounds__(kTileWarps* kWarpSize)
    attention_statistics(const __grid_constant__ StatisticsParams p) {
  release_next_kernel();
  if (const WarpTile place(p.heads, p.length); place.sample < p.batch) {
    write_statistics<T>(p, place);
  }
}

}  // namespace

void run(const StatisticsParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch(attention_statistics<decltype(element)>,
           blocks_for(params.batch * params.heads * tiles_in(params.length)),
           kTileWarps * kWarpSize, context, params);
  });
}

}  // namespace offgrid::attention
