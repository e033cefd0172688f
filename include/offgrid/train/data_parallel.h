// Training one model in several processes, over libtorch's c10d: NCCL for GPUs and Gloo for CPUs.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

namespace offgrid::train {

/// Where a process stands among the others.
struct Rendezvous {
  int64_t rank = 0;
  int64_t world_size = 1;
  int64_t local_rank = 0;  ///< on this machine, and so the number of its GPU
  std::string address;     ///< of rank 0
  int64_t port = 0;

  /// From RANK, WORLD_SIZE, LOCAL_RANK (0 if unset), MASTER_ADDR and MASTER_PORT, as torchrun sets
  /// them. None if neither of the first two is set.
  static std::optional<Rendezvous> from_environment();
};

/// Every process must make the same calls in the same order. If one dies or does not arrive within
/// `timeout`, a call on the CPU throws `c10::Error`; on a GPU, NCCL's watchdog ends the process.
///
///     DataParallel world(Rendezvous::from_environment(), device);
///     world.broadcast(model);
///     ..
///     loss.backward();
///     world.average_gradients(model.parameters());
class DataParallel {
 public:
  /// Waits for all processes. Without a rendezvous this one is alone, and no call has any effect.
  /// A program may make several, if all processes do so in the same order. Rank 0 keeps serving
  /// the port until it exits.
  DataParallel(const std::optional<Rendezvous>& rendezvous, at::Device device,
               std::chrono::milliseconds timeout = std::chrono::minutes(2));
  ~DataParallel();
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }

  /// This process's rows of a batch. Shares differ in size by at most 1.
  [[nodiscard]] at::Tensor share(const at::Tensor& batch) const;

  /// Gives every process rank 0's parameters and buffers.
  void broadcast(torch::nn::Module& model) const;

  /// Replaces each gradient by the sum over the processes of `weight` times theirs. The default is
  /// 1 / size; for a loss that is a mean, pass this process's part of the batch. A gradient that is
  /// undefined counts as 0, and stays undefined if it is so everywhere. A parameter that is listed
  /// twice counts once.
  void average_gradients(const std::vector<at::Tensor>& parameters,
                         std::optional<double> weight = std::nullopt) const;

  /// A new tensor, on the device of `values`.
  [[nodiscard]] at::Tensor sum(const at::Tensor& values) const;

 private:
  struct Group;

  int64_t rank_ = 0;
  int64_t size_ = 1;
  at::Device device_;
  std::unique_ptr<Group> group_;
};

}  // namespace offgrid::train
