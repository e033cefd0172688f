// SchNet (Schuett et al., 2017), under PyG's parameter names and without its dipole head.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <torch/nn/modules/embedding.h>

#include "offgrid/models/potential.h"
#include "offgrid/nn/atomistic.h"
#include "offgrid/nn/list_of.h"

namespace offgrid::models {

/// The sizes of a SchNet, under PyG's names.
struct SchNetConfig {
  int64_t hidden_channels = 128;  ///< the features of an atom; 2 or more
  int64_t num_filters = 128;      ///< the channels of a message
  int64_t num_interactions = 6;   ///< rounds of message passing
  int64_t num_gaussians = 50;     ///< that expand an edge's length; 2 or more
  double cutoff = 10;             ///< the longest edge, in the unit of the positions
  std::string readout = "add";    ///< or "mean", over a system's atoms
  /// @{
  /// An atom's energy is multiplied by `std`, and then `mean` is added.
  double mean = 0;
  double std = 1;
  /// @}
  /// [100] or [100, 1], or undefined: an energy for each element, which is added last and trained.
  at::Tensor atomref = {};  // NOLINT(readability-redundant-member-init)
  /// Whether filters are interpolated in a table, as nn::expand_lengths describes.
  std::optional<bool> tabulates = std::nullopt;
};

/// The energy is [B, 1].
///
///     Prediction result = SchNet(SchNetConfig{.cutoff = 5})->forward({z, pos});
// NOLINTNEXTLINE(misc-multiple-inheritance): Cloneable fixes a module's own base.
class SchNetImpl : public torch::nn::Cloneable<SchNetImpl>, public Potential {
 public:
  explicit SchNetImpl(SchNetConfig config_ = {});

  [[nodiscard]] double cutoff() const override { return config.cutoff; }
  void reset() override;

  SchNetConfig config;
  torch::nn::Embedding embedding{nullptr};         ///< its row 0 gets no gradient
  nn::ListOf<nn::SchNetInteraction> interactions;  ///< each adds to the atoms' features
  /// @{
  /// From an atom's features, through half as many and a shifted softplus, to its energy.
  torch::nn::Linear lin1{nullptr};
  torch::nn::Linear lin2{nullptr};
  /// @}
  torch::nn::Embedding atomref{nullptr};  ///< [100, 1]; empty unless the config has one

 protected:
  at::Tensor energy_of(const Geometry& geometry) override;
  [[nodiscard]] const at::Tensor& stored_cutoff() const override;

 private:
  std::shared_ptr<class Buffers> distance_expansion_;
};
TORCH_MODULE(SchNet);

}  // namespace offgrid::models
