// Messages that pass a ReLU on each edge: GATv2's scores and GINE's sum.
//
// The forward pass keeps the sign of each rectified value, a byte for each pack. Given the signs
// both ops are linear, so the backward pass reads them and never forms the values again.
#pragma once

#include <cstdint>

#include "core/kernel/dtype.h"
#include "graph/projection.h"
#include "graph/row_sums.h"

namespace offgrid::graph {

// Bit i says whether lane i is above 0.
template <class A, class Pack>
OFFGRID_KERNEL_FN uint8_t signs_of(const Pack& pack) {
#if defined(__x86_64__) && !defined(__CUDACC__)
  if constexpr (sizeof(A) == 4) {
    using Quad [[gnu::vector_size(16)]] = float;
    const auto is_positive = pack > 0;
    Quad halves[2];
    memcpy(halves, &is_positive, sizeof halves);
    return __builtin_ia32_movmskps(halves[0]) + 16 * __builtin_ia32_movmskps(halves[1]);
  }
#endif
  A lanes[kPackLanes];
  copy_lanes(pack, lanes);
  uint32_t bits = 0;
  OFFGRID_UNROLL_ALL
  for (int lane = 0; lane < kPackLanes; ++lane) {
    bits += lanes[lane] > 0 ? 1 << lane : 0;
  }
  return bits;
}

template <class W, class Pack>
OFFGRID_KERNEL_FN Pack select_by_signs(uint32_t signs, Pack positive, Pack other) {
#ifdef __CUDACC__
  return Pack::generate(
      [&](int i) { return (signs >> i & 1U) != 0 ? positive.lane[i] : other.lane[i]; });
#else
  using Word = kernel::Bits<sizeof(Pack) / kPackLanes>;
  const typename W::template Pack<Word> bits{1, 2, 4, 8, 16, 32, 64, 128};
  return W::select((W::template splat<Word>(signs) & bits) != 0, positive, other);
#endif
}

constexpr int kRectifiedEdges = 4;

// scores[e, h] = att[h] . leaky_relu(sources[j, h] + targets[i, h] + p[e, h]). An item is one head
// of kRectifiedEdges edges.
template <class T>
struct AdditiveScores {
  using A = kernel::Accumulator<T>;

  EdgeEnds ends;
  int64_t edges;
  int64_t heads;
  const T* sources;
  const T* targets;
  const A* att;
  Projection<A> projection;  // of depth 0 without edge features
  A negative_slope;
  A* scores;
  uint8_t* signs;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    using Pack = typename W::template Pack<A>;
    const int64_t width = projection.width;
    const int64_t first = item / heads * kRectifiedEdges;
    const int64_t head = item % heads;
    const int64_t channels = width / heads;
    const EdgeBlock<kRectifiedEdges> block(ends, first, edges);
    const Pack zero = W::template splat<A>(0);
    Pack sums[kRectifiedEdges]{};
    for (int64_t column = head * channels; column < (head + 1) * channels; column += kPackLanes) {
      Pack z[kRectifiedEdges];
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kRectifiedEdges; ++i) {
        z[i] = W::template load<A>(sources + (block.sources[i] * width + column)) +
               W::template load<A>(targets + (block.targets[i] * width + column));
      }
      projection.template add_to<W>(z, block.edges, column);
      const Pack above = W::template load<A>(att + column);
      const Pack below = above * W::template splat<A>(negative_slope);
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kRectifiedEdges; ++i) {
        sums[i] = sums[i] + z[i] * W::select(z[i] > zero, above, below);
        if (first + i < edges) {
          signs[((first + i) * width + column) / kPackLanes] = signs_of<A>(z[i]);
        }
      }
    }
    OFFGRID_UNROLL_ALL
    for (int i = 0; i < kRectifiedEdges; ++i) {
      if (first + i < edges) {
        scores[(first + i) * heads + head] = first + i < *ends.used ? lane_sum<A>(sums[i]) : 0;
      }
    }
  }
};

// A Term of RowSums: relu(sources[j] + own[e] + p[e]).
template <class T>
struct ReluSum {
  using Sum = kernel::Accumulator<T>;
  static constexpr int kPlanes = 1;

  const T* sources;
  const T* own;  // may be null
  Projection<Sum> projection;
  T* out;
  uint8_t* signs;

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void add(Pack (&sums)[1], const EdgeRows& rows, int64_t begin, int64_t end,
                             int64_t column) const {
    const int64_t width = projection.width;
    const Pack zero = W::template splat<Sum>(0);
    for (int64_t first = begin; first < end; first += kRectifiedEdges) {
      int64_t edges[kRectifiedEdges];
      Pack z[kRectifiedEdges];
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kRectifiedEdges; ++i) {
        const int64_t place = kernel::min(first + i, end - 1);
        edges[i] = rows.edge(place);
        z[i] = W::template load<Sum>(sources + (rows.neighbour(place) * width + column));
        if (own != nullptr) {
          z[i] = z[i] + W::template load<Sum>(own + (edges[i] * width + column));
        }
      }
      projection.template add_to<W>(z, edges, column);
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kRectifiedEdges; ++i) {
        if (first + i < end) {
          sums[0] = sums[0] + W::select(z[i] <= zero, zero, z[i]);  // which keeps a NaN
          signs[(edges[i] * width + column) / kPackLanes] = signs_of<Sum>(z[i]);
        }
      }
    }
  }

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void store(const Pack (&sums)[1], int64_t node, int64_t column) const {
    W::store(out + (node * projection.width + column), sums[0]);
  }
};

// The Cotangent of the values before the ReLU. For scores it lacks the factor att.
template <class T>
struct RectifiedCotangent {
  using Sum = kernel::Accumulator<T>;

  int64_t width;
  const uint8_t* signs;
  const T* of_sums;      // [N, width], or null
  const Sum* of_scores;  // else [E, heads]
  uint32_t heads;
  uint32_t channels;  // of a head
  Sum negative_slope;

  template <class W>
  [[nodiscard]] OFFGRID_KERNEL_FN auto at(int64_t edge, int64_t /*source*/, int64_t target,
                                          int64_t column) const {
    const uint32_t bits = signs[static_cast<uint64_t>(edge * width + column) / kPackLanes];
    if (of_sums != nullptr) {
      return select_by_signs<W>(bits, W::template load<Sum>(of_sums + (target * width + column)),
                                W::template splat<Sum>(0));
    }
    const Sum score = of_scores[edge * heads + static_cast<uint32_t>(column) / channels];
    return select_by_signs<W>(bits, W::template splat<Sum>(score),
                              W::template splat<Sum>(score * negative_slope));
  }
};

// A Term of RowSums: the gradient of the nodes at one end. That of a sum has rows by source.
template <class T>
struct RectifiedNodeGradient {
  using Sum = kernel::Accumulator<T>;
  static constexpr int kPlanes = 1;

  RectifiedCotangent<T> cotangent;
  T* out;
  // For scores, or null. leaky_relu(z) is z times its slope, so the sums times the nodes' features
  // are their share of the gradient of att.
  const Sum* att;
  const T* features;
  Sum* shares;

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void add(Pack (&sums)[1], const EdgeRows& rows, int64_t begin, int64_t end,
                             int64_t column) const {
    for (int64_t place = begin; place < end; ++place) {
      sums[0] =
          sums[0] + cotangent.template at<W>(rows.edge(place), 0, rows.neighbour(place), column);
    }
  }

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void store(const Pack (&sums)[1], int64_t node, int64_t column) const {
    const int64_t offset = node * cotangent.width + column;
    if (att == nullptr) {
      W::store(out + offset, sums[0]);
      return;
    }
    W::store(out + offset, sums[0] * W::template load<Sum>(att + column));
    // A node without edges has no share, whatever it holds.
    const Pack zero = W::template splat<Sum>(0);
    W::store(shares + offset,
             W::select(sums[0] == zero, zero, sums[0] * W::template load<Sum>(features + offset)));
  }
};

// The gradient of features that edges add as they are. An item is one pack of an edge.
template <class T>
struct RectifiedEdgeGradient {
  EdgeEnds ends;
  RectifiedCotangent<T> cotangent;
  T* out;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    const int64_t edge = item * kPackLanes / cotangent.width;
    const int64_t column = item * kPackLanes - edge * cotangent.width;
    W::store(out + item * kPackLanes,
             edge < *ends.used ? cotangent.template at<W>(edge, 0, ends.target(edge), column)
                               : W::template splat<kernel::Accumulator<T>>(0));
  }
};

}  // namespace offgrid::graph
