// The model trains for a fixed number of epochs and is tested once, at the end, so nothing is
// chosen on the test frames.
#include <algorithm>
#include <cmath>
#include <vector>

#include <ATen/ATen.h>

#include "offgrid/ops/indptr.h"
#include "offgrid/train/fused_adam.h"

#include "train_molecules/batches.h"
#include "train_molecules/parity_plot.h"
#include "train_molecules/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The length of each atom's force error, and not its square, so that a few large errors do not set
// the step. An energy's error grows as the root of its atoms.
Tensor force_loss(const Network& network, const StructureBatch& batch) {
  constexpr double kEnergyWeight = 0.1;
  constexpr double kSmallestSquare = 1e-12;  // keeps the root differentiable
  const models::Prediction predicted = network.predict(batch.atoms, {.capacity = batch.capacity});
  const int64_t members = batch.energy.numel();
  const Tensor lengths =
      ((predicted.forces - batch.forces).square().sum(1) + kSmallestSquare).sqrt();
  const Tensor energies = (predicted.energy.narrow(0, 0, members) - batch.energy).abs();
  return ((lengths * batch.shares).sum() +
          kEnergyWeight * (energies * batch.counts.rsqrt()).sum()) /
         members;
}

// For all structures, in float64 on the CPU.
models::Prediction predict_all(const Network& network, const StructureBatches& batches,
                               int64_t count, int64_t batch_size, bool with_forces) {
  const at::NoGradGuard no_gradient;
  std::vector<Tensor> energies;
  std::vector<Tensor> forces;
  for (const Tensor& members : at::arange(count, at::kLong).split(batch_size)) {
    const models::Prediction predicted = network.predict(
        batches.join(members, batches.exact_size(members)).atoms, {.forces = with_forces});
    energies.push_back(predicted.energy.narrow(0, 0, members.numel()));
    forces.push_back(predicted.forces);
  }
  return {at::cat(energies).cpu(),
          with_forces ? at::cat(forces).to(at::kCPU, at::kDouble) : Tensor()};
}

// Gives each element the energy that best explains what the model leaves of the training set's.
void fit_elements(const Network& network, const Structures& set, const StructureBatches& batches,
                  int64_t batch_size) {
  constexpr int64_t kElements = 100;
  const Tensor composition = (ops::expand_indptr(set.indptr) * kElements + set.z)
                                 .bincount({}, set.size() * kElements)
                                 .view({-1, kElements})
                                 .to(at::kDouble);
  const Tensor left =
      set.energy - predict_all(network, batches, set.size(), batch_size, false).energy;
  network.shift_elements(
      std::get<0>(at::linalg_lstsq(composition, left.unsqueeze(1), 1e-10, "gelsd")));
}

}  // namespace

void learn_forces(Trainer& trainer, Network& network, const ForceData& data,
                  const ForceSettings& settings) {
  Configuration& config = trainer.config();
  if (settings.epochs > 0 || !config.saved().has_value()) {
    network.learn_elements(config, data.train.z);
  }
  network.check_elements(data.test.z, "the test set");
  const StructureBatches batches(data.train, network.cutoff(), trainer.device());
  TORCH_CHECK(batches.largest_size(1).edges > 0,
              "no two atoms of the training set are within the cutoff of ", network.cutoff(),
              "; --cutoff is in the data's unit of length");
  if (!config.saved().has_value()) {
    // So that the first forces are small beside the true ones, whatever their unit.
    network.scale_last_layer(0.1 * data.train.forces.square().mean().sqrt().item<double>());
    fit_elements(network, data.train, batches, settings.batch_size);
  }
  const bool pads = batches.pads_well(settings.batch_size + 1);
  train::FusedAdamW optimizer(train::unique_parameters(network.module()),
                              torch::optim::AdamWOptions().weight_decay(settings.weight_decay));
  trainer.fit({.model = &network.module(),
               .optimizer = &optimizer,
               .samples = data.train.size(),
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.02),
               .loss =
                   [&](const Tensor& members, int64_t /*step*/) {
                     return force_loss(
                         network, batches.join(members, pads ? batches.largest_size(members.numel())
                                                             : batches.exact_size(members)));
                   },
               .steady_from = pads ? std::optional<int64_t>(0) : std::nullopt,
               .max_gradient_norm = settings.max_gradient_norm});
  if (settings.epochs > 0) {
    fit_elements(network, data.train, batches, settings.batch_size);
  }

  const models::Prediction tested =
      predict_all(network, {data.test, network.cutoff(), trainer.device()}, data.test.size(),
                  settings.batch_size, true);
  trainer.save(network.module(), Picture{"forces.svg", [&](const std::filesystem::path& path) {
                                           draw_parity_plot(path, data.test.forces, tested.forces);
                                         }});
  const Tensor force_errors = tested.forces - data.test.forces;
  const Tensor energy_errors = (tested.energy - data.test.energy).abs();
  trainer.report({{"data", data.name},
                  {"model", network.name()},
                  {"train_frames", data.train.size()},
                  {"test_frames", data.test.size()},
                  {"epochs", settings.epochs},
                  {"test_force_mae", force_errors.abs().mean().item<double>()},
                  {"test_force_rmse", std::sqrt(force_errors.square().mean().item<double>())},
                  {"test_energy_mae", energy_errors.mean().item<double>()},
                  {"test_energy_mae_per_atom",
                   (energy_errors / data.test.indptr.diff()).mean().item<double>()}});
}

}  // namespace offgrid::examples
