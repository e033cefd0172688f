// The derivatives of the filter form that have a row for each edge: by the basis, and by the
// direction. Both sum over the channels, which tensor cores do as 3xTF32.
//
// A block owns 16 edges, and its warps share out the channels in steps of 16. A lane makes the
// filters' gradient straight in its A fragment, and multiplies it by 24 rows of the weight at a
// time.
#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "graph/filter/cuda_kernels.h"

namespace offgrid::graph {
namespace {

using namespace kernel::cuda;
using kernel::kVec4;
using Mma = MmaTf32<true>;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTiles = 3;
constexpr int kDepth = kTiles * kMmaN;

// A lane's two edges. Spare ones repeat the last that is used.
template <class Coupling>
class EdgePair {
 public:
  explicit __device__ EdgePair(const EdgeDerivativeParams<Coupling>& p)
      : first(int64_t{blockIdx.x} * kMmaM),
        used(kernel::min(*p.ends.used, p.edges)),
        form_(p.form) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      edges[half] = kernel::max<int64_t>(kernel::min(first + group_id() + 8 * half, used - 1), 0);
      sources_[half] = p.ends.source(edges[half]);
      targets_[half] = p.ends.target(edges[half]);
    }
  }

  // Calls body(channel, exists) with the lane's first channel in each of the warp's steps.
  template <class Body>
  __device__ __forceinline__ void for_steps(const Body& body) const {
#pragma unroll 1
    for (int64_t step = int64_t{warp_id()} * kMmaK; step < form_.channels && first < used;
         step += int64_t{kWarps} * kMmaK) {
      const int64_t channel = step + thread_in_group() * kVec4;
      body(channel < form_.channels ? channel : step, channel < form_.channels);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Float4 product(int half, CouplingTerm term,
                                                          int64_t channel) const {
    return form_.template source<Vec4>(sources_[half], term.source, channel) *
           form_.template target<Vec4>(targets_[half], term.target, channel);
  }

  // Without a branch, so that all loads of a step are on their way at once. Rows past the depth
  // repeat the last, and their sums are dropped.
  __device__ __forceinline__ void load_weights(Mma::FragB (&b)[kTiles], int64_t from, int filter,
                                               int64_t channel, bool exists) const {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      const int64_t k = kernel::min(from + n * kMmaN + group_id(), form_.filters.depth - 1);
      const Float4 weights = Vec4::load<float>(
          form_.filters.weight + (k * form_.filters.width + filter * form_.channels + channel));
      b[n] = Mma::split(weights * Vec4::splat(exists ? 1.0F : 0.0F));
    }
  }

  int64_t first;
  int64_t used;
  int64_t edges[2];

 private:
  const FilterForm<Coupling, float>& form_;
  int64_t sources_[2];
  int64_t targets_[2];
};

__device__ __forceinline__ Mma::FragA fragment_of(const Float4& upper, const Float4& lower) {
  return Mma::frag_a<float>(bit_cast<RawVec4<float>>(upper), bit_cast<RawVec4<float>>(lower));
}

// Adds up the warps' sums, which are the columns from `from` on of `out` [edges, width].
template <int kColumns, class Coupling>
__device__ __forceinline__ void write_sums(const EdgeDerivativeParams<Coupling>& p,
                                           const EdgePair<Coupling>& pair,
                                           const float (&sums)[kWarps][kMmaM][kColumns],
                                           int64_t from, int64_t width) {
  __syncthreads();
  for (int i = thread_in_block(); i < kMmaM * kColumns; i += kThreads) {
    const int row = i / kColumns;
    const int column = i % kColumns;
    float sum = 0;
#pragma unroll
    for (const auto& of_warp : sums) {
      sum += of_warp[row][column];
    }
    if (const int64_t edge = pair.first + row; edge < p.edges && from + column < width) {
      p.out[edge * width + from + column] = edge < pair.used ? sum : 0;
    }
  }
  __syncthreads();
}

template <class Coupling>
__global__ void __launch_bounds__(kThreads, 4)
    basis_derivative(const __grid_constant__ EdgeDerivativeParams<Coupling> p) {
  __shared__ float sums[kWarps][kMmaM][kDepth];
  const EdgePair<Coupling> pair(p);
  for (int64_t from = 0; from < p.form.filters.depth; from += kDepth) {
    Float4 acc[kTiles]{};
    pair.for_steps([&](int64_t channel, bool exists) {
      Float4 of_filters[Coupling::kFilters][2]{};
#pragma unroll
      for (int i = 0; i < 2 * Coupling::kTerms; ++i) {
        const CouplingTerm term = Coupling::term(i / 2);
        Float4& sum = of_filters[term.filter][i % 2];
        sum = sum + p.form.template directed<Vec4>(pair.product(i % 2, term, channel),
                                                   pair.edges[i % 2], term.direction);
      }
#pragma unroll
      for (int filter = 0; filter < Coupling::kFilters; ++filter) {
        Mma::FragB b[kTiles];
        pair.load_weights(b, from, filter, channel, exists && p.form.uses(filter));
        const Mma::FragA a[]{fragment_of(of_filters[filter][0], of_filters[filter][1])};
        warp_gemm<Mma>(a, b, [&](int /*m*/, int n) -> auto& { return acc[n]; });
      }
    });
#pragma unroll
    for (int i = 0; i < kTiles * kVec4; ++i) {
      sums[warp_id()][group_id() + i % kVec4 / 2 * 8]
          [i / kVec4 * kMmaN + 2 * thread_in_group() + i % 2] = acc[i / kVec4].lane[i % kVec4];
    }
    write_sums(p, pair, sums, from, p.form.filters.depth);
  }
}

// For each axis, this is the derivative by the basis without the direction, times the basis.
__global__ void __launch_bounds__(kThreads, 4)
    direction_derivative(const __grid_constant__ EdgeDerivativeParams<EquivariantCoupling> p) {
  __shared__ float sums[kWarps][kMmaM][3];
  const EdgePair<EquivariantCoupling> pair(p);
  const int64_t depth = p.form.filters.depth;
  float totals[2][3]{};
  for (int64_t from = 0; from < depth; from += kDepth) {
    Float4 acc[3][kTiles]{};
    pair.for_steps([&](int64_t channel, bool exists) {
      Mma::FragB b[kTiles];
      pair.load_weights(b, from, kDirectedFilter, channel, exists);
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        const CouplingTerm term = EquivariantCoupling::term(1 + axis);
        const Mma::FragA a[]{
            fragment_of(pair.product(0, term, channel), pair.product(1, term, channel))};
        warp_gemm<Mma>(a, b, [&](int /*m*/, int n) -> auto& { return acc[axis][n]; });
      }
    });
#pragma unroll
    for (int i = 0; i < kTiles * kVec4; ++i) {
      const int half = i % kVec4 / 2;
      const int64_t k = from + i / kVec4 * kMmaN + 2 * thread_in_group() + i % 2;
      const float basis =
          k < depth ? __ldg(p.form.filters.features + (pair.edges[half] * depth + k)) : 0;
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) {
        totals[half][axis] += basis * acc[axis][i / kVec4].lane[i % kVec4];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * 3; ++i) {
    const float total = warp_sum<1, kVec4>(totals[i / 3][i % 3]);
    if (thread_in_group() == 0) {
      sums[warp_id()][group_id() + i / 3 * 8][i % 3] = total;
    }
  }
  write_sums(p, pair, sums, 0, 3);
}

}  // namespace

template <class Coupling>
void run(const EdgeDerivativeParams<Coupling>& params, const kernel::CudaContext& context) {
  auto* entry = basis_derivative<Coupling>;
  if constexpr (std::is_same_v<Coupling, EquivariantCoupling>) {
    entry = params.is_by_direction ? direction_derivative : entry;
  }
  launch(entry, kernel::ceil_div<int64_t>(params.edges, kMmaM), kThreads, context, params);
}

template void run(const EdgeDerivativeParams<ScalarCoupling>&, const kernel::CudaContext&);
template void run(const EdgeDerivativeParams<EquivariantCoupling>&, const kernel::CudaContext&);

}  // namespace offgrid::graph
