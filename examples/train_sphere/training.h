// Trains a forecaster on the first four fifths of a sequence, and tests it once, on the rest.
#pragma once

#include "common/command_line.h"

namespace offgrid::examples {

void train_and_test(const cxxopts::ParseResult& arguments);

}  // namespace offgrid::examples
