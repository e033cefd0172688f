// A block's way through one tile of rows, from the gather to the pre-activations of a pass's top
// layer. A warp owns one block of 32 rows, and takes turns with others at that block's channel
// blocks.
#pragma once

#include <cstdint>

#include "points/mlp/cuda/tile_rows.cuh"

namespace offgrid::points::mlp::cuda {

using kernel::cuda::thread_in_block;
using kernel::cuda::warp_id;
using kernel::cuda::warps_in_block;

// From z to y. The branch keeps ReLU at one instruction.
__device__ __forceinline__ void activate(Block& z, const Float4& scale, const Float4& shift,
                                         float leak) {
  const auto with_floor = [&](const auto& floor_of) {
    z.each_row([&](Float4& row, int /*i*/) {
      row = kernel::cuda::Vec4::each(row * scale + shift,
                                     [&](float x) { return max_or_nan(x, floor_of(x)); });
    });
  };
  if (leak == 0) {
    with_floor([](float) { return 0.0F; });
  } else {
    with_floor([&](float x) { return x * leak; });
  }
}

template <bool kExact>
class Tile {
 public:
  using Gemm = BlockGemm<kExact>;

  __device__ Tile(const Mlp& mlp, const Pass& pass, const PackedWeights& weights,
                  const TileGroups& tile)
      : row_block(warp_id() & (pass.row_blocks - 1)),
        lane_rows(mlp, tile, 4 * row_block + thread_in_group()),
        mlp_(mlp),
        pass_(pass),
        weights_(weights),
        tile_(tile) {}

  // The input of a layer; one past the top is free for what that writes.
  [[nodiscard]] __device__ __forceinline__ ActivationTile smem_tile(int layer) const {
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
      body(block, block * kChannelBlock + group_id() * kVec4);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Float4 norm(Norm kind, int layer, int channel) const {
    return fetch_vec4(mlp_.norm<float>(kind, mlp_.layers[layer]), channel);
  }

  // Calls visit(vec4, i) on the lane's rows of a [rows, padded width] array.
  template <class Void, class Visit>
  __device__ __forceinline__ void for_own_rows(Void* values, int width, int channel,
                                               const Visit& visit) const {
    auto* first = &vec4_at(values, int64_t{lane_rows.first_row} * padded(width) + channel);
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      if (i < lane_rows.rows) {
        visit(first[i * padded(width) / kVec4], i);
      }
    }
  }

  // Where the lane's rows of a channel start in a channels-first array.
  [[nodiscard]] __device__ __forceinline__ int64_t column_offset(int channel) const {
    const int64_t cloud = lane_rows.first_row / mlp_.cloud_rows;
    return (cloud * (padded(mlp_.last().out) - 1) + channel) * mlp_.cloud_rows +
           lane_rows.first_row;
  }

  // Calls top(z, channel block, channel) for the warp's blocks of the top layer. If there is
  // a `stash`, the pre-activations of the layer below are left in it.
  template <class Top>
  __device__ __forceinline__ void run_layers(void* stash, const Top& top) const {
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
        Block z = chunks > 0 ? Gemm::gemm_nt(
                                   weights_.forward[layer] + block * chunks * kChannelBlock * kMmaK,
                                   chunks, smem_tile(layer), row_block)
                             : Block{};
        if (layer == 0) {
          add_gathered(z, channel);
        }
        if (layer == pass_.top) {
          top(z, block, channel);
          return;
        }
        if (stash != nullptr && layer + 1 == pass_.top) {
          // Adding zero moves the values to other registers here, and not in the inner loop.
          for_own_rows(stash, width, channel,
                       [&](Float4& kept, int i) { kept = z.rows[i] + Float4{}; });
        }
        activate(z, norm(kScale, layer, channel), norm(kShift, layer, channel),
                 mlp_.layers[layer].leak);
        const ActivationTile next = smem_tile(layer + 1);
        z.each_row([&](const Float4& row, int i) {
          store_shared(next.own(row_block, block, i), Gemm::operand(row));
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

  [[nodiscard]] __device__ __forceinline__ bool is_first() const { return tile_.is_first; }

  int row_block;
  LaneRows lane_rows;

 private:
  // A thread owns a row. Offsets are taken in float32, before anything is rounded.
  __device__ __forceinline__ void load_direct() const {
    const Rows& rows = mlp_.rows;
    const int row = thread_in_block();
    if (row >= pass_.row_blocks * kBlockRows) {
      return;
    }
    const LaneRows home(mlp_, tile_, row / kVec8);
    const int64_t source =
        row % kVec8 < home.rows ? __ldg(rows.source + home.first_row + row % kVec8) : -1;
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
    for (int first = 0; first < kMaxDirect; first += kVec4) {
      smem_tile(0).at(row, first) =
          Gemm::operand(Float4::generate([&](int c) { return values[first + c]; }));
    }
  }

  __device__ __forceinline__ void add_gathered(Block& z, int channel) const {
    const Rows& rows = mlp_.rows;
    const int width = mlp_.layers[0].out;
    if (rows.addend != nullptr) {
      for_own_rows(rows.addend, width, channel,
                   [&](const Float4& given, int i) { z.rows[i] = z.rows[i] + given; });
    }
#pragma unroll 1
    for (int neighbour = 0; neighbour < (rows.table != nullptr ? rows.neighbours : 0);
         ++neighbour) {
      const int64_t first = int64_t{lane_rows.first_row} * rows.neighbours + neighbour;
      int sources[kVec8];
      float weights[kVec8];
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        sources[i] = i < lane_rows.rows ? __ldg(rows.source + first + i * rows.neighbours) : -1;
        const bool is_weighted = i < lane_rows.rows && rows.neighbour_weight != nullptr;
        weights[i] = is_weighted ? __ldg(static_cast<const float*>(rows.neighbour_weight) + first +
                                         i * rows.neighbours)
                                 : 1;
      }
      // Every load is issued, so that they are in flight together.
      Block gathered{};
      gathered.each_row([&](Float4& row, int i) {
        row = fetch_vec4(rows.table, int64_t{kernel::max(sources[i], 0)} * padded(width) + channel);
      });
      z.each_row([&](Float4& row, int i) {
        if (sources[i] >= 0) {
          row = row + gathered.rows[i] * splat(weights[i]);
        }
      });
    }
  }

  const Mlp& mlp_;
  const Pass& pass_;
  const PackedWeights& weights_;
  const TileGroups& tile_;
};

}  // namespace offgrid::points::mlp::cuda
