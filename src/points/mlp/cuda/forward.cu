#include <cstdint>

#include "points/mlp/cuda/tile.cuh"

namespace offgrid::points::mlp {
namespace cuda {
namespace {

// Sums in float32 around the block's first row, which loses nothing to a large mean, and from there
// on in float64.
template <bool kExact>
__device__ __forceinline__ void add_statistics(const Tile<kExact>& tile, Block& products, int width,
                                               int block) {
  const Quad pivot = Quad::generate(
      [&](int c) { return __shfl_sync(kWholeWarp, products.rows[0].lane[c], 4 * own_quad()); });
  Quad sum{};
  Quad squares{};
  products.each_row([&](const Quad& row, int i) {
    if (i < tile.octet.rows) {
      const Quad gap = row - pivot;
      sum = sum + gap;
      squares = squares + gap * gap;
    }
  });
  const int rows = __reduce_add_sync(kWholeWarp, tile.octet.rows) / (kWarpSize / 4);
  const float of_low = own_octet() % 2 == 0 ? pivot.lane[0] : pivot.lane[1];
  const float of_high = own_octet() % 2 == 0 ? pivot.lane[2] : pivot.lane[3];
  tile.add_moments(width, block,
                   moments_around(own_octet() < 2 ? of_low : of_high, rows,
                                  {sum_over_octets(sum), sum_over_octets(squares)}));
}

// 1 where the highest product gives the highest output, -1 where the lowest does, else 0.
__device__ __forceinline__ Quad direction_of(const Quad& scale) {
  return Quad::generate(
      [&](int c) { return scale.lane[c] == 0 ? 0.0F : copysignf(1, scale.lane[c]); });
}

using Slots = kernel::cuda::Lanes<uint8_t, kQuad>;

// What each octet leaves for its group's pooling.
struct Pooled {
  Quad* values;
  Slots* slots;
  int quads;

  __device__ Pooled(const SmemTile& smem_tile, const Pass& pass)
      : values(reinterpret_cast<Quad*>(smem_tile.data)),
        slots(reinterpret_cast<Slots*>(smem_tile.data + 4 * pass.row_blocks * smem_tile.width)),
        quads(smem_tile.width / kQuad) {}
};

__device__ __forceinline__ void find_best(Block& products, const Octet& octet,
                                          const Quad& direction, Quad& best, Slots& slots) {
  if (octet.rows < kOctet) {
    products.each_row([&](Quad& row, int i) { row = i < octet.rows ? row : products.rows[0]; });
  }
  Slots found;
  const Quad values = Quad::generate([&](int c) {
    float keys[kOctet];
    float highest = -kernel::kInfinity<float>;
    products.each_row([&](const Quad& row, int i) {
      keys[i] = row.lane[c] * direction.lane[c];
      highest = max_or_nan(highest, keys[i]);
    });
    int slot = 0;
#pragma unroll
    for (int i = kOctet - 1; i >= 0; --i) {
      slot = keys[i] == highest ? i : slot;
    }
    found.lane[c] = static_cast<uint8_t>(octet.first_slot + slot);
    return direction.lane[c] == 0 ? products.rows[0].lane[c] + highest
                                  : highest * direction.lane[c];
  });
  best = values;
  slots = found;
}

// A thread joins the octets of one group, for four channels.
template <bool kExact>
__device__ __forceinline__ void pool_groups(const ForwardParams& params, const Pass& pass,
                                            const Tile<kExact>& tile, int number) {
  const Mlp& mlp = params.mlp;
  const Pooled pooled(tile.smem_tile(pass.top + 1), pass);
  const int per_tile = pass.octets_per_tile / pass.octets_per_group;
  const int groups = kernel::min(per_tile, mlp.groups() - number * per_tile);
  for (int item = thread_in_block(); item < groups * pooled.quads;
       item += static_cast<int>(blockDim.x)) {
    const int quad = item % pooled.quads;
    const int first = (item - quad) * pass.octets_per_group + quad;
    const int64_t target = int64_t{number} * per_tile * pooled.quads + item;
    Quad result = pooled.values[first];
    if (mlp.pool == Pool::kMean) {
      for (int i = 1; i < pass.octets_per_group; ++i) {
        result = result + pooled.values[first + i * pooled.quads];
      }
      result = result / splat(static_cast<float>(mlp.rows.slots));
    } else {
      const Quad direction = direction_of(tile.norm(kScale, pass.top, quad * kQuad));
      Slots winners = pooled.slots[first];
      for (int i = 1; i < pass.octets_per_group; ++i) {
        const Quad values = pooled.values[first + i * pooled.quads];
        const Slots slots = pooled.slots[first + i * pooled.quads];
#pragma unroll
        for (int c = 0; c < kQuad; ++c) {
          if (values.lane[c] * direction.lane[c] > result.lane[c] * direction.lane[c] ||
              isnan(values.lane[c])) {
            result.lane[c] = values.lane[c];
            winners.lane[c] = slots.lane[c];
          }
        }
      }
      reinterpret_cast<Slots*>(params.winners)[target] = winners;
    }
    static_cast<Quad*>(params.out)[target] = result;
  }
}

template <bool kExact>
__device__ __forceinline__ void write_output(const ForwardParams& params, const Pass& pass,
                                             const Tile<kExact>& tile, Block& products,
                                             int channel) {
  const Mlp& mlp = params.mlp;
  const Pooled pooled(tile.smem_tile(pass.top + 1), pass);
  const int place = (4 * tile.row_block + own_octet()) * pooled.quads + channel / kQuad;
  const Quad scale = tile.norm(kScale, pass.top, channel);
  if (mlp.pool == Pool::kMax) {
    find_best(products, tile.octet, direction_of(scale), pooled.values[place], pooled.slots[place]);
    return;
  }
  const Quad shift = tile.norm(kShift, pass.top, channel);
  products.each_row([&](Quad& row, int /*i*/) { row = relu(row * scale + shift); });
  if (mlp.pool == Pool::kMean) {
    Quad sum{};
    products.each_row([&](const Quad& row, int i) { sum = i < tile.octet.rows ? sum + row : sum; });
    pooled.values[place] = sum;
  } else if (mlp.cloud_rows == 0) {
    tile.for_own_rows(params.out, mlp.last().out, channel,
                      [&](Quad& out, int i) { out = products.rows[i]; });
  } else if (tile.octet.rows > 0) {
    float* column = static_cast<float*>(params.out) + tile.column_offset(channel);
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
#pragma unroll
      for (int first = 0; first < kOctet; first += kQuad) {
        quad_at(column, int64_t{c} * mlp.cloud_rows + first) =
            Quad::generate([&](int i) { return products.rows[first + i].lane[c]; });
      }
    }
  }
}

template <bool kExact>
__global__ void __launch_bounds__(kMaxPassThreads, 1)
    forward_pass(const __grid_constant__ ForwardParams params, const __grid_constant__ Pass pass,
                 const __grid_constant__ PackedWeights weights, bool writes_output) {
  const Mlp& mlp = params.mlp;
  for (auto number = static_cast<int>(blockIdx.x); number < pass.tiles;
       number += static_cast<int>(gridDim.x)) {
    const Tile<kExact> tile(mlp, pass, weights, number);
    tile.climb(nullptr, [&](Block& products, int block, int channel) {
      if (pass.moments != nullptr) {
        add_statistics(tile, products, mlp.layers[pass.top].out, block);
      }
      if (writes_output) {
        write_output(params, pass, tile, products, channel);
      }
    });
    if (writes_output && mlp.pool != Pool::kNone) {
      __syncthreads();
      pool_groups(params, pass, tile, number);
    }
  }
}

constexpr int kFinishThreads = 256;

// A thread owns eight channels of a group, which are a sector of the best products.
__global__ void __launch_bounds__(kFinishThreads)
    finish_groups(const __grid_constant__ ForwardParams params) {
  if (const int64_t octet = kernel::cuda::thread_in_grid(); octet < params.pooled_octets()) {
    finish_pooled<float>(params, octet);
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
    moments = sums && moments == nullptr ? take_moments(context) : moments;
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
                         kernel::ceil_div<int64_t>(params.pooled_octets(), kFinishThreads),
                         kFinishThreads, context, params);
  }
}

}  // namespace offgrid::points::mlp
