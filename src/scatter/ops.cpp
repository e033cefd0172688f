// The public scatter and segment functions.
#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

#include "scatter/calls.h"

namespace offgrid::ops {
namespace {

using at::Tensor;
using offgrid::scatter::checked_reduce;
using offgrid::scatter::coo;
using offgrid::scatter::csr;
using offgrid::scatter::unsorted;
using Out = const std::optional<Tensor>&;
using Size = std::optional<int64_t>;
using Pair = std::tuple<Tensor, Tensor>;
namespace calls = offgrid::scatter;

}  // namespace

Tensor scatter_sum(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size) {
  return calls::reduce(unsorted("scatter_sum", src, index, dim, out, dim_size), "sum");
}

Tensor scatter_add(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size) {
  return calls::reduce(unsorted("scatter_add", src, index, dim, out, dim_size), "sum");
}

Tensor scatter_mean(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size) {
  return calls::reduce(unsorted("scatter_mean", src, index, dim, out, dim_size), "mean");
}

Tensor scatter_mul(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size) {
  return calls::reduce(unsorted("scatter_mul", src, index, dim, out, dim_size), "mul");
}

Tensor scatter_div(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size) {
  return calls::reduce(unsorted("scatter_div", src, index, dim, out, dim_size), "div");
}

Pair scatter_min(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size,
                 const ReduceOptions& options) {
  return calls::reduce_with_arg(unsorted("scatter_min", src, index, dim, out, dim_size), "min",
                                options);
}

Pair scatter_max(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size,
                 const ReduceOptions& options) {
  return calls::reduce_with_arg(unsorted("scatter_max", src, index, dim, out, dim_size), "max",
                                options);
}

Tensor scatter(const Tensor& src, const Groups& index, int64_t dim, Out out, Size dim_size,
               std::string_view reduce, const ReduceOptions& options) {
  return calls::reduce(unsorted("scatter", src, index, dim, out, dim_size),
                       checked_reduce("scatter", reduce), options);
}

void check_reduce(std::string_view caller, std::string_view reduce) {
  checked_reduce(caller, reduce);
}

Tensor gather_groups(const Tensor& src, const Groups& index, int64_t dim) {
  // A forgotten `dim` shows up as an index out of range, which a kernel may report much later.
  const bool has_other_axes = dim == -1 && src.dim() > 1;
  return calls::gather(
      unsorted(has_other_axes ? "gather_groups with dim = -1, the last axis" : "gather_groups", src,
               index, dim, {}, {}));
}

Tensor index_backward(const Tensor& grad, const Groups& index, const Tensor& arg, int64_t dim) {
  return calls::gather(unsorted("index_backward", grad, index, dim, {}, {}), arg);
}

Tensor scatter_softmax(const Tensor& src, const Groups& index, int64_t dim, Size dim_size) {
  return calls::normalize(unsorted("scatter_softmax", src, index, dim, {}, dim_size), "softmax");
}

Tensor scatter_log_softmax(const Tensor& src, const Groups& index, int64_t dim, Size dim_size) {
  return calls::normalize(unsorted("scatter_log_softmax", src, index, dim, {}, dim_size),
                          "log_softmax");
}

Tensor scatter_logsumexp(const Tensor& src, const Groups& index, int64_t dim, Out out,
                         Size dim_size, const ReduceOptions& options) {
  return calls::reduce(unsorted("scatter_logsumexp", src, index, dim, out, dim_size), "logsumexp",
                       options);
}

Tensor scatter_std(const Tensor& src, const Groups& index, int64_t dim, Size dim_size,
                   bool unbiased) {
  return calls::reduce(unsorted("scatter_std", src, index, dim, {}, dim_size),
                       unbiased ? "std" : "biased_std");
}

Tensor segment_sum_coo(const Tensor& src, const Groups& index, Out out, Size dim_size) {
  return calls::reduce(coo("segment_sum_coo", src, index, out, dim_size), "sum");
}

Tensor segment_mean_coo(const Tensor& src, const Groups& index, Out out, Size dim_size) {
  return calls::reduce(coo("segment_mean_coo", src, index, out, dim_size), "mean");
}

Pair segment_min_coo(const Tensor& src, const Groups& index, Out out, Size dim_size,
                     const ReduceOptions& options) {
  return calls::reduce_with_arg(coo("segment_min_coo", src, index, out, dim_size), "min", options);
}

Pair segment_max_coo(const Tensor& src, const Groups& index, Out out, Size dim_size,
                     const ReduceOptions& options) {
  return calls::reduce_with_arg(coo("segment_max_coo", src, index, out, dim_size), "max", options);
}

Tensor segment_coo(const Tensor& src, const Groups& index, Out out, Size dim_size,
                   std::string_view reduce, const ReduceOptions& options) {
  return calls::reduce(coo("segment_coo", src, index, out, dim_size),
                       checked_reduce("segment_coo", reduce), options);
}

Tensor segment_sum_csr(const Tensor& src, const Tensor& indptr, Out out) {
  return calls::reduce(csr("segment_sum_csr", src, indptr, out), "sum");
}

Tensor segment_mean_csr(const Tensor& src, const Tensor& indptr, Out out) {
  return calls::reduce(csr("segment_mean_csr", src, indptr, out), "mean");
}

Pair segment_min_csr(const Tensor& src, const Tensor& indptr, Out out,
                     const ReduceOptions& options) {
  return calls::reduce_with_arg(csr("segment_min_csr", src, indptr, out), "min", options);
}

Pair segment_max_csr(const Tensor& src, const Tensor& indptr, Out out,
                     const ReduceOptions& options) {
  return calls::reduce_with_arg(csr("segment_max_csr", src, indptr, out), "max", options);
}

Tensor segment_csr(const Tensor& src, const Tensor& indptr, Out out, std::string_view reduce,
                   const ReduceOptions& options) {
  return calls::reduce(csr("segment_csr", src, indptr, out), checked_reduce("segment_csr", reduce),
                       options);
}

Tensor gather_coo(const Tensor& src, const Groups& index, Out out) {
  return calls::gather(coo("gather_coo", src, index, out, {}));
}

Tensor gather_csr(const Tensor& src, const Tensor& indptr, Out out, Size output_size) {
  return calls::gather(csr("gather_csr", src, indptr, out, output_size));
}

}  // namespace offgrid::ops
