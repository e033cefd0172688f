// Library-wide controls.
#pragma once

namespace offgrid {

/// Waits for every CUDA device that offgrid has used, then throws `c10::Error` if a kernel met bad
/// data, such as an index out of range. The message names the op and the cause. The fault is
/// cleared and the program can go on; the outputs of the faulty call are unspecified.
///
/// Without this call, the faulty kernel is noticed once it has finished: by the same thread's next
/// op on that device, `CapturedStep` or `FusedAdam` step, unless a CUDA graph is being captured,
/// and by any function that writes a file. If this call or a write throws another thread's fault,
/// that thread still gets it too. A fault that nothing has thrown when the program ends is printed,
/// and the exit status becomes 1. CPU ops throw at once.
void synchronize();

/// Ops register themselves when the library is loaded. A program that calls them only by name, and
/// is linked without the CMake target, calls this so that the linker keeps the shared library.
void register_ops();

/// @{
/// Makes ops avoid instructions that only some processors have, such as AVX2 and thread block
/// clusters. For tests.
void set_portable_kernels(bool portable);
bool portable_kernels();
/// @}

/// @{
/// Makes CUDA ops stay within the 99 KB of shared memory that a block has on RTX cards. For tests.
void set_small_shared_memory(bool small);
bool small_shared_memory();
/// @}

}  // namespace offgrid
