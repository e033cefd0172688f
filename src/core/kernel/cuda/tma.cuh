// Hopper's Tensor Memory Accelerator (TMA): one thread asks for a box of a tensor, and a barrier in
// shared memory tells the block when it has arrived.
#pragma once

#include <cstdint>

#include <cuda.h>
#include <cuda/ptx>
#include <cuda_runtime.h>

#include "core/kernel/cuda/launch.cuh"
#include "core/kernel/cuda/ptx.cuh"

namespace offgrid::kernel::cuda {

namespace ptx = ::cuda::ptx;

// A box has rows of this many bytes. TMA swizzles them: the 16-byte piece i of row r lands
// at i ^ r % 8. So a box must start at a multiple of 8 rows in shared memory.
constexpr int kBoxRowBytes = 128;
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;

// Describes 16-bit elements along some axes, the dense one first. A box has `extents` along the
// others, and holds zeros where it leaves the tensor. Returns false if TMA cannot address the
// tensor.
template <int kAxes>
bool encode_tensor_map(CUtensorMap& map, void* data, const cuuint64_t (&sizes)[kAxes],
                       const cuuint64_t (&byte_strides)[kAxes - 1],
                       const int (&extents)[kAxes - 1]) {
  // Looked up, so that offgrid loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint32_t box[kAxes]{kBoxRowBytes / 2};
  cuuint32_t steps[kAxes]{1};
  for (int axis = 1; axis < kAxes; ++axis) {
    box[axis] = extents[axis - 1];
    steps[axis] = 1;
  }
  return encode != nullptr && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kAxes, data, sizes,
                                     byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Orders this thread's writes to shared memory before what TMA or wgmma does there.
__device__ __forceinline__ void fence_proxy_async() { ptx::fence_proxy_async(ptx::space_shared); }

// It lives in shared memory. A phase ends when each sender has arrived, and all the bytes that were
// announced are in. Before Hopper there are no announcements.
class Mbarrier {
 public:
  __device__ __forceinline__ void init(uint32_t senders) { ptx::mbarrier_init(&state_, senders); }

  __device__ __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_,
                                   bytes);
  }

  __device__ __forceinline__ void expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)),
                 "r"(bytes)
                 : "memory");
  }

  // Keeps the phase from ending until this thread's cp.async so far have landed.
  __device__ __forceinline__ void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

  // Let each thread arrive for itself. That costs no more than one lane for the warp, and is an
  // order that racecheck can follow.
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&state_)) : "memory");
  }

  // Phases take turns at parity 0 and 1. A new barrier acts as if one of parity 1 had just ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    while (!ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#else
    while (!ptx::mbarrier_test_wait_parity(&state_, parity)) {
      __nanosleep(20);
    }
#endif
  }

  template <int kAxes>
  __device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map,
                                           const int32_t (&corner)[kAxes]) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &map, corner, &state_);
  }

  // Both addresses and the size are multiples of 16.
  __device__ __forceinline__ void bulk_load(void* target, const void* source, uint32_t bytes) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, target, source, bytes, &state_);
  }

  // Stores to another block of the cluster, in which both `target` and this barrier lie.
  template <class Word, class Value>
  __device__ __forceinline__ void store_async(Word* target, const Value& value) {
    ptx::st_async(target, value, &state_);
  }

 private:
  uint64_t state_;
};

// True in one lane of a converged warp. Unlike a test of the lane's number, it lets the compiler
// keep the copy's operands in uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace offgrid::kernel::cuda
