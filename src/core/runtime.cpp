#include "offgrid/runtime.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

#include "core/cuda_faults.h"

namespace offgrid {
namespace {

std::atomic<bool>& portable_flag() {
  static std::atomic<bool> flag{false};
  return flag;
}

std::atomic<bool>& small_shared_flag() {
  static std::atomic<bool> flag{false};
  return flag;
}

std::string release_of(uint64_t abi_version) {
  return std::to_string(abi_version >> 56U) + "." + std::to_string((abi_version >> 48U) & 0xffU);
}

// Runs before any op registers itself, which is where another release's classes would first crash.
__attribute__((constructor(101))) void check_libtorch() {
  const std::string built = release_of(TORCH_ABI_VERSION);
  const std::string loaded = release_of(aoti_torch_abi_version());
  if (loaded != built) {
    throw std::runtime_error("offgrid was built for libtorch " + built + ", but libtorch " +
                             loaded + " was loaded");
  }
}

}  // namespace

void register_ops() { check_libtorch(); }

void synchronize() {
#if OFFGRID_CUDA
  core::synchronize_and_raise();
#endif
}

void set_portable_kernels(bool portable) { portable_flag() = portable; }

bool portable_kernels() { return portable_flag(); }

void set_small_shared_memory(bool small) { small_shared_flag() = small; }

bool small_shared_memory() { return small_shared_flag(); }

}  // namespace offgrid
