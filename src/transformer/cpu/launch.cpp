#include "core/kernel/cpu/for_each.h"
#include "core/kernel/cpu/simd.h"
#include "transformer/linear_kernels.h"
#include "transformer/loss_kernels.h"
#include "transformer/norm_kernels.h"
#include "transformer/rotary_kernels.h"
#include "transformer/swiglu_kernels.h"

namespace offgrid::transformer {
namespace {

struct OneThread {
  using OneLane = kernel::cpu::Simd<1>;
  static constexpr int kSize = 1;
  static int member() { return 0; }
  static auto sum(auto value) { return value; }
  static auto max(auto value) { return value; }
};

}  // namespace

template <class Kernel>
void run(const Launchable<Kernel>& work, const kernel::CpuContext& context) {
  visit_lanes(work.dtype, work.lanes,
              [&]<class T, int kLanes>(T, std::integral_constant<int, kLanes>) {
                kernel::cpu::parallel_for(
                    work.items, kernel::grain_for(work.cost), [&](int64_t begin, int64_t end) {
                      kernel::cpu::vectorised([&] {
                        for (int64_t i = begin; i < end; ++i) {
                          work.kernel.template apply<T, kernel::cpu::Simd<kLanes>, OneThread>(
                              i, context.faults);
                        }
                      });
                    });
              });
}

template void run(const Launchable<CrossEntropy>&, const kernel::CpuContext&);
template void run(const Launchable<CrossEntropyGradient>&, const kernel::CpuContext&);
template void run(const Launchable<NormBackward>&, const kernel::CpuContext&);
template void run(const Launchable<NormForward>&, const kernel::CpuContext&);
template void run(const Launchable<NormWeightGradient>&, const kernel::CpuContext&);
template void run(const Launchable<ProjectFewRows>&, const kernel::CpuContext&);
template void run(const Launchable<Rotate>&, const kernel::CpuContext&);
template void run(const Launchable<Swiglu>&, const kernel::CpuContext&);
template void run(const Launchable<SwigluGradient>&, const kernel::CpuContext&);

}  // namespace offgrid::transformer
