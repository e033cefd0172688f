// The warp-specialized kernels. The file that instantiates one includes its `consume` too.
#pragma once

#include "attention/core/cuda/head_dims.h"
#include "attention/core/cuda/launchers.h"
#include "attention/core/cuda/specialized/consumer.cuh"
#include "attention/core/cuda/specialized/producer.cuh"
#include "attention/core/cuda/tensor_map.cuh"

namespace offgrid::attention {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    attention_specialized([[maybe_unused]] const __grid_constant__ typename Config::Params params,
                          [[maybe_unused]] const __grid_constant__ Schedule schedule,
                          [[maybe_unused]] const __grid_constant__ StreamedMaps maps) {
  if constexpr (Config::kIsHopper && !kHasWgmma) {
    __trap();  // Hopper prefers the sm_90a code
  } else {
    const SharedStorage<Config> storage(schedule.tiling.rows);
    storage.initialize();
    // In a form that the compiler knows to be uniform.
    const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
    if (warp < Config::kProducerWarps) {
      if constexpr (Config::kIsHopper) {
        setmaxnreg_dec<Config::kProducerRegisters>();
      }
      Producer<Config>(params, schedule, maps, storage, warp).run();
    } else {
      if constexpr (Config::kIsHopper) {
        setmaxnreg_inc<Config::kConsumerRegisters>();
      }
      Consumer<Config> consumer(params, storage, warp - Config::kProducerWarps);
      consume(params, schedule, consumer);
    }
  }
}

// With the axes of a Corner, and then the heads.
template <class Params>
bool describe_streamed(CUtensorMap& map, const Params& params, int operand, const Tiling& tiling) {
  using Role = Roles<Params>;
  const Tokens& tokens = Role::streamed_operand(params, operand);
  const int64_t step = tokens.token_stride;
  const int length = Role::streamed(params).length;
  MapAxis axes[]{{length, step, tiling.columns},
                 {1, 0, 1},
                 {params.batch, tokens.batch_stride, 1},
                 {Role::streamed(params).heads, tokens.head_stride, 1}};
  if (params.pattern == PatternKind::kNeighborhood) {
    for (int a = 0; a < kMaxAxes; ++a) {
      const Axis& axis = params.neighborhood.axes[a];
      if (axis.dilation > 1 || (params.batch > 1 && tokens.batch_stride != length * step)) {
        return false;
      }
      axes[kMaxAxes - 1 - a] = {axis.size * (a == 0 ? params.batch : 1), axis.pitch * step,
                                tiling.streamed_box.extent[a]};
    }
  }
  return describe_operand(map, tokens, Role::head_dim(params, operand), axes);
}

template <class Config, class Params>
void launch_specialized(const Params& params, int rows, const kernel::CudaContext& context) {
  const auto entry = attention_specialized<Config>;
  const BlockShape shape{(Config::kProducerWarps + rows / kMmaM) * kWarpSize,
                         SharedStorage<Config>::bytes(rows), /*cluster=*/1, /*static_bytes=*/0};
  const int blocks = resident_blocks(entry, shape, context);
  Schedule schedule{make_tiling(params, Params::kPass, rows, Config::kColumns), nullptr, 1, {}};
  const int64_t work_tiles = schedule.tiling.work_tiles();
  if (work_tiles == 0) {
    return;
  }
  check_grid(2 * work_tiles * Config::kSlices, context);  // so that the counter cannot overflow
  StreamedMaps maps{};
  maps.exist = Config::kIsHopper &&
               describe_streamed(maps.operands[0], params, 0, schedule.tiling) &&
               describe_streamed(maps.operands[1], params, 1, schedule.tiling);
  const auto start = [&](const Params& of_launch) {
    const int64_t items =
        (work_tiles * schedule.pieces + schedule.key_pieces.max_slots) * Config::kSlices;
    if (items > blocks) {
      schedule.counter = context.scratch->take<int>(1);
      fill_zero(schedule.counter, 1, context);
    }
    launch(entry, kernel::min<int64_t>(items, blocks), shape, context, of_launch, schedule, maps);
  };
  if constexpr (Params::kPass == Pass::kForward) {
    schedule.pieces =
        params.pattern == PatternKind::kRanges ? forward_pieces(schedule.tiling, blocks) : 1;
    const ForwardParams in_pieces = with_pieces(params, schedule.pieces, context);
    start(in_pieces);
    merge_pieces(in_pieces, schedule.pieces, context);
  } else if constexpr (Params::kPass == Pass::kDq) {
    start(params);
  } else {
    schedule.key_pieces =
        plan_key_pieces(params, schedule.tiling, Config::kHeadDim, blocks, context);
    start(params);
    add_key_pieces(params, schedule.tiling, schedule.key_pieces, context);
  }
}

template <class Config>
bool try_hopper(const typename Config::Params& params, const kernel::CudaContext& context) {
  // This also gives a new thread the context that describing a tensor needs.
  cudaFuncAttributes loaded{};
  check_status(cudaFuncGetAttributes(&loaded, attention_specialized<Config>), context);
  static_assert(SharedStorage<Config>::bytes(Config::kRows) <= 227 << 10);
  if (loaded.binaryVersion != 90 ||
      SharedStorage<Config>::bytes(Config::kRows) > device_limits().total_shared_bytes) {
    return false;
  }
  launch_specialized<Config>(params, Config::kRows, context);
  return true;
}

// Whether tiles of Variant::kShortTiles have few steps, and fill the device. Longer ones must fill
// it several times, so that the last wave weighs little.
inline bool has_short_tiles(const AttentionParams& params) {
  constexpr int kFewSteps = 4;
  constexpr int kMaxSteps = 32;
  constexpr int kWavesOfLonger = 4;
  if (params.pattern != PatternKind::kRanges || params.layout.bits != nullptr) {
    return false;
  }
  constexpr SpecializedSizes kTall = hopper_sizes(Pass::kForward, 64, Variant::kShortTiles);
  const Tiling tall = make_tiling(params, Pass::kForward, kTall.rows, kTall.columns);
  // Only the device knows each document's length, so their mean stands in.
  const int mean_keys = params.keys.length / kernel::max(params.documents.keys.count, 1);
  const auto steps =
      kernel::min<int64_t>(tall.max_steps, kernel::ceil_div(mean_keys, kTall.columns));
  const int waves = tall.max_steps <= kFewSteps ? 1 : kWavesOfLonger;
  return steps <= kMaxSteps && params.queries.length >= tall.tokens &&
         tall.work_tiles() >= int64_t{waves} * device_limits().sm_count;
}

template <class T, class Params>
bool run_specialized_sm90_as(const Params& params, const kernel::CudaContext& context) {
  return device_limits().has_clusters &&
         visit_head_dim(HeadDims<64, 128, 256>{}, params, [&](auto head_dim) {
           constexpr int kDim = decltype(head_dim)::value;
           using Plain = Config<Params, MmaHalf<T>, kDim, /*kHopper=*/true, Variant::kPlain>;
           using Changed = Config<Params, MmaHalf<T>, kDim, /*kHopper=*/true, Variant::kAnyScores>;
           if (!has_plain_scores(params)) {
             return params.pattern == PatternKind::kRanges && try_hopper<Changed>(params, context);
           }
           if constexpr (Params::kPass == Pass::kForward && kDim == 64) {
             using Short = Config<Params, MmaHalf<T>, kDim, /*kHopper=*/true, Variant::kShortTiles>;
             if (has_short_tiles(params) && try_hopper<Short>(params, context)) {
               return true;
             }
           }
           if constexpr (Params::kPass != Pass::kDkv && kDim <= 128) {
             using Small =
                 Config<Params, MmaHalf<T>, kDim, /*kHopper=*/true, Variant::kSmallBlocks>;
             if (params.pattern == PatternKind::kSortedLists &&
                 params.selection.block_size.value <= Small::kColumns &&
                 try_hopper<Small>(params, context)) {
               return true;
             }
           }
           return try_hopper<Plain>(params, context);
         });
}

template <class Mma, class Params, class Sizes>
bool launch_portable(Sizes head_dims, const Params& params, const kernel::CudaContext& context) {
  return visit_head_dim(head_dims, params, [&](auto head_dim) {
    using Chosen =
        Config<Params, Mma, decltype(head_dim)::value, /*kHopper=*/false, Variant::kAnyScores>;
    int rows = Chosen::kRows;
    if (params.listed.whole.bits != nullptr) {
      rows = kernel::min(rows, params.layout.block_size);
    }
    // With little shared memory, fewer warps are still far faster than no tensor cores.
    while (rows >= kMmaM &&
           SharedStorage<Chosen>::bytes(rows) > device_limits().total_shared_bytes) {
      rows /= 2;
    }
    if (rows >= kMmaM) {
      launch_specialized<Chosen>(params, rows, context);
    }
    return rows >= kMmaM;
  });
}

template <class Params>
bool run_specialized_sm80(const Params& params, const kernel::CudaContext& context) {
  using HalfDims = HeadDims<64, 128, 256>;
  using FloatDims = HeadDims<64, 128>;
  switch (params.arithmetic.dtype) {
    case DType::kHalf:
      return launch_portable<MmaHalf<kernel::Half>>(HalfDims{}, params, context);
    case DType::kBFloat16:
      return launch_portable<MmaHalf<kernel::BFloat16>>(HalfDims{}, params, context);
    case DType::kFloat:
      return params.arithmetic.exact
                 ? launch_portable<MmaTf32<true>>(FloatDims{}, params, context)
                 : launch_portable<MmaTf32<false>>(FloatDims{}, params, context);
    default:
      return false;
  }
}

}  // namespace offgrid::attention
