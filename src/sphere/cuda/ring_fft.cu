// The FFT along the rings, with the fold about the equator and the change of layout.
//
// A row and its mirror image are the real and imaginary parts of one complex ring. A block owns
// such rings of up to 8 planes, and transforms them in place in shared memory: by decimation in
// frequency, or for a synthesis by the transpose of that. A thread owns one butterfly at a time.
// The outermost pass reads or writes the fields, with its lanes along the ring. Everywhere else the
// lanes lie across the planes, as the halves do, and so share their twiddle factors.
#include <type_traits>

#include "core/kernel/cuda/launch.cuh"
#include "sphere/cuda/small_dft.cuh"
#include "sphere/cuda/walk.cuh"
#include "sphere/harmonics/cuda_kernels.h"

namespace offgrid::sphere {
namespace {

using kernel::cuda::thread_in_block;

constexpr int kMostThreads = 384;  // more would leave too few registers

struct RingTile {
  int plane_bits;  // a block has 2^plane_bits planes
  int pitch;       // between their rings in shared memory
  int64_t across;  // blocks to a row
};

template <class Visitor>
__device__ __forceinline__ void visit_radix(int radix, const Visitor& visitor) {
  const auto among = [&](auto... sizes) {
    return ((radix == sizes.value && (visitor(sizes), true)) || ...);
  };
  using std::integral_constant;
  among(integral_constant<int, 10>{}, integral_constant<int, 12>{}, integral_constant<int, 8>{},
        integral_constant<int, 9>{}, integral_constant<int, 6>{}, integral_constant<int, 5>{},
        integral_constant<int, 4>{}, integral_constant<int, 3>{}, integral_constant<int, 2>{},
        integral_constant<int, 7>{});
}

template <int kRadix>
__device__ __forceinline__ void read_ring(float2 (&values)[kRadix], const float2* ring, int span) {
#pragma unroll
  for (int q = 0; q < kRadix; ++q) {
    values[q] = ring[q * span];
  }
}

template <int kRadix>
__device__ __forceinline__ void write_ring(const float2 (&values)[kRadix], float2* ring, int span) {
#pragma unroll
  for (int q = 0; q < kRadix; ++q) {
    ring[q * span] = values[q];
  }
}

// The DFT matrix is symmetric, so the transposed passes in reverse order give a DFT too. A
// synthesis is the conjugate of that of the conjugate.
template <bool kSynthesises>
class Rings {
 public:
  __device__ __forceinline__ Rings(const RingFftParams& p, const RingTile& tile)
      : p_(p),
        tile_(tile),
        row_(static_cast<int>(blockIdx.x / static_cast<unsigned>(tile.across))),
        first_plane_((blockIdx.x - row_ * tile.across) << tile.plane_bits),
        planes_(static_cast<int>(kernel::min<int64_t>(p.planes - first_plane_, width()))),
        has_mirror_(row_ < p.nlat - p.rows) {}

  template <int kRadix>
  __device__ __forceinline__ void outer_pass() const {
    const FftPass& pass = p_.passes[0];
    const int span = pass.span.value;
    const int64_t to_mirror = has_mirror_ ? int64_t{p_.nlat - 1 - 2 * row_} * p_.nlon : 0;
    for (int item = thread_in_block(); item < planes_ * span; item += threads()) {
      const int plane = pass.span.quotient(item);
      const int j = item - plane * span;
      const int64_t cell = ((first_plane_ + plane) * p_.nlat + row_) * p_.nlon + j;
      float2 values[kRadix];
      if constexpr (kSynthesises) {
        read_ring(values, ring_of(plane) + j, span);
        butterfly(values, pass, j);
        Walk north(p_.out + cell, span);
        Walk south(p_.out + cell + to_mirror, span);
#pragma unroll
        for (const float2 value : values) {
          __stcs(north.next(), value.x);
          kernel::cuda::store_if(has_mirror_, south.next(), -value.y);
        }
      } else {
        // A row without an image reads itself, and row_factors() then leaves that out.
        Walk north(p_.in + cell, span);
        Walk south(p_.in + cell + to_mirror, span);
#pragma unroll
        for (float2& value : values) {
          value = {__ldg(north.next()), __ldg(south.next())};
        }
        butterfly(values, pass, j);
        write_ring(values, ring_of(plane) + j, span);
      }
    }
  }

  template <int kRadix>
  __device__ __forceinline__ void inner_pass(const FftPass& pass) const {
    const int span = pass.span.value;
    const int count = own_plane() < planes_ ? p_.nlon / kRadix : 0;
    for (int item = first_item(); item < count; item += item_step()) {
      const int stretch = pass.span.quotient(item);
      const int j = item - stretch * span;
      float2* const ring = ring_of(own_plane()) + (stretch * kRadix * span + j);
      float2 values[kRadix];
      read_ring(values, ring, span);
      butterfly(values, pass, j);
      write_ring(values, ring, span);
    }
  }

  // The two rows' spectra are the parts of the ring's that are even and odd under conjugation.
  __device__ __forceinline__ void fold() const {
    const float2 factors = row_factors() * 0.5F;
    const float2* const ring = ring_of(own_plane());
    Walk halves(reinterpret_cast<float2*>(p_.out) + first_half(), 2 * item_step() * p_.plane_pitch);
    const int count = own_plane() < planes_ ? p_.orders : 0;
#pragma unroll 4
    for (int m = first_item(); m < count; m += item_step()) {
      const int2 places = __ldg(reinterpret_cast<const int2*>(p_.places) + m);
      const float by_order = __ldg(p_.by_order + m);
      const float2 a = ring[places.x];
      const float2 b = ring[places.y];
      const float2 north = float2{a.x + b.x, a.y - b.y} * (factors.x * by_order);
      const float2 south = float2{a.y + b.y, b.x - a.x} * (factors.y * by_order);
      float2* const even = halves.next();
      __stwb(even, north + south);
      __stwb(even + p_.plane_pitch, north - south);
    }
  }

  __device__ __forceinline__ void unfold() const {
    constexpr int kInFlight = 6;
    const float2 factors = row_factors();
    Walk halves(reinterpret_cast<const float2*>(p_.in) + first_half(),
                2 * item_step() * p_.plane_pitch);
    const int count = own_plane() < planes_ ? p_.nlon / 2 + 1 : 0;
    for (int first = first_item(); first < count; first += kInFlight * item_step()) {
      float2 even[kInFlight]{};
      float2 odd[kInFlight]{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (const float2* const pair = halves.next(); first + i * item_step() < p_.orders) {
          even[i] = __ldg(pair);
          odd[i] = __ldg(pair + p_.plane_pitch);
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (const int m = first + i * item_step(); m < count) {
          const float by_order = m < p_.orders ? __ldg(p_.by_order + m) : 0;
          place(m, (even[i] + odd[i]) * (factors.x * by_order),
                (even[i] - odd[i]) * (factors.y * by_order));
        }
      }
    }
  }

 private:
  static __device__ __forceinline__ int threads() { return static_cast<int>(blockDim.x); }
  [[nodiscard]] __device__ __forceinline__ int width() const { return 1 << tile_.plane_bits; }
  [[nodiscard]] __device__ __forceinline__ int own_plane() const {
    return thread_in_block() & (width() - 1);
  }
  [[nodiscard]] __device__ __forceinline__ int first_item() const {
    return thread_in_block() >> tile_.plane_bits;
  }
  [[nodiscard]] __device__ __forceinline__ int item_step() const {
    return threads() >> tile_.plane_bits;
  }
  [[nodiscard]] __device__ __forceinline__ float2* ring_of(int plane) const {
    return kernel::cuda::dynamic_shared<float2>() + plane * tile_.pitch;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t first_half() const {
    return (int64_t{row_} * p_.orders + first_item()) * 2 * p_.plane_pitch + first_plane_ +
           own_plane();
  }
  [[nodiscard]] __device__ __forceinline__ float2 row_factors() const {
    return {p_.by_row[row_], has_mirror_ ? p_.mirror_sign * p_.by_row[p_.nlat - 1 - row_] : 0};
  }

  template <int kRadix>
  __device__ __forceinline__ void butterfly(float2 (&values)[kRadix], const FftPass& pass,
                                            int j) const {
    if constexpr (!kSynthesises) {
      dft(values);
    }
    if (const int span = pass.span.value; span > 1) {
      const float2* const twiddles =
          reinterpret_cast<const float2*>(p_.twiddles) + (pass.first_twiddle + j);
#pragma unroll
      for (int q = 1; q < kRadix; ++q) {
        values[q] = values[q] * __ldg(twiddles + (q - 1) * span);
      }
    }
    if constexpr (kSynthesises) {
      dft(values);
    }
  }

  // The conjugate of north + i south, at the frequencies m and -m. Where those are the same, a real
  // field has no imaginary part.
  __device__ __forceinline__ void place(int m, float2 north, float2 south) const {
    const int2 places = __ldg(reinterpret_cast<const int2*>(p_.places) + m);
    if (places.x == places.y) {
      north.y = south.y = 0;
    }
    float2* const ring = ring_of(own_plane());
    ring[places.x] = {north.x - south.y, -north.y - south.x};
    ring[places.y] = {north.x + south.y, north.y - south.x};
  }

  const RingFftParams& p_;
  const RingTile& tile_;
  int row_;
  int64_t first_plane_;
  int planes_;
  bool has_mirror_;
};

template <bool kSynthesises>
__global__ void __launch_bounds__(kMostThreads, 2)
    ring_fft(const __grid_constant__ RingFftParams p, const __grid_constant__ RingTile tile) {
  const Rings<kSynthesises> rings(p, tile);
  const auto outer_pass = [&] {
    visit_radix(p.passes[0].radix,
                [&](auto radix) { rings.template outer_pass<decltype(radix)::value>(); });
  };
  if constexpr (kSynthesises) {
    rings.unfold();
  } else {
    outer_pass();
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 1; i < p.pass_count; ++i) {
    const FftPass& pass = p.passes[kSynthesises ? p.pass_count - i : i];
    visit_radix(pass.radix,
                [&](auto radix) { rings.template inner_pass<decltype(radix)::value>(pass); });
    __syncthreads();
  }
  if constexpr (kSynthesises) {
    outer_pass();
  } else {
    rings.fold();
  }
}

}  // namespace

void run(const RingFftParams& params, const kernel::CudaContext& context) {
  // Half a warp reads at once. The pitch spreads its planes evenly over the banks.
  constexpr int kBanks = 16;
  const auto pitch_for = [&](int bits) {
    return kernel::ceil_div(params.nlon, kBanks) * kBanks + (kBanks >> bits);
  };
  const auto bytes_for = [&](int bits) {
    return static_cast<int>(sizeof(float2)) * pitch_for(bits) << bits;
  };
  // Two blocks on an SM hide each other's waits.
  const int room = kernel::cuda::device_limits().shared_bytes / 2;
  int bits = 0;
  while (2 << bits <= kFftPlanes && 1 << bits < params.planes && bytes_for(bits + 1) <= room) {
    ++bits;
  }
  const RingTile tile{bits, pitch_for(bits), kernel::ceil_div(params.planes, int64_t{1} << bits)};
  const int threads = bytes_for(bits) > room / 2 ? kMostThreads : kMostThreads / 2;
  kernel::cuda::launch(params.synthesises ? ring_fft<true> : ring_fft<false>,
                       tile.across * params.rows, {threads, bytes_for(bits)}, context, params,
                       tile);
}

}  // namespace offgrid::sphere
