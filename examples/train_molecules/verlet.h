// Velocity Verlet at constant energy, in eV, angstroms, daltons and femtoseconds.
#pragma once

#include <cstdint>
#include <optional>

#include "offgrid/train/captured_call.h"

#include "train_molecules/network.h"

namespace offgrid::examples {

// Of a force in eV / angstrom on one dalton, in angstrom / fs^2.
constexpr double kUnitAcceleration = 9.64853321e-3;

struct MotionState {
  at::Tensor pos;  // float64, as are the rest
  at::Tensor velocities;
  at::Tensor forces;
  at::Tensor energy;
};

// A step, with its neighbour list, is one CUDA graph on tensors that stay in place.
class VelocityVerlet {
 public:
  struct Options {
    double timestep;
    std::optional<int64_t> capacity;  // of the first list
    bool captures;
  };

  // `masses` is [N, 1]. The network must outlive this.
  VelocityVerlet(const Network& network, models::Atoms atoms, const at::Tensor& velocities,
                 const at::Tensor& masses, const Options& options);

  // Waits for the device at the end. If a list overflowed, it takes the steps again with more room.
  void advance(int64_t steps);

  [[nodiscard]] const MotionState& state() const { return state_; }
  [[nodiscard]] int64_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t overflows() const { return overflows_; }

 private:
  void update_forces(const ops::NeighborListOptions& list_options);
  void step();

  const Network* network_;
  Options options_;
  models::Atoms atoms_;
  MotionState state_;
  at::Tensor half_kicks_;  // the change of velocity in half a step, for each unit of force
  at::Tensor most_edges_;  // since the last check
  int64_t capacity_ = 0;
  int64_t overflows_ = 0;
  train::CapturedCall call_;
};

}  // namespace offgrid::examples
