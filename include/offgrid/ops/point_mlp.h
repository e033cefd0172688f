// PointNet++'s shared MLP, fused with the grouping or interpolation before it and the pooling after
// it. Layouts and indices are those of ops/points.h.
//
// The fused kernels store no activation: they compute it again for each layer's batch statistics
// and for the backward pass. They cover up to 6 layers of up to 1024 channels and 128 slots, in
// float32 and, on the CPU, float64. Anything else runs a layer at a time, with the same results, as
// does the training of a weight above 384 x 512, for which that is faster.
//
// A result has the dtype of the weights, or that of autocast. Products have float32 accuracy unless
// that dtype has 16 bits or libtorch's allowTF32CuBLAS is on.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// Multiplies what is not positive by `negative_slope`, which lies in [0, 1].
struct Activation {
  /// @{
  /// The slopes 0, `negative_slope` and 1.
  static Activation relu() { return {0}; }
  static Activation leaky_relu(double negative_slope = 0.01) { return {negative_slope}; }
  static Activation none() { return {1}; }
  /// @}

  double negative_slope = 0;  ///< 0 is ReLU, and 1 changes nothing
};

/// The differentiable sum of a tensor over several processes, such as train::all_reduce gives.
using ProcessSum = std::function<at::Tensor(const at::Tensor&)>;

/// y = activation(gamma * normalise(weight x) + beta).
struct MlpLayer {
  /// By which mean and variance a layer normalises.
  enum class Statistics : uint8_t {
    kNone,     ///< nothing is normalised
    kRunning,  ///< BatchNorm in eval mode
    kBatch,    ///< BatchNorm in training: over every slot, repeats and empty balls included
  };

  at::Tensor weight;                          ///< [out, in] or [out, in, 1, 1]
  at::Tensor gamma;                           ///< [out], optional
  at::Tensor beta;                            ///< [out], optional
  Statistics statistics = Statistics::kNone;  ///< kRunning needs the next two
  /// @{
  /// [out]. With kBatch they are optional, and are updated in place.
  at::Tensor running_mean;
  at::Tensor running_var;
  /// @}
  double momentum = 0.1;                       ///< the weight of the batch in that update
  double eps = 1e-5;                           ///< added to the variance
  at::Tensor num_batches_tracked;              ///< one int64, optional; kBatch adds 1 to it
  Activation activation = Activation::relu();  ///< the last step
  /// If given, kBatch covers the rows of all processes. Each must make the same call, even on no
  /// rows, and run its backward pass. One with fewer than two rows waits for its device.
  ProcessSum process_sum;
};

/// Layers in the order in which they run. It is a view, and does not own them.
using MlpLayers = c10::ArrayRef<MlpLayer>;

/// The layers alone, on [.., channels], one at a time. Here and in pooled_mlp, a layer without a
/// weight only normalises and activates.
at::Tensor apply_mlp(const at::Tensor& x, MlpLayers layers);

/// How the slots of a group become one.
enum class SlotPool : uint8_t {
  kMax,   ///< the gradient goes to the first best slot
  kMean,  ///< repeated slots count
};

/// The layers on [.., slots, channels], pooled over the slots, give [.., out].
at::Tensor pooled_mlp(const at::Tensor& x, MlpLayers layers, SlotPool pool = SlotPool::kMax);

/// For `grouped_mlp` and `stack_grouped_mlp`.
struct GroupedMlpOptions {
  SlotPool pool = SlotPool::kMax;  ///< over each centre's slots
  bool use_xyz = true;             ///< without it, the layers see only the features
  double offset_scale = 1;         ///< such as 1 / radius
};

/// Runs the layers on each slot's [(xyz[idx] - new_xyz) * offset_scale, features[idx]], and pools
/// over the slots: `idx` [B, M, S] gives [B, out, M]. Every channel of a slot is 0 if its index is
/// -1, or if its point or its centre is a hole.
at::Tensor grouped_mlp(const at::Tensor& xyz, const at::Tensor& new_xyz,
                       const std::optional<at::Tensor>& features, const at::Tensor& idx,
                       MlpLayers layers, const GroupedMlpOptions& options = {});

/// `idx` [sum M, S], counted from each cloud, gives [sum M, out].
at::Tensor stack_grouped_mlp(const at::Tensor& xyz, const at::Tensor& xyz_cnt,
                             const at::Tensor& new_xyz, const at::Tensor& new_cnt,
                             const std::optional<at::Tensor>& features, const at::Tensor& idx,
                             MlpLayers layers, const GroupedMlpOptions& options = {});

/// Optional coordinates, which say where the holes are. The features of a hole are read as 0.
struct InterpolatedMlpOptions {
  at::Tensor unknown;  ///< the n points of `skip`
  at::Tensor known;    ///< the points of `features`
};

/// Runs the layers on [three_interpolate(features, idx, weight), skip]: `idx` [B, n, 3] and `skip`
/// [B, C, n] give [B, out, n].
at::Tensor interpolated_mlp(const at::Tensor& features, const at::Tensor& idx,
                            const at::Tensor& weight, const std::optional<at::Tensor>& skip,
                            MlpLayers layers, const InterpolatedMlpOptions& options = {});

/// `idx` [n, 3], counted from row 0, and `skip` [n, C] give [n, out].
at::Tensor stack_interpolated_mlp(const at::Tensor& features, const at::Tensor& idx,
                                  const at::Tensor& weight, const std::optional<at::Tensor>& skip,
                                  MlpLayers layers, const InterpolatedMlpOptions& options = {});

}  // namespace offgrid::ops
