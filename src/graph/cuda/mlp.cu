// The gather, the layers, LayerNorm and the residual of an interaction network, on tensor cores.
//
// A block stays on its multiprocessor with all the weights in shared memory. A warp owns 16 rows at
// a time, which pass from layer to layer in its registers, so warps never wait for each other.
#include "graph/cuda/mlp_tile.cuh"

namespace offgrid::graph {
namespace {

constexpr int kForwardWarps = 16;
constexpr int kBackwardWarps = 12;

// A lane's two rows. One past the end repeats the last.
template <class T, int kWidth>
class LaneRows {
 public:
  __device__ LaneRows(const FusedMlpParams& p, int64_t first, int64_t end) : p_(p) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      exists[half] = first + group_id() + 8 * half < end;
      rows[half] = kernel::min(first + group_id() + 8 * half, end - 1);
    }
  }

  // These are for x, y and their gradients.
  [[nodiscard]] __device__ __forceinline__ Float8 load(const void* data, int chunk,
                                                       int half) const {
    const int64_t at = vector_at<kWidth>(rows[half], chunk);
    return p_.is_wide ? Vec8::load<float>(static_cast<const float*>(data) + at)
                      : Vec8::load<float>(static_cast<const T*>(data) + at);
  }
  __device__ __forceinline__ void store(void* data, int chunk, int half,
                                        const Float8& values) const {
    const int64_t at = vector_at<kWidth>(rows[half], chunk);
    if (exists[half] && p_.is_wide) {
      Vec8::store(static_cast<float*>(data) + at, values);
    } else if (exists[half]) {
      Vec8::put(static_cast<T*>(data) + at, rounded_vector<T>(values));
    }
  }
  __device__ __forceinline__ void prefetch(const void* data, int64_t first, int64_t end) const {
    constexpr int kLine = 128;
    const int row_bytes = kWidth * (p_.is_wide ? 4 : 2);
    for (int byte = lane_id() * kLine;
         byte < kMlpWarpRows * row_bytes && first + kMlpWarpRows <= end;
         byte += kWarpSize * kLine) {
      kernel::prefetch(static_cast<const char*>(data) + (first * row_bytes + byte));
    }
  }

  // These are for rows in T that the lane may read back.
  __device__ __forceinline__ void keep(T* data, int chunk, int half, Vec8::Raw<T> values) const {
    if (exists[half]) {
      __stcg(reinterpret_cast<uint4*>(data + vector_at<kWidth>(rows[half], chunk)), values.word[0]);
    }
  }
  [[nodiscard]] __device__ __forceinline__ Float8 kept(const T* data, int chunk, int half) const {
    const auto* vector =
        reinterpret_cast<const uint4*>(data + vector_at<kWidth>(rows[half], chunk));
    return Vec8::widen<float, T>({{exists[half] ? __ldcg(vector) : uint4{}}});
  }

  [[nodiscard]] __device__ __forceinline__ Float8 parameter(int vector, int chunk) const {
    return Vec8::load<float>(p_.vectors + vector_at<kWidth>(vector, chunk));
  }

  int64_t rows[2];
  bool exists[2];

 private:
  const FusedMlpParams& p_;
};

__device__ __forceinline__ float sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

template <class T, int kWidth>
__device__ __forceinline__ void load_first_layer(const FusedMlpParams& p,
                                                 const LaneRows<T, kWidth>& lane,
                                                 MlpTile<T, kWidth>& tile) {
  int64_t sources[]{lane.rows[0], lane.rows[1]};
  int64_t targets[]{-1, -1};
#pragma unroll
  for (int half = 0; half < 2 && p.targets != nullptr; ++half) {
    const bool is_used = lane.rows[half] < *p.ends.used;
    sources[half] = is_used ? p.ends.source(lane.rows[half]) : -1;
    targets[half] = is_used ? p.ends.target(lane.rows[half]) : -1;
  }
  const auto gathered = [](const void* data, int64_t row, int chunk) {
    return Vec8::widen<float, T>(
        data != nullptr && row >= 0
            ? Vec8::fetch(static_cast<const T*>(data) + vector_at<kWidth>(row, chunk))
            : Vec8::Raw<T>{});
  };
  if (p.is_wide) {
    for_vectors<kWidth>([&](int chunk, int half) {
      tile.set_operand(chunk, half, rounded_vector<T>(lane.load(p.x, chunk, half)));
    });
  } else {
    for_vectors<kWidth>([&](int chunk, int half) {
      tile.set_operand(
          chunk, half,
          Vec8::fetch(static_cast<const T*>(p.x) + vector_at<kWidth>(lane.rows[half], chunk)));
    });
  }
  for_vectors<kWidth>([&](int chunk, int half) {
    tile.set(chunk, half,
             gathered(p.sources, sources[half], chunk) + gathered(p.targets, targets[half], chunk) +
                 lane.parameter(0, chunk));
  });
}

// Leaves the normalised rows in the tile, and returns their factors. It calls
// on_hidden(layer, chunk, half, z, activated) for each layer but the last.
template <class T, int kWidth, class OnHidden>
__device__ __forceinline__ Lanes<float, 2> run_layers(const FusedMlpParams& p,
                                                      const LaneRows<T, kWidth>& lane,
                                                      MlpTile<T, kWidth>& tile,
                                                      const OnHidden& on_hidden) {
  load_first_layer(p, lane, tile);
#pragma unroll 1
  for (int layer = 0;; ++layer) {
    tile.template multiply<false>(layer);
    if (layer + 1 == p.layers) {
      return tile.normalise(p.eps);
    }
    const auto activate = [&](const auto& function) {
      for_vectors<kWidth>([&](int chunk, int half) {
        const Float8 z = tile.get(chunk, half);
        const Vec8::Raw<T> activated = rounded_vector<T>(Vec8::each(z, function));
        on_hidden(layer, chunk, half, z, activated);
        tile.set_operand(chunk, half, activated);
        tile.set(chunk, half, lane.parameter(layer + 1, chunk));
      });
    };
    if (p.is_silu) {
      activate([](float z) { return z * sigmoid(z); });
    } else {
      activate([](float z) { return max_or_nan(z, 0); });
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize, 1)
    fused_mlp(const __grid_constant__ FusedMlpParams p) {
  stage_weights<kWidth>(p);
  const int64_t stride = int64_t{gridDim.x} * kForwardWarps * kMlpWarpRows;
  for (int64_t first = (int64_t{warp_id()} * gridDim.x + blockIdx.x) * kMlpWarpRows; first < p.rows;
       first += stride) {
    const LaneRows<T, kWidth> lane(p, first, p.rows);
    lane.prefetch(p.x, first + stride, p.rows);
    MlpTile<T, kWidth> tile;
    run_layers(p, lane, tile, [](int, int, int, const Float8&, Vec8::Raw<T>) {});
    for_vectors<kWidth>([&](int chunk, int half) {
      tile.set(chunk, half,
               tile.get(chunk, half) * lane.parameter(p.layers, chunk) +
                   lane.parameter(p.layers + 1, chunk));
    });
    if (p.adds_input) {
      for_vectors<kWidth>([&](int chunk, int half) {
        tile.set(chunk, half, tile.get(chunk, half) + lane.load(p.x, chunk, half));
      });
    }
    for_vectors<kWidth>(
        [&](int chunk, int half) { lane.store(p.y, chunk, half, tile.get(chunk, half)); });
  }
}

// Adds the sum over the warp's rows to `sums`. Each round halves the values that a lane holds,
// which leaves it channel g of its vector. Only that lane ever adds there, so the order is fixed.
__device__ __forceinline__ void add_columns(float* sums, int chunk, Float8 values) {
#pragma unroll
  for (int size = 4; size > 0; size /= 2) {
    const bool is_upper = (group_id() & size) != 0;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      const float sent = is_upper ? values.lane[i] : values.lane[i + size];
      values.lane[i] = (is_upper ? values.lane[i + size] : values.lane[i]) +
                       __shfl_xor_sync(kWholeWarp, sent, 4 * size);
    }
  }
  atomicAdd(sums + (chunk * kChunk + thread_in_group() * 8 + group_id()), values.lane[0]);
}

// From the normalised rows to the gradient of the last layer's result. `sums` are the warp's for
// the norm's weight and bias.
template <class T, int kWidth>
__device__ __forceinline__ void differentiate_norm(const FusedMlpGradientParams& params,
                                                   const LaneRows<T, kWidth>& lane,
                                                   MlpTile<T, kWidth>& tile,
                                                   Lanes<float, 2> factors, float* sums) {
  const int norm = params.forward.layers;
  float means[2]{};
  float products[2]{};
#pragma unroll
  for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
    Float8 of_weight{};
    Float8 of_bias{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Float8 dy =
          lane.load(params.dy, chunk, half) * Vec8::splat(lane.exists[half] ? 1.0F : 0.0F);
      const Float8 normed = tile.get(chunk, half);
      const Float8 scaled = dy * lane.parameter(norm, chunk);
      of_weight = of_weight + dy * normed;
      of_bias = of_bias + dy;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        means[half] += scaled.lane[e];
        products[half] += scaled.lane[e] * normed.lane[e];
      }
    }
    add_columns(sums, chunk, of_weight);
    add_columns(sums + kWidth, chunk, of_bias);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    means[half] = warp_sum<1, 4>(means[half]) / kWidth;
    products[half] = warp_sum<1, 4>(products[half]) / kWidth;
  }
  for_vectors<kWidth>([&](int chunk, int half) {
    const Float8 scaled =
        lane.load(keep_in_register(params.dy), chunk, half) * lane.parameter(norm, chunk);
    tile.set(
        chunk, half,
        (scaled - Vec8::splat(means[half]) - tile.get(chunk, half) * Vec8::splat(products[half])) *
            Vec8::splat(lane.exists[half] ? factors.lane[half] : 0));
  });
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize, 1)
    fused_mlp_gradient(const __grid_constant__ FusedMlpGradientParams params) {
  const FusedMlpParams& p = params.forward;
  stage_weights<kWidth>(p);
  // These count rows from the first of all.
  const auto plane = [&](void* planes, int i) {
    return static_cast<T*>(planes) + (i * params.count - params.first) * kWidth;
  };
  const auto of_layer = [&](int layer) {
    return layer == 0 ? static_cast<T*>(params.of_first) : plane(params.of_later, layer - 1);
  };
  const int64_t warp = int64_t{warp_id()} * gridDim.x + blockIdx.x;
  float* const sums = params.of_vectors + warp * (p.layers + 2) * kWidth;
  const int64_t stride = int64_t{gridDim.x} * kBackwardWarps * kMlpWarpRows;
  const int64_t end = params.first + params.count;
  for (int64_t first = params.first + warp * kMlpWarpRows; first < end; first += stride) {
    const LaneRows<T, kWidth> lane(p, first, end);
    lane.prefetch(params.dy, first, end);
    lane.prefetch(p.x, first + stride, end);
    MlpTile<T, kWidth> tile;
    // SiLU's slope needs z, which waits where its gradient will go.
    const Lanes<float, 2> factors =
        run_layers(p, lane, tile,
                   [&](int layer, int chunk, int half, const Float8& z, Vec8::Raw<T> activated) {
                     lane.keep(plane(params.hidden, layer), chunk, half, activated);
                     if (p.is_silu) {
                       lane.keep(of_layer(layer), chunk, half, rounded_vector<T>(z));
                     }
                   });
    differentiate_norm(params, lane, tile, factors, sums + p.layers * kWidth);
#pragma unroll 1
    for (int layer = p.layers - 1;; --layer) {
#pragma unroll
      for (int chunk = 0; chunk < kWidth / kChunk; ++chunk) {
        add_columns(sums + layer * kWidth, chunk, tile.get(chunk, 0) + tile.get(chunk, 1));
      }
      for_vectors<kWidth>([&](int chunk, int half) {
        const Vec8::Raw<T> gradient = rounded_vector<T>(tile.get(chunk, half));
        lane.keep(of_layer(layer), chunk, half, gradient);
        tile.set_operand(chunk, half, gradient);
        tile.set(chunk, half, {});
      });
      if (layer == 0 && p.adds_input) {
        for_vectors<kWidth>(
            [&](int chunk, int half) { tile.set(chunk, half, lane.load(params.dy, chunk, half)); });
      }
      tile.template multiply<true>(layer);
      if (layer == 0) {
        break;
      }
      const auto pass_activation = [&](const T* kept, const auto& function) {
        for_vectors<kWidth>([&](int chunk, int half) {
          const Float8 values = lane.kept(kept, chunk, half);
          const Float8 gradient = tile.get(chunk, half);
          tile.set(chunk, half, Float8::generate([&](int e) {
                     return function(values.lane[e], gradient.lane[e]);
                   }));
        });
      };
      if (p.is_silu) {
        pass_activation(of_layer(layer - 1), [](float z, float gradient) {
          return gradient * sigmoid(z) * (1 + z * (1 - sigmoid(z)));
        });
      } else {
        pass_activation(plane(params.hidden, layer - 1), [](float activated, float gradient) {
          return activated <= 0 ? 0 : gradient;
        });
      }
    }
    for_vectors<kWidth>(
        [&](int chunk, int half) { lane.store(params.dx, chunk, half, tile.get(chunk, half)); });
  }
}

// Calls visitor(T{}, std::integral_constant<int, width>{}).
template <class Visitor>
void visit_tile(const FusedMlpParams& p, const Visitor& visitor) {
  const auto with_width = [&](auto element) {
    if (p.width == 64) {
      visitor(element, std::integral_constant<int, 64>{});
    } else {
      visitor(element, std::integral_constant<int, 128>{});
    }
  };
  if (p.dtype == kernel::DType::kHalf) {
    with_width(kernel::Half{});
  } else {
    with_width(kernel::BFloat16{});
  }
}

template <class Params>
void launch_resident(void (*entry)(Params), int warps, int64_t rows, const FusedMlpParams& p,
                     const Params& params, const kernel::CudaContext& context) {
  constexpr int kLeastWarps = 4;  // that are worth staging the weights for
  const auto blocks =
      kernel::min<int64_t>(kernel::ceil_div<int64_t>(rows, kLeastWarps * kMlpWarpRows),
                           kernel::min(device_limits().sm_count, kMaxMlpWarps / kBackwardWarps));
  launch(entry, blocks, BlockShape{warps * kWarpSize, int64_t{2} * p.layers * p.width * p.width},
         context, params);
}

}  // namespace

void run(const FusedMlpParams& params, const kernel::CudaContext& context) {
  visit_tile(params, [&](auto element, auto width) {
    launch_resident(fused_mlp<decltype(element), decltype(width)::value>, kForwardWarps,
                    params.rows, params, params, context);
  });
}

void run(const FusedMlpGradientParams& params, const kernel::CudaContext& context) {
  visit_tile(params.forward, [&](auto element, auto width) {
    launch_resident(fused_mlp_gradient<decltype(element), decltype(width)::value>, kBackwardWarps,
                    params.count, params.forward, params, context);
  });
}

}  // namespace offgrid::graph
