#include "train_molecules/verlet.h"

#include <utility>

#include <ATen/ATen.h>

#include "offgrid/runtime.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

int64_t with_headroom(int64_t edges) { return edges + edges / 8 + 16; }

}  // namespace

VelocityVerlet::VelocityVerlet(const Network& network, models::Atoms atoms,
                               const Tensor& velocities, const Tensor& masses,
                               const Options& options)
    : network_(&network),
      options_(options),
      atoms_(std::move(atoms)),
      state_{atoms_.pos.clone(), velocities.clone(), at::empty_like(velocities),
             velocities.new_empty({1})},
      half_kicks_(options.timestep / 2 * kUnitAcceleration / masses),
      most_edges_(at::zeros({}, velocities.options().dtype(at::kLong))),
      call_(velocities.device(), "train_molecules") {
  atoms_.pos = state_.pos;
  update_forces({});
  capacity_ = options.capacity.value_or(with_headroom(most_edges_.item<int64_t>()));
}

void VelocityVerlet::update_forces(const ops::NeighborListOptions& list_options) {
  const at::NoGradGuard no_gradient;
  const ops::NeighborList list = ops::neighbor_list(state_.pos, network_->cutoff(), atoms_.cell,
                                                    atoms_.pbc, std::nullopt, list_options);
  most_edges_.clamp_min_(list.count);
  const models::Prediction predicted = network_->predict(atoms_, {.neighbors = list});
  state_.forces.copy_(predicted.forces);
  state_.energy.copy_(predicted.energy);
}

void VelocityVerlet::step() {
  state_.velocities.addcmul_(state_.forces, half_kicks_);
  state_.pos.add_(state_.velocities, options_.timestep);
  update_forces({.capacity = capacity_, .allow_overflow = true});
  state_.velocities.addcmul_(state_.forces, half_kicks_);
}

void VelocityVerlet::advance(int64_t steps) {
  const std::vector<Tensor> live{state_.pos, state_.velocities, state_.forces};
  const Tensor checked = at::stack(live);
  while (true) {
    most_edges_.zero_();
    for (int64_t i = 0; i < steps; ++i) {
      if (options_.captures) {
        call_([this] { step(); });
      } else {
        step();
      }
    }
    const auto needed = most_edges_.item<int64_t>();
    synchronize();
    if (needed <= capacity_) {
      return;
    }
    for (size_t i = 0; i < live.size(); ++i) {
      live[i].copy_(checked[static_cast<int64_t>(i)]);
    }
    capacity_ = with_headroom(needed);
    ++overflows_;
    call_ = train::CapturedCall(checked.device(), "train_molecules");
  }
}

}  // namespace offgrid::examples
