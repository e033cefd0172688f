#include "train_molecules/network.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "offgrid/io/extxyz.h"
#include "offgrid/models/painn.h"
#include "offgrid/models/schnet.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// Weights from elsewhere have no record of their options.
const train::NamedTensors* foreign_weights(const Configuration& config) {
  const std::optional<SavedRun>& saved = config.saved();
  return saved.has_value() && saved->record.model.empty() ? &saved->weights : nullptr;
}

models::PaiNN make_painn(Configuration& config, const Network::Usual& sizes) {
  using models::RadialBasis;
  const train::NamedTensors* weights = foreign_weights(config);
  const models::PaiNNConfig usual =
      weights != nullptr ? models::PaiNNConfig::of(*weights)
                         : models::PaiNNConfig{.n_atom_basis = sizes.hidden,
                                               .cutoff = sizes.cutoff,
                                               .shared_interactions = sizes.shared_interactions};
  const bool is_bessel = config.inherit("bessel", usual.radial_basis == RadialBasis::kBessel);
  return models::PaiNN(models::PaiNNConfig{
      .n_atom_basis = config.integer(Part::kModel, "hidden", 2, usual.n_atom_basis),
      .n_interactions = config.integer(Part::kModel, "layers", 1, usual.n_interactions),
      .n_rbf = config.integer(Part::kModel, "basis", 2, usual.n_rbf),
      .cutoff = config.positive(Part::kModel, "cutoff", usual.cutoff),
      .radial_basis = is_bessel ? RadialBasis::kBessel : RadialBasis::kGaussian,
      .shared_interactions = config.inherit("shared_interactions", usual.shared_interactions),
      .shared_filters = config.inherit("shared_filters", usual.shared_filters)});
}

models::SchNet make_schnet(Configuration& config, const Network::Usual& usual) {
  const int64_t hidden = config.integer(Part::kModel, "hidden", 2, usual.hidden);
  return models::SchNet(
      models::SchNetConfig{.hidden_channels = hidden,
                           .num_filters = hidden,
                           .num_interactions = config.integer(Part::kModel, "layers", 1, 3),
                           .num_gaussians = config.integer(Part::kModel, "basis", 2, 50),
                           .cutoff = config.positive(Part::kModel, "cutoff", usual.cutoff),
                           .atomref = at::zeros({100})});
}

std::vector<int64_t> elements_in(const Tensor& z) {
  const Tensor found = z.bincount().nonzero().flatten().contiguous();
  return {found.const_data_ptr<int64_t>(), found.const_data_ptr<int64_t>() + found.numel()};
}

}  // namespace

double Network::cutoff_for(Configuration& config, double usual_cutoff) {
  const train::NamedTensors* weights = foreign_weights(config);
  const bool is_painn = weights != nullptr && weights->contains("representation.cutoff_fn.cutoff");
  return config.positive(Part::kModel, "cutoff",
                         is_painn ? models::PaiNNConfig::of(*weights).cutoff : usual_cutoff);
}

Network::Network(Configuration& config, const Usual& usual, at::Device device)
    : name_(config.choose_model("model", {{"painn", "painn"}, {"schnet", "schnet"}}, "painn")),
      energy_scale_(config.positive(Part::kData, "energy-scale", 1)),
      elements_(config.inherit("elements", std::vector<int64_t>())) {
  const auto adopt = [&](const auto& model) {
    module_ = model.ptr();
    potential_ = model.ptr().get();
  };
  if (name_ == "painn") {
    adopt(make_painn(config, usual));
  } else {
    adopt(make_schnet(config, usual));
  }
  module_->to(device);
}

models::Prediction Network::predict(const models::Atoms& atoms,
                                    const models::PotentialOptions& options) const {
  models::Prediction result = potential_->forward(atoms, options);
  result.energy = result.energy.flatten().to(at::kDouble);
  if (energy_scale_ != 1) {
    result.energy = result.energy * energy_scale_;
    result.forces = options.forces ? result.forces * energy_scale_ : result.forces;
  }
  return result;
}

void Network::check_elements(const Tensor& z, const std::string& where) const {
  for (const int64_t element : elements_in(z)) {
    TORCH_CHECK(elements_.empty() || std::ranges::count(elements_, element) > 0, where, ": has ",
                io::element_symbol(element), ", an element that the model was not trained on");
  }
}

void Network::learn_elements(Configuration& config, const Tensor& z) {
  if (foreign_weights(config) == nullptr && (!config.saved().has_value() || !elements_.empty())) {
    elements_ = elements_in(at::cat({z, at::tensor(elements_, at::kLong)}));
    config.set("elements", elements_);
  }
}

void Network::shift_elements(const Tensor& energies) const {
  const auto* painn = module_->as<models::PaiNN>();
  const Tensor table =
      painn != nullptr ? painn->atomref() : module_->as<models::SchNet>()->atomref->weight.detach();
  table.add_((energies / energy_scale_).to(table.device()).view_as(table));
}

void Network::scale_last_layer(double factor) const {
  module_->named_parameters()[name_ == "painn" ? "output_modules.0.outnet.1.weight" : "lin2.weight"]
      .detach()
      .mul_(factor);
}

}  // namespace offgrid::examples
