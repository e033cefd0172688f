#include "offgrid/nn/pointnext.h"

#include <utility>

#include "offgrid/nn/module_tree.h"
#include "offgrid/ops/points.h"

#include "interpolation.h"

namespace offgrid::nn {
namespace {

using at::Tensor;
using ops::Activation;
using LayerList = std::vector<ops::MlpLayer>;

// openpoints makes a module of each layer.
ListOf<SharedMlp> separate_layers(const std::vector<int64_t>& widths, bool conv1d,
                                  Activation last) {
  ListOf<SharedMlp> layers;
  for (size_t i = 1; i < widths.size(); ++i) {
    layers.push_back(
        SharedMlp(SharedMlpOptions({widths[i - 1], widths[i]})
                      .conv1d(conv1d)
                      .activations({i + 1 == widths.size() ? last : Activation::relu()})));
  }
  return layers;
}

// SharedMlp::with_layers for them all.
Tensor with_all_layers(const ListOf<SharedMlp>& modules, c10::function_ref<Tensor(LayerList)> run,
                       LayerList earlier = {}) {
  if (earlier.size() == modules.size()) {
    return run(std::move(earlier));
  }
  return modules[earlier.size()]->with_layers([&](ops::MlpLayers own) {
    earlier.push_back(own.front());
    return with_all_layers(modules, run, std::move(earlier));
  });
}

}  // namespace

PointNextSetAbstractionImpl::PointNextSetAbstractionImpl(
    const PointNextSetAbstractionOptions& options_)
    : options(options_) {
  PointNextSetAbstractionImpl::reset();
}

void PointNextSetAbstractionImpl::reset() {
  TORCH_CHECK(options.layers() >= 1 && options.stride() >= 1 && options.radius() > 0,
              "PointNextSetAbstraction: layers, stride and radius must be positive, but are ",
              options.layers(), ", ", options.stride(), " and ", options.radius());
  std::vector<int64_t> widths(options.layers() + 1, options.out_channels() / 2);
  widths.front() = options.in_channels() + 3;
  widths.back() = options.out_channels();
  if (options.use_res() && options.in_channels() != options.out_channels()) {
    skipconv = register_module(
        "skipconv", SharedMlp(SharedMlpOptions({options.in_channels(), options.out_channels()})
                                  .bn(false)
                                  .conv1d(true)
                                  .activations({Activation::none()})));
  }
  convs = separate_layers(widths, /*conv1d=*/false,
                          options.use_res() ? Activation::none() : Activation::relu());
  register_module("convs", convs.list);
}

std::tuple<Tensor, Tensor> PointNextSetAbstractionImpl::forward(const Tensor& xyz,
                                                                const Tensor& features,
                                                                const Tensor& picks) {
  TORCH_CHECK(xyz.dim() == 3 && xyz.size(1) >= options.stride(),
              "PointNextSetAbstraction: xyz must be [B, N, 3] with N at least the stride of ",
              options.stride(), ", but has shape ", xyz.sizes());
  const Tensor rows = picks.defined()
                          ? picks
                          : ops::farthest_point_sample(xyz, xyz.size(1) / options.stride(),
                                                       std::nullopt, /*skip_holes=*/true);
  const Tensor centres = ops::gather_points(xyz.transpose(1, 2), rows).transpose(1, 2).contiguous();
  const Tensor idx = QueryAndGroupImpl(options.radius(), options.nsample()).query(xyz, centres);
  const Tensor pooled = with_all_layers(convs, [&](const LayerList& layers) {
    return ops::grouped_mlp(xyz, centres, features, idx, layers,
                            {.offset_scale = 1 / options.radius()});
  });
  if (!options.use_res()) {
    return {centres, pooled};
  }
  const Tensor own = ops::gather_points(features, rows);
  return {centres, (pooled + (skipconv.is_empty() ? own : skipconv(own))).relu_()};
}

void PointNextSetAbstractionImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::PointNextSetAbstraction(stride=" << options.stride()
         << ", radius=" << options.radius() << ")";
}

InvResMlpImpl::InvResMlpImpl(const InvResMlpOptions& options_) : options(options_) {
  InvResMlpImpl::reset();
}

void InvResMlpImpl::reset() {
  TORCH_CHECK(options.radius() > 0, "InvResMlp: radius must be positive, but is ",
              options.radius());
  const int64_t channels = options.channels();
  add_module(*this, "convs.convs.0", SharedMlp(SharedMlpOptions({channels + 3, channels})).ptr());
  pwconv = separate_layers({channels, options.expansion() * channels, channels}, /*conv1d=*/true,
                           Activation::none());
  register_module("pwconv", pwconv.list);
}

Tensor InvResMlpImpl::query(const Tensor& xyz) const {
  return QueryAndGroupImpl(options.radius(), options.nsample()).query(xyz, xyz);
}

Tensor InvResMlpImpl::forward(const Tensor& xyz, const Tensor& features, const Tensor& idx) {
  SharedMlpImpl& grouped = module_at<SharedMlp>(*this, "convs.convs.0");
  const Tensor pooled = grouped.with_layers([&](ops::MlpLayers layers) {
    return ops::grouped_mlp(xyz, xyz, features, idx.defined() ? idx : query(xyz), layers,
                            {.offset_scale = 1 / options.radius()});
  });
  const Tensor update = with_all_layers(pwconv, [&](const LayerList& layers) {
    return ops::apply_mlp(pooled.transpose(1, 2), layers);
  });
  return (features + update.transpose(1, 2)).relu_();
}

void InvResMlpImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::InvResMlp(" << options.channels() << ", radius=" << options.radius()
         << ")";
}

PointNextFeaturePropagationImpl::PointNextFeaturePropagationImpl(std::vector<int64_t> widths_)
    : widths(std::move(widths_)) {
  PointNextFeaturePropagationImpl::reset();
}

void PointNextFeaturePropagationImpl::reset() {
  TORCH_CHECK(widths.size() >= 2, "PointNextFeaturePropagation: there must be two or more widths");
  convs = separate_layers(widths, /*conv1d=*/true, Activation::relu());
  register_module("convs", convs.list);
}

Tensor PointNextFeaturePropagationImpl::forward(const Tensor& unknown, const Tensor& known,
                                                const Tensor& skip, const Tensor& known_features) {
  TORCH_CHECK(skip.dim() == 3 && known_features.dim() == 3,
              "PointNextFeaturePropagation: features must be [B, C, points], but have shapes ",
              skip.sizes(), " and ", known_features.sizes());
  const std::tuple<Tensor, Tensor> nearest = ops::three_nn(unknown, known);
  return with_all_layers(convs, [&](LayerList layers) {
    // The op takes the skipped channels last.
    layers.front().weight = layers.front().weight.roll(-skip.size(1), 1);
    return ops::interpolated_mlp(known_features, std::get<1>(nearest),
                                 inverse_distance_weights(std::get<0>(nearest)), skip, layers,
                                 {.unknown = unknown, .known = known});
  });
}

void PointNextFeaturePropagationImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::nn::PointNextFeaturePropagation(" << at::IntArrayRef(widths) << ")";
}

}  // namespace offgrid::nn
