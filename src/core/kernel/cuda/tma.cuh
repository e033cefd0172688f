// Hopper's Tensor Memory Accelerator (TMA): one thread asks for a box of a tensor, and a barrier in
// shared memory tells the block when it has arrived. Shared memory is named by 32-bit addresses
// throughout.
#pragma once

#include <cstdint>

#include <cuda.h>
#include <cuda_runtime.h>

namespace offgrid::kernel::cuda {

// A box has rows of this many bytes. TMA swizzles them: the 16-byte piece i of row r lands
// at i ^ r % 8. So a box must start at a multiple of 8 rows in shared memory.
constexpr int kBoxRowBytes = 128;
constexpr int kSwizzleBytes = 8 * kBoxRowBytes;

// Describes 16-bit elements along four axes, the dense one first. Boxes span the first two, and
// hold zeros where they leave the tensor. Returns false if TMA cannot address the tensor.
inline bool encode_tensor_map(CUtensorMap& map, void* data, const cuuint64_t (&sizes)[4],
                              const cuuint64_t (&byte_strides)[3], cuuint32_t rows) {
  // Looked up, so that offgrid loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t box[]{kBoxRowBytes / 2, rows, 1, 1};
  const cuuint32_t steps[]{1, 1, 1, 1};
  return encode != nullptr && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes,
                                     byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Orders this thread's writes to shared memory before what TMA or wgmma does there.
__device__ __forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A phase ends when each sender has announced its bytes and all of them are in.
struct Mbarrier {
  static constexpr int kBytes = 8;

  uint32_t address;

  __device__ __forceinline__ void prepare(int senders) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(senders) : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Phases take turns at parity 0 and 1.
  __device__ __forceinline__ void wait(int parity) const {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra AGAIN;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ void tma_load(uint32_t target, const CUtensorMap& map,
                                           int4 corner) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
        "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
        "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(address)
        : "memory");
  }

  // Both addresses and the size are multiples of 16.
  __device__ __forceinline__ void bulk_load(uint32_t target, const void* source, int bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(target),
        "l"(source), "r"(bytes), "r"(address)
        : "memory");
  }
};

// True in one lane of a converged warp. Unlike a test of the lane's number, it lets the compiler
// keep the copy's operands in uniform registers.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;  // NOLINT(misc-const-correctness): the asm writes it
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace offgrid::kernel::cuda
