// Counts and fills the rows of a neighbour list. A key's rank in its row is the edge's place.
#include "core/kernel/cpu/for_each.h"
#include "core/kernel/heap.h"
#include "graph/periodic/list_kernels.h"

namespace offgrid::graph {
namespace {

using kernel::ForEach;

constexpr int64_t kSearchCost = 512;
// A longer row is sorted as it is filled, since ranking costs the square of its length.
constexpr int64_t kMaxRankedRow = 192;

// An item is a place in the cell list, so that the next one reads the same candidates.
struct CountPairs {
  CountPairsParams p;

  void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    int64_t count = 0;
    p.cells.for_each_neighbour(static_cast<int>(place), [&](int, uint32_t hits, const int (&)[3]) {
      count += __builtin_popcount(hits);
    });
    p.degrees[p.cells.sorted[place].row] = count;
  }
};

// Likewise.
struct FillPairs {
  FillListParams p;
  int64_t* keys;

  void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    const int centre = p.cells.sorted[place].row;
    const int64_t begin = p.indptr[centre];
    const int64_t end = p.indptr[centre + 1];
    if (begin == end) {
      return;
    }
    int64_t edge = begin;
    p.cells.for_each_neighbour(
        static_cast<int>(place), [&](int first, uint32_t hits, const int (&image)[3]) {
          for (; hits != 0 && edge < end; hits &= hits - 1, ++edge) {
            keys[edge] = PairKey::of(p.cells.sorted[first + kernel::lowest_bit(hits)].row, image);
            p.targets[edge] = centre;
          }
        });
    if (end - begin > kMaxRankedRow) {
      kernel::heap_sort(keys + begin, end - begin);
    }
  }
};

// An item is a key, or a spare edge. It uses no pack, but ForEachPack compiles it for AVX2 too.
struct RankPairs {
  FillListParams p;
  const int64_t* keys;

  template <class W>
  void apply(int64_t item) const {
    if (item >= p.indptr[p.atoms]) {
      p.write_spare(item);
      return;
    }
    const int centre = p.targets[item];
    const int64_t begin = p.indptr[centre];
    const int64_t size = p.indptr[centre + 1] - begin;
    p.write(size <= kMaxRankedRow
                ? begin + rank_of(keys[item], keys + begin, static_cast<int>(size))
                : item,
            centre, keys[item]);
  }

 private:
  // In steps of four, which the compiler makes one comparison.
  static int64_t rank_of(int64_t key, const int64_t* row, int size) {
    int64_t below[4]{};
    int i = 0;
    for (; i + 4 <= size; i += 4) {
      for (int lane = 0; lane < 4; ++lane) {
        below[lane] += row[i + lane] < key ? 1 : 0;
      }
    }
    int64_t rank = (below[0] + below[1]) + (below[2] + below[3]);
    for (; i < size; ++i) {
      rank += row[i] < key ? 1 : 0;
    }
    return rank;
  }
};

}  // namespace

void run(const CountPairsParams& params, const kernel::CpuContext& context) {
  kernel::run(ForEach<CountPairs>{params.atoms, {params}, kSearchCost}, context);
}

void run(const FillListParams& params, const kernel::CpuContext& context) {
  auto* const keys = context.scratch->take<int64_t>(params.capacity);
  kernel::run(ForEach<FillPairs>{params.atoms, {params, keys}, kSearchCost}, context);
  kernel::run(kernel::ForEachPack<RankPairs>{params.capacity, {params, keys}, 16}, context);
  kernel::run(ForEach<ReversePairs>{params.capacity, params.reversal(), 8}, context);
}

}  // namespace offgrid::graph
