// Kernels whose items are independent, written once for both devices. A family instantiates `run`
// for its bodies in a file that includes cpu/for_each.h, and in one that includes
// cuda/for_each.cuh.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

// Unrolls on both devices, which keeps an array of packs in registers.
#ifdef __CUDACC__
#define OFFGRID_UNROLL_ALL _Pragma("unroll")
#else
#define OFFGRID_UNROLL_ALL _Pragma("GCC unroll 16")
#endif

namespace offgrid::kernel {

// For a list of instantiations that both compilers read.
#ifdef __CUDACC__
using DeviceContext = CudaContext;
#else
using DeviceContext = CpuContext;
#endif

// Calls body(i, faults) for each i below `count`. On CUDA a thread owns an item.
template <class Body>
struct ForEach {
  int64_t count;
  Body body;
  int64_t cost = 1;  // of an item, in elements; the CPU's threads take larger shares of cheap ones
};

// The channels that an item of ForEachPack takes at once.
constexpr int kPackLanes = 8;

// The same for a body that works on packs of channels. It calls body.apply<W>(i), where W is the
// device's lane policy with kPackLanes lanes. On CUDA each pack must start on 16 bytes.
template <class Body>
struct ForEachPack {
  int64_t count;
  Body body;
  int64_t cost = 1;
};

template <class Body>
void run(const ForEachPack<Body>& work, const CpuContext& context);
template <class Body>
void run(const ForEachPack<Body>& work, const CudaContext& context);
template <class Body>
void run(const ForEach<Body>& work, const CpuContext& context);
template <class Body>
void run(const ForEach<Body>& work, const CudaContext& context);

}  // namespace offgrid::kernel
