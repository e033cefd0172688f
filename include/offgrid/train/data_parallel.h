// Training one model in several processes, over libtorch's c10d: NCCL for GPUs and Gloo for CPUs.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/train/process_group.h"

namespace offgrid::train {

/// Every process must make the same calls in the same order. ProcessGroup says how they meet, and
/// what happens if one dies.
///
///     DataParallel world(Rendezvous::from_environment(), device);
///     world.broadcast(model);
///     ..
///     world.backward(loss, model.parameters());
class DataParallel {
 public:
  /// Waits for all processes. Without a rendezvous this one is alone, and nothing is sent.
  DataParallel(const std::optional<Rendezvous>& rendezvous, at::Device device,
               std::chrono::milliseconds timeout = std::chrono::minutes(2));
  /// All members must call this. The model may go on using `group` for its own collectives.
  explicit DataParallel(const ProcessGroup& group);
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;

  /// @{
  /// As in ProcessGroup: 0 and 1 for a process that is alone.
  [[nodiscard]] int64_t rank() const { return group_.rank(); }
  [[nodiscard]] int64_t size() const { return group_.size(); }
  /// @}

  /// This process's rows of a batch. Shares differ in size by at most 1.
  [[nodiscard]] at::Tensor share(const at::Tensor& batch) const;

  /// Gives every process rank 0's parameters and buffers.
  void broadcast(torch::nn::Module& model) const;

  /// Replaces each gradient by the sum over the processes of `weight` times theirs. The default is
  /// 1 / size; for a loss that is a mean, pass this process's part of the batch. A gradient that is
  /// undefined counts as 0, and stays undefined if it is so everywhere. A parameter that is listed
  /// twice counts once. If gradients have crossed between processes in a model's collectives, those
  /// processes need the same weight here.
  void average_gradients(const std::vector<at::Tensor>& parameters,
                         std::optional<double> weight = std::nullopt) const;

  /// loss.backward() and average_gradients at once: gradients are sent while later ones are being
  /// computed, and one more copy of them is held meanwhile. `weight` applies to the loss, so it may
  /// differ between processes whatever the model does. A process without data may pass an undefined
  /// `loss`, unless the model has collectives. It throws if a backward pass inside this one reaches
  /// a parameter. After an error in mid-pass, all later calls throw.
  void backward(const at::Tensor& loss, const std::vector<at::Tensor>& parameters,
                std::optional<double> weight = std::nullopt) const;

  /// A new tensor, on the device of `values`.
  [[nodiscard]] at::Tensor sum(const at::Tensor& values) const;

 private:
  friend class CapturedStep;

  // With `all_are_used`, each parameter gets a gradient in some process, so that none waits for its
  // device to learn that.
  void sum_gradients(const at::Tensor& loss, const std::vector<at::Tensor>& parameters,
                     std::optional<double> weight, bool all_are_used) const;
  [[nodiscard]] bool sends_from_host() const;

  ProcessGroup group_;
};

}  // namespace offgrid::train
