// What interatomic potentials share: from atoms to energies, forces and stress.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/neighbor_list.h"

namespace offgrid::models {

/// N atoms in B systems, as ops::neighbor_list takes them. All but the first two may be undefined.
struct Atoms {
  at::Tensor z;      ///< int32 or int64 [N]: atomic numbers below 100
  at::Tensor pos;    ///< [N, 3], in the unit of the model's cutoff
  at::Tensor batch;  ///< [N], sorted: each atom's system. Without it there is one
  at::Tensor cell;   ///< [B, 3, 3], a vector in each row
  at::Tensor pbc;    ///< bool [B, 3]: the periodic axes. By default, all of a cell's
  /// B, where there is a `batch` but no `cell`. Giving it saves waiting for the device.
  std::optional<int64_t> batch_size = std::nullopt;
};

/// What a call computes besides the energy, and where its edges come from.
struct PotentialOptions {
  bool forces = true;   ///< they cost a backward pass
  bool stress = false;  ///< needs a cell
  /// A list of these atoms, with the model's cutoff or a larger one. Without it, one is built.
  std::optional<ops::NeighborList> neighbors = std::nullopt;
  /// Of the list that is built, so that only the first call waits for the device. A `batch`
  /// without a `cell` needs `batch_size` too.
  std::optional<int64_t> capacity = std::nullopt;
};

/// What was not asked for is undefined.
struct Prediction {
  at::Tensor energy;  ///< of each system: [B] or [B, 1], as the model says
  at::Tensor forces;  ///< [N, 3]: the negative gradient of the energy in `pos`
  at::Tensor stress;  ///< [B, 3, 3]: the sum of dE/dv (x) v over the edges, over the volume
};

/// A network that gives energies, from which this derives the rest. A model of your own overrides
/// `cutoff`, `energy_of` and `stored_cutoff`.
class Potential {
 public:
  virtual ~Potential() = default;

  /// While gradients are on, all three results are differentiable, as training on forces needs.
  /// Under NoGradGuard or InferenceMode they are not, which is faster. Geometry is computed in
  /// float32, or in float64 for a float64 model, which is then the dtype of forces and stress. Two
  /// atoms at one place are an error.
  Prediction forward(const Atoms& atoms, const PotentialOptions& options = {});

  /// Atoms nearer than this are joined by an edge. It is in the unit of the positions.
  [[nodiscard]] virtual double cutoff() const = 0;

 protected:
  /// The atoms and their edges, as `energy_of` gets them. Forces flow through the last two.
  struct Geometry {
    at::Tensor z;         ///< [N]: atomic numbers
    at::Tensor indptr;    ///< [B + 1]: where each system's atoms start
    ops::GraphPlan plan;  ///< the edges, from neighbour to centre
    at::Tensor vectors;   ///< [E, 3]
    at::Tensor lengths;   ///< [E]
  };

  /// `name` starts the error messages, and must outlive the model.
  explicit Potential(std::string_view name) : name_(name) {}

  /// [B] or [B, 1].
  virtual at::Tensor energy_of(const Geometry& geometry) = 0;
  /// A floating buffer that ends in the cutoff. Loaded weights must agree with the config.
  [[nodiscard]] virtual const at::Tensor& stored_cutoff() const = 0;

 private:
  void check_stored_cutoff();
  Geometry geometry_of(const Atoms& atoms, const PotentialOptions& options);

  std::string_view name_;
  // Reading the buffer waits for the device, so it is done once for each change.
  uint64_t checked_ = 0;
};

}  // namespace offgrid::models
