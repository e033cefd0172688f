// How a thread of reduce_wide_tiles reaches the rows of its tile. The whole block first calls
// `stage`, which fills up to kWordsPerRow words of shared memory for each row and returns how many.
#pragma once

#include <cstdint>
#include <type_traits>

#include "segment/cuda/tiles.cuh"

namespace offgrid::segment::cuda {

template <class Reducer>
class PlainWalk {
 public:
  using State = typename Reducer::State;
  using Row = typename Reducer::Input::Row;
  static constexpr int kWordsPerRow = 1;

  // As many rows in flight as 64 registers leave room for.
  OFFGRID_SHARED_FN static constexpr int batch() {
    if (sizeof(Row) != kernel::cuda::kAccessBytes) {
      return sizeof(Row) < kernel::cuda::kAccessBytes ? 8 : 2;
    }
    return sizeof(State) > 32 ? 4 : 6;
  }

  static __device__ __forceinline__ int stage(const Reducer& reducer, const Tile& tile,
                                              uint32_t* staged) {
    return stage_positions(reducer.params.segments, tile, staged);
  }

  __device__ __forceinline__ PlainWalk(const Reducer& reducer, const Place& place, const Tile& tile,
                                       const uint32_t* staged)
      : rows_(reducer.params.segments, place, tile, staged) {}

  static __device__ __forceinline__ State open(const Reducer& /*reducer*/, int64_t /*group*/) {
    return Reducer::identity();
  }
  [[nodiscard]] __device__ __forceinline__ Row load(const Reducer& reducer, int row) const {
    return reducer.input().load(offset(row));
  }
  static __device__ __forceinline__ void complete(const Reducer& /*reducer*/, Row& /*loaded*/,
                                                  int /*row*/) {}
  [[nodiscard]] __device__ __forceinline__ int64_t position(int row) const {
    return rows_.position(rows_.locate(row));
  }
  [[nodiscard]] __device__ __forceinline__ int64_t offset(int row) const {
    return rows_.offset(rows_.locate(row));
  }

 private:
  RowAddresses rows_;
};

// Stages each edge's node, and its number.
template <class Reducer>
class EdgeWalk {
 public:
  using State = typename Reducer::State;
  using Row = typename Reducer::Row;
  static constexpr int kWordsPerRow = 2;

  OFFGRID_SHARED_FN static constexpr int batch() { return Reducer::kBatch; }

  static __device__ __forceinline__ int stage(const Reducer& reducer, const Tile& tile,
                                              uint32_t* staged) {
    const Segments& segments = reducer.params.segments;
    const auto last_node = static_cast<uint32_t>(reducer.params.nodes - 1);
    const auto last_edge = static_cast<uint32_t>(segments.rows - 1);
#pragma unroll 4
    for (int row = thread_in_block(); row < tile.rows; row += kThreads) {
      const int64_t sorted = tile.first_row + row;
      const uint32_t edge = segments.order != nullptr ? __ldcs(segments.order + sorted)
                                                      : static_cast<uint32_t>(sorted);
      reinterpret_cast<uint2*>(staged)[row] = {
          min(__ldcs(reducer.params.neighbours + sorted), last_node), min(edge, last_edge)};
    }
    return kWordsPerRow * tile.rows;
  }

  __device__ __forceinline__ EdgeWalk(const Reducer& reducer, const Place& place, const Tile& tile,
                                      const uint32_t* staged)
      : lane_(reducer.lane(place.active ? place.column : 0)),
        edges_(reinterpret_cast<const uint2*>(staged)),
        last_row_(tile.rows - 1) {}

  // The first and last slots are no group, and have no edges.
  [[nodiscard]] __device__ __forceinline__ State open(const Reducer& reducer, int64_t group) const {
    return reducer.open(lane_,
                        kernel::clamp<int64_t>(group, 0, reducer.params.segments.groups - 1));
  }
  [[nodiscard]] __device__ __forceinline__ Row load(const Reducer& reducer, int row) const {
    if constexpr (Reducer::kRowsAhead > 0) {
      const uint2 later = edges_[min(row + Reducer::kRowsAhead, last_row_)];
      reducer.prefetch(lane_, later.x);
      reducer.prefetch_edge(lane_, later.y);
    }
    const uint2 edge = edges_[row];
    return reducer.load(lane_, edge.x, edge.y);
  }
  __device__ __forceinline__ void complete(const Reducer& reducer, Row& loaded, int row) const {
    const uint2 edge = edges_[row];
    reducer.complete(loaded, lane_, edge.x, edge.y);
  }
  [[nodiscard]] __device__ __forceinline__ int64_t position(int row) const { return edges_[row].y; }

 private:
  typename Reducer::Lane lane_;
  const uint2* edges_;
  int last_row_;
};

template <class Reducer>
using Walk = std::conditional_t<kFollowsEdges<Reducer>, EdgeWalk<Reducer>, PlainWalk<Reducer>>;

}  // namespace offgrid::segment::cuda
