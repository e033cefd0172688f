// The fused steps around attention in a decoder, which a graph compiler would otherwise make.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::ops {

/// Llama 3's stretching of the low frequencies. It multiplies f by u + (1 - u) / factor, where u is
/// original_max_position_embeddings f / (2 pi), mapped from the two other factors to [0, 1] and
/// clamped.
struct Llama3Scaling {
  double factor = 8;            ///< by which the lowest frequencies are divided
  double low_freq_factor = 1;   ///< with fewer turns than this in the original length, u is 0
  double high_freq_factor = 4;  ///< with more than this, u is 1
  /// The length that the model was first trained on.
  int64_t original_max_position_embeddings = 8192;
};

/// The form of the rotation. The defaults are those of the first Llama.
struct RotaryOptions {
  /// The base of the wavelengths: a larger one turns the later pairs more slowly.
  double theta = 10000;
  /// The even number R of features that turn; by default, all. The rest pass through.
  std::optional<int64_t> rotary_dim = std::nullopt;
  /// Pair m is the features 2 m and 2 m + 1, in place of m and m + R / 2.
  bool interleaved = false;
  /// Without it, the frequencies are used as they are.
  std::optional<Llama3Scaling> scaling = std::nullopt;
};

/// Turns pair m of `x` [B, H, L, D] by the angle position theta^(-2 m / R). `position_ids` is
/// integer [B or 1, L]. Angles are worked out in float64, whatever the dtype. Differentiable any
/// number of times.
at::Tensor rotary(const at::Tensor& x, const at::Tensor& position_ids,
                  const RotaryOptions& options = {});

/// Both after the rotation.
struct QueryAndKey {
  at::Tensor query;  ///< [B, H, L, D]
  at::Tensor key;    ///< [B, Hkv, L, D]
};

/// Both in one launch. They differ in nothing but their heads.
QueryAndKey rotary(const at::Tensor& query, const at::Tensor& key, const at::Tensor& position_ids,
                   const RotaryOptions& options = {});

/// weight x / sqrt(mean(x^2) + eps) over the last axis, whose size `weight` has. The quotient is
/// worked out in float32 or better, and rounded to x's dtype before the weight. Under autocast the
/// result has autocast's dtype, ready for a matrix product. Differentiable once, like the rest
/// below.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double eps = 1e-6);

/// What add_rms_norm returns, both shaped like its `x`.
struct NormedSum {
  at::Tensor normed;  ///< the next layer's input
  at::Tensor sum;     ///< the residual stream, for the next addition
};

/// sum = x + residual, which have one shape and may differ in dtype, and its rms_norm.
NormedSum add_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                       double eps = 1e-6);

/// silu(gate) * up, for tensors of one shape and dtype.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

/// linear(swiglu(gate, up), weight), where `weight` is [out, in]. The backward pass works out the
/// product again, so it is not kept. Follows autocast.
at::Tensor swiglu_linear(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& weight);

/// linear(x, weights[i], biases[i]) for each i. `biases` may be empty, and each of them undefined.
/// Up to three weights on up to four rows, as in decoding, take one launch if no gradient is
/// wanted. Follows autocast.
std::vector<at::Tensor> linears(const at::Tensor& x, at::TensorList weights,
                                at::TensorList biases = {});

/// The rows of `weight` [V, E] for integer `ids` of any shape. An id outside [0, V) is a fault that
/// leaves the device usable, which it is not in at::embedding. The row `padding_idx` gets no
/// gradient.
at::Tensor embedding(const at::Tensor& weight, const at::Tensor& ids,
                     std::optional<int64_t> padding_idx = std::nullopt);

/// The cross entropy of the logits linear(x, weight) for each of `targets` [...], in float32 or
/// float64. `x` is [..., E] and `weight` [V, E]. A target of `ignore_index` gives 0, and any other
/// outside [0, V) is a fault. At most 512 MB of logits exist at a time. Follows autocast.
at::Tensor linear_cross_entropy(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& targets, int64_t ignore_index = -100);

}  // namespace offgrid::ops
