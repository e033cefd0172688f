// What MRA's own kernels take.
#pragma once

#include <cstdint>

#include "attention/core/kernels.h"

namespace offgrid::attention {

using kernel::kVec4;

// ---- MRA-2's coarse level. Arrays are in the accumulator's type, and have a row for each tile.

// The mean over each tile's real tokens, of q, k and perhaps v.
struct PoolParams {
  DType dtype;
  int64_t batch;
  Sequence sequence;
  Tokens q;
  Tokens k;
  Tokens v;
  int tensors;
  int features;
  void* means;      // [tensors, batch, heads, tiles, features]
  int32_t* counts;  // [batch, heads, tiles]
};

// The statistics, and then sums over each tile's queries, weighted by the coarse part's share of
// their attention.
struct CoarseGradientParams : StatisticsParams {
  Sequence queries;
  const void* coarse_lse;
  void* grad_sums;   // [batch, heads, tiles, features], of dout
  void* delta_sums;  // [batch, heads, tiles]
};

struct Table {
  bool is_double;  // else float32
  int64_t matrices;
  int tiles;
  const int32_t* counts;
  void* logits;  // [matrices, tiles, tiles]
  uint32_t* bits;
};

// Fills table.bits.
struct SelectParams {
  Table table;
  int64_t budget;
  int64_t first_blocks;
  int64_t diagonal_blocks;
  void* lse;  // null, or CoarseWeightsParams runs next with it
};

// Turns the logits of live pairs that were not selected into a softmax over their tokens.
struct CoarseWeightsParams {
  Table table;
  void* lse;
};

// Attention between the means of the pairs that were not selected, without a table. It keeps 16
// bits, and has no CPU twin.
struct CoarseAttentionParams {
  int64_t matrices;
  int tiles;
  int features;
  float scale;
  const int32_t* counts;
  const uint32_t* bits;
  const float* means;
  float* out;  // the forward pass writes these two
  float* lse;
  const float* grad_sums;
  const float* delta_sums;
  float* grads;  // [3, matrices, tiles, features], for each token of a tile; null going forward
};

constexpr int kMaxFusedFeatures = 128;

// In the shared memory of the current CUDA device.
bool has_room_for_coarse_attention(int features);

// ---- MRA's primitives. Dense operands are [matrices, blocks, features, kTile], and sparse ones
// [matrices, entries, kTile, kTile].

struct Entries {
  int64_t matrices;
  int64_t count;  // for each matrix
  int64_t rows;
  int64_t columns;
  kernel::IndexView indices;
  // The entries sorted by (matrix, row). Null where a CUDA block scans for those of its row.
  const int64_t* row_starts;
  const int32_t* order;
};

// The key that sorts each entry: matrix * rows + row.
struct EntryRowsParams {
  Entries entries;
  int64_t* keys;
};

enum class Primitive : uint8_t { kToSparse, kToDense, kReduceSum, kScatter, kIndexMax };

struct PrimitiveParams {
  Primitive primitive;
  Arithmetic arithmetic;
  Entries entries;
  int64_t features;
  const void* a;  // the operands in the op's order
  const void* b;
  void* result;
  void* scattered;  // index_max's second result
};

void run(const PoolParams& params, const kernel::CpuContext& context);
void run(const CoarseGradientParams& params, const kernel::CpuContext& context);
void run(const SelectParams& params, const kernel::CpuContext& context);
void run(const CoarseWeightsParams& params, const kernel::CpuContext& context);
void run(const EntryRowsParams& params, const kernel::CpuContext& context);
void run(const PrimitiveParams& params, const kernel::CpuContext& context);

void run(const PoolParams& params, const kernel::CudaContext& context);
void run(const CoarseGradientParams& params, const kernel::CudaContext& context);
void run(const SelectParams& params, const kernel::CudaContext& context);
void run(const CoarseWeightsParams& params, const kernel::CudaContext& context);
void run(const CoarseAttentionParams& params, const kernel::CudaContext& context);
void run(const EntryRowsParams& params, const kernel::CudaContext& context);
void run(const PrimitiveParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
