// DISCO's sparse stage on wgmma. The product is that of toeplitz.cu: A is the source, with a row
// for each segment, and B a band's Toeplitz weights.
//
// A block owns 128 or 256 consecutive segments in a run of neighbouring bands, and a warp 16
// of them. A lane reads its A fragments straight from the cache, some steps ahead, and the block
// finds most of a band's rings there from the band before. The run's steps are one stream, whose
// weights TMA brings through a ring of stages. So nothing drains between two bands.
#include <algorithm>
#include <cstdint>

#include "core/kernel/cuda/wgmma_strips.cuh"
#include "sphere/cuda/hopper.cuh"
#include "sphere/cuda/mma_3xfp16.cuh"
#include "sphere/cuda/segments.cuh"

namespace offgrid::sphere {
namespace {

using namespace kernel::cuda;
using kernel::ceil_div;
using kernel::min;

constexpr int kMaxRunBands = 14;
constexpr int kMaxRuns = 256;  // of one launch

struct BandRun {
  int first_band;
  int bands;
  int first_step;
};

struct BandRuns {
  kernel::FastDivisor segments;
  kernel::FastDivisor blocks_per_run;
  uint32_t zero;  // which the compiler does not know
  BandRun runs[kMaxRuns];
};

template <class MmaType, class SourceType, int kBandStrips>
struct Config {
  using Mma = MmaType;
  using Source = SourceType;
  static constexpr bool kIsExact = std::is_same_v<Mma, Mma3xFp16>;
  static constexpr int kStrips = kBandStrips;
  // The narrowest bands have the most steps, and the least weights for a block to share.
  static constexpr int kBlocksPerSm = !kIsExact && kStrips == 6 ? 2 : 1;
  static constexpr int kWarps = 16 / kBlocksPerSm;
  // The steps by which loads run ahead: as many as the sums leave registers for.
  static constexpr int kLead = (kStrips <= (kIsExact ? 3 : 12) ? 16 : 8) / sizeof(Source);
  static constexpr int kStageSteps = kernel::max(kLead, 4);
  static constexpr int kStages = kStageSteps == 8 ? 3 : 4;
  static constexpr int kSegments = kWarps * kMmaM;
  static constexpr int kStripBytes = kStepValues * sizeof(typename Mma::Element);
  static constexpr int kStepBytes = kStrips * kStripBytes;
  static_assert(kStageSteps % kLead == 0 && kLead + kStageSteps <= kSpareSteps);
  static_assert(kMaxRunBands * kStrips <= kWarps * kWarpSize);
};

// These two make a result's place. They wait in shared memory, where they cost no registers.
struct alignas(16) SegmentTarget {
  int64_t offset;
  int room;  // the columns from its own on
  float bias;
};
struct alignas(16) StripTarget {
  StripPlace place;
  float scale;
};

template <class C>
struct Shared {
  char weights[C::kStages][C::kStageSteps * C::kStepBytes];
  uint2 vec4s[C::kStages][C::kStageSteps][kStepVectors];  // those of kLead steps later
  SegmentTarget segments[C::kSegments];
  StripTarget strips[kMaxRunBands][C::kStrips];
  int ends[kMaxRunBands];
  Mbarrier full[C::kStages];
  Mbarrier empty[C::kStages];
};

template <class C>
class RunBlock {
 public:
  __device__ __forceinline__ RunBlock(const ToeplitzParams& p, const BandRuns& runs,
                                      Shared<C>& shared)
      : p_(p),
        runs_(runs),
        shared_(shared),
        run_(runs.runs[runs.blocks_per_run.quotient(static_cast<int>(blockIdx.x))]),
        first_segment_(runs.blocks_per_run.remainder(static_cast<int>(blockIdx.x)) * C::kSegments),
        warp_(__shfl_sync(kWholeWarp, warp_id(), 0)),
        steps_(__ldg(p.step_starts + run_.first_band + run_.bands) - run_.first_step),
        loader_(p, own_rows()) {}

  __device__ __forceinline__ void run() {
    prologue();
    int band = 0;
    int begin = 0;
    int end = __shfl_sync(kWholeWarp, shared_.ends[0], 0);
#pragma unroll 1
    for (unsigned stage = 0;; ++stage) {
      if (warp_ == 0 && elect_one()) {
        load_stage(stage + kStagesAhead);
      }
      __syncwarp();
      const unsigned slot = stage % kStages;
      shared_.full[slot].wait(stage / kStages % 2);
#pragma unroll
      for (int pair = 0; pair < kStageSteps; pair += 2) {
        const int step = static_cast<int>(stage) * kStageSteps + pair;
        multiply_pair(slot, pair, step != begin);
        if (pair + 2 == kStageSteps) {
          shared_.empty[slot].arrive();
        }
        if (step + 2 == end) {
          epilogue(band);
          if (end == steps_) {
            return;
          }
          begin = end;
          end = __shfl_sync(kWholeWarp, shared_.ends[++band], 0);
        }
      }
    }
  }

 private:
  using Mma = typename C::Mma;
  using Source = typename C::Source;
  static constexpr int kStageSteps = C::kStageSteps;
  static constexpr int kStages = C::kStages;
  static constexpr int kStagesAhead = kStages - 2;  // so that a slow warp holds up no load

  [[nodiscard]] __device__ __forceinline__ WarpRows own_rows() const {
    return {p_, runs_.segments, first_segment_ + warp_ * kMmaM};
  }
  [[nodiscard]] __device__ __forceinline__ const uint2* vec4s_of(int step) const {
    return reinterpret_cast<const uint2*>(p_.vec4s) +
           int64_t{run_.first_step + step} * kStepVectors;
  }

  __device__ __forceinline__ void prologue() {
#pragma unroll
    for (int step = 0; step < C::kLead; ++step) {
      loader_.fetch(p_, __ldg(vec4s_of(step) + thread_in_group()), raw_[step]);
    }
    if (warp_ == 0 && elect_one()) {
      for (int slot = 0; slot < kStages; ++slot) {
        shared_.full[slot].init(1);
        shared_.empty[slot].init(C::kWarps * kWarpSize);
      }
      fence_proxy_async();
      for (int stage = 0; stage < kStagesAhead; ++stage) {
        load_stage(stage);
      }
    }
    const int i = thread_in_block();
    if (i < run_.bands * C::kStrips) {
      constexpr float kUnit = C::kIsExact ? 1 << Mma3xFp16::kHeadroomBits : 1;
      const Strip strip = p_.strips[run_.first_band * C::kStrips + i];
      shared_.strips[i / C::kStrips][i % C::kStrips] = {place_of(p_, strip), strip.scale * kUnit};
    }
    if (i < run_.bands) {
      shared_.ends[i] = __ldg(p_.step_starts + run_.first_band + i + 1) - run_.first_step;
    }
    if (i < C::kSegments) {
      const WarpRows row(p_, runs_.segments, first_segment_ + i);
      const int column = row.first_segment * p_.target_advance;
      shared_.segments[i] = {
          int64_t{row.first_plane} * p_.target_plane * p_.target_kernels + column,
          row.planes_left > 0 ? p_.target_columns - column : 0, row.bias<float>(p_, 0)};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void load_stage(unsigned stage) const {
    const int step = static_cast<int>(stage) * kStageSteps;
    if (step >= steps_) {
      return;
    }
    const unsigned slot = stage % kStages;
    const int bytes = min(kStageSteps, steps_ - step) * C::kStepBytes;
    Mbarrier& full = shared_.full[slot];
    shared_.empty[slot].wait((stage / kStages + 1) % 2);
    full.arrive_expect_tx(bytes + sizeof shared_.vec4s[0]);
    full.bulk_load(
        shared_.weights[slot],
        static_cast<const char*>(p_.weights) + int64_t{run_.first_step + step} * C::kStepBytes,
        bytes);
    full.bulk_load(shared_.vec4s[slot], vec4s_of(step + C::kLead), sizeof shared_.vec4s[0]);
  }

  __device__ __forceinline__ void fetch_pair(unsigned slot, int pair) {
#pragma unroll
    for (int step = pair; step < pair + 2; ++step) {
      loader_.fetch(p_, shared_.vec4s[slot][step][thread_in_group()], raw_[step % C::kLead]);
    }
  }

  // The steps `pair` and `pair + 1` of a stage.
  __device__ __forceinline__ void multiply_pair(unsigned slot, int pair, bool accumulates) {
    constexpr int kN = C::kStrips * kMmaN;
    const uint32_t b = shared_address(shared_.weights[slot]) + pair * C::kStepBytes;
    const auto cells = [&](int step, int row) { return raw_[(pair + step) % C::kLead][row]; };
    if constexpr (C::kIsExact) {
      const auto largest = [&](int row) {
        return fmaxf(Mma::largest(cells(0, row)), Mma::largest(cells(1, row)));
      };
      const uint32_t both = Mma::largest_of_rows(largest(0), largest(1));
      const typename Mma::FragA a[]{Mma::split(cells(0, 0), cells(0, 1), both),
                                    Mma::split(cells(1, 0), cells(1, 1), both)};
      Lanes<uint32_t, 4> parts[]{a[0].low, a[1].low, a[0].high, a[1].high};
      fence_operands(parts);
      fetch_pair(slot, pair);
      // Tensor cores truncate their sums. So a pair starts from zero, with its small terms.
      Float4 sums[C::kStrips];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        wgmma_strips<kernel::Half, kN, C::kStripBytes>(
            sums, parts[i < 2 ? i : 2 + i % 2],
            b + i % 2 * C::kStepBytes + (i / 2 == 1 ? C::kStripBytes / 2 : 0), i > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operands(sums);
#pragma unroll
      for (int s = 0; s < C::kStrips; ++s) {
        acc_[s] = Mma::joined(acc_[s], sums[s], a[0]);
      }
    } else {
      typename Mma::FragA a[2];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        a[step] = Mma::template frag_a<Source>(cells(step, 0), cells(step, 1));
        // The fragment must outlive the next load into its cells' registers. If it is a plain copy
        // of those, ptxas 13.0 can take it from the wrong ones.
        if constexpr (sizeof(Source) == 2) {
          a[step] = a[step] ^ Vec4::splat(runs_.zero);
        }
      }
      fence_operands(a);
      fetch_pair(slot, pair);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        wgmma_strips<typename Mma::Element, kN, C::kStripBytes>(
            acc_, a[step], b + step * C::kStepBytes, step > 0 || accumulates);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operands(acc_);
    }
  }

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (Float4& sums : acc_) {
      sums = {};
    }
  }

  __device__ __forceinline__ void epilogue(int band) {
    // A band without weights has read cells that are not its own, and they may be NaN.
    if (shared_.strips[band][0].scale == 0) {
      clear();
    }
    with_target<Mma>(p_.target_dtype, [&](auto element) { store<decltype(element)>(band); });
    if constexpr (C::kIsExact) {
      clear();
    }
  }

  template <class Target>
  __device__ __forceinline__ void store(int band) const {
    SegmentTarget segments[2];
    Target* rings[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      segments[row] = shared_.segments[warp_ * kMmaM + row * kMmaM / 2 + group_id()];
      segments[row].room -= 2 * thread_in_group();
      rings[row] = keep_in_register(static_cast<Target*>(p_.planes.target) +
                                    (segments[row].offset + 2 * thread_in_group()));
    }
#pragma unroll
    for (int s = 0; s < C::kStrips; ++s) {
      const StripTarget strip = shared_.strips[band][s];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto result = [&](int e) {
          return fmaf(acc_[s].lane[2 * row + e], strip.scale, segments[row].bias);
        };
        store_if(strip.place.column < segments[row].room, rings[row] + strip.place.offset,
                 rounded<Target>(result(0), result(1)));
      }
    }
  }

  const ToeplitzParams& p_;
  const BandRuns& runs_;
  Shared<C>& shared_;
  const BandRun& run_;
  int first_segment_;
  int warp_;
  int steps_;
  SourceLoader<Source, 2> loader_;
  RawVec4<Source> raw_[C::kLead][2];
  Float4 acc_[C::kStrips]{};
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, C::kBlocksPerSm)
    wgmma_toeplitz(const __grid_constant__ ToeplitzParams p,
                   const __grid_constant__ BandRuns runs) {
  if constexpr (!kHasWgmma) {
    __trap();
  } else {
    extern __shared__ __align__(kBoxRowBytes) char aligned_bytes[];
    RunBlock<C>(p, runs, *reinterpret_cast<Shared<C>*>(aligned_bytes)).run();
  }
}

// Guided self-scheduling: each run takes a share of what is left, so that all SMs end together.
// Bands grow toward the poles, so the runs start there.
template <class C>
void launch_runs(const ToeplitzParams& p, const kernel::CudaContext& context) {
  constexpr int64_t kMinSteps = 16;
  const int32_t* starts = p.host_step_starts;
  const auto steps = [&](int band) { return starts[band + 1] - starts[band]; };
  const auto blocks = ceil_div<int64_t>(p.planes.count * p.segments, C::kSegments);
  const int64_t shares = C::kBlocksPerSm * device_limits().sm_count * 3 / 2;
  BandRuns order{kernel::FastDivisor(p.segments), kernel::FastDivisor(blocks), 0, {}};
  int count = 0;
  for (int north = p.first_band, south = p.end_band; north < south;) {
    int64_t room = std::max((starts[south] - starts[north]) * blocks / shares, kMinSteps);
    const bool from_north = steps(north) >= steps(south - 1);
    int bands = 0;
    for (; north < south && bands < kMaxRunBands; ++bands) {
      room -= steps(from_north ? north : south - 1);
      if (bands > 0 && room < 0) {
        break;
      }
      north += from_north ? 1 : 0;
      south -= from_north ? 0 : 1;
    }
    const int first = from_north ? north - bands : south;
    order.runs[count++] = {first, bands, starts[first]};
    if (count == kMaxRuns || north == south) {
      launch(wgmma_toeplitz<C>, blocks * count,
             BlockShape{C::kWarps * kWarpSize, sizeof(Shared<C>)}, context, p, order);
      count = 0;
    }
  }
}

template <class Mma, class Source>
void launch_strips(const ToeplitzParams& p, const kernel::CudaContext& context) {
  constexpr int kFewest = std::is_same_v<Mma, Mma3xFp16> ? 3 : 6;
  if (p.strips_per_band == kFewest) {
    launch_runs<Config<Mma, Source, kFewest>>(p, context);
  } else if (p.strips_per_band == 2 * kFewest) {
    launch_runs<Config<Mma, Source, 2 * kFewest>>(p, context);
  } else {
    launch_runs<Config<Mma, Source, 3 * kFewest>>(p, context);
  }
}

}  // namespace

bool has_wgmma_toeplitz(const kernel::CudaContext& context) {
  return runs_on_hopper(wgmma_toeplitz<Config<Mma3xFp16, float, 3>>, context);
}

// The arithmetic is 16-bit or exact.
void run_wgmma_toeplitz(const ToeplitzParams& params, const kernel::CudaContext& context) {
  visit_mma(params.arithmetic, params.source_dtype, [&](auto mma, auto source) {
    using Mma = decltype(mma);
    launch_strips<std::conditional_t<kernel::kIsHalfWidth<typename Mma::Element>, Mma, Mma3xFp16>,
                  decltype(source)>(params, context);
  });
}

}  // namespace offgrid::sphere
