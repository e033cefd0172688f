// Clears memory with a kernel, which unlike a memset can overlap with its neighbours in the stream.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"

namespace offgrid::segment::cuda {

// `data` starts on 16 bytes. It always launches, and takes its turn (dependent_launch.cuh), so the
// next kernel may read the op's operands without waiting.
void clear_bytes(void* data, int64_t bytes, const kernel::CudaContext& context);

template <class T>
void clear(T* data, int64_t count, const kernel::CudaContext& context) {
  clear_bytes(data, count * static_cast<int64_t>(sizeof(T)), context);
}

}  // namespace offgrid::segment::cuda
