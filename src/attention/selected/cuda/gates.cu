// One pass over the branches each way. A lane owns 8 features of one row, and `row_lanes`
// neighbouring lanes span the row.
#include "attention/selected/gate_kernels.h"
#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;
using Vec8 = Unrolled<kVec8>;

constexpr int kThreads = 256;
constexpr int kMaxBranches = GatedSumParams::kMaxBranches;

class LanePlace {
 public:
  // Rows are taken in the order in which the first branch lies in memory.
  __device__ LanePlace(const GatedSumParams& p, int row_lanes)
      : feature_(thread_in_block() % row_lanes * kVec8) {
    const int64_t row = thread_in_grid() >> lowest_bit(static_cast<uint32_t>(row_lanes));
    const bool has_heads_inside = p.branches[0].head_stride < p.branches[0].token_stride;
    const int64_t inner = has_heads_inside ? p.heads : p.length;
    sample_ = row / (p.heads * p.length);
    const int64_t rest = row - sample_ * p.heads * p.length;
    head_ = has_heads_inside ? rest % inner : rest / inner;
    token_ = has_heads_inside ? rest / inner : rest % inner;
    first_gate_ = ((sample_ * p.heads + head_) * p.length + token_) * p.count;
    exists_ = sample_ < p.batch && feature_ < p.features;
  }

  [[nodiscard]] __device__ bool exists() const { return exists_; }
  [[nodiscard]] __device__ bool starts_row() const { return exists_ && feature_ == 0; }
  [[nodiscard]] __device__ int64_t gate(int branch) const { return first_gate_ + branch; }
  template <class T>
  [[nodiscard]] __device__ T* in(const Tokens& tokens) const {
    return tokens.at<T>(sample_, head_, token_) + feature_;
  }

 private:
  int feature_;
  int64_t sample_;
  int64_t head_;
  int64_t token_;
  int64_t first_gate_;
  bool exists_;
};

template <class T, class A>
__device__ Vec8::Pack<A> gate_of(const GatedSumParams& p, const LanePlace& place, int branch) {
  return Vec8::splat(
      Unrolled<1>::load<A>(static_cast<const T*>(p.gates) + place.gate(branch)).lane[0]);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    gated_sum(const __grid_constant__ GatedSumParams p, int row_lanes) {
  using A = kernel::Accumulator<T>;
  if (const LanePlace place(p, row_lanes); place.exists()) {
    Vec8::Pack<A> sum{};
#pragma unroll
    for (int i = 0; i < kMaxBranches; ++i) {
      if (i < p.count) {
        sum = sum + Vec8::load<A>(place.in<const T>(p.branches[i])) * gate_of<T, A>(p, place, i);
      }
    }
    Vec8::store(place.in<T>(p.sum), sum);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    gated_sum_gradient(const __grid_constant__ GatedSumGradientParams params, int row_lanes) {
  using A = kernel::Accumulator<T>;
  const GatedSumParams& p = params.forward;
  const LanePlace place(p, row_lanes);
  Vec8::Pack<A> dsum{};
  A dots[kMaxBranches]{};
  if (place.exists()) {
    dsum = Vec8::load<A>(place.in<const T>(p.sum));
#pragma unroll
    for (int i = 0; i < kMaxBranches; ++i) {
      if (i < p.count) {
        const auto products = Vec8::load<A>(place.in<const T>(p.branches[i])) * dsum;
#pragma unroll
        for (const A product : products.lane) {
          dots[i] += product;
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kMaxBranches; ++i) {
    for (int bit = 1; bit < row_lanes; bit *= 2) {
      dots[i] += __shfl_xor_sync(kWholeWarp, dots[i], bit);
    }
    if (i < p.count && place.exists()) {
      Vec8::store(place.in<T>(params.dbranches[i]), dsum * gate_of<T, A>(p, place, i));
    }
    if (i < p.count && place.starts_row()) {
      Unrolled<1>::store(static_cast<T*>(params.dgates) + place.gate(i),
                         Unrolled<1>::splat(dots[i]));
    }
  }
}

template <class Params, class Entry>
void launch_over_rows(Entry entry, const Params& params, const GatedSumParams& sizes,
                      const kernel::CudaContext& context) {
  int row_lanes = 1;
  while (row_lanes * kVec8 < sizes.features) {
    row_lanes *= 2;
  }
  const int64_t lanes = sizes.batch * sizes.heads * sizes.length * row_lanes;
  launch(entry, kernel::ceil_div<int64_t>(lanes, kThreads), kThreads, context, params, row_lanes);
}

}  // namespace

void run(const GatedSumParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    launch_over_rows(gated_sum<decltype(element)>, params, params, context);
  });
}

void run(const GatedSumGradientParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.forward.dtype, [&](auto element) {
    launch_over_rows(gated_sum_gradient<decltype(element)>, params, params.forward, context);
  });
}

}  // namespace offgrid::attention
