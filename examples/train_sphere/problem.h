// What is to be forecast: the data that the options name, fitted to the weights if there are any.
#pragma once

#include <cstdint>

#include "offgrid/ops/sphere.h"

#include "common/configuration.h"
#include "train_sphere/weather.h"

namespace offgrid::examples {

struct Problem {
  Weather weather;  // with the model's channels, in its order
  ops::SphereGrid grid;
  int64_t lead;  // in the data's steps
};

Problem read_problem(Configuration& config, const cxxopts::ParseResult& arguments);

}  // namespace offgrid::examples
