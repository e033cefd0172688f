// The fused shared MLP: layers of (linear, BatchNorm, activation) over rows gathered on the fly. A
// layer takes x to its pre-activation z = W x, and that to y = activation(scale z + shift).
//
// No activation is kept. A pass takes a tile of rows from the gather through some of the layers.
// The forward direction needs a pass for each layer with batch statistics, and the backward
// direction one for each layer, from the last to the first.
//
// Arrays are float32, or float64 on the CPU. Those that hold a layer's channels pad them with zeros
// to a multiple of kChannelBlock.
#pragma once

#include <cstdint>

#include "core/kernel/context.h"
#include "core/kernel/dtype.h"
#include "points/mlp/batch_norm.h"

namespace offgrid::points::mlp {

constexpr int kChannelBlock = 32;
constexpr int kMaxLayers = 6;
constexpr int kMaxChannels = 1024;
constexpr int kMaxDirect = 16;
constexpr int kMaxSlots = 128;

// The rows, or the channels, that a thread moves together.
constexpr int kVec8 = 8;

OFFGRID_SHARED_FN constexpr int padded(int channels) {
  return kernel::ceil_div(channels, kChannelBlock) * kChannelBlock;
}

enum class Pool : uint8_t { kMax, kMean, kNone };

// The first layer's pre-activation for row r of group g is
//
//   weight (direct[source[r]] - origins[g])
//     + the sum over neighbours n of neighbour_weight[r, n] table[source[r, n]]
//     + addend[r]
//
// where each term is optional, and a source of -1 gives 0.
struct Rows {
  int count;
  int slots;       // rows in a group
  int neighbours;  // 1, or 3 with weights and no direct input
  const int* source;
  const void* neighbour_weight;
  const void* direct;   // [points, the first layer's `in`]
  const void* origins;  // [groups, 3], for the first three direct channels
  const void* table;
  const void* addend;

  // A ball with few points repeats its first one. Kernels compute only so many slots of a group,
  // and count the first once more for each that follows.
  [[nodiscard]] OFFGRID_KERNEL_FN int distinct_slots(int64_t group) const {
    const int* first = source + group * slots;
    int distinct = slots;
    while (distinct > 1 && first[distinct - 1] == first[0]) {
      --distinct;
    }
    return distinct;
  }
};

// The rows of Mlp::norms, in the order of Norms.
enum Norm : uint8_t { kScale, kShift, kMean, kInverseStd, kNorms };

struct Mlp {
  Rows rows;
  Layer layers[kMaxLayers];
  int depth;
  int channels;
  Pool pool;
  int cloud_rows;  // if not 0, unpooled results are [clouds, channels, cloud_rows]: whole vec8s
  bool is_double;
  bool allows_tf32;
  void* norms;  // [kNorms, channels]

  [[nodiscard]] OFFGRID_SHARED_FN const Layer& last() const { return layers[depth - 1]; }
  [[nodiscard]] OFFGRID_SHARED_FN int groups() const { return rows.count / rows.slots; }

  [[nodiscard]] int widest() const {
    int width = 0;
    for (int i = 0; i < depth; ++i) {
      width = kernel::max(width, padded(layers[i].out));
    }
    return width;
  }

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* norm(Norm kind, const Layer& layer) const {
    return static_cast<T*>(norms) + kind * channels + layer.first_channel;
  }

  template <class T>
  [[nodiscard]] OFFGRID_KERNEL_FN Norms<T> read_norms(const Layer& layer, int channel) const {
    const T* first = norm<T>(kScale, layer) + channel;
    return {first[0], first[kShift * channels], first[kMean * channels],
            first[kInverseStd * channels]};
  }

  // Writes compute(), or zeros for a channel that is padding.
  template <class T, class Compute>
  OFFGRID_KERNEL_FN void write_norms(const Layer& layer, int channel,
                                     const Compute& compute) const {
    const Norms<T> values = channel < layer.out ? compute() : Norms<T>{};
    norm<T>(kScale, layer)[channel] = values.scale;
    norm<T>(kShift, layer)[channel] = values.shift;
    norm<T>(kMean, layer)[channel] = values.mean;
    norm<T>(kInverseStd, layer)[channel] = values.inverse_std;
  }
};

// BatchNorm and the activation are monotonic, so Pool::kMax only finds each group's best z, in the
// same pass as its statistics. Those few values are finished afterwards.
struct ForwardParams {
  Mlp mlp;
  void* out;         // [groups, channels]
  uint8_t* winners;  // Pool::kMax: the slot of each value in out
  // Pool::kMax: the finished values, [clouds, unpadded channels, cloud_groups].
  void* pooled;
  int cloud_groups;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t pooled_vec8s() const {
    return int64_t{mlp.groups()} * kernel::ceil_div(mlp.last().out, kVec8);
  }
};

// Finishes eight channels of one group. Such vec8s are numbered in the order of `pooled`.
template <class T>
OFFGRID_KERNEL_FN void finish_pooled(const ForwardParams& params, int64_t vec8) {
  const Mlp& mlp = params.mlp;
  const Layer& layer = mlp.last();
  const int64_t run = vec8 / params.cloud_groups;
  const int64_t place = vec8 - run * params.cloud_groups;
  const int64_t cloud = run / kernel::ceil_div(layer.out, kVec8);
  const auto first = static_cast<int>(run - cloud * kernel::ceil_div(layer.out, kVec8)) * kVec8;
  const T* best = static_cast<const T*>(params.out) +
                  ((cloud * params.cloud_groups + place) * padded(layer.out) + first);
  T values[kVec8];
  for (int i = 0; i < kVec8; ++i) {
    values[i] = mlp.read_norms<T>(layer, first + i).output(best[i], layer.leak);
  }
  T* pooled =
      static_cast<T*>(params.pooled) + ((cloud * layer.out + first) * params.cloud_groups + place);
  for (int i = 0; i < kVec8; ++i) {
    if (first + i < layer.out) {
      pooled[int64_t{i} * params.cloud_groups] = values[i];
    }
  }
}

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

// The rows of BackwardParams::terms, in the order of Terms.
enum Term : uint8_t { kOfGamma, kOfBeta, kOffset, kSlope, kTerms };

struct BackwardParams {
  Mlp mlp;
  const void* gradient;  // shaped like ForwardParams::out
  const void* best;      // Pool::kMax: that out
  const uint8_t* winners;
  void* terms;  // [kTerms, channels]
  // [rows, channels] each: the passes hand dy down through these, layer i using buffer i % 2.
  void* buffers[2];
  bool keeps_first;  // leaves the gradient of the first pre-activation in buffers[0]
  void* of_direct;   // optional, [rows, in]

  template <class T>
  [[nodiscard]] OFFGRID_SHARED_FN T* term(Term kind, const Layer& layer) const {
    return static_cast<T*>(terms) + kind * mlp.channels + layer.first_channel;
  }
};

template <class T>
OFFGRID_KERNEL_FN void start_norms(const Mlp& mlp, const Layer& layer, int channel) {
  mlp.write_norms<T>(layer, channel, [&] { return given_norms<T>(layer, channel); });
}

template <class T>
OFFGRID_KERNEL_FN void finish_norms(const Mlp& mlp, const Layer& layer, int channel, Moments sums) {
  mlp.write_norms<T>(layer, channel,
                     [&] { return batch_norms<T>(layer, channel, sums, mlp.rows.count, true); });
}

template <class T>
OFFGRID_KERNEL_FN void finish_terms(const BackwardParams& params, const Layer& layer, int channel,
                                    Moments sums) {
  const Terms<T> terms =
      terms_of(layer, params.mlp.read_norms<T>(layer, channel), sums, params.mlp.rows.count);
  params.term<T>(kOfGamma, layer)[channel] = terms.of_gamma;
  params.term<T>(kOfBeta, layer)[channel] = terms.of_beta;
  params.term<T>(kOffset, layer)[channel] = terms.offset;
  params.term<T>(kSlope, layer)[channel] = terms.slope;
}

// In place of finish_norms, from the totals of an Exchange.
template <class T>
OFFGRID_KERNEL_FN void finish_shared_norms(const Mlp& mlp, const Layer& layer, int channel,
                                           const Moments* totals) {
  mlp.write_norms<T>(layer, channel, [&] {
    return batch_norms<T>(layer, channel, totals[channel], total_rows(layer, totals), true);
  });
}

// After finish_terms, since the gradients of gamma and beta stay this process's own.
template <class T>
OFFGRID_KERNEL_FN void finish_shared_terms(const BackwardParams& params, const Layer& layer,
                                           int channel, const Moments* totals) {
  if (channel < layer.out) {
    const Terms<T> terms = terms_of(layer, params.mlp.read_norms<T>(layer, channel),
                                    totals[channel], total_rows(layer, totals));
    params.term<T>(kOffset, layer)[channel] = terms.offset;
    params.term<T>(kSlope, layer)[channel] = terms.slope;
  }
}

// Under Pool::kMax only the winners have a dy, so the last layer's sums need no pass.
template <class T>
OFFGRID_KERNEL_FN Moments sum_over_winners(const BackwardParams& params, int channel,
                                           int first_group, int group_step) {
  const Mlp& mlp = params.mlp;
  const Norms<T> norms = mlp.read_norms<T>(mlp.last(), channel);
  Moments sums{};
  for (int64_t group = first_group; group < mlp.groups(); group += group_step) {
    const int64_t at = group * padded(mlp.last().out) + channel;
    const T best = static_cast<const T*>(params.best)[at];
    const T dy = norms.passed(best, static_cast<const T*>(params.gradient)[at], mlp.last().leak);
    sums += {dy, dy * (best - norms.mean)};
  }
  return sums;
}

// BatchNorm and the activation alone, on stored [rows, layer.out] pre-activations that are not
// padded. With a gradient it runs backward. Vectors are float32, and there is no CPU kernel.
struct ActivateParams {
  Layer layer;
  int64_t rows;
  kernel::DType dtype;
  bool is_aligned;  // z and the gradient start on 16 bytes
  const void* z;
  const void* gradient;
  Norms<float>* norms;  // written going forward, and read going backward
  void* out;            // the output, or the gradient of the pre-activations
  float* of_gamma;
  float* of_beta;
  // If not 0, the output and `gradient` are those of the maximum over each run of so many rows.
  int slots;
  uint8_t* winners;  // with slots, shaped like the output
};

// A thread goes through a run's slots alone.
constexpr int kMaxActivateSlots = 256;

// Asks whether the device can run both directions; only sizes are read.
struct FitParams {
  Mlp mlp;
  bool* fits;
};

void run(const FitParams& params, const kernel::CpuContext& context);
void run(const ForwardParams& params, const kernel::CpuContext& context);
void run(const BackwardParams& params, const kernel::CpuContext& context);

void run(const ActivateParams& params, const kernel::CudaContext& context);
void run(const FitParams& params, const kernel::CudaContext& context);
void run(const ForwardParams& params, const kernel::CudaContext& context);
void run(const BackwardParams& params, const kernel::CudaContext& context);

}  // namespace offgrid::points::mlp
