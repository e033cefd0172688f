// The arithmetic of single edges, which the CPU and CUDA kernels share.
#pragma once

#include <cmath>
#include <cstdint>

#include "graph/kernels.h"

namespace offgrid::graph {

template <class A>
OFFGRID_KERNEL_FN A value_or(const void* values, int64_t i, A otherwise) {
  return values != nullptr ? static_cast<const A*>(values)[i] : otherwise;
}

// The leaky ReLU is this times its input.
template <class A>
OFFGRID_KERNEL_FN A slope_at(const Scores& scores, A input) {
  return input > 0 ? 1 : static_cast<A>(scores.negative_slope);
}

struct Edge {
  int64_t number;
  int64_t source;
  int64_t target;
};

// Callers by name can pass any tables, so all three are clamped.
OFFGRID_KERNEL_FN Edge sorted_edge(const SddmmParams& p, int64_t place) {
  const int64_t number =
      p.order != nullptr ? kernel::min<int64_t>(p.order[place], p.edges - 1) : place;
  return {number, kernel::min<int64_t>(p.neighbours[place], p.source_count - 1),
          kernel::min<int64_t>(p.target_of[number], p.target_count - 1)};
}

// The products of W::kLanes channels, from `channel` on.
template <class T, class W>
OFFGRID_KERNEL_FN auto edge_products(const SddmmParams& p, const Edge& edge, int64_t head,
                                     int64_t channel) {
  using A = kernel::Accumulator<T>;
  using Values = segment::Elements<T, A, W>;
  using Numbers = segment::Elements<EdgeNumber<T>, EdgeNumber<T>, W>;
  const int64_t offset = (edge.target * p.heads + head) * p.channels + channel;
  const auto products =
      Values::load(p.sources, (edge.source * p.heads + head) * p.channels + channel) *
      Values::load(p.targets, offset);
  return p.owners == nullptr
             ? products
             : W::select(Numbers::load(p.owners, offset) == Numbers::splat(edge.number), products,
                         Values::splat(0));
}

template <class A>
OFFGRID_KERNEL_FN void store_dot(const SddmmParams& p, const Edge& edge, int64_t head, A dot) {
  const int64_t own = edge.number * p.heads + head;
  if (p.scores.source != nullptr) {
    const auto at = [&](const void* values, int64_t node) {
      return static_cast<const A*>(values)[node * p.heads + head];
    };
    const A input = (at(p.scores.source, edge.source) + value_or<A>(p.scores.edge, own, 0)) +
                    at(p.scores.target, edge.target);
    const A slope = slope_at(p.scores, input);
    const A alpha = input * slope == -kernel::kInfinity<A>
                        ? 0
                        : std::exp(input * slope - at(p.lse, edge.target));
    const A factor = value_or<A>(p.factor, own, 1);
    static_cast<A*>(p.weights)[own] = alpha * factor;
    dot = alpha * (factor * dot - at(p.delta, edge.target)) * slope;
  }
  static_cast<A*>(p.dots)[own] = edge.number < *p.used ? dot : 0;
}

OFFGRID_KERNEL_FN void check_degree(const DegreeParams& p, int64_t node,
                                    const kernel::FaultSink& faults) {
  if (p.is_double ? static_cast<const double*>(p.degrees)[node] < 0
                  : static_cast<const float*>(p.degrees)[node] < 0) {
    faults.report({kernel::FaultKind::kNegativeDegree, node, 0, 0});
  }
}

}  // namespace offgrid::graph
