// The fused shared MLP: layers of (product, BatchNorm, ReLU) over rows that are gathered on the
// fly.
//
// No activation is kept. A pass takes a tile of rows from the gather through some of the layers.
// The forward direction needs a pass for each layer with batch statistics, and the backward
// direction one for each layer, from the last to the first.
//
// Arrays are float32, or float64 on the CPU. Those that hold a layer's channels pad them with zeros
// to a multiple of kChannelBlock.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"

namespace offgrid::points::mlp {

constexpr int kChannelBlock = 32;
constexpr int kMaxLayers = 6;
constexpr int kMaxChannels = 256;
constexpr int kMaxDirect = 16;
constexpr int kMaxSlots = 128;

// Rows that a thread moves together.
constexpr int kOctet = 8;

OFFGRID_SHARED_FN constexpr int padded(int channels) {
  return kernel::ceil_div(channels, kChannelBlock) * kChannelBlock;
}

enum class Pool : uint8_t { kMax, kMean, kNone };

// The first layer's product for row r of group g is
//
//   weight (direct[source[r]] - origins[g]) + the sum over taps of tap_weight table[source[r, tap]]
//     + addend[r]
//
// where each term is optional, and a source of -1 gives 0.
struct Rows {
  int count;
  int slots;  // rows in a group
  int taps;   // 1, or 3 with weights and no direct input
  const int* source;
  const void* tap_weight;
  const void* direct;   // [points, the first layer's `in`]
  const void* origins;  // [groups, 3], for the first three direct channels
  const void* table;
  const void* addend;
};

struct Layer {
  int in;
  int out;
  int first_channel;  // in the arrays that hold every layer's channels
  bool uses_batch;    // else mean and variance are given
  double eps;
  const void* weight;  // [out, in]
  // [out] each. Null stands for 1, 0, 0 and 1.
  const void* gamma;
  const void* beta;
  const void* mean;
  const void* variance;
  void* weight_gradient;  // backward only
};

// The rows of Mlp::norms. A layer's output is relu(product * scale + shift).
enum Norm : uint8_t { kScale, kShift, kMean, kInverseStd, kUnbiasedVariance, kNorms };

struct Mlp {
  Rows rows;
  Layer layers[kMaxLayers];
  int depth;
  int channels;
  Pool pool;
  int cloud_rows;  // if not 0, unpooled results are [clouds, channels, cloud_rows]: whole octets
  bool is_double;
  bool allows_tf32;
  void* norms;  // [kNorms, channels]

  [[nodiscard]] OFFGRID_SHARED_FN const Layer& last() const { return layers[depth - 1]; }
  [[nodiscard]] OFFGRID_SHARED_FN int groups() const { return rows.count / rows.slots; }

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* norm(Norm kind, const Layer& layer) const {
    return static_cast<T*>(norms) + kind * channels + layer.first_channel;
  }
};

// BatchNorm and ReLU are monotonic, so Pool::kMax only finds each group's best raw product, in the
// same pass as its statistics. The caller finishes those few values.
struct ForwardParams {
  Mlp mlp;
  void* out;         // [groups, channels]
  uint8_t* winners;  // Pool::kMax: the slot of each value in out
};

// Calls pass(top layer, whether it sums that layer's statistics, whether it writes the output).
template <class Pass>
void schedule_forward(const Mlp& mlp, const Pass& pass) {
  const int last = mlp.depth - 1;
  const bool ends_with_both = mlp.pool == Pool::kMax && mlp.last().uses_batch;
  for (int i = 0; i < (ends_with_both ? last : mlp.depth); ++i) {
    if (mlp.layers[i].uses_batch) {
      pass(i, true, false);
    }
  }
  pass(last, ends_with_both, true);
}

// The rows of BackwardParams::terms. The first two are the gradients of gamma and beta. With dy the
// gradient before a ReLU, that of the product is scale dy + offset + slope (product - mean).
enum Term : uint8_t { kOfGamma, kOfBeta, kOffset, kSlope, kTerms };

struct BackwardParams {
  Mlp mlp;
  const void* gradient;  // shaped like ForwardParams::out
  const void* best;      // Pool::kMax: that out
  const uint8_t* winners;
  void* terms;  // [kTerms, channels]
  // [rows, channels] each: the passes hand dy down through these, layer i using buffer i % 2.
  void* buffers[2];
  bool keeps_first;  // leaves the gradient of the first product in buffers[0]
  void* of_direct;   // optional, [rows, in]

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* term(Term kind, const Layer& layer) const {
    return static_cast<T*>(terms) + kind * mlp.channels + layer.first_channel;
  }
};

// Two sums over rows for one channel: of the product and its square going forward, and of dy and
// dy (product - mean) going backward.
struct alignas(16) Moments {
  double first;
  double second;
};

// From the moments of `rows` values less `pivot` to those of the values.
OFFGRID_KERNEL_FN Moments moments_around(double pivot, int rows, Moments gaps) {
  return {rows * pivot + gaps.first, gaps.second + pivot * (2 * gaps.first + rows * pivot)};
}

template <class T>
OFFGRID_KERNEL_FN double value_or(const void* values, int i, double otherwise) {
  return values != nullptr ? static_cast<const T*>(values)[i] : otherwise;
}

template <class T>
OFFGRID_KERNEL_FN void write_norms(const Mlp& mlp, const Layer& layer, int channel, double mean,
                                   double variance) {
  const bool is_padding = channel >= layer.out;
  const double inverse_std = is_padding ? 0 : 1 / std::sqrt(variance + layer.eps);
  const double scale = is_padding ? 0 : value_or<T>(layer.gamma, channel, 1) * inverse_std;
  const double shift = is_padding ? 0 : value_or<T>(layer.beta, channel, 0) - mean * scale;
  const double rows = mlp.rows.count;
  const double values[kNorms]{scale, shift, mean, inverse_std, variance * rows / (rows - 1)};
  for (int kind = 0; kind < kNorms; ++kind) {
    mlp.norm<T>(static_cast<Norm>(kind), layer)[channel] = static_cast<T>(values[kind]);
  }
}

// Before its statistics are known, a layer's scale has only the right sign.
template <class T>
OFFGRID_KERNEL_FN void start_norms(const Mlp& mlp, const Layer& layer, int channel) {
  const bool is_given = channel < layer.out && !layer.uses_batch;
  write_norms<T>(mlp, layer, channel, is_given ? value_or<T>(layer.mean, channel, 0) : 0,
                 is_given ? value_or<T>(layer.variance, channel, 1) : 1);
}

template <class T>
OFFGRID_KERNEL_FN void finish_norms(const Mlp& mlp, const Layer& layer, int channel, Moments sums) {
  const double mean = sums.first / mlp.rows.count;
  const double variance = sums.second / mlp.rows.count - mean * mean;
  write_norms<T>(mlp, layer, channel, mean, variance < 0 ? 0 : variance);
}

template <class T>
OFFGRID_KERNEL_FN void finish_terms(const BackwardParams& params, const Layer& layer, int channel,
                                    Moments sums) {
  const Mlp& mlp = params.mlp;
  const double inverse_std = mlp.norm<T>(kInverseStd, layer)[channel];
  const double scale = mlp.norm<T>(kScale, layer)[channel];
  const double pull = layer.uses_batch ? -scale / mlp.rows.count : 0;
  const double values[kTerms]{sums.second * inverse_std, sums.first, pull * sums.first,
                              pull * sums.second * inverse_std * inverse_std};
  for (int kind = 0; kind < kTerms; ++kind) {
    params.term<T>(static_cast<Term>(kind), layer)[channel] = static_cast<T>(values[kind]);
  }
}

// Under Pool::kMax only the winners have a dy, so the last layer's sums need no pass.
template <class T>
OFFGRID_KERNEL_FN Moments sum_over_winners(const BackwardParams& params, int channel,
                                           int first_group, int group_step) {
  const Mlp& mlp = params.mlp;
  const Layer& layer = mlp.last();
  const T scale = mlp.norm<T>(kScale, layer)[channel];
  const T shift = mlp.norm<T>(kShift, layer)[channel];
  const T mean = mlp.norm<T>(kMean, layer)[channel];
  Moments sums{};
  for (int64_t group = first_group; group < mlp.groups(); group += group_step) {
    const T best = static_cast<const T*>(params.best)[group * padded(layer.out) + channel];
    const T gradient = static_cast<const T*>(params.gradient)[group * padded(layer.out) + channel];
    const T dy = best * scale + shift <= 0 ? 0 : gradient;
    sums.first += dy;
    sums.second += dy * (best - mean);
  }
  return sums;
}

// Asks whether the device can run both directions; only sizes are read.
struct FitParams {
  Mlp mlp;
  bool* fits;
};

void run(const FitParams& params, const kernel::CpuContext& context);
void run(const ForwardParams& params, const kernel::CpuContext& context);
void run(const BackwardParams& params, const kernel::CpuContext& context);

void run(const FitParams& params, const kernel::CudaContext& context);
void run(const ForwardParams& params, const kernel::CudaContext& context);
void run(const BackwardParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::points::mlp
