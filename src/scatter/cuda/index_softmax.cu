// Softmax over an unsorted index, with atomics in place of a sort. One pass finds each group's
// highest member, the next sums the exponentials, and the last writes the rows. The backward pass
// needs one sum, which may go by the index even with a plan.
#include "scatter/exponential.h"
#include "segment/cuda/accumulate.cuh"
#include "segment/cuda/map_by_index.cuh"

namespace offgrid::scatter {
namespace {

using segment::cuda::accumulate_by_index;
using segment::cuda::Adds;
using segment::cuda::RowsOf;
using One = kernel::cuda::Unrolled<1>;

template <class T>
__device__ __forceinline__ float float_of(One::Raw<T> row) {
  return One::widen<float, T>(row).lane[0];
}

__device__ __forceinline__ float highest_at(const StatisticParams& params, int64_t result) {
  return kernel::from_ordered_key<float>(
      __ldg(static_cast<const uint32_t*>(params.shift) + result));
}

template <class T>
struct HighestMember : RowsOf<SourceReader<T, One>>, segment::cuda::KeepsHighest<uint32_t> {
  static __device__ uint32_t encode(One::Raw<T> row, int64_t /*position*/, int64_t /*result*/) {
    return kernel::ordered_key(float_of<T>(row));
  }
};

// Atomics add one term at a time, so in float32 a long group would lose all its small ones.
template <class T>
struct Exponentials : RowsOf<SourceReader<T, One>>, Adds<double> {
  // Equal infinities are 0 apart.
  [[nodiscard]] __device__ float encode(One::Raw<T> row, int64_t /*position*/,
                                        int64_t result) const {
    const float highest = highest_at(this->reducer.params, result);
    const float x = float_of<T>(row);
    return One::exp_nonpositive(One::splat(x == highest ? 0 : x - highest)).lane[0];
  }
};

template <class T>
struct Normalize : Exponentiate<T, One> {
  [[nodiscard]] __device__ auto share(int64_t /*group*/, int64_t offset) const {
    const StatisticParams& p = this->params;
    const auto sum = One::load<float>(static_cast<const double*>(p.scale) + offset);
    return SumOfExponentials<T, One>::shift_and_scale({One::splat(highest_at(p, offset)), sum},
                                                      One::splat(1.0F), false);
  }
};

template <class T>
struct GradientProducts : RowsOf<SoftmaxGradientSum<T, One>>, Adds<float> {
  static __device__ float encode(const typename segment::TwoInputs<T, One>::Row& row,
                                 int64_t /*position*/, int64_t /*result*/) {
    return float_of<T>(row.first) * float_of<T>(row.second);
  }
};

// Only log_softmax has a shift.
template <class T>
struct UnshiftedGradient : SoftmaxGradient<T, One> {
  [[nodiscard]] __device__ ShiftAndScale<One::Pack<float>> share(int64_t /*group*/,
                                                                 int64_t offset) const {
    return {{}, One::load<float>(static_cast<const float*>(this->params.scale) + offset)};
  }
};

template <class T>
void softmax(StatisticParams params, const kernel::CudaContext& context) {
  using segment::cuda::map_by_index;
  using Products = GradientProducts<T>;
  // Of the sums by index, only those in buckets repeat as a plan's must.
  if (params.segments.indptr &&
      !segment::cuda::sums_in_buckets(params.segments, sizeof(typename Products::Row),
                                      /*counts=*/false)) {
    run(ExponentialParams{params}, context);
  } else if (params.grad == nullptr) {
    params.shift = accumulate_by_index(HighestMember<T>{{{params}}, {}}, context).values;
    params.scale = accumulate_by_index(Exponentials<T>{{{params}}, {}}, context).values;
    map_by_index<One>(Normalize<T>{{{{params}}}}, context);
  } else {
    params.scale = accumulate_by_index(Products{{{{params}}}, {}}, context).values;
    map_by_index<One>(UnshiftedGradient<T>{{{{params}}}}, context);
  }
}

}  // namespace

void run(const IndexSoftmaxParams& params, const kernel::CudaContext& context) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    if constexpr (sizeof(element) <= sizeof(float)) {
      softmax<decltype(element)>(params, context);
    }
  });
}

}  // namespace offgrid::scatter
