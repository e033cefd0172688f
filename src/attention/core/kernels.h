// What the fused attention kernels take. docs/kernels.md gives their mathematics and their layout.
//
// There are three passes: forward, dQ, and dK with dV. In each, a thread block keeps some tokens of
// one sequence resident, and streams past them the tiles of the other that they see. The
// resident tokens are those whose results the pass writes, so there are no atomics.
#pragma once

#include <cstdint>

#include "attention/core/dropout.h"
#include "attention/core/mask.h"
#include "attention/core/neighborhood.h"
#include "attention/core/score_mod.h"
#include "attention/core/selection.h"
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

// What decides the pairs. Each has an iterator in patterns/.
enum class PatternKind : uint8_t {
  kRanges,        // Documents, Mask, and a layout if there is one
  kNeighborhood,  // Neighborhood
  kLists,         // Selection, query by query; for the forward pass alone
  kSortedLists,   // Selection, block by block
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
  PatternKind pattern;
  LayoutView layout;  // by resident block: the blocks in which `listed` has any pair
  ListedPairs listed;
  Documents documents;
  Mask mask;
  bool is_block_sparse;  // whole blocks, causal_mask and the scale are all that there is
  CausalMask causal_mask;
  Neighborhood neighborhood;
  Selection selection;
  ScoreMod score_mod;
  Dropout dropout;

  // The query heads that share a key head.
  [[nodiscard]] OFFGRID_SHARED_FN int group_size() const { return queries.heads / keys.heads; }
};

// A smaller factor could round to zero, which a masked score of -infinity must not meet.
constexpr float kMinUnit = 0x1p-100F;

// Whether scores need no more than a mask and one positive factor, which commutes with a maximum.
OFFGRID_SHARED_FN bool has_plain_scores(const AttentionParams& params) {
  return params.score_mod.only_scales() && !params.dropout.is_on() &&
         params.score_mod.scale >= kMinUnit;
}

// The result of attending to other keys beforehand, which the queries of a tile share. The online
// softmax starts from it. Both pointers are null if there is none. It needs a layout in blocks of
// one tile, as Gradient::addend does.
struct InitialState {
  const void* lse;  // [batch, heads, tiles]
  const void* out;  // [batch, heads, tiles, head_dim_v]
};

// Results over a part of each query's keys, which MergeParams then joins. Both pointers are null if
// a pass writes its final results.
struct Partials {
  void* rows;  // [lists, parts, group, features], in the operands' type
  void* lse;   // [lists, parts, group]; null for dQ
};

struct ForwardParams : AttentionParams {
  static constexpr Pass kPass = Pass::kForward;

  InitialState initial;
  Tokens out;
  void* lse;  // [batch, heads, queries]
  Partials partials;

  // `partial` is -1 for a final result.
  template <class A>
  [[nodiscard]] OFFGRID_KERNEL_FN A* lse_of(int sample, int head, int query, int partial) const {
    return partial >= 0
               ? static_cast<A*>(partials.lse) + partial
               : static_cast<A*>(lse) + (queries.head_index(sample, head) * queries.length + query);
  }
};

// Sums each query's partial rows, weighted by their lse if they have one. A list is a sample, a
// group of neighbouring heads and a query.
struct MergeParams {
  DType dtype;
  Sequence queries;
  int group;
  int first_list;
  int lists;
  int parts;
  int features;
  Partials partials;
  const Interval* entries;  // [all lists, parts], or null; an empty one has no partial row
  Tokens out;
  void* lse;

  struct Row {
    int sample;
    int head;
    int query;
    int64_t first_partial;  // the others follow `group` apart
    const Interval* entries;

    [[nodiscard]] OFFGRID_KERNEL_FN bool has(int part) const {
      return entries == nullptr || !entries[part].is_empty();
    }
  };

  // Of lists * group.
  [[nodiscard]] OFFGRID_KERNEL_FN Row row(int index) const {
    const int list = first_list + index / group;
    const int head = list / queries.length * group + index % group;
    return {head / queries.heads, head % queries.heads, list % queries.length,
            int64_t{index / group} * parts * group + index % group,
            entries != nullptr ? entries + int64_t{list} * parts : nullptr};
  }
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
  Partials partials;
};

struct DkvParams : BackwardParams {
  static constexpr Pass kPass = Pass::kDkv;

  Gradient dk;
  Gradient dv;
  void* key_bias_gradient;      // [batch, query heads, keys] of zeros to add to, or null
  const Interval* query_hulls;  // with a key_range: the result of QueryHullParams
  bool follows_dq;  // at once, in its stream. It reads nothing of that pass, so may run beside it
};

// Finds, for each tile of keys, the hull of the queries whose key_range may touch it.
struct QueryHullParams {
  Mask mask;
  int64_t batch;  // of key_range
  int queries;
  int keys;
  Interval* hulls;  // [batch, tiles of keys], which start as {queries, 0}
};

void run(const ForwardParams& params, const kernel::CpuContext& context);
void run(const StatisticsParams& params, const kernel::CpuContext& context);
void run(const DqParams& params, const kernel::CpuContext& context);
void run(const DkvParams& params, const kernel::CpuContext& context);
void run(const MergeParams& params, const kernel::CpuContext& context);
void run(const QueryHullParams& params, const kernel::CpuContext& context);

void run(const ForwardParams& params, const kernel::CudaContext& context);
void run(const StatisticsParams& params, const kernel::CudaContext& context);
void run(const DqParams& params, const kernel::CudaContext& context);
void run(const DkvParams& params, const kernel::CudaContext& context);
void run(const MergeParams& params, const kernel::CudaContext& context);
void run(const QueryHullParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::attention
