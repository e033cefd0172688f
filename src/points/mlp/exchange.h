// Batch statistics over several processes.
//
// Their shares differ, so one may run the fused kernels while another has a single row or none. All
// paths therefore make one autograd node of a whole MLP, and send the same messages: one for each
// layer going forward, and one for each going backward. A backward pass that is being recorded
// computes the layers again in plain ops, whose messages are differentiable.
#pragma once

#include <cstdint>
#include <forward_list>

#include "offgrid/ops/point_mlp.h"

#include "points/mlp/batch_norm.h"

namespace offgrid::points::mlp {

enum class Direction : uint8_t { kForward, kBackward };

inline bool is_shared(const ops::MlpLayer& layer) {
  return layer.process_sum && layer.statistics == ops::MlpLayer::Statistics::kBatch;
}

// The sum over the processes of a float64 `message` [channels + 1, 2], as Exchange describes it.
at::Tensor sum_message(const ops::MlpLayer& layer, const at::Tensor& message, Direction direction);

// Owns the exchanges of some layers while their kernels are being launched.
class Exchanges {
 public:
  Exchanges(at::Device device, Direction direction) : device_(device), direction_(direction) {}

  // Gives `described` an exchange if `layer`, which must outlive this, is shared.
  void attach(const ops::MlpLayer& layer, Layer& described);

 private:
  class OfLayer final : public Exchange {
   public:
    OfLayer(const ops::MlpLayer& layer, at::Tensor message, Direction direction);
    Moments* message() override;
    const Moments* totals() override;

   private:
    const ops::MlpLayer* layer_;
    at::Tensor message_;
    at::Tensor totals_;
    Direction direction_;
  };

  at::Device device_;
  Direction direction_;
  std::forward_list<OfLayer> all_;
};

}  // namespace offgrid::points::mlp
