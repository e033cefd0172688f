// Reduction over an indptr in which a thread owns one pack of one result, and walks its group. With
// no search and no scan, that is the fastest way while groups are short.
//
// A group is long if it has more rows than a piece. Pieces start at the multiples of that number,
// and another kernel reduces those that start in a long group. The two run side by side, and only
// the owners of long groups wait.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/kernel/fast_divisor.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::segment::cuda {

template <class State>
struct Pieces {
  kernel::FastDivisor rows;  // of a piece
  int block_pieces;          // up to kThreads
  // [pieces, packs]: at a group's last piece in each block, the state of all that it has there.
  State* states;
};

template <class Reducer>
constexpr int kResultBlocksPerSm = sizeof(typename Walk<Reducer>::Row) <= 4 ? 6 : 4;

// The group that holds a row, or -1 or Segments::groups if it lies before or after them all.
__device__ __forceinline__ int group_of_row(const Segments& segments, int row) {
  constexpr int kParts = 4;
  int low = 0;
  int high = static_cast<int>(segments.groups) + 1;
  while (low < high) {
    const int step = ceil_div(high - low, kParts);
    int passed = 0;
#pragma unroll
    for (int part = 1; part <= kParts; ++part) {
      passed += segments.indptr[min(low + part * step, high) - 1] <= row ? 1 : 0;
    }
    low = min(low + passed * step, high);
    high = min(low + step - 1, high);
  }
  return high - 1;
}

// A block owns consecutive pieces and one chunk of the columns. A thread first finds the group of a
// piece. The teams then take a piece each, turn by turn, and a scan joins those of one group.
template <class Reducer>
__global__ void __launch_bounds__(kThreads, kResultBlocksPerSm<Reducer>)
    reduce_pieces(const __grid_constant__ Reducer reducer, const Grid grid,
                  const Pieces<typename Reducer::State> pieces) {
  __shared__ TailScan<Reducer> scan;
  __shared__ int groups[kThreads];  // -1 unless it is long
  kernel::cuda::take_turn();
  const Segments& segments = reducer.params.segments;
  const Place place = grid.place();
  const int rows = pieces.rows.value;
  const int first = static_cast<int>(place.tile) * pieces.block_pieces;
  const int count = min(pieces.block_pieces,
                        pieces.rows.quotient(static_cast<int>(segments.rows) - 1) + 1 - first);
  const auto offset = [&](int i) {
    return static_cast<int>(kernel::clamp<int64_t>(segments.indptr[i], 0, segments.rows));
  };
  int own =
      thread_in_block() < count ? group_of_row(segments, (first + thread_in_block()) * rows) : -1;
  own = kernel::in_range(own, segments.groups) && offset(own + 1) - offset(own) > rows ? own : -1;
  groups[thread_in_block()] = own;
  if (__syncthreads_or(own >= 0 ? 1 : 0) == 0) {
    return;
  }

  auto carried = Reducer::identity();
#pragma unroll 1
  for (int start = 0; start < count; start += grid.teams) {
    const int piece = start + place.team;
    const int group = place.active && piece < count ? groups[piece] : -1;
    auto state = Reducer::identity();
    int first_piece = piece;
    if (group >= 0) {
      first_piece = pieces.rows.quotient(offset(group) + rows - 1) - first;
      const int begin = (first + piece) * rows;
      state = reduce_run(reducer, place, {group, begin, min(begin + rows, offset(group + 1))});
      if (place.team == 0 && first_piece < piece) {
        state = Reducer::merge(carried, state);
      }
    }
    if (__syncthreads_or(group >= 0 ? 1 : 0) == 0) {
      continue;
    }
    state = scan.run(state, max(first_piece, 0), group >= 0, grid.lanes);
    carried = scan.tails.get((grid.teams - 1) * grid.lanes + place.lane);
    if (group >= 0 && (piece + 1 == count || groups[piece + 1] != group)) {
      pieces.states[(first + piece) * grid.packs + place.pack] = state;
    }
  }
}

// Together the threads check every offset.
template <class Reducer, int kColumns>
__global__ void __launch_bounds__(kThreads, kResultBlocksPerSm<Reducer>)
    reduce_results(const __grid_constant__ Reducer reducer, const kernel::FastDivisor packs,
                   const Pieces<typename Reducer::State> pieces, const kernel::FaultSink faults) {
  kernel::cuda::release_next_kernel();
  const Segments& segments = reducer.params.segments;
  const int result = static_cast<int>(blockIdx.x) * kThreads + thread_in_block();
  const auto groups = static_cast<int>(segments.groups);
  bool active = packs.quotient(result) < groups;
  const int group = min(packs.quotient(result), groups - 1);
  uint64_t begin = 0;
  uint64_t end = 0;
  const auto load = [&](const auto* indptr) {
    begin = __ldg(indptr + group);
    end = __ldg(indptr + group + 1);
  };
  segments.indptr.is_int64 ? load(static_cast<const int64_t*>(segments.indptr.data))
                           : load(static_cast<const int32_t*>(segments.indptr.data));
  if (end < begin || end > static_cast<uint64_t>(segments.rows) || group == 0 ||
      group == groups - 1) {
#pragma unroll 1
    for (int i = group; i <= group + 1; ++i) {
      active = active && segments.check_offset(i, segments.indptr[i], faults);
    }
  }
  const int pack = result - group * packs.value;
  Place place{};
  place.column = int64_t{pack} * kColumns;
  Rows own{group, static_cast<int>(begin), static_cast<int>(active ? end : begin)};
  const int count = own.end - own.begin;
  int piece = 0;
  int end_piece = 0;
  if (const int rows = pieces.rows.value; count > rows) {
    piece = pieces.rows.quotient(own.begin + rows - 1);
    end_piece = pieces.rows.quotient(own.end + rows - 1);
    own.end = piece * rows;
  }
  auto state = reduce_run(reducer, place, own);
  // A wait in divergent code would slow every load of the kernel. The last warp's makes this kernel
  // end after the other.
  if (kernel::cuda::ballot(piece < end_piece || result == packs.value * groups - 1) != 0) {
    kernel::cuda::await_earlier_kernels();
  }
  if (piece < end_piece) {
#pragma unroll 2
    for (piece -= piece % pieces.block_pieces; piece < end_piece; piece += pieces.block_pieces) {
      const int64_t last = min(piece + pieces.block_pieces, end_piece) - 1;
      state = Reducer::merge(state, pieces.states[last * packs.value + pack]);
    }
  }
  if (active) {
    reducer.finish(state, {group, int64_t{result} * kColumns, count});
  }
}

// Returns false if the engine's other kernels are the better choice.
template <template <class, class> class Reducer, class T, class Params>
bool reduce_by_result(const Params& params, const kernel::CudaContext& context) {
  using Scalar = Reducer<T, Unrolled<1>>;
  constexpr int kStateBytes = sizeof(typename Scalar::State);
  constexpr int kWidth = vector_width<T>(kStateBytes);
  const Segments& segments = params.segments;
  const ResultShape shape = result_shape(segments, Engine::fits(segments, kWidth) ? kWidth : 1,
                                         sizeof(T), kFollowsEdges<Scalar>,
                                         /*has_arg=*/kStateBytes > sizeof(kernel::Accumulator<T>));
  const auto start = [&](auto policy) {
    using W = decltype(policy);
    using Functor = Reducer<T, W>;
    const int rows = shape.piece_rows;
    Grid grid = Grid::across(segments.width, kPackingOf<W>, kThreads, kernel::cuda::kWarpSize);
    const auto count = ceil_div<int64_t>(segments.rows, rows);
    const auto turns =
        std::clamp<int64_t>(count * grid.chunks / (2 * kSms * grid.teams), 1, grid.lanes);
    const Pieces<typename Functor::State> pieces{
        kernel::FastDivisor(rows), static_cast<int>(turns * grid.teams),
        context.scratch->take<typename Functor::State>(count * grid.packs)};
    grid.tiles = ceil_div<int64_t>(count, pieces.block_pieces);
    launch_dependent(reduce_pieces<Functor>, grid.blocks(1), kThreads, context, Functor{params},
                     grid, pieces);
    launch_dependent(reduce_results<Functor, W::kLanes>,
                     ceil_div<int64_t>(segments.groups * grid.packs, kThreads), kThreads, context,
                     Functor{params}, kernel::FastDivisor(grid.packs), pieces, context.faults);
  };
  if (shape.piece_rows > 0) {
    shape.columns > 1 ? start(Unrolled<kWidth>{}) : start(Unrolled<1>{});
  }
  return shape.piece_rows > 0;
}

// The engine, with these kernels for the floating types of the reducers that are worth their code.
template <template <class, class> class... Chosen>
struct EngineByResult : Engine {
  template <template <class, class> class Reducer, class T, class Params>
  void reduce(const Params& params) const {
    using One = Unrolled<1>;
    if constexpr (!std::is_integral_v<T> &&
                  (std::is_same_v<Reducer<T, One>, Chosen<T, One>> || ...)) {
      if (reduce_by_result<Reducer, T>(params, context)) {
        return;
      }
    }
    Engine::reduce<Reducer, T>(params);
  }
};

}  // namespace offgrid::segment::cuda
