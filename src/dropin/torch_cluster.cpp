// Answers to the names and signatures of torch_cluster 1.6's fps, knn and radius.
#include <optional>
#include <vector>

#include <ATen/ATen.h>
#include <torch/library.h>

#include "offgrid/ops/indptr.h"
#include "offgrid/ops/points.h"
#include "offgrid/ops/proximity.h"

namespace offgrid::dropin {
namespace {

using at::Tensor;
using Offsets = const std::optional<Tensor>&;

std::optional<Tensor> batch_of(Offsets ptr, const Tensor& points) {
  return ptr.has_value()
             ? std::optional(ops::expand_indptr(*ptr, at::kLong, std::nullopt, points.size(0)))
             : std::nullopt;
}

std::optional<int64_t> count_of(Offsets ptr) {
  return ptr.has_value() ? std::optional(ptr->numel() - 1) : std::nullopt;
}

Tensor cluster_fps(const Tensor& src, const Tensor& ptr, const Tensor& ratio, bool random_start) {
  const Tensor points = src.dim() == 1 ? src.unsqueeze(1) : src.flatten(1);
  TORCH_CHECK(points.size(1) <= 3,
              "torch_cluster::fps: offgrid samples points of up to 3 "
              "coordinates, but src has shape ",
              src.sizes());
  const Tensor sizes = ptr.diff();
  // In float32, as torch_cluster rounds it.
  const Tensor counts =
      (sizes.to(at::kFloat) * ratio.to(sizes.device())).ceil().to(at::kCPU, at::kLong);
  std::optional<Tensor> start;
  if (random_start) {
    start = (at::rand(sizes.sizes(), sizes.options().dtype(at::kDouble)) * sizes).to(at::kLong);
  }
  return ops::stack_farthest_point_sample(
             at::constant_pad_nd(points, {0, 3 - points.size(1)}), sizes,
             at::IntArrayRef(counts.const_data_ptr<int64_t>(), counts.numel()), start)
      .to(at::kLong);
}

Tensor cluster_knn(const Tensor& x, const Tensor& y, Offsets ptr_x, Offsets ptr_y, int64_t k,
                   bool cosine, int64_t /*num_workers*/) {
  return ops::knn(x, y, k, batch_of(ptr_x, x), batch_of(ptr_y, y), {cosine, count_of(ptr_x)});
}

Tensor cluster_radius(const Tensor& x, const Tensor& y, Offsets ptr_x, Offsets ptr_y, double r,
                      int64_t most, int64_t /*num_workers*/, bool ignore_same_index) {
  Tensor edges =
      ops::radius(x, y, r, batch_of(ptr_x, x), batch_of(ptr_y, y),
                  {std::min(most, x.size(0)) + (ignore_same_index ? 1 : 0), count_of(ptr_x)});
  if (!ignore_same_index) {
    return edges;
  }
  const Tensor others = edges.index_select(1, (edges[0] != edges[1]).nonzero().squeeze(1));
  const Tensor ranks =
      at::arange(others.size(1), others.options()) - at::searchsorted(others[0], others[0]);
  return others.index_select(1, (ranks < most).nonzero().squeeze(1));
}

// Older releases lack the last argument of radius.
TORCH_LIBRARY(torch_cluster, library) {
  library.def("fps(Tensor src, Tensor ptr, Tensor ratio, bool random_start) -> Tensor",
              cluster_fps);
  library.def(
      "knn(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y, int k, bool cosine, int num_workers) "
      "-> Tensor",
      cluster_knn);
  library.def(
      "radius(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y, float r, int max_num_neighbors, "
      "int num_workers, bool ignore_same_index=False) -> Tensor",
      cluster_radius);
}

}  // namespace
}  // namespace offgrid::dropin
