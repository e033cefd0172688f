// FourCastNet 3 (Bonev et al., 2025), under makani's parameter and option names. The defaults are
// the published model's, which has 710,867,670 real parameters.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "offgrid/nn/spectral.h"

namespace offgrid::models {

/// The grids, channels and sizes of a FourCastNet3.
struct FourCastNet3Config {
  /// The published 72: seven at the surface, and then u, v, z, t and q at 13 pressure levels.
  static std::vector<std::string> published_channels();
  /// The published 12: the sun's zenith, eight of noise, the orography and two land masks.
  static std::vector<std::string> published_aux_channels();

  nn::GridShape inp_shape{721, 1440};  ///< of the input and the result
  /// A name that ends in a lower-case letter and up to four digits, but "d2", is on the level with
  /// that number. Every level must have equally many. The others are at the surface.
  std::vector<std::string> channel_names = published_channels();
  /// Inputs that are not forecast.
  std::vector<std::string> aux_channel_names = published_aux_channels();
  int64_t atmo_embed_dim = 45;       ///< for each level
  int64_t surf_embed_dim = 56;       ///< for all surface channels together
  int64_t aux_embed_dim = 36;        ///< for all auxiliary channels together
  int64_t num_layers = 10;           ///< the blocks between the encoders and the decoders
  int64_t sfno_block_frequency = 5;  ///< every such block is spectral, from the first on
  int64_t scale_factor = 2;          ///< the inner grid has inp_shape divided by this
  ops::Latitudes model_grid_type = "equiangular";   ///< of the input and the result
  ops::Latitudes sht_grid_type = "legendre-gauss";  ///< of the inner grid
  ops::KernelShape kernel_shape{3, 3};              ///< of every DISCO convolution
  std::string filter_basis_type = "morlet";         ///< or "harmonic"
  /// The share of the inner grid's degrees that spectral blocks keep.
  double hard_thresholding_fraction = 1;
  double mlp_ratio = 2;  ///< the width inside a block's MLP, over that of its input
  std::string activation_function = "gelu";  ///< or "silu" or "relu"
  bool bias = false;                         ///< of the encoders and the spectral filters
  bool big_skip = false;                     ///< adds a linear map of the input to the result
  bool clamp_water = true;  ///< keeps "tcwv" and the channels that begin with q or r at 0 or above
  /// Keeps only each block's input for the backward pass. It changes no value.
  bool checkpoint_blocks = false;
};

/// DISCO encoders onto a coarser grid, local and spectral blocks there, and DISCO decoders.
class FourCastNet3Impl : public torch::nn::Cloneable<FourCastNet3Impl>, public train::Splittable {
 public:
  explicit FourCastNet3Impl(FourCastNet3Config config_ = {});

  /// From channel_names and then aux_channel_names, [B, channels, *inp_shape], to channel_names one
  /// time step later. The decoder stays in the weights' precision under autocast.
  at::Tensor forward(const at::Tensor& x);
  void reset() override;
  void split(const train::Domain& domain) override;

  FourCastNet3Config config;

 private:
  // Places in the input.
  struct Channels {
    int64_t levels = 0;
    std::vector<int64_t> atmosphere;  // level by level
    std::vector<int64_t> surface;
    std::vector<int64_t> auxiliary;
  };

  [[nodiscard]] Channels group_channels() const;
  at::Tensor decode(const at::Tensor& z, const at::Tensor& x);

  Channels channels_;
  train::Domain domain_;
  nn::ResampleS2 upsample_{nullptr};
};
TORCH_MODULE(FourCastNet3);

}  // namespace offgrid::models
