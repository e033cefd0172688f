// What a launcher gets besides its parameter struct. Each family overloads `run(params, context)`
// once for each context type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel/fault.h"

struct CUstream_st;

namespace offgrid::kernel {

// Lends uninitialised device memory, aligned to 64 bytes, until the op returns. Kernels size their
// workspace from their own templates this way, and still allocate nothing themselves.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

 protected:
  ~Scratch() = default;

 private:
  virtual void* take_bytes(size_t bytes) = 0;
};

struct CpuContext {
  Scratch* scratch;
  FaultSink faults;
};

struct CudaContext {
  Scratch* scratch;
  FaultSink faults;
  CUstream_st* stream;
};

}  // namespace offgrid::kernel
