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

void check_part(std::string_view op, std::string_view name, const Tensor& part, int64_t length,
                const Tensor& values) {
  if (part.defined()) {
    core::check_index(op, name, part);
    core::check_same_device(op, name, part, "src", values);
    TORCH_CHECK(part.dim() == 1 && part.size(0) == length, op, ": ", name, " must have shape [",
                length, "], but has shape ", part.sizes());
  }
}

Grouping unpack(Grouping grouping, const Tensor& values, const PackedGrouping& packed) {
  const std::string_view op = grouping.op;
  core::check_not_negative(op, "size", std::min(grouping.rows, grouping.groups));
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
  check_part(op, "index", grouping.index, grouping.rows, values);
  check_part(op, "indptr", grouping.indptr, grouping.groups + 1, values);
  check_part(op, "order", grouping.order, grouping.rows, values);
  return grouping;
}

at::DimVector resized(const Tensor& values, int64_t dim, int64_t size) {
  at::DimVector sizes(values.sizes());
  sizes[dim] = size;
  return sizes;
}

void check_flat_index(std::string_view op, const Tensor& index, int64_t size) {
  core::check_index(op, "index", index);
  core::check_one_dimensional(op, "index", index);
  core::check_not_negative(op, "size", size);
}

std::tuple<Tensor, Tensor> sort_index(const Tensor& index, int64_t size, std::string_view op) {
  check_flat_index(op, index, size);
  TORCH_CHECK(index.numel() <= kMaxPositions && size <= kMaxPositions, op, ": at most ",
              kMaxPositions, " rows and groups can be sorted, but there are ", index.numel(),
              " and ", size);
  core::Launch launch(op, index.device());
  const Tensor keys = index.contiguous();
  Tensor indptr = core::allocate({size + 1}, at::kLong, index.device());
  Tensor order = core::allocate({index.numel()}, at::kInt, index.device());
  launch(SortParams{.index = core::index_view(keys),
                    .rows = index.numel(),
                    .groups = size,
                    .indptr = static_cast<int64_t*>(core::output_data(indptr)),
                    .order = static_cast<uint32_t*>(core::output_data(order))});
  return {std::move(indptr), std::move(order)};
}

Tensor count_sorted(const Tensor& index, int64_t size, at::ScalarType dtype, std::string_view op) {
  check_flat_index(op, index, size);
  core::check_integer(op, "dtype", dtype);
  core::check_fits(op, "the index's length", index.numel(), dtype);
  core::Launch launch(op, index.device());
  const Tensor keys = index.contiguous();
  const Tensor indptr =
      core::allocate({size + 1}, dtype == at::kLong ? at::kLong : at::kInt, index.device());
  launch(IndptrParams{.index = core::index_view(keys),
                      .rows = index.numel(),
                      .groups = size,
                      .indptr_is_int64 = dtype == at::kLong,
                      .indptr = core::output_data(indptr)});
  return indptr.scalar_type() == dtype ? indptr : indptr.to(dtype);
}

Tensor join(const Tensor& values, int64_t step, bool offsets, bool sorted, std::string_view op) {
  core::check_index(op, "values", values);
  core::check_not_negative(op, "step", step);
  TORCH_CHECK(values.dim() == 2, op, ": values must be 2-D, but has shape ", values.sizes());
  core::Launch launch(op, values.device());
  const Tensor batches = values.contiguous();
  Tensor joined = core::allocate({values.numel()}, at::kLong, values.device());
  launch(JoinParams{.values = core::index_view(batches),
                    .batches = values.size(0),
                    .length = values.size(1),
                    .step = step,
                    .offsets = offsets,
                    .sorted = sorted,
                    .out = static_cast<int64_t*>(core::output_data(joined))});
  return joined;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<sort_index>(library,
                           "_sort_index(Tensor index, int size, str op) -> (Tensor, Tensor)");
  core::define<count_sorted>(
      library, "_count_sorted(Tensor index, int size, ScalarType dtype, str op) -> Tensor");
  core::define<join>(
      library,
      "_join_batches(Tensor values, int step, bool offsets, bool sorted, str op) -> Tensor");
}

}  // namespace

PackedGrouping Grouping::pack() const {
  return {core::if_defined(index), core::if_defined(indptr), core::if_defined(order)};
}

Grouping Grouping::of_rows(std::string_view op, const Tensor& values, const PackedGrouping& packed,
                           int64_t dim, int64_t groups) {
  dim = core::checked_dim(op, dim, values);
  return unpack({.op = op, .dim = dim, .rows = values.size(dim), .groups = groups}, values, packed);
}

Grouping Grouping::of_groups(std::string_view op, const Tensor& values,
                             const PackedGrouping& packed, int64_t dim, int64_t rows) {
  dim = core::checked_dim(op, dim, values);
  return unpack({.op = op, .dim = dim, .rows = rows, .groups = values.size(dim)}, values, packed);
}

at::DimVector Grouping::row_sizes(const Tensor& values) const { return resized(values, dim, rows); }

at::DimVector Grouping::group_sizes(const Tensor& values) const {
  return resized(values, dim, groups);
}

int64_t Grouping::width(const Tensor& values) const {
  return c10::multiply_integers(values.sizes().slice(dim + 1));
}

Segments Grouping::segments(const Tensor& values, at::TensorList operands) const {
  TORCH_CHECK(width(values) <= kMaxWidth, op, ": a row may have at most ", kMaxWidth,
              " elements, but the axes after dim have ", width(values));
  return {.index = core::index_view(index),
          .indptr = core::index_view(indptr),
          .order = static_cast<const uint32_t*>(core::input_data(order)),
          .slices = c10::multiply_integers(values.sizes().slice(0, dim)),
          .rows = rows,
          .groups = groups,
          .width = width(values),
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
                    .rows = sizes[2].toInt(),
                    .groups = sizes[3].toInt(),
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

Tensor indptr_of_sorted(std::string_view op, const Tensor& index, int64_t groups,
                        at::ScalarType dtype) {
  return core::below<count_sorted>(index, groups, dtype, op);
}

Tensor join_batches(std::string_view op, const Tensor& values, int64_t step, bool offsets,
                    bool sorted) {
  return core::below<join>(values, step, offsets, sorted, op);
}

int64_t count_groups(std::string_view op, const Tensor& index, std::optional<int64_t> size) {
  if (size.has_value()) {
    core::check_not_negative(op, "dim_size", *size);
    TORCH_CHECK(*size > 0 || index.numel() == 0, op,
                ": every index is out of range, since there are 0 groups");
    return *size;
  }
  const int64_t largest = core::read_largest(op, index, "dim_size");
  TORCH_CHECK(largest >= 0 || index.numel() == 0, op, ": index ", largest,
              " is out of range: it must not be negative");
  return largest + 1;
}

}  // namespace offgrid::segment
