// The derivatives of the form with interpolated filters.
//
// An edge reads six rows of the table for one of x, so a block keeps a slice of 32 channels of the
// table in shared memory, and goes through many units of row_units.cuh. A team of eight lanes owns
// a unit. The table's own gradient is a sum over the edges of each interval, which are sorted.
#include "core/kernel/cuda/fragments.cuh"
#include "graph/cuda/row_units.cuh"
#include "graph/filter/table_kernels.h"

namespace offgrid::graph {
namespace {

using kernel::kVec4;

constexpr int kTeam = 8;
constexpr int kSlice = kTeam * kVec4;
constexpr int kSlab = kWarpSize * kVec4;
constexpr int kSliceThreads = 768;  // which leaves registers for a batch of rows
constexpr int kThreads = 128;
constexpr int kBatch = kTeam / 2;  // edges whose rows are on their way at once

// NaN counts as inside, so that it reaches the result.
__device__ __forceinline__ bool is_outside(float position, int intervals) {
  return position < 0 || position >= static_cast<float>(intervals);
}

__device__ __forceinline__ int interval_of(float position, int intervals) {
  return kernel::clamp(__float2int_rd(position), 0, intervals - 1);
}

struct Taps {
  __device__ __forceinline__ Taps(const TableForm& form, float position)
      : first(interval_of(position, form.intervals)) {
    const float fraction = position - static_cast<float>(first);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      weights[tap] = form.polynomials[tap][kTaps - 1];
#pragma unroll
      for (int power = kTaps - 2; power >= 0; --power) {
        weights[tap] = weights[tap] * fraction + form.polynomials[tap][power];
      }
    }
  }

  int first;
  float weights[kTaps];
};

// The table's channels of a block. Without kIsStaged they stay where they are.
template <bool kIsStaged>
class TableSlice {
 public:
  explicit __device__ TableSlice(const TableForm& form)
      : count(static_cast<int>(ceil_div<int64_t>(form.channels, kSlice))),
        number(static_cast<int>(blockIdx.x) % count),
        member(thread_in_block() % kTeam),
        exists(number * kSlice + member * kVec4 < form.channels),
        channel(exists ? number * kSlice + member * kVec4 : 0),
        form_(form) {
    if constexpr (kIsStaged) {
#pragma unroll 4
      for (int row = thread_in_block() / kTeam; row < form.intervals + kTaps - 1;
           row += kSliceThreads / kTeam) {
        cp_async(shared_address(dynamic_shared<Float4>() + (row * kTeam + member)),
                 form.table + (row * form.channels + channel));
      }
      cp_async_commit();
      cp_async_wait_block();
    }
  }

  [[nodiscard]] __device__ __forceinline__ Float4 filter(float position) const {
    const Taps taps(form_, position);
    Float4 sum{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int row = taps.first + tap;
      sum =
          sum + Vec4::splat(taps.weights[tap]) *
                    (kIsStaged ? dynamic_shared<Float4>()[row * kTeam + member]
                               : Vec4::load<float>(form_.table + (row * form_.channels + channel)));
    }
    return sum;
  }

  int count;
  int number;
  int member;
  bool exists;
  int channel;

 private:
  const TableForm& form_;
};

// The edge of a unit that a lane brings for its team. Without one, the neighbour and the position
// are -1.
struct LaneEdge {
  __device__ __forceinline__ LaneEdge(const TableForm& form, const EdgeRows& rows,
                                      const RowUnit& unit, int i) {
    if (unit.begin + i < unit.end) {
      edge = static_cast<uint32_t>(rows.edge(unit.begin + i));
      neighbour = static_cast<int>(rows.neighbour(unit.begin + i));
      position = __ldg(form.positions + edge);
      scale = form.scale != nullptr ? __ldg(form.scale + edge) : 1;
    }
  }

  uint32_t edge = 0;
  int neighbour = -1;
  float position = -1;
  float scale = 0;
};

// Calls body(filter * x, whether it counts, the lanes' edges, the member that has this one) for
// each edge of a team's unit. The warp goes on until all its teams are done.
template <class Slice, class Body>
__device__ __forceinline__ void for_each_message(const TableForm& form, const EdgeRows& rows,
                                                 const RowUnit& unit, const Slice& slice,
                                                 const Body& body) {
  const int longest = __reduce_max_sync(
      kWholeWarp, static_cast<int>(kernel::max<int64_t>(unit.end - unit.begin, 0)));
  LaneEdge next(form, rows, unit, slice.member);
  // Rows are loaded a turn of the loop ahead, which the compiler cannot undo.
  Float4 x[kBatch];
  const auto load_row = [&](int neighbour, int i, int batch) {
    const int other = kernel::max(__shfl_sync(kWholeWarp, neighbour, batch + i, kTeam), 0);
    x[i] = Vec4::load<float>(form.x + (other * form.channels + slice.channel));
  };
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    load_row(next.neighbour, i, 0);
  }
  for (int first = 0; first < longest; first += kTeam) {
    const LaneEdge own = next;
    next = LaneEdge(form, rows, unit, first + kTeam + slice.member);
#pragma unroll 1
    for (int batch = 0; batch < kTeam && first + batch < longest; batch += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float position = __shfl_sync(kWholeWarp, own.position, batch + i, kTeam);
        const Float4 message = slice.filter(position) * x[i];
        load_row(batch == 0 ? own.neighbour : next.neighbour, i, kBatch - batch);
        body(message, !is_outside(position, form.intervals), own, batch + i);
      }
    }
  }
}

// With kByScale, the results are [slices, edges]: each slice's share of the derivative by the
// scale.
template <bool kIsStaged, bool kByScale>
__global__ void __launch_bounds__(kSliceThreads, 1)
    interpolate_filters(const __grid_constant__ TableForm form,
                        const __grid_constant__ EdgeRows rows,
                        const __grid_constant__ RowResults<float> results) {
  constexpr int kWarpTeams = kWarpSize / kTeam;
  const TableSlice<kIsStaged> slice(form);
  const int64_t units = row_tiles(rows) + rows.nodes;
  // The warps of a block lie far apart, so that the last round is spread over all blocks.
  const int64_t blocks = int64_t{gridDim.x} / slice.count;
  for (int64_t base = (warp_id() * blocks + blockIdx.x / slice.count) * kWarpTeams; base < units;
       base += blocks * (kSliceThreads / kTeam)) {
    const RowUnit unit = row_unit(rows, base + lane_id() / kTeam);
    if constexpr (kByScale) {
      const Float4 g = slice.exists
                           ? Vec4::load<float>(form.g + (unit.node * form.channels + slice.channel))
                           : Float4{};
      for_each_message(form, rows, unit, slice,
                       [&](const Float4& message, bool counts, const LaneEdge& own, int member) {
                         const Float4 terms = message * g;
                         const float dot = warp_sum<1, kTeam>((terms.lane[0] + terms.lane[1]) +
                                                              (terms.lane[2] + terms.lane[3]));
                         store_if(slice.member == member && own.neighbour >= 0,
                                  results.out + (slice.number * rows.edges + own.edge),
                                  counts ? dot : 0.0F);
                       });
    } else {
      Float4 sum{};
      for_each_message(form, rows, unit, slice,
                       [&](const Float4& message, bool counts, const LaneEdge& own, int member) {
                         const float scale = __shfl_sync(kWholeWarp, own.scale, member, kTeam);
                         sum = counts ? sum + message * Vec4::splat(scale) : sum;
                       });
      if (slice.exists) {
        results.store(unit, slice.channel, sum);
      }
    }
  }
}

// A thread owns an edge.
__global__ void add_slices(const __grid_constant__ EdgeRows rows, const float* of_slices,
                           int slices, float* out) {
  if (const int64_t edge = thread_in_grid(); edge < rows.edges) {
    float sum = 0;
    for (int slice = 0; slice < slices && edge < rows.start(rows.nodes); ++slice) {
      sum += of_slices[slice * rows.edges + edge];
    }
    out[edge] = sum;
  }
}

template <bool kByScale>
void launch_slices(const TableForm& form, const EdgeRows& rows, const RowResults<float>& results,
                   const kernel::CudaContext& context) {
  const auto slices = ceil_div<int64_t>(form.channels, kSlice);
  const int64_t bytes = int64_t{form.intervals + kTaps - 1} * kSlice * int64_t{sizeof(float)};
  const auto wanted = ceil_div<int64_t>(row_tiles(rows) + rows.nodes, kSliceThreads / kTeam);
  // Staging pays if a block reads the table's rows more than about once.
  if (bytes <= device_limits().shared_bytes && rows.edges * kTaps > wanted * form.intervals) {
    const BlockShape shape{kSliceThreads, bytes};
    const int resident = resident_blocks(interpolate_filters<true, kByScale>, shape, context);
    // An SM that is short of a whole block's work still does better than an idle one.
    const int64_t blocks = kernel::min(kernel::max<int64_t>(resident / slices, 1), 2 * wanted);
    launch(interpolate_filters<true, kByScale>, blocks * slices, shape, context, form, rows,
           results);
  } else {
    launch(interpolate_filters<false, kByScale>, wanted * slices, kSliceThreads, context, form,
           rows, results);
  }
}

__global__ void find_intervals(const __grid_constant__ FindIntervalsParams p) {
  if (const int64_t edge = thread_in_grid(); edge < p.edges) {
    const float position = p.positions[edge];
    p.out[edge] = edge >= *p.used || is_outside(position, p.intervals)
                      ? p.intervals
                      : interval_of(position, p.intervals);
  }
}

// A block owns 128 channels of a unit of the edges by interval, with a sum for each tap. Its warps
// take turns at the edges.
__global__ void __launch_bounds__(kThreads)
    sum_intervals(const __grid_constant__ TableGradientParams p,
                  const __grid_constant__ RowResults<float> results) {
  constexpr int kRows = 2 * kBatch;
  const TableForm& form = p.form;
  constexpr int kWarps = kThreads / kWarpSize;
  constexpr int kTurn = 2 * kRows;
  __shared__ Float4 of_warps[kWarps][kTaps][kWarpSize];
  const auto slabs = static_cast<uint32_t>(ceil_div<int64_t>(form.channels, kSlab));
  const int64_t own = int64_t{blockIdx.x % slabs} * kSlab + int64_t{lane_id()} * kVec4;
  const int64_t channel = own < form.channels ? own : 0;
  const RowUnit unit = row_unit(p.by_interval, blockIdx.x / slabs);
  Float4 sums[kTaps]{};
  for (int64_t first = unit.begin + int64_t{warp_id()} * kTurn;
       first < unit.end && unit.node < form.intervals; first += int64_t{kWarps} * kTurn) {
    // Each lane brings one edge. Those past the last repeat it, with a scale of 0.
    const auto count = static_cast<int>(kernel::min<int64_t>(unit.end - first, kTurn));
    const int64_t edge = p.by_interval.edge(first + kernel::min(lane_id(), count - 1));
    const auto source = static_cast<int>(p.ends.source(edge));
    const auto target = static_cast<int>(p.ends.target(edge));
    const float scale = form.scale != nullptr ? __ldg(form.scale + edge) : 1;
    Taps taps(form, __ldg(form.positions + edge));
#pragma unroll
    for (float& weight : taps.weights) {
      weight = lane_id() < count ? weight * scale : 0;
    }
    for (int batch = 0; batch < count; batch += kRows) {
      Float4 products[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        products[i] =
            Vec4::load<float>(
                form.x + (__shfl_sync(kWholeWarp, source, batch + i) * form.channels + channel)) *
            Vec4::load<float>(
                form.g + (__shfl_sync(kWholeWarp, target, batch + i) * form.channels + channel));
      }
#pragma unroll
      for (int i = 0; i < kRows * kTaps; ++i) {
        const float weight = __shfl_sync(kWholeWarp, taps.weights[i % kTaps], batch + i / kTaps);
        sums[i % kTaps] = sums[i % kTaps] + Vec4::splat(weight) * products[i / kTaps];
      }
    }
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    of_warps[warp_id()][tap][lane_id()] = sums[tap];
  }
  __syncthreads();
  for (int tap = warp_id(); tap < kTaps && own < form.channels; tap += kWarps) {
    Float4 sum{};
#pragma unroll
    for (const auto& of_warp : of_warps) {
      sum = sum + of_warp[tap][lane_id()];
    }
    results.store(unit, tap * form.channels + channel, sum);
  }
}

// A thread owns an entry of the table, which is a tap of up to six intervals.
__global__ void add_taps(const float* of_intervals, int intervals, int64_t channels, float* out) {
  const int64_t row = thread_in_grid() / channels;
  const int64_t channel = thread_in_grid() - row * channels;
  float sum = 0;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (kernel::in_range(row - tap, intervals)) {
      sum += of_intervals[((row - tap) * kTaps + tap) * channels + channel];
    }
  }
  if (row < intervals + kTaps - 1) {
    out[thread_in_grid()] = sum;
  }
}

}  // namespace

void run(const TableSumParams& params, const kernel::CudaContext& context) {
  const RowResults<float> results(params.rows, params.form.channels, params.out, context);
  launch_slices<false>(params.form, params.rows, results, context);
  results.add_parts(params.rows, context);
}

void run(const TableScaleParams& params, const kernel::CudaContext& context) {
  const EdgeRows& rows = params.by_target;
  const auto slices = static_cast<int>(ceil_div<int64_t>(params.form.channels, kSlice));
  auto* of_slices = context.scratch->take<float>(slices * rows.edges);
  launch_slices<true>(params.form, rows, {rows, 0, of_slices, context}, context);
  launch(add_slices, ceil_div<int64_t>(rows.edges, kThreads), kThreads, context, rows, of_slices,
         slices, params.out);
}

void run(const FindIntervalsParams& params, const kernel::CudaContext& context) {
  launch(find_intervals, ceil_div<int64_t>(params.edges, kThreads), kThreads, context, params);
}

void run(const TableGradientParams& params, const kernel::CudaContext& context) {
  const EdgeRows& rows = params.by_interval;
  const int64_t channels = params.form.channels;
  const RowResults<float> results(
      rows, kTaps * channels, context.scratch->take<float>(rows.nodes * kTaps * channels), context);
  launch(sum_intervals, (row_tiles(rows) + rows.nodes) * ceil_div<int64_t>(channels, kSlab),
         kThreads, context, params, results);
  results.add_parts(rows, context);
  launch(add_taps, ceil_div<int64_t>((params.form.intervals + kTaps - 1) * channels, kThreads),
         kThreads, context, results.out, params.form.intervals, channels, params.out);
}

}  // namespace offgrid::graph
