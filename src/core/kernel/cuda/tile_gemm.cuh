// Products of whole tiles, on mma.sync or on wgmma, behind one interface.
//
//   nt(acc, a, b)                 acc = a b^T. `a` is a SmemTile or a RegisterTile
//   nn(acc, a, b, first_column)   acc += a b[:, first_column:]. `a` is an AccTile
//   wait<kPending>(acc...)        until no more than the last kPending products are running
//
// `b` is always a SmemTile. An accumulator may be read only after a `wait` that names it.
#pragma once

#include <type_traits>

#include "core/kernel/cuda/smem_tile.cuh"
#include "core/kernel/cuda/wgmma.cuh"

namespace offgrid::kernel::cuda {

// Each warp multiplies its own 16 rows of `a` with 32 rows of `b`.
struct MmaSyncGemm {
  static constexpr int kRowsOfB = kFragsB * kMmaN;

  template <class A, class B>
  static __device__ __forceinline__ void nt(AccTile<kRowsOfB>& acc, const A& a, const B& b) {
    acc = {};
#pragma unroll(B::kIsHalf ? B::kColumns / kMmaK : 2)
    for (int step = 0; step < B::kColumns / kMmaK; ++step) {
      const typename B::FragA frag_a[]{a.frag_a(step)};
      typename B::FragB frags_b[kFragsB];
      b.frags_b_transposed(step, frags_b);
      warp_gemm<typename B::Mma>(frag_a, frags_b,
                                 [&](int, int n) -> Float4& { return acc.tiles[n]; });
    }
  }

  template <int kWidth, class B>
  static __device__ __forceinline__ void nn(AccTile<kWidth>& acc, const AccTile<kRowsOfB>& a,
                                            const B& b, int first_column) {
#pragma unroll
    for (int step = 0; step < kRowsOfB / kMmaK; ++step) {
      const typename B::FragA frag_a[]{a.template frag_a<typename B::Mma>(step)};
#pragma unroll
      for (int first = 0; first < AccTile<kWidth>::kTiles; first += kFragsB) {
        typename B::FragB frags_b[kFragsB];
        b.frags_b(step, first_column + first * kMmaN, frags_b);
        warp_gemm<typename B::Mma>(frag_a, frags_b,
                                   [&](int, int n) -> Float4& { return acc.tiles[first + n]; });
      }
    }
  }

  template <int kPending, class... Acc>
  static __device__ __forceinline__ void wait(Acc&... /*acc*/) {}
};

// A warpgroup multiplies 64 rows of `a` with 64 rows of `b`, in 16 bits. Tiles in shared memory are
// swizzled, and such an `a` has all 64 rows.
struct WgmmaGemm {
  template <class A, class B>
  static __device__ __forceinline__ void nt(AccTile<kWgmmaSize>& acc, const A& a, const B& b) {
    const MatrixDescriptor of_b = MatrixDescriptor::at(shared_address(b.data));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < B::kColumns / kMmaK; ++step) {
      const int offset = B::step_bytes(step);
      if constexpr (std::is_same_v<A, B>) {
        wgmma<typename B::T, false>(acc.tiles,
                                    MatrixDescriptor::at(shared_address(a.data)).plus(offset),
                                    of_b.plus(offset), step > 0);
      } else {
        wgmma<typename B::T, false>(acc.tiles, a.frag_a(step), of_b.plus(offset), step > 0);
      }
    }
    wgmma_commit();
  }

  // `acc` is as wide as `b`, so the first column is 0.
  template <class B>
  static __device__ __forceinline__ void nn(AccTile<B::kColumns>& acc, const AccTile<kWgmmaSize>& a,
                                            const B& b, int /*first_column*/) {
    constexpr int kSteps = kWgmmaSize / kMmaK;
    constexpr int kPanels = B::kColumns / kWgmmaSize;
    typename B::FragA frags_a[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      frags_a[step] = a.template frag_a<typename B::Mma>(step);
    }
    const MatrixDescriptor of_b = MatrixDescriptor::at(shared_address(b.data));
    fence_operands(frags_a);
    fence_operands(acc.tiles);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kPanels; ++i) {
      const int step = i / kPanels;
      const int panel = i % kPanels;
      wgmma<typename B::T, true>(acc.tiles + panel * kWgmmaSize / kMmaN, frags_a[step],
                                 of_b.plus(panel * B::kPanelBytes + step * kMmaK * kBoxRowBytes),
                                 true);
    }
    wgmma_commit();
  }

  template <int kPending, class... Acc>
  static __device__ __forceinline__ void wait(Acc&... acc) {
    wgmma_wait<kPending>();
    (fence_operands(acc.tiles), ...);
  }
};

}  // namespace offgrid::kernel::cuda
