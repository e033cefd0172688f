// The shared MLP, and the two layers that are built on it.
#include <algorithm>
#include <string>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/activation.h>

#include "offgrid/nn/points.h"
#include "offgrid/ops/points.h"

#include "common/batch_norm.h"
#include "interpolation.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using ops::MlpLayers;

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

Tensor joined(const std::vector<Tensor>& scales) {
  return scales.size() == 1 ? scales.front() : at::cat(scales, 1);
}

ops::GroupedMlpOptions grouping_of(const SetAbstractionOptions& options, size_t scale) {
  return {.pool = options.pool(),
          .use_xyz = options.use_xyz(),
          .offset_scale = options.normalize_xyz() ? 1 / options.scales()[scale].radius : 1};
}

void check_known_features(const Tensor& known_features, int64_t dim, int64_t points) {
  TORCH_CHECK(known_features.dim() > dim && known_features.size(dim) == points,
              "FeaturePropagation: known_features must be those of ", points,
              " points, but have shape ", known_features.sizes());
}

}  // namespace

SharedMlpImpl::SharedMlpImpl(SharedMlpOptions options_) : options(std::move(options_)) {
  SharedMlpImpl::reset();
}

void SharedMlpImpl::reset() {
  const std::vector<int64_t>& widths = options.widths();
  TORCH_CHECK(widths.size() >= 2 && std::ranges::min(widths) > 0,
              "SharedMlp: widths must be two or more positive numbers, but are ",
              at::IntArrayRef(widths));
  TORCH_CHECK(options.activations().empty() || options.activations().size() + 1 == widths.size(),
              "SharedMlp: there are ", widths.size() - 1, " layers, but ",
              options.activations().size(), " activations");
  convolutions.clear();
  norms.clear();
  int place = 0;
  const auto add = [&](auto module) {
    return register_module(std::to_string(place++), std::move(module));
  };
  for (size_t i = 1; i < widths.size(); ++i) {
    convolutions.emplace_back(add(torch::nn::Conv2d(
        torch::nn::Conv2dOptions(widths[i - 1], widths[i], 1).bias(!options.bn()))));
    if (options.he_init()) {
      torch::nn::init::kaiming_normal_(convolutions.back()->weight);
    }
    if (Tensor& weight = convolutions.back()->weight; options.conv1d()) {
      weight.set_data(weight.detach().squeeze(3));
    }
    if (options.bn()) {
      norms.emplace_back(add(torch::nn::BatchNorm2d(widths[i])));
    }
    if (options.activations().empty()) {
      add(torch::nn::ReLU());
    } else {
      add(torch::nn::LeakyReLU(torch::nn::LeakyReLUOptions().negative_slope(
          options.activations()[i - 1].negative_slope)));
    }
  }
}

Tensor SharedMlpImpl::with_layers(c10::function_ref<Tensor(MlpLayers)> run) {
  std::vector<ops::MlpLayer> layers;
  for (size_t i = 0; i < convolutions.size(); ++i) {
    ops::MlpLayer& layer = layers.emplace_back(
        ops::MlpLayer{.weight = convolutions[i]->weight, .beta = convolutions[i]->bias});
    if (!options.activations().empty()) {
      layer.activation = options.activations()[i];
    }
    if (!norms.empty()) {
      use_norm(layer, *norms[i], process_sum);
    }
  }
  Tensor result = run(layers);
  for (const torch::nn::BatchNorm2d& norm : norms) {
    count_batch(*norm);
  }
  return result;
}

Tensor SharedMlpImpl::forward(const Tensor& x) {
  TORCH_CHECK(x.dim() >= 2, "SharedMlp: x must be [B, channels, ..], but has shape ", x.sizes());
  return with_layers([&](MlpLayers layers) {
    return x.dim() == 2 ? ops::apply_mlp(x, layers)
                        : ops::apply_mlp(x.movedim(1, -1), layers).movedim(-1, 1);
  });
}

void SharedMlpImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::SharedMlp(" << at::IntArrayRef(options.widths()) << ")";
}

SetAbstractionImpl::SetAbstractionImpl(SetAbstractionOptions options_)
    : options(std::move(options_)) {
  SetAbstractionImpl::reset();
}

void SetAbstractionImpl::reset() {
  TORCH_CHECK(!options.scales().empty(), "SetAbstraction: there must be at least one scale");
  groupers = {};
  mlps = {};
  for (auto [radius, nsample, widths] : options.scales()) {
    TORCH_CHECK(widths.size() >= 2 && widths.front() >= (options.use_xyz() ? 0 : 1),
                "SetAbstraction: mlp must be the features' channels and then each layer's, and "
                "without use_xyz there must be features, but is ",
                at::IntArrayRef(widths));
    widths.front() += options.use_xyz() ? 3 : 0;
    mlps.push_back(SharedMlp(SharedMlpOptions(widths).bn(options.bn()).he_init(options.he_init())));
    if (!options.group_all()) {
      groupers.push_back(QueryAndGroup(QueryAndGroupOptions(radius, nsample)
                                           .use_xyz(options.use_xyz())
                                           .use_knn(options.use_knn())
                                           .normalize_xyz(options.normalize_xyz())
                                           .zero_empty(options.zero_empty())));
    }
  }
  register_module("groupers", groupers.list);
  register_module("mlps", mlps.list);
}

int64_t SetAbstractionImpl::out_channels() const {
  int64_t channels = 0;
  for (const SetAbstractionOptions::Scale& scale : options.scales()) {
    channels += scale.mlp.back();
  }
  return channels;
}

std::tuple<Tensor, Tensor> SetAbstractionImpl::forward(const Tensor& xyz, const Tensor& features,
                                                       const Tensor& new_xyz) {
  std::vector<Tensor> scales;
  if (options.group_all()) {
    const Tensor rows = GroupAllImpl(options.use_xyz()).rows(xyz, features);
    TORCH_CHECK(xyz.size(1) > 0, "SetAbstraction: group_all needs clouds with points to pool");
    for (size_t i = 0; i < mlps.size(); ++i) {
      const Tensor y = mlps[i]->with_layers([&](MlpLayers layers) {
        return ops::pooled_mlp(rows.to(layers.front().weight.scalar_type()), layers,
                               options.pool());
      });
      scales.push_back(y.unsqueeze(2));
    }
    return {Tensor(), joined(scales)};
  }
  Tensor centres = new_xyz;
  if (!centres.defined()) {
    TORCH_CHECK(options.npoint() > 0,
                "SetAbstraction: without new_xyz, npoint must be positive, but is ",
                options.npoint());
    const Tensor picks =
        ops::farthest_point_sample(xyz, options.npoint(), std::nullopt, /*skip_holes=*/true);
    centres = xyz.gather(1, picks.unsqueeze(2).expand({-1, -1, 3}));
  }
  for (size_t i = 0; i < mlps.size(); ++i) {
    const Tensor idx = groupers[i]->query(xyz, centres);
    scales.push_back(mlps[i]->with_layers([&](MlpLayers layers) {
      return ops::grouped_mlp(xyz, centres, if_defined(features), idx, layers,
                              grouping_of(options, i));
    }));
  }
  return {centres, joined(scales)};
}

std::tuple<Tensor, Tensor> SetAbstractionImpl::forward_stacked(const Tensor& xyz,
                                                               const Tensor& xyz_cnt,
                                                               const Tensor& new_xyz,
                                                               const Tensor& new_cnt,
                                                               const Tensor& features) {
  TORCH_CHECK(!options.group_all(), "SetAbstraction: group_all takes a batch, and not a stack");
  TORCH_CHECK(new_xyz.defined() == new_cnt.defined(),
              "SetAbstraction: new_xyz and new_cnt must be given together");
  Tensor centres = new_xyz;
  Tensor centre_cnt = new_cnt;
  if (!centres.defined()) {
    TORCH_CHECK(options.npoint() > 0,
                "SetAbstraction: without new_xyz, npoint must be positive, but is ",
                options.npoint());
    centres = ops::stack_gather_points(
        xyz, ops::stack_farthest_point_sample(xyz, xyz_cnt, options.npoint(), std::nullopt,
                                              /*skip_holes=*/true));
    centre_cnt = at::full_like(xyz_cnt, options.npoint());
  }
  std::vector<Tensor> scales;
  for (size_t i = 0; i < mlps.size(); ++i) {
    const Tensor idx = groupers[i]->query_stacked(xyz, xyz_cnt, centres, centre_cnt);
    scales.push_back(mlps[i]->with_layers([&](MlpLayers layers) {
      return ops::stack_grouped_mlp(xyz, xyz_cnt, centres, centre_cnt, if_defined(features), idx,
                                    layers, grouping_of(options, i));
    }));
  }
  return {centres, joined(scales)};
}

void SetAbstractionImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "offgrid::nn::SetAbstraction(npoint=" << options.npoint()
         << ", group_all=" << options.group_all()
         << ", pool=" << (options.pool() == ops::SlotPool::kMax ? "max" : "mean") << ")";
}

FeaturePropagationImpl::FeaturePropagationImpl(SharedMlpOptions options_)
    : options(std::move(options_)) {
  FeaturePropagationImpl::reset();
}

void FeaturePropagationImpl::reset() { mlp = register_module("mlp", SharedMlp(options)); }

Tensor FeaturePropagationImpl::forward(const Tensor& unknown, const Tensor& known,
                                       const Tensor& unknown_features,
                                       const Tensor& known_features) {
  Tensor idx;
  Tensor weight;
  if (known.defined()) {
    std::tie(weight, idx) = ops::three_nn(unknown, known);
    weight = inverse_distance_weights(weight);
  } else {
    TORCH_CHECK(unknown.dim() == 3 && unknown.size(2) == 3,
                "FeaturePropagation: unknown must be [clouds, points, 3], but has shape ",
                unknown.sizes());
    idx = unknown.new_full(unknown.sizes(), -1, at::kInt);
    idx.select(2, 0).zero_();
    weight = unknown.new_ones(unknown.sizes(), at::kFloat);
  }
  check_known_features(known_features, 2, known.defined() ? known.size(1) : 1);
  return mlp->with_layers([&](MlpLayers layers) {
    return ops::interpolated_mlp(known_features, idx, weight, if_defined(unknown_features), layers,
                                 {.unknown = unknown, .known = known});
  });
}

Tensor FeaturePropagationImpl::forward_stacked(const Tensor& unknown, const Tensor& unknown_cnt,
                                               const Tensor& known, const Tensor& known_cnt,
                                               const Tensor& unknown_features,
                                               const Tensor& known_features) {
  const auto [distance, idx] = ops::stack_three_nn(unknown, unknown_cnt, known, known_cnt);
  check_known_features(known_features, 0, known.size(0));
  return mlp->with_layers([&](MlpLayers layers) {
    return ops::stack_interpolated_mlp(known_features, idx, inverse_distance_weights(distance),
                                       if_defined(unknown_features), layers,
                                       {.unknown = unknown, .known = known});
  });
}

void FeaturePropagationImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::FeaturePropagation";
}

}  // namespace offgrid::nn
