#include "offgrid/runtime.h"

#include <atomic>

#include "core/cuda_faults.h"

namespace offgrid {
namespace {

std::atomic<bool>& portable_flag() {
  static std::atomic<bool> flag{false};
  return flag;
}

}  // namespace

void synchronize() {
#if OFFGRID_CUDA
  core::synchronize_and_raise();
#endif
}

void set_portable_kernels(bool portable) { portable_flag() = portable; }

bool portable_kernels() { return portable_flag(); }

}  // namespace offgrid
