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
  return (tensor.element_size() < 4 ? tensor.to(at::kInt) : tensor).contiguous();
}

struct Expansion {
  std::string_view op;
  std::string_view values_name;
  bool ranks;
};

Tensor expand(const Expansion& expansion, const Tensor& indptr, std::optional<at::ScalarType> dtype,
              const Tensor& per_group, std::optional<int64_t> output_size) {
  const std::string_view op = expansion.op;
  const Tensor offsets = as_index(op, "indptr", indptr);
  TORCH_CHECK(offsets.numel() > 0, op, ": indptr must have at least one entry, but is empty");
  const int64_t groups = offsets.numel() - 1;

  Tensor values;
  if (per_group.defined()) {
    values = as_index(op, expansion.values_name, per_group);
    core::check_same_device(op, expansion.values_name, values, "indptr", indptr);
    TORCH_CHECK(values.numel() == groups, op, ": ", expansion.values_name, " must have ", groups,
                " entries, one for each group of indptr, but has ", values.numel());
  }
  const at::ScalarType type = dtype.value_or((values.defined() ? per_group : indptr).scalar_type());
  core::check_integer(op, "dtype", type);
  if (!values.defined() && !expansion.ranks && groups > 0) {
    core::check_fits(op, "the last group's number", groups - 1, type);
  }
  const int64_t rows = output_size.has_value()
                           ? *output_size
                           : core::read_largest(op, offsets.select(0, -1), "output_size");
  core::check_not_negative(op, output_size.has_value() ? "output_size" : "the last offset", rows);

  core::Launch launch(op, indptr.device());
  Tensor out = core::allocate({rows}, type, indptr.device());
  launch(ExpandParams{.segments = {.indptr = core::index_view(offsets),
                                   .rows = rows,
                                   .groups = groups,
                                   .covers_rows = true},
                      .element_bytes = out.element_size(),
                      .values = core::index_view(values),
                      .ranks = expansion.ranks,
                      .out = core::output_data(out)});
  return out;
}

Tensor expand_groups(const Tensor& indptr, std::optional<at::ScalarType> dtype,
                     const OptionalTensor& node_ids, std::optional<int64_t> output_size) {
  return expand({.op = "expand_indptr", .values_name = "node_ids", .ranks = false}, indptr, dtype,
                node_ids.value_or(Tensor()), output_size);
}

Tensor expand_ranks(const Tensor& indptr, std::optional<at::ScalarType> dtype,
                    const OptionalTensor& offset, std::optional<int64_t> output_size) {
  return expand({.op = "indptr_edge_ids", .values_name = "offset", .ranks = true}, indptr, dtype,
                offset.value_or(Tensor()), output_size);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<expand_groups>(library,
                              "expand_indptr(Tensor indptr, ScalarType? dtype=None, "
                              "Tensor? node_ids=None, int? output_size=None) -> Tensor");
  core::define<expand_ranks>(library,
                             "indptr_edge_ids(Tensor indptr, ScalarType? dtype=None, "
                             "Tensor? offset=None, int? output_size=None) -> Tensor");
  core::define_composite(
      library, "index_to_indptr(Tensor index, int size, ScalarType? dtype=None) -> Tensor",
      ops::index_to_indptr);
}

}  // namespace
}  // namespace offgrid::segment

namespace offgrid::ops {

at::Tensor expand_indptr(const at::Tensor& indptr, std::optional<at::ScalarType> dtype,
                         const std::optional<at::Tensor>& node_ids,
                         std::optional<int64_t> output_size) {
  return core::below<segment::expand_groups>(indptr, dtype, node_ids, output_size);
}

at::Tensor indptr_edge_ids(const at::Tensor& indptr, std::optional<at::ScalarType> dtype,
                           const std::optional<at::Tensor>& offset,
                           std::optional<int64_t> output_size) {
  return core::below<segment::expand_ranks>(indptr, dtype, offset, output_size);
}

at::Tensor index_to_indptr(const at::Tensor& index, int64_t size,
                           std::optional<at::ScalarType> dtype) {
  constexpr std::string_view kOp = "index_to_indptr";
  return segment::indptr_of_sorted(kOp, segment::as_index(kOp, "index", index), size,
                                   dtype.value_or(index.scalar_type()));
}

}  // namespace offgrid::ops
