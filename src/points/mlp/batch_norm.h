// A layer as kernels see it, and the arithmetic of its BatchNorm and activation for one channel.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/config.h"

namespace offgrid::points::mlp {

class Exchange;

struct Layer {
  int in;
  int out;
  int first_channel;  // in the arrays that hold every layer's channels
  bool uses_batch;    // and updates mean and variance; else they are given
  double eps;
  double momentum;
  double leak;         // Activation::negative_slope
  const void* weight;  // [out, in]
  // [out] each. Null stands for 1, 0, 0 and 1.
  const void* gamma;
  const void* beta;
  void* mean;
  void* variance;
  int64_t* batches;       // optional: counts the updates
  void* weight_gradient;  // backward only
  Exchange* exchange;     // on the host; null unless the batch spans several processes
};

// Two sums over rows: of z and its square going forward, and of dy and dy (z -
// mean) going backward, where dy is the gradient before the activation.
struct alignas(16) Moments {
  double first;
  double second;

  OFFGRID_KERNEL_FN void operator+=(const Moments& more) {
    first += more.first;
    second += more.second;
  }
};

// Adds a layer's sums over the processes, in the order of the current stream. A message has the
// Moments of each channel and then {rows, 0}, so that no host needs to learn the total of the rows.
class Exchange {
 public:
  // Room for this process's message, which a kernel fills through post_sums.
  virtual Moments* message() = 0;
  // The sum of all processes' messages.
  virtual const Moments* totals() = 0;

 protected:
  ~Exchange() = default;
};

OFFGRID_KERNEL_FN void post_sums(const Layer& layer, Moments* message, int channel, Moments sums,
                                 int64_t rows) {
  if (channel < layer.out) {
    message[channel] = sums;
  }
  if (channel == 0) {
    message[layer.out] = {static_cast<double>(rows), 0};
  }
}

OFFGRID_KERNEL_FN int64_t total_rows(const Layer& layer, const Moments* totals) {
  return static_cast<int64_t>(totals[layer.out].first);
}

// From the moments of `rows` values less `pivot` to those of the values.
OFFGRID_KERNEL_FN Moments moments_around(double pivot, int rows, Moments gaps) {
  return {rows * pivot + gaps.first, gaps.second + pivot * (2 * gaps.first + rows * pivot)};
}

// What an activation makes of a value that is not positive. ReLU gives 0 even for infinities.
template <class Value, class T>
OFFGRID_KERNEL_FN Value leaked(Value value, T leak) {
  return leak == 0 ? Value{} : value * leak;
}

// The output is activation(z * scale + shift).
template <class T>
struct Norms {
  T scale;
  T shift;
  T mean;
  T inverse_std;

  // `value` times the activation's slope at `z`.
  [[nodiscard]] OFFGRID_KERNEL_FN T passed(T z, T value, T leak) const {
    return z * scale + shift <= 0 ? leaked(value, leak) : value;
  }
  [[nodiscard]] OFFGRID_KERNEL_FN T output(T z, T leak) const {
    return passed(z, z * scale + shift, leak);
  }
};

// dz = scale dy + offset + slope (z - mean).
template <class T>
struct Terms {
  T of_gamma;
  T of_beta;
  T offset;
  T slope;
};

template <class T>
OFFGRID_KERNEL_FN double value_or(const void* values, int i, double otherwise) {
  return values != nullptr ? static_cast<const T*>(values)[i] : otherwise;
}

template <class T>
OFFGRID_KERNEL_FN Norms<T> norms_of(const Layer& layer, int channel, double mean, double variance) {
  const double inverse_std = 1 / std::sqrt(variance + layer.eps);
  const double scale = value_or<T>(layer.gamma, channel, 1) * inverse_std;
  const double shift = value_or<T>(layer.beta, channel, 0) - mean * scale;
  return {static_cast<T>(scale), static_cast<T>(shift), static_cast<T>(mean),
          static_cast<T>(inverse_std)};
}

// For a layer whose statistics are yet to come, only the sign of the scale is right.
template <class T>
OFFGRID_KERNEL_FN Norms<T> given_norms(const Layer& layer, int channel) {
  return layer.uses_batch ? norms_of<T>(layer, channel, 0, 1)
                          : norms_of<T>(layer, channel, value_or<T>(layer.mean, channel, 0),
                                        value_or<T>(layer.variance, channel, 1));
}

// Exactly one caller for each channel `updates` the running statistics.
template <class T>
OFFGRID_KERNEL_FN Norms<T> batch_norms(const Layer& layer, int channel, Moments sums, int64_t rows,
                                       bool updates) {
  const auto count = static_cast<double>(rows);
  const double mean = sums.first / count;
  const double spread = sums.second / count - mean * mean;
  const double variance = spread < 0 ? 0 : spread;
  if (updates && layer.mean != nullptr) {
    const auto blend = [&](void* running, double seen) {
      T& value = static_cast<T*>(running)[channel];
      value = static_cast<T>((1 - layer.momentum) * value + layer.momentum * seen);
    };
    blend(layer.mean, mean);
    blend(layer.variance, variance * count / (count - 1));
  }
  if (updates && channel == 0 && layer.batches != nullptr) {
    ++*layer.batches;
  }
  return norms_of<T>(layer, channel, mean, variance);
}

template <class T>
OFFGRID_KERNEL_FN Terms<T> terms_of(const Layer& layer, const Norms<T>& norms, Moments sums,
                                    int64_t rows) {
  const double pull = layer.uses_batch ? -norms.scale / static_cast<double>(rows) : 0;
  const double of_gamma = sums.second * norms.inverse_std;
  return {static_cast<T>(of_gamma), static_cast<T>(sums.first), static_cast<T>(pull * sums.first),
          static_cast<T>(pull * of_gamma * norms.inverse_std)};
}

}  // namespace offgrid::points::mlp
