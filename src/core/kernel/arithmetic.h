// What host code must know of the matrix products in cuda/products.cuh.
#pragma once

#include "core/kernel/dtype.h"

namespace offgrid::kernel {

// The neighbouring terms of a sum that one lane loads together.
constexpr int kQuad = 4;

// The type in which tensor cores get their operands. With `exact`, float32 operands are split in
// two, and three products give float32 accuracy.
struct Arithmetic {
  DType dtype;
  bool exact;
};

}  // namespace offgrid::kernel
