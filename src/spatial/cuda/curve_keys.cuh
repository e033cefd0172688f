// A point's key on its cloud's Hilbert curve. A block of kBranchSize threads fits the curve to as
// many samples of the cloud, one in each thread. Every block that does so finds the same.
//
// Sites that lie far apart, or a line, crowd many points into one cell. The block then gives each
// point a second key, on a curve within its cell.
#pragma once

#include <cstdint>

#include "spatial/cuda/curve_order.cuh"

namespace offgrid::spatial::cuda {

constexpr int kSamples = kBranchSize;
constexpr int kSampleBits = 10;
constexpr int kFineBits = 10;  // for each axis

// The cube that a curve fills.
template <class T>
struct Frame {
  Xyz<T> corner;
  T side;

  // In units of a cell. A point outside the frame goes to the nearest cell.
  [[nodiscard]] __device__ __forceinline__ Xyz<float> place(const Xyz<T>& p, int bits) const {
    const auto cells = static_cast<float>(1U << bits);
    const T scale = cells / side;
    const auto along = [&](T at, T from) {
      return fminf(fmaxf(static_cast<float>((at - from) * scale), 0), cells - 0x1p-12F);
    };
    return {along(p.x, corner.x), along(p.y, corner.y), along(p.z, corner.z)};
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t key(const Xyz<T>& p, int bits) const {
    const Xyz<float> at = place(p, bits);
    return curve_key(static_cast<uint32_t>(at.x), static_cast<uint32_t>(at.y),
                     static_cast<uint32_t>(at.z), bits);
  }
};

// The thread's sample of a cloud with points.
template <class T>
__device__ __forceinline__ Xyz<T> sample_of(const Xyz<T>* xyz, Span cloud) {
  const int64_t sample = kernel::cuda::lane_id() * kWarpSize + kernel::cuda::warp_id();
  return xyz[cloud.begin + sample * cloud.size() / kSamples];
}

// The third lowest of the warp's values.
template <class T>
__device__ T trimmed_low(T value) {
  int below = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const T other = __shfl_sync(kWholeWarp, value, lane);
    below += other < value || (other == value && lane < kernel::cuda::lane_id()) ? 1 : 0;
  }
  return __shfl_sync(kWholeWarp, value, first_lane_with(below == 2));
}

// The outermost warps are left out, so that a stray point cannot squeeze all others into one cell.
template <class T>
__device__ Frame<T> find_frame(const Xyz<T>& sample) {
  constexpr int kFaces = 6;
  __shared__ T faces[kFaces][kWarpSize];
  __shared__ T trimmed[kFaces];
  const int lane = kernel::cuda::lane_id();
  const int warp = kernel::cuda::warp_id();
  const Aabb<T> box = Aabb<T>::around(sample, 0).of_warp();
  if (lane == 0) {
    const T own[kFaces]{box.low.x, box.low.y, box.low.z, -box.high.x, -box.high.y, -box.high.z};
    for (int face = 0; face < kFaces; ++face) {
      faces[face][warp] = own[face];
    }
  }
  __syncthreads();
  if (warp < kFaces) {
    const T face = trimmed_low(faces[warp][lane]);
    if (lane == 0) {
      trimmed[warp] = face;
    }
  }
  __syncthreads();
  const auto side = [&](int axis) { return -trimmed[3 + axis] - trimmed[axis]; };
  return {{trimmed[0], trimmed[1], trimmed[2]}, fmax(fmax(side(0), side(1)), side(2))};
}

// The number of the kSamples sorted keys that are at most `key`, less one; or 0.
__device__ __forceinline__ uint32_t last_not_above(const uint32_t* sorted, uint32_t key) {
  uint32_t last = 0;
#pragma unroll
  for (uint32_t step = kSamples / 2; step > 0; step /= 2) {
    last += sorted[last + step] <= key ? step : 0;
  }
  return last;
}

// It lives in shared memory. The whole block calls fit and fit_cells.
template <class T>
class Curve {
 public:
  uint32_t sorted[kSamples];  // the samples' keys

  // Returns whether the cloud's `points` crowd into few cells.
  __device__ __forceinline__ bool fit(const Xyz<T>& sample, const Frame<T>& frame, int bits,
                                      int points) {
    const int thread = kernel::cuda::thread_in_block();
    const uint32_t key = sort_in_block(frame.key(sample, bits));
    sorted[thread] = key;
    if (thread == 0) {
      pairs_ = 0;
    }
    __syncthreads();
    const bool has_twin = thread + 1 < kSamples && sorted[thread + 1] == key;
    const uint32_t twins =
        __reduce_add_sync(kWholeWarp, has_twin ? last_not_above(sorted, key) - thread : 0);
    if (kernel::cuda::lane_id() == 0 && twins > 0) {
      atomicAdd(&pairs_, twins);
    }
    __syncthreads();
    // The pairs of samples that share a cell tell how many points share one with the average point.
    return int64_t{2} * pairs_ * points > int64_t{kLeafSize} * kSamples * kSamples;
  }

  // A cell with several samples gets a cube around one of them that holds the others.
  __device__ __forceinline__ void fit_cells(const Xyz<T>& sample, const Frame<T>& frame, int bits) {
    const int thread = kernel::cuda::thread_in_block();
    if (thread < kCubes) {
      owners_[thread] = kSamples;
      radii_[thread] = 0;
    }
    __syncthreads();
    const int cube = sample.is_finite() ? cube_of(frame.key(sample, bits)) : -1;
    if (cube >= 0) {
      atomicMin(owners_ + cube, thread);
    }
    __syncthreads();
    if (cube >= 0 && owners_[cube] == thread) {
      middles_[cube] = sample;
    }
    __syncthreads();
    if (cube >= 0) {
      const Xyz<T> middle = middles_[cube];
      const T radius = fmax(fmax(fabs(sample.x - middle.x), fabs(sample.y - middle.y)),
                            fabs(sample.z - middle.z));
      atomicMax(radii_ + cube, kernel::nonnegative_key(static_cast<float>(radius)));
    }
    __syncthreads();
  }

  // The second key of a point whose first is `key`.
  [[nodiscard]] __device__ __forceinline__ uint32_t fine_key(const Xyz<T>& p, uint32_t key,
                                                             const Frame<T>& frame,
                                                             int bits) const {
    Xyz<float> at{};
    if (const int cube = cube_of(key); cube >= 0 && radii_[cube] > 0) {
      constexpr T kMargin = 1.25;  // for the points beyond the samples
      const T radius = kMargin * __int_as_float(radii_[cube]);
      const Xyz<T> middle = middles_[cube];
      at = Frame<T>{{middle.x - radius, middle.y - radius, middle.z - radius}, 2 * radius}.place(
          p, kFineBits);
    } else {
      const auto within = [](float place) { return (place - floorf(place)) * (1U << kFineBits); };
      const Xyz<float> coarse = frame.place(p, bits);
      at = {within(coarse.x), within(coarse.y), within(coarse.z)};
    }
    return curve_key(static_cast<uint32_t>(at.x), static_cast<uint32_t>(at.y),
                     static_cast<uint32_t>(at.z), kFineBits);
  }

  // Both keys in as many bits as the first. Each sample stands for an equal share of the range, of
  // which half goes to its own cell, and half to the cells before the next sample.
  [[nodiscard]] __device__ __forceinline__ uint32_t joined_key(const Xyz<T>& p,
                                                               const Frame<T>& frame,
                                                               int bits) const {
    constexpr int kHalfShareBits = 31 - kSampleBits;
    const uint32_t key = frame.key(p, bits);
    const uint32_t last = last_not_above(sorted, key);
    uint64_t joined = 0;
    if (key == sorted[last]) {
      const uint64_t first = key > sorted[0] ? last_not_above(sorted, key - 1) + 1 : 0;
      joined = (2 * first << kHalfShareBits) +
               ((2 * (last - first) + 1) * fine_key(p, key, frame, bits) >>
                (3 * kFineBits - kHalfShareBits));
    } else if (key > sorted[last]) {
      const uint32_t next = last + 1 < kSamples ? sorted[last + 1] : 1U << (3 * bits);
      const float part =
          static_cast<float>(key - sorted[last] - 1) / static_cast<float>(next - sorted[last]);
      joined = (uint64_t{2 * last + 1} << kHalfShareBits) +
               static_cast<uint32_t>(part * ((1U << kHalfShareBits) - 1));
    }
    return static_cast<uint32_t>(joined >> (32 - 3 * bits));
  }

 private:
  static constexpr int kMinSamples = 4;  // of a cell with a cube
  static constexpr int kCubes = kSamples / kMinSamples;

  [[nodiscard]] __device__ __forceinline__ int cube_of(uint32_t key) const {
    const auto last = static_cast<int>(last_not_above(sorted, key));
    const bool has_cube = last + 1 >= kMinSamples && sorted[last + 1 - kMinSamples] == key;
    return has_cube ? last / kMinSamples : -1;
  }

  uint32_t pairs_;
  int owners_[kCubes];
  int radii_[kCubes];  // the bits of a float32
  Xyz<T> middles_[kCubes];
};

}  // namespace offgrid::spatial::cuda
