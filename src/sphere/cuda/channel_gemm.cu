// The channel GEMM, register-tiled on mma.sync. A is the weights, and B the source, with a column
// for each point. A warp owns a tile of the result, and a lane loads four neighbouring points.
#include <cstdint>

#include "sphere/cuda/hopper.cuh"
#include "sphere/cuda/thin_gemm.cuh"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

constexpr int kPanel = kMmaN * kVec4;  // the points of one load by a warp

template <class Mma, int kTiles, int kPanels>
__device__ __forceinline__ void store_rows(const ChannelGemmParams& p, unsigned sample,
                                           unsigned group, int row_base, int64_t point_base,
                                           const Float4 (&acc)[kTiles][kPanels][kVec4]) {
  with_target<Mma>(p.target.dtype, [&](auto element) {
    auto* target = first_row<decltype(element)>(p.target, sample, group);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = row_base + i * kMmaM / 2;
      if (row >= p.target.rows) {
        continue;
      }
      const float bias = p.bias != nullptr ? p.bias[group * p.target.rows + row] : 0;
#pragma unroll
      for (int half = 0; half < 2 * kPanels; ++half) {
        if (const int64_t at = point_base + half * kPanel / 2 + thread_in_group() * kVec4;
            at < p.shape.points) {
          Vec4::store(target + (row * p.target.row_stride + at), Float4::generate([&](int j) {
                        return acc[i / 2][half / 2][j].lane[i % 2 * 2 + half % 2] + bias;
                      }));
        }
      }
    }
  });
}

// A thin product is bound by memory, and a 16-bit source leaves registers for more loads in flight.
template <class Mma, class Source>
constexpr int gemm_blocks_per_sm(int tiles) {
  return tiles == 1 && sizeof(Source) == 2 ? 6 : blocks_per_sm<Mma>(tiles);
}

// A warp owns 16 kTiles target rows at kPanels panels of points.
template <class Mma, class Source, int kTiles, int kPanels>
__global__ void __launch_bounds__(kWarps* kWarpSize, (gemm_blocks_per_sm<Mma, Source>(kTiles)))
    channel_gemm(const __grid_constant__ ChannelGemmParams p, int row_blocks, int point_blocks) {
  const int row_base = static_cast<int>(blockIdx.x % row_blocks) * kTiles * kMmaM + group_id();
  const unsigned place = blockIdx.x / row_blocks;
  const int64_t point_base =
      (int64_t{place % point_blocks} * kWarps + warp_id()) * kPanels * kPanel;
  const unsigned group = place / point_blocks % static_cast<unsigned>(p.shape.groups);
  const unsigned sample = place / point_blocks / static_cast<unsigned>(p.shape.groups);
  if (point_base >= p.shape.points) {
    return;
  }

  const int64_t point = point_base + panel_vec4() * kVec4;
  const Source* source = first_row<const Source>(p.source, sample, group) + point;
  RawVec4<Source> raw[kPanels][kVec4];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int e = 0; e < kVec4; ++e) {
      const int row = first + thread_in_group() * kVec4 + e;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        raw[panel][e] = {};
        if (row < p.source.rows && point + panel * kPanel < p.shape.points) {
          raw[panel][e] = Vec4::fetch(source + (row * p.source.row_stride + panel * kPanel));
        }
      }
    }
  };
  fetch(0);

  const int pitch = ceil_div(p.source.rows, kGemmStep) * kGemmStep;
  const float* matrix =
      p.matrix + (int64_t{group} * p.target.rows * pitch + thread_in_group() * kVec4);
  const auto row_offsets = Lanes<uint32_t, 2 * kTiles>::generate([&](int i) {
    return keep_in_register(min(row_base + i * kMmaM / 2, p.target.rows - 1) * pitch);
  });
  RawVec4<float> rows[2 * kTiles];
  const auto fetch_rows = [&](int tile, int first) {
#pragma unroll
    for (int i = 2 * tile; i < 2 * tile + 2; ++i) {
      rows[i] = Vec4::fetch(keep_in_register(matrix + first) + row_offsets.lane[i]);
    }
  };
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    fetch_rows(tile, 0);
  }

  // Each operand is fetched for the next step as soon as its registers are free.
  Float4 acc[kTiles][kPanels][kVec4]{};
#pragma unroll 1
  for (int next = kGemmStep; next <= pitch; next += kGemmStep) {
    typename Mma::FragB columns[kPanels][kVec4];
#pragma unroll
    for (int j = 0; j < kPanels * kVec4; ++j) {
      columns[j / kVec4][j % kVec4] =
          Mma::template frag_b<Source>(column_of<Source>(raw[j / kVec4], j % kVec4));
    }
    fetch(next);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const typename Mma::FragA left[]{
          Mma::template frag_a<float>(rows[2 * tile], rows[2 * tile + 1])};
      fetch_rows(tile, min(next, pitch - kGemmStep));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        warp_gemm<Mma>(left, columns[panel],
                       [&](int, int j) -> Float4& { return acc[tile][panel][j]; });
      }
    }
  }

  store_rows<Mma>(p, sample, group, row_base, point_base, acc);
}

template <class Mma, class Source, int kTiles, int kPanels>
void launch_channel_gemm(const ChannelGemmParams& p, const kernel::CudaContext& context) {
  const int row_blocks = ceil_div(p.target.rows, kTiles * kMmaM);
  const auto point_blocks = ceil_div<int64_t>(p.shape.points, kWarps * kPanels * kPanel);
  launch(channel_gemm<Mma, Source, kTiles, kPanels>,
         p.shape.batch * p.shape.groups * point_blocks * row_blocks, kWarps * kWarpSize, context, p,
         row_blocks, static_cast<int>(point_blocks));
}

constexpr int kResidentWarps = 16;
constexpr int kResidentTiles = 4;
constexpr int kResidentRows = kResidentTiles * kMmaM;
using Fragment = Lanes<uint32_t, kVec4>;

// Rounds 64 rows of the weights into shared memory, as [steps][tiles][lanes] left operands.
template <class T>
__device__ __forceinline__ void stage_weights(const ChannelGemmParams& p, unsigned group,
                                              int first_row, int steps) {
  constexpr int kThreads = kResidentWarps * kWarpSize;
  const StridedMatrix& matrix = p.weights;
  const int fragments = steps * kResidentTiles * kWarpSize;
  int* column_offsets = reinterpret_cast<int*>(dynamic_shared<Fragment>() + fragments);
  for (int column = thread_in_block(); column < steps * kGemmStep; column += kThreads) {
    column_offsets[column] = column < matrix.column_count ? matrix.columns.offset(column) : -1;
  }
  __syncthreads();
  // A thread's fragments all have the same two rows.
  const auto row_offset = [&](int lower) {
    const int row = first_row + warp_id() % kResidentTiles * kMmaM + lower * kMmaM / 2 + group_id();
    return group * matrix.group_stride +
           matrix.rows.offset(matrix.first_row + min(row, p.target.rows - 1));
  };
  const int64_t rows[]{row_offset(0), row_offset(1)};
  const auto stage = [&](const auto* values) {
#pragma unroll 3
    for (int i = thread_in_block(); i < fragments; i += kThreads) {
      const auto vec4 = [&](int lower) {
        return bit_cast<RawVec4<float>>(Float4::generate([&](int e) {
          const int offset = column_offsets[i / (kResidentTiles * kWarpSize) * kGemmStep +
                                            thread_in_group() * kVec4 + e];
          return offset < 0 ? 0 : Unrolled<1>::load<float>(values + (rows[lower] + offset)).lane[0];
        }));
      };
      dynamic_shared<Fragment>()[i] = MmaHalf<T>::template frag_a<float>(vec4(0), vec4(1));
    }
  };
  if (matrix.dtype == DType::kFloat) {
    stage(static_cast<const float*>(matrix.data));
  } else {
    stage(static_cast<const T*>(matrix.data));
  }
  __syncthreads();
}

// The channel GEMM in 16 bits for a small matrix. A block keeps 64 rows of it, read from the
// weights as they are, while its warps go through panels of points, each kAhead steps behind its
// loads.
template <class T, class Source, int kAhead>
__global__ void __launch_bounds__(kResidentWarps* kWarpSize)
    resident_channel_gemm(const __grid_constant__ ChannelGemmParams p, int steps,
                          unsigned row_blocks, unsigned copies) {
  using Mma = MmaHalf<T>;
  const int first = static_cast<int>(blockIdx.x % row_blocks) * kResidentRows;
  const unsigned group = blockIdx.x / row_blocks / copies;
  stage_weights<T>(p, group, first, steps);

  const auto panels = static_cast<unsigned>(ceil_div<int64_t>(p.shape.points, kPanel));
  for (unsigned task = blockIdx.x / row_blocks % copies * kResidentWarps + warp_id();
       task < p.shape.batch * panels; task += copies * kResidentWarps) {
    const int64_t point_base = int64_t{task % panels} * kPanel;
    const int64_t point = point_base + panel_vec4() * kVec4;
    const Source* source = first_row<const Source>(p.source, task / panels, group) +
                           (point + thread_in_group() * kVec4 * p.source.row_stride);
    int rows_left = point < p.shape.points ? p.weights.column_count - thread_in_group() * kVec4 : 0;
    RawVec4<Source> raw[kAhead][kVec4];
    const auto fetch_next = [&](RawVec4<Source>(&rows)[kVec4]) {
#pragma unroll
      for (int e = 0; e < kVec4; ++e) {
        rows[e] = e < rows_left ? Vec4::fetch(source + e * p.source.row_stride) : RawVec4<Source>{};
      }
      source += kGemmStep * p.source.row_stride;
      rows_left -= kGemmStep;
    };
#pragma unroll
    for (auto& rows : raw) {
      fetch_next(rows);
    }
    Float4 acc[kResidentTiles][1][kVec4]{};
#pragma unroll 1
    for (int step = 0; step < steps; step += kAhead) {
#pragma unroll
      for (int ahead = 0; ahead < kAhead; ++ahead) {
        typename Mma::FragB columns[kVec4];
#pragma unroll
        for (int j = 0; j < kVec4; ++j) {
          columns[j] = Mma::template frag_b<Source>(column_of<Source>(raw[ahead], j));
        }
        fetch_next(raw[ahead]);
#pragma unroll
        for (int tile = 0; tile < kResidentTiles; ++tile) {
          const Fragment left[]{
              dynamic_shared<Fragment>()[((step + ahead) * kResidentTiles + tile) * kWarpSize +
                                         lane_id()]};
          warp_gemm<Mma>(left, columns, [&](int, int j) -> Float4& { return acc[tile][0][j]; });
        }
      }
    }
    store_rows<Mma>(p, task / panels, group, first + group_id(), point_base, acc);
  }
}

template <class T, class Source>
void launch_resident(const ChannelGemmParams& p, const kernel::CudaContext& context) {
  constexpr int kAhead = sizeof(Source) == 2 ? 3 : 1;
  const int steps = ceil_div(p.weights.column_count, kAhead * kGemmStep) * kAhead;
  const int row_blocks = ceil_div(p.target.rows, kResidentRows);
  const int64_t tasks = p.shape.batch * ceil_div<int64_t>(p.shape.points, kPanel);
  const auto copies =
      kernel::clamp<int64_t>(device_limits().sm_count / (p.shape.groups * row_blocks), 1,
                             ceil_div<int64_t>(tasks, kResidentWarps));
  const auto step_bytes =
      static_cast<int64_t>(kResidentTiles * kWarpSize * sizeof(Fragment) + kGemmStep * sizeof(int));
  launch(resident_channel_gemm<T, Source, kAhead>, p.shape.groups * row_blocks * copies,
         BlockShape{kResidentWarps * kWarpSize, steps * step_bytes}, context, p, steps,
         static_cast<unsigned>(row_blocks), static_cast<unsigned>(copies));
}

}  // namespace

void run(const ChannelGemmParams& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_sm90(params, context)) {
    return;
  }
#endif
  visit_mma(params.shape.arithmetic, params.source.dtype, [&](auto mma, auto source) {
    using Mma = decltype(mma);
    using Source = decltype(source);
    if constexpr (kernel::kIsHalfWidth<typename Mma::Element>) {
      if (params.matrix == nullptr) {
        launch_resident<typename Mma::Element, Source>(params, context);
        return;
      }
    }
    if (params.target.rows > 32) {
      launch_channel_gemm<Mma, Source, 4, 1>(params, context);
    } else {
      launch_channel_gemm<Mma, Source, 1, 2>(params, context);
    }
  });
}

}  // namespace offgrid::sphere
