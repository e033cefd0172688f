// Runs molecular dynamics from a structure, and writes the trajectory and its energies.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <vector>

#include <ATen/ATen.h>

#include "common/json_text.h"
#include "common/progress.h"
#include "train_molecules/tasks.h"
#include "train_molecules/verlet.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr double kBoltzmann = 8.617333262e-5;  // eV / K

Tensor masses_of(const Tensor& z) {
  std::vector<double> masses(z.numel());
  std::transform(z.const_data_ptr<int64_t>(), z.const_data_ptr<int64_t>() + z.numel(),
                 masses.begin(), io::atomic_mass);
  return at::tensor(masses, at::kDouble).unsqueeze(1);
}

// From the Maxwell-Boltzmann distribution, less the motion of the centre of mass.
Tensor thermal_velocities(const Tensor& masses, double temperature) {
  const Tensor drawn = at::randn({masses.size(0), 3}, at::kDouble) *
                       (kBoltzmann * temperature * kUnitAcceleration / masses).sqrt();
  return drawn - (drawn * masses).sum(0) / masses.sum();
}

// Each frame reaches the disk at once, so a run that is stopped keeps what it has.
class Recorder {
 public:
  Recorder(const io::XyzFrame& start, Tensor masses, const fs::path& trajectory,
           const fs::path& energies)
      : frame_{.z = start.z, .cell = start.cell, .pbc = start.pbc},
        masses_(std::move(masses)),
        trajectory_(trajectory),
        energies_(energies) {
    energies_ << std::setprecision(15) << "step,time_fs,potential,kinetic,total,temperature\n";
  }

  void record(int64_t step, double time, const MotionState& state) {
    const auto potential = state.energy.item<double>();
    const double kinetic =
        (state.velocities.cpu().square() * masses_).sum().item<double>() / (2 * kUnitAcceleration);
    TORCH_CHECK(std::isfinite(potential + kinetic), "the energy is not finite after step ", step,
                "; try a smaller --timestep");
    frame_.pos = state.pos;
    frame_.forces = state.forces;
    frame_.energy = state.energy;
    frame_.info = {{"time_fs", at::scalar_tensor(time, at::kDouble)},
                   {"kinetic_energy", at::scalar_tensor(kinetic, at::kDouble)}};
    io::write_extxyz(trajectory_, frame_);
    const auto freedoms = static_cast<double>(std::max<int64_t>(3 * masses_.numel() - 3, 1));
    energies_ << step << ',' << time << ',' << potential << ',' << kinetic << ','
              << potential + kinetic << ',' << 2 * kinetic / (freedoms * kBoltzmann) << '\n';
    TORCH_CHECK(trajectory_.flush().good() && energies_.flush().good(),
                "the trajectory or its energies cannot be written");
    first_total_ = step == 0 ? potential + kinetic : first_total_;
    drift_ = std::max(drift_, std::abs(potential + kinetic - first_total_));
  }

  // The furthest that the total energy has been from its first value.
  [[nodiscard]] double drift() const { return drift_; }

 private:
  io::XyzFrame frame_;
  Tensor masses_;
  std::ofstream trajectory_;
  std::ofstream energies_;
  double first_total_ = 0;
  double drift_ = 0;
};

void integrate(VelocityVerlet& verlet, Recorder& recorder, const DynamicsSettings& settings) {
  constexpr int64_t kMostUnchecked = 200;  // an overflow repeats this many steps at most
  ProgressBar bar(0, settings.steps, 0);
  recorder.record(0, 0, verlet.state());
  for (int64_t step = 0; step < settings.steps;) {
    const int64_t count =
        std::min({kMostUnchecked, settings.every - step % settings.every, settings.steps - step});
    try {
      verlet.advance(count);
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "after step ", step, ": ", error.what_without_backtrace());
    }
    bool is_due = false;
    for (const int64_t end = step + count; step < end;) {
      is_due = bar.is_due(++step) || is_due;
    }
    if (step % settings.every == 0 || step == settings.steps) {
      recorder.record(step, static_cast<double>(step) * settings.timestep, verlet.state());
    }
    if (is_due) {
      bar.show(step, c10::str("step ", step, "  drift ", recorder.drift(), " eV"));
    }
  }
}

}  // namespace

void run_dynamics(const Network& network, const DynamicsSettings& settings) {
  const io::XyzFrame start = io::read_extxyz(settings.structure).front();
  check_frame(start, settings.structure.string(), network.cutoff());
  network.check_elements(start.z, settings.structure.string());
  const Tensor masses = masses_of(start.z);
  const at::Device device = settings.device;
  at::manual_seed(settings.seed);
  VelocityVerlet verlet(network,
                        {.z = start.z.to(device),
                         .pos = start.pos.to(device),
                         .cell = start.cell.unsqueeze(0).to(device),
                         .pbc = start.pbc.unsqueeze(0).to(device)},
                        thermal_velocities(masses, settings.temperature).to(device),
                        masses.to(device),
                        {settings.timestep, settings.capacity, settings.captures});
  const auto started = std::chrono::steady_clock::now();
  double drift = 0;
  fs::path energies;
  const fs::path trajectory =
      write_new_file(settings.out / "trajectory.xyz", [&](const fs::path& xyz) {
        energies =
            write_new_file(fs::path(xyz).replace_extension(".csv"), [&](const fs::path& csv) {
              Recorder recorder(start, masses, xyz, csv);
              integrate(verlet, recorder, settings);
              drift = recorder.drift();
            });
      });
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - started;
  std::cout << to_text({{"atoms", start.z.numel()},
                        {"steps", settings.steps},
                        {"timestep_fs", settings.timestep},
                        {"energy_drift_per_atom", drift / static_cast<double>(start.z.numel())},
                        {"capacity", verlet.capacity()},
                        {"overflows", verlet.overflows()},
                        {"trajectory", trajectory.string()},
                        {"energies", energies.string()},
                        {"device", device.str()},
                        {"step_ms", elapsed.count() / static_cast<double>(settings.steps)}})
            << '\n';
}

}  // namespace offgrid::examples
