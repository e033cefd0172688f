#pragma once

#include "sphere/attention/neighborhoods.h"
#include "sphere/attention/tile_kernels.h"

namespace offgrid::sphere {

// The plan keeps the tables that these point to.
TileLists tiles_of(const Neighborhoods& plan, bool by_key, at::Device device);

}  // namespace offgrid::sphere
