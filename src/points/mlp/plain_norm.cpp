#include "points/mlp/plain_norm.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "core/launch.h"
#include "points/mlp/exchange.h"
#include "points/mlp/problem.h"

namespace offgrid::points::mlp {
namespace {

using at::Tensor;

Tensor widened(const Tensor& z) { return cast(z, at::promote_types(z.scalar_type(), at::kFloat)); }

// Each channel's Moments, and the number of rows, over all processes. All are float64.
struct BatchSums {
  BatchSums(const ops::MlpLayer& layer, const Tensor& own_first, const Tensor& own_second,
            int64_t own_rows, Direction direction) {
    Tensor message = at::stack({at::constant_pad_nd(own_first.to(at::kDouble), {0, 1}, own_rows),
                                at::constant_pad_nd(own_second.to(at::kDouble), {0, 1})},
                               1);
    message = is_shared(layer) ? sum_message(layer, message, direction) : message;
    first = message.slice(0, 0, -1).select(1, 0);
    second = message.slice(0, 0, -1).select(1, 1);
    rows = message.detach()[-1][0];
  }

  Tensor first;
  Tensor second;
  Tensor rows;
};

// As in the kernels, sums around a pivot lose nothing to a large mean, and go on in float64.
BatchSums forward_sums(const Tensor& z, const ops::MlpLayer& layer) {
  const int64_t rows = z.size(0);
  const Tensor near_mean = z.detach().sum(0) / std::max<int64_t>(rows, 1);
  const Tensor gaps = z - near_mean;
  const Tensor pivot = near_mean.to(at::kDouble);
  const Tensor sum = gaps.sum(0).to(at::kDouble);
  const Tensor squares = (gaps * gaps).sum(0).to(at::kDouble);
  return {layer, rows * pivot + sum, squares + pivot * (2 * sum + rows * pivot), rows,
          Direction::kForward};
}

void update_running(const ops::MlpLayer& layer, const Tensor& mean, const Tensor& variance,
                    const Tensor& rows) {
  const at::NoGradGuard no_gradient;
  const auto blend = [&](const Tensor& running, const Tensor& seen) {
    const Tensor before = running.to(at::kDouble);
    running.copy_(
        at::where(rows > 0, (1 - layer.momentum) * before + layer.momentum * seen, before));
  };
  blend(layer.running_mean, mean);
  blend(layer.running_var, variance * (rows / (rows - 1)));
}

// The float64 mean and variance of the whole batch.
std::pair<Tensor, Tensor> batch_statistics(std::string_view op, const Tensor& z,
                                           const ops::MlpLayer& layer) {
  const BatchSums sums = forward_sums(z, layer);
  // The batch is too small only if every share is, so larger ones need not wait for their device.
  // A step that is being captured has already run with these shares.
  TORCH_CHECK(z.size(0) > 1 || core::is_capturing(z.device()) || sums.rows.item<double>() != 1, op,
              ": batch statistics need more than one value for each channel, in all processes "
              "together");
  const Tensor rows = sums.rows.clamp_min(1);
  const Tensor mean = sums.first / rows;
  const Tensor variance = (sums.second / rows - mean * mean).clamp_min(0);
  if (layer.running_mean.defined()) {
    update_running(layer, mean, variance, sums.rows);
  }
  if (layer.num_batches_tracked.defined()) {
    layer.num_batches_tracked.add_(1);
  }
  return {mean, variance};
}

// Subtracting the mean first keeps a large one from costing digits.
Tensor before_activation(const Tensor& centred, const Tensor& norms) {
  return at::addcmul(norms.select(1, kShift), centred, norms.select(1, kScale));
}

}  // namespace

Tensor plain_norms(std::string_view op, const Tensor& z, const ops::MlpLayer& layer) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor wide = widened(z);
  const Tensor zeros = at::zeros({z.size(1)}, z.options().dtype(at::kDouble));
  Tensor mean = zeros;
  Tensor inverse_std = zeros + 1;
  if (layer.statistics != Statistics::kNone) {
    const auto [centre, variance] =
        layer.statistics == Statistics::kBatch
            ? batch_statistics(op, wide, layer)
            : std::pair(layer.running_mean.to(at::kDouble), layer.running_var.to(at::kDouble));
    mean = centre;
    inverse_std = (variance + layer.eps).rsqrt();
  }
  return at::stack({layer.gamma.defined() ? layer.gamma * inverse_std : inverse_std,
                    layer.beta.defined() ? layer.beta.to(at::kDouble) : zeros, mean, inverse_std},
                   1)
      .to(wide.scalar_type());
}

Tensor plain_output(const Tensor& z, const Tensor& norms, const ops::MlpLayer& layer) {
  const Tensor y = before_activation(z - norms.select(1, kMean), norms);
  return cast(activated(y, layer), z.scalar_type());
}

NormGradients plain_gradients(const Tensor& z, const Tensor& norms, const ops::MlpLayer& layer,
                              const Tensor& gradient) {
  const Tensor centred = z - norms.select(1, kMean);
  const Tensor scale = norms.select(1, kScale);
  const Tensor inverse_std = norms.select(1, kInverseStd);
  Tensor dy = widened(gradient).reshape(z.sizes());
  if (const double leak = layer.activation.negative_slope; leak != 1) {
    const Tensor y = before_activation(centred, norms);
    dy = leak == 0 ? at::threshold_backward(dy, y, 0) : at::where(y <= 0, dy * leak, dy);
  }
  const Tensor first = dy.sum(0);
  const Tensor second = (dy * centred).sum(0);
  Tensor dz = dy * scale;
  if (layer.statistics == Statistics::kBatch) {
    const BatchSums sums(layer, first, second, z.size(0), Direction::kBackward);
    const Tensor pull = -scale.to(at::kDouble) / sums.rows.clamp_min(1);
    const Tensor offset = pull * sums.first;
    const Tensor slope = pull * sums.second * inverse_std * inverse_std;
    dz.addcmul_(centred, slope.to(dz.scalar_type())).add_(offset.to(dz.scalar_type()));
  }
  return {cast(dz, z.scalar_type()), second * inverse_std, first};
}

}  // namespace offgrid::points::mlp
