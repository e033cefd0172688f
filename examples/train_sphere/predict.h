// Rolls out a forecast from --predict with --weights, and writes it as NetCDF and as pictures.
#pragma once

#include "common/command_line.h"

namespace offgrid::examples {

void predict(const cxxopts::ParseResult& arguments);

}  // namespace offgrid::examples
