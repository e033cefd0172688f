// Mixed precision for a scope.
#pragma once

#include <optional>

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

namespace offgrid::train {

/// While it lives, this thread's matrix products and convolutions on `device` run in `dtype`
/// (bfloat16 or float16); without a dtype, autocast is off. Wrap the forward pass and the loss, and
/// end the scope before backward and the optimiser's step. Guards nest. Each restores what it
/// found, and drops the cast copies of weights, which would otherwise outlive an update.
class AutocastGuard {
 public:
  /// It affects only this thread, and only that kind of device.
  AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType earlier_dtype_;
};

}  // namespace offgrid::train
