// The backward pass of min and max for wide rows. The owners are first turned into a bit for each
// edge and column, so that an edge reads one sector of bits in place of a whole row of owners.
#include <cstdint>

#include "graph/cuda/masked_sum.h"
#include "graph/reducers.h"
#include "segment/cuda/engine.cuh"

namespace offgrid::graph::cuda {
namespace {

using kernel::ceil_div;
using kernel::cuda::kWarpSize;
using segment::cuda::kThreads;

constexpr int kWordsAtOnce = 4;

struct Masks {
  uint32_t* bits;  // [edges, words]
  uint32_t words;
};

// A warp owns four words of one node's columns, and a lane one column of each.
template <class Number>
__global__ void __launch_bounds__(kThreads)
    mark_owners(const __grid_constant__ GatherParams params, const Masks masks,
                uint32_t warps_per_node) {
  const int lane = kernel::cuda::lane_id();
  const int64_t warp = kernel::cuda::thread_in_grid() / kWarpSize;
  const int64_t node = warps_per_node == 1 ? warp : warp / warps_per_node;
  if (node >= params.nodes) {
    return;
  }
  const int64_t first_word = (warp - node * warps_per_node) * kWordsAtOnce;
  const int64_t width = params.segments.width;
  const Number* row = static_cast<const Number*>(params.owners) + node * width;
  Number owners[kWordsAtOnce];
#pragma unroll
  for (int i = 0; i < kWordsAtOnce; ++i) {
    const int64_t column = (first_word + i) * kWarpSize + lane;
    owners[i] = column < width ? __ldcs(row + column) : ~Number{0};
  }
#pragma unroll
  for (int i = 0; i < kWordsAtOnce; ++i) {
    const uint32_t alike = __match_any_sync(kernel::cuda::kWholeWarp, owners[i]);
    if (kernel::in_range(static_cast<int64_t>(owners[i]), params.segments.rows) &&
        kernel::cuda::lowest_bit(alike) == lane) {
      masks.bits[static_cast<int64_t>(owners[i]) * masks.words + first_word + i] = alike;
    }
  }
}

// W's lanes are neighbouring columns within one word.
template <class T, class W>
struct MaskedSum : WeightedSum<T, W> {
  using Base = EdgeReducer<T, W>;
  using Values = typename Base::Values;
  static constexpr int kBatch = 4;
  static constexpr int kRowsAhead = 8;

  struct Lane : Base::Lane {
    const uint32_t* word;
    uint32_t shift;
  };
  struct Row {
    uint32_t bits;
    typename Base::Raw values;
    typename Base::A weight;
  };

  Masks masks;

  [[nodiscard]] __device__ __forceinline__ Lane lane(int64_t column) const {
    return {Base::lane(column), masks.bits + column / kWarpSize,
            static_cast<uint32_t>(column % kWarpSize)};
  }
  [[nodiscard]] __device__ __forceinline__ Row load(const Lane& lane, uint32_t /*node*/,
                                                    uint32_t edge) const {
    return {__ldg(word_of(lane, edge)), typename Base::Raw{}, this->weight_of(lane, edge)};
  }
  static __device__ __forceinline__ void prefetch(const Lane& /*lane*/, uint32_t /*node*/) {}
  __device__ __forceinline__ void prefetch_edge(const Lane& lane, uint32_t edge) const {
    kernel::prefetch(word_of(lane, edge));
  }
  __device__ __forceinline__ void complete(Row& row, const Lane& lane, uint32_t node,
                                           uint32_t /*edge*/) const {
    row.bits = (row.bits >> lane.shift) & ((1U << W::kLanes) - 1);
    if (row.bits != 0) {
      row.values = W::fetch(lane.x + this->row_of(node));
    }
  }
  static __device__ __forceinline__ void add(typename Base::Pack& sum, const Row& row,
                                             uint32_t /*edge*/) {
    const auto is_owned =
        W::template Pack<bool>::generate([&](int i) { return (row.bits >> i & 1U) != 0; });
    sum = W::select(is_owned, sum + Values::widen(row.values) * Values::splat(row.weight), sum);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const uint32_t* word_of(const Lane& lane,
                                                                   uint32_t edge) const {
    return lane.word + uint64_t{edge} * masks.words;
  }
};

// Masks may take a sector for each edge, or twice the memory of 32-bit owners.
bool masks_pay(const GatherParams& params, int64_t words) {
  constexpr int64_t kMinElements = 1 << 24;  // which repay two more launches
  const segment::Segments& segments = params.segments;
  return segments.width >= kWarpSize && segments.rows >= kMinElements / segments.width &&
         (words * 4 <= segment::kSectorBytes || segments.rows <= 2 * kWarpSize * params.nodes);
}

}  // namespace

bool sum_by_masks(const GatherParams& params, const kernel::CudaContext& context) {
  const segment::Segments& segments = params.segments;
  const auto words = ceil_div<int64_t>(segments.width, kWarpSize);
  bool is_done = false;
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    using W = kernel::cuda::Unrolled<kernel::cuda::kAccessBytes / sizeof(T)>;
    is_done = masks_pay(params, words) && segment::cuda::Engine::fits(segments, W::kLanes);
    if (!is_done) {
      return;
    }
    const Masks masks{context.scratch->take<uint32_t>(segments.rows * words),
                      static_cast<uint32_t>(words)};
    const auto warps_per_node = ceil_div<uint32_t>(masks.words, kWordsAtOnce);
    kernel::cuda::fill_zero(masks.bits, segments.rows * words, context);
    kernel::cuda::launch(mark_owners<EdgeNumber<T>>,
                         ceil_div<int64_t>(params.nodes * warps_per_node, kThreads / kWarpSize),
                         kThreads, context, params, masks, warps_per_node);
    segment::cuda::reduce_wide<W>(MaskedSum<T, W>{{{params}}, masks}, context);
  });
  return is_done;
}

}  // namespace offgrid::graph::cuda
