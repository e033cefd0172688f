// Forward and backward as one CUDA graph, for steps whose time goes into launching kernels.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/train/captured_call.h"
#include "offgrid/train/data_parallel.h"

namespace offgrid::train {

/// Each call does one step's forward and backward pass: it replaces the gradients of `parameters`,
/// and returns the loss, detached. The optimiser steps outside.
///
/// On CUDA the first call runs `loss` as usual, the second records it, and later ones only replay
/// its kernels. So `loss` must take its inputs from tensors that the caller refills in place, keep
/// the same shapes and control flow, and never wait for the device. Random numbers are drawn anew
/// each time. The next call overwrites the loss and the gradients. On the CPU, every call runs
/// `loss`.
///
/// A call first throws any bad data that earlier ones have met, as offgrid::synchronize describes.
class CapturedStep {
 public:
  /// `loss` runs the forward pass, and returns a scalar. It is not called yet.
  CapturedStep(std::vector<at::Tensor> parameters, std::function<at::Tensor()> loss);

  /// With world.backward(loss, parameters, weight). On NCCL the graph holds the messages too, so
  /// all processes must make their steps, and call each for the first time, together. `world` must
  /// outlive this.
  CapturedStep(std::vector<at::Tensor> parameters, std::function<at::Tensor()> loss,
               const DataParallel& world, std::optional<double> weight = std::nullopt);

  /// One step. Clone the result to keep it beyond the next.
  at::Tensor operator()();

 private:
  void backward(const at::Tensor& loss);

  std::vector<at::Tensor> parameters_;
  std::function<at::Tensor()> loss_;
  const DataParallel* world_ = nullptr;
  std::optional<double> weight_;
  std::optional<std::vector<at::Tensor>> used_;  // the parameters that any process reached at first
  std::optional<CapturedCall> call_;  // made at the first step, since the model may yet move
  at::Tensor result_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace offgrid::train
