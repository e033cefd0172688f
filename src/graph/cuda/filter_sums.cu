// The derivatives of the filter form that are sums over edges: by either end, and by the weight.
//
// A lane owns one channel, and keeps that channel's weights, or their gradient, in registers. Its
// warp brings all that eight edges need into shared memory with cp.async, so that it waits for
// memory only once. A basis that is too deep for the registers is taken in several passes.
#include "core/kernel/cuda/ptx.cuh"
#include "graph/cuda/row_units.cuh"
#include "graph/filter/cuda_kernels.h"

namespace offgrid::graph {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStagedEdges = 8;
constexpr int kEdgeLanes = 8;  // that copy one edge
constexpr int kLaneEdges = kStagedEdges * kEdgeLanes / kWarpSize;

// With kOnlyDirected, the other filters are left out.
template <class CouplingType, bool kOnlyDirected>
struct Terms : CouplingType {
  using Form = FilterForm<CouplingType, float>;
  static constexpr int kDepth = CouplingType::kFilters == 1 ? 64 : 24;

  static __device__ __forceinline__ constexpr bool uses(int filter) {
    return !kOnlyDirected || filter == kDirectedFilter;
  }
  static __device__ __forceinline__ constexpr bool uses_plane(bool of_source, int plane) {
    return !kOnlyDirected || (of_source ? plane == 1 : plane > 0);
  }
};

// A warp's number, and its 32 channels. Lanes past the last channel repeat it.
struct ChannelLane {
  explicit __device__ ChannelLane(int64_t channels) {
    const int64_t warp = thread_in_grid() / kWarpSize;
    const auto groups = ceil_div<int64_t>(channels, kWarpSize);
    item = warp / groups;
    first = (warp - item * groups) * kWarpSize;
    exists = first + lane_id() < channels;
    channel = kernel::min(first + lane_id(), channels - 1);
  }

  int64_t item;
  int64_t first;
  int64_t channel;
  bool exists;
};

// The edges that a lane helps to copy. One that does not exist becomes zeros.
struct LaneEdges {
  uint32_t edges[kLaneEdges];
  uint32_t sources[kLaneEdges];
  uint32_t targets[kLaneEdges];
  bool exists[kLaneEdges];

  // `ends_at` gives {edge, source, target} for a place from `first` to `end`.
  template <class EndsAt>
  __device__ __forceinline__ LaneEdges(int64_t first, int64_t end, const EndsAt& ends_at) {
#pragma unroll
    for (int i = 0; i < kLaneEdges; ++i) {
      const uint3 ends = ends_at(kernel::min(first + slot(i), end - 1));
      edges[i] = ends.x;
      sources[i] = ends.y;
      targets[i] = ends.z;
      exists[i] = first + slot(i) < end;
    }
  }

  static __device__ __forceinline__ int slot(int i) {
    return lane_id() / kEdgeLanes * kLaneEdges + i;
  }
};

// A basis has rows of any length, so it is copied a word at a time.
__device__ __forceinline__ void cp_async_word(float& target, const float* source, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&target)),
               "l"(source), "r"(exists ? 4 : 0));
}

template <class Terms, bool kHasSources, bool kHasTargets>
struct StagedEdges {
  static constexpr int kFirstOfTarget = kHasSources ? Terms::kSources : 0;
  static constexpr int kPlanes = kFirstOfTarget + (kHasTargets ? Terms::kTargets : 0);

  struct Edge {
    Lanes<float, Terms::kDepth> basis;
    Lanes<float, 4> direction;
    float planes[kPlanes][kWarpSize];

    [[nodiscard]] __device__ __forceinline__ float source(int plane) const {
      return planes[plane][lane_id()];
    }
    [[nodiscard]] __device__ __forceinline__ float target(int plane) const {
      return source(kFirstOfTarget + plane);
    }
  };

  Edge edges[kStagedEdges];

  __device__ __forceinline__ void start_copy(const typename Terms::Form& form, const LaneEdges& own,
                                             int64_t from, int64_t first_channel) {
    const int member = lane_id() % kEdgeLanes;
    const int64_t channel = first_channel + int64_t{member} * 4;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLaneEdges; ++i) {
      Edge& edge = edges[LaneEdges::slot(i)];
      const float* basis =
          form.filters.features + (own.edges[i] * form.filters.depth + from + member);
#pragma unroll
      for (int k = 0; k < Terms::kDepth; k += kEdgeLanes) {
        cp_async_word(edge.basis.lane[k + member], basis + k,
                      own.exists[i] && from + member + k < form.filters.depth);
      }
      if (Terms::kFilters > 1 && member < 3) {
        cp_async_word(edge.direction.lane[member],
                      form.direction + (int64_t{3} * own.edges[i] + member), own.exists[i]);
      }
      const float* source = form.x + (own.sources[i] * (Terms::kSources * form.channels) + channel);
      const float* target = form.g + (own.targets[i] * (Terms::kTargets * form.channels) + channel);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const bool of_source = plane < kFirstOfTarget;
        if (const int number = of_source ? plane : plane - kFirstOfTarget;
            Terms::uses_plane(of_source, number)) {
          cp_async(shared_address(&edge.planes[plane][member * 4]),
                   (of_source ? source : target) + number * form.channels,
                   own.exists[i] && channel < form.channels);
        }
      }
    }
    cp_async_commit();
  }

  // Calls body(edge) for the places from `begin` to `end`, and for up to one edge of zeros.
  template <class EndsAt, class Body>
  __device__ __forceinline__ void for_each(const typename Terms::Form& form, int64_t begin,
                                           int64_t end, int64_t from, int64_t first_channel,
                                           const EndsAt& ends_at, const Body& body) {
    LaneEdges own(begin, end, ends_at);
    for (int64_t first = begin; first < end; first += kStagedEdges) {
      start_copy(form, own, from, first_channel);
      own = LaneEdges(first + kStagedEdges, end, ends_at);
      cp_async_wait<0>();
      __syncwarp();
      const auto count = static_cast<int>(kernel::min<int64_t>(end - first, kStagedEdges));
#pragma unroll 1
      for (int i = 0; i < count; i += 2) {
        body(edges[i]);
        body(edges[i + 1]);
      }
    }
  }
};

__device__ __forceinline__ float along(const Lanes<float, 4>& direction, int axis, float value) {
  return axis < 0 ? value : value * direction.lane[axis];
}

__device__ __forceinline__ uint3 narrow_ends(int64_t edge, int64_t source, int64_t target) {
  return {static_cast<uint32_t>(edge), static_cast<uint32_t>(source),
          static_cast<uint32_t>(target)};
}

// A warp owns 32 channels of a unit of row_units.cuh.
template <class Terms, bool kBySource>
__global__ void __launch_bounds__(kThreads, 3)
    sum_filtered(const __grid_constant__ typename Terms::Form form,
                 const __grid_constant__ EdgeRows rows,
                 const __grid_constant__ RowResults<float> results) {
  constexpr int kOwn = kBySource ? Terms::kSources : Terms::kTargets;
  __shared__ StagedEdges<Terms, !kBySource, kBySource> staged[kWarps];
  const ChannelLane lane(form.channels);
  const RowUnit unit = row_unit(rows, lane.item);
  float sums[kOwn]{};
  for (int64_t from = 0; from < form.filters.depth && unit.begin < unit.end;
       from += Terms::kDepth) {
    float weights[Terms::kFilters][Terms::kDepth];
    const float* column = form.filters.weight + (from * form.filters.width + lane.channel);
#pragma unroll
    for (int k = 0; k < Terms::kDepth; ++k, column += form.filters.width) {
#pragma unroll
      for (int filter = 0; filter < Terms::kFilters; ++filter) {
        weights[filter][k] =
            from + k < form.filters.depth ? __ldg(column + filter * form.channels) : 0;
      }
    }
    staged[warp_id()].for_each(
        form, unit.begin, unit.end, from, lane.first,
        [&](int64_t place) {
          return narrow_ends(rows.edge(place), rows.neighbour(place), rows.neighbour(place));
        },
        [&](const auto& edge) {
          const auto basis = edge.basis;
          const auto direction = edge.direction;
          float filters[Terms::kFilters]{};
#pragma unroll
          for (int k = 0; k < Terms::kDepth * Terms::kFilters; ++k) {
            filters[k % Terms::kFilters] +=
                basis.lane[k / Terms::kFilters] * weights[k % Terms::kFilters][k / Terms::kFilters];
          }
#pragma unroll
          for (int t = 0; t < Terms::kTerms; ++t) {
            if (const CouplingTerm term = Terms::term(t); Terms::uses(term.filter)) {
              sums[kBySource ? term.source : term.target] +=
                  along(direction, term.direction, filters[term.filter]) *
                  (kBySource ? edge.target(term.target) : edge.source(term.source));
            }
          }
        });
  }
#pragma unroll
  for (int plane = 0; plane < kOwn; ++plane) {
    if (lane.exists) {
      results.store(unit, plane * form.channels + lane.channel, Lanes<float, 1>{{sums[plane]}});
    }
  }
}

// A warp owns 32 channels of one pass over one chunk of edges.
template <class Terms>
__global__ void __launch_bounds__(kThreads, 3)
    sum_weight_derivative(const __grid_constant__ typename Terms::Form form,
                          const __grid_constant__ EdgeEnds ends, int64_t edges, int64_t chunk,
                          float* parts) {
  __shared__ StagedEdges<Terms, true, true> staged[kWarps];
  const ChannelLane lane(form.channels);
  const int64_t depth = form.filters.depth;
  const auto passes = ceil_div<int64_t>(depth, Terms::kDepth);
  const int64_t part = lane.item / passes;
  const int64_t from = lane.item % passes * Terms::kDepth;
  if (part * chunk >= edges) {
    return;
  }
  const int64_t end = kernel::min((part + 1) * chunk, kernel::min(*ends.used, edges));
  float sums[Terms::kFilters][Terms::kDepth]{};
  if (part * chunk < end) {
    staged[warp_id()].for_each(
        form, part * chunk, end, from, lane.first,
        [&](int64_t edge) { return narrow_ends(edge, ends.source(edge), ends.target(edge)); },
        [&](const auto& edge) {
          const auto basis = edge.basis;
          const auto direction = edge.direction;
          float of_filters[Terms::kFilters]{};
#pragma unroll
          for (int t = 0; t < Terms::kTerms; ++t) {
            const CouplingTerm term = Terms::term(t);
            of_filters[term.filter] += edge.source(term.source) *
                                       along(direction, term.direction, edge.target(term.target));
          }
#pragma unroll
          for (int k = 0; k < Terms::kDepth * Terms::kFilters; ++k) {
            if (const int filter = k % Terms::kFilters; Terms::uses(filter)) {
              sums[filter][k / Terms::kFilters] +=
                  basis.lane[k / Terms::kFilters] * of_filters[filter];
            }
          }
        });
  }
  float* column = parts + ((part * depth + from) * form.filters.width + lane.channel);
#pragma unroll
  for (int k = 0; k < Terms::kDepth; ++k, column += form.filters.width) {
#pragma unroll
    for (int filter = 0; filter < Terms::kFilters; ++filter) {
      if (lane.exists && from + k < depth) {
        column[filter * form.channels] = sums[filter][k];
      }
    }
  }
}

// Calls visitor(Terms{}).
template <class Coupling, class Visitor>
void visit_terms(const FilterForm<Coupling, float>& form, const Visitor& visitor) {
  if (form.only_directed) {
    visitor(Terms<Coupling, (Coupling::kFilters > 1)>{});
  } else {
    visitor(Terms<Coupling, false>{});
  }
}

int64_t blocks_for(int64_t items, int64_t channels) {
  return ceil_div<int64_t>(items * ceil_div<int64_t>(channels, kWarpSize), kWarps);
}

}  // namespace

template <class Coupling>
void run(const FilterSumParams<Coupling>& params, const kernel::CudaContext& context) {
  const int64_t channels = params.form.channels;
  const RowResults<float> results(
      params.rows, (params.is_by_source ? Coupling::kSources : Coupling::kTargets) * channels,
      params.out, context);
  visit_terms(params.form, [&](auto terms) {
    using Chosen = decltype(terms);
    launch(params.is_by_source ? sum_filtered<Chosen, true> : sum_filtered<Chosen, false>,
           blocks_for(row_tiles(params.rows) + params.rows.nodes, channels), kThreads, context,
           params.form, params.rows, results);
  });
  results.add_parts(params.rows, context);
}

template <class Coupling>
void run(const WeightDerivativeParams<Coupling>& params, const kernel::CudaContext& context) {
  visit_terms(params.form, [&](auto terms) {
    using Chosen = decltype(terms);
    const auto passes = ceil_div<int64_t>(params.form.filters.depth, Chosen::kDepth);
    launch(sum_weight_derivative<Chosen>,
           blocks_for(ceil_div(params.edges, params.chunk) * passes, params.form.channels),
           kThreads, context, params.form, params.ends, params.edges, params.chunk, params.parts);
  });
}

template void run(const FilterSumParams<ScalarCoupling>&, const kernel::CudaContext&);
template void run(const FilterSumParams<EquivariantCoupling>&, const kernel::CudaContext&);
template void run(const WeightDerivativeParams<ScalarCoupling>&, const kernel::CudaContext&);
template void run(const WeightDerivativeParams<EquivariantCoupling>&, const kernel::CudaContext&);

}  // namespace offgrid::graph
