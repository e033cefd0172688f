// The three networks, behind one function.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/ops/sphere.h"

#include "common/configuration.h"
#include "train_sphere/weather.h"

namespace offgrid::examples {

struct Design {
  std::string kind;  // unet, sfno or fcn3
  int64_t width = 0;
  int64_t layers = 0;
  int64_t scale_factor = 0;
  std::vector<int64_t> levels;  // of each channel, for fcn3; -1 is the surface
  bool has_zenith = false;
  int64_t noise_channels = 0;
  bool has_damping = true;  // weights of offgrid 0.1 have none
};

// Call this before the data are read, so that another trainer's weights are refused as such.
std::string choose_network(Configuration& config);

// `is_ensemble` says whether the command asks for members that differ by their noise.
Design read_design(Configuration& config, const cxxopts::ParseResult& arguments,
                   const std::string& kind, const Weather& weather, bool is_ensemble);

// [B, channels + extras, nlat, nlon] -> [B, channels, nlat, nlon], which is 0 before training.
using Network = std::function<at::Tensor(const at::Tensor&)>;

// Registers its layers with `owner`.
Network add_network(torch::nn::Module& owner, const Design& design, const ops::SphereGrid& grid,
                    int64_t channels, int64_t extras);

}  // namespace offgrid::examples
