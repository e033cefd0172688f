// The gather, the layers, LayerNorm and the residual of an interaction network, on tensor cores.
//
// A block stays on its multiprocessor with all the weights in shared memory. A warp owns 16 rows at
// a time, which pass from layer to layer in its registers. Hopper multiplies those of four
// warps at once with wgmma.
#include "graph/cuda/mlp_tile.cuh"

namespace offgrid::graph {
namespace {

constexpr int kWarps = 8;  // more would spill registers
constexpr int kGroupWarps = kMlpGroupRows / kMlpWarpRows;

// A lane's two rows. One past the end repeats the last. Stored is the type of x, y and their
// gradients.
template <class T, class Stored, int kWidth>
class LaneRows {
 public:
  __device__ LaneRows(const FusedMlpParams& p, int64_t first, int64_t end)
      : vectors_(keep_in_register(p.vectors)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      exists[half] = first + group_id() + 8 * half < end;
      rows[half] = kernel::min(first + group_id() + 8 * half, end - 1);
      has_ends[half] = p.targets == nullptr || rows[half] < *p.ends.used;
      sources[half] =
          static_cast<int>(p.targets != nullptr ? p.ends.source(rows[half]) : rows[half]);
      targets[half] = static_cast<int>(p.targets != nullptr ? p.ends.target(rows[half]) : 0);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Float8 load(const void* data, int chunk,
                                                       int half) const {
    return Vec8::load<float>(static_cast<const Stored*>(data) +
                             vector_at<kWidth>(rows[half], chunk));
  }
  [[nodiscard]] __device__ __forceinline__ Vec8::Raw<T> load_operand(const void* data, int chunk,
                                                                     int half) const {
    if constexpr (std::is_same_v<Stored, T>) {
      return Vec8::fetch(static_cast<const T*>(data) + vector_at<kWidth>(rows[half], chunk));
    } else {
      return rounded_vector<T>(load(data, chunk, half));
    }
  }
  __device__ __forceinline__ void store(void* data, int chunk, int half,
                                        const Float8& values) const {
    if (exists[half]) {
      Vec8::store(static_cast<Stored*>(data) + vector_at<kWidth>(rows[half], chunk), values);
    }
  }
  __device__ __forceinline__ void prefetch(const void* data, int64_t first, int64_t end) const {
    constexpr int kLine = 128;
    constexpr int kRowBytes = kWidth * sizeof(Stored);
    for (int byte = lane_id() * kLine;
         byte < kMlpWarpRows * kRowBytes && first + kMlpWarpRows <= end;
         byte += kWarpSize * kLine) {
      kernel::prefetch(static_cast<const char*>(data) + (first * kRowBytes + byte));
    }
  }

  // A quad starts its rows' ends on their way, a line in each lane.
  __device__ __forceinline__ void prefetch_ends(const FusedMlpParams& p) const {
    const int line = thread_in_group() % (kWidth / 64) * 64;
#pragma unroll
    for (int half = 0; half < 2 && p.targets != nullptr; ++half) {
      const bool of_source = thread_in_group() < 2;
      kernel::prefetch(static_cast<const T*>(of_source ? p.sources : p.targets) +
                       (int64_t{of_source ? sources[half] : targets[half]} * kWidth + line));
    }
  }

  // These are for rows in T that the lane may read back.
  __device__ __forceinline__ void keep(T* data, int chunk, int half, Vec8::Raw<T> values) const {
    if (exists[half]) {
      *reinterpret_cast<uint4*>(data + vector_at<kWidth>(rows[half], chunk)) = values.word[0];
    }
  }
  [[nodiscard]] __device__ __forceinline__ Vec8::Raw<T> kept(const T* data, int chunk,
                                                             int half) const {
    const auto* vector =
        reinterpret_cast<const uint4*>(data + vector_at<kWidth>(rows[half], chunk));
    return {{exists[half] ? __ldcg(vector) : uint4{}}};
  }

  // The compiler would otherwise hold parameters in registers from one tile to the next.
  [[nodiscard]] __device__ __forceinline__ Float8 parameter(int vector, int chunk) const {
    return Vec8::load<float>(vectors_ + vector_at<kWidth>(vector, chunk));
  }

  int64_t rows[2];
  bool exists[2];
  bool has_ends[2];  // unless the edge is spare
  int sources[2];
  int targets[2];

 private:
  const float* vectors_;
};

// The warpgroups of a block lie far apart, so that few rows still spread over all blocks.
__device__ __forceinline__ int64_t warp_in_grid() {
  // In a form that the compiler knows to be uniform.
  const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
  return (int64_t{warp / kGroupWarps} * gridDim.x + blockIdx.x) * kGroupWarps + warp % kGroupWarps;
}

__device__ __forceinline__ float sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

template <class T, class Stored, int kWidth>
__device__ __forceinline__ void load_first_layer(const FusedMlpParams& p,
                                                 const LaneRows<T, Stored, kWidth>& lane,
                                                 MlpTile<T, kWidth>& tile) {
  for_vectors<kWidth>([&](int chunk, int half) {
    tile.set_operand(chunk, half, lane.load_operand(p.x, chunk, half));
  });
  for_vectors<kWidth>(
      [&](int chunk, int half) { tile.set(chunk, half, lane.parameter(0, chunk)); });
  const auto add_rows = [&](const void* data, const int (&rows)[2]) {
    for_vectors<kWidth>([&](int chunk, int half) {
      const Float8 sum = tile.get(chunk, half);
      const Float8 term =
          Vec8::load<float>(static_cast<const T*>(data) + vector_at<kWidth>(rows[half], chunk));
      tile.set(chunk, half, Float8::generate([&](int e) {
                 return lane.has_ends[half] ? sum.lane[e] + term.lane[e] : sum.lane[e];
               }));
    });
  };
  if (p.targets != nullptr) {
    add_rows(p.sources, lane.sources);
    add_rows(p.targets, lane.targets);
  } else if (p.sources != nullptr) {
    add_rows(p.sources, lane.sources);
  }
}

// Leaves the normalised rows in the tile, and returns their factors. It calls
// on_hidden(layer, chunk, half, z, activated) for each layer but the last.
template <class T, class Stored, int kWidth, class OnHidden>
__device__ __forceinline__ Lanes<float, 2> run_layers(const FusedMlpParams& p,
                                                      const LaneRows<T, Stored, kWidth>& lane,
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

template <class T, class Stored, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    fused_mlp(const __grid_constant__ FusedMlpParams p) {
  stage_weights<kWidth>(p);
  const int64_t stride = int64_t{gridDim.x} * kWarps * kMlpWarpRows;
  for (int64_t first = warp_in_grid() * kMlpWarpRows;
       first / kMlpGroupRows * kMlpGroupRows < p.rows; first += stride) {
    const LaneRows<T, Stored, kWidth> lane(p, first, p.rows);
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
template <class T, class Stored, int kWidth>
__device__ __forceinline__ void differentiate_norm(const FusedMlpGradientParams& params,
                                                   const LaneRows<T, Stored, kWidth>& lane,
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
  // Reading it again takes fewer registers than keeping it.
  const void* dy = keep_in_register(params.dy);
  for_vectors<kWidth>([&](int chunk, int half) {
    const Float8 scaled = lane.load(dy, chunk, half) * lane.parameter(norm, chunk);
    tile.set(
        chunk, half,
        (scaled - Vec8::splat(means[half]) - tile.get(chunk, half) * Vec8::splat(products[half])) *
            Vec8::splat(lane.exists[half] ? factors.lane[half] : 0));
  });
}

template <class T, class Stored, int kWidth>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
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
  const int64_t warp = warp_in_grid();
  float* const sums = params.of_vectors + warp * (p.layers + 2) * kWidth;
  const int64_t stride = int64_t{gridDim.x} * kWarps * kMlpWarpRows;
  const int64_t end = params.first + params.count;
  for (int64_t first = params.first + warp * kMlpWarpRows;
       first / kMlpGroupRows * kMlpGroupRows < end; first += stride) {
    const LaneRows<T, Stored, kWidth> lane(p, first, end);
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
    LaneRows<T, Stored, kWidth>(p, first + stride, end).prefetch_ends(p);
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
      if (layer == 0) {
        break;
      }
      // These arrive while the tensor cores work.
      const T* const plane_kept = p.is_silu ? of_layer(layer - 1) : plane(params.hidden, layer - 1);
      Vec8::Raw<T> kept[kWidth / kChunk][2];
      for_vectors<kWidth>(
          [&](int chunk, int half) { kept[chunk][half] = lane.kept(plane_kept, chunk, half); });
      tile.template multiply<true>(layer);
      const auto pass_activation = [&](const auto& function) {
        for_vectors<kWidth>([&](int chunk, int half) {
          const Float8 values = Vec8::widen<float, T>(kept[chunk][half]);
          const Float8 gradient = tile.get(chunk, half);
          tile.set(chunk, half, Float8::generate([&](int e) {
                     return function(values.lane[e], gradient.lane[e]);
                   }));
        });
      };
      if (p.is_silu) {
        pass_activation([](float z, float gradient) {
          return gradient * sigmoid(z) * (1 + z * (1 - sigmoid(z)));
        });
      } else {
        pass_activation(
            [](float activated, float gradient) { return activated <= 0 ? 0 : gradient; });
      }
    }
    if (const void* dy = keep_in_register(params.dy); p.adds_input) {
      for_vectors<kWidth>(
          [&](int chunk, int half) { tile.set(chunk, half, lane.load(dy, chunk, half)); });
    }
    tile.template multiply<true>(0);
    for_vectors<kWidth>(
        [&](int chunk, int half) { lane.store(params.dx, chunk, half, tile.get(chunk, half)); });
  }
}

// Calls visitor(T{}, Stored{}, std::integral_constant<int, width>{}).
template <class Visitor>
void visit_tile(const FusedMlpParams& p, const Visitor& visitor) {
  const auto with_width = [&](auto element, auto stored) {
    if (p.width == 64) {
      visitor(element, stored, std::integral_constant<int, 64>{});
    } else {
      visitor(element, stored, std::integral_constant<int, 128>{});
    }
  };
  const auto with_stored = [&](auto element) {
    if (p.is_wide) {
      with_width(element, float{});
    } else {
      with_width(element, element);
    }
  };
  if (p.dtype == kernel::DType::kHalf) {
    with_stored(kernel::Half{});
  } else {
    with_stored(kernel::BFloat16{});
  }
}

template <class Params>
void launch_resident(void (*entry)(Params), int64_t rows, const FusedMlpParams& p,
                     const Params& params, const kernel::CudaContext& context) {
  const auto blocks =
      kernel::min<int64_t>(kernel::ceil_div<int64_t>(rows, kMlpGroupRows),
                           kernel::min(device_limits().sm_count, kMaxMlpWarps / kWarps));
  launch(entry, blocks, BlockShape{kWarps * kWarpSize, int64_t{2} * p.layers * p.width * p.width},
         context, params);
}

}  // namespace

void run(const FusedMlpParams& params, const kernel::CudaContext& context) {
  visit_tile(params, [&](auto element, auto stored, auto width) {
    launch_resident(fused_mlp<decltype(element), decltype(stored), decltype(width)::value>,
                    params.rows, params, params, context);
  });
}

void run(const FusedMlpGradientParams& params, const kernel::CudaContext& context) {
  visit_tile(params.forward, [&](auto element, auto stored, auto width) {
    launch_resident(fused_mlp_gradient<decltype(element), decltype(stored), decltype(width)::value>,
                    params.count, params.forward, params, context);
  });
}

}  // namespace offgrid::graph
