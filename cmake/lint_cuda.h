// Declares, for clang-tidy, intrinsics that nvcc has and clang lacks for some types.
#pragma once

template <class T>
__device__ void __stcs(T* address, T value);
template <class T>
__device__ void __stwb(T* address, T value);
template <class T>
__device__ T __ldcs(const T* address);
