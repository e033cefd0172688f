// What host code must know of the matrix products in cuda/fragments.cuh.
#pragma once

#include "core/kernel/dtype.h"

namespace offgrid::kernel {

// The neighbouring elements along k that one lane loads together.
constexpr int kVec4 = 4;

// The type in which tensor cores get their operands. With `exact`, float32 operands are split in
// two, and three products give float32 accuracy.
struct Arithmetic {
  DType dtype;
  bool exact;
};

}  // namespace offgrid::kernel
