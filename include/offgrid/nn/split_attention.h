// Self-attention on a sequence of `length` tokens that is divided among the members of a
// train::Domain. Operands and results are [B, heads, this member's share of the tokens, features].
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "offgrid/ops/attention.h"
#include "offgrid/train/domain.h"

namespace offgrid::nn {

/// The output of ops::exact_attention. `options` describe the whole sequence and all heads, and are
/// the same on every member. A causal window that is no longer than a share takes a halo of keys
/// and values. All else goes through attend_by_heads.
at::Tensor split_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           int64_t length, const ops::AttentionOptions& options,
                           const train::Domain& domain);

/// From the operands with all tokens, and the query heads that they now hold, to the output.
using HeadAttention = std::function<at::Tensor(const std::vector<at::Tensor>&, train::Share)>;

/// Any attention, between two all-to-alls. Each member attends for its share of the key heads, with
/// their query heads, so members beyond the number of key heads are idle. `operands` are the query,
/// the key, the value, and any others that have one row for each query.
at::Tensor attend_by_heads(const std::vector<at::Tensor>& operands, int64_t length,
                           const HeadAttention& attend, const train::Domain& domain);

}  // namespace offgrid::nn
