// The usual reason why no names match: the file holds a larger or a smaller model.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace offgrid::train {

using NamedShapes = std::map<std::string, std::vector<int64_t>>;

// A line that suggests the option under which most of `own` is found in `stored`, and more than the
// `matched` names that are found already. "" if there is none.
std::string prefix_hint(const NamedShapes& own, const NamedShapes& stored, size_t matched);

}  // namespace offgrid::train
