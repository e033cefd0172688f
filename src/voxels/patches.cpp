#include <ATen/ATen.h>

#include "offgrid/ops/serialize.h"

#include "core/checks.h"
#include "core/op.h"
#include "voxels/keys.h"

namespace offgrid::ops {
namespace {

using at::Tensor;

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(library, "patch_padding(Tensor counts, int patch_size) -> Tensor[]",
                         [](const Tensor& counts, int64_t patch_size) {
                           const PatchPadding padding = patch_padding(counts, patch_size);
                           return std::vector{padding.pad, padding.unpad, padding.cu_seqlens};
                         });
}

}  // namespace

PatchPadding patch_padding(const Tensor& counts, int64_t patch_size) {
  constexpr std::string_view kOp = "patch_padding";
  core::check_index(kOp, "counts", counts);
  core::check_one_dimensional(kOp, "counts", counts);
  TORCH_CHECK(patch_size >= 1, kOp, ": patch_size must be positive, but is ", patch_size);
  const Tensor sizes = counts.cpu().to(at::kLong).contiguous();
  std::vector<int64_t> starts;
  // A cloud has a run of slots for its own sites, and one that repeats some. Each list holds the
  // ends of its runs, and then what must be added to a number in each.
  std::array<std::vector<int64_t>, 4> runs;
  int64_t rows = 0;
  int64_t slots = 0;
  for (int64_t cloud = 0; cloud < sizes.numel(); ++cloud) {
    const int64_t count = sizes.const_data_ptr<int64_t>()[cloud];
    TORCH_CHECK(count >= 0, kOp, ": cloud ", cloud, " has the negative count ", count);
    voxels::checked_rows(kOp, "sites", count);
    const int64_t padded =
        count > patch_size ? kernel::ceil_div(count, patch_size) * patch_size : count;
    voxels::checked_rows(kOp, "slots", slots + padded);
    for (int64_t first = 0; first < padded; first += patch_size) {
      starts.push_back(slots + first);
    }
    runs[0].insert(runs[0].end(), {slots + count, slots + padded});
    runs[1].insert(runs[1].end(), {rows - slots, rows - slots - patch_size});
    runs[2].push_back(rows + count);
    runs[3].push_back(slots - rows);
    rows += count;
    slots += padded;
  }
  starts.push_back(slots);
  const auto shifted = [&](int64_t count, at::IntArrayRef ends, at::IntArrayRef shifts) {
    const Tensor table = at::stack({at::tensor(ends), at::tensor(shifts)}).to(counts.device());
    const Tensor numbers = at::arange(count, table.options());
    return numbers +
           table[1].index_select(
               0, at::searchsorted(table[0], numbers, /*out_int32=*/false, /*right=*/true));
  };
  return {.pad = shifted(slots, runs[0], runs[1]),
          .unpad = shifted(rows, runs[2], runs[3]),
          .cu_seqlens = at::tensor(starts).to(counts.device(), at::kInt)};
}

Patches serialized_patches(const Serialization& serialization, int64_t patch_size) {
  const Tensor& order = serialization.order;
  const Tensor firsts = at::arange(serialization.batch_size + 1, order.options());
  const Tensor clouds =
      serialization.code[0].index_select(0, order[0]).bitwise_right_shift_(3 * serialization.depth);
  const PatchPadding padding = patch_padding(at::searchsorted(clouds, firsts).diff(), patch_size);
  return {.rows = order.index({at::indexing::Slice(), padding.pad}),
          .slots = padding.unpad.take(serialization.inverse),
          .cu_seqlens = padding.cu_seqlens};
}

}  // namespace offgrid::ops
