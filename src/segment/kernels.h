// Parameter structs and launchers of the segment kernels. Shapes are those of Segments.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "segment/segments.h"

namespace offgrid::segment {

enum class Reduce : uint8_t { kSum, kMean, kMin, kMax };

// Without an indptr the reduction goes by index.
struct ReduceParams {
  Segments segments;
  kernel::DType dtype;
  Reduce reduce;
  bool last_tie;
  kernel::Number fill;  // the result of an empty group without a start
  const void* src;
  const void* start;  // optional: a value per result that joins before the first member
  void* out;
  int64_t* arg;   // min and max: the winner's position, or rows
  void* divisor;  // floating mean: max(count, 1) for each group, as an Accumulator
};

// out[row] = src[the row's group]. At most one of divisor and arg is given.
struct GatherParams {
  Segments segments;
  int64_t element_bytes;
  kernel::DType dtype;  // read only with a divisor
  const void* src;
  const void* divisor;  // [groups] Accumulators to divide by
  const int64_t* arg;   // shaped like src: other positions get 0
  void* out;
};

// out = 0, then out[arg[group]] = src[group] wherever arg is a row. Only sizes of segments are
// read.
struct PlaceParams {
  Segments segments;
  int64_t element_bytes;
  const void* src;
  const int64_t* arg;
  void* out;
};

// out[row] = values[group], or group; with `ranks`, the row's rank in its group plus values[group].
struct ExpandParams {
  Segments segments;
  int64_t element_bytes;
  kernel::IndexView values;  // optional
  bool ranks;
  void* out;
};

// indptr[i] = the number of entries of the sorted index below i.
struct IndptrParams {
  kernel::IndexView index;
  int64_t rows;
  int64_t groups;
  bool indptr_is_int64;
  void* indptr;
};

// A stable sort of the rows by group.
struct SortParams {
  kernel::IndexView index;
  int64_t rows;
  int64_t groups;
  int64_t* indptr;
  uint32_t* order;
};

// Joins independent indices or indptrs into one: out[b, i] = values[b, i] + b * step.
struct JoinParams {
  kernel::IndexView values;
  int64_t batches;
  int64_t length;
  int64_t step;
  bool offsets;  // values lie in [0, step] and not in [0, step)
  bool sorted;
  int64_t* out;
};

void run(const ReduceParams& params, const kernel::CpuContext& context);
void run(const GatherParams& params, const kernel::CpuContext& context);
void run(const PlaceParams& params, const kernel::CpuContext& context);
void run(const ExpandParams& params, const kernel::CpuContext& context);
void run(const IndptrParams& params, const kernel::CpuContext& context);
void run(const SortParams& params, const kernel::CpuContext& context);
void run(const JoinParams& params, const kernel::CpuContext& context);

void run(const ReduceParams& params, const kernel::CudaContext& context);
void run(const GatherParams& params, const kernel::CudaContext& context);
void run(const PlaceParams& params, const kernel::CudaContext& context);
void run(const ExpandParams& params, const kernel::CudaContext& context);
void run(const IndptrParams& params, const kernel::CudaContext& context);
void run(const SortParams& params, const kernel::CudaContext& context);
void run(const JoinParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::segment
