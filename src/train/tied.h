// Tied weights: one tensor under several names, or several tensors on the same memory.
#pragma once

#include <string>
#include <vector>

#include "offgrid/train/weights.h"

namespace offgrid::train {

// Each tensor where it first occurs.
std::vector<at::Tensor> without_repeats(std::vector<at::Tensor> tensors);

struct TiedLoad {
  std::vector<std::string> filled;     // names without a value, whose memory others fill whole
  std::vector<std::string> conflicts;  // each is "A and B", whose values differ where they overlap
};

// What copying `values` into the tensors of `own` that have their names would do. Shapes must
// agree.
TiedLoad try_tied_load(const NamedTensors& own, const NamedTensors& values);

}  // namespace offgrid::train
