// What is to be forecast: the data that the options name, fitted to the weights if there are any.
#pragma once

#include <cstdint>

#include "offgrid/ops/sphere.h"

#include "common/configuration.h"
#include "train_sphere/survey.h"

namespace offgrid::examples {

// The files after --data or --predict.
Paths files_of(const cxxopts::ParseResult& arguments, const std::string& option);

struct Problem {
  Weather weather;  // with the model's channels, in its order
  ops::SphereGrid grid;
  int64_t lead;  // in the data's steps
  int64_t train_steps;
  Survey survey;
};

Problem read_problem(Configuration& config, const cxxopts::ParseResult& arguments);

// Where a forecast starts from.
struct Start {
  Weather weather;  // as above, and of the first member if the file has an ensemble
  ops::SphereGrid grid;
  int64_t step;       // among the file's
  at::Tensor fields;  // [the file's members, channels, nlat, nlon]
};

Start read_start(Configuration& config, const cxxopts::ParseResult& arguments);

}  // namespace offgrid::examples
