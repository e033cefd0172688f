// A spherical U-Net that forecasts the change of each field.
#pragma once

#include <cstdint>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/nn/sphere.h"

namespace offgrid::examples {

class Forecaster : public torch::nn::Module {
 public:
  // `history` is [steps, channels, nlat, nlon], and gives the climate and the scale of each
  // channel. `width` is the number of features on the finest of the three grids; it doubles on each
  // coarser one.
  Forecaster(const ops::SphereGrid& grid, const at::Tensor& history, int64_t width);

  // [B, channels, nlat, nlon] -> the same, both in the fields' own units. A missing value,
  // which is NaN here and in `history`, counts as the climate's.
  at::Tensor forward(const at::Tensor& fields);

  at::Tensor scale;  // [channels, 1, 1]: the usual departure from the climate

 private:
  struct Level {
    nn::DiscreteContinuousConvS2 enter{nullptr};  // from the next finer level, or the input
    nn::DiscreteContinuousConvS2 refine{nullptr};
    nn::DiscreteContinuousConvTransposeS2 leave{nullptr};  // back to where `enter` came from
  };

  at::Tensor climate_;
  at::Tensor landscape_;  // what tells places apart: latitude, and the shape of the climate
  std::vector<Level> levels_;
};

}  // namespace offgrid::examples
