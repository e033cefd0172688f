#include "segment/grouping.h"

#include <tuple>
#include <utility>

#include <c10/util/accumulate.h>

#include "core/checks.h"
#include "core/faults.h"
#include "core/launch.h"
#include "core/op.h"
#include "segment/kernels.h"

namespace offgrid::segment {
namespace {

using at::Tensor;

void check_part(std::string_view op, std::string_view name, const Tensor& part,
                const SymInt& length, const Tensor& values) {
  if (part.defined()) {
    core::check_index(op, name, part);
    core::check_same_device(op, name, part, "src", values);
    TORCH_CHECK(part.dim() == 1 && core::agree(part.sym_size(0), length), op, ": ", name,
                " must have shape [", length, "], but has shape ", part.sym_sizes());
  }
}

void check_some_group(std::string_view op, const SymInt& rows, const SymInt& groups) {
  TORCH_CHECK(!core::known_above(rows, 0) || !core::known_equal(groups, 0), op,
              ": every index is out of range, since there are 0 groups");
}

Grouping unpack(Grouping grouping, const Tensor& values, const PackedGrouping& packed) {
  const std::string_view op = grouping.op;
  core::check_not_negative(op, "size", grouping.rows);
  core::check_not_negative(op, "size", grouping.groups);
  TORCH_CHECK(packed.size() == 3, op, ": grouping must be (index, indptr, order), but has ",
              packed.size(), " entries");
  grouping.index = core::dense(packed.get(0));
  grouping.indptr = core::dense(packed.get(1));
  grouping.order = core::dense(packed.get(2));
  TORCH_CHECK(grouping.index.defined() || grouping.indptr.defined(), op,
              ": grouping needs an index or an indptr");
  TORCH_CHECK(!grouping.order.defined() ||
                  (grouping.indptr.defined() && grouping.order.scalar_type() == at::kInt),
              op, ": order must be int32, and come with an indptr");
  if (grouping.index.defined()) {
    check_some_group(op, grouping.rows, grouping.groups);
  }
  check_part(op, "index", grouping.index, grouping.rows, values);
  check_part(op, "indptr", grouping.indptr, grouping.groups + 1, values);
  check_part(op, "order", grouping.order, grouping.rows, values);
  return grouping;
}

core::Sizes resized(const Tensor& values, int64_t dim, const SymInt& size) {
  core::Sizes sizes(values.sym_sizes());
  sizes[dim] = size;
  return sizes;
}

void check_flat_index(std::string_view op, const Tensor& index, const SymInt& size) {
  core::check_index(op, "index", index);
  core::check_one_dimensional(op, "index", index);
  core::check_not_negative(op, "size", size);
}

std::tuple<Tensor, Tensor> sort_index(const Tensor& index, SymInt size, std::string_view op) {
  check_flat_index(op, index, size);
  const SymInt rows = index.sym_numel();
  TORCH_CHECK(!core::known_above(rows, kMaxPositions) && !core::known_above(size, kMaxPositions),
              op, ": at most ", kMaxPositions, " rows and groups can be sorted, but there are ",
              rows, " and ", size);
  core::Launch launch(op, index.device());
  Tensor indptr = core::allocate({size + 1}, at::kLong, index.device());
  Tensor order = core::allocate({rows}, at::kInt, index.device());
  if (!index.is_meta()) {
    const Tensor keys = index.contiguous();
    launch(SortParams{.index = core::index_view(keys),
                      .rows = index.numel(),
                      .groups = core::fixed(size),
                      .indptr = static_cast<int64_t*>(core::output_data(indptr)),
                      .order = static_cast<uint32_t*>(core::output_data(order))});
  }
  return {std::move(indptr), std::move(order)};
}

Tensor count_sorted(const Tensor& index, SymInt size, int64_t number, std::string_view op) {
  const at::ScalarType dtype = core::numbered_dtype(number);
  check_flat_index(op, index, size);
  core::check_integer(op, "dtype", dtype);
  core::check_fits(op, "the index's length", index.sym_numel(), dtype);
  core::Launch launch(op, index.device());
  const Tensor indptr =
      core::allocate({size + 1}, dtype == at::kLong ? at::kLong : at::kInt, index.device());
  if (!index.is_meta()) {
    const Tensor keys = index.contiguous();
    launch(IndptrParams{.index = core::index_view(keys),
                        .rows = index.numel(),
                        .groups = core::fixed(size),
                        .indptr_is_int64 = dtype == at::kLong,
                        .indptr = core::output_data(indptr)});
  }
  return indptr.scalar_type() == dtype ? indptr : indptr.to(dtype);
}

Tensor join(const Tensor& values, SymInt step, bool offsets, bool sorted, std::string_view op) {
  core::check_index(op, "values", values);
  core::check_not_negative(op, "step", step);
  TORCH_CHECK(values.dim() == 2, op, ": values must be 2-D, but has shape ", values.sym_sizes());
  core::Launch launch(op, values.device());
  Tensor joined = core::allocate({values.sym_numel()}, at::kLong, values.device());
  if (!values.is_meta()) {
    const Tensor batches = values.contiguous();
    launch(JoinParams{.values = core::index_view(batches),
                      .batches = values.size(0),
                      .length = values.size(1),
                      .step = core::fixed(step),
                      .offsets = offsets,
                      .sorted = sorted,
                      .out = static_cast<int64_t*>(core::output_data(joined))});
  }
  return joined;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<sort_index>(library,
                           "_sort_index(Tensor index, SymInt size, str op) -> (Tensor, Tensor)");
  core::define<count_sorted>(
      library, "_count_sorted(Tensor index, SymInt size, int dtype, str op) -> Tensor");
  core::define<join>(
      library,
      "_join_batches(Tensor values, SymInt step, bool offsets, bool sorted, str op) -> Tensor");
}

}  // namespace

PackedGrouping Grouping::pack() const {
  return {core::if_defined(index), core::if_defined(indptr), core::if_defined(order)};
}

Grouping Grouping::of_rows(std::string_view op, const Tensor& values, const PackedGrouping& packed,
                           int64_t dim, const SymInt& groups) {
  dim = core::checked_dim(op, dim, values);
  return unpack({.op = op, .dim = dim, .rows = values.sym_size(dim), .groups = groups}, values,
                packed);
}

Grouping Grouping::of_groups(std::string_view op, const Tensor& values,
                             const PackedGrouping& packed, int64_t dim, const SymInt& rows) {
  dim = core::checked_dim(op, dim, values);
  return unpack({.op = op, .dim = dim, .rows = rows, .groups = values.sym_size(dim)}, values,
                packed);
}

core::Sizes Grouping::row_sizes(const Tensor& values) const { return resized(values, dim, rows); }

core::Sizes Grouping::group_sizes(const Tensor& values) const {
  return resized(values, dim, groups);
}

SymInt Grouping::width(const Tensor& values) const {
  return c10::multiply_integers(values.sym_sizes().slice(dim + 1));
}

Segments Grouping::segments(const Tensor& values, at::TensorList operands) const {
  const int64_t row_width = core::fixed(width(values));
  TORCH_CHECK(row_width <= kMaxWidth, op, ": a row may have at most ", kMaxWidth,
              " elements, but the axes after dim have ", row_width);
  return {.index = core::index_view(index),
          .indptr = core::index_view(indptr),
          .order = static_cast<const uint32_t*>(core::input_data(order)),
          .slices = c10::multiply_integers(values.sizes().slice(0, dim)),
          .rows = core::fixed(rows),
          .groups = core::fixed(groups),
          .width = row_width,
          .aligned = core::vector_aligned(operands)};
}

void Grouping::save(core::AutogradContext* context, std::vector<Tensor> tensors) const {
  tensors.insert(tensors.end(), {index, indptr, order});
  context->save_for_backward(std::move(tensors));
  context->saved_data["grouping"] = std::tuple(op, dim, rows, groups);
}

std::pair<Grouping, std::vector<Tensor>> Grouping::restore(core::AutogradContext* context) {
  std::vector<Tensor> tensors = context->get_saved_variables();
  const auto& sizes = context->saved_data["grouping"].toTupleRef().elements();
  const size_t own = tensors.size() - 3;
  Grouping grouping{.op = core::lasting_name(sizes[0].toStringView()),
                    .dim = sizes[1].toInt(),
                    .rows = sizes[2].toSymInt(),
                    .groups = sizes[3].toSymInt(),
                    .index = tensors[own],
                    .indptr = tensors[own + 1],
                    .order = tensors[own + 2]};
  tensors.resize(own);
  return {std::move(grouping), std::move(tensors)};
}

Grouping with_indptr(Grouping grouping) {
  if (!grouping.indptr.defined()) {
    std::tie(grouping.indptr, grouping.order) =
        core::below<sort_index>(grouping.index, grouping.groups, grouping.op);
  }
  return grouping;
}

bool is_sorted(const Tensor& index) {
  return index.numel() < 2 ||
         (!index.is_meta() && index.slice(0, 1).ge(index.slice(0, 0, -1)).all().item<bool>());
}

Tensor indptr_of_sorted(std::string_view op, const Tensor& index, const SymInt& groups,
                        at::ScalarType dtype) {
  return core::below<count_sorted>(index, groups, core::dtype_number(dtype), op);
}

Tensor join_batches(std::string_view op, const Tensor& values, const SymInt& step, bool offsets,
                    bool sorted) {
  return core::below<join>(values, step, offsets, sorted, op);
}

SymInt count_groups(std::string_view op, const Tensor& index, const core::OptionalSize& size) {
  if (size.has_value()) {
    core::check_not_negative(op, "dim_size", *size);
    check_some_group(op, index.sym_numel(), *size);
    return *size;
  }
  SymInt count = core::read_size(op, index, 1, "dim_size");
  TORCH_CHECK(!core::known_above(index.sym_numel(), 0) || !core::known_above(1, count), op,
              ": index ", count - 1, " is out of range: it must not be negative");
  return count;
}

}  // namespace offgrid::segment
