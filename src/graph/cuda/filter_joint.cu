// PaiNN's derivatives by the basis, by the direction and by x, from one gather of the targets'
// rows. The filters, and their gradient times the weight, are 3xTF32 products.
//
// A block owns a unit of row_units.cuh by source, and takes 16 edges and 128 channels at a time. A
// warp has two steps of 16 of those channels. Lane 4 g + t has channels 4 t to 4 t + 3 of edges g
// and g + 8, which is the layout both of the filters' accumulator and of their gradient's A
// operand. It copies those channels of its neighbours' rows a step ahead, with cp.async.
#include "core/kernel/cuda/fragments.cuh"
#include "graph/cuda/row_units.cuh"
#include "graph/filter/cuda_kernels.h"

namespace offgrid::graph {
namespace {

using kernel::kVec4;
using Mma = MmaTf32<true>;
using Coupling = EquivariantCoupling;
using Form = FilterForm<Coupling, float>;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSteps = 2;
constexpr int kSlab = kSteps * kWarps * kMmaK;
constexpr int kTiles = kMaxJointDepth / kMmaN;
constexpr int kEdgeThreads = kThreads / kMmaM;
static_assert(kEdgeThreads == kMmaN);

// The weights of one filter in one step. Both products read these, so that they fit the L1 cache.
struct alignas(16) StepWeights {
  float rows[kMaxJointDepth][kMmaK];
};

// A block owns a StepWeights.
__global__ void pack_filter_weights(const __grid_constant__ Form form, StepWeights* packed) {
  const int k = thread_in_block() / kMmaK;
  const int64_t channel = int64_t{blockIdx.x / Coupling::kFilters} * kMmaK + threadIdx.x % kMmaK;
  const int64_t column = blockIdx.x % Coupling::kFilters * form.channels + channel;
  packed[blockIdx.x].rows[k][threadIdx.x % kMmaK] =
      k < form.filters.depth && channel < form.channels
          ? form.filters.weight[k * form.filters.width + column]
          : 0;
}

struct StagedTile {
  Float4 high[kTiles][kWarpSize];  // the basis, as A operands
  Float4 low[kTiles][kWarpSize];
  Float4 directions[kMmaM];
};

// A warp's share of the derivatives by the basis, which that by the direction follows.
using WarpRows = float[kMmaM][kMaxJointDepth + 4];

// Eight threads move an edge's values. Each has every eighth of the basis, and up to one axis.
class EdgeMover {
 public:
  // The compiler would otherwise hold every address that follows from these through the products.
  __device__ __forceinline__ void forget_addresses() { thread_ = keep_in_register(thread_); }
  [[nodiscard]] __device__ __forceinline__ int row() const {
    return static_cast<int>(thread_ / kEdgeThreads);
  }
  [[nodiscard]] __device__ __forceinline__ int member() const {
    return static_cast<int>(thread_ % kEdgeThreads);
  }

  // -1 past the last.
  [[nodiscard]] __device__ __forceinline__ int edge_at(const EdgeRows& rows, int64_t first,
                                                       int64_t end) const {
    return first + row() < end ? static_cast<int>(rows.edge(first + row())) : -1;
  }

  __device__ __forceinline__ void load(const Form& form, int64_t edge) {
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      const int k = n * kMmaN + member();
      basis_.lane[n] = edge >= 0 && k < form.filters.depth
                           ? __ldg(form.filters.features + (edge * form.filters.depth + k))
                           : 0;
    }
    axis_ = edge >= 0 && member() < 3 ? __ldg(form.direction + (3 * edge + member())) : 0;
  }

  __device__ __forceinline__ void stage(StagedTile& tile) const {
    const Mma::FragB parts = Mma::split(basis_);
    const int lane = row() % 8 * kVec4 + member() % kVec4;
    const int element = row() / 8 + member() / kVec4 * 2;
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      tile.high[n][lane].lane[element] = parts.high.lane[n];
      tile.low[n][lane].lane[element] = parts.low.lane[n];
    }
    if (member() < kVec4) {
      tile.directions[row()].lane[member()] = axis_;
    }
  }

  // Adds up the warps' shares. Later slabs add to what the first wrote.
  __device__ __forceinline__ void write(const JointDerivativeParams& p, int64_t edge, bool adds,
                                        const WarpRows (&shares)[kWarps]) const {
    const int64_t depth = p.form.filters.depth;
#pragma unroll
    for (int n = 0; n <= kTiles; ++n) {
      const int k = n * kMmaN + member();
      if (edge >= 0 && (n < kTiles ? k < depth : member() < 3)) {
        float& out =
            n < kTiles ? p.of_basis[edge * depth + k] : p.of_direction[3 * edge + member()];
        float sum = adds ? out : 0;
#pragma unroll
        for (const WarpRows& share : shares) {
          sum += share[row()][k];
        }
        out = sum;
      }
    }
  }

 private:
  uint32_t thread_ = threadIdx.x;
  Float4 basis_{};
  float axis_;
};

// The filters of the lane's two edges. Column g of product i is channel 2 g + i. Small terms are
// added up apart, since tensor cores truncate.
__device__ __forceinline__ Lanes<Float4, 2> filters_of(const StagedTile& tile,
                                                       const StepWeights& weights) {
  Float4 small[2]{};
  Float4 large[2]{};
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const auto load = [&](int row) {
      return Unrolled<2>::load<float>(&weights.rows[n * kMmaN + row][2 * group_id()]);
    };
    const Lanes<float, 2> upper = load(thread_in_group());
    const Lanes<float, 2> lower = load(thread_in_group() + kVec4);
    const Mma::FragB b = Mma::split({{upper.lane[0], lower.lane[0], upper.lane[1], lower.lane[1]}});
    const Float4 high = tile.high[n][lane_id()];
    const Float4 low = tile.low[n][lane_id()];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      mma_tf32(small[i], low, b.high.lane[2 * i], b.high.lane[2 * i + 1]);
      mma_tf32(large[i], high, b.high.lane[2 * i], b.high.lane[2 * i + 1]);
      mma_tf32(small[i], high, b.low.lane[2 * i], b.low.lane[2 * i + 1]);
    }
  }
  return Lanes<Float4, 2>::generate([&](int half) {
    return Float4::generate([&](int c) {
      return large[c % 2].lane[2 * half + c / 2] + small[c % 2].lane[2 * half + c / 2];
    });
  });
}

// Each lane's own channels of its two neighbours, in one step.
struct Gathered {
  static constexpr int kPlanes = Coupling::kTargets;

  Float4 planes[kPlanes][2][kWarpSize];

  // Zeros for node -1, and beyond the channels.
  __device__ __forceinline__ void start_copy(const float* rows, int channels, int2 nodes,
                                             int channel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int node = half == 0 ? nodes.x : nodes.y;
      const float* const row = rows + (int64_t{node} * (kPlanes * channels) + channel);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        cp_async(shared_address(&planes[plane][half][lane_id()]), row + plane * channels,
                 node >= 0 && channel < channels);
      }
    }
    cp_async_commit();
  }
};

// One step of one tile, in a lane.
struct Step {
  const StagedTile& tile;
  const StepWeights* weights;  // by filter
  const Gathered& rows;

  [[nodiscard]] __device__ __forceinline__ Float4 row(int half, int plane) const {
    return rows.planes[plane][half][lane_id()];
  }
  [[nodiscard]] __device__ __forceinline__ Float4 axis(int half, int a) const {
    return Vec4::splat(tile.directions[group_id() + 8 * half].lane[a]);
  }
};

// A lane's share of the derivatives of its two edges.
struct EdgeSums {
  Float4 of_basis[kTiles];
  float of_direction[2][3];

  __device__ __forceinline__ void add_filter(const Float4 (&of_filter)[2],
                                             const StepWeights& weights) {
    Mma::FragB b[kTiles];
#pragma unroll
    for (int n = 0; n < kTiles; ++n) {
      b[n] = Mma::split(
          Vec4::load<float>(&weights.rows[n * kMmaN + group_id()][thread_in_group() * kVec4]));
    }
    const Mma::FragA a[]{Mma::frag_a<float>(bit_cast<RawVec4<float>>(of_filter[0]),
                                            bit_cast<RawVec4<float>>(of_filter[1]))};
    warp_gemm<Mma>(a, b, [&](int /*m*/, int n) -> auto& { return of_basis[n]; });
  }

  __device__ __forceinline__ void share(WarpRows& rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const row = rows[group_id() + 8 * half];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        row[i / 2 * kMmaN + 2 * thread_in_group() + i % 2] = of_basis[i / 2].lane[2 * half + i % 2];
      }
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const float sum = warp_sum<1, kVec4>(of_direction[half][a]);
        if (thread_in_group() == 0) {
          row[kMaxJointDepth + a] = sum;
        }
      }
    }
  }
};

// `own` is the lane's first channel in the source's row, or null beyond the channels.
template <bool kHasSums>
__device__ __forceinline__ void add_step(const Step& step, const float* own, int channels,
                                         Float4 (&sums)[Coupling::kSources], EdgeSums& edges) {
#pragma unroll
  for (int filter = 0; filter < Coupling::kFilters; ++filter) {
    const bool is_directed = filter == kDirectedFilter;
    Lanes<Float4, 2> filters{};
    if (kHasSums || is_directed) {
      filters = filters_of(step.tile, step.weights[filter]);
    }
    Float4 of_filter[2];
#pragma unroll
    for (int plane = filter; plane < (filter < 2 ? filter + 1 : Coupling::kSources); ++plane) {
      const Float4 x = own != nullptr ? Vec4::load<float>(own + plane * channels) : Float4{};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // What this plane of the source meets at the target.
        const Float4 met = is_directed ? step.axis(half, 0) * step.row(half, 1) +
                                             step.axis(half, 1) * step.row(half, 2) +
                                             step.axis(half, 2) * step.row(half, 3)
                                       : step.row(half, kernel::max(plane - 1, 0));
        sums[plane] = sums[plane] + filters.lane[half] * met;
        of_filter[half] = plane == filter ? x * met : of_filter[half] + x * met;
#pragma unroll
        for (int i = 0; is_directed && i < 3 * kVec4; ++i) {
          edges.of_direction[half][i % 3] += filters.lane[half].lane[i / 3] * x.lane[i / 3] *
                                             step.row(half, 1 + i % 3).lane[i / 3];
        }
      }
    }
    edges.add_filter(of_filter, step.weights[filter]);
  }
}

// The other ends of the lane's two edges, or -1.
__device__ __forceinline__ int2 neighbours_at(const EdgeRows& rows, int64_t first, int64_t end) {
  const auto at = [&](int64_t place) {
    return place < end ? static_cast<int>(rows.neighbour(place)) : -1;
  };
  return {at(first + group_id()), at(first + group_id() + 8)};
}

__device__ __forceinline__ void zero_spare_edges(const JointDerivativeParams& p) {
  for (int64_t edge = p.rows.start(p.rows.nodes) + thread_in_grid(); edge < p.rows.edges;
       edge += int64_t{gridDim.x} * kThreads) {
    for (int64_t k = 0; k < p.form.filters.depth; ++k) {
      p.of_basis[edge * p.form.filters.depth + k] = 0;
    }
    for (int a = 0; a < 3; ++a) {
      p.of_direction[3 * edge + a] = 0;
    }
  }
}

// Two of each take turns, so that a tile needs one barrier.
struct TileShared {
  Gathered rows[kWarps][kSteps];
  StagedTile tiles[2];
  WarpRows shares[2][kWarps];
  RowUnit unit;
};

template <bool kHasSums>
__global__ void __launch_bounds__(kThreads, 3)
    joint_filter_derivatives(const __grid_constant__ JointDerivativeParams p,
                             const StepWeights* weights,
                             const __grid_constant__ RowResults<float> results) {
  constexpr int kPlanes = Coupling::kSources;
  auto& [rows, tiles, shares, unit] = *dynamic_shared<TileShared>();
  const auto channels = static_cast<int>(p.form.channels);
  zero_spare_edges(p);
  if (thread_in_block() == 0) {
    unit = row_unit(p.rows, blockIdx.x);
  }
  __syncthreads();
  // In a form that the compiler knows to be uniform.
  const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
  for (int slab = 0; slab < p.form.channels && unit.has_result(); slab += kSlab) {
    const auto first_channel = [&](int s) { return slab + (s * kWarps + warp) * kMmaK; };
    Float4 sums[kSteps][kPlanes]{};
    EdgeMover mover;
    int last_edge = -1;
    int edge = mover.edge_at(p.rows, unit.begin, unit.end);
    int next_edge = mover.edge_at(p.rows, unit.begin + kMmaM, unit.end);
    mover.load(p.form, edge);
    int2 neighbours = neighbours_at(p.rows, unit.begin, unit.end);
    const auto gather = [&, own = rows[warp]](int s, int2 nodes) {
      own[s].start_copy(p.form.g, channels, nodes, first_channel(s) + thread_in_group() * kVec4);
    };
    gather(0, neighbours);
    for (int turn = 0;; ++turn) {
      const int64_t first = unit.begin + turn * kMmaM;
      StagedTile& tile = tiles[turn % 2];
      mover.forget_addresses();
      mover.stage(tile);
      __syncthreads();
      mover.write(p, last_edge, slab > 0, shares[(turn + 1) % 2]);
      if (first >= unit.end) {
        break;
      }
      mover.load(p.form, next_edge);
      last_edge = edge;
      edge = next_edge;
      next_edge = mover.edge_at(p.rows, first + 2 * kMmaM, unit.end);
      const int2 next_neighbours = neighbours_at(p.rows, first + kMmaM, unit.end);
      EdgeSums edges{};
      // The steps' sums take turns in the first place, which spares registers and code.
#pragma unroll 1
      for (int s = 0; s < kSteps; ++s) {
        neighbours = s == 0 ? neighbours : next_neighbours;
        gather(1 - s, neighbours);
        cp_async_wait<1>();
        if (first_channel(s) < channels) {
          const Step step{tile, weights + first_channel(s) / kMmaK * Coupling::kFilters,
                          rows[warp][s]};
          const int channel = first_channel(s) + thread_in_group() * kVec4;
          const float* const own = p.form.x + (unit.node * (kPlanes * channels) + channel);
          add_step<kHasSums>(step, channel < channels ? own : nullptr, channels, sums[0], edges);
        }
        static_assert(kSteps == 2);
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          const Float4 done = sums[0][plane];
          sums[0][plane] = sums[1][plane];
          sums[1][plane] = done;
        }
      }
      edges.share(shares[turn % 2][warp]);
    }
    cp_async_wait<0>();
#pragma unroll
    for (int i = 0; kHasSums && i < kSteps * kPlanes; ++i) {
      const Float4 sum = Vec4::each(sums[i / kPlanes][i % kPlanes],
                                    [](float lane) { return warp_sum<kVec4>(lane); });
      if (const int64_t channel = first_channel(i / kPlanes) + thread_in_group() * kVec4;
          group_id() == 0 && channel < p.form.channels) {
        results.store(unit, i % kPlanes * p.form.channels + channel, sum);
      }
    }
  }
}

}  // namespace

void run(const JointDerivativeParams& params, const kernel::CudaContext& context) {
  const int64_t channels = params.form.channels;
  const int64_t steps = ceil_div<int64_t>(channels, kMmaK) * Coupling::kFilters;
  // NOLINTNEXTLINE(misc-const-correctness): a kernel writes it.
  auto* weights = context.scratch->take<StepWeights>(steps);
  launch(pack_filter_weights, steps, kMaxJointDepth * kMmaK, context, params.form, weights);
  const TiledRows rows(params.rows);
  const bool has_sums = params.of_x != nullptr;
  const RowResults<float> results(rows, has_sums ? Coupling::kSources * channels : 0, params.of_x,
                                  context);
  launch(has_sums ? joint_filter_derivatives<true> : joint_filter_derivatives<false>, rows.units(),
         BlockShape{kThreads, sizeof(TileShared)}, context, params, weights, results);
  if (has_sums) {
    results.add_parts(rows, context);
  }
}

}  // namespace offgrid::graph
