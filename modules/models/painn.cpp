#include "offgrid/models/painn.h"

#include <cmath>
#include <numbers>
#include <string>
#include <utility>
#include <vector>

#include <ATen/ATen.h>
#include <torch/nn/modules/embedding.h>

#include "offgrid/nn/module_tree.h"
#include "offgrid/ops/messages.h"
#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

#include "buffers.h"

namespace offgrid::models {
namespace {

using at::Tensor;

constexpr int64_t kPaiNNElements = 100;
constexpr std::string_view kOutputNet = "output_modules.0.outnet";
constexpr std::string_view kOffsets = "postprocessors.1";

// Unlike a ModuleList, it still shares a layer after clone().
template <class Holder>
class Layers : public torch::nn::Cloneable<Layers<Holder>> {
 public:
  Layers(int64_t count, bool is_shared, std::function<Holder()> make)
      : count_(count), is_shared_(is_shared), make_(std::move(make)) {
    Layers::reset();
  }

  void reset() override {
    layers.clear();
    for (int64_t i = 0; i < count_; ++i) {
      layers.push_back(
          this->register_module(std::to_string(i), is_shared_ && i > 0 ? layers.front() : make_()));
    }
  }

  std::vector<Holder> layers;

 private:
  int64_t count_;
  bool is_shared_;
  std::function<Holder()> make_;
};

class EnergyOffsets : public torch::nn::Cloneable<EnergyOffsets> {
 public:
  EnergyOffsets() { EnergyOffsets::reset(); }

  void reset() override {
    mean = register_buffer("mean", at::zeros({}, at::kDouble));
    atomref = register_buffer("atomref", at::zeros({kPaiNNElements}));
  }
  void to(at::Device device, bool non_blocking) override { Module::to(device, non_blocking); }
  void to(at::ScalarType dtype, bool non_blocking) override {
    if (dtype == at::kDouble) {
      Module::to(dtype, non_blocking);
    }
  }
  void to(at::Device device, at::ScalarType dtype, bool non_blocking) override {
    to(device, non_blocking);
    to(dtype, non_blocking);
  }

  Tensor mean;
  Tensor atomref;
};

}  // namespace

class PaiNNImpl::Representation : public torch::nn::Cloneable<Representation> {
 public:
  explicit Representation(const PaiNNConfig& config) : config_(config) { Representation::reset(); }

  void reset() override {
    const int64_t channels = config_.n_atom_basis;
    const int64_t layers = config_.n_interactions;
    cutoff_fn = register_module(
        "cutoff_fn",
        std::make_shared<Buffers>(Buffers::Named{{"cutoff", at::full({1}, config_.cutoff)}}));
    radial_basis_ = register_module("radial_basis", std::make_shared<Buffers>(basis_constants()));
    embedding_ = register_module("embedding", torch::nn::Embedding(kPaiNNElements, channels));
    filter_net_ = register_module(
        "filter_net",
        nn::dense_layer(config_.n_rbf, 3 * channels * (config_.shared_filters ? 1 : layers)));
    interactions_ =
        register_module("interactions", std::make_shared<Layers<nn::PaiNNInteraction>>(
                                            layers, config_.shared_interactions,
                                            [channels] { return nn::PaiNNInteraction(channels); }));
    mixing_ = register_module(
        "mixing", std::make_shared<Layers<nn::PaiNNMixing>>(
                      layers, config_.shared_interactions, [channels, epsilon = config_.epsilon] {
                        return nn::PaiNNMixing(channels, epsilon);
                      }));
  }

  // A column of ones in the basis carries the filters' bias.
  Tensor forward(const Geometry& geometry) {
    const Tensor lengths = geometry.lengths.unsqueeze(1);
    const Buffers& constants = *radial_basis_;
    const Tensor basis =
        config_.radial_basis == RadialBasis::kGaussian
            ? ops::radial_basis(geometry.lengths, constants[0], constants[1], config_.cutoff)
            : at::constant_pad_nd((lengths * constants[0]).sin() / lengths, {0, 1}, 1) *
                  nn::cosine_envelope(lengths, config_.cutoff);
    const Tensor direction = geometry.vectors / lengths;
    const std::vector<Tensor> weights =
        at::cat({filter_net_->weight, filter_net_->bias.unsqueeze(1)}, 1)
            .split(3 * config_.n_atom_basis);
    nn::PaiNNFeatures features{.q = ops::gather_groups(embedding_->weight, geometry.z, 0)};
    for (size_t i = 0; i < mixing_->layers.size(); ++i) {
      features = mixing_->layers[i](interactions_->layers[i](
          features, geometry.plan, basis, weights[config_.shared_filters ? 0 : i], direction));
    }
    return features.q;
  }

  std::shared_ptr<Buffers> cutoff_fn;

 private:
  [[nodiscard]] Buffers::Named basis_constants() const {
    const int64_t count = config_.n_rbf;
    if (config_.radial_basis == RadialBasis::kBessel) {
      return {{"freqs", at::arange(1, count + 1) * (std::numbers::pi / config_.cutoff)}};
    }
    return {{"offsets", at::linspace(0, config_.cutoff, count)},
            {"widths", at::full({count}, config_.cutoff / static_cast<double>(count - 1))}};
  }

  PaiNNConfig config_;
  std::shared_ptr<Buffers> radial_basis_;
  torch::nn::Embedding embedding_{nullptr};
  torch::nn::Linear filter_net_{nullptr};
  std::shared_ptr<Layers<nn::PaiNNInteraction>> interactions_;
  std::shared_ptr<Layers<nn::PaiNNMixing>> mixing_;
};

PaiNNImpl::PaiNNImpl(PaiNNConfig config_) : Potential("PaiNN"), config(config_) {
  PaiNNImpl::reset();
}

void PaiNNImpl::reset() {
  TORCH_CHECK(config.n_atom_basis > 1 && config.n_interactions > 0 &&
                  config.n_rbf > (config.radial_basis == RadialBasis::kGaussian ? 1 : 0),
              "PaiNN: n_atom_basis and a Gaussian n_rbf must be 2 or more, and n_interactions 1 or "
              "more");
  TORCH_CHECK(config.cutoff > 0 && std::isfinite(config.cutoff) && config.epsilon > 0,
              "PaiNN: cutoff and epsilon must be positive and finite, but are ", config.cutoff,
              " and ", config.epsilon);
  representation_ = register_module("representation", std::make_shared<Representation>(config));
  nn::add_module(*this, kOutputNet,
                 nn::DenseNet(config.n_atom_basis, config.n_atom_basis / 2, 1).ptr());
  nn::add_module(*this, kOffsets, std::make_shared<EnergyOffsets>());
}

const Tensor& PaiNNImpl::energy_mean() const {
  return nn::module_at(*this, kOffsets).as<EnergyOffsets>()->mean;
}

const Tensor& PaiNNImpl::atomref() const {
  return nn::module_at(*this, kOffsets).as<EnergyOffsets>()->atomref;
}

const Tensor& PaiNNImpl::stored_cutoff() const { return (*representation_->cutoff_fn)[0]; }

Tensor PaiNNImpl::energy_of(const Geometry& geometry) {
  const Tensor learned =
      nn::module_at<nn::DenseNet>(*this, kOutputNet).forward(representation_->forward(geometry));
  const Tensor offsets =
      ops::gather_groups(atomref().to(at::kDouble) + energy_mean(), geometry.z, 0);
  return ops::segment_sum_csr(learned.squeeze(1) + offsets, geometry.indptr);
}

PaiNNConfig PaiNNConfig::of(const train::NamedTensors& weights) {
  const auto stored = [&](const std::string& name, int64_t axes) {
    const auto found = weights.find("representation." + name);
    TORCH_CHECK(found != weights.end() && found->second.dim() == axes && found->second.numel() > 0,
                "PaiNN: the weights lack representation.", name, " with ", axes, " axes");
    return found->second;
  };
  const auto mixer = [](int64_t layer) {
    return c10::str("mixing.", layer, ".mu_channel_mix.weight");
  };
  const Tensor filters = stored("filter_net.weight", 2);
  PaiNNConfig config{.n_atom_basis = stored("embedding.weight", 2).size(1),
                     .n_interactions = 1,
                     .n_rbf = filters.size(1),
                     .cutoff = stored("cutoff_fn.cutoff", 1)[0].item<double>()};
  while (weights.contains("representation." + mixer(config.n_interactions))) {
    ++config.n_interactions;
  }
  if (weights.contains("representation.radial_basis.freqs")) {
    config.radial_basis = RadialBasis::kBessel;
  }
  if (config.n_interactions > 1) {
    config.shared_filters = filters.size(0) == 3 * config.n_atom_basis;
    config.shared_interactions = stored(mixer(0), 2).equal(stored(mixer(1), 2));
  }
  return config;
}

PaiNN load_painn(const std::filesystem::path& path) {
  const train::NamedTensors weights = io::read_safetensors(path).tensors;
  PaiNN model(PaiNNConfig::of(weights));
  train::load_state_dict(*model, weights);
  model->eval();
  return model;
}

}  // namespace offgrid::models
