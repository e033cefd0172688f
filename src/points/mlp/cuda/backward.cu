// A layer's pass recomputes its x and z, and turns its dy into dz. From that it sums dW = dz^T x,
// and leaves dx = dz W, with its sums, as the dy of the layer below.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/add_to.cuh"
#include "points/mlp/cuda/tile.cuh"

namespace offgrid::points::mlp {
namespace cuda {
namespace {

using kernel::cuda::launch;

constexpr int kBlockSize = kChannelBlock * kChannelBlock;

// The gradient of the last layer's output.
template <bool kExact>
__device__ __forceinline__ Block output_gradient(const BackwardParams& params,
                                                 const Tile<kExact>& tile, int channel) {
  const Mlp& mlp = params.mlp;
  Block dy{};
  if (tile.lane_rows.rows == 0) {
    return dy;
  }
  const int64_t of_group = int64_t{tile.lane_rows.group} * padded(mlp.last().out) + channel;
  if (mlp.pool == Pool::kMax) {
    const Float4 gradient = fetch_vec4(params.gradient, of_group);
    const auto winners = kernel::cuda::Unrolled<kVec4>::load<int>(params.winners + of_group);
    dy.each_row([&](Float4& row, int i) {
      row = Float4::generate([&](int c) {
        return winners.lane[c] - tile.lane_rows.first_slot == i ? gradient.lane[c] : 0;
      });
    });
  } else if (mlp.pool == Pool::kMean) {
    const Float4 share =
        fetch_vec4(params.gradient, of_group) / splat(static_cast<float>(mlp.rows.slots));
    dy.each_row([&](Float4& row, int i) { row = i < tile.lane_rows.rows ? share : Float4{}; });
    dy.rows[0] = dy.rows[0] * tile.lane_rows.copies();
  } else if (mlp.cloud_rows == 0) {
    tile.for_own_rows(params.gradient, mlp.last().out, channel,
                      [&](const Float4& given, int i) { dy.rows[i] = given; });
  } else {
    const float* column = static_cast<const float*>(params.gradient) + tile.column_offset(channel);
#pragma unroll
    for (int c = 0; c < kVec4; ++c) {
      const auto run =
          kernel::cuda::Unrolled<kVec8>::load<float>(column + int64_t{c} * mlp.cloud_rows);
      dy.each_row([&](Float4& row, int i) { row.lane[c] = run.lane[i]; });
    }
  }
  return dy;
}

// Passes `dy` back through a layer's activation, and if asked adds it to that layer's sums.
template <bool kExact>
__device__ __forceinline__ void pass_activation(const Mlp& mlp, const Tile<kExact>& tile, int layer,
                                                int block, int channel, const Block& z, Block& dy,
                                                bool sums) {
  const Float4 scale = tile.norm(kScale, layer, channel);
  const Float4 shift = tile.norm(kShift, layer, channel);
  const auto pass_through = [&](float leak) {
    dy.each_row([&](Float4& row, int i) {
      const Float4 y = z.rows[i] * scale + shift;
      row = Float4::generate(
          [&](int c) { return y.lane[c] <= 0 ? leaked(row.lane[c], leak) : row.lane[c]; });
    });
  };
  if (mlp.layers[layer].leak == 0) {
    pass_through(0);
  } else {
    pass_through(mlp.layers[layer].leak);
  }
  if (sums) {
    const Float4 mean = tile.norm(kMean, layer, channel);
    Float4 first{};
    Float4 second{};
    dy.each_row([&](const Float4& row, int i) {
      first = first + row;
      second = second + row * (z.rows[i] - mean);
    });
    tile.add_moments(mlp.layers[layer].out, block, {sum_over_group(first), sum_over_group(second)});
  }
}

// From the top layer's z to dz, in the free ActivationTile. Missing rows get 0.
template <bool kExact>
__device__ __forceinline__ void differentiate_top(const BackwardParams& params, const Pass& pass,
                                                  const Tile<kExact>& tile, const Block& z,
                                                  int block, int channel, bool only_sums) {
  const Mlp& mlp = params.mlp;
  const Layer& layer = mlp.layers[pass.top];
  void* buffer = params.buffers[pass.top % 2];
  Block dy{};
  if (pass.top + 1 == mlp.depth) {
    dy = output_gradient(params, tile, channel);
    pass_activation(mlp, tile, pass.top, block, channel, z, dy, only_sums);
  } else {
    tile.for_own_rows(buffer, layer.out, channel,
                      [&](const Float4& given, int i) { dy.rows[i] = given; });
  }
  if (only_sums) {
    return;
  }
  const Float4 scale = tile.norm(kScale, pass.top, channel);
  const Float4 mean = tile.norm(kMean, pass.top, channel);
  const Float4 offset = fetch_vec4(params.term<float>(kOffset, layer), channel);
  const Float4 slope = fetch_vec4(params.term<float>(kSlope, layer), channel);
  const ActivationTile smem_tile = tile.smem_tile(pass.top + 1);
  dy.each_row([&](Float4& row, int i) {
    const Float4 pull = slope * (z.rows[i] - mean) + offset;
    row = i < tile.lane_rows.rows ? row * scale + (i == 0 ? pull * tile.lane_rows.copies() : pull)
                                  : Float4{};
    store_shared(smem_tile.own(tile.row_block, block, i), BlockGemm<kExact>::operand(row));
  });
  if (pass.top == 0 && params.keeps_first) {
    tile.for_own_rows(buffer, layer.out, channel, [&](Float4& kept, int i) { kept = dy.rows[i]; });
    const int64_t end = tile.lane_rows.first_row + slots_of(mlp);
    for (int64_t row = end - tile.lane_rows.repeats; row < end; ++row) {
      vec4_at(buffer, row * padded(layer.out) + channel) = Float4{};
    }
  }
}

template <bool kExact>
__device__ __forceinline__ void write_direct_gradient(const BackwardParams& params,
                                                      const Tile<kExact>& tile, Block& gradient,
                                                      int channel) {
  const int width = params.mlp.layers[0].in;
  // The lanes that share these rows clear those of the repeats.
  const int64_t end = (int64_t{tile.lane_rows.first_row} + slots_of(params.mlp)) * width;
  for (int64_t i = end - tile.lane_rows.repeats * width + group_id(); i < end; i += kWarpSize / 4) {
    static_cast<float*>(params.of_direct)[i] = 0;
  }
  gradient.each_row([&](const Float4& row, int i) {
    if (i < tile.lane_rows.rows && channel < width) {
      const int64_t number = tile.lane_rows.first_row + i;
      const bool has_source = params.mlp.rows.source[number] >= 0;
#pragma unroll
      for (int c = 0; c < kVec4; ++c) {
        if (channel + c < width) {
          static_cast<float*>(params.of_direct)[number * width + channel + c] =
              has_source ? row.lane[c] : 0;
        }
      }
    }
  });
}

// The thread that stashed a z of the layer below now replaces it with its dy.
template <bool kExact>
__device__ __forceinline__ void backward_to_input(const BackwardParams& params, const Pass& pass,
                                                  const PackedWeights& weights,
                                                  const Tile<kExact>& tile) {
  const Layer& layer = params.mlp.layers[pass.top];
  const int chunks = padded(layer.out) / kMmaK;
  tile.for_own_blocks(layer.in, [&](int block, int channel) {
    Block dy = BlockGemm<kExact>::gemm_nt(
        weights.transposed[pass.top] + block * chunks * kChannelBlock * kMmaK, chunks,
        tile.smem_tile(pass.top + 1), tile.row_block);
    if (pass.top == 0) {
      write_direct_gradient(params, tile, dy, channel);
      return;
    }
    void* buffer = params.buffers[(pass.top - 1) % 2];
    Block z{};
    tile.for_own_rows(buffer, layer.in, channel,
                      [&](const Float4& kept, int i) { z.rows[i] = kept; });
    pass_activation(params.mlp, tile, pass.top - 1, block, channel, z, dy, true);
    tile.for_own_rows(buffer, layer.in, channel, [&](Float4& kept, int i) { kept = dy.rows[i]; });
  });
}

// Each thread block sums in a slab of its own, and each value there has one thread, so the order of
// additions is fixed. The last warps go first, as they are the likeliest to have had nothing to do.
template <bool kExact>
__device__ __forceinline__ void add_weight_gradient(const Pass& pass, const Tile<kExact>& tile,
                                                    float* slabs) {
  const ActivationTile gradient = tile.smem_tile(pass.top + 1);
  const ActivationTile input = tile.smem_tile(pass.top);
  const int columns = input.width / kChannelBlock;
  const int items = gradient.width / kChannelBlock * columns;
#pragma unroll 1
  for (int item = warps_in_block() - 1 - warp_id(); item < items; item += warps_in_block()) {
    const Acc sums = BlockGemm<kExact>::gemm_tn(gradient, item / columns, input, item % columns,
                                                pass.row_blocks);
    float* slab = slabs + (int64_t{blockIdx.x} * items + item) * kBlockSize + lane_id() * kVec4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (tile.is_first()) {
        vec4_at(slab, i * kWarpSize * kVec4) = sums.tiles[i / 4][i % 4];
      } else {
        kernel::cuda::add_to(slab + i * kWarpSize * kVec4, sums.tiles[i / 4][i % 4]);
      }
    }
  }
}

// Starts this tile's dy on its way from memory, while the layers below are rebuilt.
__device__ __forceinline__ void prefetch_dy(const BackwardParams& params, const Pass& pass,
                                            const LaneRows& lane_rows) {
  const Mlp& mlp = params.mlp;
  const bool is_last = pass.top + 1 == mlp.depth;
  if (warp_id() < pass.row_blocks && group_id() < lane_rows.rows &&
      (!is_last || (mlp.pool == Pool::kNone && mlp.cloud_rows == 0))) {
    const int width = padded(mlp.layers[pass.top].out);
    const auto* dy =
        static_cast<const float*>(is_last ? params.gradient : params.buffers[pass.top % 2]);
    for (int channel = 0; channel < width; channel += kChannelBlock) {
      kernel::prefetch(dy + int64_t{lane_rows.first_row + group_id()} * width + channel);
    }
  }
}

// Without slabs, it only sums the top layer's dy.
template <bool kExact>
__global__ void __launch_bounds__(kMaxPassThreads, 1)
    backward_pass(const __grid_constant__ BackwardParams params, const __grid_constant__ Pass pass,
                  const __grid_constant__ PackedWeights weights, float* slabs) {
  const bool only_sums = slabs == nullptr;
  void* stash = only_sums || pass.top == 0 ? nullptr : params.buffers[(pass.top - 1) % 2];
  for (TileGroups groups(pass, weights.group_vec8s); groups.next(pass);) {
    const Tile<kExact> tile(params.mlp, pass, weights, groups);
    prefetch_dy(params, pass, tile.lane_rows);
    tile.run_layers(stash, [&](const Block& z, int block, int channel) {
      differentiate_top(params, pass, tile, z, block, channel, only_sums);
    });
    if (!only_sums) {
      __syncthreads();
      if (pass.top > 0 || params.of_direct != nullptr) {
        backward_to_input(params, pass, weights, tile);
      }
      add_weight_gradient(pass, tile, slabs);
    }
  }
}

// A thread owns a channel, and a block every so many groups.
__global__ void __launch_bounds__(kMaxChannels)
    sum_winners(const __grid_constant__ BackwardParams params, Moments* moments) {
  moments[kernel::cuda::thread_in_grid()] = sum_over_winners<float>(
      params, thread_in_block(), static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
}

constexpr int kSlabWarps = 16;

// A block owns 32 neighbouring values, and each of its warps every so many slabs.
__global__ void __launch_bounds__(kSlabWarps* kWarpSize)
    add_slabs(const Layer layer, const float* slabs, int count) {
  __shared__ float of_warp[kSlabWarps][kWarpSize];
  const int size = padded(layer.out) * padded(layer.in);
  const int i = static_cast<int>(blockIdx.x) * kWarpSize + lane_id();
  float sum = 0;
#pragma unroll 8
  for (int64_t slab = warp_id(); slab < count; slab += kSlabWarps) {
    sum += slabs[slab * size + i];
  }
  of_warp[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (warp_id() == 0) {
    for (int warp = 1; warp < kSlabWarps; ++warp) {
      sum += of_warp[warp][lane_id()];
    }
    const int columns = padded(layer.in) / kChannelBlock;
    const int lane = i / kVec4 % kWarpSize;
    const int tile = i / (kVec4 * kWarpSize) % 8;
    const int channel =
        i / kBlockSize / columns * kChannelBlock + tile / 4 * 16 + lane / 4 * 2 + i / 2 % 2;
    const int k = i / kBlockSize % columns * kChannelBlock + tile % 4 * 8 + lane % 4 * 2 + i % 2;
    if (channel < layer.out && k < layer.in) {
      static_cast<float*>(layer.weight_gradient)[channel * layer.in + k] = sum;
    }
  }
}

}  // namespace
}  // namespace cuda

void run(const BackwardParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const Mlp& mlp = params.mlp;
  const int last = mlp.depth - 1;
  const PackedWeights weights = pack_weights(mlp, true, context);
  Moments* moments = take_moments(mlp, context);
  const auto run_pass = [&](Pass pass, float* slabs) {
    pass.moments = moments;
    launch(mlp.allows_tf32 ? backward_pass<false> : backward_pass<true>, pass.blocks,
           {pass.threads, pass.shared_bytes}, context, params, pass, weights, slabs);
    return pass.partials();
  };

  int partials = std::min(mlp.groups(), 16 * kernel::cuda::device_limits().sm_count);
  if (mlp.pool == Pool::kMax) {
    launch(sum_winners, partials, padded(mlp.last().out), context, params, moments);
  } else {
    partials = run_pass(plan_pass(mlp, last, Purpose::kSums), nullptr);
  }

  const auto slab_size = [&](int i) {
    return int64_t{padded(mlp.layers[i].out)} * padded(mlp.layers[i].in);
  };
  Pass passes[kMaxLayers];
  int64_t most = 1;
  for (int i = 0; i <= last; ++i) {
    passes[i] = plan_pass(mlp, i, Purpose::kGradient);
    most = std::max(most, passes[i].blocks * slab_size(i));
  }
  auto* slabs = context.scratch->take<float>(most);
  for (int i = last; i >= 0; --i) {
    sum_terms(params, i, moments, partials, context);
    partials = run_pass(passes[i], slabs);
    launch(add_slabs, slab_size(i) / kWarpSize, kSlabWarps * kWarpSize, context, mlp.layers[i],
           slabs, passes[i].blocks);
  }
}

}  // namespace offgrid::points::mlp
