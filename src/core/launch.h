// The bridge from tensors to kernels.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "core/sizes.h"

namespace offgrid::core {

// One op's use of a device: selects it, reports an earlier CUDA fault, lends scratch memory and
// runs launchers on the current stream.
class Launch final : private kernel::Scratch {
 public:
  Launch(std::string_view op, c10::Device device);

  // Calls the `run` overload that belongs to `Params` and the device. A Meta device runs nothing.
  template <class Params>
  void operator()(const Params& params) {
    if (device_.is_cpu()) {
      run(params, kernel::CpuContext{.scratch = this, .faults = faults_});
      raise_cpu_fault();
    }
    on_cuda(params);
  }

  // For a kernel that has no CPU twin. Any other device runs nothing.
  template <class Params>
  void on_cuda([[maybe_unused]] const Params& params) {
#if OFFGRID_CUDA
    if (device_.is_cuda()) {
      run(params, kernel::CudaContext{.scratch = this, .faults = faults_, .stream = stream_});
    }
#endif
  }

 private:
  void* take_bytes(size_t bytes) override;
  void raise_cpu_fault() const;

  c10::Device device_;
  c10::OptionalDeviceGuard guard_;
  kernel::FaultSink faults_;
  [[maybe_unused]] CUstream_st* stream_ = nullptr;
  int cpu_claimed_ = 0;
  kernel::FaultRecord cpu_record_{};
  c10::SmallVector<c10::DataPtr, 4> scratch_;
};

// Waits for the device's current stream, and throws if a kernel has met bad data.
void finish_work(c10::Device device);

// Tensors that their owner may free at any time must outlive the current stream's use of them.
void keep_for_current_stream(at::TensorList tensors);

// A copy of a CPU tensor that every stream of `device` may use at once. It waits for the copy
// alone, and may be called while a CUDA graph is being captured.
at::Tensor upload(const at::Tensor& tensor, c10::Device device);

// Whether a CUDA graph is recording the device's current stream.
bool is_capturing(c10::Device device);

// An uninitialised contiguous tensor for a kernel to fill.
at::Tensor allocate(SizesRef sizes, at::ScalarType dtype, c10::Device device);

// The values of a tensor in row-major order; undefined if there is none.
at::Tensor dense(const std::optional<at::Tensor>& tensor);

// Addresses of dense tensors, null for undefined ones.
const void* input_data(const at::Tensor& tensor);
void* output_data(const at::Tensor& tensor);
template <class T>
T* output_as(const at::Tensor& tensor) {
  return static_cast<T*>(output_data(tensor));
}
kernel::IndexView index_view(const at::Tensor& index);

// Whether kernels may read each of these dense tensors 16 bytes at a time.
bool vector_aligned(at::TensorList tensors);

// The dtype must be one that kernel::DType lists.
kernel::DType kernel_dtype(at::ScalarType dtype);

// `value`, or `otherwise` if there is none. Throws if an integer dtype cannot hold it.
kernel::Number kernel_number(std::string_view op, const std::optional<at::Scalar>& value,
                             int otherwise, at::ScalarType dtype);

}  // namespace offgrid::core
