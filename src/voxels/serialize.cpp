#include "offgrid/ops/serialize.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include <ATen/ATen.h>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "voxels/curve_kernels.h"
#include "voxels/voxels.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using kernel::ForEach;

constexpr std::string_view kSerializeOp = "serialize";
// A curve crosses the dispatcher as its place in this list.
constexpr std::array kCurveNames{"z", "z-trans", "hilbert", "hilbert-trans"};

std::vector<int64_t> curve_numbers(const std::vector<std::string>& names) {
  TORCH_CHECK(!names.empty() && names.size() <= kMaxCurves, kSerializeOp, ": there must be 1 to ",
              kMaxCurves, " curves, but there are ", names.size());
  std::vector<int64_t> numbers;
  for (const std::string& name : names) {
    const auto* known = std::ranges::find(kCurveNames, name);
    TORCH_CHECK(known != kCurveNames.end(), kSerializeOp,
                ": a curve must be z, z-trans, hilbert or hilbert-trans, but one is '", name, "'");
    numbers.push_back(known - kCurveNames.begin());
  }
  return numbers;
}

// Codes are the keys of such a grid, in another order.
GridSizes cube_grid(int64_t batch_size, int64_t depth) {
  const int64_t side = int64_t{1} << depth;
  return {batch_size, side, side, side};
}

int bits_below(int64_t count) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(std::max<int64_t>(count - 1, 0))));
}

Tensor launch_codes(const Tensor& indices, at::IntArrayRef curves, int64_t depth,
                    int64_t batch_size) {
  core::Launch launch(kSerializeOp, indices.device());
  Tensor codes =
      core::allocate({std::ssize(curves), indices.sym_size(0)}, at::kLong, indices.device());
  if (core::has_values(codes)) {
    const Tensor dense = indices.contiguous();
    CurveCodes body{.indices = core::index_view(dense),
                    .rows = dense.size(0),
                    .grid = checked_grid(kSerializeOp, cube_grid(batch_size, depth)),
                    .depth = static_cast<int>(depth),
                    .curve_count = static_cast<int>(curves.size()),
                    .codes = core::output_as<uint64_t>(codes)};
    for (size_t i = 0; i < curves.size(); ++i) {
      body.curves[i] = {.is_hilbert = curves[i] >= 2, .swaps_xy = curves[i] % 2 == 1};
    }
    launch(ForEach<CurveCodes>{body.rows, body, /*cost=*/64});
  }
  return codes;
}

std::tuple<Tensor, Tensor> launch_curve_sort(const Tensor& codes, int64_t code_bits) {
  const at::Device device = codes.device();
  core::Launch launch(kSerializeOp, device);
  const Tensor order = core::allocate(codes.sym_sizes(), at::kLong, device);
  const Tensor inverse = core::allocate(codes.sym_sizes(), at::kLong, device);
  if (core::has_values(codes)) {
    const int count = checked_rows(kSerializeOp, "codes", codes.numel());
    const auto rows = static_cast<int>(codes.size(1));
    const Tensor dense = codes.contiguous();
    const Tensor joined_order = core::allocate({count}, at::kInt, device);
    // The results hold the keys until the last kernel writes them.
    const JoinCurves join{.codes = keys_of(dense),
                          .rows = rows,
                          .code_bits = static_cast<int>(code_bits),
                          .keys = core::output_as<uint64_t>(order)};
    launch(ForEach<JoinCurves>{count, join});
    launch(SortKeysParams{.keys = join.keys,
                          .count = count,
                          .bits = join.code_bits + bits_below(codes.size(0)),
                          .sorted = core::output_as<uint64_t>(inverse),
                          .order = core::output_as<int>(joined_order)});
    launch(ForEach<SplitCurves>{count,
                                {.joined_order = core::output_as<int>(joined_order),
                                 .rows = rows,
                                 .order = core::output_as<int64_t>(order),
                                 .inverse = core::output_as<int64_t>(inverse)}});
  }
  return {order, inverse};
}

ops::Serialization sorted_codes(const Tensor& codes, int64_t depth, int64_t batch_size) {
  auto [order, inverse] =
      core::below<launch_curve_sort>(codes, kAxes * depth + bits_below(batch_size));
  return {.code = codes,
          .order = std::move(order),
          .inverse = std::move(inverse),
          .depth = depth,
          .batch_size = batch_size};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_codes>(
      library, "_curve_codes(Tensor indices, int[] curves, int depth, int batch_size) -> Tensor");
  core::define<launch_curve_sort>(library,
                                  "_sort_curves(Tensor codes, int code_bits) -> (Tensor, Tensor)");
  core::define_composite(
      library,
      "serialize(Tensor indices, str[] curves, int? depth=None, int? batch_size=None) -> Tensor[]",
      [](const Tensor& indices, std::vector<std::string> curves, std::optional<int64_t> depth,
         std::optional<int64_t> batch_size) {
        const ops::Serialization result =
            ops::serialize(indices, {std::move(curves), depth, batch_size});
        return std::vector{result.code, result.order, result.inverse};
      });
}

}  // namespace
}  // namespace offgrid::voxels

namespace offgrid::ops {

using at::Tensor;

Serialization serialize(const Tensor& indices, const SerializeOptions& options) {
  using voxels::kSerializeOp;
  const std::vector<int64_t> curves = voxels::curve_numbers(options.curves);
  core::check_index(kSerializeOp, "indices", indices);
  core::check_shape(kSerializeOp, "indices", indices, {-1, 4}, "[V, 4]");
  std::array<int64_t, 4> largest{-1, 0, 0, 0};
  if ((!options.depth.has_value() || !options.batch_size.has_value()) && indices.size(0) > 0) {
    TORCH_CHECK(!core::is_traced(indices), kSerializeOp,
                ": depth and batch_size must be given for Meta tensors and traced ones");
    const Tensor found = indices.amax(0).cpu().to(at::kLong).clamp(0, voxels::kMaxRows);
    std::copy_n(found.const_data_ptr<int64_t>(), largest.size(), largest.begin());
  }
  const int64_t coordinate = std::max({largest[1], largest[2], largest[3]});
  const int64_t depth = options.depth.value_or(voxels::bits_below(coordinate + 2));
  const int64_t batch_size = options.batch_size.value_or(largest[0] + 1);
  TORCH_CHECK(depth >= 0 && depth <= voxels::kMaxDepth, kSerializeOp, ": depth must be 0 to ",
              voxels::kMaxDepth, ", but is ", depth,
              options.depth.has_value() ? "" : c10::str(" for the coordinate ", coordinate));
  core::check_not_negative(kSerializeOp, "batch_size", batch_size);
  TORCH_CHECK(
      3 * depth + voxels::bits_below(batch_size) + voxels::bits_below(std::ssize(curves)) <= 63,
      kSerializeOp, ": ", batch_size, " clouds on ", curves.size(), " curves of depth ", depth,
      " need codes of more than 63 bits");
  return voxels::sorted_codes(core::below<voxels::launch_codes>(indices, curves, depth, batch_size),
                              depth, batch_size);
}

Serialization Serialization::shuffled() const {
  const Tensor turn = at::randperm(code.size(0), at::kLong).to(code.device());
  return {.code = code.index_select(0, turn),
          .order = order.index_select(0, turn),
          .inverse = inverse.index_select(0, turn),
          .depth = depth,
          .batch_size = batch_size};
}

Clusters serialized_clusters(const Tensor& indices, const Serialization& serialization,
                             int64_t stride) {
  constexpr std::string_view kOp = "serialized_clusters";
  TORCH_CHECK(stride > 0 && std::has_single_bit(static_cast<uint64_t>(stride)), kOp,
              ": stride must be a power of two, but is ", stride);
  core::check_index(kOp, "indices", indices);
  core::check_shape(kOp, "indices", indices, {serialization.code.size(1), 4},
                    "[the serialized sites, 4]");
  core::check_same_device(kOp, "indices", indices, "the serialization", serialization.code);
  const int64_t bits = voxels::bits_below(stride);
  const int64_t shift = bits > serialization.depth ? 0 : bits;
  const int64_t depth = serialization.depth - shift;
  const Tensor codes = serialization.code.bitwise_right_shift(3 * shift);
  Voxels clusters = voxels::voxels_of(voxels::group_keys(
      kOp, codes[0].contiguous(), voxels::cube_grid(serialization.batch_size, depth)));
  const Tensor first = clusters.order.index_select(0, clusters.indptr.slice(0, 0, -1));
  clusters.indices = indices.index_select(0, first).to(at::kInt);
  clusters.indices.slice(1, 1).bitwise_right_shift_(shift);
  return {clusters,
          voxels::sorted_codes(codes.index_select(1, first), depth, serialization.batch_size)};
}

}  // namespace offgrid::ops
