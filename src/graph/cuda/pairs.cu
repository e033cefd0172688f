// Counts and fills the rows of a neighbour list.
//
// A team of lanes owns a centre, and shares out its candidates. Centres go in the order of
// the cell list, so that nearby teams read the same candidates, and later the same rows. A row is
// gathered in shared memory, where the whole warp sorts it and writes it out. A longer one is
// sorted where its centres will go.
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "graph/periodic/list_kernels.h"
#include "spatial/cuda/warp_sort.cuh"

namespace offgrid::graph {
namespace {

using namespace kernel::cuda;

constexpr int kThreads = 128;
constexpr int kStagedKeys = 128;

template <int kTeam>
__global__ void __launch_bounds__(kThreads)
    count_pairs(const __grid_constant__ CountPairsParams p) {
  const int64_t place = thread_in_grid() / kTeam;
  const int member = thread_in_block() % kTeam;
  int64_t count = 0;
  if (place < p.atoms) {
    p.cells.for_each_neighbour<kTeam>(
        static_cast<int>(place),
        [&](int, uint32_t hits, const int (&)[3]) { count += __popc(hits); }, member);
  }
  count = warp_sum<1, kTeam>(count);
  if (place < p.atoms && member == 0) {
    p.degrees[p.cells.sorted[place].row] = count;
  }
}

struct ListRow {
  int centre;
  int begin;
  int size;

  __device__ ListRow(const FillListParams& p, int64_t place)
      : centre(place < p.atoms ? p.cells.sorted[place].row : 0),
        begin(static_cast<int>(p.indptr[centre])),
        size(place < p.atoms ? static_cast<int>(p.indptr[centre + 1]) - begin : 0) {}
};

// Sorts staged keys by their neighbours' low bits, as words in registers. Returns whether that was
// enough, as it is unless a neighbour has several images.
__device__ __forceinline__ bool sort_by_neighbour(int64_t* keys, int size) {
  constexpr int kRegisters = kStagedKeys / kWarpSize;
  uint32_t words[kRegisters]{};
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    if (i * kWarpSize < size) {
      const int slot = i * kWarpSize + lane_id();
      const auto neighbour = static_cast<uint32_t>(PairKey::neighbour(keys[slot]));
      words[i] = spatial::cuda::sorted_lanes(slot < size ? neighbour * kStagedKeys + slot : ~0U);
#pragma unroll
      for (int before = 0; before < i; ++before) {
        words[i] = spatial::cuda::keep_lowest(words[before], words[i]);
      }
    }
  }
  const auto sorted =
      Lanes<int64_t, kRegisters>::generate([&](int i) { return keys[words[i] % kStagedKeys]; });
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    keys[i * kWarpSize + lane_id()] = sorted.lane[i];
  }
  __syncwarp();
  bool falls = false;
  for (int slot = lane_id() + 1; slot < size; slot += kWarpSize) {
    falls = falls || keys[slot] < keys[slot - 1];
  }
  return ballot(falls) == 0;
}

__device__ __forceinline__ void write_row(const FillListParams& p, int centre, int begin, int size,
                                          const int64_t* keys) {
#pragma unroll 2
  for (int64_t i = lane_id(); i < size; i += kWarpSize) {
    p.targets[begin + i] = centre;
    p.write(begin + i, centre, keys[i]);
  }
}

template <int kTeam>
__global__ void __launch_bounds__(kThreads) fill_pairs(const __grid_constant__ FillListParams p) {
  constexpr int kTeams = kThreads / kTeam;
  __shared__ int64_t staged[kTeams][kStagedKeys];
  __shared__ int filled[kTeams];
  const int team = thread_in_block() / kTeam;
  const int64_t place = thread_in_grid() / kTeam;
  const ListRow row(p, place);
  int64_t* const spilled = p.edge_index + p.capacity;
  int64_t* const keys = row.size <= kStagedKeys ? staged[team] : spilled + row.begin;
  if (thread_in_block() % kTeam == 0) {
    filled[team] = 0;
  }
  __syncwarp();
  if (row.size > 0) {
    p.cells.for_each_neighbour<kTeam>(
        static_cast<int>(place),
        [&](int first, uint32_t hits, const int (&image)[3]) {
          // The keys are distinct, so the sort undoes the order in which lanes come here.
          for (int slot = hits != 0 ? atomicAdd(&filled[team], __popc(hits)) : 0;
               hits != 0 && slot < row.size; hits &= hits - 1, ++slot) {
            keys[slot] = PairKey::of(p.cells.sorted[first + lowest_bit(hits) * kTeam].row, image);
          }
        },
        thread_in_block() % kTeam);
  }
#pragma unroll 1
  for (int lane = 0; lane < kWarpSize; lane += kTeam) {
    const int centre = __shfl_sync(kWholeWarp, row.centre, lane);
    const int begin = __shfl_sync(kWholeWarp, row.begin, lane);
    const int size = __shfl_sync(kWholeWarp, row.size, lane);
    int64_t* const own = staged[(warp_id() * kWarpSize + lane) / kTeam];
    if (size <= kStagedKeys && sort_by_neighbour(own, size)) {
      write_row(p, centre, begin, size, own);
    } else {
      int64_t* const unsorted = size <= kStagedKeys ? own : spilled + begin;
      spatial::cuda::warp_sort(unsorted, size);
      write_row(p, centre, begin, size, unsorted);
    }
  }
}

// A warp owns a centre. All threads then share out the spare edges.
__global__ void __launch_bounds__(kThreads)
    reverse_pairs(const __grid_constant__ FillListParams p, kernel::FaultSink faults) {
  const ReversePairs reverse = p.reversal();
  const ListRow row(p, thread_in_grid() / kWarpSize);
  for (int64_t i = lane_id(); i < row.size; i += kWarpSize) {
    reverse(row.begin + i, faults);
  }
  for (int64_t edge = p.indptr[p.atoms] + thread_in_grid(); edge < p.capacity;
       edge += int64_t{gridDim.x} * kThreads) {
    p.write_spare(edge);
    reverse(edge, faults);
  }
}

// Small teams repeat less of the walk through the bins, and large ones fill the device sooner.
int team_for(int64_t atoms, int smallest) {
  const int64_t threads = int64_t{512} * device_limits().sm_count;
  const int small = atoms >= threads ? smallest : 8;
  return atoms * 8 >= threads ? small : kWarpSize;
}

}  // namespace

void run(const CountPairsParams& params, const kernel::CudaContext& context) {
  const int team = team_for(params.atoms, 1);
  const auto in_teams = team == 8 ? count_pairs<8> : count_pairs<kWarpSize>;
  launch(team == 1 ? count_pairs<1> : in_teams,
         kernel::ceil_div<int64_t>(params.atoms * team, kThreads), kThreads, context, params);
}

void run(const FillListParams& params, const kernel::CudaContext& context) {
  constexpr int64_t kMostSpareEdges = 16;  // for a thread
  const int team = team_for(params.atoms, 8);
  launch(team == 8 ? fill_pairs<8> : fill_pairs<kWarpSize>,
         kernel::ceil_div<int64_t>(params.atoms * team, kThreads), kThreads, context, params);
  const int64_t threads =
      kernel::max(params.atoms * kWarpSize, kernel::ceil_div(params.capacity, kMostSpareEdges));
  launch(reverse_pairs, kernel::ceil_div<int64_t>(threads, kThreads), kThreads, context, params,
         context.faults);
}

}  // namespace offgrid::graph
