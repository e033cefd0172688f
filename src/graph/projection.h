// A linear map of each edge's features that is never stored: p[e, c] = sum over k of
// features[e, k] weight[k, c]. The kernels here give its two gradients from dp, which a Cotangent
// computes on the spot:
//
//   Sum                                            the type of all three
//   Pack at<W>(edge, source, target, column)       dp[edge, column..]
#pragma once

#include <cstdint>

#include "core/kernel/lane_sum.h"
#include "graph/edge_tables.h"

namespace offgrid::graph {

using kernel::copy_lanes;
using kernel::kPackLanes;
using kernel::lane_sum;

// Of a value in memory. For that, g++ makes one AVX2 instruction of this form and two of splat.
template <class W, class A>
OFFGRID_KERNEL_FN auto broadcast(const A& value) {
#if !defined(__CUDACC__) && __has_builtin(__builtin_shufflevector)
  if constexpr (sizeof(A) == 4) {
    const typename W::template Pack<A> first{value};
    return __builtin_shufflevector(first, first, 0, 0, 0, 0, 0, 0, 0, 0);
  }
#endif
  return W::template splat<A>(value);
}

template <class A>
struct Projection {
  const A* features;  // [E, depth]
  const A* weight;    // [depth, width]
  int64_t depth;
  int64_t width;

  // One pack of p for several edges, which share each load of the weights.
  template <class W, class Pack, int kEdges>
  OFFGRID_KERNEL_FN void add_to(Pack (&sums)[kEdges], const int64_t (&edges)[kEdges],
                                int64_t column) const {
    for (int64_t k = 0; k < depth; ++k) {
      const Pack row = W::template load<A>(weight + (k * width + column));
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kEdges; ++i) {
        sums[i] = sums[i] + row * broadcast<W>(features[edges[i] * depth + k]);
      }
    }
  }
};

// Consecutive edges and their ends. Those past the last repeat it.
template <int kEdges>
struct EdgeBlock {
  int64_t edges[kEdges];
  int64_t sources[kEdges];
  int64_t targets[kEdges];

  OFFGRID_KERNEL_FN EdgeBlock(const EdgeEnds& ends, int64_t first, int64_t count) {
    OFFGRID_UNROLL_ALL
    for (int i = 0; i < kEdges; ++i) {
      edges[i] = kernel::min(first + i, count - 1);
      sources[i] = ends.source(edges[i]);
      targets[i] = ends.target(edges[i]);
    }
  }
};

constexpr int kFeatureEdges = 4;
constexpr int kFeaturePacks = 3;
constexpr int kFeatureStep = kFeaturePacks * kPackLanes;

// An item is kFeatureStep features of kFeatureEdges edges: a register tile of the GEMM dp weight^T.
template <class Cotangent>
struct FeatureGradient {
  using A = typename Cotangent::Sum;

  EdgeEnds ends;
  int64_t edges;
  int64_t depth;
  int64_t width;
  const A* transposed;  // [width, depth rounded up to kFeatureStep]
  A* out;               // [edges, depth]
  Cotangent cotangent;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    using Pack = typename W::template Pack<A>;
    const auto steps = kernel::ceil_div<int64_t>(depth, kFeatureStep);
    const int64_t first = item / steps * kFeatureEdges;
    const int64_t from = item % steps * kFeatureStep;
    const int64_t used = *ends.used;
    const EdgeBlock<kFeatureEdges> block(ends, first, kernel::clamp<int64_t>(used, 1, edges));
    Pack sums[kFeatureEdges][kFeaturePacks]{};
    for (int64_t column = 0; column < width && first < used; column += kPackLanes) {
      A dp[kFeatureEdges][kPackLanes];
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kFeatureEdges; ++i) {
        copy_lanes(
            cotangent.template at<W>(block.edges[i], block.sources[i], block.targets[i], column),
            dp[i]);
      }
      OFFGRID_UNROLL
      for (int lane = 0; lane < kPackLanes; ++lane) {
        const A* const row = transposed + ((column + lane) * steps * kFeatureStep + from);
        OFFGRID_UNROLL_ALL
        for (int i = 0; i < kFeatureEdges; ++i) {
          const Pack factor = broadcast<W>(dp[i][lane]);
          OFFGRID_UNROLL_ALL
          for (int pack = 0; pack < kFeaturePacks; ++pack) {
            sums[i][pack] = sums[i][pack] + factor * W::template load<A>(row + pack * kPackLanes);
          }
        }
      }
    }
    OFFGRID_UNROLL_ALL
    for (int i = 0; i < kFeatureEdges; ++i) {
      OFFGRID_UNROLL_ALL
      for (int pack = 0; pack < kFeaturePacks; ++pack) {
        write(sums[i][pack], first + i, from + pack * kPackLanes, used);
      }
    }
  }

 private:
  template <class Pack>
  OFFGRID_KERNEL_FN void write(const Pack& pack, int64_t edge, int64_t from, int64_t used) const {
    A lanes[kPackLanes];
    copy_lanes(pack, lanes);
    OFFGRID_UNROLL
    for (int lane = 0; lane < kPackLanes; ++lane) {
      if (edge < edges && from + lane < depth) {
        out[edge * depth + from + lane] = edge < used ? lanes[lane] : 0;
      }
    }
  }
};

constexpr int kWeightRows = 8;

// An item is one pack of kWeightRows rows of the weights, over one chunk of edges. The host adds up
// the chunks. The last rows overlap those before, so that no feature is read out of bounds.
template <class Cotangent>
struct WeightGradient {
  using A = typename Cotangent::Sum;

  EdgeEnds ends;
  int64_t edges;
  int64_t chunk;
  int64_t depth;  // kWeightRows or more
  int64_t width;
  const A* features;
  A* parts;  // [chunks, depth, width]
  Cotangent cotangent;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    const auto steps = kernel::ceil_div<int64_t>(depth, kWeightRows);
    const int64_t packs = width / kPackLanes;
    const int64_t column = item % packs * kPackLanes;
    const int64_t own = item / packs % steps * kWeightRows;
    const int64_t part = item / packs / steps;
    const int64_t from = kernel::min(own, depth - kWeightRows);
    const int64_t end = kernel::min((part + 1) * chunk, kernel::min(*ends.used, edges));
    typename W::template Pack<A> sums[kWeightRows]{};
    for (int64_t edge = part * chunk; edge < end; ++edge) {
      const auto dp = cotangent.template at<W>(edge, ends.source(edge), ends.target(edge), column);
      OFFGRID_UNROLL_ALL
      for (int k = 0; k < kWeightRows; ++k) {
        sums[k] = sums[k] + dp * broadcast<W>(features[edge * depth + from + k]);
      }
    }
    OFFGRID_UNROLL_ALL
    for (int k = 0; k < kWeightRows; ++k) {
      if (from + k >= own) {
        W::store(parts + ((part * depth + from + k) * width + column), sums[k]);
      }
    }
  }
};

}  // namespace offgrid::graph
