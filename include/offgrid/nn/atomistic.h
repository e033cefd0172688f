// The layers of interatomic potentials: SchNet's under PyG's parameter names, and PaiNN's under
// SchNetPack's. All are differentiable to any order. There are N atoms, E edges and F channels.
// Weights are glorot, and biases zero.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "offgrid/ops/graph.h"

namespace offgrid::nn {

/// (1 + cos(pi d / cutoff)) / 2 for each length d below the cutoff, and 0 from there on.
at::Tensor cosine_envelope(const at::Tensor& lengths, double cutoff);

/// [E, K]: exp(-((d - centre) / width)^2 / 2), for `centres` [K] and `widths` [K] or [1].
at::Tensor gaussian_basis(const at::Tensor& lengths, const at::Tensor& centres,
                          const at::Tensor& widths);

/// softplus(x) - log 2.
at::Tensor shifted_softplus(const at::Tensor& x);

/// A Linear that starts as these layers do, with glorot weights and a zero bias.
torch::nn::Linear dense_layer(int64_t in_channels, int64_t out_channels, bool has_bias = true);

/// Linear `0`, SiLU and Linear `1`.
class DenseNetImpl : public torch::nn::Cloneable<DenseNetImpl> {
 public:
  /// The hidden channels lie between the two Linears.
  DenseNetImpl(int64_t in_channels, int64_t hidden_channels, int64_t out_channels);

  /// [.., in_channels] gives [.., out_channels].
  at::Tensor forward(const at::Tensor& x);
  void reset() override;

  torch::nn::Linear first;   ///< registered as "0"
  torch::nn::Linear second;  ///< registered as "1"
};
TORCH_MODULE(DenseNet);

/// What SchNet's filter networks read. All layers of a model share it.
struct FilterInputs {
  at::Tensor basis;     ///< [E, num_gaussians]
  at::Tensor envelope;  ///< [E]
  /// [E], or undefined. If it is given, the two above are for the rows of a table, and each edge's
  /// filter is interpolated as in ops::tabulated_filter_conv.
  at::Tensor positions = {};  // NOLINT(readability-redundant-member-init)
};

/// The cosine envelope of `lengths` [E], which are not negative, and their basis of two or more
/// Gaussians that run evenly from 0 to the cutoff. With `tabulates`, a filter network runs only on
/// 16 lengths for each Gaussian. By default that is done where products may be rough anyway: on
/// CUDA with TF32 or autocast. docs/geometry.md gives the error.
FilterInputs expand_lengths(const at::Tensor& lengths, int64_t num_gaussians, double cutoff,
                            std::optional<bool> tabulates = std::nullopt);

/// For CFConv and SchNetInteraction.
struct SchNetLayerOptions {
  int64_t channels = 128;      ///< of an atom, in and out
  int64_t num_filters = 128;   ///< the channels of a message
  int64_t num_gaussians = 50;  ///< the columns of FilterInputs::basis
};

/// lin2(the sum of nn(basis[e]) * envelope[e] * lin1(x[j])). State: `lin1.weight`, `lin2.*`, and
/// `nn.0.*` and `nn.2.*`, with a shifted softplus between them.
class CFConvImpl : public torch::nn::Cloneable<CFConvImpl> {
 public:
  explicit CFConvImpl(SchNetLayerOptions options_ = {});

  /// `x` is [N, channels].
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const FilterInputs& filters);
  void reset() override;

  SchNetLayerOptions options;
  torch::nn::Linear lin1{nullptr};    ///< from channels to num_filters, without a bias
  torch::nn::Linear lin2{nullptr};    ///< and back
  torch::nn::Sequential nn{nullptr};  ///< from an edge's basis to its filter
};
TORCH_MODULE(CFConv);

/// What SchNet adds to its atoms: lin(shifted_softplus(conv(x))). `conv.nn` is stored as `mlp` too.
class SchNetInteractionImpl : public torch::nn::Cloneable<SchNetInteractionImpl> {
 public:
  explicit SchNetInteractionImpl(SchNetLayerOptions options_ = {});

  /// `x` and the result are [N, channels]. The caller adds them.
  at::Tensor forward(const at::Tensor& x, const ops::Edges& edges, const FilterInputs& filters);
  void reset() override;
  /// In the copy too, `mlp` and `conv.nn` are one module.
  std::shared_ptr<Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override;

  SchNetLayerOptions options;
  CFConv conv{nullptr};            ///< gathers from the neighbours
  torch::nn::Linear lin{nullptr};  ///< from channels to channels
};
TORCH_MODULE(SchNetInteraction);

/// Each atom's scalars, and its vectors, which turn with the structure.
struct PaiNNFeatures {
  at::Tensor q;   ///< [N, F]
  at::Tensor mu;  ///< [N, 3, F], or undefined for zeros
};

/// PaiNN's message, added to the features. State: `interatomic_context_net.*`.
class PaiNNInteractionImpl : public torch::nn::Cloneable<PaiNNInteractionImpl> {
 public:
  /// `channels_` is F.
  explicit PaiNNInteractionImpl(int64_t channels_);

  /// The filters are `weight` [3 F, K] times `basis` [E, K]. `direction` is [E, 3].
  PaiNNFeatures forward(const PaiNNFeatures& features, const ops::Edges& edges,
                        const at::Tensor& basis, const at::Tensor& weight,
                        const at::Tensor& direction);
  void reset() override;

  int64_t channels;                           ///< F
  DenseNet interatomic_context_net{nullptr};  ///< from an atom's F scalars to the 3 F that it sends
};
TORCH_MODULE(PaiNNInteraction);

/// PaiNN's update of each atom. State: `intraatomic_context_net.*`, `mu_channel_mix.weight`.
class PaiNNMixingImpl : public torch::nn::Cloneable<PaiNNMixingImpl> {
 public:
  /// `channels_` is F.
  explicit PaiNNMixingImpl(int64_t channels_, double epsilon_ = 1e-8);

  /// Mixes each atom's scalars with its vectors. The shapes stay as they are.
  PaiNNFeatures forward(const PaiNNFeatures& features);
  void reset() override;

  int64_t channels;  ///< F
  double epsilon;    ///< added to a vector's squared length before the root
  /// From the scalars and the vectors' lengths, 2 F, to 3 F.
  DenseNet intraatomic_context_net{nullptr};
  torch::nn::Linear mu_channel_mix{nullptr};  ///< from F vectors to 2 F, without a bias
};
TORCH_MODULE(PaiNNMixing);

}  // namespace offgrid::nn
