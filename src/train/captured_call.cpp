#include "offgrid/train/captured_call.h"

#include <exception>
#include <utility>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "io/device_faults.h"

namespace offgrid::train {

#if OFFGRID_CUDA
struct CapturedCall::Recording {
  // The default stream cannot be captured. The first run is on this one too, so that libraries set
  // up their workspace for it beforehand.
  explicit Recording(c10::DeviceIndex device)
      : side(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device)) {}

  template <class Body>
  void on_side(const Body& body) {
    const c10::cuda::CUDAStream caller = c10::cuda::getCurrentCUDAStream(side.device_index());
    const auto follow = [](c10::cuda::CUDAStream later, c10::cuda::CUDAStream earlier) {
      at::cuda::CUDAEvent event;
      event.record(earlier);
      event.block(later);
    };
    follow(side, caller);
    const c10::cuda::CUDAStreamGuard guard(side);
    body();
    follow(caller, side);
  }

  void record(const std::string& name, const std::function<void()>& body) {
    thread = at::RecordFunction::currentThreadId();
    auto fresh = std::make_unique<at::cuda::CUDAGraph>();
    fresh->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    try {
      body();
    } catch (const std::exception& error) {
      try {
        fresh->capture_end();
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
      }
      TORCH_CHECK(false, name, ": the step cannot be captured: ", error.what());
    }
    fresh->capture_end();
    graph = std::move(fresh);
  }

  c10::cuda::CUDAStream side;
  std::unique_ptr<at::cuda::CUDAGraph> graph;
  uint64_t thread = at::RecordFunction::currentThreadId();  // which the kernels report faults to
};
#else
struct CapturedCall::Recording {};
#endif

CapturedCall::CapturedCall(c10::Device device, std::string name)
    : device_(device), name_(std::move(name)) {}

CapturedCall::~CapturedCall() = default;
CapturedCall::CapturedCall(CapturedCall&&) noexcept = default;
CapturedCall& CapturedCall::operator=(CapturedCall&&) noexcept = default;

void CapturedCall::operator()(const std::function<void()>& body) {
#if OFFGRID_CUDA
  if (device_.is_cuda()) {
    if (recording_ == nullptr) {
      auto first = std::make_unique<Recording>(device_.index());
      first->on_side(body);
      recording_ = std::move(first);
      return;
    }
    io::raise_device_fault(recording_->thread);
    if (recording_->graph == nullptr) {
      recording_->on_side([&] { recording_->record(name_, body); });
    }
    recording_->graph->replay();
    return;
  }
#endif
  body();
}

}  // namespace offgrid::train
