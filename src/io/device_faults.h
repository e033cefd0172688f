// Bad data that offgrid's CUDA kernels have found. The ops are another library, which a program may
// link statically or not at all, so this asks for them through the dispatcher.
#pragma once

#include <cstdint>
#include <optional>

namespace offgrid::io {

// Throws the fault that finished kernels have left for `thread`, or without one for any thread. It
// does not wait. Threads are numbered by at::RecordFunction::currentThreadId.
void raise_device_fault(std::optional<uint64_t> thread = std::nullopt);

}  // namespace offgrid::io
