// DISCO's sparse stage as an implicit GEMM with Toeplitz weights, on mma.sync. kernels.h defines
// segments, strips and bands. A is the source, with a row for each segment, and B the weights, with
// a column for each result.
//
// A block owns one band, whose weights it streams through two stages of shared memory. A team of
// its warps owns 16 kTiles consecutive segments, counted across planes, so the number of channels
// does not matter. Neighbouring segments overlap, so each lane reads its A fragments straight from
// the cache, in the source's own layout and dtype. A team is one warp, except near the poles, where
// a band has thousands of steps. There several warps take the steps in turn (split-K), and add up
// their accumulators in a fixed order.
#include <algorithm>
#include <cstdint>

#include "sphere/cuda/hopper.cuh"
#include "sphere/cuda/mma_3xfp16.cuh"
#include "sphere/cuda/segments.cuh"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

constexpr int kTeamBits = 2;
constexpr int kWarps = 1 << kTeamBits;
constexpr int kMaxRuns = 2 * (kTeamBits + 1);

// Consecutive bands whose teams are of one size.
struct BandRun {
  int first_band;
  int direction;
  int team_bits;  // a team has 2^team_bits warps
  kernel::FastDivisor blocks_per_band;
};

struct BandRuns {
  BandRun runs[kMaxRuns];
  uint32_t first_blocks[kMaxRuns];  // rising; those of unused runs are beyond the grid
  kernel::FastDivisor segments;
};

template <class Mma, int kStrips>
struct TileSizes {
  using Element = typename Mma::Element;
  using Acc = Lanes<typename Mma::Sum, kVec4>;
  static constexpr int kTiles = 8 / sizeof(Element);
  // As many as the sums leave registers for.
  static constexpr int kBlocksPerSm = kTiles == 4 ? 512 / (88 + 16 * kStrips) : 1 + kTiles;
  static constexpr int kChunkSteps = sizeof(Element) == 2 ? 2 * kWarps : kWarps;
  static constexpr int kStepBytes = kStrips * kStepValues * static_cast<int>(sizeof(Element));
  static constexpr int kChunkBytes = kChunkSteps * kStepBytes;
  static constexpr int kSharedBytes =
      kernel::max<int>(2 * kChunkBytes, kWarps * kWarpSize * kTiles * sizeof(Acc));
};

template <class Sizes, int kStrips>
__device__ __forceinline__ void reduce_team(typename Sizes::Acc (&acc)[kStrips][Sizes::kTiles],
                                            int team_warps) {
  auto* own =
      dynamic_shared<typename Sizes::Acc>() + (warp_id() * Sizes::kTiles * kWarpSize + lane_id());
  const bool leads = warp_id() % team_warps == 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < Sizes::kTiles; ++tile) {
      own[tile * kWarpSize] = acc[strip][tile];
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 1; leads && other < team_warps; ++other) {
#pragma unroll
      for (int tile = 0; tile < Sizes::kTiles; ++tile) {
        acc[strip][tile] = acc[strip][tile] + own[(other * Sizes::kTiles + tile) * kWarpSize];
      }
    }
  }
}

// Undoes the scaling of float16 weights, and adds the bias.
template <class Mma, class Sizes, int kStrips>
__device__ __forceinline__ void scale_and_add_bias(
    const ToeplitzParams& p, const WarpRows& rows, const Strip (&strips)[kStrips],
    typename Sizes::Acc (&acc)[kStrips][Sizes::kTiles]) {
  using Sum = kernel::Accumulator<typename Sizes::Element>;
  constexpr bool kIsScaled = std::is_same_v<Mma, Mma3xFp16>;
  constexpr float kUnit = kIsScaled ? 1 << Mma3xFp16::kHeadroomBits : 1;
  if (!kIsScaled && !std::is_same_v<typename Sizes::Element, kernel::Half> &&
      p.planes.bias == nullptr) {
    return;
  }
  rows.each_segment<2 * Sizes::kTiles>([&](int i, int plane, int) {
    const Sum bias = rows.bias<Sum>(p, plane);
#pragma unroll
    for (int e = 0; e < 2 * kStrips; ++e) {
      Sum& sum = acc[e / 2][i / 2].lane[i % 2 * 2 + e % 2];
      sum = sum * (strips[e / 2].scale * kUnit) + bias;
    }
  });
}

template <class Target, bool kInPairs, class Acc, int kStrips, int kTiles>
__device__ __forceinline__ void store(const ToeplitzParams& p, const WarpRows& rows,
                                      const Strip (&strips)[kStrips],
                                      const Acc (&acc)[kStrips][kTiles]) {
  const uint32_t plane_size = p.target_plane * p.target_kernels;
  uint32_t starts[kStrips];
  int columns[kStrips];
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    const StripPlace place = place_of(p, strips[s]);
    starts[s] = place.offset;
    columns[s] = place.column;
  }
  rows.each_segment<2 * kTiles>([&](int i, int plane, int segment) {
    const int column = segment * p.target_advance + 2 * thread_in_group();
    const int room = plane < rows.planes_left ? p.target_columns - column : 0;
    Target* ring = keep_in_register(static_cast<Target*>(p.planes.target) +
                                    (int64_t{rows.first_plane + plane} * plane_size + column));
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const auto pair =
          rounded<Target>(acc[s][i / 2].lane[i % 2 * 2], acc[s][i / 2].lane[i % 2 * 2 + 1]);
      if constexpr (kInPairs && sizeof pair <= sizeof(uint64_t)) {
        store_if(columns[s] < room, ring + starts[s], pair);
      } else {
        store_if(columns[s] < room, ring + starts[s], pair.lane[0]);
        store_if(columns[s] + 1 < room, ring + starts[s] + 1, pair.lane[1]);
      }
    }
  });
}

template <class Mma, class Source, int kStrips>
__global__ void __launch_bounds__(kWarps* kWarpSize, (TileSizes<Mma, kStrips>::kBlocksPerSm))
    toeplitz(const __grid_constant__ ToeplitzParams p, const __grid_constant__ BandRuns runs) {
  using Sizes = TileSizes<Mma, kStrips>;
  using Element = typename Sizes::Element;
  constexpr int kTiles = Sizes::kTiles;
  int which = -1;
#pragma unroll
  for (const uint32_t first_block : runs.first_blocks) {
    which += blockIdx.x >= first_block ? 1 : 0;
  }
  const BandRun run = runs.runs[which];
  const auto block = static_cast<int>(blockIdx.x - runs.first_blocks[which]);
  const int bands_before = run.blocks_per_band.quotient(block);
  const int band = run.first_band + run.direction * bands_before;
  const int first_step = __ldg(p.step_starts + band);
  const int steps = __ldg(p.step_starts + band + 1) - first_step;
  static_assert(sizeof(Strip) == kAccessBytes);
  __shared__ Strip shared_strips[kStrips];
  if (threadIdx.x < kStrips) {
    cp_async(shared_address(shared_strips + threadIdx.x),
             p.strips + (band * kStrips + threadIdx.x));
  }

  const int team_warps = 1 << run.team_bits;
  const int warp = (block - bands_before * run.blocks_per_band.value) * kWarps + warp_id();
  const int member = warp & (team_warps - 1);
  const WarpRows rows(p, runs.segments, (warp >> run.team_bits) * kTiles * kMmaM);

  char* shared = dynamic_shared<char>();
  const char* weights =
      static_cast<const char*>(p.weights) + int64_t{first_step} * Sizes::kStepBytes;
  const auto stage = [&](int chunk) {
    const int bytes =
        min(Sizes::kChunkSteps, steps - chunk * Sizes::kChunkSteps) * Sizes::kStepBytes;
    for (int i = thread_in_block() * 16; i < bytes; i += kWarps * kWarpSize * 16) {
      cp_async(shared_address(shared + (chunk % 2 * Sizes::kChunkBytes + i)),
               weights + (int64_t{chunk} * Sizes::kChunkBytes + i));
    }
    cp_async_commit();
  };
  stage(0);

  // The source is fetched one step ahead, and its addresses two.
  const uint2* vec4s = reinterpret_cast<const uint2*>(p.vec4s) +
                       (int64_t{first_step} * kStepVectors + thread_in_group());
  const auto vec4_at = [&](int at) { return __ldg(vec4s + min(at, steps - 1) * kStepVectors); };
  int step = rows.planes_left > 0 ? member : steps;
  const SourceLoader<Source, 2 * kTiles> loader(p, rows);
  RawVec4<Source> raw[2 * kTiles];
  uint2 vec4{};
  if (step < steps) {
    const uint2 first = vec4_at(step);
    vec4 = vec4_at(step + team_warps);
    loader.fetch(p, first, raw);
  }

  typename Sizes::Acc acc[kStrips][kTiles]{};
  for (int chunk = 0; chunk == 0 || chunk * Sizes::kChunkSteps < steps; ++chunk) {
    cp_async_wait_block();
    stage(chunk + 1);
    const int end = min(steps, (chunk + 1) * Sizes::kChunkSteps);
#pragma unroll 1
    for (; step < end; step += team_warps) {
      typename Mma::FragA a[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        a[tile] = Mma::template frag_a<Source>(raw[2 * tile], raw[2 * tile + 1]);
      }
      if (step + team_warps < steps) {
        loader.fetch(p, vec4, raw);
        vec4 = vec4_at(step + 2 * team_warps);
      }
      const auto* own =
          reinterpret_cast<const RawVec4<Element>*>(
              shared + static_cast<unsigned>(step) % (2 * Sizes::kChunkSteps) * Sizes::kStepBytes) +
          lane_id();
#pragma unroll
      for (int first = 0; first < kStrips; first += 3) {
        const auto frag_b_of = [&](int strip) {
          return Mma::template frag_b<Element>(own[strip * kWarpSize]);
        };
        const typename Mma::FragB b[]{frag_b_of(first), frag_b_of(first + 1), frag_b_of(first + 2)};
        warp_gemm<Mma>(a, b, [&](int tile, int strip) -> typename Sizes::Acc& {
          return acc[first + strip][tile];
        });
      }
    }
  }

  if (team_warps > 1) {
    reduce_team<Sizes>(acc, team_warps);
  }
  if (member == 0) {
    scale_and_add_bias<Mma, Sizes>(p, rows, shared_strips, acc);
    with_target<Mma>(p.target_dtype, [&](auto element) {
      if (p.target_columns % 2 == 0) {
        store<decltype(element), true>(p, rows, shared_strips, acc);
      } else {
        store<decltype(element), false>(p, rows, shared_strips, acc);
      }
    });
  }
}

// Gives the longest bands the largest teams and the first blocks. Bands grow from the shortest one
// toward both poles, so each team size makes at most two runs. Returns the number of blocks.
int64_t order_bands(const ToeplitzParams& p, int64_t teams, BandRuns& order) {
  const int32_t* starts = p.host_step_starts;
  const auto steps = [&](int band) { return starts[band + 1] - starts[band]; };
  // No warp should outlast a third of the whole kernel, were that spread evenly.
  const int64_t even_share = (starts[p.end_band] - starts[p.first_band]) * teams /
                             (int64_t{device_limits().sm_count} * 2 * kWarps);
  const auto longest = std::max<int64_t>(even_share / 3, 16);
  int shortest = p.first_band;
  for (int band = p.first_band; band < p.end_band; ++band) {
    shortest = steps(band) < steps(shortest) ? band : shortest;
  }
  // The first band, going outward, that needs a team of this size.
  const auto first_needing = [&](int team, int band, int direction, int end) {
    while (band != end && team > 1 && steps(band) <= longest * team / 2) {
      band += direction;
    }
    return band;
  };
  int64_t blocks = 0;
  int north = p.first_band;
  int south = p.end_band - 1;
  int count = 0;
  std::fill_n(order.first_blocks, kMaxRuns, ~uint32_t{0});
  for (int bits = kTeamBits; bits >= 0; --bits) {
    const int team = 1 << bits;
    const auto per_band = ceil_div<int64_t>(teams * team, kWarps);
    const auto add = [&](int& next, int direction, int last) {
      if (const int bands = (last - next) * direction + 1; bands > 0) {
        order.first_blocks[count] = static_cast<uint32_t>(blocks);
        order.runs[count++] = {next, direction, bits, kernel::FastDivisor(per_band)};
        blocks += int64_t{bands} * per_band;
        next = last + direction;
      }
    };
    add(north, 1, first_needing(team, shortest, -1, p.first_band - 1));
    add(south, -1, first_needing(team, shortest + 1, 1, p.end_band));
  }
  return blocks;
}

template <class Mma, class Source, int kStrips>
void launch_strips(const ToeplitzParams& p, const kernel::CudaContext& context) {
  using Sizes = TileSizes<Mma, kStrips>;

  const auto teams = ceil_div<int64_t>(p.planes.count * p.segments, Sizes::kTiles * kMmaM);
  BandRuns order{};
  order.segments = kernel::FastDivisor(p.segments);
  const int64_t blocks = order_bands(p, teams, order);
  launch(toeplitz<Mma, Source, kStrips>, blocks,
         BlockShape{kWarps * kWarpSize, Sizes::kSharedBytes}, context, p, order);
}

}  // namespace

void run(const WgmmaQuery& query, [[maybe_unused]] const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  *query.answer = has_wgmma_toeplitz(context);
#else
  *query.answer = false;
#endif
}

void run(const ToeplitzParams& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (params.on_wgmma) {
    run_wgmma_toeplitz(params, context);
    return;
  }
#endif
  const auto with = [&](auto mma, auto source) {
    using Mma =
        std::conditional_t<std::is_same_v<decltype(mma), MmaTf32<true>>, Mma3xFp16, decltype(mma)>;
    using Source = decltype(source);
    if (params.strips_per_band == 3) {
      launch_strips<Mma, Source, 3>(params, context);
    } else if (params.strips_per_band == 6) {
      launch_strips<Mma, Source, 6>(params, context);
    } else {
      launch_strips<Mma, Source, 9>(params, context);
    }
  };
  if (params.arithmetic.dtype == DType::kDouble) {
    with(MmaDouble{}, double{});
  } else {
    visit_mma(params.arithmetic, params.source_dtype, with);
  }
}

}  // namespace offgrid::sphere
