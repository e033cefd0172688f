// PaiNN (Schuett et al., 2021), under the parameter names of SchNetPack's whole model.
#pragma once

#include <cstdint>
#include <filesystem>

#include "offgrid/models/potential.h"
#include "offgrid/nn/atomistic.h"
#include "offgrid/train/weights.h"

namespace offgrid::models {

/// The functions in which an edge's length is expanded.
enum class RadialBasis : uint8_t { kGaussian, kBessel };

/// The sizes of a PaiNN, under SchNetPack's names.
struct PaiNNConfig {
  int64_t n_atom_basis = 128;  ///< F, the channels of an atom's scalars and of its vectors
  int64_t n_interactions = 3;  ///< layers, each a message and an update
  int64_t n_rbf = 20;          ///< the radial functions
  double cutoff = 5;           ///< the longest edge, in the unit of the positions
  RadialBasis radial_basis = RadialBasis::kGaussian;  ///< either is multiplied by a cosine envelope
  bool shared_interactions = false;  ///< all layers are one, stored under each number
  bool shared_filters = false;       ///< all layers use the same filters
  double epsilon = 1e-8;             ///< keeps the length of a zero vector differentiable

  /// All but `epsilon`, from the names and shapes of a model's tensors.
  static PaiNNConfig of(const train::NamedTensors& weights);
};

/// The energy is float64 [B], since each atom adds `energy_mean` and its element's `atomref`, which
/// may be thousands of times the rest.
// NOLINTNEXTLINE(misc-multiple-inheritance): Cloneable fixes a module's own base.
class PaiNNImpl : public torch::nn::Cloneable<PaiNNImpl>, public Potential {
 public:
  explicit PaiNNImpl(PaiNNConfig config_ = {});

  [[nodiscard]] double cutoff() const override { return config.cutoff; }
  void reset() override;

  /// @{
  /// The buffers `postprocessors.1.mean`, a float64 scalar, and `postprocessors.1.atomref` [100].
  /// Both start as zeros, and `to` does not narrow them.
  [[nodiscard]] const at::Tensor& energy_mean() const;
  [[nodiscard]] const at::Tensor& atomref() const;
  /// @}

  PaiNNConfig config;

 protected:
  at::Tensor energy_of(const Geometry& geometry) override;
  [[nodiscard]] const at::Tensor& stored_cutoff() const override;

 private:
  class Representation;

  std::shared_ptr<Representation> representation_;
};
TORCH_MODULE(PaiNN);

/// In eval mode, from a safetensors file, or a folder that holds `model.safetensors`.
PaiNN load_painn(const std::filesystem::path& path);

}  // namespace offgrid::models
