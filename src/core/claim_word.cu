// A static device variable needs no allocation or memset, so an op's first call can be captured.
#include <cuda_runtime.h>

#include "core/kernel/cuda/runtime.h"

namespace offgrid::kernel::cuda {
namespace {

__device__ int claim_words[kFaultSlots] = {};

}  // namespace

int claim_words_address(int** address) {
  return cudaGetSymbolAddress(reinterpret_cast<void**>(address), claim_words);
}

}  // namespace offgrid::kernel::cuda
