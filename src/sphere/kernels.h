// What the sphere's kernels take. A plane is one channel of one sample, and a ring one row of it.
//
// DISCO's sparse stage either expands a plane into K planes, one for each filter, or reduces K
// planes to one. The channel GEMM is the dense stage, a matrix product over channels at each point.
#pragma once

#include <cstdint>

#include "core/kernel/arithmetic.h"
#include "core/kernel/context.h"
#include "core/kernel/dtype.h"

namespace offgrid::sphere {

using kernel::Arithmetic;
using kernel::DType;
using kernel::kVec4;

struct Shape {
  int64_t rows = 0;
  int64_t columns = 0;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t points() const { return rows * columns; }
};

// The grids that psi links.
struct Geometry {
  int64_t kernels = 0;
  Shape fine;
  Shape coarse;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t stride() const { return fine.columns / coarse.columns; }
};

// Where one value of psi acts.
struct Entry {
  int32_t kernel;
  int32_t coarse_row;
  int32_t fine_row;
  int32_t longitude;
};

// Checks psi's index arrays, and turns them into entries. One that is out of range becomes zeros.
struct DecodeParams {
  Geometry geometry;
  kernel::IndexView run_starts;
  kernel::IndexView kernel_of;
  kernel::IndexView row_of;
  kernel::IndexView column_of;
  int64_t runs;
  int64_t count;
  bool transposes;
  Entry* entries;
  int32_t* target_rings;  // the ring of the result that each entry adds to
};

// The plain contraction, or its transpose: each result ring adds up its own entries in order.
struct EntryListParams {
  Geometry geometry;
  DType dtype;
  bool transposes;
  int64_t planes;
  int64_t count;
  kernel::IndexView ring_starts;  // [rings + 1], into `order`
  const int32_t* order;           // null if the entries are in ring order
  const Entry* entries;
  const void* values;  // in the accumulator's type
  const void* source;
  void* target;
};

// What one call of the sparse stage reads and writes. Source planes are whole, and target planes
// hold the rows from first_row on. The K-fold side has its filters outermost within a plane.
struct Planes {
  int64_t count;
  const void* source;
  void* target;
  int64_t first_row;
  int64_t rows;
  const void* bias;  // in the accumulator's type, or null
  int64_t first_channel;
  int64_t channels;  // plane i gets bias[(first_channel + i) % channels]
};

// ---- The sparse stage on the CPU. Fine rings are split into `stride` phases, each as long as a
// coarse ring, so that every tap is a shifted ring times a number.

constexpr int kStencilFilters = 3;  // that share their loads when expanding

struct Tap {
  int32_t ring;  // (row * source kernels + kernel) * source phases + phase
  int32_t shift;
};

struct StencilParams {
  Planes planes;
  bool is_double;  // else float32
  bool expands;
  int64_t kernels;
  Shape source;
  Shape target;
  int64_t length;  // of a coarse ring
  // Each target row has one list of taps for each phase and each set of filters, in that order.
  const int64_t* list_starts;
  const Tap* taps;
  const void* values;  // for each tap: kStencilFilters when expanding, else one
};

// ---- The sparse stage on tensor cores.
//
// A segment is 8 neighbouring coarse longitudes, or the fine ones below them. Every segment of a
// ring sees the same weights, so segments are the rows of a matrix product. Its columns are strips
// of 8 results, and its sum runs over vectors of 4 source cells (vec4s), 4 to a step. A band is a
// few strips that share their vec4s.

constexpr int kSegment = 8;
constexpr int kStepVectors = 4;
constexpr int kStepValues = kSegment * kStepVectors * kVec4;  // for each strip

struct alignas(8) SourceVec4 {
  uint32_t offset;  // for segment 0, within a plane's source kernels; a multiple of kVec4
  uint32_t seam;    // a segment that lies so many cells farther east has wrapped around its ring
};

// Tables for wgmma have an even number of steps in each band, and so many more at their end.
constexpr int kSpareSteps = 16;

struct alignas(16) Strip {
  int32_t kernel;
  int32_t row;     // negative for a strip that only fills up its band
  int32_t column;  // for segment 0
  float scale;     // undoes the scaling that keeps small weights within float16; 0 if it has none
};

// Whether the sparse stage can run on wgmma here.
struct WgmmaQuery {
  bool* answer;
};

struct ToeplitzParams {
  Planes planes;
  Arithmetic arithmetic;
  DType source_dtype;  // these two are the arithmetic's, or float32
  DType target_dtype;
  bool on_wgmma;
  int strips_per_band;  // 3, 6 or 9, and twice that on wgmma in 16 bits
  int first_band;
  int end_band;
  const int32_t* host_step_starts;
  const int32_t* step_starts;  // [bands + 1]
  const Strip* strips;
  const SourceVec4* vec4s;
  // For each step and strip, B as [kSegment][kStepVectors][kVec4], which is each lane's registers
  // in turn. On wgmma it is each register of all the lanes in turn.
  const void* weights;
  int segments;           // of a ring
  uint32_t source_plane;  // the cells of all its kernels
  int source_columns;
  int source_advance;  // from one segment to the next
  int target_kernels;
  uint32_t target_plane;
  int target_columns;  // even on wgmma; any beyond the grid's own repeat the start of the ring
  int target_advance;
};

// Where a ring lies in a plane whose rings go on beyond their ends.
struct RingSpan {
  int64_t start;
  int32_t first_column;
  int32_t length;
};

// Moves rings to another pitch. The source has the target's dtype, or float32.
struct CopyRingsParams {
  DType source_dtype;
  DType target_dtype;
  int64_t planes;
  Shape source_shape;
  int64_t source_plane;
  int64_t source_pitch;
  int64_t target_plane;
  int64_t target_pitch;
  int64_t target_columns;  // rings are cut to this length, or filled up with zeros
  const RingSpan* spans;   // if not null, one for each row, in place of those two
  const void* source;
  void* target;
};

// ---- The channel GEMM on tensor cores, for what cuBLAS does slowly: thin matrices, and float32
// accuracy.

constexpr int kGemmStep = kStepVectors * kVec4;

// [batch, groups, rows, points] whose last axis is dense. Strides and `points` are multiples of
// kVec4.
struct Fields {
  void* data;
  DType dtype;  // the arithmetic's, or float32
  int rows;
  int64_t batch_stride;
  int64_t group_stride;
  int64_t row_stride;
};

struct GemmShape {
  Arithmetic arithmetic;
  int64_t batch;
  int64_t groups;
  int64_t points;
};

// An axis of a matrix that two axes of a tensor make up.
struct SplitAxis {
  int inner_size;
  int outer_stride;
  int inner_stride;

  [[nodiscard]] OFFGRID_SHARED_FN int offset(int i) const {
    return i / inner_size * outer_stride + i % inner_size * inner_stride;
  }
};

// Its columns fit the shared memory of any card.
constexpr int kMaxResidentColumns = 720;

struct StridedMatrix {
  const void* data;
  DType dtype;  // the arithmetic's, or float32
  int64_t group_stride;
  SplitAxis rows;
  SplitAxis columns;
  int first_row;
  int column_count;
};

// target = matrix x source + bias, for each sample and group.
struct ChannelGemmParams {
  GemmShape shape;
  const float* matrix;    // [groups, target.rows, source.rows padded with zeros to kGemmStep]
  StridedMatrix weights;  // in 16 bits, a small matrix may come this way, and `matrix` be null
  const float* bias;      // [groups, target.rows], or null
  Fields source;
  Fields target;
};

// partial[part, g, m, n] = the sum of left[b, g, m, p] right[b, g, n, p] over that part of (b, p).
struct WeightGradientParams {
  GemmShape shape;
  Fields left;  // in the arithmetic's dtype
  Fields right;
  int64_t parts;
  float* partial;
};

// The rows and columns of the result that one warp of the weight gradient owns.
constexpr Shape weight_gradient_tile(int64_t left_rows, int64_t right_rows) {
  return left_rows > 32 && right_rows > 16 ? Shape{64, 32} : Shape{16, 16};
}

// `count` dense matrices. The source has the target's dtype, or float32.
struct TransposeParams {
  DType source_dtype;
  DType target_dtype;
  int64_t count;
  Shape source_shape;
  const void* source;
  void* target;
};

// ---- Resampling

// Index i of the result is the sum of weights[t] source[indices[t]], t from starts[i] on.
struct AxisTaps {
  const int32_t* starts;
  const int32_t* indices;
  const double* weights;
};

struct SeparableParams {
  DType dtype;
  int64_t planes;
  Shape source_shape;
  Shape target_shape;
  AxisTaps rows;
  AxisTaps columns;
  const void* source;
  void* target;
};

void run(const DecodeParams& params, const kernel::CpuContext& context);
void run(const EntryListParams& params, const kernel::CpuContext& context);
void run(const StencilParams& params, const kernel::CpuContext& context);
void run(const SeparableParams& params, const kernel::CpuContext& context);

void run(const DecodeParams& params, const kernel::CudaContext& context);
void run(const EntryListParams& params, const kernel::CudaContext& context);
void run(const WgmmaQuery& query, const kernel::CudaContext& context);
void run(const ToeplitzParams& params, const kernel::CudaContext& context);
void run(const CopyRingsParams& params, const kernel::CudaContext& context);
void run(const ChannelGemmParams& params, const kernel::CudaContext& context);
void run(const WeightGradientParams& params, const kernel::CudaContext& context);
void run(const TransposeParams& params, const kernel::CudaContext& context);
void run(const SeparableParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::sphere
