#include "points/mlp/exchange.h"

#include <utility>

#include "core/launch.h"

namespace offgrid::points::mlp {

using at::Tensor;

Tensor sum_message(const ops::MlpLayer& layer, const Tensor& message, Direction direction) {
  // Collectives compare shapes, so this exposes a process that has left out its backward pass.
  const Tensor sent = direction == Direction::kForward ? message : message.flatten();
  const Tensor totals = layer.process_sum(sent);
  TORCH_CHECK(totals.defined() && totals.sizes() == sent.sizes() &&
                  totals.scalar_type() == at::kDouble && totals.device() == sent.device(),
              "process_sum must return a tensor like the one that it gets, which is float64 ",
              sent.sizes(), " on ", sent.device());
  return totals.contiguous().view(message.sizes());
}

void Exchanges::attach(const ops::MlpLayer& layer, Layer& described) {
  if (is_shared(layer)) {
    described.exchange = &all_.emplace_front(
        layer, core::allocate({described.out + 1, 2}, at::kDouble, device_), direction_);
  }
}

Exchanges::OfLayer::OfLayer(const ops::MlpLayer& layer, Tensor message, Direction direction)
    : layer_(&layer), message_(std::move(message)), direction_(direction) {}

Moments* Exchanges::OfLayer::message() { return core::output_as<Moments>(message_); }

const Moments* Exchanges::OfLayer::totals() {
  totals_ = sum_message(*layer_, message_, direction_);
  if (!core::vector_aligned(totals_)) {
    totals_ = totals_.clone();
  }
  return static_cast<const Moments*>(core::input_data(totals_));
}

}  // namespace offgrid::points::mlp
