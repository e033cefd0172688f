// The warps of a ragged GEMM that multiply the ring's stages and write the results.
//
// Rows g and g + 8 of a warp's A operand make the real and the imaginary part of its channel g. If
// b is complex, a term's two columns of A are (re, im) and (-im, re).
#pragma once

#include "core/kernel/cuda/wgmma_tf32.cuh"
#include "sphere/cuda/ragged_gemm/stages.cuh"

namespace offgrid::sphere::ragged {

using kernel::cuda::group_id;
using kernel::cuda::kMmaN;
using kernel::cuda::thread_in_group;

template <class Config>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(int warp) : warp_(warp) {}

  __device__ __forceinline__ void run(const char* stages, int count, RingState& ring) {
    for (RingPlace place;; place.advance(count)) {
      ring.full[place.slot].wait(place.parity);
      const char* const stage = stages + place.slot * Config::kStageBytes;
      const StageNote& note = ring.notes[place.slot];
      StageOfA a = load_a(stage);
      // In a form that the compiler knows to be uniform.
      const auto shape = kernel::cuda::bit_cast<StageShape>(__shfl_sync(
          kernel::cuda::kWholeWarp, *reinterpret_cast<const uint32_t*>(&note.shape), 0));
      if (shape.lines == 0) {
        return;
      }
      if (warp_ / kGroupWarps * kTileChannels / 2 < shape.channels) {
        multiply(a, kernel::cuda::shared_address(stage), shape.lines);
      }
      if (shape.ends_tile) {
        const StageNote kept = note;
        ring.empty[place.slot].arrive();
        store(kept);
      } else {
        ring.empty[place.slot].arrive();
      }
    }
  }

 private:
  using Batch = typename Config::Batch;
  using Split = kernel::cuda::MmaTf32<true>;
  static constexpr int kTiles = kTileLines / kMmaN;

  struct StageOfA {
    Float4 high[kSteps];
    Float4 low[kSteps];
  };

  [[nodiscard]] __device__ __forceinline__ int channel() const { return 8 * warp_ + group_id(); }

  [[nodiscard]] __device__ __forceinline__ StageOfA load_a(const char* stage) const {
    const char* const own = stage + Config::offset_of_a(thread_in_group(), channel());
    const auto term = [&](int quad) {
      return *reinterpret_cast<const float2*>(own + 4 * quad * Config::kTermPitch * sizeof(float2));
    };
    StageOfA a;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (Batch::kIsComplex) {
        const float2 z = term(step);
        const Split::FragB parts = Split::split({{z.x, Batch::kConjugatesA ? -z.y : z.y}});
        const auto block = [](const Float4& part) {
          return Float4{{part.lane[0], part.lane[1], -part.lane[1], part.lane[0]}};
        };
        a.high[step] = block(parts.high);
        a.low[step] = block(parts.low);
      } else {
        const float2 first = term(2 * step);
        const float2 second = term(2 * step + 1);
        const Split::FragB parts = Split::split({{first.x, first.y, second.x, second.y}});
        a.high[step] = parts.high;
        a.low[step] = parts.low;
      }
    }
    return a;
  }

  // Tensor cores truncate their sums. So an exact stage starts from zero, with its small terms.
  __device__ __forceinline__ void multiply(StageOfA& a, uint32_t b, int lines) {
    if constexpr (!Config::kIsHopper) {
#pragma unroll
      for (int unit = 0; unit < kTileUnits; ++unit) {
        if (unit * kLineUnit < lines) {
          multiply_unit(a, b, unit);
        }
      }
    } else if (lines > 2 * kLineUnit) {
      multiply_on_wgmma<3 * kLineUnit>(a, b);
    } else if (lines > kLineUnit) {
      multiply_on_wgmma<2 * kLineUnit>(a, b);
    } else {
      multiply_on_wgmma<kLineUnit>(a, b);
    }
  }

  template <int kLines>
  __device__ __forceinline__ void multiply_on_wgmma(StageOfA& a, uint32_t b) {
    using kernel::cuda::fence_operands;
    const auto high = kernel::cuda::MatrixDescriptor::at(b);
    Float4 sums[kLines / kMmaN];
    fence_operands(a.high);
    if constexpr (Config::kIsExact) {
      fence_operands(a.low);
    } else {
#pragma unroll
      for (int n = 0; n < kLines / kMmaN; ++n) {
        sums[n] = acc_[n];
      }
      fence_operands(sums);
    }
    kernel::cuda::fence_proxy_async();
    kernel::cuda::wgmma_fence();
#pragma unroll
    for (int i = Config::kIsExact ? 0 : 2 * kSteps; i < 3 * kSteps; ++i) {
      const int step = i % kSteps;
      kernel::cuda::wgmma_tf32<kLines>(
          sums, i / kSteps == 0 ? a.low[step] : a.high[step],
          high.plus((i / kSteps == 1 ? Config::kPartBytes : 0) + step * kBoxRowBytes / kSteps),
          i > 0);
    }
    kernel::cuda::wgmma_commit();
    kernel::cuda::wgmma_wait<0>();
    fence_operands(sums);
#pragma unroll
    for (int n = 0; n < kLines / kMmaN; ++n) {
      acc_[n] = Config::kIsExact ? acc_[n] + sums[n] : sums[n];
    }
  }

  // One ldmatrix brings two steps of 8 lines.
  __device__ __forceinline__ void multiply_unit(const StageOfA& a, uint32_t b, int unit) {
    constexpr int kUnitTiles = kLineUnit / kMmaN;
    Float4 sums[kUnitTiles]{};
#pragma unroll
    for (int product = Config::kIsExact ? 0 : 2; product < 3; ++product) {
#pragma unroll
      for (int i = 0; i < kUnitTiles * kSteps / 2; ++i) {
        const int n = i % kUnitTiles;
        const int step = i / kUnitTiles * 2;
        const auto terms = kernel::cuda::bit_cast<Float4>(
            kernel::cuda::ldmatrix<false>(b + offset_of_b(lane_id() % 8, 2 * step + lane_id() / 8) +
                                          (unit * kUnitTiles + n) * kMmaN * kBoxRowBytes +
                                          (product == 1 ? Config::kPartBytes : 0)));
        const Float4* const left = product == 0 ? a.low : a.high;
        kernel::cuda::mma_tf32(sums[n], left[step], terms.lane[0], terms.lane[1]);
        kernel::cuda::mma_tf32(sums[n], left[step + 1], terms.lane[2], terms.lane[3]);
      }
    }
#pragma unroll
    for (int n = 0; n < kUnitTiles; ++n) {
      acc_[unit * kUnitTiles + n] = acc_[unit * kUnitTiles + n] + sums[n];
    }
  }

  __device__ __forceinline__ void store(const StageNote& note) {
    const int own = 2 * thread_in_group();
    const int lines = channel() < note.shape.channels ? note.shape.lines - own : 0;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      Walk target = note.out_rows.walk(note.out + channel(), note.first_line + own + e, kMmaN);
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        kernel::cuda::store_if(n * kMmaN + e < lines, target.next(),
                               float2{acc_[n].lane[e], acc_[n].lane[2 + e]});
      }
    }
#pragma unroll
    for (Float4& sums : acc_) {
      sums = {};
    }
  }

  int warp_;
  Float4 acc_[kTiles]{};
};

}  // namespace offgrid::sphere::ragged
