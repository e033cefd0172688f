#include "attention/core/operands.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_permuted.h>

#include "core/checks.h"
#include "core/kernel/for_each.h"
#include "core/op.h"
#include "core/precision.h"

namespace offgrid::attention {

namespace {

using at::Tensor;

// Refuses negative values, which might belong to an additive mask.
Tensor signed_mask_to_bool(const Tensor& mask, std::string_view op) {
  core::Launch launch(op, mask.device());
  Tensor flags = core::allocate(mask.sym_sizes(), at::kBool, mask.device());
  if (!mask.is_meta()) {
    const Tensor values = mask.to(mask.element_size() == 8 ? at::kLong : at::kInt).contiguous();
    launch(TokenMaskParams{.count = values.numel(),
                           .values = core::index_view(values),
                           .mask = core::output_as<bool>(flags)});
  }
  return flags;
}

Tensor check_offsets(const Tensor& cu_seqlens, SymInt length, std::string_view op) {
  core::Launch launch(op, cu_seqlens.device());
  Tensor offsets = core::allocate({cu_seqlens.sym_size(0) + 1}, at::kInt, cu_seqlens.device());
  if (!cu_seqlens.is_meta()) {
    const Tensor given = cu_seqlens.contiguous();
    launch(kernel::ForEach<CheckOffsets>{offsets.numel(),
                                         {.given = core::index_view(given),
                                          .given_count = given.numel(),
                                          .length = static_cast<int>(core::fixed(length)),
                                          .offsets = core::output_as<int>(offsets)}});
  }
  return offsets;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<check_offsets>(
      library, "_document_offsets(Tensor cu_seqlens, SymInt length, str op) -> Tensor");
  core::define<signed_mask_to_bool>(library, "_token_mask(Tensor mask, str op) -> Tensor");
}

}  // namespace

void check_operand(std::string_view op, std::string_view name, const Tensor& tensor,
                   core::SizesRef sizes, std::string_view shape, const Tensor& query) {
  static constexpr int64_t kMaxTokens = int64_t{1} << 30;
  core::check_floating(op, name, tensor);
  core::check_shape(op, name, tensor, sizes, shape);
  core::check_same_device(op, name, tensor, "query", query);
  TORCH_CHECK(core::autocast_dtype(tensor) == core::autocast_dtype(query), op, ": ", name, " is ",
              tensor.scalar_type(), ", but query is ", query.scalar_type());
  const int64_t features = core::fixed_size(tensor, 3);
  TORCH_CHECK(features >= 1 && features <= kMaxHeadDim, op, ": the head size of ", name, " is ",
              features, ", but must be 1 to ", kMaxHeadDim);
  const auto is_too_long = [](const SymInt& size) { return core::known_above(size, kMaxTokens); };
  TORCH_CHECK(std::ranges::none_of(tensor.sym_sizes(), is_too_long), op, ": ", name, " has shape ",
              tensor.sym_sizes(), ", but no axis may exceed 2^30");
}

void check_operands(std::string_view op, const Tensor& query, const Tensor& key,
                    const std::optional<Tensor>& value) {
  check_operand(op, "query", query, {-1, -1, -1, -1}, "[B, H, Lq, D]", query);
  check_operand(op, "key", key, {query.sym_size(0), -1, -1, query.sym_size(3)}, "[B, Hkv, Lk, D]",
                query);
  if (value.has_value()) {
    check_operand(op, "value", *value, {key.sym_size(0), key.sym_size(1), key.sym_size(2), -1},
                  "[B, Hkv, Lk, Dv]", query);
  }
  const SymInt heads = query.sym_size(1);
  const SymInt key_heads = key.sym_size(1);
  TORCH_CHECK(core::agree(core::known_equal(key_heads, 0) ? heads : heads % key_heads, 0), op,
              ": the ", heads, " heads of query must be a multiple of the ", key_heads, " of key");
}

double checked_scale(std::string_view op, std::optional<double> scale, const Tensor& query) {
  const double chosen = scale.value_or(default_scale(query));
  TORCH_CHECK(std::isfinite(chosen), op, ": scale must be finite, but is ", chosen);
  return chosen;
}

Tensor document_offsets(std::string_view op, std::string_view name,
                        const std::optional<Tensor>& cu_seqlens, const Tensor& tokens) {
  if (!cu_seqlens.has_value() || !cu_seqlens->defined()) {
    return {};
  }
  core::check_index(op, name, *cu_seqlens);
  core::check_one_dimensional(op, name, *cu_seqlens);
  core::check_same_device(op, name, *cu_seqlens, "query", tokens);
  TORCH_CHECK(!core::known_equal(cu_seqlens->sym_size(0), 0), op, ": ", name,
              " is empty, but must start with 0");
  TORCH_CHECK(core::agree(tokens.sym_size(0), 1), op, ": with ", name,
              " the documents are packed into one sample, but there are ", tokens.sym_size(0));
  return core::below<check_offsets>(*cu_seqlens, tokens.sym_size(2), op);
}

Tensor prepared(const Tensor& tensor) {
  const Tensor cast = tensor.to(core::autocast_dtype(tensor));
  const int64_t missing = tensor.is_cuda() ? -core::fixed_size(tensor, 3) & (kVec8 - 1) : 0;
  return missing > 0 ? at::constant_pad_nd(cast, {0, missing}) : cast;
}

Tensor unpadded(const Tensor& output, const Tensor& value) {
  const int64_t features = core::fixed_size(value, 3);
  return core::fixed_size(output, 3) == features ? output : output.narrow(3, 0, features);
}

double default_scale(const Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(core::fixed_size(query, 3)));
}

Tensor addressable(const Tensor& tensor) {
  if (!tensor.defined() || core::is_traced(tensor)) {
    return tensor;
  }
  const auto is_whole = [](int64_t stride) { return stride % kVec8 == 0; };
  const bool is_aligned =
      core::vector_aligned(tensor) && std::ranges::all_of(tensor.strides().slice(0, 3), is_whole);
  return tensor.stride(3) == 1 && tensor.stride(2) < kMaxTokenStride &&
                 (is_aligned || !tensor.is_cuda())
             ? tensor
             : tensor.clone(at::MemoryFormat::Contiguous);
}

Tensor token_mask(std::string_view op, std::string_view name, const std::optional<Tensor>& mask,
                  const Tensor& tokens) {
  if (!mask.has_value() || !mask->defined()) {
    return {};
  }
  core::check_shape(op, name, *mask, {tokens.sym_size(0), tokens.sym_size(2)}, "[B, L]");
  core::check_same_device(op, name, *mask, "query", tokens);
  TORCH_CHECK(at::isIntegralType(mask->scalar_type(), /*includeBool=*/true), op, ": ", name,
              " must be bool or integer, but is ", mask->scalar_type(),
              ". Pass mask == 0 for an additive mask, and mask != 0 for one of ones and zeros");
  return at::isSignedType(mask->scalar_type()) ? core::below<signed_mask_to_bool>(*mask, op)
                                               : mask->to(at::kBool).contiguous();
}

Tensor allocate_like(const Tensor& tokens, const SymInt& features) {
  const core::Sizes sizes{tokens.sym_size(0), tokens.sym_size(1), tokens.sym_size(2), features};
  // A traced model must know the layout, so these comparisons may restrict it.
  return tokens.sym_stride(1) < tokens.sym_stride(2) &&
                 tokens.sym_size(1) * features < kMaxTokenStride
             ? at::empty_permuted_symint(sizes, {0, 2, 1, 3}, tokens.options())
             : core::allocate(sizes, tokens.scalar_type(), tokens.device());
}

Tokens tokens_of(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  return {.data = const_cast<void*>(core::input_data(tensor)),
          .batch_stride = tensor.stride(0),
          .head_stride = tensor.stride(1),
          .token_stride = static_cast<uint32_t>(tensor.stride(2))};
}

Sequence sequence_of(const Tensor& tokens, const Tensor& mask) {
  return {.heads = static_cast<int>(tokens.size(1)),
          .length = static_cast<int>(tokens.size(2)),
          .mask = static_cast<const bool*>(core::input_data(mask))};
}

}  // namespace offgrid::attention
