// A warp's float32 accumulator of 16 rows, in the layout that mma.sync and wgmma share.
//
//               columns 8 n + 2 t, + 1
//   row g       tiles[n] elements 0, 1        for lane 4 g + t
//   row g + 8   tiles[n] elements 2, 3
#pragma once

#include "core/kernel/cuda/fragments.cuh"

namespace offgrid::kernel::cuda {

// One of a lane's values. It is a constant once the loops below are unrolled.
struct AccIndex {
  int tile;
  int element;

  // Which of the lane's two rows it is in.
  [[nodiscard]] __device__ __forceinline__ int half() const { return element / 2; }
  [[nodiscard]] __device__ __forceinline__ int column() const {
    return tile * kMmaN + 2 * thread_in_group() + element % 2;
  }
};

template <int kColumns>
struct AccTile {
  static constexpr int kTiles = kColumns / kMmaN;

  Float4 tiles[kTiles];

  __device__ __forceinline__ float& operator[](AccIndex i) { return tiles[i.tile].lane[i.element]; }
  __device__ __forceinline__ float operator[](AccIndex i) const {
    return tiles[i.tile].lane[i.element];
  }

  template <class Body>
  static __device__ __forceinline__ void for_each_index(const Body& body) {
#pragma unroll
    for (int i = 0; i < kTiles * kVec4; ++i) {
      body(AccIndex{i / kVec4, i % kVec4});
    }
  }

  template <class Function>
  static __device__ __forceinline__ AccTile generate(const Function& function) {
    AccTile result;
    for_each_index([&](AccIndex i) { result[i] = function(i); });
    return result;
  }

  __device__ __forceinline__ void scale_rows(const float (&factors)[2]) {
    for_each_index([&](AccIndex i) { (*this)[i] *= factors[i.half()]; });
  }

  // 16 columns as the A operand of another product. The layouts match, so nothing changes lanes.
  template <class Mma>
  [[nodiscard]] __device__ __forceinline__ typename Mma::FragA frag_a(int step) const {
    const auto row = [&](int half) {
      return bit_cast<RawVec4<float>>(
          Float4::generate([&](int e) { return tiles[2 * step + e / 2].lane[2 * half + e % 2]; }));
    };
    return Mma::template frag_a<float>(row(0), row(1));
  }
};

}  // namespace offgrid::kernel::cuda
