#include "offgrid/models/spunet.h"

#include <algorithm>
#include <string>
#include <utility>

#include <ATen/ATen.h>

#include "sparse_units.h"

namespace offgrid::models {
namespace {

using at::Tensor;
using nn::module_at;
using nn::SparseBatchNorm;
using nn::SparseConvOptions;
using nn::SubMConv;
using ops::SparseTensor;
using torch::nn::Module;

void add_residual_block(Module& root, const std::string& name, int64_t in, int64_t out) {
  if (in != out) {
    nn::add_module(root, name + ".proj",
                   sparse_unit<SubMConv>({in, out, 1}, ops::Activation::none()));
  }
  nn::add_module(root, name + ".conv1", SubMConv(SparseConvOptions(in, out, 3).bias(false)).ptr());
  nn::add_module(root, name + ".bn1", SparseBatchNorm(out, ops::Activation::relu()).ptr());
  nn::add_module(root, name + ".conv2", SubMConv(SparseConvOptions(out, out, 3).bias(false)).ptr());
  nn::add_module(root, name + ".bn2", SparseBatchNorm(out).ptr());
}

SparseTensor run_residual_blocks(const Module& stage, int64_t count, SparseTensor x) {
  for (int64_t i = 0; i < count; ++i) {
    const Module& block = module_at(stage, "block" + std::to_string(i));
    SparseTensor y = module_at<SparseBatchNorm>(block, "bn1")
                         .forward(module_at<SubMConv>(block, "conv1").forward(x));
    y = module_at<SparseBatchNorm>(block, "bn2")
            .forward(module_at<SubMConv>(block, "conv2").forward(y));
    const SparseTensor residual =
        y.features.size(1) == x.features.size(1) ? x : run_unit(block, "proj", x);
    x = y.with_features((y.features + residual.features).relu_());
  }
  return x;
}

// Pointcept's margin keeps the odd edge of every level's grid away from the sites.
ops::Sites sites_with_margin(const Tensor& indices) {
  constexpr int64_t kMargin = 96;
  TORCH_CHECK(indices.dim() == 2 && indices.size(1) == 4,
              "SpUNet: indices must be [V, 4], but have shape ", indices.sizes());
  const Tensor largest = at::constant_pad_nd(indices, {0, 0, 0, 1}).amax(0).cpu().to(at::kLong);
  const auto* most = largest.const_data_ptr<int64_t>();
  // A bad row throws as soon as the first strided map has waited for the device.
  return ops::Sites::enqueue(indices, {most[1] + kMargin, most[2] + kMargin, most[3] + kMargin},
                             most[0] + 1);
}

}  // namespace

SpUNetImpl::SpUNetImpl(SpUNetConfig config_) : config(std::move(config_)) { SpUNetImpl::reset(); }

void SpUNetImpl::reset() {
  const std::vector<int64_t>& channels = config.channels;
  TORCH_CHECK(!channels.empty() && channels.size() % 2 == 0 &&
                  config.layers.size() == channels.size() && std::ranges::min(config.layers) >= 1,
              "SpUNet: channels and layers must have one even length, with at least one block in "
              "each stage, but are ",
              at::IntArrayRef(channels), " and ", at::IntArrayRef(config.layers));
  nn::add_module(*this, "conv_input",
                 sparse_unit<SubMConv>({config.in_channels, config.base_channels, 5}));
  for (size_t s = 0; s < channels.size() / 2; ++s) {
    const size_t up = channels.size() - 1 - s;
    const int64_t skip = s == 0 ? config.base_channels : channels[s - 1];
    const std::string stage = std::to_string(s);
    nn::add_module(*this, "down." + stage,
                   sparse_unit<nn::SparseConv>(SparseConvOptions(skip, channels[s], 2).stride(2)));
    for (int64_t i = 0; i < config.layers[s]; ++i) {
      add_residual_block(*this, c10::str("enc.", s, ".block", i), channels[s], channels[s]);
    }
    nn::add_module(*this, "up." + stage,
                   sparse_unit<nn::SparseInverseConv>({channels[up - 1], channels[up], 2}));
    for (int64_t i = 0; i < config.layers[up]; ++i) {
      add_residual_block(*this, c10::str("dec.", s, ".block", i),
                         channels[up] + (i == 0 ? skip : 0), channels[up]);
    }
  }
  nn::add_module(*this, "final", SubMConv(channels.back(), config.num_classes, 1).ptr());

  const at::NoGradGuard no_gradient;
  for (const auto& module : modules(/*include_self=*/false)) {
    if (auto* layer = module->as<SubMConv>()) {
      layer->weight.normal_(0, 0.02);
    }
  }
  module_at<SubMConv>(*this, "final").bias.zero_();
}

Tensor SpUNetImpl::forward(const Tensor& features, const Tensor& indices) {
  const size_t stages = config.channels.size() / 2;
  const ops::Sites sites = sites_with_margin(indices);
  // Each of these maps waits for the device, which costs least while no layer is queued.
  ops::Sites coarsest = sites;
  for (size_t s = 0; s < stages; ++s) {
    coarsest = coarsest.strided_map({.kernel_size = 2, .stride = 2}).output();
  }
  SparseTensor x = run_unit(*this, "conv_input", {features, sites});
  std::vector<Tensor> skips;
  for (size_t s = 0; s < stages; ++s) {
    const std::string stage = std::to_string(s);
    skips.push_back(x.features);
    x = run_residual_blocks(module_at(*this, "enc." + stage), config.layers[s],
                            run_unit(*this, "down." + stage, x));
  }
  for (size_t s = stages; s-- > 0; skips.pop_back()) {
    const std::string stage = std::to_string(s);
    x = run_unit(*this, "up." + stage, x);
    x.features = at::cat({x.features, skips.back()}, 1);
    x = run_residual_blocks(module_at(*this, "dec." + stage), config.layers[2 * stages - 1 - s], x);
  }
  return module_at<SubMConv>(*this, "final").forward(x).features;
}

void SpUNetImpl::pretty_print(std::ostream& stream) const { stream << "offgrid::models::SpUNet"; }

}  // namespace offgrid::models
