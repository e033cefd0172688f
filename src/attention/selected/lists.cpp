#include "attention/selected/lists.h"

#include <ATen/ops/constant_pad_nd.h>

#include "attention/selected/kernels.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

std::tuple<Tensor, Tensor> list_entries(const Tensor& block_indices,
                                        const OptionalTensor& query_offsets,
                                        const OptionalTensor& key_offsets, SymInt keys,
                                        int64_t block_size, bool causal, std::string_view op) {
  core::Launch launch(op, block_indices.device());
  core::Sizes sizes(block_indices.sym_sizes());
  const Tensor blocks = core::allocate(sizes, at::kInt, block_indices.device());
  sizes.emplace_back(2);
  const Tensor entries = core::allocate(sizes, at::kInt, block_indices.device());
  if (core::has_values(block_indices)) {
    const int size = selected_block_size(block_size, core::fixed(keys));
    const int64_t length = block_indices.size(3);
    TORCH_CHECK(block_indices.numel() <= kMaxEntries && length * size <= kMaxEntries, op,
                ": block_indices may hold 2^30 entries, and a list 2^30 keys, but it has shape ",
                block_indices.sizes(), " in blocks of ", block_size);
    // An entry of a short list is compared with all before it, to find repeats.
    constexpr int64_t kShortList = 64;
    const Tensor indices =
        (length > kShortList ? std::get<0>(block_indices.sort(3)) : block_indices).contiguous();
    const Tensor of_queries = core::dense(query_offsets);
    const Tensor of_keys = core::dense(key_offsets);
    launch(kernel::ForEach<ListEntries>{
        indices.numel(),
        {.indices = core::index_view(indices),
         .list_length = static_cast<int>(length),
         .is_sorted = length > kShortList,
         .causal = causal,
         .block_size = size,
         .documents = {.queries = offsets_of(of_queries, indices.size(2)),
                       .keys = offsets_of(of_keys, core::fixed(keys))},
         .entries = core::output_as<Interval>(entries),
         .blocks = core::output_as<int>(blocks)}});
  }
  return {entries, blocks};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<list_entries>(library,
                             "_list_entries(Tensor block_indices, Tensor? query_offsets, Tensor? "
                             "key_offsets, SymInt keys, "
                             "int block_size, bool causal, str op) -> (Tensor, Tensor)");
}

}  // namespace

void add_lists(Pattern& pattern, const Tensor& block_indices, const Tensor& key) {
  const Tensor lists = core::known_equal(block_indices.sym_size(3), 0)
                           ? at::constant_pad_nd(block_indices, {0, 1}, -1)
                           : block_indices;
  std::tie(pattern.entries, pattern.entry_blocks) = core::below<list_entries>(
      lists, core::if_defined(pattern.query_offsets), core::if_defined(pattern.key_offsets),
      key.sym_size(2), pattern.block_size, pattern.window_right == 0, pattern.op);
}

}  // namespace offgrid::attention
