// Declares, for clang-tidy, an intrinsic that nvcc has and clang lacks.
#pragma once

template <class T>
__device__ void __stcs(T* address, T value);
