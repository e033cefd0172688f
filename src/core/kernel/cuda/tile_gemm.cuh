// Products of whole tiles, on mma.sync or on wgmma, behind one interface.
//
//   nt(acc, a, b)                 acc = a b^T. `a` is a SmemTile or a RegisterTile
//   nn(acc, a, b, first_column)   acc += a b[:, first_column:]. `a` is an AccTile, or RoundedTile
//   wait<kPending>(acc...)        until no more than the last kPending products are running
//
// `b` is always a SmemTile. An accumulator may be read only after a `wait` that names it.
#pragma once

#include <type_traits>

#include "core/kernel/cuda/smem_tile.cuh"
#include "core/kernel/cuda/wgmma.cuh"

namespace offgrid::kernel::cuda {

// An accumulator in the form of an A operand, which takes half the registers in 16 bits.
template <class Mma, int kColumns>
struct RoundedTile {
  typename Mma::FragA steps[kColumns / kMmaK];

  __device__ __forceinline__ explicit RoundedTile(const AccTile<kColumns>& acc) {
#pragma unroll
    for (int step = 0; step < kColumns / kMmaK; ++step) {
      steps[step] = acc.template frag_a<Mma>(step);
    }
  }
};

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

// A warpgroup multiplies 64 rows of `a` with up to 128 rows of `b`, in 16 bits. Tiles in shared
// memory are swizzled, and such an `a` has all 64 rows.
struct WgmmaGemm {
  template <int kRowsOfB, class A, class B>
  static __device__ __forceinline__ void nt(AccTile<kRowsOfB>& acc, const A& a, const B& b) {
    const MatrixDescriptor of_b = MatrixDescriptor::at(shared_address(b.data));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < B::kColumns / kMmaK; ++step) {
      wgmma<typename B::T, kRowsOfB, false>(acc.tiles, operand_a(a, step),
                                            of_b.plus(B::step_bytes(step)), step > 0);
    }
    wgmma_commit();
  }

  // The first column is a multiple of 64.
  template <int kWidth, int kRowsOfB, class B>
  static __device__ __forceinline__ void nn(AccTile<kWidth>& acc,
                                            RoundedTile<typename B::Mma, kRowsOfB>& a, const B& b,
                                            int first_column) {
    constexpr int kN = min(kWidth, 128);
    const MatrixDescriptor of_b = MatrixDescriptor::at(shared_address(b.data), B::kPanelBytes)
                                      .plus(first_column / B::kPitch * B::kPanelBytes);
    fence_operands(a.steps);
    fence_operands(acc.tiles);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRowsOfB / kMmaK * (kWidth / kN); ++i) {
      const int step = i / (kWidth / kN);
      const int column = i % (kWidth / kN) * kN;
      wgmma<typename B::T, kN, true>(
          acc.tiles + column / kMmaN, a.steps[step],
          of_b.plus(column / B::kPitch * B::kPanelBytes + step * kMmaK * kBoxRowBytes), true);
    }
    wgmma_commit();
  }

  template <int kWidth, int kRowsOfB, class B>
  static __device__ __forceinline__ void nn(AccTile<kWidth>& acc, const AccTile<kRowsOfB>& a,
                                            const B& b, int first_column) {
    RoundedTile<typename B::Mma, kRowsOfB> rounded(a);
    nn(acc, rounded, b, first_column);
  }

  template <int kPending, class... Acc>
  static __device__ __forceinline__ void wait(Acc&... acc) {
    wgmma_wait<kPending>();
    (fence_operands(acc.tiles), ...);
  }

 private:
  template <class Mma, int kColumns, int kRows>
  static __device__ __forceinline__ MatrixDescriptor
  operand_a(const SmemTile<Mma, kColumns, kRows>& a, int step) {
    return MatrixDescriptor::at(shared_address(a.data)).plus(a.step_bytes(step));
  }
  template <class Tile>
  static __device__ __forceinline__ const typename Tile::FragA& operand_a(
      const RegisterTile<Tile>& a, int step) {
    return a.frag_a(step);
  }
};

}  // namespace offgrid::kernel::cuda
