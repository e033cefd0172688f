// Single PTX instructions that cuda::ptx lacks in the toolkits that we support. mma.cuh and
// wgmma.cuh have the matrix instructions.
#pragma once

#include <cstdint>

#include "core/kernel/cuda/lanes.cuh"

namespace offgrid::kernel::cuda {

// PTX names shared memory by 32-bit addresses.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// These hide how a value was computed. The compiler would otherwise repeat the address arithmetic
// behind it at every use.
template <class T>
__device__ __forceinline__ T* keep_in_register(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}
__device__ __forceinline__ int64_t keep_in_register(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}
__device__ __forceinline__ uint32_t keep_in_register(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ __forceinline__ uint32_t keep_in_register(int value) {
  return keep_in_register(static_cast<uint32_t>(value));
}

// Starts a copy of 16 aligned bytes from global to shared memory. Unless `exists`, it writes zeros
// and reads nothing.
__device__ __forceinline__ void cp_async(uint32_t target, const void* source, bool exists = true) {
  asm volatile(
      "{.reg .pred absent; setp.eq.s32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, "
      "absent;}" ::"r"(target),
      "l"(source), "r"(exists ? 1 : 0));
}

// The same for 8 bytes.
__device__ __forceinline__ void cp_async_8(uint32_t target, const void* source, bool exists) {
  asm volatile(
      "{.reg .pred absent; setp.eq.s32 absent, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, "
      "absent;}" ::"r"(target),
      "l"(source), "r"(exists ? 1 : 0));
}

// Closes the group of this thread's copies since the last one.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

// Until no more than the last kUnfinished groups of this thread are on their way.
template <int kUnfinished>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kUnfinished) : "memory");
}

// Returns once the committed copies of every thread of the block have landed.
__device__ __forceinline__ void cp_async_wait_block() {
  cp_async_wait<0>();
  __syncthreads();
}

// Four 8 x 8 matrices of 16-bit elements, one to a register. Lane 8 m + r gives the address of row
// r of matrix m.
template <bool kTransposes>
__device__ __forceinline__ Lanes<uint32_t, 4> ldmatrix(uint32_t address) {
  Lanes<uint32_t, 4> words;
#define OFFGRID_LDMATRIX(options)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.lane[0]), "=r"(words.lane[1]), "=r"(words.lane[2]),              \
                 "=r"(words.lane[3])                                                         \
               : "r"(address)                                                                \
               : "memory")
  if constexpr (kTransposes) {  // NOLINT(bugprone-branch-clone): the asm differs
    OFFGRID_LDMATRIX(".trans");
  } else {
    OFFGRID_LDMATRIX("");
  }
#undef OFFGRID_LDMATRIX
  return words;
}

// The compiler splits a plain assignment to shared memory into four stores, whose banks conflict.
__device__ __forceinline__ void store_shared(Lanes<float, 4>& target,
                                             const Lanes<float, 4>& values) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&target)),
               "f"(values.lane[0]), "f"(values.lane[1]), "f"(values.lane[2]), "f"(values.lane[3]));
}

// A predicated store to global memory. A plain `if` around each would become a branch.
template <class T>
__device__ __forceinline__ void store_if(bool wanted, void* target, const T& value) {
  const int flag = wanted ? 1 : 0;
#define OFFGRID_STORE_IF(type, operands)                                                         \
  "{.reg .pred wanted; setp.ne.s32 wanted, %0, 0; @wanted st.global.cs." type " [%1], " operands \
  ";}"
  if constexpr (sizeof(T) == 2) {
    asm volatile(OFFGRID_STORE_IF("b16", "%2")::"r"(flag), "l"(target),
                 "h"(bit_cast<uint16_t>(value)));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(OFFGRID_STORE_IF("b32", "%2")::"r"(flag), "l"(target),
                 "r"(bit_cast<uint32_t>(value)));
  } else {
    asm volatile(OFFGRID_STORE_IF("b64", "%2")::"r"(flag), "l"(target),
                 "l"(bit_cast<uint64_t>(value)));
  }
#undef OFFGRID_STORE_IF
}

// 2^x to two units in the last place. Subnormal results become 0.
__device__ __forceinline__ float exp2_approx(float x) {
  float result = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf, it keeps a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// __syncthreads for only so many threads, in whole warps.
__device__ __forceinline__ void named_barrier_sync(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

}  // namespace offgrid::kernel::cuda
