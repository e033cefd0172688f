#include "sphere/cuda/tile_attention/launch.cuh"

namespace offgrid::sphere {
namespace {

template <class Visitor>
void visit_head_dtype(kernel::DType dtype, const Visitor& visitor) {
  kernel::visit_floating(dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      visitor(element);
    }
  });
}

}  // namespace

void run(const TileAttentionParams& params, const kernel::CudaContext& context) {
  visit_head_dtype(params.dtype,
                   [&](auto element) { tiled::launch_pass<decltype(element)>(params, context); });
}

void run(const TileAttentionQuestion& question, const kernel::CudaContext& /*context*/) {
  visit_head_dtype(question.params.dtype, [&](auto element) {
    tiled::visit_depth<TilePass::kKeys, decltype(element)>(question.params, [&](auto config) {
      constexpr int kBytes = sizeof(typename decltype(config)::Shared);
      *question.fits = kBytes <= kernel::cuda::device_limits().shared_bytes;
    });
  });
}

}  // namespace offgrid::sphere
