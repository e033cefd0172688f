// Hopper's Tensor Memory Accelerator (TMA): one thread asks for a box of a tensor, and a barrier in
// shared memory tells the block when it has arrived.
#pragma once

#include <cstdint>

#include <cuda.h>
#include <cuda/ptx>
#include <cuda_runtime.h>

namespace offgrid::kernel::cuda {

namespace ptx = ::cuda::ptx;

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
__device__ __forceinline__ void fence_proxy_async() { ptx::fence_proxy_async(ptx::space_shared); }

// It lives in shared memory. A phase ends when each sender has announced its bytes and all of them
// are in.
class Mbarrier {
 public:
  __device__ __forceinline__ void init(uint32_t senders) { ptx::mbarrier_init(&state_, senders); }

  __device__ __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_,
                                   bytes);
  }

  // Phases take turns at parity 0 and 1.
  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  __device__ __forceinline__ void tma_load(void* target, const CUtensorMap& map,
                                           const int32_t (&corner)[4]) {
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
