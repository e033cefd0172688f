// A tile's products, on mma.sync or on wgmma.
#pragma once

#include "core/kernel/cuda/wgmma.cuh"
#include "voxels/cuda/weight_gradient/tile.cuh"

namespace offgrid::voxels::weight_gradient {

template <class Tile>
class WarpSums {
  using Mma = typename Tile::Mma;
  using T = typename Tile::T;

 public:
  static constexpr int kTeams = Tile::kTeams;

  // The tile has so many channels of each operand.
  __device__ WarpSums(int of_dy, int of_x)
      : is_busy_(first_of_dy() < of_dy && first_of_x() < of_x) {}

  static __device__ __forceinline__ void publish_copies() {}

  [[nodiscard]] static __device__ __forceinline__ int team() {
    return warp_id() / Tile::kTeamWarps;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_x() {
    return warp_id() % Tile::kWarpsOfX * kPanel;
  }
  [[nodiscard]] static __device__ __forceinline__ int first_of_dy() {
    return warp_id() % Tile::kTeamWarps / Tile::kWarpsOfX * Tile::kWarpPanels * kPanel;
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_stage(const T* dy, const T* x, const Meanwhile& meanwhile) {
    meanwhile();
    if (!is_busy_) {
      return;
    }
#pragma unroll
    for (int step = 0; step < Tile::kSteps; ++step) {
      const int first = (team() * Tile::kSteps + step) * kMmaK * Tile::kSlab;
      RawVec4<T> terms[kPanelTiles];
      Tile::read_panel(x + first, first_of_x(), terms);
      typename Mma::FragB b[kPanelTiles];
#pragma unroll
      for (int n = 0; n < kPanelTiles; ++n) {
        b[n] = Mma::template frag_b<T>(terms[n]);
      }
#pragma unroll
      for (int panel = 0; panel < Tile::kWarpPanels; ++panel) {
        Tile::read_panel(dy + first, first_of_dy() + panel * kPanel, terms);
        const typename Mma::FragA a[]{Mma::template frag_a<T>(terms[0], terms[1]),
                                      Mma::template frag_a<T>(terms[2], terms[3])};
        warp_gemm<Mma>(a, b, [&](int m, int n) -> auto& { return acc_[2 * panel + m][n]; });
      }
    }
  }

  // Calls body(channel of dy, channel of x, sum), with the channels counted within the tile.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kWarpPanels * kPanelTiles * kVec4; ++i) {
      const int m = i / (kPanelTiles * kVec4);
      const int n = i / kVec4 % kPanelTiles;
      const int e = i % kVec4;
      body(first_of_dy() + m / 2 * kPanel + Tile::channel(m % 2 * 2 + e / 2, group_id()),
           first_of_x() + Tile::channel(n, 2 * thread_in_group() + e % 2), acc_[m][n].lane[e]);
    }
  }

 private:
  Lanes<typename Tile::Sum, kVec4> acc_[2 * Tile::kWarpPanels][kPanelTiles]{};
  bool is_busy_;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// The same on wgmma. A warpgroup has 64 channels of dy, and reads all of x from shared memory.
template <class Tile>
class WarpgroupSums {
  using T = typename Tile::T;
  static constexpr int kTeamWarps = Tile::kSize / kMmaM;

 public:
  static constexpr int kTeams = kWarps / kTeamWarps;

  __device__ WarpgroupSums(int /*of_dy*/, int /*of_x*/) {}

  static __device__ __forceinline__ void publish_copies() { fence_proxy_async(); }

  // In a form that the compiler knows to be uniform.
  [[nodiscard]] static __device__ __forceinline__ int team() {
    return kTeams == 1 ? 0 : __shfl_sync(kWholeWarp, warp_id() / kTeamWarps, 0);
  }

  template <class Meanwhile>
  __device__ __forceinline__ void add_stage(const T* dy, const T* x, const Meanwhile& meanwhile) {
    constexpr int kSteps = Tile::kStagePairs / kMmaK / kTeams;
    Lanes<uint32_t, 4> a[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      a[step] = ldmatrix<true>(shared_address(
          dy + first_ + step * kMmaK * Tile::kSlab +
          Tile::place(lane_id() / 16 * 8 + lane_id() % 8, first_of_dy() + lane_id() / 8 % 2 * 8)));
    }
    const auto b =
        MatrixDescriptor::at(shared_address(x + first_), Tile::kStagePairs * kBoxRowBytes);
    fence_operands(acc_);
    fence_operands(a);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<T, Tile::kSize, true>(acc_, a[step], b.plus(step * kMmaK * kBoxRowBytes), true);
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    fence_operands(acc_);
    fence_operands(a);
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < Tile::kSize / 2; ++i) {
      body(first_of_dy() + group_id() + i % kVec4 / 2 * 8,
           i / kVec4 * kMmaN + 2 * thread_in_group() + i % 2, acc_[i / kVec4].lane[i % kVec4]);
    }
  }

 private:
  static __device__ __forceinline__ int first_of_dy() { return warp_id() % kTeamWarps * kMmaM; }

  Float4 acc_[Tile::kSize / kMmaN]{};
  int first_ = team() * (Tile::kStagePairs / kTeams) * Tile::kSlab;
};

template <class Tile>
using TileSums = std::conditional_t<Tile::kIsHalf && Tile::kSize >= kWgmmaSize, WarpgroupSums<Tile>,
                                    WarpSums<Tile>>;
#else
template <class Tile>
using TileSums = WarpSums<Tile>;
#endif

// Calls store(channel of dy, channel of x, sum) with the teams' total.
template <class Tile, class Sums, class Store>
__device__ __forceinline__ void join_teams(const Sums& sums, typename Tile::Shared& shared,
                                           const Store& store) {
  using Sum = typename Tile::Sum;
  if constexpr (Sums::kTeams == 1) {
    sums.for_each(store);
  } else {
#pragma unroll 1
    for (int team = 0; team < Sums::kTeams; ++team) {
      __syncthreads();
      if (team == Sums::team()) {
        sums.for_each([&](int of_dy, int of_x, Sum sum) {
          shared.sums[of_dy][of_x] = team == 0 ? sum : shared.sums[of_dy][of_x] + sum;
        });
      }
    }
    __syncthreads();
    for (int i = thread_in_block(); i < Tile::kSize * Tile::kSize; i += kThreads) {
      store(i / Tile::kSize, i % Tile::kSize, shared.sums[i / Tile::kSize][i % Tile::kSize]);
    }
  }
}

}  // namespace offgrid::voxels::weight_gradient
