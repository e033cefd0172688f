#include "offgrid/models/pointnext.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "offgrid/nn/module_tree.h"
#include "offgrid/nn/pointnext.h"

namespace offgrid::models {

using at::Tensor;

PointNextConfig PointNextConfig::xl(int64_t in_channels, int64_t num_classes) {
  return {.in_channels = in_channels,
          .num_classes = num_classes,
          .width = 64,
          .blocks = {1, 4, 7, 4, 4},
          .sa_layers = 1,
          .sa_use_res = false};
}

PointNextImpl::PointNextImpl(PointNextConfig config_) : config(std::move(config_)) {
  PointNextImpl::reset();
}

void PointNextImpl::reset() {
  constexpr size_t kMaxStages = 16;
  const std::vector<int64_t>& strides = config.strides;
  TORCH_CHECK(!strides.empty() && strides.size() <= kMaxStages &&
                  strides.size() == config.blocks.size() && strides.front() == 1 &&
                  std::all_of(strides.begin() + 1, strides.end(),
                              [](int64_t stride) { return stride >= 2; }) &&
                  std::ranges::min(config.blocks) >= 1,
              "PointNext: strides must be 1 and then 2 or more, and blocks as many positive "
              "numbers, but they are ",
              at::IntArrayRef(strides), " and ", at::IntArrayRef(config.blocks));
  const auto add = [&](const std::string& name, const auto& module) {
    nn::add_module(*this, name, module.ptr());
  };
  const auto bare_layer = [](int64_t in, int64_t out) {
    return nn::SharedMlp(nn::SharedMlpOptions({in, out}).bn(false).conv1d(true).activations(
        {ops::Activation::none()}));
  };
  add("encoder.encoder.0.0.convs.0", bare_layer(config.in_channels, config.width));
  for (size_t s = 0; s < strides.size(); ++s) {
    const int64_t width = config.width << s;
    const double radius = config.radius * std::pow(config.radius_scaling, s);
    if (s > 0) {
      add(c10::str("encoder.encoder.", s, ".0"),
          nn::PointNextSetAbstraction(
              nn::PointNextSetAbstractionOptions(width / 2, width, radius / config.radius_scaling)
                  .nsample(config.nsample)
                  .stride(strides[s])
                  .layers(config.sa_layers)
                  .use_res(config.sa_use_res)));
    }
    for (int64_t i = 1; i < config.blocks[s]; ++i) {
      add(c10::str("encoder.encoder.", s, ".", i), nn::InvResMlp(nn::InvResMlpOptions(width, radius)
                                                                     .nsample(config.nsample)
                                                                     .expansion(config.expansion)));
    }
  }
  for (size_t s = 0; s + 1 < strides.size(); ++s) {
    const int64_t width = config.width << s;
    add(c10::str("decoder.decoder.", s, ".0"),
        nn::PointNextFeaturePropagation(std::vector{3 * width, width, width}));
  }
  const int64_t width = config.width * (config.global_max ? 2 : 1);
  add("head.head.0", nn::SharedMlp(nn::SharedMlpOptions({width, width}).conv1d(true)));
  add("head.head.2", bare_layer(width, config.num_classes));
}

Tensor PointNextImpl::forward(const Tensor& xyz, const Tensor& features) {
  using nn::module_at;
  const int64_t fewest = c10::multiply_integers(config.strides);
  TORCH_CHECK(xyz.dim() == 3 && xyz.size(1) >= fewest,
              "PointNext: xyz must be [B, N, 3] with N at least ", fewest, ", but has shape ",
              xyz.sizes());
  TORCH_CHECK(features.sizes() == at::IntArrayRef({xyz.size(0), config.in_channels, xyz.size(1)}),
              "PointNext: features must be [", xyz.size(0), ", ", config.in_channels, ", ",
              xyz.size(1), "], but have shape ", features.sizes());
  std::vector<std::pair<Tensor, Tensor>> stages;
  Tensor points = xyz;
  Tensor x = module_at<nn::SharedMlp>(*this, "encoder.encoder.0.0.convs.0").forward(features);
  for (size_t s = 0; s < config.strides.size(); ++s) {
    const torch::nn::Module& stage = module_at(*this, "encoder.encoder." + std::to_string(s));
    if (s > 0) {
      // Centres are in the order that they were picked, so sampling them again would give the
      // first.
      const Tensor picks =
          s > 1 ? at::arange(points.size(1) / config.strides[s], xyz.options().dtype(at::kInt))
                      .expand({xyz.size(0), -1})
                : Tensor();
      std::tie(points, x) =
          module_at<nn::PointNextSetAbstraction>(stage, "0").forward(points, x, picks);
    }
    Tensor neighbours;
    for (int64_t i = 1; i < config.blocks[s]; ++i) {
      auto& block = module_at<nn::InvResMlp>(stage, std::to_string(i));
      neighbours = i == 1 ? block.query(points) : neighbours;
      x = block.forward(points, x, neighbours);
    }
    stages.emplace_back(points, x);
  }
  for (size_t s = stages.size() - 1; s-- > 0;) {
    x = module_at<nn::PointNextFeaturePropagation>(*this,
                                                   "decoder.decoder." + std::to_string(s) + ".0")
            .forward(stages[s].first, stages[s + 1].first, stages[s].second, x);
  }
  if (config.global_max) {
    x = at::cat({x, std::get<0>(x.max(2, /*keepdim=*/true)).expand_as(x)}, 1);
  }
  x = at::dropout(module_at<nn::SharedMlp>(*this, "head.head.0").forward(x), config.dropout,
                  is_training());
  return module_at<nn::SharedMlp>(*this, "head.head.2").forward(x);
}

void PointNextImpl::pretty_print(std::ostream& stream) const {
  stream << "offgrid::models::PointNext";
}

}  // namespace offgrid::models
