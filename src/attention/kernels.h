// What the attention kernels take.
#pragma once

#include <cstdint>

#include "core/kernel/arithmetic.h"
#include "core/kernel/context.h"
#include "core/kernel/dtype.h"

namespace offgrid::attention {

using kernel::Arithmetic;
using kernel::DType;
using kernel::kQuad;

// The tokens of an MRA block, the keys that a fused kernel takes at a time, and the bits of a word.
constexpr int kTile = 32;

// On CUDA, features come in aligned groups of this many.
constexpr int kOctet = 8;
constexpr int kMaxFeatures = 256;

OFFGRID_SHARED_FN constexpr int64_t tiles_in(int64_t count) {
  return kernel::ceil_div<int64_t>(count, kTile);
}

// ---- Layouts: for each matrix and row, a bit for each column, in whole words.

struct BitShape {
  int64_t matrices;
  int64_t rows;
  int64_t columns;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t words() const {
    return matrices * rows * tiles_in(columns);
  }
};

struct PackParams {
  BitShape shape;
  const bool* mask;
  uint32_t* bits;
};

// Turns an integer mask into a bool one. A negative value means an additive mask, and is a fault.
struct TokenMaskParams {
  int64_t count;
  kernel::IndexView values;
  bool* mask;
};

// Sets bits in zeroed words. With `is_flat`, each matrix lists row * columns + column. Without,
// each row lists its columns, or -1.
struct MarkParams {
  BitShape shape;
  bool is_flat;
  int64_t list_length;
  kernel::IndexView lists;
  uint32_t* bits;
};

struct TransposeParams {
  BitShape shape;  // of the source
  const uint32_t* source;
  uint32_t* target;
};

// ---- Fused attention

// The tokens of a tile are then within a 32-bit offset.
constexpr int64_t kMaxTokenStride = int64_t{1} << 26;

// [batch, heads, tokens, features], with dense features.
struct Tokens {
  void* data;
  int64_t batch_stride;
  int64_t head_stride;
  uint32_t token_stride;  // below kMaxTokenStride

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* at(int64_t sample, int64_t head, int64_t token) const {
    return static_cast<T*>(data) +
           (sample * batch_stride + head * head_stride + token * token_stride);
  }
};

// The queries, or the keys.
struct Side {
  int heads;
  int length;
  const bool* mask;  // [batch, length], or null
  Tokens first;      // query, or key
  Tokens second;     // the output's gradient, or value

  [[nodiscard]] OFFGRID_SHARED_FN bool is_real(int64_t sample, int token) const {
    return token < length && (mask == nullptr || mask[sample * length + token]);
  }
};

// A pass owns tokens of one side, and streams the tokens of the other that the layout lists.
enum class Pass : uint8_t { kForward, kQueryGradient, kKeyGradient };

// A result for each owned token.
struct Target {
  Tokens tokens;
  // [batch, heads, tiles, features] in the accumulator's type, or null. The forward pass starts its
  // weighted sum from it, and a backward pass adds it to each real token's gradient.
  const void* per_tile;
};

struct AttentionParams {
  Pass pass;
  Arithmetic arithmetic;
  int64_t batch;
  Side queries;
  Side keys;
  int depth;        // of query and key
  int value_depth;  // of value and output
  int block_size;
  bool causal;
  double scale;
  // Rows belong to the owned side. A stride is 0 along an axis that the layout shares.
  const uint32_t* bits;
  int64_t bits_batch_stride;
  int64_t bits_head_stride;
  const int64_t* seeds;  // two words that decide the dropout mask, or null
  double dropout;
  // The rest of these are in the accumulator's type.
  const void* initial_lse;  // [batch, heads, tiles], or null: the weight of Target::per_tile
  void* lse;                // [batch, heads, queries], for the forward pass to fill
  const void* statistics;   // from StatisticsParams, for the backward passes
  Target first;             // the gradient of query or key
  Target second;            // the output, or the gradient of value
};

// What the backward passes need of one query.
template <class A>
struct Statistics {
  A lse;    // infinite for a query that sees nothing, and beyond the last
  A delta;  // output . its gradient - the gradient of lse
};

struct StatisticsParams {
  DType dtype;
  int64_t batch;
  int heads;
  int length;
  int features;
  Tokens output;
  Tokens grad_output;
  const void* lse;
  const void* grad_lse;  // or null
  void* statistics;      // [batch, heads, whole tiles of queries]
};

// ---- MRA-2's coarse level. Arrays are in the accumulator's type, and have a row for each tile.

// The mean over each tile's real tokens, of up to three tensors.
struct PoolParams {
  DType dtype;
  int64_t batch;
  Side side;  // its two tensors, and the next
  Tokens third;
  int tensors;
  int features;
  void* means;      // [tensors, batch, heads, tiles, features]
  int32_t* counts;  // [batch, heads, tiles]
};

// The statistics, and then sums over each tile's queries, weighted by the coarse part's share of
// their attention.
struct CoarseGradientParams : StatisticsParams {
  Side queries;
  const void* coarse_lse;
  void* grad_sums;   // [batch, heads, tiles, features], of queries.second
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
  const void* first;  // the operands in the op's order
  const void* second;
  void* result;
  void* spread;  // index_max's second result
};

void run(const PackParams& params, const kernel::CpuContext& context);
void run(const TokenMaskParams& params, const kernel::CpuContext& context);
void run(const MarkParams& params, const kernel::CpuContext& context);
void run(const TransposeParams& params, const kernel::CpuContext& context);
void run(const AttentionParams& params, const kernel::CpuContext& context);
void run(const StatisticsParams& params, const kernel::CpuContext& context);
void run(const PoolParams& params, const kernel::CpuContext& context);
void run(const CoarseGradientParams& params, const kernel::CpuContext& context);
void run(const SelectParams& params, const kernel::CpuContext& context);
void run(const CoarseWeightsParams& params, const kernel::CpuContext& context);
void run(const EntryRowsParams& params, const kernel::CpuContext& context);
void run(const PrimitiveParams& params, const kernel::CpuContext& context);

void run(const PackParams& params, const kernel::CudaContext& context);
void run(const TokenMaskParams& params, const kernel::CudaContext& context);
void run(const MarkParams& params, const kernel::CudaContext& context);
void run(const TransposeParams& params, const kernel::CudaContext& context);
void run(const AttentionParams& params, const kernel::CudaContext& context);
void run(const StatisticsParams& params, const kernel::CudaContext& context);
void run(const PoolParams& params, const kernel::CudaContext& context);
void run(const CoarseGradientParams& params, const kernel::CudaContext& context);
void run(const SelectParams& params, const kernel::CudaContext& context);
void run(const CoarseWeightsParams& params, const kernel::CudaContext& context);
void run(const EntryRowsParams& params, const kernel::CudaContext& context);
void run(const PrimitiveParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
