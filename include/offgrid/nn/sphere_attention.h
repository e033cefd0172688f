// Attention on the sphere, with torch-harmonics' options and parameter names.
#pragma once

#include <cstdint>
#include <optional>

#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_module_holder.h>

#include "offgrid/nn/sphere.h"
#include "offgrid/ops/sphere_attention.h"

namespace offgrid::nn {

/// For AttentionS2 and NeighborhoodAttentionS2.
struct AttentionS2Options {
  AttentionS2Options(int64_t in_channels, GridShape in_shape, GridShape out_shape)
      : in_channels_(in_channels), in_shape_(in_shape), out_shape_(out_shape) {}

  /// Of the query, the key and the value as they are passed.
  TORCH_ARG(int64_t, in_channels);
  /// @{
  /// The grid `in` is that of the keys and values, and `out` that of the queries and the result.
  TORCH_ARG(GridShape, in_shape);
  TORCH_ARG(GridShape, out_shape);
  TORCH_ARG(ops::Latitudes, grid_in) = "equiangular";
  TORCH_ARG(ops::Latitudes, grid_out) = "equiangular";
  /// @}
  /// It divides k_channels and out_channels.
  TORCH_ARG(int64_t, num_heads) = 1;
  /// By default, one over the root of a head's channels.
  TORCH_ARG(std::optional<double>, scale);
  /// RMS-normalises each head of the queries and keys, with learned gains.
  TORCH_ARG(bool, use_qknorm) = false;
  /// In all four projections.
  TORCH_ARG(bool, bias) = true;
  /// @{
  /// Of queries and keys, and of values and the result. Both are in_channels by default.
  TORCH_ARG(std::optional<int64_t>, k_channels);
  TORCH_ARG(std::optional<int64_t>, out_channels);
  /// @}
  /// For NeighborhoodAttentionS2 alone. See ops::NeighborhoodPlanS2.
  TORCH_ARG(std::optional<double>, theta_cutoff);
  /// For AttentionS2 alone: dropout of the attention weights.
  TORCH_ARG(double, drop_rate) = 0;
};

/// Each output cell attends to input cells, in proportion to their area too. With `kIsLocal` those
/// are its neighbours. Otherwise they are all cells, and a head has at most 256 channels.
///
/// State: `q_weights`, `k_weights`, `v_weights` and `proj_weights`, each [out, in, 1, 1]; `q_bias`
/// and so on; and `q_norm_weights` and `k_norm_weights`.
template <bool kIsLocal>
class SphereAttentionLayer : public torch::nn::Cloneable<SphereAttentionLayer<kIsLocal>>,
                             public train::Splittable {
 public:
  explicit SphereAttentionLayer(AttentionS2Options options_);

  /// `query` is [B, in_channels, *out_shape]. `key` and `value` are [B, in_channels, *in_shape],
  /// and each is the query by default. Returns [B, out_channels, *out_shape].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key = {},
                     const at::Tensor& value = {});
  void reset() override;
  void split(const train::Domain& domain) override;

  AttentionS2Options options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())})

 private:
  struct Projection {
    at::Tensor weights;
    at::Tensor bias;
    at::Tensor norm_weights;
  };

  Projection add_projection(const char* name, int64_t inputs, int64_t outputs, bool has_norm);
  [[nodiscard]] at::Tensor heads_of(const char* name, const at::Tensor& field, GridShape shape,
                                    const Projection& by) const;

  ops::SphereGrid grid_in_;
  std::optional<ops::NeighborhoodPlanS2> plan_;
  Band<std::optional<ops::NeighborhoodPlanS2>> band_;
  Projection q_;
  Projection k_;
  Projection v_;
  Projection proj_;
};

/// Attention within `theta_cutoff` of each cell.
using NeighborhoodAttentionS2Impl = SphereAttentionLayer<true>;
/// Attention to the whole sphere.
using AttentionS2Impl = SphereAttentionLayer<false>;
TORCH_MODULE(NeighborhoodAttentionS2);
TORCH_MODULE(AttentionS2);

}  // namespace offgrid::nn
