// The fold about the equator for spectra from libtorch's FFT, as a transpose through shared memory.
//
// A block owns 32 orders of a row and of its mirror image, in 16 planes. Its lanes lie along the
// orders on the side of the spectra, and across the planes on that of the halves.
#include "core/kernel/cuda/launch.cuh"
#include "sphere/harmonics/cuda_kernels.h"

namespace offgrid::sphere {
namespace {

constexpr int kOrders = 32;
constexpr int kPlanes = 16;
constexpr int kThreads = 128;
constexpr int kItems = kOrders * kPlanes / kThreads;

// The two values that an order of a plane has on one side. One that it lacks lies at -1.
struct PairPlace {
  int order;  // within the tile, like the plane
  int plane;
  int64_t first;
  int64_t second;
};

template <bool kUnfolds>
__global__ void __launch_bounds__(kThreads)
    fold_spectra(const __grid_constant__ FoldParams p, unsigned order_tiles, unsigned plane_tiles) {
  __shared__ float2 tiles[2][kPlanes][kOrders + 1];
  const auto first_order = static_cast<int>(blockIdx.x % order_tiles * kOrders);
  const int64_t first_plane = int64_t{blockIdx.x / order_tiles % plane_tiles} * kPlanes;
  const auto row = static_cast<int>(blockIdx.x / order_tiles / plane_tiles);
  const int mirror = p.nlat - 1 - row;
  const bool has_mirror = row < p.nlat - p.rows;
  const int frequencies = p.nlon / 2 + 1;
  const auto place_of = [&](bool in_spectra, int i) {
    const int item = i * kThreads + kernel::cuda::thread_in_block();
    PairPlace place{in_spectra ? item % kOrders : item / kPlanes,
                    in_spectra ? item / kOrders : item % kPlanes, -1, -1};
    const int m = first_order + place.order;
    const int64_t plane = first_plane + place.plane;
    if (plane >= p.planes || m >= (in_spectra && kUnfolds ? frequencies : p.orders)) {
      return place;
    }
    if (in_spectra) {
      place.first = (plane * p.nlat + row) * frequencies + m;
      place.second = has_mirror ? (plane * p.nlat + mirror) * frequencies + m : -1;
    } else {
      place.first = (int64_t{row} * p.orders + m) * 2 * p.plane_pitch + plane;
      place.second = place.first + p.plane_pitch;
    }
    return place;
  };
  const auto* in = reinterpret_cast<const float2*>(p.in);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const PairPlace from = place_of(!kUnfolds, i);
    tiles[0][from.plane][from.order] = from.first < 0 ? float2{} : __ldg(in + from.first);
    tiles[1][from.plane][from.order] = from.second < 0 ? float2{} : __ldg(in + from.second);
  }
  const float2 by_row{p.by_row[row], has_mirror ? p.mirror_sign * p.by_row[mirror] : 0};
  __syncthreads();
  auto* out = reinterpret_cast<float2*>(p.out);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const PairPlace to = place_of(kUnfolds, i);
    const int m = first_order + to.order;
    const float by_order = m < p.orders ? __ldg(p.by_order + m) : 0;
    const float north = by_row.x * by_order;
    const float south = by_row.y * by_order;
    const float2 a = tiles[0][to.plane][to.order];
    const float2 b = tiles[1][to.plane][to.order];
    // cuFFT is free to use the imaginary parts that a real field cannot have.
    const bool is_real = kUnfolds && (m == 0 || 2 * m == p.nlon);
    const auto store = [&](int64_t at, float of_a, float of_b) {
      if (at >= 0) {
        out[at] = {of_a * a.x + of_b * b.x, is_real ? 0 : of_a * a.y + of_b * b.y};
      }
    };
    store(to.first, north, kUnfolds ? north : south);
    store(to.second, kUnfolds ? south : north, -south);
  }
}

}  // namespace

void run(const FoldParams& params, const kernel::CudaContext& context) {
  const int64_t order_tiles =
      kernel::ceil_div(params.synthesises ? params.nlon / 2 + 1 : params.orders, kOrders);
  const auto plane_tiles = kernel::ceil_div<int64_t>(params.planes, kPlanes);
  kernel::cuda::launch(params.synthesises ? fold_spectra<true> : fold_spectra<false>,
                       order_tiles * plane_tiles * params.rows, kThreads, context, params,
                       static_cast<unsigned>(order_tiles), static_cast<unsigned>(plane_tiles));
}

}  // namespace offgrid::sphere
