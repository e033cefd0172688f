// Neighbourhood attention: the grid becomes one sequence, and the kernels get its axes.
#include "offgrid/ops/neighborhood_attention.h"

#include "attention/core/attend.h"
#include "attention/core/operands.h"
#include "core/checks.h"
#include "core/op.h"

namespace offgrid::attention {
namespace {

using at::Tensor;

constexpr std::string_view kNeighborhood = "neighborhood_attention";

template <class Values>
int64_t along_axis(std::string_view name, const Values& values, size_t axis, size_t axes) {
  TORCH_CHECK(values.size() == 1 || values.size() == axes, kNeighborhood, ": ", name, " has ",
              values.size(), " entries, but needs 1, or one for each of the ", axes, " axes");
  return values[values.size() == 1 ? 0 : axis];
}

core::Sizes checked_axes(core::SizesRef shape, const ops::NeighborhoodOptions& options) {
  core::Sizes axes;
  for (size_t a = 0; a < shape.size(); ++a) {
    const int64_t window = along_axis("kernel_size", options.kernel_size, a, shape.size());
    const int64_t stride = along_axis("stride", options.stride, a, shape.size());
    const int64_t dilation = along_axis("dilation", options.dilation, a, shape.size());
    TORCH_CHECK(
        1 <= stride && stride <= window && dilation >= 1, kNeighborhood, ": axis ", a,
        " needs 1 <= stride <= kernel_size and a dilation of 1 or more, but has the stride ",
        stride, ", the kernel_size ", window, " and the dilation ", dilation);
    TORCH_CHECK((shape[a] / dilation).sym_ge(window).expect_true(__FILE__, __LINE__), kNeighborhood,
                ": kernel_size ", window, " times dilation ", dilation, " exceeds the size ",
                shape[a], " of axis ", a);
    axes.append({shape[a], window, stride, dilation,
                 along_axis("is_causal", options.is_causal, a, shape.size())});
  }
  return axes;
}

std::tuple<Tensor, Tensor> attend_to_neighbors(const Tensor& query, const Tensor& key,
                                               const Tensor& value,
                                               const ops::NeighborhoodOptions& options) {
  core::check_strided(kNeighborhood, "query", query);
  const int64_t axes = query.dim() - 3;
  TORCH_CHECK(axes >= 1 && axes <= kMaxAxes, kNeighborhood,
              ": query must be [B, *shape, H, D] with 1 to 3 axes in shape, but has shape ",
              query.sym_sizes());
  core::Sizes sizes(query.sym_sizes().slice(0, axes + 1));
  sizes.append({-1, -1});
  core::check_shape(kNeighborhood, "key", key, sizes, "[B, *shape, Hkv, D]");
  core::check_shape(kNeighborhood, "value", value, sizes, "[B, *shape, Hkv, Dv]");
  const auto as_sequence = [&](const Tensor& grid) {
    return grid.flatten(1, axes).transpose(1, 2);
  };
  const Tensor queries = as_sequence(query);
  const Tensor keys = as_sequence(key);
  const Tensor values = as_sequence(value);
  check_operands(kNeighborhood, queries, keys, values);

  const core::SizesRef shape = query.sym_sizes().slice(1, axes);
  const auto [output, lse] = attend({prepared(queries),
                                     prepared(keys),
                                     prepared(values),
                                     {.op = kNeighborhood,
                                      .scale = checked_scale(kNeighborhood, options.scale, queries),
                                      .axes = checked_axes(shape, options)}});
  return {unpadded(output, values).transpose(1, 2).unflatten_symint(1, shape),
          lse.transpose(1, 2).unflatten_symint(1, shape)};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define_composite(
      library,
      "neighborhood_attention(Tensor query, Tensor key, Tensor value, int[] kernel_size, "
      "int[] stride=[1], int[] dilation=[1], bool[] is_causal=[False], float? scale=None) "
      "-> (Tensor, Tensor)",
      [](const Tensor& query, const Tensor& key, const Tensor& value, at::IntArrayRef kernel_size,
         at::IntArrayRef stride, at::IntArrayRef dilation, const c10::List<bool>& is_causal,
         std::optional<double> scale) {
        return attend_to_neighbors(
            query, key, value,
            {kernel_size.vec(), stride.vec(), dilation.vec(), is_causal.vec(), scale});
      });
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops {

AttentionResult neighborhood_attention(const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& value,
                                       const NeighborhoodOptions& options) {
  auto [output, lse] = attention::attend_to_neighbors(query, key, value, options);
  return {.output = std::move(output), .lse = std::move(lse)};
}

}  // namespace offgrid::ops
