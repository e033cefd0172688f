#include "core/kernel/cuda/lanes.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "transformer/linear_kernels.h"
#include "transformer/loss_kernels.h"
#include "transformer/norm_kernels.h"
#include "transformer/rotary_kernels.h"
#include "transformer/swiglu_kernels.h"

namespace offgrid::transformer {
namespace {

using namespace kernel::cuda;

constexpr int kThreads = 128;

template <int kMembers>
struct Team {
  using OneLane = Unrolled<1>;
  static constexpr int kSize = kMembers;
  static __device__ __forceinline__ int member() { return thread_in_block() % kSize; }
  template <class A>
  static __device__ __forceinline__ A sum(A value) {
    return warp_sum<1, kSize>(value);
  }
  template <class A>
  static __device__ __forceinline__ A max(A value) {
    return warp_max<1, kSize>(value);
  }
};

template <class Kernel>
using TeamOf = Team<Kernel::kReducesRows ? kWarpSize : 1>;

template <class Kernel, class T, int kLanes>
__global__ void __launch_bounds__(kThreads)
    apply(const __grid_constant__ Kernel kernel, int64_t items, FaultSink faults) {
  if (const int64_t item = thread_in_grid() / TeamOf<Kernel>::kSize; item < items) {
    kernel.template apply<T, Unrolled<kLanes>, TeamOf<Kernel>>(item, faults);
  }
}

}  // namespace

template <class Kernel>
void run(const Launchable<Kernel>& work, const kernel::CudaContext& context) {
  visit_lanes(work.dtype, work.lanes, [&](auto element, auto lanes) {
    launch(apply<Kernel, decltype(element), decltype(lanes)::value>,
           kernel::ceil_div<int64_t>(work.items * TeamOf<Kernel>::kSize, kThreads), kThreads,
           context, work.kernel, work.items, context.faults);
  });
}

template void run(const Launchable<CrossEntropy>&, const kernel::CudaContext&);
template void run(const Launchable<CrossEntropyGradient>&, const kernel::CudaContext&);
template void run(const Launchable<NormBackward>&, const kernel::CudaContext&);
template void run(const Launchable<NormForward>&, const kernel::CudaContext&);
template void run(const Launchable<NormWeightGradient>&, const kernel::CudaContext&);
template void run(const Launchable<ProjectFewRows>&, const kernel::CudaContext&);
template void run(const Launchable<Rotate>&, const kernel::CudaContext&);
template void run(const Launchable<Swiglu>&, const kernel::CudaContext&);
template void run(const Launchable<SwigluGradient>&, const kernel::CudaContext&);

}  // namespace offgrid::transformer
