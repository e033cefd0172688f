// What one pass over a data set tells, with only a few steps in memory at a time.
#pragma once

#include <string>

#include "train_sphere/weather.h"

namespace offgrid::examples {

// Over time, in each cell: float64 [channels, nlat, nlon], and NaN where there is no value.
struct Climate {
  at::Tensor mean;
  at::Tensor variance;
};

struct Survey {
  std::string fingerprint;
  Climate climate;      // of the training steps
  at::Tensor has_gaps;  // bool [times]: whether any value is missing
};

// With `keeps`, it also leaves the fields in `weather.values`.
Survey survey_of(Weather& weather, int64_t train_steps, bool keeps);

}  // namespace offgrid::examples
