#include "core/launch.h"

#include <algorithm>
#include <cstdint>

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#if OFFGRID_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#endif

#include "core/checks.h"
#include "core/cuda_faults.h"
#include "core/faults.h"

namespace offgrid::core {
namespace {

// Large CPU buffers come fresh from the system, and faulting them in 4 KB at a time takes several
// times longer than the kernel that fills them.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr size_t kHugePage = size_t{2} << 20U;
  if (bytes >= 2 * kHugePage) {
    const size_t lead = -reinterpret_cast<uintptr_t>(data) % kHugePage;
    madvise(static_cast<char*>(data) + lead, (bytes - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

#if OFFGRID_CUDA
// For the libraries of files and of training, which do not link this one.
TORCH_LIBRARY(offgrid_runtime, library) {
  library.def("raise_fault(int? thread) -> ()", [](std::optional<int64_t> thread) {
    thread.has_value() ? raise_pending_fault(static_cast<uint64_t>(*thread)) : raise_any_fault();
  });
}
#endif

}  // namespace

Launch::Launch(std::string_view op, c10::Device device)
    : device_(device),
      faults_{.claimed = &cpu_claimed_, .record = &cpu_record_, .op = lasting_name(op)} {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    guard_.reset_device(device);
    faults_ = open_fault_sink(device.index(), faults_.op);
    stream_ = c10::cuda::getCurrentCUDAStream(device.index()).stream();
    return;
  }
#endif
  TORCH_CHECK(device.is_cpu() || device.is_meta(), op,
              ": this build of offgrid has no kernels for device ", device);
}

void* Launch::take_bytes(size_t bytes) {
#if OFFGRID_CUDA
  if (device_.is_cuda()) {
    return scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }
#endif
  void* data = scratch_.emplace_back(c10::GetCPUAllocator()->allocate(bytes)).get();
  prefer_huge_pages(data, bytes);
  return data;
}

void Launch::raise_cpu_fault() const { TORCH_CHECK(cpu_claimed_ == 0, describe(cpu_record_)); }

void finish_work([[maybe_unused]] c10::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
    raise_pending_fault(device.index(), calling_thread());
  }
#endif
}

void keep_for_current_stream([[maybe_unused]] at::TensorList tensors) {
#if OFFGRID_CUDA
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_cuda() && !is_traced(tensor)) {
      c10::cuda::CUDACachingAllocator::recordStream(
          tensor.storage().data_ptr(), c10::cuda::getCurrentCUDAStream(tensor.device().index()));
    }
  }
#endif
}

at::Tensor upload(const at::Tensor& tensor, c10::Device device) {
  const c10::InferenceMode normal_tensor(false);  // a later backward pass may save it
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    // Programs rarely use the pool's high-priority streams, so this one is not being captured.
    const c10::cuda::CUDAStreamGuard side(
        c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index()));
    return tensor.to(device);
  }
#endif
  return tensor.to(device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

bool is_capturing([[maybe_unused]] c10::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
#endif
  return false;
}

at::Tensor allocate(SizesRef sizes, at::ScalarType dtype, c10::Device device) {
  at::Tensor tensor = at::empty_symint(sizes, at::TensorOptions(device).dtype(dtype));
  if (device.is_cpu()) {
    prefer_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  }
  return tensor;
}

at::Tensor dense(const std::optional<at::Tensor>& tensor) {
  if (!tensor.has_value() || !tensor->defined()) {
    return {};
  }
  return tensor->is_meta() ? *tensor : tensor->contiguous();
}

const void* input_data(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_meta() ? tensor.const_data_ptr() : nullptr;
}

void* output_data(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_meta() ? tensor.mutable_data_ptr() : nullptr;
}

kernel::IndexView index_view(const at::Tensor& index) {
  return {.data = input_data(index),
          .is_int64 = index.defined() && index.scalar_type() == at::kLong};
}

bool vector_aligned(at::TensorList tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(input_data(tensor)) % 16 == 0;
  });
}

kernel::DType kernel_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kInt:
      return kernel::DType::kInt32;
    case at::kLong:
      return kernel::DType::kInt64;
    case at::kHalf:
      return kernel::DType::kHalf;
    case at::kBFloat16:
      return kernel::DType::kBFloat16;
    case at::kFloat:
      return kernel::DType::kFloat;
    default:
      TORCH_INTERNAL_ASSERT(dtype == at::kDouble, "no kernel takes ", dtype);
      return kernel::DType::kDouble;
  }
}

kernel::Number kernel_number(std::string_view op, const std::optional<at::Scalar>& value,
                             int otherwise, at::ScalarType dtype) {
  const at::Scalar number = value.value_or(otherwise);
  if (at::isFloatingType(dtype)) {
    return {.real = number.toDouble()};
  }
  check_fits(op, "fill", number, dtype);
  return {.integer = number.toLong()};
}

}  // namespace offgrid::core
