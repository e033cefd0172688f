// Rotary positions. The gradient is the same op, turning back.
#include <algorithm>
#include <cmath>

#include <ATen/ops/empty_like.h>

#include "offgrid/ops/transformer.h"

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "core/saved.h"
#include "transformer/rotary_kernels.h"

namespace offgrid::transformer {
namespace {

using at::Tensor;
using core::AutogradContext;
using core::variable_list;
using OptionalTensor = std::optional<Tensor>;

constexpr std::string_view kRotary = "rotary";

bool has_wide_rows(const Tensor& tensor) {
  const auto is_whole = [](int64_t stride) { return stride % kWideLanes == 0; };
  return !tensor.defined() || (tensor.stride(3) == 1 && core::vector_aligned(tensor) &&
                               std::ranges::all_of(tensor.strides().slice(0, 3), is_whole));
}

Rotate::Operand rotated_operand(const Tensor& source, const Tensor& target) {
  Rotate::Operand operand{};
  if (source.defined()) {
    operand = {.source = core::input_data(source),
               .target = core::output_data(target),
               .heads = static_cast<int>(source.size(1))};
    std::ranges::copy(source.strides(), operand.source_strides);
    std::ranges::copy(target.strides(), operand.target_strides);
  }
  return operand;
}

// The second result is empty without `other`. The last three are as in Rotate.
std::tuple<Tensor, Tensor> rotate(const Tensor& x, const OptionalTensor& other,
                                  const Tensor& position_ids, int64_t rotary_dim, bool interleaved,
                                  bool turns_back, double theta, double slope, double intercept,
                                  double inverse_factor) {
  core::Launch launch(kRotary, x.device());
  const Tensor second = other.value_or(Tensor());
  const Tensor result = at::empty_like(x);
  const Tensor second_result =
      second.defined() ? at::empty_like(second) : core::allocate({0}, x.scalar_type(), x.device());
  if (x.is_meta()) {
    return {result, second_result};
  }
  const Tensor positions = position_ids.contiguous();
  const double log2_ratio =
      rotary_dim > 0 ? -2 * std::log2(theta) / static_cast<double>(rotary_dim) : 0;
  // A GPU with few tokens needs the threads more than it needs to share angles.
  constexpr int64_t kFewTokens = 256;
  constexpr int kSharingHeads = 4;
  Rotate kernel{.operands = {rotated_operand(x, result), rotated_operand(second, second_result)},
                .heads_per_item = x.size(0) * x.size(2) < kFewTokens ? 1 : kSharingHeads,
                .tokens = x.size(2),
                .features = static_cast<int>(x.size(3)),
                .pairs = static_cast<int>(rotary_dim / 2),
                .interleaved = interleaved,
                .positions = core::index_view(positions),
                .position_stride = positions.size(0) == 1 ? 0 : positions.size(1),
                .direction = turns_back ? -1.0 : 1.0,
                .log2_ratio = log2_ratio,
                .ratio = std::exp2(log2_ratio),
                .slope = slope,
                .intercept = intercept,
                .inverse_factor = inverse_factor};
  kernel.heads_per_item = x.is_cpu() ? std::max(kernel.heads(), 1) : kernel.heads_per_item;
  const DType dtype = core::kernel_dtype(x.scalar_type());
  const int lanes = lanes_for(dtype, !interleaved && kernel.pairs % kWideLanes == 0 &&
                                         kernel.features % kWideLanes == 0 && has_wide_rows(x) &&
                                         has_wide_rows(result) && has_wide_rows(second) &&
                                         (!second.defined() || has_wide_rows(second_result)));
  launch(Launchable<Rotate>{dtype, lanes,
                            x.size(0) * x.size(2) * kernel.head_sets() * kernel.vectors(lanes),
                            int64_t{lanes} * (32 + kernel.heads_per_item), kernel});
  return {result, second_result};
}

struct Rotation : core::Function<Rotation> {
  using TurnBack = std::function<std::tuple<Tensor, Tensor>(const variable_list&, const Tensor&)>;

  static variable_list forward(AutogradContext* context, const Tensor& x,
                               const OptionalTensor& other, const Tensor& position_ids,
                               int64_t rotary_dim, bool interleaved, bool turns_back, double theta,
                               double slope, double intercept, double inverse_factor) {
    context->save_for_backward({position_ids});
    core::Saved<TurnBack>::put(context, [=, is_pair = other.has_value()](const variable_list& grads,
                                                                         const Tensor& positions) {
      auto [first, second] = core::call<rotate>(
          grads[0], is_pair ? OptionalTensor(grads[1]) : std::nullopt, positions, rotary_dim,
          interleaved, !turns_back, theta, slope, intercept, inverse_factor);
      return std::tuple(first, is_pair ? second : Tensor());
    });
    const auto [first, second] =
        core::below<rotate>(x, other, position_ids, rotary_dim, interleaved, turns_back, theta,
                            slope, intercept, inverse_factor);
    return {first, second};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [first, second] =
        core::Saved<TurnBack>::get(context)(grads, context->get_saved_variables()[0]);
    return core::leading_gradients(rotate, {first, second});
  }
};

void check_scaling(const ops::Llama3Scaling& scaling) {
  TORCH_CHECK(scaling.factor > 0 && scaling.high_freq_factor > scaling.low_freq_factor &&
                  std::isfinite(scaling.high_freq_factor - scaling.low_freq_factor) &&
                  scaling.original_max_position_embeddings > 0,
              kRotary,
              ": the scaling needs a positive factor and original_max_position_embeddings, ",
              "and high_freq_factor above low_freq_factor, but they are ", scaling.factor, ", ",
              scaling.original_max_position_embeddings, ", ", scaling.high_freq_factor, " and ",
              scaling.low_freq_factor);
}

std::tuple<Tensor, Tensor> checked_rotation(const Tensor& x, const OptionalTensor& other,
                                            const Tensor& position_ids,
                                            const ops::RotaryOptions& options) {
  core::check_floating(kRotary, "x", x);
  core::check_shape(kRotary, "x", x, {-1, -1, -1, -1}, "[B, H, L, D]");
  if (other.has_value()) {
    core::check_shape(kRotary, "key", *other, {x.sym_size(0), -1, x.sym_size(2), x.sym_size(3)},
                      "[B, Hkv, L, D]");
    core::check_like(kRotary, "key", *other, other->sym_sizes(), "query", x);
  }
  core::check_index(kRotary, "position_ids", position_ids);
  const bool is_shared = position_ids.dim() == 2 && core::known_equal(position_ids.sym_size(0), 1);
  core::check_shape(kRotary, "position_ids", position_ids,
                    {is_shared ? 1 : x.sym_size(0), x.sym_size(2)}, "[B or 1, L]");
  core::check_same_device(kRotary, "position_ids", position_ids, "x", x);
  const int64_t features = core::fixed_size(x, 3);
  const int64_t rotary_dim = options.rotary_dim.value_or(features);
  TORCH_CHECK(rotary_dim >= 0 && rotary_dim <= features && rotary_dim % 2 == 0, kRotary,
              ": rotary_dim must be even and at most the head size ", features, ", but is ",
              rotary_dim);
  TORCH_CHECK(options.theta > 0 && std::isfinite(options.theta), kRotary,
              ": theta must be positive and finite, but is ", options.theta);
  // A factor of 1 changes nothing.
  const ops::Llama3Scaling scaling = options.scaling.value_or(ops::Llama3Scaling{.factor = 1});
  check_scaling(scaling);
  const double span = scaling.high_freq_factor - scaling.low_freq_factor;
  return core::call<rotate>(x, other, position_ids, rotary_dim, options.interleaved, false,
                            options.theta,
                            static_cast<double>(scaling.original_max_position_embeddings) / span,
                            -scaling.low_freq_factor / span, 1 / scaling.factor);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<rotate, Rotation>(
      library,
      "_rotary(Tensor x, Tensor? other, Tensor position_ids, int rotary_dim, bool interleaved, "
      "bool turns_back, float theta, float slope, float intercept, float inverse_factor) "
      "-> (Tensor, Tensor)");
  core::define_composite(
      library,
      "rotary(Tensor x, Tensor position_ids, float theta=10000.0, int? rotary_dim=None, "
      "bool interleaved=False, float factor=1.0, float low_freq_factor=1.0, "
      "float high_freq_factor=4.0, int original_max_position_embeddings=8192) -> Tensor",
      [](const Tensor& x, const Tensor& position_ids, double theta,
         std::optional<int64_t> rotary_dim, bool interleaved, double factor, double low,
         double high, int64_t positions) {
        return ops::rotary(x, position_ids,
                           {theta, rotary_dim, interleaved, {{factor, low, high, positions}}});
      });
}

}  // namespace
}  // namespace offgrid::transformer

namespace offgrid::ops {

using at::Tensor;

Tensor rotary(const Tensor& x, const Tensor& position_ids, const RotaryOptions& options) {
  return std::get<0>(transformer::checked_rotation(x, std::nullopt, position_ids, options));
}

QueryAndKey rotary(const Tensor& query, const Tensor& key, const Tensor& position_ids,
                   const RotaryOptions& options) {
  auto [first, second] = transformer::checked_rotation(query, key, position_ids, options);
  return {.query = std::move(first), .key = std::move(second)};
}

}  // namespace offgrid::ops
