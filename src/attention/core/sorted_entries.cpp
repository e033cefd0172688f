#include "attention/core/sorted_entries.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "core/precision.h"
#include "segment/grouping.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

// The partial results of one launch.
constexpr int64_t kPartialBytes = 256 << 20;

int64_t blocks_of(const AttentionParams& params) {
  return params.documents.keys.blocks(params.selection.block_size.value);
}

struct SortedEntries {
  // `segment_of` is int64, and broadcasts to [B * list heads, Lq, 1].
  SortedEntries(const Pattern& pattern, const Tensor& segment_of, int64_t segments,
                AttentionParams& params) {
    const int64_t step = blocks_of(params) + 1;
    const Tensor keys = (pattern.entry_blocks.flatten(0, 1) + segment_of * step).flatten();
    grouping = segment::with_indptr(
        {.op = pattern.op, .rows = keys.numel(), .groups = segments * step, .index = keys});
    grouping.index.reset();
    entries = pattern.entries.flatten().view(at::kLong).index_select(0, grouping.order);
    params.pattern = PatternKind::kSortedLists;
    params.selection.entries = static_cast<const Interval*>(core::input_data(entries));
    params.selection.sorted_entries = static_cast<int>(entries.numel());
    params.selection.order = static_cast<const int*>(core::input_data(grouping.order));
    params.selection.indptr = static_cast<const int64_t*>(core::input_data(grouping.indptr));
  }

  segment::Grouping grouping;
  Tensor entries;
};

Tensor count_to(int64_t end, const Operands& in) {
  return at::arange(end, in.query.options().dtype(at::kLong));
}

// Each entry gets a partial result, in as many launches as keep those within kPartialBytes.
template <class Params>
void launch_by_block(core::Launch& launch, const Operands& in, Params params, const Tokens& out,
                     int features, void* lse) {
  Selection& selection = params.selection;
  const int64_t queries = selection.queries.value;
  const int64_t list_rows = int64_t{selection.list_length.value} * selection.group.value;
  const int64_t lists =
      std::max<int64_t>(kPartialBytes / (list_rows * (features * in.query.element_size() + 4)), 1);
  selection.stretch = static_cast<int>(kernel::ceil_div(queries, kernel::ceil_div(queries, lists)));
  selection.stretches = kernel::FastDivisor(kernel::ceil_div<int64_t>(queries, selection.stretch));
  const int64_t list_heads = params.batch * selection.list_heads.value;
  const int64_t segments = list_heads * selection.stretches.value;
  const int64_t per_launch = std::clamp<int64_t>(lists / selection.stretch, 1, segments);

  const Interval* unsorted = selection.entries;
  const SortedEntries sorted(
      in.pattern,
      (count_to(list_heads, in) * selection.stretches.value).view({-1, 1, 1}) +
          count_to(queries, in).floor_divide(selection.stretch).unsqueeze(1),
      segments, params);
  const int64_t rows = per_launch * selection.stretch * list_rows;
  const at::ScalarType dtype = in.query.scalar_type();
  const Tensor partial_rows = core::allocate({rows, features}, dtype, in.query.device());
  const Tensor partial_lse =
      lse != nullptr ? core::allocate({rows}, core::sum_dtype(dtype), in.query.device()) : Tensor();
  params.partials = {.rows = core::output_data(partial_rows),
                     .lse = core::output_data(partial_lse)};
  for (int64_t first = 0; first < segments; first += per_launch) {
    selection.first_segment = static_cast<int>(first);
    selection.segments = static_cast<int>(std::min(per_launch, segments - first));
    const int first_list = selection.first_list_of(selection.first_segment);
    selection.first_entry = first_list * selection.list_length.value;
    launch(params);
    launch(MergeParams{
        .dtype = params.arithmetic.dtype,
        .queries = params.queries,
        .group = selection.group.value,
        .first_list = first_list,
        .lists = selection.first_list_of(selection.first_segment + selection.segments) - first_list,
        .parts = selection.list_length.value,
        .features = features,
        .partials = params.partials,
        .entries = unsorted,
        .out = out,
        .lse = lse});
  }
}

}  // namespace

void launch_selected(core::Launch& launch, const Operands& in, const ForwardParams& params) {
  // List by list, a block is read once for each list that has it, and there are no partial results.
  // That pays if few lists share a block, as in decoding.
  constexpr int kFewLists = 4;
  const Selection& selection = params.selection;
  if (int64_t{selection.queries.value} * selection.list_length.value <=
      kFewLists * blocks_of(params)) {
    launch(params);
  } else {
    launch_by_block(launch, in, params, params.out, params.head_dim_v, params.lse);
  }
}

void launch_selected(core::Launch& launch, const Operands& in, const DqParams& params) {
  launch_by_block(launch, in, params, params.dq.tokens, params.head_dim, nullptr);
}

void launch_selected(core::Launch& launch, const Operands& in, DkvParams params) {
  const int64_t list_heads = params.selection.list_heads.value;
  const int64_t columns =
      int64_t{params.group_size()} * params.queries.length * params.selection.list_length.value;
  TORCH_CHECK(columns <= kMaxEntries, in.pattern.op,
              ": the queries of one key head may select 2^30 blocks in all, but they select ",
              columns);
  const SortedEntries sorted(in.pattern,
                             count_to(params.batch * list_heads, in)
                                 .floor_divide(list_heads / params.keys.heads)
                                 .view({-1, 1, 1}),
                             params.batch * params.keys.heads, params);
  launch(params);
}

}  // namespace offgrid::attention
