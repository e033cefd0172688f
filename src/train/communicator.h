// One c10d backend, whose failures name their cause.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "offgrid/train/process_group.h"

namespace offgrid::train {

// Tensors are real, contiguous and on device(), unless a function says otherwise.
class Communicator {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  static std::shared_ptr<Communicator> join(const Rendezvous& rendezvous, at::Device device,
                                            std::chrono::milliseconds timeout);

  Communicator(c10::intrusive_ptr<c10d::Store> store, int64_t rank, int64_t size, at::Device device,
               std::chrono::milliseconds timeout);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] int64_t rank() const { return backend_->getRank(); }
  [[nodiscard]] int64_t size() const { return backend_->getSize(); }
  [[nodiscard]] at::Device device() const { return device_; }

  [[nodiscard]] std::shared_ptr<Communicator> split(int64_t colour);

  // These work in place.
  void broadcast(const at::Tensor& values, int64_t root) const;
  [[nodiscard]] Work start_sum(const at::Tensor& values) const;
  void wait(const Work& work) const;

  // A new tensor, from one of any kind.
  [[nodiscard]] at::Tensor sum(const at::Tensor& values) const;

  // `values` has one axis, and any dtype and device. Each member in turn gets `sent` of them.
  [[nodiscard]] at::Tensor exchange(const at::Tensor& values, std::vector<int64_t> sent,
                                    std::vector<int64_t> received) const;

  // Throws on every member unless all pass the same words. A GPU is not waited for, so there it is
  // a device-side assertion.
  void check_agreement(const std::string& call) const;
  // Likewise for an int64 scalar on any device. `problem` is the message.
  void check_equal(const at::Tensor& own, const std::string& problem) const;
  int64_t count_call() { return ++calls_; }

  [[nodiscard]] Traffic traffic() const {
    return {counters_->exchanged, counters_->summed, counters_->broadcast};
  }

  // The others may be waiting for messages that will not come, and would take later ones for them.
  void abandon() { is_abandoned_ = true; }

 private:
  struct Counters {
    std::atomic<int64_t> exchanged;
    std::atomic<int64_t> summed;
    std::atomic<int64_t> broadcast;
  };

  // bool [size()]: the members whose number is not `own`.
  [[nodiscard]] at::Tensor differing(const at::Tensor& own, const std::string& call) const;

  std::shared_ptr<Counters> counters_ = std::make_shared<Counters>();
  c10::intrusive_ptr<c10d::Store> store_;
  at::Device device_;
  std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Backend> backend_;
  int64_t splits_ = 0;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<bool> is_abandoned_ = false;
};

}  // namespace offgrid::train
