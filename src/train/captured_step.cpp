#include "offgrid/train/captured_step.h"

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

using at::Tensor;

#if OFFGRID_CUDA
struct CapturedStep::Recording {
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

  void record(CapturedStep& step) {
    thread = at::RecordFunction::currentThreadId();
    auto fresh = std::make_unique<at::cuda::CUDAGraph>();
    fresh->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    try {
      loss = step.run_eagerly();
    } catch (const std::exception& error) {
      try {
        fresh->capture_end();
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the first error is the cause
      }
      TORCH_CHECK(false, "CapturedStep: the step cannot be captured: ", error.what());
    }
    fresh->capture_end();
    for (const Tensor& parameter : step.parameters_) {
      gradients.push_back(parameter.grad());
    }
    graph = std::move(fresh);
  }

  c10::cuda::CUDAStream side;
  std::unique_ptr<at::cuda::CUDAGraph> graph;
  uint64_t thread = at::RecordFunction::currentThreadId();  // which the kernels report faults to
  Tensor loss;
  std::vector<Tensor> gradients;
};
#else
struct CapturedStep::Recording {};
#endif

CapturedStep::CapturedStep(std::vector<Tensor> parameters, std::function<Tensor()> loss)
    : parameters_(std::move(parameters)), loss_(std::move(loss)) {
  TORCH_CHECK(!parameters_.empty(), "CapturedStep: there are no parameters");
}

CapturedStep::~CapturedStep() = default;
CapturedStep::CapturedStep(CapturedStep&&) noexcept = default;
CapturedStep& CapturedStep::operator=(CapturedStep&&) noexcept = default;

Tensor CapturedStep::run_eagerly() {
  for (const Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
  const Tensor loss = loss_();
  loss.backward();
  return loss.detach();
}

Tensor CapturedStep::operator()() {
#if OFFGRID_CUDA
  if (parameters_[0].is_cuda()) {
    if (recording_ == nullptr) {
      auto first = std::make_unique<Recording>(parameters_[0].device().index());
      first->on_side([&] { first->loss = run_eagerly(); });
      recording_ = std::move(first);
      return recording_->loss;
    }
    io::raise_device_fault(recording_->thread);
    if (recording_->graph == nullptr) {
      recording_->on_side([&] { recording_->record(*this); });
    }
    recording_->graph->replay();
    for (size_t i = 0; i < parameters_.size(); ++i) {
      parameters_[i].mutable_grad() = recording_->gradients[i];
    }
    return recording_->loss;
  }
#endif
  return run_eagerly();
}

}  // namespace offgrid::train
