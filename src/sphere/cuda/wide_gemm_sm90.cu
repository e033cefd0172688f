// The channel GEMM and its weight gradient with float32 accuracy, for matrices that fill tiles of
// 128 rows: a persistent, warp-specialized GEMM in 3xTF32, on TMA and wgmma.
//
// A is the large operand, the K-fold planes. It arrives in shared memory as it is, and is split in
// registers, so it may lie either way: its rows are the points in the channel GEMM, and the planes
// in the weight gradient. B is split beforehand.
//
// A block owns one tile of 128 x kN results after another. One thread streams their terms through
// a ring of stages, and each of two warpgroups owns 64 rows. They take turns on the tensor cores,
// so that one splits its A and adds up its last stage under the other's products.
#include <cstdint>
#include <limits>

#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/wgmma_tf32.cuh"
#include "sphere/cuda/hopper.cuh"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;

constexpr int kGroupWarps = 4;
constexpr int kConsumerWarps = 2 * kGroupWarps;
constexpr int kThreads = (kConsumerWarps + kGroupWarps) * kWarpSize;
constexpr int kTileRows = kConsumerWarps * kMmaM;
constexpr int kStageTerms = kBoxRowBytes / sizeof(float);
constexpr int kSteps = 4;  // of a stage
constexpr int kBytesOfA = kTileRows * kBoxRowBytes;
constexpr int kStages = 4;
constexpr int kWidths[]{136, 128, 96, 64};

constexpr int stage_bytes(int width) { return kBytesOfA + 2 * width * kBoxRowBytes; }

// The maps' axes are the dense one, the rows, the groups and the samples.
struct WideGemm {
  CUtensorMap a;
  CUtensorMap b[2];  // the high and the low parts
  int rows;
  int columns;
  int row_tiles;
  int column_tiles;
  int groups;
  int tiles;
  int sample_stages;
  int samples;
  int layers;  // of the result: the samples, or the parts of the sum
  const float* bias;
  float* out;
  int64_t layer_stride;
  int64_t group_stride;
  int64_t line_stride;  // between columns, or in the weight gradient between rows
};

template <int kN, bool kSumsPoints>
struct Tile {
  __device__ __forceinline__ Tile(const WideGemm& p, int index)
      : first_column(index % p.column_tiles * kN),
        first_row(index / p.column_tiles % p.row_tiles * kTileRows),
        group(index / p.column_tiles / p.row_tiles % p.groups),
        layer(index / p.column_tiles / p.row_tiles / p.groups),
        begin(first_stage(p, layer)),
        end(first_stage(p, layer + 1)) {}

  // Stages count across the samples.
  static __device__ __forceinline__ int first_stage(const WideGemm& p, int64_t of_layer) {
    return static_cast<int>(kSumsPoints ? of_layer * p.samples * p.sample_stages / p.layers
                                        : of_layer * p.sample_stages);
  }

  int first_column;
  int first_row;
  int group;
  int layer;
  int begin;
  int end;
};

struct Ring {
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
  Mbarrier turns[2];
};

template <int kN, bool kSumsPoints>
__device__ __forceinline__ void produce(const WideGemm& p, char* stages, Ring& ring) {
  uint32_t count = 0;
  for (auto index = static_cast<int>(blockIdx.x); index < p.tiles;
       index += static_cast<int>(gridDim.x)) {
    const Tile<kN, kSumsPoints> tile(p, index);
    for (int stage = tile.begin; stage < tile.end; ++stage, ++count) {
      const int sample = stage / p.sample_stages;
      const int term = stage % p.sample_stages * kStageTerms;
      char* const target = stages + count % kStages * stage_bytes(kN);
      Mbarrier& full = ring.full[count % kStages];
      ring.empty[count % kStages].wait((count / kStages + 1) % 2);
      full.arrive_expect_tx(stage_bytes(kN));
      // The maps count a float as two elements.
      if constexpr (kSumsPoints) {
        full.tma_load(target, p.a, {2 * term, tile.first_row, tile.group, sample});
      } else {
#pragma unroll
        for (int row = 0; row < kTileRows; row += kStageTerms) {
          full.tma_load(target + row * kBoxRowBytes, p.a,
                        {2 * (tile.first_row + row), term, tile.group, sample});
        }
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        full.tma_load(target + (kBytesOfA + part * kN * kBoxRowBytes), p.b[part],
                      {2 * term, tile.first_column, tile.group, kSumsPoints ? sample : 0});
      }
    }
  }
}

// In the channel GEMM, a lane's two rows are this point of the tile and the next. The order keeps
// the lanes of half a warp in different banks.
__device__ __forceinline__ int own_point(int warp) {
  return warp / 2 * kStageTerms + warp % 2 * 8 + group_id() / 4 * 4 + group_id() / 2 % 2 * 16 +
         group_id() % 2 * 2;
}

template <bool kSumsPoints>
__device__ __forceinline__ Float4 load_a(const char* stage, int warp, int step) {
  const auto piece = [&](int row, int index) {
    return stage + (row * kBoxRowBytes + (index ^ row % 8) * kAccessBytes);
  };
  if constexpr (kSumsPoints) {
    return bit_cast<Float4>(ldmatrix<false>(
        shared_address(piece(warp * kMmaM + lane_id() % kMmaM, 2 * step + lane_id() / kMmaM))));
  } else {
    const int point = own_point(warp) % kStageTerms;
    const auto pair = [&](int term) {
      return reinterpret_cast<const float2*>(
          piece(warp / 2 * kStageTerms + 8 * step + term, point / kVec4))[point / 2 % 2];
    };
    const float2 first = pair(thread_in_group());
    const float2 second = pair(thread_in_group() + 4);
    return {{first.x, first.y, second.x, second.y}};
  }
}

template <int kN, bool kSumsPoints>
__device__ __forceinline__ void store(const WideGemm& p, const Tile<kN, kSumsPoints>& tile,
                                      int warp, const Float4 (&acc)[kN / kMmaN]) {
  float* const out = p.out + (tile.layer * p.layer_stride + tile.group * p.group_stride);
  const int row = tile.first_row + (kSumsPoints ? warp * kMmaM + group_id() : own_point(warp));
#pragma unroll
  for (int i = 0; i < 2 * kN / kMmaN; ++i) {
    const int column = tile.first_column + i / 2 * kMmaN + 2 * thread_in_group() + i % 2;
    const bool exists = column < p.columns;
    const float2 sums{acc[i / 2].lane[i % 2], acc[i / 2].lane[2 + i % 2]};
    if constexpr (kSumsPoints) {
      store_if(exists && row < p.rows, out + (row * p.line_stride + column), sums.x);
      store_if(exists && row + 8 < p.rows, out + ((row + 8) * p.line_stride + column), sums.y);
    } else {
      const float bias =
          p.bias != nullptr && exists ? __ldg(p.bias + (tile.group * p.columns + column)) : 0;
      store_if(exists && row < p.rows, out + (column * p.line_stride + row),
               float2{sums.x + bias, sums.y + bias});
    }
  }
}

template <int kN, bool kSumsPoints>
__device__ __forceinline__ void consume(const WideGemm& p, const char* stages, Ring& ring,
                                        int warp) {
  const int warpgroup = warp / kGroupWarps;
  uint32_t count = 0;
  for (auto index = static_cast<int>(blockIdx.x); index < p.tiles;
       index += static_cast<int>(gridDim.x)) {
    const Tile<kN, kSumsPoints> tile(p, index);
    Float4 acc[kN / kMmaN]{};
#pragma unroll 1
    for (int left = tile.end - tile.begin; left > 0; --left, ++count) {
      const char* const stage = stages + count % kStages * stage_bytes(kN);
      ring.full[count % kStages].wait(count / kStages % 2);
      Float4 high[kSteps];
      Float4 low[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto parts = MmaTf32<true>::split(load_a<kSumsPoints>(stage, warp, step));
        high[step] = parts.high;
        low[step] = parts.low;
      }
      fence_operands(high);
      fence_operands(low);
      ring.turns[warpgroup].wait((count + 1 - warpgroup) % 2);
      // Tensor cores truncate their sums. So a stage starts from zero, with its small terms.
      const auto b = MatrixDescriptor::at(shared_address(stage + kBytesOfA));
      Float4 sums[kN / kMmaN];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 3 * kSteps; ++i) {
        const int step = i % kSteps;
        wgmma_tf32<kN>(
            sums, i / kSteps == 0 ? low[step] : high[step],
            b.plus((i / kSteps == 1 ? kN * kBoxRowBytes : 0) + step * kBoxRowBytes / kSteps),
            i > 0);
      }
      wgmma_commit();
      ring.turns[1 - warpgroup].arrive();
      wgmma_wait<0>();
      fence_operands(sums);
      ring.empty[count % kStages].arrive();
#pragma unroll
      for (int n = 0; n < kN / kMmaN; ++n) {
        acc[n] = acc[n] + sums[n];
      }
    }
    store(p, tile, warp, acc);
  }
}

template <int kN, bool kSumsPoints>
__global__ void __launch_bounds__(kThreads, 1) wide_gemm(const __grid_constant__ WideGemm p) {
  if constexpr (!kHasWgmma) {
    __trap();
  } else {
    extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
    auto& ring = *reinterpret_cast<Ring*>(swizzled_bytes + kStages * stage_bytes(kN));
    if (const int slot = thread_in_block(); slot < kStages) {
      ring.full[slot].init(1);
      ring.empty[slot].init(kConsumerWarps * kWarpSize);
      if (slot < 2) {
        ring.turns[slot].init(kGroupWarps * kWarpSize);
      }
      fence_proxy_async();
    }
    __syncthreads();
    const int warp = __shfl_sync(kWholeWarp, warp_id(), 0);
    if (warp >= kConsumerWarps) {
      setmaxnreg_dec<40>();
      if (warp == kConsumerWarps && elect_one()) {
        produce<kN, kSumsPoints>(p, swizzled_bytes, ring);
      }
    } else {
      setmaxnreg_inc<232>();
      consume<kN, kSumsPoints>(p, swizzled_bytes, ring, warp);
    }
  }
}

constexpr int kSplitThreads = 256;

// Dense high parts, and then dense low parts. A thread owns a vec4.
__global__ void __launch_bounds__(kSplitThreads)
    split_to_tf32(const Fields fields, const GemmShape shape, unsigned row_blocks, Float4* parts) {
  const int64_t vec4s = shape.points / kVec4;
  const int64_t at = int64_t{blockIdx.x % row_blocks} * kSplitThreads + thread_in_block();
  const unsigned line = blockIdx.x / row_blocks;
  const unsigned matrix = line / fields.rows;
  const auto groups = static_cast<unsigned>(shape.groups);
  if (at < vec4s) {
    const auto split = MmaTf32<true>::split(Vec4::load<float>(
        static_cast<const float*>(fields.data) +
        (matrix / groups * fields.batch_stride + matrix % groups * fields.group_stride +
         line % fields.rows * fields.row_stride + at * kVec4)));
    parts[line * vec4s + at] = split.high;
    parts[(int64_t{line} + gridDim.x / row_blocks) * vec4s + at] = split.low;
  }
}

bool describe(CUtensorMap& map, const Fields& fields, const GemmShape& shape, int box_rows) {
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  return encode_tensor_map<4>(
      map, fields.data,
      {wide(2 * shape.points), wide(fields.rows), wide(shape.groups), wide(shape.batch)},
      {wide(fields.row_stride) * sizeof(float), wide(fields.group_stride) * sizeof(float),
       wide(fields.batch_stride) * sizeof(float)},
      {box_rows, 1, 1});
}

Fields dense_fields(void* data, int rows, const GemmShape& shape) {
  const int64_t matrix = rows * shape.points;
  return {data, DType::kFloat, rows, shape.groups * matrix, matrix, shape.points};
}

// Fills in the rest of `gemm`, which has its rows and its result. `b` has a shape of its own.
template <bool kSumsPoints>
bool try_launch(WideGemm gemm, const Fields& a, const GemmShape& shape, const Fields& b,
                const GemmShape& b_shape, const kernel::CudaContext& context) {
  // A tile's A costs about as much as 16 columns.
  const auto cost = [&](int width) { return ceil_div(b.rows, width) * (width + 16); };
  int choice = 0;
  for (int i = 1; i < 4; ++i) {
    choice = cost(kWidths[i]) < cost(kWidths[choice]) ? i : choice;
  }
  void (*const entries[])(WideGemm){
      wide_gemm<kWidths[0], kSumsPoints>, wide_gemm<kWidths[1], kSumsPoints>,
      wide_gemm<kWidths[2], kSumsPoints>, wide_gemm<kWidths[3], kSumsPoints>};
  const int width = kWidths[choice];
  const BlockShape block{kThreads, kStages * stage_bytes(width) + int64_t{sizeof(Ring)}};
  gemm.columns = b.rows;
  gemm.row_tiles = ceil_div(gemm.rows, kTileRows);
  gemm.column_tiles = ceil_div(b.rows, width);
  gemm.groups = static_cast<int>(shape.groups);
  gemm.samples = static_cast<int>(shape.batch);
  gemm.sample_stages = static_cast<int>(ceil_div<int64_t>(b_shape.points, kStageTerms));
  const int64_t tiles = shape.groups * gemm.layers * gemm.row_tiles * gemm.column_tiles;
  gemm.tiles = static_cast<int>(tiles);
  constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max() / 4;
  if (!shape.arithmetic.exact || a.rows < 48 || b.rows < 48 || shape.points > kMaxIndex ||
      tiles > kMaxIndex || shape.batch * gemm.sample_stages > kMaxIndex ||
      block.shared_bytes > device_limits().shared_bytes ||
      !runs_on_hopper(entries[choice], context) ||
      !describe(gemm.a, a, shape, kSumsPoints ? kTileRows : kStageTerms)) {
    return false;
  }
  const int64_t lines = b_shape.batch * b_shape.groups * b.rows;
  const int64_t vec4s = b_shape.points / kVec4;
  auto* const parts = context.scratch->take<Float4>(2 * lines * vec4s);
  for (int part = 0; part < 2; ++part) {
    if (!describe(gemm.b[part], dense_fields(parts + part * lines * vec4s, b.rows, b_shape),
                  b_shape, width)) {
      return false;
    }
  }
  const auto row_blocks = ceil_div<int64_t>(vec4s, kSplitThreads);
  launch(split_to_tf32, lines * row_blocks, kSplitThreads, context, b, b_shape,
         static_cast<unsigned>(row_blocks), parts);
  launch(entries[choice], kernel::min<int64_t>(tiles, device_limits().sm_count), block, context,
         gemm);
  return true;
}

}  // namespace

bool run_sm90(const ChannelGemmParams& params, const kernel::CudaContext& context) {
  const GemmShape matrix_shape{params.shape.arithmetic, 1, params.shape.groups,
                               int64_t{ceil_div(params.source.rows, kGemmStep)} * kGemmStep};
  WideGemm gemm{};
  gemm.rows = static_cast<int>(params.shape.points);
  gemm.layers = static_cast<int>(params.shape.batch);
  gemm.bias = params.bias;
  gemm.out = static_cast<float*>(params.target.data);
  gemm.layer_stride = params.target.batch_stride;
  gemm.group_stride = params.target.group_stride;
  gemm.line_stride = params.target.row_stride;
  return try_launch</*kSumsPoints=*/false>(
      gemm, params.source, params.shape,
      dense_fields(const_cast<float*>(params.matrix), params.target.rows, matrix_shape),
      matrix_shape, context);
}

bool run_sm90(const WeightGradientParams& params, const kernel::CudaContext& context) {
  WideGemm gemm{};
  gemm.rows = params.left.rows;
  gemm.layers = static_cast<int>(params.parts);
  gemm.out = params.partial;
  gemm.line_stride = params.right.rows;
  gemm.group_stride = gemm.line_stride * params.left.rows;
  gemm.layer_stride = gemm.group_stride * params.shape.groups;
  return try_launch</*kSumsPoints=*/true>(gemm, params.left, params.shape, params.right,
                                          params.shape, context);
}

}  // namespace offgrid::sphere
