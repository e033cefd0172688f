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
constexpr int kSliceThreads = 512;
constexpr int kThreads = 128;
constexpr int kBatch = 4;  // edges whose rows are on their way at once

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

// With kByScale, `of_slices` [slices, edges] gets each slice's share of the derivative by the
// scale.
template <bool kIsStaged, bool kByScale>
__global__ void __launch_bounds__(kSliceThreads, 2)
    interpolate_filters(const __grid_constant__ TableForm form,
                        const __grid_constant__ EdgeRows rows,
                        const __grid_constant__ RowResults<float> results, float* of_slices) {
  constexpr int kTeams = kSliceThreads / kTeam;
  const TableSlice<kIsStaged> slice(form);
  const int64_t units = row_tiles(rows) + rows.nodes;
  const int64_t stride = int64_t{gridDim.x} / slice.count * kTeams;
  for (int64_t base = int64_t{blockIdx.x} / slice.count * kTeams; base < units; base += stride) {
    const RowUnit unit = row_unit(rows, base + thread_in_block() / kTeam);
    const auto count = static_cast<int>(kernel::max<int64_t>(unit.end - unit.begin, 0));
    const int longest = __reduce_max_sync(kWholeWarp, count);
    const Float4 g = kByScale && count > 0 && slice.exists
                         ? Vec4::load<float>(form.g + (unit.node * form.channels + slice.channel))
                         : Float4{};
    Float4 sum{};
    for (int first = 0; first < longest; first += kTeam) {
      // Each lane brings one edge. The neighbour is -1 if that sends nothing.
      const bool has_edge = first + slice.member < count;
      const int64_t place = unit.begin + first + slice.member;
      const int64_t edge = has_edge ? rows.edge(place) : 0;
      const float position = has_edge ? __ldg(form.positions + edge) : -1;
      const float scale = has_edge && form.scale != nullptr ? __ldg(form.scale + edge) : 1;
      int neighbour = has_edge ? static_cast<int>(rows.neighbour(place)) : -1;
      neighbour = is_outside(position, form.intervals) ? -1 : neighbour;
      float own_dot = 0;
#pragma unroll 1
      for (int batch = 0; batch < kTeam && first + batch < longest; batch += kBatch) {
        Float4 x[kBatch];
        bool sends[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int other = __shfl_sync(kWholeWarp, neighbour, batch + i, kTeam);
          sends[i] = other >= 0;
          x[i] = sends[i] ? Vec4::load<float>(form.x + (other * form.channels + slice.channel))
                          : Float4{};
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Float4 message =
              slice.filter(__shfl_sync(kWholeWarp, position, batch + i, kTeam)) * x[i];
          if constexpr (kByScale) {
            const Float4 terms = message * g;
            const float dot = warp_sum<1, kTeam>((terms.lane[0] + terms.lane[1]) +
                                                 (terms.lane[2] + terms.lane[3]));
            own_dot = slice.member == batch + i && sends[i] ? dot : own_dot;
          } else {
            const float factor = __shfl_sync(kWholeWarp, scale, batch + i, kTeam);
            sum = sends[i] ? sum + message * Vec4::splat(factor) : sum;
          }
        }
      }
      if (kByScale && has_edge) {
        of_slices[slice.number * rows.edges + edge] = own_dot;
      }
    }
    if (!kByScale && slice.exists) {
      results.store(unit, slice.channel, sum);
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
                   float* of_slices, const kernel::CudaContext& context) {
  const auto slices = ceil_div<int64_t>(form.channels, kSlice);
  const int64_t bytes = int64_t{form.intervals + kTaps - 1} * kSlice * sizeof(float);
  const auto wanted = ceil_div<int64_t>(row_tiles(rows) + rows.nodes, kSliceThreads / kTeam);
  // Staging pays if a block reads the table's rows more than about once.
  if (bytes <= device_limits().shared_bytes && rows.edges * kTaps > wanted * form.intervals) {
    const BlockShape shape{kSliceThreads, bytes};
    const int resident = resident_blocks(interpolate_filters<true, kByScale>, shape, context);
    const int64_t rounds = ceil_div<int64_t>(wanted, kernel::max<int64_t>(resident / slices, 1));
    launch(interpolate_filters<true, kByScale>, ceil_div(wanted, rounds) * slices, shape, context,
           form, rows, results, of_slices);
  } else {
    launch(interpolate_filters<false, kByScale>, wanted * slices, kSliceThreads, context, form,
           rows, results, of_slices);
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

// A warp owns 128 channels of a unit of the edges by interval, with a sum for each tap.
__global__ void __launch_bounds__(kThreads)
    sum_intervals(const __grid_constant__ TableGradientParams p,
                  const __grid_constant__ RowResults<float> results) {
  constexpr int kRows = 2 * kBatch;
  const TableForm& form = p.form;
  const int64_t warp = thread_in_grid() / kWarpSize;
  const auto slabs = ceil_div<int64_t>(form.channels, kWarpSize * kVec4);
  const int64_t own = (warp % slabs * kWarpSize + lane_id()) * kVec4;
  const int64_t channel = own < form.channels ? own : 0;
  const RowUnit unit = row_unit(p.by_interval, warp / slabs);
  Float4 sums[kTaps]{};
  for (int64_t first = unit.begin; first < unit.end && unit.node < form.intervals;
       first += kWarpSize) {
    // Each lane brings one edge. Those past the last repeat it, with a scale of 0.
    const auto count = static_cast<int>(kernel::min<int64_t>(unit.end - first, kWarpSize));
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
    if (own < form.channels) {
      results.store(unit, tap * form.channels + channel, sums[tap]);
    }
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
  launch_slices<false>(params.form, params.rows, results, nullptr, context);
  results.add_parts(params.rows, context);
}

void run(const TableScaleParams& params, const kernel::CudaContext& context) {
  const EdgeRows& rows = params.by_target;
  const auto slices = static_cast<int>(ceil_div<int64_t>(params.form.channels, kSlice));
  auto* of_slices = context.scratch->take<float>(slices * rows.edges);
  launch_slices<true>(params.form, rows, {rows, 0, nullptr, context}, of_slices, context);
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
  const int64_t warps =
      (row_tiles(rows) + rows.nodes) * ceil_div<int64_t>(channels, kWarpSize * kVec4);
  launch(sum_intervals, ceil_div<int64_t>(warps, kThreads / kWarpSize), kThreads, context, params,
         results);
  results.add_parts(rows, context);
  launch(add_taps, ceil_div<int64_t>((params.form.intervals + kTaps - 1) * channels, kThreads),
         kThreads, context, results.out, params.form.intervals, channels, params.out);
}

}  // namespace offgrid::graph
