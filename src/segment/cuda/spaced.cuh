// The lane policies for rows that 16-byte accesses do not fit. A pack is read an element at a time,
// and shares a row's bookkeeping among as many columns as a vector would.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel/cuda/lanes.cuh"

namespace offgrid::segment::cuda {

template <int kSpacing>
struct SpacedBy : kernel::cuda::Unrolled<4> {
  // A register for each element, since packing them would wait for their loads.
  template <class T>
  using Raw = Pack<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

  template <class T>
  static __device__ __forceinline__ Raw<T> fetch(const T* source) {
    return Raw<T>::generate([&](int i) { return One::fetch(source + i * kSpacing).word[0]; });
  }

  template <class T>
  static __device__ __forceinline__ void put(T* target, Raw<T> raw) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      One::put(target + i * kSpacing, element<T>(raw, i));
    }
  }

  template <class A, class T>
  static __device__ __forceinline__ Pack<A> widen(Raw<T> raw) {
    return Pack<A>::generate([&](int i) { return One::widen<A, T>(element<T>(raw, i)).lane[0]; });
  }

  template <class A, class T>
  static __device__ __forceinline__ Pack<A> load(const T* source) {
    return widen<A, T>(fetch(source));
  }

  template <class T, class A>
  static __device__ __forceinline__ void store(T* target, Pack<A> pack) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      One::store(target + i * kSpacing, One::splat(pack.lane[i]));
    }
  }

 private:
  using One = kernel::cuda::Unrolled<1>;

  template <class T>
  static __device__ __forceinline__ One::Raw<T> element(Raw<T> raw, int i) {
    return {{static_cast<typename One::Raw<T>::Word>(raw.lane[i])}};
  }
};

// Neighbouring threads still read neighbouring elements, but a row needs 64 columns.
using Spaced = SpacedBy<16>;
// For narrower rows, which leave it to the L1 cache to join a thread's four loads.
using Unaligned = SpacedBy<1>;

}  // namespace offgrid::segment::cuda
