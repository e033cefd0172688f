// What train_molecules can do. Each prints one line of JSON.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "common/trainer.h"
#include "train_molecules/network.h"
#include "train_molecules/structures.h"

namespace offgrid::examples {

struct ForceData {
  std::string name;
  Structures train;
  Structures test;
};

struct ForceSettings {
  int64_t epochs;
  int64_t batch_size;
  double learning_rate;
  double weight_decay;
  std::optional<double> max_gradient_norm;
};

void learn_forces(Trainer& trainer, Network& network, const ForceData& data,
                  const ForceSettings& settings);

struct DynamicsSettings {
  std::filesystem::path structure;
  std::filesystem::path out;
  at::Device device;
  int64_t steps;
  int64_t every;       // steps between frames
  double timestep;     // in femtoseconds
  double temperature;  // of the first velocities, in kelvins
  std::optional<int64_t> capacity;
  int64_t seed;
  bool captures;
};

void run_dynamics(const Network& network, const DynamicsSettings& settings);

}  // namespace offgrid::examples
