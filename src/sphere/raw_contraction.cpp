// The contraction and its transpose for any psi, by the plain entry-list kernels.
#include <string_view>

#include "offgrid/ops/disco.h"

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "core/precision.h"
#include "segment/grouping.h"
#include "sphere/entries.h"
#include "sphere/tables.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

template <bool kTransposes>
Tensor raw_contract(const Tensor& inp, const Tensor& roff_idx, const Tensor& ker_idx,
                    const Tensor& row_idx, const Tensor& col_idx, const Tensor& val, SymInt kernels,
                    SymInt rows, SymInt columns) {
  const std::string_view op = kTransposes ? "disco_contract_transpose" : "disco_contract";
  core::check_floating(op, "inp", inp);
  if (kTransposes) {
    core::check_shape(op, "inp", inp, {-1, -1, kernels, -1, -1}, "[B, C, K, Hc, Wc]");
  } else {
    core::check_shape(op, "inp", inp, {-1, -1, -1, -1}, "[B, C, Hf, Wf]");
  }
  core::check_strided(op, "val", val);
  core::check_same_device(op, "val", val, "inp", inp);
  const auto allocate_result = [&] {
    core::Sizes sizes{inp.sym_size(0), inp.sym_size(1), rows, columns};
    if (!kTransposes) {
      sizes.insert(sizes.begin() + 2, kernels);
    }
    return core::allocate(sizes, inp.scalar_type(), inp.device());
  };
  if (inp.is_meta()) {
    return allocate_result();
  }
  const Shape given{.rows = inp.size(-2), .columns = inp.size(-1)};
  const Shape wanted{.rows = core::fixed(rows), .columns = core::fixed(columns)};
  const Geometry geometry{.kernels = core::fixed(kernels),
                          .fine = kTransposes ? wanted : given,
                          .coarse = kTransposes ? given : wanted};
  const Decoded decoded = decode(op,
                                 {.roff_idx = roff_idx,
                                  .ker_idx = ker_idx,
                                  .row_idx = row_idx,
                                  .col_idx = col_idx,
                                  .val = val,
                                  .K = geometry.kernels},
                                 geometry, kTransposes);

  segment::Grouping rings{
      .op = op, .rows = val.numel(), .groups = rows, .index = decoded.target_rings};
  if (kTransposes) {
    rings = segment::with_indptr(rings);
  } else {
    rings.indptr = segment::indptr_of_sorted(op, rings.index, kernels * rows, at::kLong);
  }
  const Tensor result = allocate_result();
  const Tensor source = inp.contiguous();
  const Tensor values = val.to(core::sum_dtype(inp.scalar_type())).contiguous();
  core::Launch(op, inp.device())(EntryListParams{.geometry = geometry,
                                                 .dtype = core::kernel_dtype(inp.scalar_type()),
                                                 .transposes = kTransposes,
                                                 .planes = inp.size(0) * inp.size(1),
                                                 .count = val.numel(),
                                                 .ring_starts = core::index_view(rings.indptr),
                                                 .order = table_data<int32_t>(rings.order),
                                                 .entries = table_data<Entry>(decoded.places),
                                                 .values = core::input_data(values),
                                                 .source = core::input_data(source),
                                                 .target = core::output_data(result)});
  return result;
}

template <bool kTransposes>
struct RawContract : core::Function<RawContract<kTransposes>> {
  static Tensor forward(core::AutogradContext* context, const Tensor& inp, const Tensor& roff_idx,
                        const Tensor& ker_idx, const Tensor& row_idx, const Tensor& col_idx,
                        const Tensor& val, SymInt kernels, SymInt rows, SymInt columns) {
    Tensor result = core::below<raw_contract<kTransposes>>(inp, roff_idx, ker_idx, row_idx, col_idx,
                                                           val, kernels, rows, columns);
    context->save_for_backward({roff_idx, ker_idx, row_idx, col_idx, val});
    context->saved_data["sizes"] = std::vector{kernels, inp.sym_size(-2), inp.sym_size(-1)};
    return result;
  }

  static core::variable_list backward(core::AutogradContext* context,
                                      const core::variable_list& grads) {
    const core::variable_list psi = context->get_saved_variables();
    const std::vector<SymInt> sizes = context->saved_data["sizes"].toSymIntVector();
    return core::leading_gradients(
        raw_contract<kTransposes>,
        {core::call<raw_contract<!kTransposes>>(grads[0], psi[0], psi[1], psi[2], psi[3], psi[4],
                                                sizes[0], sizes[1], sizes[2])});
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  const std::string signature =
      "(Tensor inp, Tensor roff_idx, Tensor ker_idx, Tensor row_idx, Tensor col_idx, Tensor val, "
      "SymInt K, SymInt Ho, SymInt Wo) -> Tensor";
  core::define<raw_contract<false>, RawContract<false>>(library, "disco_contract" + signature);
  core::define<raw_contract<true>, RawContract<true>>(library,
                                                      "disco_contract_transpose" + signature);
}

}  // namespace
}  // namespace offgrid::sphere

namespace offgrid::ops {

at::Tensor disco_contract(const at::Tensor& inp, const at::Tensor& roff_idx,
                          const at::Tensor& ker_idx, const at::Tensor& row_idx,
                          const at::Tensor& col_idx, const at::Tensor& val, int64_t K, int64_t Ho,
                          int64_t Wo) {
  return core::call<sphere::raw_contract<false>>(inp, roff_idx, ker_idx, row_idx, col_idx, val, K,
                                                 Ho, Wo);
}

at::Tensor disco_contract_transpose(const at::Tensor& inp, const at::Tensor& roff_idx,
                                    const at::Tensor& ker_idx, const at::Tensor& row_idx,
                                    const at::Tensor& col_idx, const at::Tensor& val, int64_t K,
                                    int64_t Ho, int64_t Wo) {
  return core::call<sphere::raw_contract<true>>(inp, roff_idx, ker_idx, row_idx, col_idx, val, K,
                                                Ho, Wo);
}

}  // namespace offgrid::ops
