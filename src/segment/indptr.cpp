#include "offgrid/ops/indptr.h"

#include <string_view>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "segment/grouping.h"
#include "segment/kernels.h"

namespace offgrid::segment {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Kernels read int32 and int64.
Tensor as_index(std::string_view op, std::string_view name, const Tensor& tensor) {
  core::check_one_dimensional(op, name, tensor);
  core::check_integer(op, name, tensor.scalar_type());
  return core::dense(tensor.element_size() < 4 ? tensor.to(at::kInt) : tensor);
}

void check_has_entries(std::string_view op, const Tensor& indptr) {
  TORCH_CHECK(!core::known_equal(indptr.sym_numel(), 0), op,
              ": indptr must have at least one entry, but is empty");
}

std::string_view expansion_name(bool ranks) { return ranks ? "indptr_edge_ids" : "expand_indptr"; }

// Each row gets its group's value, which is by default the group's number. With `ranks` it gets
// that value, by default 0, plus its place in the group.
Tensor expand_rows(const Tensor& indptr, const OptionalTensor& per_group, SymInt rows,
                   int64_t number, bool ranks) {
  const at::ScalarType dtype = core::numbered_dtype(number);
  const std::string_view op = expansion_name(ranks);
  const std::string_view name = ranks ? "offset" : "node_ids";
  const Tensor offsets = as_index(op, "indptr", indptr);
  check_has_entries(op, indptr);
  const SymInt groups = offsets.sym_numel() - 1;
  Tensor values;
  if (per_group.has_value()) {
    values = as_index(op, name, *per_group);
    core::check_same_device(op, name, values, "indptr", indptr);
    TORCH_CHECK(core::agree(values.sym_numel(), groups), op, ": ", name, " must have ", groups,
                " entries, one for each group of indptr, but has ", values.sym_numel());
  }
  core::check_integer(op, "dtype", dtype);
  if (!values.defined() && !ranks && core::known_above(groups, 0)) {
    core::check_fits(op, "the last group's number", groups - 1, dtype);
  }

  core::Launch launch(op, indptr.device());
  Tensor out = core::allocate({rows}, dtype, indptr.device());
  if (!out.is_meta()) {
    launch(ExpandParams{.segments = {.indptr = core::index_view(offsets),
                                     .rows = out.numel(),
                                     .groups = core::fixed(groups),
                                     .covers_rows = true},
                        .element_bytes = out.element_size(),
                        .values = core::index_view(values),
                        .ranks = ranks,
                        .out = core::output_data(out)});
  }
  return out;
}

template <bool kRanks>
Tensor expand(const Tensor& indptr, std::optional<at::ScalarType> dtype,
              const OptionalTensor& per_group, core::OptionalSize output_size) {
  const std::string_view op = expansion_name(kRanks);
  core::check_one_dimensional(op, "indptr", indptr);
  core::check_integer(op, "indptr", indptr.scalar_type());
  check_has_entries(op, indptr);
  const SymInt rows = output_size.has_value()
                          ? *output_size
                          : core::read_size(op, indptr.select(0, -1), 0, "output_size");
  core::check_not_negative(op, output_size.has_value() ? "output_size" : "the last offset", rows);
  const OptionalTensor values = core::if_defined(per_group.value_or(Tensor()));
  return core::below<expand_rows>(
      indptr, values, rows,
      core::dtype_number(dtype.value_or(values.value_or(indptr).scalar_type())), kRanks);
}

Tensor compress(const Tensor& index, SymInt size, std::optional<at::ScalarType> dtype) {
  constexpr std::string_view kOp = "index_to_indptr";
  return indptr_of_sorted(kOp, as_index(kOp, "index", index), size,
                          dtype.value_or(index.scalar_type()));
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<expand_rows>(library,
                            "_expand_rows(Tensor indptr, Tensor? per_group, SymInt rows, "
                            "int dtype, bool ranks) -> Tensor");
  core::define_composite(library,
                         "expand_indptr(Tensor indptr, ScalarType? dtype=None, "
                         "Tensor? node_ids=None, SymInt? output_size=None) -> Tensor",
                         expand<false>);
  core::define_composite(library,
                         "indptr_edge_ids(Tensor indptr, ScalarType? dtype=None, "
                         "Tensor? offset=None, SymInt? output_size=None) -> Tensor",
                         expand<true>);
  core::define_composite(
      library, "index_to_indptr(Tensor index, SymInt size, ScalarType? dtype=None) -> Tensor",
      compress);
}

}  // namespace
}  // namespace offgrid::segment

namespace offgrid::ops {

at::Tensor expand_indptr(const at::Tensor& indptr, std::optional<at::ScalarType> dtype,
                         const std::optional<at::Tensor>& node_ids,
                         std::optional<int64_t> output_size) {
  return segment::expand<false>(indptr, dtype, node_ids, output_size);
}

at::Tensor indptr_edge_ids(const at::Tensor& indptr, std::optional<at::ScalarType> dtype,
                           const std::optional<at::Tensor>& offset,
                           std::optional<int64_t> output_size) {
  return segment::expand<true>(indptr, dtype, offset, output_size);
}

at::Tensor index_to_indptr(const at::Tensor& index, int64_t size,
                           std::optional<at::ScalarType> dtype) {
  return segment::compress(index, size, dtype);
}

}  // namespace offgrid::ops
