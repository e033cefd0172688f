// The host's side of the kernels that work on packs of channels: row_sums.h and projection.h.
#pragma once

#include <optional>
#include <string_view>

#include <ATen/ops/constant_pad_nd.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/operands.h"
#include "graph/adjacency.h"
#include "graph/projection.h"
#include "graph/row_sums.h"

namespace offgrid::graph {

using core::aligned_rows;

// With zeros, until the last axis is a multiple of `step`. Differentiable.
inline at::Tensor padded_channels(const at::Tensor& tensor, int64_t step = kPackLanes) {
  const int64_t missing = (step - core::fixed_size(tensor, -1) % step) % step;
  return missing == 0 ? tensor : at::constant_pad_nd(tensor, {0, missing});
}

// The inverse.
inline at::Tensor first_channels(const at::Tensor& tensor, int64_t count) {
  return core::fixed_size(tensor, -1) == count
             ? tensor
             : tensor.narrow(-1, 0, count).clone(at::MemoryFormat::Contiguous);
}

// Checks an operand of a primitive, and makes it dense and aligned. An absent one is undefined.
inline at::Tensor pack_operand(std::string_view op, std::string_view name,
                               const std::optional<at::Tensor>& tensor, core::SizesRef sizes,
                               at::ScalarType dtype, const at::Tensor& other) {
  const at::Tensor dense = core::dense(tensor);
  if (!dense.defined()) {
    return {};
  }
  core::check_shape(op, name, dense, sizes, "that of the graph and the other operands");
  core::check_same_device(op, name, dense, "x", other);
  TORCH_CHECK(dense.scalar_type() == dtype, op, ": ", name, " must be ", dtype, ", but is ",
              dense.scalar_type());
  return aligned_rows(dense);
}

inline void check_whole_packs(std::string_view op, int64_t channels) {
  TORCH_CHECK(channels % kPackLanes == 0, op, ": the kernel takes multiples of ", kPackLanes,
              " channels, but got ", channels);
}

template <class T>
const T* input_as(const at::Tensor& tensor) {
  return static_cast<const T*>(core::input_data(tensor));
}

// `features` [E, depth] and `weight` [depth, width] may be undefined.
template <class A>
Projection<A> projection_of(const at::Tensor& features, const at::Tensor& weight, int64_t width) {
  return {input_as<A>(features), input_as<A>(weight), weight.defined() ? weight.size(0) : 0, width};
}

// Over the edges into each target. `cost` is that of one pack of one edge.
template <class Term>
void launch_row_sums(std::string_view op, const Adjacency& graph, int64_t width, int64_t cost,
                     const Term& term) {
  using A = typename Term::Sum;
  const EdgeRows rows = graph.rows_by_target();
  const at::Device device = graph.by_target.neighbours.device();
  const int64_t packs = width / kPackLanes;
  const int64_t tiles = row_tiles(rows);
  const at::Tensor partial =
      core::allocate({tiles, Term::kPlanes, width}, c10::CppTypeToScalarType<A>::value, device);
  // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
  core::Launch launch(op, device);
  for (const bool sums_tiles : {true, false}) {
    launch(kernel::ForEachPack<RowSums<Term>>{
        (sums_tiles ? tiles : rows.nodes) * packs,
        {rows, width, sums_tiles, core::output_as<A>(partial), term},
        cost * (sums_tiles ? 1 : 1 + rows.edges / std::max<int64_t>(rows.nodes, 1))});
  }
}

// [E, depth], from `weight` [depth, width].
template <class Cotangent>
at::Tensor feature_gradient(std::string_view op, const Adjacency& graph, const at::Tensor& weight,
                            const Cotangent& cotangent) {
  using A = typename Cotangent::Sum;
  const int64_t edges = core::fixed(graph.edges());
  const int64_t depth = weight.size(0);
  const at::Tensor transposed = padded_channels(weight.t(), kFeatureStep).contiguous();
  at::Tensor out = core::allocate({edges, depth}, weight.scalar_type(), weight.device());
  core::Launch(op, weight.device())(kernel::ForEachPack<FeatureGradient<Cotangent>>{
      kernel::ceil_div<int64_t>(edges, kFeatureEdges) * (transposed.size(1) / kFeatureStep),
      {graph.ends(), edges, depth, weight.size(1), input_as<A>(transposed), core::output_as<A>(out),
       cotangent},
      weight.size(1) * kFeatureEdges * kFeaturePacks});
  return out;
}

// [depth, width], from `features` [E, depth].
template <class Cotangent>
at::Tensor weight_gradient(std::string_view op, const Adjacency& graph, const at::Tensor& features,
                           int64_t width, const Cotangent& cotangent) {
  using A = typename Cotangent::Sum;
  // They depend on the problem alone, so that results repeat.
  constexpr int64_t kLeastChunk = 128;
  constexpr int64_t kMostChunks = 1024;
  const int64_t edges = features.size(0);
  const at::Tensor deep =
      features.size(1) < kWeightRows ? padded_channels(features, kWeightRows) : features;
  const int64_t depth = deep.size(1);
  const int64_t chunk = std::max(kLeastChunk, kernel::ceil_div(edges, kMostChunks));
  const int64_t chunks = kernel::ceil_div(edges, chunk);
  const at::Tensor parts =
      core::allocate({chunks, depth, width}, features.scalar_type(), features.device());
  core::Launch(op, features.device())(kernel::ForEachPack<WeightGradient<Cotangent>>{
      chunks * kernel::ceil_div<int64_t>(depth, kWeightRows) * (width / kPackLanes),
      {graph.ends(), edges, chunk, depth, width, input_as<A>(deep), core::output_as<A>(parts),
       cotangent},
      chunk * kWeightRows});
  return parts.narrow(1, 0, features.size(1)).sum(0);
}

}  // namespace offgrid::graph
