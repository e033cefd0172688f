// The continuous-filter convolution, as the partial derivatives of one form:
//
//   T = the sum over edges e = j -> i, channels f and terms (w, s, t, d) of
//       filter[e, w, f] x[j, s, f] g[i, t, f] direction[e, d],     filter = basis weight
//
// A coupling lists the terms. One with d = -1 has no direction. The derivative by g is the
// convolution, and T is linear in g, x, basis and weight and affine in direction, so the backward
// pass of each kernel is the others. The filters exist only in registers.
#pragma once

#include <cstdint>

#include "graph/projection.h"
#include "graph/row_sums.h"

namespace offgrid::graph {

struct CouplingTerm {
  int filter;
  int source;
  int target;
  int direction;
};

// SchNet's.
struct ScalarCoupling {
  static constexpr int kFilters = 1;
  static constexpr int kSources = 1;
  static constexpr int kTargets = 1;
  static constexpr int kTerms = 1;
  static OFFGRID_KERNEL_FN constexpr CouplingTerm term(int /*i*/) { return {0, 0, 0, -1}; }
};

// PaiNN's: a scalar to a scalar, a scalar along the edge to a vector, and a vector to a vector.
struct EquivariantCoupling {
  static constexpr int kFilters = 3;
  static constexpr int kSources = 5;
  static constexpr int kTargets = 4;
  static constexpr int kTerms = 7;
  static OFFGRID_KERNEL_FN constexpr CouplingTerm term(int i) {
    if (i == 0) {
      return {0, 0, 0, -1};
    }
    return i < 4 ? CouplingTerm{1, 1, i, i - 1} : CouplingTerm{2, i - 2, i - 3, -1};
  }
};

constexpr int kDirectedFilter = 1;

// The operand that a kernel computes is null.
template <class Coupling, class A>
struct FilterForm {
  using Sum = A;

  int64_t channels;
  const A* x;  // [M, kSources, channels]
  const A* g;  // [N, kTargets, channels]
  Projection<A> filters;
  const A* direction;  // [E, 3]
  // Drops the terms without a direction, which the direction's gradient does not depend on.
  bool only_directed;

  [[nodiscard]] OFFGRID_KERNEL_FN bool uses(int filter) const {
    return !only_directed || filter == kDirectedFilter;
  }

  template <class W>
  [[nodiscard]] OFFGRID_KERNEL_FN auto source(int64_t node, int plane, int64_t column) const {
    return W::template load<A>(x + ((node * Coupling::kSources + plane) * channels + column));
  }
  template <class W>
  [[nodiscard]] OFFGRID_KERNEL_FN auto target(int64_t node, int plane, int64_t column) const {
    return W::template load<A>(g + ((node * Coupling::kTargets + plane) * channels + column));
  }
  template <class W, class Pack>
  [[nodiscard]] OFFGRID_KERNEL_FN Pack directed(Pack value, int64_t edge, int axis) const {
    return axis < 0 ? value : value * broadcast<W>(direction[3 * edge + axis]);
  }

  // The derivative by a pack of the filters, which makes the form a Cotangent.
  template <class W>
  [[nodiscard]] OFFGRID_KERNEL_FN auto at(int64_t edge, int64_t j, int64_t i,
                                          int64_t column) const {
    auto sum = W::template splat<A>(0);
    OFFGRID_UNROLL_ALL
    for (int filter = 0; filter < Coupling::kFilters; ++filter) {
      if (const int64_t f = column - filter * channels;
          (Coupling::kFilters == 1 || kernel::in_range(f, channels)) && uses(filter)) {
        OFFGRID_UNROLL_ALL
        for (int t = 0; t < Coupling::kTerms; ++t) {
          if (const CouplingTerm term = Coupling::term(t); term.filter == filter) {
            sum = sum + source<W>(j, term.source, f) *
                            directed<W>(target<W>(i, term.target, f), edge, term.direction);
          }
        }
      }
    }
    return sum;
  }
};

// A Term of RowSums: the derivative by g, or with kBySource that by x.
template <class Coupling, class A, bool kBySource>
struct FilterSum {
  using Sum = A;
  static constexpr int kPlanes = kBySource ? Coupling::kSources : Coupling::kTargets;
  static constexpr int kEdges = 8;

  FilterForm<Coupling, A> form;
  A* out;

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void add(Pack (&sums)[kPlanes], const EdgeRows& rows, int64_t begin,
                             int64_t end, int64_t column) const {
    for (int64_t first = begin; first < end; first += kEdges) {
      int64_t edges[kEdges];
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kEdges; ++i) {
        edges[i] = rows.edge(kernel::min(first + i, end - 1));
      }
      OFFGRID_UNROLL_ALL
      for (int filter = 0; filter < Coupling::kFilters; ++filter) {
        if (form.uses(filter)) {
          Pack filters[kEdges]{};
          form.filters.template add_to<W>(filters, edges, filter * form.channels + column);
          OFFGRID_UNROLL_ALL
          for (int i = 0; i < kEdges; ++i) {
            if (first + i < end) {
              add_edge<W>(sums, filters[i], filter, edges[i], rows.neighbour(first + i), column);
            }
          }
        }
      }
    }
  }

  template <class W, class Pack>
  OFFGRID_KERNEL_FN void store(const Pack (&sums)[kPlanes], int64_t node, int64_t column) const {
    OFFGRID_UNROLL_ALL
    for (int plane = 0; plane < kPlanes; ++plane) {
      W::store(out + ((node * kPlanes + plane) * form.channels + column), sums[plane]);
    }
  }

 private:
  template <class W, class Pack>
  OFFGRID_KERNEL_FN void add_edge(Pack (&sums)[kPlanes], Pack value, int filter, int64_t edge,
                                  int64_t other, int64_t column) const {
    OFFGRID_UNROLL_ALL
    for (int t = 0; t < Coupling::kTerms; ++t) {
      if (const CouplingTerm term = Coupling::term(t); term.filter == filter) {
        const Pack row = kBySource ? form.template target<W>(other, term.target, column)
                                   : form.template source<W>(other, term.source, column);
        Pack& sum = sums[kBySource ? term.source : term.target];
        sum = sum + form.template directed<W>(value, edge, term.direction) * row;
      }
    }
  }
};

constexpr int kDirectionEdges = 4;

// The derivative by the directions. An item is kDirectionEdges edges.
template <class A>
struct DirectionGradient {
  EdgeEnds ends;
  int64_t edges;
  FilterForm<EquivariantCoupling, A> form;
  A* out;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    using Pack = typename W::template Pack<A>;
    const int64_t first = item * kDirectionEdges;
    const int64_t used = *ends.used;
    const EdgeBlock<kDirectionEdges> block(ends, first, edges);
    Pack sums[kDirectionEdges][3]{};
    for (int64_t column = 0; column < form.channels && first < used; column += kPackLanes) {
      Pack filters[kDirectionEdges]{};
      form.filters.template add_to<W>(filters, block.edges,
                                      kDirectedFilter * form.channels + column);
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kDirectionEdges; ++i) {
        const Pack sent = filters[i] * form.template source<W>(block.sources[i], 1, column);
        OFFGRID_UNROLL_ALL
        for (int axis = 0; axis < 3; ++axis) {
          sums[i][axis] =
              sums[i][axis] + sent * form.template target<W>(block.targets[i], 1 + axis, column);
        }
      }
    }
    OFFGRID_UNROLL_ALL
    for (int i = 0; i < kDirectionEdges; ++i) {
      OFFGRID_UNROLL_ALL
      for (int axis = 0; axis < 3; ++axis) {
        if (first + i < edges) {
          out[3 * (first + i) + axis] = first + i < used ? lane_sum<A>(sums[i][axis]) : 0;
        }
      }
    }
  }
};

}  // namespace offgrid::graph
