// A caller's own latitudes, and their weights.
#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/ATen.h>

#include "offgrid/ops/sphere.h"

#include "core/checks.h"

namespace offgrid::ops {
namespace {

using at::Tensor;

constexpr std::string_view kLatitudes = "Latitudes";

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor dense = tensor.contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

Tensor checked_colatitudes(const Tensor& given) {
  constexpr double kRounding = 1e-6;  // of pi in float32
  core::check_floating(kLatitudes, "colatitudes", given);
  core::check_one_dimensional(kLatitudes, "colatitudes", given);
  TORCH_CHECK(given.numel() > 0, kLatitudes, ": there are no colatitudes");
  const Tensor theta = given.detach().to(at::kCPU, at::kDouble);
  Tensor within = theta.clamp(0, std::numbers::pi);
  const std::vector<double> values = values_of(theta);
  for (size_t i = 0; i < values.size(); ++i) {
    TORCH_CHECK(values[i] >= 0 && values[i] <= std::numbers::pi + kRounding &&
                    (i == 0 || std::min(values[i], std::numbers::pi) > values[i - 1]),
                kLatitudes,
                ": colatitudes must rise strictly from the north within [0, pi] radians, "
                "but row ",
                i, " has ", values[i]);
  }
  return within;
}

Tensor weights_by_rule(const Tensor& theta, std::string_view rule) {
  if (rule == "area") {
    const Tensor middles = (theta.slice(0, 1) + theta.slice(0, 0, -1)) / 2;
    return -at::cat({at::ones({1}, at::kDouble), middles.cos(), at::full({1}, -1, at::kDouble)})
                .diff();
  }
  TORCH_CHECK(rule == "interpolatory", kLatitudes,
              ": weights must be area or interpolatory, but is '", rule, "'");
  // Chebyshev's polynomials keep the system as well conditioned as the rows allow.
  const Tensor degrees = at::arange(theta.numel(), at::kDouble);
  const Tensor integrals = at::where(degrees % 2 == 0, 2 / (1 - degrees.square()), 0);
  return std::get<0>(at::linalg_solve_ex(at::outer(degrees, theta).cos(), integrals));
}

}  // namespace

Latitudes::Latitudes(const Tensor& colatitudes, std::string_view weights)
    : Latitudes(colatitudes, weights_by_rule(checked_colatitudes(colatitudes), weights)) {}

Latitudes::Latitudes(const Tensor& colatitudes, const Tensor& weights)
    : kind_("own"), colatitudes_(values_of(checked_colatitudes(colatitudes))) {
  core::check_floating(kLatitudes, "weights", weights);
  core::check_shape(kLatitudes, "weights", weights, {colatitudes.numel()},
                    "that of the colatitudes");
  weights_ = values_of(weights.detach().to(at::kCPU, at::kDouble));
  for (size_t i = 0; i < weights_.size(); ++i) {
    TORCH_CHECK(weights_[i] >= -1e-12 && std::isfinite(weights_[i]), kLatitudes,
                ": weights must be finite and not negative, but row ", i, " has ", weights_[i]);
  }
  TORCH_CHECK(std::ranges::max(weights_) > 0, kLatitudes, ": all weights are 0");
}

}  // namespace offgrid::ops
