// Any work as one CUDA graph, for calls whose time goes into launching kernels.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <c10/core/Device.h>

namespace offgrid::train {

/// On CUDA the first call runs `body` as usual, the second records it and replays that, and later
/// ones only replay its kernels. So `body` must read and write tensors that stay in place, keep the
/// same shapes and control flow, and never wait for the device. On the CPU, every call runs `body`.
///
/// A call first throws any bad data that earlier ones have met, as offgrid::synchronize describes.
class CapturedCall {
 public:
  /// `name` starts the message if the body cannot be captured.
  explicit CapturedCall(c10::Device device, std::string name = "CapturedCall");
  ~CapturedCall();
  /// @{
  /// The recording moves too.
  CapturedCall(CapturedCall&&) noexcept;
  CapturedCall& operator=(CapturedCall&&) noexcept;
  /// @}

  /// Every call must pass the same work.
  void operator()(const std::function<void()>& body);

 private:
  struct Recording;

  c10::Device device_;
  std::string name_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace offgrid::train
