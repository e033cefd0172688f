// Grids as the reference files give them: by a name, or as {colatitudes, weights}.
#pragma once

#include "offgrid/nn/sphere.h"

#include "support/reference_case.h"

namespace offgrid::test {

inline ops::Latitudes latitudes_of(const ReferenceCase& c, const std::string& name) {
  const auto grid = c.arg<nlohmann::json>(name);
  if (grid.is_string()) {
    return grid.get<std::string>();
  }
  return ops::Latitudes(at::tensor(grid.at("colatitudes").get<std::vector<double>>(), at::kDouble),
                        grid.at("weights").get<std::string>());
}

// `side` is "in" or "out".
inline ops::SphereGrid grid_of(const ReferenceCase& c, const std::string& side) {
  const auto shape = c.arg<nn::GridShape>(side + "_shape");
  return {shape[0], shape[1], latitudes_of(c, "grid_" + side)};
}

}  // namespace offgrid::test
