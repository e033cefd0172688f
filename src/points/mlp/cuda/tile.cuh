// A block's way through one tile of rows, from the gather to the products of a pass's top layer.
// A warp owns one block of 32 rows, and takes turns with others at that block's channel blocks.
#pragma once

#include <cstdint>

#include "points/mlp/cuda/blocks.cuh"
#include "points/mlp/cuda/pass.h"

namespace offgrid::points::mlp::cuda {

using kernel::cuda::thread_in_block;
using kernel::cuda::warp_id;
using kernel::cuda::warps_in_block;

struct Octet {
  int group;
  int first_slot;
  int first_row;
  int rows;  // that exist; the others are computed from zeros, and ignored

  __device__ Octet(const Mlp& mlp, const Pass& pass, int tile, int octet) {
    const int slots = slots_of(mlp);
    const int number = tile * pass.octets_per_tile + octet;
    group = number / pass.octets_per_group;
    first_slot = (number - group * pass.octets_per_group) * kOctet;
    first_row = group * slots + first_slot;
    const int left = kernel::min(slots - first_slot, mlp.rows.count - first_row);
    rows = octet < pass.octets_per_tile ? kernel::clamp(left, 0, kOctet) : 0;
  }
};

__device__ __forceinline__ Quad relu(const Quad& x) {
  return Quad::generate([&](int c) { return max_or_nan(x.lane[c], 0); });
}

template <bool kExact>
class Tile {
 public:
  using Math = Products<kExact>;

  __device__ Tile(const Mlp& mlp, const Pass& pass, const PackedWeights& weights, int tile)
      : row_block(warp_id() & (pass.row_blocks - 1)),
        octet(mlp, pass, tile, 4 * row_block + own_octet()),
        mlp_(mlp),
        pass_(pass),
        weights_(weights),
        tile_(tile) {}

  // The input of a layer; one past the top is free for what that writes.
  [[nodiscard]] __device__ __forceinline__ SmemTile smem_tile(int layer) const {
    const int width = layer > pass_.top ? mlp_.layers[pass_.top].out : mlp_.layers[layer].in;
    return {kernel::cuda::dynamic_shared<float>() + (layer % 2) * pass_.odd_region, padded(width)};
  }

  // Calls body(channel block, the lane's first channel) for the warp's share of `width` channels.
  template <class Body>
  __device__ __forceinline__ void for_own_blocks(int width, const Body& body) const {
    const int bits = __ffs(pass_.row_blocks) - 1;
#pragma unroll 1
    for (int block = warp_id() >> bits; block * kChannelBlock < width;
         block += warps_in_block() >> bits) {
      body(block, block * kChannelBlock + own_quad() * kQuad);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Quad norm(Norm kind, int layer, int channel) const {
    return fetch_quad(mlp_.norm<float>(kind, mlp_.layers[layer]), channel);
  }

  // Calls visit(quad, i) on the lane's rows of a [rows, padded width] array.
  template <class Void, class Visit>
  __device__ __forceinline__ void for_own_rows(Void* values, int width, int channel,
                                               const Visit& visit) const {
    auto* first = &quad_at(values, int64_t{octet.first_row} * padded(width) + channel);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < octet.rows) {
        visit(first[i * padded(width) / kQuad], i);
      }
    }
  }

  // Where the lane's rows of a channel start in a channels-first array.
  [[nodiscard]] __device__ __forceinline__ int64_t column_offset(int channel) const {
    const int64_t cloud = octet.first_row / mlp_.cloud_rows;
    return (cloud * (padded(mlp_.last().out) - 1) + channel) * mlp_.cloud_rows + octet.first_row;
  }

  // Calls top(products, channel block, channel) for the warp's blocks of the top layer. If there is
  // a `stash`, the products of the layer below are left in it.
  template <class Top>
  __device__ __forceinline__ void climb(void* stash, const Top& top) const {
    __syncthreads();
    if (mlp_.layers[0].in > 0) {
      load_direct();
    }
#pragma unroll 1
    for (int layer = 0; layer <= pass_.top; ++layer) {
      __syncthreads();
      const int width = mlp_.layers[layer].out;
      const int chunks = chunks_of(mlp_, layer);
      for_own_blocks(width, [&](int block, int channel) {
        Block products =
            chunks > 0
                ? Math::multiply(weights_.forward[layer] + block * chunks * kChannelBlock * kChunk,
                                 chunks, smem_tile(layer), row_block)
                : Block{};
        if (layer == 0) {
          add_gathered(products, channel);
        }
        if (layer == pass_.top) {
          top(products, block, channel);
          return;
        }
        if (stash != nullptr && layer + 1 == pass_.top) {
          // Adding zero moves the values to other registers here, and not in the inner loop.
          for_own_rows(stash, width, channel,
                       [&](Quad& kept, int i) { kept = products.rows[i] + Quad{}; });
        }
        const Quad scale = norm(kScale, layer, channel);
        const Quad shift = norm(kShift, layer, channel);
        const SmemTile next = smem_tile(layer + 1);
        products.each_row([&](const Quad& row, int i) {
          put_shared(next.own(row_block, block, i), Math::operand(relu(row * scale + shift)));
        });
      });
    }
  }

  // Adds to the sums of channel `block`'s lane-th channel, which no other thread touches.
  __device__ __forceinline__ void add_moments(int width, int block, Moments more) const {
    const int partial = static_cast<int>(blockIdx.x) * pass_.row_blocks + row_block;
    Moments& sums = pass_.moments[partial * padded(width) + block * kChannelBlock + lane_id()];
    if (is_first()) {
      sums = more;
    } else {
      atomicAdd(&sums.first, more.first);
      atomicAdd(&sums.second, more.second);
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool is_first() const {
    return tile_ < static_cast<int>(gridDim.x);
  }

  int row_block;
  Octet octet;

 private:
  // A thread owns a row. Offsets are taken in float32, before anything is rounded.
  __device__ __forceinline__ void load_direct() const {
    const Rows& rows = mlp_.rows;
    const int row = thread_in_block();
    if (row >= pass_.row_blocks * kBlockRows) {
      return;
    }
    const Octet home(mlp_, pass_, tile_, row / kOctet);
    const int64_t source =
        row % kOctet < home.rows ? __ldg(rows.source + home.first_row + row % kOctet) : -1;
    const int width = source >= 0 ? mlp_.layers[0].in : 0;
    const float* direct = static_cast<const float*>(rows.direct) + source * width;
    float values[kMaxDirect];
#pragma unroll
    for (int c = 0; c < kMaxDirect; ++c) {
      values[c] = c < width ? __ldg(direct + c) : 0;
    }
    if (rows.origins != nullptr && source >= 0) {
#pragma unroll
      for (int c = 0; c < 3; ++c) {
        values[c] -= __ldg(static_cast<const float*>(rows.origins) + int64_t{home.group} * 3 + c);
      }
    }
#pragma unroll
    for (int first = 0; first < kMaxDirect; first += kQuad) {
      smem_tile(0).at(row, first) =
          Math::operand(Quad::generate([&](int c) { return values[first + c]; }));
    }
  }

  __device__ __forceinline__ void add_gathered(Block& products, int channel) const {
    const Rows& rows = mlp_.rows;
    const int width = mlp_.layers[0].out;
    if (rows.addend != nullptr) {
      for_own_rows(rows.addend, width, channel,
                   [&](const Quad& given, int i) { products.rows[i] = products.rows[i] + given; });
    }
#pragma unroll 1
    for (int tap = 0; tap < (rows.table != nullptr ? rows.taps : 0); ++tap) {
      const int64_t first = int64_t{octet.first_row} * rows.taps + tap;
      int sources[kOctet];
      float weights[kOctet];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        sources[i] = i < octet.rows ? __ldg(rows.source + first + i * rows.taps) : -1;
        const bool is_weighted = i < octet.rows && rows.tap_weight != nullptr;
        weights[i] = is_weighted
                         ? __ldg(static_cast<const float*>(rows.tap_weight) + first + i * rows.taps)
                         : 1;
      }
      // Every load is issued, so that they are in flight together.
      Block gathered{};
      gathered.each_row([&](Quad& row, int i) {
        row = fetch_quad(rows.table, int64_t{kernel::max(sources[i], 0)} * padded(width) + channel);
      });
      products.each_row([&](Quad& row, int i) {
        if (sources[i] >= 0) {
          row = row + gathered.rows[i] * splat(weights[i]);
        }
      });
    }
  }

  const Mlp& mlp_;
  const Pass& pass_;
  const PackedWeights& weights_;
  int tile_;
};

}  // namespace offgrid::points::mlp::cuda
