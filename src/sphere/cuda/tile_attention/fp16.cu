#include "sphere/cuda/tile_attention/launch.cuh"

namespace offgrid::sphere::tiled {

template void launch_pass<kernel::Half>(const TileAttentionParams&, const kernel::CudaContext&);

}  // namespace offgrid::sphere::tiled
