// Parameter structs and launchers of the reductions that need more than a sum or a comparison.
// Shapes are those of segment::Segments, which must have an indptr, but for a softmax that
// has_index_softmax allows on CUDA.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "segment/segments.h"

namespace offgrid::scatter {

enum class Statistic : uint8_t {
  kProduct,
  kQuotient,
  kLogSumExp,
  kStd,
  kBiasedStd,
  kSoftmax,
  kLogSoftmax,
};

// The forward pass reads src and writes its result to out. The backward pass, told by a non-null
// grad, writes the gradient of src to out.
struct StatisticParams {
  segment::Segments segments;
  kernel::DType dtype;
  Statistic statistic;
  kernel::Number fill;  // the result of an empty group without a start
  const void* src;      // not read by softmax's backward
  const void* start;    // optional: a value per result that joins as one more member
  const void* result;   // backward: the forward's result
  const void* grad;     // backward: the gradient of that result
  void* out;

  // Set by the launcher: what a first pass over the rows leaves for the second, for each result.
  void* pivot;
  void* shift;
  void* scale;
  kernel::FaultSink faults;
};

inline bool has_index_softmax(Statistic statistic, int64_t element_bytes) {
  return statistic == Statistic::kSoftmax && element_bytes <= 4;
}

// The three families of statistics compile side by side.
struct ProductParams : StatisticParams {};
struct ExponentialParams : StatisticParams {};
struct DeviationParams : StatisticParams {};
struct IndexSoftmaxParams : StatisticParams {};

void run(const ProductParams& params, const kernel::CpuContext& context);
void run(const ExponentialParams& params, const kernel::CpuContext& context);
void run(const DeviationParams& params, const kernel::CpuContext& context);

void run(const ProductParams& params, const kernel::CudaContext& context);
void run(const ExponentialParams& params, const kernel::CudaContext& context);
void run(const DeviationParams& params, const kernel::CudaContext& context);
void run(const IndexSoftmaxParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::scatter
