// The spherical Fourier neural operator (Bonev et al., 2023), under makani's parameter and option
// names. The defaults are makani's baseline.
#pragma once

#include <cstdint>
#include <string>

#include "offgrid/nn/spectral.h"

namespace offgrid::models {

/// The grids and sizes of an SFNO.
struct SFNOConfig {
  nn::GridShape inp_shape{721, 1440};  ///< of the input and the result
  /// @{
  /// The channels of the input, of the result, and between the blocks.
  int64_t inp_chans = 77;
  int64_t out_chans = 73;
  int64_t embed_dim = 384;
  /// @}
  int64_t num_layers = 8;    ///< blocks, each a spectral convolution and an MLP
  int64_t scale_factor = 3;  ///< the inner grid has inp_shape divided by this
  ops::Latitudes model_grid_type = "equiangular";   ///< of the input and the result
  ops::Latitudes sht_grid_type = "legendre-gauss";  ///< of the inner grid
  double hard_thresholding_fraction = 1;            ///< of its degrees, which the filters keep
  double mlp_ratio = 2;                      ///< the width inside a block's MLP, over embed_dim
  std::string activation_function = "gelu";  ///< or "silu" or "relu"
  std::string operator_type = "dhconv";      ///< or "diagonal"
  std::string normalization_layer = "instance_norm";  ///< or "none"
  std::string pos_embed = "none";                     ///< or "direct", a learned field
  bool separable = false;                             ///< as in nn::SpectralConvOptions
  bool bias = false;                                  ///< of the spectral filters
  bool big_skip = true;  ///< adds a linear map of the input to the result
};

/// Encodes each cell, runs spectral blocks on a coarser grid, and decodes on the first one.
class SFNOImpl : public torch::nn::Cloneable<SFNOImpl>, public train::Splittable {
 public:
  explicit SFNOImpl(SFNOConfig config_ = {});

  /// [B, inp_chans, *inp_shape] to [B, out_chans, *inp_shape].
  at::Tensor forward(const at::Tensor& x);
  void reset() override;
  void split(const train::Domain& domain) override;

  SFNOConfig config;
  at::Tensor pos_embed;  ///< added after the encoder; undefined unless the config says "direct"

 private:
  train::Domain domain_;
};
TORCH_MODULE(SFNO);

}  // namespace offgrid::models
