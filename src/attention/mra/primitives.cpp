// MRA's five primitives. The four linear ones are each other's derivatives.
#include <algorithm>
#include <limits>
#include <string_view>
#include <tuple>

#include <ATen/TensorOperators.h>

#include "offgrid/ops/mra.h"

#include "attention/mra/kernels.h"
#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "core/precision.h"
#include "segment/grouping.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;

// One call's checked indices. `values` is its first operand.
class Call {
 public:
  Call(std::string_view op, std::string_view name, const Tensor& values, const Tensor& indices)
      : op_(op), name_(name), values_(values) {
    core::check_floating(op, name, values);
    core::check_index(op, "indices", indices);
    core::check_shape(op, "indices", indices, {-1, -1}, "[N, P]");
    core::check_same_device(op, "indices", indices, name, values);
    indices_ = core::dense(indices);
  }

  [[nodiscard]] SymInt matrices() const { return indices_.sym_size(0); }
  [[nodiscard]] SymInt count() const { return indices_.sym_size(1); }

  void check_values(core::SizesRef sizes, std::string_view shape) const {
    core::check_shape(op_, name_, values_, sizes, shape);
  }
  void check_sparse() const { check_values({matrices(), count(), kTile, kTile}, "[N, P, 32, 32]"); }

  void check_dense_b(const Tensor& dense_b, const SymInt& features) const {
    core::check_shape(op_, "dense_B", dense_b, {matrices(), -1, features, kTile}, "[N, nB, D, 32]");
    core::check_like(op_, "dense_B", dense_b, dense_b.sym_sizes(), name_, values_);
  }

  void set_blocks(const SymInt& row_blocks, const SymInt& column_blocks) {
    if (values_.is_meta()) {
      return;
    }
    const int64_t rows = core::fixed(row_blocks);
    const int64_t columns = core::fixed(column_blocks);
    constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
    TORCH_CHECK(kernel::in_range(rows, kMost) && kernel::in_range(columns, kMost), op_,
                ": the numbers of blocks must lie in [0, 2^31), but are ", rows, " and ", columns);
    TORCH_CHECK(rows * columns > 0 || indices_.numel() == 0, op_,
                ": every index is out of range, since there are ", rows, " x ", columns, " blocks");
    rows_ = rows;
    columns_ = columns;
  }

  [[nodiscard]] Tensor run(Primitive primitive, core::SizesRef sizes, const Tensor& dense_b = {},
                           const Tensor& spread = {}) const {
    core::Launch launch(op_, values_.device());
    Tensor result = core::allocate(sizes, values_.scalar_type(), values_.device());
    if (result.is_meta()) {
      return result;
    }
    Entries entries{.matrices = indices_.size(0),
                    .count = indices_.size(1),
                    .rows = rows_,
                    .columns = columns_,
                    .indices = core::index_view(indices_)};
    segment::Grouping by_row{.op = op_, .rows = indices_.numel(), .groups = matrices() * rows_};
    if (needs_order(primitive)) {
      by_row.index = core::allocate({by_row.rows}, at::kLong, values_.device());
      launch(EntryRowsParams{.entries = entries, .keys = core::output_as<int64_t>(by_row.index)});
      by_row = segment::with_indptr(by_row);
      entries.row_starts = core::output_as<int64_t>(by_row.indptr);
      entries.order = core::output_as<int32_t>(by_row.order);
    }
    const Tensor first = aligned(values_);
    const Tensor second = aligned(dense_b);
    launch(PrimitiveParams{.primitive = primitive,
                           .arithmetic = core::arithmetic_for(values_.scalar_type()),
                           .entries = entries,
                           .features = second.defined() ? second.size(2) : 0,
                           .a = core::input_data(first),
                           .b = core::input_data(second),
                           .result = core::output_data(result),
                           .scattered = core::output_data(spread)});
    return result;
  }

 private:
  static Tensor aligned(const Tensor& tensor) {
    const Tensor values = core::dense(tensor);
    return core::vector_aligned(values) ? values : values.clone();
  }

  // On CUDA, each of a few rows finds its entries sooner by reading all indices than by a sort.
  [[nodiscard]] bool needs_order(Primitive primitive) const {
    constexpr int64_t kMaxScannedRows = 256;
    const bool sums_rows = primitive == Primitive::kToDense || primitive == Primitive::kReduceSum;
    return values_.is_cpu() || (sums_rows && rows_ > kMaxScannedRows);
  }

  std::string_view op_;
  std::string_view name_;
  Tensor values_;
  Tensor indices_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

Tensor to_sparse(const Tensor& dense_a, const Tensor& dense_b, const Tensor& indices) {
  Call call("mra_mm_to_sparse", "dense_A", dense_a, indices);
  call.check_values({call.matrices(), -1, -1, kTile}, "[N, nA, D, 32]");
  call.check_dense_b(dense_b, dense_a.sym_size(2));
  call.set_blocks(dense_a.sym_size(1), dense_b.sym_size(1));
  return call.run(Primitive::kToSparse, {call.matrices(), call.count(), kTile, kTile}, dense_b);
}

Tensor to_dense(const Tensor& sparse_a, const Tensor& indices, const Tensor& dense_b, SymInt rows) {
  Call call("mra_sparse_dense_mm", "sparse_A", sparse_a, indices);
  call.check_sparse();
  call.check_dense_b(dense_b, -1);
  call.set_blocks(rows, dense_b.sym_size(1));
  return call.run(Primitive::kToDense, {call.matrices(), rows, dense_b.sym_size(2), kTile},
                  dense_b);
}

Tensor sum_rows(const Tensor& sparse_a, const Tensor& indices, SymInt rows, SymInt columns) {
  Call call("mra_reduce_sum", "sparse_A", sparse_a, indices);
  call.check_sparse();
  call.set_blocks(rows, columns);
  return call.run(Primitive::kReduceSum, {call.matrices(), rows, kTile});
}

Tensor spread_rows(const Tensor& dense_a, const Tensor& indices, SymInt columns) {
  Call call("mra_scatter", "dense_A", dense_a, indices);
  call.check_values({call.matrices(), -1, kTile}, "[N, nA, 32]");
  call.set_blocks(dense_a.sym_size(1), columns);
  return call.run(Primitive::kScatter, {call.matrices(), call.count(), kTile, kTile});
}

std::tuple<Tensor, Tensor> row_maxima(const Tensor& index_vals, const Tensor& indices, SymInt rows,
                                      SymInt columns) {
  Call call("mra_index_max", "index_vals", index_vals, indices);
  call.check_values({call.matrices(), kTile, call.count()}, "[N, 32, P]");
  call.set_blocks(rows, columns);
  const Tensor spread =
      core::allocate(index_vals.sym_sizes(), index_vals.scalar_type(), index_vals.device());
  return {call.run(Primitive::kIndexMax, {call.matrices(), rows * kTile}, {}, spread), spread};
}

// The gradient of side B: the product with both sides swapped.
Tensor to_dense_b(const Tensor& sparse, const Tensor& indices, const Tensor& dense_a,
                  const SymInt& columns) {
  const Tensor flat = indices.to(at::kLong);
  const SymInt divisor = columns.max(1);
  return core::call<to_dense>(sparse.mT(),
                              flat.div(divisor, "floor").add_(flat % divisor, dense_a.sym_size(1)),
                              dense_a, columns);
}

struct ToSparse : core::Function<ToSparse> {
  static Tensor forward(AutogradContext* context, const Tensor& dense_a, const Tensor& dense_b,
                        const Tensor& indices) {
    context->save_for_backward({dense_a, dense_b, indices});
    return core::below<to_sparse>(dense_a, dense_b, indices);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {context->needs_input_grad(0)
                ? core::call<to_dense>(grads[0], saved[2], saved[1], saved[0].sym_size(1))
                : Tensor(),
            context->needs_input_grad(1)
                ? to_dense_b(grads[0], saved[2], saved[0], saved[1].sym_size(1))
                : Tensor(),
            Tensor()};
  }
};

struct ToDense : core::Function<ToDense> {
  static Tensor forward(AutogradContext* context, const Tensor& sparse_a, const Tensor& indices,
                        const Tensor& dense_b, SymInt rows) {
    context->save_for_backward({sparse_a, indices, dense_b});
    return core::below<to_dense>(sparse_a, indices, dense_b, rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {context->needs_input_grad(0) ? core::call<to_sparse>(grads[0], saved[2], saved[1])
                                         : Tensor(),
            Tensor(),
            context->needs_input_grad(2)
                ? to_dense_b(saved[0], saved[1], grads[0], saved[2].sym_size(1))
                : Tensor(),
            Tensor()};
  }
};

struct SumRows : core::Function<SumRows> {
  static Tensor forward(AutogradContext* context, const Tensor& sparse_a, const Tensor& indices,
                        SymInt rows, SymInt columns) {
    context->save_for_backward({indices});
    context->saved_data["columns"] = columns;
    return core::below<sum_rows>(sparse_a, indices, rows, columns);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return core::leading_gradients(
        sum_rows, {core::call<spread_rows>(grads[0], context->get_saved_variables()[0],
                                           context->saved_data["columns"].toSymInt())});
  }
};

struct SpreadRows : core::Function<SpreadRows> {
  static Tensor forward(AutogradContext* context, const Tensor& dense_a, const Tensor& indices,
                        SymInt columns) {
    Tensor result = core::below<spread_rows>(dense_a, indices, columns);
    context->save_for_backward({indices});
    context->saved_data["rows"] = dense_a.sym_size(1);
    context->saved_data["columns"] = columns;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return core::leading_gradients(
        spread_rows, {core::call<sum_rows>(grads[0], context->get_saved_variables()[0],
                                           context->saved_data["rows"].toSymInt(),
                                           context->saved_data["columns"].toSymInt())});
  }
};

std::tuple<Tensor, Tensor> constant_row_maxima(const Tensor& index_vals, const Tensor& indices,
                                               SymInt rows, SymInt columns) {
  return core::below<row_maxima>(index_vals, indices, rows, columns);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<to_sparse, ToSparse>(
      library, "mra_mm_to_sparse(Tensor dense_A, Tensor dense_B, Tensor indices) -> Tensor");
  core::define<to_dense, ToDense>(library,
                                  "mra_sparse_dense_mm(Tensor sparse_A, Tensor indices, "
                                  "Tensor dense_B, SymInt A_num_block) -> Tensor");
  core::define<sum_rows, SumRows>(library,
                                  "mra_reduce_sum(Tensor sparse_A, Tensor indices, "
                                  "SymInt A_num_block, SymInt B_num_block) -> Tensor");
  core::define<spread_rows, SpreadRows>(
      library, "mra_scatter(Tensor dense_A, Tensor indices, SymInt B_num_block) -> Tensor");
  const std::string maxima =
      "(Tensor index_vals, Tensor indices, SymInt A_num_block, SymInt B_num_block) -> (Tensor, "
      "Tensor)";
  core::define<row_maxima>(library, "_mra_index_max" + maxima);
  core::define_composite(library, "mra_index_max" + maxima, constant_row_maxima);
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops::mra {

using at::Tensor;

Tensor mm_to_sparse(const Tensor& dense_a, const Tensor& dense_b, const Tensor& indices) {
  return core::call<attention::to_sparse>(dense_a, dense_b, indices);
}

Tensor sparse_dense_mm(const Tensor& sparse_a, const Tensor& indices, const Tensor& dense_b,
                       int64_t a_num_block) {
  return core::call<attention::to_dense>(sparse_a, indices, dense_b, a_num_block);
}

Tensor reduce_sum(const Tensor& sparse_a, const Tensor& indices, int64_t a_num_block,
                  int64_t b_num_block) {
  return core::call<attention::sum_rows>(sparse_a, indices, a_num_block, b_num_block);
}

Tensor scatter(const Tensor& dense_a, const Tensor& indices, int64_t b_num_block) {
  return core::call<attention::spread_rows>(dense_a, indices, b_num_block);
}

std::tuple<Tensor, Tensor> index_max(const Tensor& index_vals, const Tensor& indices,
                                     int64_t a_num_block, int64_t b_num_block) {
  return attention::constant_row_maxima(index_vals, indices, a_num_block, b_num_block);
}

}  // namespace offgrid::ops::mra
