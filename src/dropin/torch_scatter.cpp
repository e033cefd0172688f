// Answers to the names and signatures of torch_scatter 2.1, so that a model that was saved with
// them runs on offgrid's kernels.
#include <optional>
#include <tuple>

#include <torch/library.h>

#if OFFGRID_CUDA
#include <cuda.h>
#endif

#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

namespace offgrid::dropin {
namespace {

using at::Tensor;
using Out = const std::optional<Tensor>&;
using Size = std::optional<int64_t>;

// Rest fills the arguments that only offgrid has.
template <auto kOp, class... Rest>
auto scatter(const Tensor& src, const Tensor& index, int64_t dim, Out out, Size dim_size) {
  return kOp(src, index, dim, out, dim_size, Rest{}...);
}

template <auto kOp, class... Rest>
auto segment_coo(const Tensor& src, const Tensor& index, Out out, Size dim_size) {
  return kOp(src, index, out, dim_size, Rest{}...);
}

// The CSR reductions, and both gathers.
template <auto kOp, class... Rest>
auto unsized(const Tensor& src, const Tensor& groups, Out out) {
  return kOp(src, groups, out, Rest{}...);
}

int64_t cuda_version() {
#if OFFGRID_CUDA
  return CUDA_VERSION;
#else
  return -1;
#endif
}

// As in torch_scatter, the schemas are inferred. TorchScript then assumes that any argument may be
// written, which `out` needs.
TORCH_LIBRARY(torch_scatter, library) {
  using ops::ReduceOptions;
  library.def("scatter_sum", &scatter<ops::scatter_sum>);
  library.def("scatter_mul", &scatter<ops::scatter_mul>);
  library.def("scatter_mean", &scatter<ops::scatter_mean>);
  library.def("scatter_min", &scatter<ops::scatter_min, ReduceOptions>);
  library.def("scatter_max", &scatter<ops::scatter_max, ReduceOptions>);
  library.def("segment_sum_coo", &segment_coo<ops::segment_sum_coo>);
  library.def("segment_mean_coo", &segment_coo<ops::segment_mean_coo>);
  library.def("segment_min_coo", &segment_coo<ops::segment_min_coo, ReduceOptions>);
  library.def("segment_max_coo", &segment_coo<ops::segment_max_coo, ReduceOptions>);
  library.def("segment_sum_csr", &unsized<ops::segment_sum_csr>);
  library.def("segment_mean_csr", &unsized<ops::segment_mean_csr>);
  library.def("segment_min_csr", &unsized<ops::segment_min_csr, ReduceOptions>);
  library.def("segment_max_csr", &unsized<ops::segment_max_csr, ReduceOptions>);
  library.def("gather_coo", &unsized<ops::gather_coo>);
  library.def("gather_csr", &unsized<ops::gather_csr, Size>);
  library.def("cuda_version", &cuda_version);
}

}  // namespace
}  // namespace offgrid::dropin
