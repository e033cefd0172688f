// The derivatives of the filter form that are sums over edges: by either end, and by the weight.
//
// A lane owns one channel, and keeps that channel's weights, or their gradient, in registers. Its
// warp brings the basis of 16 edges into shared memory, from where every lane reads the same
// values. A basis that is too deep for the registers is taken in several passes.
#include "graph/cuda/row_units.cuh"
#include "graph/filter/cuda_kernels.h"

namespace offgrid::graph {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStagedEdges = 16;
constexpr int kBatch = 4;  // edges whose rows are on their way at once

// With kOnlyDirected, the other filters are left out.
template <class CouplingType, bool kOnlyDirected>
struct Terms : CouplingType {
  using Form = FilterForm<CouplingType, float>;
  static constexpr int kDepth = CouplingType::kFilters == 1 ? 64 : 24;

  static __device__ __forceinline__ constexpr bool uses(int filter) {
    return !kOnlyDirected || filter == kDirectedFilter;
  }
};

template <class Terms>
struct StagedEdges {
  struct alignas(16) Geometry {
    float direction[3];
    int neighbour;

    [[nodiscard]] __device__ __forceinline__ float along(int axis, float value) const {
      return axis < 0 ? value : value * direction[axis];
    }
  };

  Lanes<float, Terms::kDepth> basis[kStagedEdges];
  Geometry geometry[kStagedEdges];
  int target[kStagedEdges];

  // Lane i brings edge i. Those from `count` on repeat the last, and get a basis of zeros.
  __device__ __forceinline__ void fill(const typename Terms::Form& form, int64_t from, int count,
                                       int64_t edge, int64_t neighbour, int64_t own_target = 0) {
    const int64_t depth = form.filters.depth;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStagedEdges; ++i) {
      const float* row = form.filters.features +
                         (__shfl_sync(kWholeWarp, static_cast<uint32_t>(edge), i) * depth + from);
#pragma unroll
      for (int first = 0; first < Terms::kDepth; first += kWarpSize) {
        if (const int k = first + lane_id(); k < Terms::kDepth) {
          basis[i].lane[k] = i < count && from + k < depth ? __ldg(row + k) : 0;
        }
      }
    }
    if (lane_id() < kStagedEdges) {
      Geometry own{{}, static_cast<int>(neighbour)};
#pragma unroll
      for (int axis = 0; Terms::kFilters > 1 && axis < 3; ++axis) {
        own.direction[axis] = __ldg(form.direction + (3 * edge + axis));
      }
      geometry[lane_id()] = own;
      target[lane_id()] = static_cast<int>(own_target);
    }
    __syncwarp();
  }
};

// A warp's number, and its lane's channel. Lanes past the last channel repeat it.
struct ChannelLane {
  explicit __device__ ChannelLane(int64_t channels) {
    const int64_t warp = thread_in_grid() / kWarpSize;
    const auto groups = ceil_div<int64_t>(channels, kWarpSize);
    item = warp / groups;
    const int64_t own = (warp - item * groups) * kWarpSize + lane_id();
    exists = own < channels;
    channel = kernel::min(own, channels - 1);
  }

  int64_t item;
  int64_t channel;
  bool exists;
};

// The planes of a node in one channel. The compiler drops the loads that no term uses.
template <int kPlanes>
__device__ __forceinline__ Lanes<float, kPlanes> planes_at(const float* rows, int64_t node,
                                                           int64_t channels, int64_t channel) {
  const float* first = rows + (node * kPlanes * channels + channel);
  return Lanes<float, kPlanes>::generate(
      [&](int plane) { return __ldg(first + plane * channels); });
}

// A warp owns 32 channels of a unit of row_units.cuh.
template <class Terms, bool kBySource>
__global__ void __launch_bounds__(kThreads)
    sum_filtered(const __grid_constant__ typename Terms::Form form,
                 const __grid_constant__ EdgeRows rows,
                 const __grid_constant__ RowResults<float> results) {
  constexpr int kOwn = kBySource ? Terms::kSources : Terms::kTargets;
  constexpr int kOther = kBySource ? Terms::kTargets : Terms::kSources;
  __shared__ StagedEdges<Terms> all_staged[kWarps];
  StagedEdges<Terms>& staged = all_staged[warp_id()];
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
    for (int64_t first = unit.begin; first < unit.end; first += kStagedEdges) {
      const auto count = static_cast<int>(kernel::min<int64_t>(unit.end - first, kStagedEdges));
      const int64_t place = first + kernel::min(lane_id(), count - 1);
      staged.fill(form, from, count, rows.edge(place), rows.neighbour(place));
      for (int batch = 0; batch < count; batch += kBatch) {
        Lanes<float, kOther> others[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          others[i] =
              planes_at<kOther>(kBySource ? form.g : form.x, staged.geometry[batch + i].neighbour,
                                form.channels, lane.channel);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto basis = staged.basis[batch + i];
          const auto geometry = staged.geometry[batch + i];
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
                  geometry.along(term.direction, filters[term.filter]) *
                  others[i].lane[kBySource ? term.target : term.source];
            }
          }
        }
      }
    }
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
__global__ void __launch_bounds__(kThreads)
    sum_weight_derivative(const __grid_constant__ typename Terms::Form form,
                          const __grid_constant__ EdgeEnds ends, int64_t edges, int64_t chunk,
                          float* parts) {
  __shared__ StagedEdges<Terms> all_staged[kWarps];
  StagedEdges<Terms>& staged = all_staged[warp_id()];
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
  for (int64_t first = part * chunk; first < end; first += kStagedEdges) {
    const auto count = static_cast<int>(kernel::min<int64_t>(end - first, kStagedEdges));
    const int64_t edge = first + kernel::min(lane_id(), count - 1);
    staged.fill(form, from, count, edge, ends.source(edge), ends.target(edge));
    for (int batch = 0; batch < count; batch += kBatch) {
      float of_filters[kBatch][Terms::kFilters]{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto geometry = staged.geometry[batch + i];
        const auto x =
            planes_at<Terms::kSources>(form.x, geometry.neighbour, form.channels, lane.channel);
        const auto g = planes_at<Terms::kTargets>(form.g, staged.target[batch + i], form.channels,
                                                  lane.channel);
#pragma unroll
        for (int t = 0; t < Terms::kTerms; ++t) {
          const CouplingTerm term = Terms::term(t);
          of_filters[i][term.filter] +=
              x.lane[term.source] * geometry.along(term.direction, g.lane[term.target]);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto basis = staged.basis[batch + i];
#pragma unroll
        for (int k = 0; k < Terms::kDepth * Terms::kFilters; ++k) {
          if (const int filter = k % Terms::kFilters; Terms::uses(filter)) {
            sums[filter][k / Terms::kFilters] +=
                basis.lane[k / Terms::kFilters] * of_filters[i][filter];
          }
        }
      }
    }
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
