// What the fused attention kernels take. docs/kernels.md gives their mathematics and their layout.
//
// There are three passes: forward, dQ, and dK with dV. In each, a thread block keeps some tokens of
// one sequence resident, and streams past them the tiles of the other that the layout lists. The
// resident tokens are those whose results the pass writes, so there are no atomics.
#pragma once

#include <cstdint>

#include "attention/core/dropout.h"
#include "attention/core/mask.h"
#include "attention/core/score_mod.h"
#include "attention/core/sequence.h"
#include "attention/layout/kernels.h"
#include "core/kernel/arithmetic.h"

namespace offgrid::attention {

using kernel::Arithmetic;
using kernel::DType;

// On CUDA, features come in aligned vectors of this many.
constexpr int kVec8 = 8;
constexpr int kMaxHeadDim = 256;

enum class Pass : uint8_t { kForward, kDq, kDkv };

// A row for each resident block, with a bit for each streamed one.
struct LayoutView {
  const uint32_t* bits;
  int64_t batch_stride;  // 0 along an axis that the layout shares
  int64_t head_stride;
  int block_size;  // a power of two

  [[nodiscard]] OFFGRID_KERNEL_FN const uint32_t* row(int64_t sample, int query_head, int block,
                                                      int words) const {
    return bits + (sample * batch_stride + query_head * head_stride + int64_t{block} * words);
  }
};

// What all passes share. Arrays that are not Tokens are in the accumulator's type.
struct AttentionParams {
  Arithmetic arithmetic;
  int64_t batch;
  Sequence queries;
  Sequence keys;
  Tokens q;
  Tokens k;
  Tokens v;
  int head_dim;    // of q and k
  int head_dim_v;  // of v and the output
  LayoutView layout;
  Mask mask;
  ScoreMod score_mod;
  Dropout dropout;

  // The query heads that share a key head.
  [[nodiscard]] OFFGRID_SHARED_FN int group_size() const { return queries.heads / keys.heads; }
};

// The result of attending to other keys beforehand, which the queries of a tile share. The online
// softmax starts from it. Both pointers are null if there is none. It needs a layout in blocks of
// one tile, as Gradient::addend does.
struct InitialState {
  const void* lse;  // [batch, heads, tiles]
  const void* out;  // [batch, heads, tiles, head_dim_v]
};

struct ForwardParams : AttentionParams {
  static constexpr Pass kPass = Pass::kForward;

  InitialState initial;
  Tokens out;
  void* lse;  // [batch, heads, queries]
};

// What the backward passes need of one query.
template <class A>
struct Statistics {
  A lse;    // infinite, which makes P zero, for a query that sees nothing and beyond the last
  A delta;  // out . dout - dlse
};

// Runs before the two backward passes.
struct StatisticsParams {
  DType dtype;
  int64_t batch;
  int heads;
  int length;
  int head_dim_v;
  Tokens out;
  Tokens dout;
  const void* lse;
  const void* dlse;  // or null
  void* statistics;  // [batch, heads, whole tiles of queries]
};

struct BackwardParams : AttentionParams {
  Tokens dout;
  const void* statistics;

  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN const Statistics<A>* statistics_of(int64_t sample,
                                                                     int query_head) const {
    return static_cast<const Statistics<A>*>(statistics) +
           queries.head_index(sample, query_head) * tiles_in(queries.length) * kTile;
  }
};

struct Gradient {
  Tokens tokens;
  // [batch, heads, tiles, features] or null: the gradient that comes by way of the InitialState.
  // Each real token of a tile adds it to its own.
  const void* addend;
};

struct DqParams : BackwardParams {
  static constexpr Pass kPass = Pass::kDq;

  Gradient dq;
};

struct DkvParams : BackwardParams {
  static constexpr Pass kPass = Pass::kDkv;

  Gradient dk;
  Gradient dv;
};

void run(const ForwardParams& params, const kernel::CpuContext& context);
void run(const StatisticsParams& params, const kernel::CpuContext& context);
void run(const DqParams& params, const kernel::CpuContext& context);
void run(const DkvParams& params, const kernel::CpuContext& context);

void run(const ForwardParams& params, const kernel::CudaContext& context);
void run(const StatisticsParams& params, const kernel::CudaContext& context);
void run(const DqParams& params, const kernel::CudaContext& context);
void run(const DkvParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
