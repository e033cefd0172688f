#include <string>
#include <utility>

#include <ATen/ATen.h>
#include <torch/nn/init.h>

#include "offgrid/nn/sphere_attention.h"
#include "offgrid/ops/attention.h"

#include "common/band_rows.h"
#include "common/mix_channels.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

constexpr const char* attention_name(bool is_local) {
  return is_local ? "NeighborhoodAttentionS2" : "AttentionS2";
}

// On heads [B, nlat, nlon, H, D].
Tensor attend_to_all_cells(const Tensor& q, const Tensor& k, const Tensor& v,
                           const ops::SphereGrid& grid, ops::AttentionOptions options) {
  const auto precision = k.options().dtype(at::promote_types(k.scalar_type(), at::kFloat));
  const Tensor weights = grid.weights().to(precision).repeat_interleave(grid.nlon()).unsqueeze(0);
  options.key_mask = (weights > 0).expand({k.size(0), -1});
  options.key_bias = at::where(weights > 0, weights, 1).log().unsqueeze(0);
  const auto tokens = [](const Tensor& heads) { return heads.flatten(1, 2).transpose(1, 2); };
  return ops::exact_attention(tokens(q), tokens(k), tokens(v), options)
      .output.transpose(1, 2)
      .unflatten(1, {q.size(1), q.size(2)});
}

}  // namespace

template <bool kIsLocal>
SphereAttentionLayer<kIsLocal>::SphereAttentionLayer(AttentionS2Options options_)
    : options(std::move(options_)),
      grid_in_(options.in_shape()[0], options.in_shape()[1], options.grid_in()) {
  TORCH_CHECK(kIsLocal ? options.drop_rate() == 0 : !options.theta_cutoff().has_value(),
              attention_name(kIsLocal), ": has no option ",
              kIsLocal ? "drop_rate" : "theta_cutoff");
  const ops::SphereGrid grid_out(options.out_shape()[0], options.out_shape()[1],
                                 options.grid_out());
  if (kIsLocal) {
    plan_.emplace(grid_in_, grid_out, options.theta_cutoff());
  }
  band_ = {plan_};
  SphereAttentionLayer::reset();
}

template <bool kIsLocal>
void SphereAttentionLayer<kIsLocal>::split(const train::Domain& domain) {
  band_ = {plan_, domain};
  if (plan_.has_value() && domain.is_split()) {
    const BandRows rows(attention_name(kIsLocal), plan_->rows_read(), grid_in_.nlat(), domain);
    band_ = {plan_->cropped(rows.input, rows.output), domain, rows.halo};
  }
}

template <bool kIsLocal>
auto SphereAttentionLayer<kIsLocal>::add_projection(const char* name, int64_t inputs,
                                                    int64_t outputs, bool has_norm) -> Projection {
  const int64_t heads = options.num_heads();
  TORCH_CHECK(inputs > 0 && outputs > 0 && heads > 0 && outputs % heads == 0,
              attention_name(kIsLocal),
              ": k_channels and out_channels must be positive multiples of the ", heads,
              " heads, but one is ", outputs, ", from ", inputs, " in_channels");
  const auto add = [&](const char* suffix, const Tensor& values) {
    return this->register_parameter(std::string(name) + suffix, values);
  };
  return {add("_weights", torch::nn::init::xavier_uniform_(at::empty({outputs, inputs, 1, 1}))),
          options.bias() ? add("_bias", at::zeros({outputs})) : Tensor(),
          has_norm ? add("_norm_weights", at::zeros({outputs / heads})) : Tensor()};
}

template <bool kIsLocal>
void SphereAttentionLayer<kIsLocal>::reset() {
  const int64_t inputs = options.in_channels();
  const int64_t outputs = options.out_channels().value_or(inputs);
  q_ = add_projection("q", inputs, options.k_channels().value_or(inputs), options.use_qknorm());
  k_ = add_projection("k", inputs, options.k_channels().value_or(inputs), options.use_qknorm());
  v_ = add_projection("v", inputs, outputs, /*has_norm=*/false);
  proj_ = add_projection("proj", outputs, outputs, /*has_norm=*/false);
}

template <bool kIsLocal>
Tensor SphereAttentionLayer<kIsLocal>::heads_of(const char* name, const Tensor& field,
                                                GridShape shape, const Projection& by) const {
  shape[0] = band_.domain.share(shape[0]).size();
  TORCH_CHECK(field.dim() == 4 && field.size(1) == options.in_channels() &&
                  field.size(2) == shape[0] && field.size(3) == shape[1],
              attention_name(kIsLocal), ": the ", name, " must be [B, ", options.in_channels(),
              ", ", shape[0], ", ", shape[1], "], but has shape ", field.sizes());
  const int64_t heads = options.num_heads();
  // For one matrix, libtorch adds the bias within the product.
  Tensor projected =
      at::linear(field.flatten(2).transpose(1, 2).squeeze(0), by.weights.flatten(1), by.bias)
          .reshape({field.size(0), shape[0], shape[1], heads, by.weights.size(0) / heads});
  if (!by.norm_weights.defined()) {
    return projected;
  }
  const Tensor wide = projected.to(at::promote_types(projected.scalar_type(), at::kFloat));
  return (wide * (wide.square().mean(-1, true) + 0x1p-23).rsqrt() * (1 + by.norm_weights))
      .to(projected.scalar_type());
}

template <bool kIsLocal>
Tensor SphereAttentionLayer<kIsLocal>::forward(const Tensor& query, const Tensor& key,
                                               const Tensor& value) {
  const Tensor q = heads_of("query", query, options.out_shape(), q_);
  const auto seen = [&](const char* name, const Tensor& field, const Projection& by) {
    const Tensor own = heads_of(name, field.defined() ? field : query, options.in_shape(), by);
    return kIsLocal ? band_.domain.halo_exchange(own, 1, grid_in_.nlat(), band_.halo)
                    : band_.domain.all_gather(own, 1, grid_in_.nlat());
  };
  const Tensor k = seen("key", key, k_);
  const Tensor v = seen("value", value, v_);
  const Tensor means =
      band_.plan.has_value()
          ? ops::neighborhood_attention_s2(q, k, v, *band_.plan, options.scale())
          : attend_to_all_cells(q, k, v, grid_in_,
                                {.scale = options.scale(),
                                 .dropout_p = this->is_training() ? options.drop_rate() : 0});
  // The product also moves the channels to the front.
  const Tensor cells = means.flatten(3).flatten(1, 2).transpose(1, 2);
  const Tensor bias = proj_.bias.defined() ? proj_.bias.unsqueeze(1) : Tensor();
  return mix_channels(proj_.weights.flatten(1), cells, bias)
      .unflatten(2, {means.size(1), means.size(2)});
}

template class SphereAttentionLayer<false>;
template class SphereAttentionLayer<true>;

}  // namespace offgrid::nn
