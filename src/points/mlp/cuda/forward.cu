#include <cstdint>

#include "points/mlp/cuda/tile.cuh"

namespace offgrid::points::mlp {
namespace cuda {
namespace {

// Sums in float32 around the block's first row, which loses nothing to a large mean, and from there
// on in float64.
template <bool kExact>
__device__ __forceinline__ void add_statistics(const Tile<kExact>& tile, Block& z, int width,
                                               int block) {
  const Float4 pivot = Float4::generate(
      [&](int c) { return __shfl_sync(kWholeWarp, z.rows[0].lane[c], 4 * group_id()); });
  Float4 sum{};
  Float4 squares{};
  z.each_row([&](const Float4& row, int i) {
    if (i < tile.lane_rows.rows) {
      const Float4 gap = row - pivot;
      const Float4 weighted = i == 0 ? gap * tile.lane_rows.copies() : gap;
      sum = sum + weighted;
      squares = squares + weighted * gap;
    }
  });
  const int rows =
      __reduce_add_sync(kWholeWarp, tile.lane_rows.rows + tile.lane_rows.repeats) / (kWarpSize / 4);
  const float of_low = thread_in_group() % 2 == 0 ? pivot.lane[0] : pivot.lane[1];
  const float of_high = thread_in_group() % 2 == 0 ? pivot.lane[2] : pivot.lane[3];
  tile.add_moments(width, block,
                   moments_around(thread_in_group() < 2 ? of_low : of_high, rows,
                                  {sum_over_group(sum), sum_over_group(squares)}));
}

// 1 where the highest pre-activation gives the highest output, -1 where the lowest does, else 0.
__device__ __forceinline__ Float4 direction_of(const Float4& scale) {
  return Float4::generate(
      [&](int c) { return scale.lane[c] == 0 ? 0.0F : copysignf(1, scale.lane[c]); });
}

using Slots = kernel::cuda::Lanes<uint8_t, kVec4>;

// What each vec8 leaves for its group's pooling.
struct Pooled {
  Float4* values;
  Slots* slots;
  int vec4s;

  __device__ Pooled(const ActivationTile& smem_tile, const Pass& pass)
      : values(reinterpret_cast<Float4*>(smem_tile.data)),
        slots(reinterpret_cast<Slots*>(smem_tile.data + 4 * pass.row_blocks * smem_tile.width)),
        vec4s(smem_tile.width / kVec4) {}
};

__device__ __forceinline__ void find_best(Block& z, const LaneRows& lane_rows,
                                          const Float4& direction, Float4& best, Slots& slots) {
  if (lane_rows.rows < kVec8) {
    z.each_row([&](Float4& row, int i) { row = i < lane_rows.rows ? row : z.rows[0]; });
  }
  Slots found;
  const Float4 values = Float4::generate([&](int c) {
    float keys[kVec8];
    float highest = -kernel::kInfinity<float>;
    z.each_row([&](const Float4& row, int i) {
      keys[i] = row.lane[c] * direction.lane[c];
      highest = max_or_nan(highest, keys[i]);
    });
    int slot = 0;
#pragma unroll
    for (int i = kVec8 - 1; i >= 0; --i) {
      slot = keys[i] == highest ? i : slot;
    }
    found.lane[c] = static_cast<uint8_t>(lane_rows.first_slot + slot);
    return direction.lane[c] == 0 ? z.rows[0].lane[c] + highest : highest * direction.lane[c];
  });
  best = values;
  slots = found;
}

// A thread joins the vec8s of one group, for four channels.
template <bool kExact>
__device__ __forceinline__ void pool_groups(const ForwardParams& params, const Pass& pass,
                                            const Tile<kExact>& tile, const TileGroups& groups) {
  const Mlp& mlp = params.mlp;
  const Pooled pooled(tile.smem_tile(pass.top + 1), pass);
  for (int item = thread_in_block(); item < groups.groups * pooled.vec4s;
       item += static_cast<int>(blockDim.x)) {
    const int vec4 = item % pooled.vec4s;
    int begin = 0;
    for (int earlier = item / pooled.vec4s; earlier > 0; --earlier) {
      begin = groups.end_after(begin);
    }
    const int vec8s = groups.end_after(begin) - begin;
    const int first = begin * pooled.vec4s + vec4;
    const int64_t target = int64_t{groups.first_group} * pooled.vec4s + item;
    Float4 result = pooled.values[first];
    if (mlp.pool == Pool::kMean) {
      for (int i = 1; i < vec8s; ++i) {
        result = result + pooled.values[first + i * pooled.vec4s];
      }
      result = result / splat(static_cast<float>(mlp.rows.slots));
    } else {
      const Float4 direction = direction_of(tile.norm(kScale, pass.top, vec4 * kVec4));
      Slots winners = pooled.slots[first];
      for (int i = 1; i < vec8s; ++i) {
        const Float4 values = pooled.values[first + i * pooled.vec4s];
        const Slots slots = pooled.slots[first + i * pooled.vec4s];
#pragma unroll
        for (int c = 0; c < kVec4; ++c) {
          if (values.lane[c] * direction.lane[c] > result.lane[c] * direction.lane[c] ||
              isnan(values.lane[c])) {
            result.lane[c] = values.lane[c];
            winners.lane[c] = slots.lane[c];
          }
        }
      }
      reinterpret_cast<Slots*>(params.winners)[target] = winners;
    }
    static_cast<Float4*>(params.out)[target] = result;
  }
}

template <bool kExact>
__device__ __forceinline__ void write_output(const ForwardParams& params, const Pass& pass,
                                             const Tile<kExact>& tile, Block& z, int channel) {
  const Mlp& mlp = params.mlp;
  const Pooled pooled(tile.smem_tile(pass.top + 1), pass);
  const int place = (4 * tile.row_block + thread_in_group()) * pooled.vec4s + channel / kVec4;
  const Float4 scale = tile.norm(kScale, pass.top, channel);
  if (mlp.pool == Pool::kMax) {
    find_best(z, tile.lane_rows, direction_of(scale), pooled.values[place], pooled.slots[place]);
    return;
  }
  activate(z, scale, tile.norm(kShift, pass.top, channel), mlp.last().leak);
  if (mlp.pool == Pool::kMean) {
    Float4 sum{};
    z.rows[0] = z.rows[0] * tile.lane_rows.copies();
    z.each_row([&](const Float4& row, int i) { sum = i < tile.lane_rows.rows ? sum + row : sum; });
    pooled.values[place] = sum;
  } else if (mlp.cloud_rows == 0) {
    tile.for_own_rows(params.out, mlp.last().out, channel,
                      [&](Float4& out, int i) { out = z.rows[i]; });
  } else if (tile.lane_rows.rows > 0) {
    float* column = static_cast<float*>(params.out) + tile.column_offset(channel);
#pragma unroll
    for (int c = 0; c < kVec4; ++c) {
#pragma unroll
      for (int first = 0; first < kVec8; first += kVec4) {
        vec4_at(column, int64_t{c} * mlp.cloud_rows + first) =
            Float4::generate([&](int i) { return z.rows[first + i].lane[c]; });
      }
    }
  }
}

template <bool kExact>
__global__ void __launch_bounds__(kMaxPassThreads, 1)
    forward_pass(const __grid_constant__ ForwardParams params, const __grid_constant__ Pass pass,
                 const __grid_constant__ PackedWeights weights, bool writes_output) {
  const Mlp& mlp = params.mlp;
  for (TileGroups groups(pass, weights.group_vec8s); groups.next(pass);) {
    const Tile<kExact> tile(mlp, pass, weights, groups);
    tile.run_layers(nullptr, [&](Block& z, int block, int channel) {
      if (pass.moments != nullptr) {
        add_statistics(tile, z, mlp.layers[pass.top].out, block);
      }
      if (writes_output) {
        write_output(params, pass, tile, z, channel);
      }
    });
    if (writes_output && mlp.pool != Pool::kNone) {
      __syncthreads();
      pool_groups(params, pass, tile, groups);
    }
  }
}

constexpr int kFinishThreads = 256;

// A thread owns eight channels of a group, which are a sector of the best pre-activations.
__global__ void __launch_bounds__(kFinishThreads)
    finish_groups(const __grid_constant__ ForwardParams params) {
  if (const int64_t lane_rows = kernel::cuda::thread_in_grid(); lane_rows < params.pooled_vec8s()) {
    finish_pooled<float>(params, lane_rows);
  }
}

}  // namespace
}  // namespace cuda

void run(const ForwardParams& params, const kernel::CudaContext& context) {
  using namespace cuda;
  const Mlp& mlp = params.mlp;
  const PackedWeights weights = pack_weights(mlp, false, context);
  Moments* moments = nullptr;
  schedule_forward(mlp, [&](int top, bool sums, bool writes_output) {
    Pass pass = plan_pass(mlp, top, writes_output ? Purpose::kOutput : Purpose::kSums);
    moments = sums && moments == nullptr ? take_moments(mlp, context) : moments;
    pass.moments = sums ? moments : nullptr;
    kernel::cuda::launch(mlp.allows_tf32 ? forward_pass<false> : forward_pass<true>, pass.blocks,
                         {pass.threads, pass.shared_bytes}, context, params, pass, weights,
                         writes_output);
    if (sums) {
      sum_norms(mlp, pass, context);
    }
  });
  if (mlp.pool == Pool::kMax) {
    kernel::cuda::launch(finish_groups,
                         kernel::ceil_div<int64_t>(params.pooled_vec8s(), kFinishThreads),
                         kFinishThreads, context, params);
  }
}

}  // namespace offgrid::points::mlp
