// DISCO's sparse stage as Toeplitz blocks on tensor cores.
//
// A block owns one band, whose weights it streams through shared memory. A team of its warps owns
// 16 kTiles consecutive segments, counted across planes, so the number of channels does not matter.
// Neighbouring segments overlap, and each lane reads its quads straight from the cache, in the
// source's own layout and dtype. Near the poles a band has thousands of steps; there a team has
// several warps, which take the steps in turn and add up their sums in a fixed order.
#include <algorithm>
#include <cstdint>

#include <cuda_pipeline_primitives.h>

#include "sphere/cuda/scaled_products.cuh"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

constexpr int kTeamBits = 2;
constexpr int kWarps = 1 << kTeamBits;
constexpr int kMaxRuns = 2 * (kTeamBits + 1);

// Divides numbers below 2^31 in two instructions.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(static_cast<int>(divisor)) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) {
      ++shift_;
    }
    factor_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor));
  }

  [[nodiscard]] __device__ __forceinline__ int quotient(int number) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(number) >> shift_);
  }

  int value = 0;

 private:
  uint32_t factor_ = 0;
  int shift_ = 31;
};

// Consecutive bands whose teams are of one size.
struct BandRun {
  int first_band;
  int direction;
  int team_bits;  // a team has 2^team_bits warps
  Divisor blocks_per_band;
};

struct BandRuns {
  BandRun runs[kMaxRuns];
  uint32_t first_blocks[kMaxRuns];  // rising; those of unused runs are beyond the grid
  Divisor segments;
};

template <class Products, int kStrips>
struct Layout {
  using Element = typename Products::Element;
  using Sums = Lanes<typename Products::Sum, kQuad>;
  static constexpr int kTiles = 8 / sizeof(Element);
  // As many as the sums leave registers for.
  static constexpr int kBlocksAtOnce = kTiles == 4 ? 512 / (88 + 16 * kStrips) : 1 + kTiles;
  static constexpr int kChunkSteps = sizeof(Element) == 2 ? 2 * kWarps : kWarps;
  static constexpr int kStepBytes = kStrips * kStepValues * static_cast<int>(sizeof(Element));
  static constexpr int kChunkBytes = kChunkSteps * kStepBytes;
  static constexpr int kSharedBytes =
      kernel::max<int>(2 * kChunkBytes, kWarps * kWarpSize * kTiles * sizeof(Sums));
};

// The segments of one team.
struct Share {
  Divisor segments;
  int first_plane;
  int first_segment;
  int planes_left;  // not positive for a team beyond the end

  // Calls body(i, plane, segment) for the lane's rows of each tile. Planes count from the first.
  template <int kRows, class Body>
  __device__ __forceinline__ void each_segment(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int place = first_segment + own_row() + i * kTileRows / 2;
      const int plane = segments.quotient(place);
      body(i, plane, place - plane * segments.value);
    }
  }
};

template <class Source, int kRows>
class SourceReader {
 public:
  __device__ SourceReader(const ToeplitzParams& p, const Share& share)
      : base_(pinned(static_cast<const Source*>(p.planes.source) +
                     share.first_plane * p.source_plane)) {
    share.each_segment<kRows>([&](int i, int plane, int segment) {
      positions_[i] = pinned(segment * p.source_advance);
      offsets_[i] =
          pinned((plane < share.planes_left ? plane : 0) * static_cast<uint32_t>(p.source_plane) +
                 positions_[i]);
    });
  }

  __device__ __forceinline__ void fetch(const ToeplitzParams& p, int2 quad) {
    const uint32_t before_seam = static_cast<uint32_t>(quad.x) * p.source_pitch + quad.y;
    const uint32_t after_seam = before_seam - p.source_pitch;
    const uint32_t seam = p.source_pitch - quad.y;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      raw[i] =
          Quads::fetch(base_ + (offsets_[i] + (positions_[i] < seam ? before_seam : after_seam)));
    }
  }

  RawQuad<Source> raw[kRows];

 private:
  const Source* base_;
  uint32_t offsets_[kRows];
  uint32_t positions_[kRows];
};

template <class L, int kStrips>
__device__ __forceinline__ void add_up_team(typename L::Sums (&sums)[kStrips][L::kTiles],
                                            int team_warps) {
  auto* own = dynamic_shared<typename L::Sums>() + (warp_id() * L::kTiles * kWarpSize + lane_id());
  const bool leads = warp_id() % team_warps == 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < L::kTiles; ++tile) {
      own[tile * kWarpSize] = sums[strip][tile];
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 1; leads && other < team_warps; ++other) {
#pragma unroll
      for (int tile = 0; tile < L::kTiles; ++tile) {
        sums[strip][tile] = sums[strip][tile] + own[(other * L::kTiles + tile) * kWarpSize];
      }
    }
  }
}

// A plain `if` around each store would become a branch.
template <class T>
__device__ __forceinline__ void store_if(bool wanted, void* target, const T& value) {
  const int flag = wanted ? 1 : 0;
#define OFFGRID_STORE_IF(type, operands)                                                         \
  "{.reg .pred wanted; setp.ne.s32 wanted, %0, 0; @wanted st.global.cs." type " [%1], " operands \
  ";}"
  if constexpr (sizeof(T) == 2) {
    asm volatile(OFFGRID_STORE_IF("b16", "%2")::"r"(flag), "l"(target),
                 "h"(bit_cast<uint16_t>(value)));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(OFFGRID_STORE_IF("b32", "%2")::"r"(flag), "l"(target),
                 "r"(bit_cast<uint32_t>(value)));
  } else {
    asm volatile(OFFGRID_STORE_IF("b64", "%2")::"r"(flag), "l"(target),
                 "l"(bit_cast<uint64_t>(value)));
  }
#undef OFFGRID_STORE_IF
}

template <class Target, class Sum>
__device__ __forceinline__ Lanes<Target, 2> rounded(Sum first, Sum second) {
  if constexpr (kernel::kIsHalfWidth<Target>) {
    return bit_cast<Lanes<Target, 2>>(round_pair<Target>(first, second));
  } else {
    return {{first, second}};
  }
}

// Undoes the scaling of float16 weights, and adds the bias.
template <class Products, class L, int kStrips>
__device__ __forceinline__ void finish(const ToeplitzParams& p, const Share& share,
                                       const Strip (&strips)[kStrips],
                                       typename L::Sums (&sums)[kStrips][L::kTiles]) {
  using Sum = kernel::Accumulator<typename L::Element>;
  constexpr bool kIsScaled = std::is_same_v<Products, ScaledProducts>;
  constexpr float kUnit = kIsScaled ? 1 << ScaledProducts::kHeadroomBits : 1;
  if (!kIsScaled && !std::is_same_v<typename L::Element, kernel::Half> &&
      p.planes.bias == nullptr) {
    return;
  }
  share.each_segment<2 * L::kTiles>([&](int i, int plane, int) {
    const auto channel = static_cast<uint32_t>(p.planes.first_channel + share.first_plane + plane);
    const Sum bias = p.planes.bias == nullptr
                         ? 0
                         : static_cast<const Sum*>(
                               p.planes.bias)[channel % static_cast<uint32_t>(p.planes.channels)];
#pragma unroll
    for (int e = 0; e < 2 * kStrips; ++e) {
      Sum& sum = sums[e / 2][i / 2].lane[i % 2 * 2 + e % 2];
      sum = sum * (strips[e / 2].scale * kUnit) + bias;
    }
  });
}

template <class Target, bool kInPairs, class Sums, int kStrips, int kTiles>
__device__ __forceinline__ void store(const ToeplitzParams& p, const Share& share,
                                      const Strip (&strips)[kStrips],
                                      const Sums (&sums)[kStrips][kTiles]) {
  const uint32_t plane_size = p.target_plane * p.target_kernels;
  uint32_t starts[kStrips];
  int columns[kStrips];
#pragma unroll
  for (int s = 0; s < kStrips; ++s) {
    const Strip& strip = strips[s];
    starts[s] = strip.kernel * p.target_plane +
                static_cast<uint32_t>(strip.row - p.planes.first_row) * p.target_columns +
                strip.column;
    columns[s] = strip.row < 0 ? p.target_columns : strip.column;
  }
  share.each_segment<2 * kTiles>([&](int i, int plane, int segment) {
    const int column = segment * p.target_advance + 2 * own_quad();
    const int room = plane < share.planes_left ? p.target_columns - column : 0;
    Target* ring = pinned(static_cast<Target*>(p.planes.target) +
                          (int64_t{share.first_plane + plane} * plane_size + column));
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const auto pair =
          rounded<Target>(sums[s][i / 2].lane[i % 2 * 2], sums[s][i / 2].lane[i % 2 * 2 + 1]);
      if constexpr (kInPairs && sizeof pair <= sizeof(uint64_t)) {
        store_if(columns[s] < room, ring + starts[s], pair);
      } else {
        store_if(columns[s] < room, ring + starts[s], pair.lane[0]);
        store_if(columns[s] + 1 < room, ring + starts[s] + 1, pair.lane[1]);
      }
    }
  });
}

template <class Products, class Source, int kStrips>
__global__ void __launch_bounds__(kWarps* kWarpSize, (Layout<Products, kStrips>::kBlocksAtOnce))
    toeplitz(const __grid_constant__ ToeplitzParams p, const __grid_constant__ BandRuns runs) {
  using L = Layout<Products, kStrips>;
  using Element = typename L::Element;
  constexpr int kTiles = L::kTiles;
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
  __shared__ Strip shared_strips[kStrips];
  if (threadIdx.x < kStrips) {
    __pipeline_memcpy_async(shared_strips + threadIdx.x, p.strips + (band * kStrips + threadIdx.x),
                            sizeof(Strip));
  }

  const int team_warps = 1 << run.team_bits;
  const int warp = (block - bands_before * run.blocks_per_band.value) * kWarps + warp_id();
  const int member = warp & (team_warps - 1);
  const int first_segment = (warp >> run.team_bits) * kTiles * kTileRows;
  const int first_plane = runs.segments.quotient(first_segment);
  const Share share{runs.segments, first_plane, first_segment - first_plane * p.segments,
                    static_cast<int>(p.planes.count) - first_plane};

  char* shared = dynamic_shared<char>();
  const char* weights = static_cast<const char*>(p.weights) + int64_t{first_step} * L::kStepBytes;
  const auto stage = [&](int chunk) {
    const int bytes = min(L::kChunkSteps, steps - chunk * L::kChunkSteps) * L::kStepBytes;
    for (int i = thread_in_block() * 16; i < bytes; i += kWarps * kWarpSize * 16) {
      __pipeline_memcpy_async(shared + (chunk % 2 * L::kChunkBytes + i),
                              weights + (int64_t{chunk} * L::kChunkBytes + i), 16);
    }
    __pipeline_commit();
  };
  stage(0);

  // Cells are fetched one step ahead, and their places two.
  const int2* quads =
      reinterpret_cast<const int2*>(p.quads) + (int64_t{first_step} * kStepQuads + own_quad());
  const auto quad_at = [&](int at) { return __ldg(quads + min(at, steps - 1) * kStepQuads); };
  int step = share.planes_left > 0 ? member : steps;
  SourceReader<Source, 2 * kTiles> reader(p, share);
  int2 quad{};
  if (step < steps) {
    const int2 first = quad_at(step);
    quad = quad_at(step + team_warps);
    reader.fetch(p, first);
  }

  typename L::Sums sums[kStrips][kTiles]{};
  for (int chunk = 0; chunk == 0 || chunk * L::kChunkSteps < steps; ++chunk) {
    __pipeline_wait_prior(0);
    __syncthreads();
    stage(chunk + 1);
    const int end = min(steps, (chunk + 1) * L::kChunkSteps);
#pragma unroll 1
    for (; step < end; step += team_warps) {
      typename Products::Left cells[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        cells[tile] =
            Products::template left<Source>(reader.raw[2 * tile], reader.raw[2 * tile + 1]);
      }
      if (step + team_warps < steps) {
        reader.fetch(p, quad);
        quad = quad_at(step + 2 * team_warps);
      }
      const auto* own =
          reinterpret_cast<const RawQuad<Element>*>(
              shared + static_cast<unsigned>(step) % (2 * L::kChunkSteps) * L::kStepBytes) +
          lane_id();
#pragma unroll
      for (int first = 0; first < kStrips; first += 3) {
        const auto block_of = [&](int strip) {
          return Products::template right<Element>(own[strip * kWarpSize]);
        };
        const typename Products::Right blocks[]{block_of(first), block_of(first + 1),
                                                block_of(first + 2)};
        accumulate<Products>(cells, blocks, [&](int tile, int strip) -> typename L::Sums& {
          return sums[first + strip][tile];
        });
      }
    }
  }

  if (team_warps > 1) {
    add_up_team<L>(sums, team_warps);
  }
  if (member == 0) {
    finish<Products, L>(p, share, shared_strips, sums);
    with_target<Products>(p.target_dtype, [&](auto element) {
      if (p.target_columns % 2 == 0) {
        store<decltype(element), true>(p, share, shared_strips, sums);
      } else {
        store<decltype(element), false>(p, share, shared_strips, sums);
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
        order.runs[count++] = {next, direction, bits, Divisor(per_band)};
        blocks += int64_t{bands} * per_band;
        next = last + direction;
      }
    };
    add(north, 1, first_needing(team, shortest, -1, p.first_band - 1));
    add(south, -1, first_needing(team, shortest + 1, 1, p.end_band));
  }
  return blocks;
}

template <class Products, class Source, int kStrips>
void launch_strips(const ToeplitzParams& p, const kernel::CudaContext& context) {
  using L = Layout<Products, kStrips>;

  const auto teams = ceil_div<int64_t>(p.planes.count * p.segments, L::kTiles * kTileRows);
  BandRuns order{};
  order.segments = Divisor(p.segments);
  const int64_t blocks = order_bands(p, teams, order);
  launch(toeplitz<Products, Source, kStrips>, blocks,
         BlockShape{kWarps * kWarpSize, L::kSharedBytes}, context, p, order);
}

}  // namespace

void run(const ToeplitzParams& params, const kernel::CudaContext& context) {
  const auto with = [&](auto products, auto source) {
    using Products = std::conditional_t<std::is_same_v<decltype(products), FloatProducts<true>>,
                                        ScaledProducts, decltype(products)>;
    using Source = decltype(source);
    if (params.strips_per_band == 3) {
      launch_strips<Products, Source, 3>(params, context);
    } else if (params.strips_per_band == 6) {
      launch_strips<Products, Source, 6>(params, context);
    } else {
      launch_strips<Products, Source, 9>(params, context);
    }
  };
  if (params.arithmetic.dtype == DType::kDouble) {
    with(DoubleProducts{}, double{});
  } else {
    visit_products(params.arithmetic, params.source_dtype, with);
  }
}

}  // namespace offgrid::sphere
