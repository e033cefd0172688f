// Queries, keys, values and masks, checked and in the form that kernels take.
#pragma once

#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "attention/core/kernels.h"
#include "core/sizes.h"

namespace offgrid::attention {

// Floating point, of these sizes, and with features that kernels can hold. It has the device of
// `query` and, under autocast, its dtype.
void check_operand(std::string_view op, std::string_view name, const at::Tensor& tensor,
                   core::SizesRef sizes, std::string_view shape, const at::Tensor& query);

// All three: [B, H, Lq, D], [B, Hkv, Lk, D] and [B, Hkv, Lk, Dv], where Hkv divides H.
void check_operands(std::string_view op, const at::Tensor& query, const at::Tensor& key,
                    const std::optional<at::Tensor>& value);

// `scale`, or the default.
double checked_scale(std::string_view op, std::optional<double> scale, const at::Tensor& query);

inline bool is_given(const std::optional<at::Tensor>& tensor) {
  return tensor.has_value() && tensor->defined();
}

// Offsets::offsets for `cu_seqlens` over `tokens`, or undefined if there is none.
at::Tensor document_offsets(std::string_view op, std::string_view name,
                            const std::optional<at::Tensor>& cu_seqlens, const at::Tensor& tokens);

// In autocast's dtype, with features padded to a multiple of 8 on CUDA. Differentiable.
at::Tensor prepared(const at::Tensor& tensor);

// An output for this `value`, without the features that `prepared` added.
at::Tensor unpadded(const at::Tensor& output, const at::Tensor& value);

// 1 / sqrt(head size)
double default_scale(const at::Tensor& query);

// With strides that kernels take; a copy only if need be. An undefined or traced tensor stays as it
// is, so each op that launches a kernel must call this.
at::Tensor addressable(const at::Tensor& tensor);

// A contiguous bool copy or view of a [B, L] mask for `tokens`, or undefined.
at::Tensor token_mask(std::string_view op, std::string_view name,
                      const std::optional<at::Tensor>& mask, const at::Tensor& tokens);

// [B, H, L, features] like `tokens`, with heads within tokens if that has them so.
at::Tensor allocate_like(const at::Tensor& tokens, const SymInt& features);

Tokens tokens_of(const at::Tensor& tensor);
Sequence sequence_of(const at::Tensor& tokens, const at::Tensor& mask);

}  // namespace offgrid::attention
