// For check_before_hopper.sh. The kernels that wait on an mbarrier before Hopper each take a minute
// to compile.
#include "core/kernel/cuda/tma.cuh"

namespace offgrid::kernel::cuda {

// NOLINTNEXTLINE(misc-use-internal-linkage): nvcc would warn that nothing calls it
__global__ void mbarrier_wait() {
  __shared__ Mbarrier barrier;
  barrier.init(1);
  barrier.expect_cp_async();
  barrier.arrive();
  barrier.wait(0);
}

}  // namespace offgrid::kernel::cuda
