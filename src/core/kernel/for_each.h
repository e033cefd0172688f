// Kernels whose items are independent, written once for both devices. A family instantiates `run`
// for its bodies in a file that includes cpu/for_each.h, and in one that includes
// cuda/for_each.cuh.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

namespace offgrid::kernel {

// Calls body(i, faults) for each i below `count`. On CUDA a thread owns an item.
template <class Body>
struct ForEach {
  int64_t count;
  Body body;
  int64_t cost = 1;  // of an item, in elements; the CPU's threads take larger shares of cheap ones
};

template <class Body>
void run(const ForEach<Body>& work, const CpuContext& context);
template <class Body>
void run(const ForEach<Body>& work, const CudaContext& context);

}  // namespace offgrid::kernel
