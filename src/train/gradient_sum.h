// One step's sum of gradients over the processes, a bucket at a time.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include <c10/core/Event.h>

#include "train/buckets.h"
#include "train/communicator.h"

namespace offgrid::train {

// Buckets leave in a fixed order, since processes may finish their gradients in different ones.
class GradientSum {
 public:
  GradientSum(Communicator& members, const std::vector<at::Tensor>& parameters, double weight);

  // Runs the backward pass, and sends each bucket as soon as its gradients are final.
  void overlap_with_backward(const at::Tensor& loss);

  // Sends the rest, and writes all sums into the gradients.
  void finish();

  // Makes undefined again the gradients that no process had.
  void drop_unused();

 private:
  struct InFlight {
    size_t bucket;
    at::Tensor flat;
    Communicator::Work work;
  };

  at::Tensor weigh_first(const at::Tensor& loss);
  void accumulated(size_t parameter, const std::vector<torch::autograd::Node*>& accumulators);
  void mark_final(size_t parameter);
  [[nodiscard]] std::vector<at::Tensor> gradients_in(size_t bucket) const;
  void send_next();
  void receive_oldest();

  Communicator* members_;
  double weight_;
  std::vector<at::Tensor> parameters_;  // from the last to the first, as a backward pass meets them
  std::vector<Bucket> buckets_;
  std::vector<int> has_gradient_;

  std::mutex mutex_;  // each device has its own autograd thread
  bool has_begun_ = false;
  std::vector<bool> is_final_;
  std::vector<c10::Event> written_;  // for gradients on other streams than their bucket's last
  size_t sent_ = 0;
  size_t final_in_next_ = 0;
  std::deque<InFlight> in_flight_;
};

}  // namespace offgrid::train
