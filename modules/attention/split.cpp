#include <algorithm>
#include <iterator>
#include <optional>

#include <ATen/ATen.h>

#include "offgrid/nn/split_attention.h"

namespace offgrid::nn {
namespace {

using at::Tensor;

void check_shares(const char* op, const std::vector<Tensor>& operands, int64_t length,
                  const train::Domain& domain) {
  TORCH_CHECK(operands.size() >= 3, op, ": there must be a query, a key and a value");
  const int64_t tokens = domain.share(length).size();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& operand = operands[i];
    TORCH_CHECK(operand.dim() == 4 && operand.size(2) == tokens, op, ": this process has ", tokens,
                " of the ", length, " tokens, but an operand has shape ", operand.sizes());
    const bool is_of_keys = i == 1 || i == 2;
    TORCH_CHECK(operand.size(0) == operands[0].size(0) && operand.size(1) > 0 &&
                    operand.size(1) == operands[is_of_keys ? 1 : 0].size(1) &&
                    operands[0].size(1) % operand.size(1) == 0,
                op, ": an operand of shape ", operand.sizes(), " does not suit a query of shape ",
                operands[0].sizes());
  }
}

bool is_given(const std::optional<Tensor>& option) {
  return option.has_value() && option->defined();
}

// Keeps `part` of an axis that must have `total` entries, or else one that serves all.
void narrow_option(const char* name, std::optional<Tensor>& option, int64_t dim, int64_t total,
                   train::Share part, bool may_broadcast = false) {
  if (!option.has_value() || !option->defined()) {
    return;
  }
  const int64_t size = option->dim() >= -dim ? option->size(dim) : -1;
  if (size != 1 || !may_broadcast) {
    TORCH_CHECK(size == total, "split_attention: ", name, " must have all ", total,
                " entries along axis ", dim, ", but has shape ", option->sizes());
    option = option->narrow(dim, part.begin, part.size());
  }
}

// The documents as they lie in `part`. Offsets outside the sequence stay outside, so that attention
// still reports them.
Tensor offsets_within(const Tensor& offsets, train::Share part, int64_t length) {
  const Tensor inside = offsets.clamp(0, length);
  return inside.clamp(part.begin, part.end) - part.begin + (offsets - inside);
}

// The keys end where the queries do, which is how attention aligns unequal lengths.
Tensor attend_with_halo(const Tensor& query, const Tensor& key, const Tensor& value, int64_t length,
                        ops::AttentionOptions options, const train::Domain& domain) {
  const train::Share queries = domain.share(length);
  const train::Share keys{std::max<int64_t>(queries.begin - options.window_left, 0), queries.end};
  narrow_option("key_mask", options.key_mask, -1, length, keys);
  narrow_option("key_bias", options.key_bias, -1, length, keys);
  if (const Tensor offsets = options.cu_seqlens.value_or(Tensor()); offsets.defined()) {
    options.cu_seqlens_q = offsets_within(offsets, queries, length);
    options.cu_seqlens_k = offsets_within(offsets, keys, length);
    options.cu_seqlens.reset();
  }
  const auto widened = [&](const Tensor& own) {
    return domain.halo_exchange(own, 2, length, {.before = options.window_left});
  };
  const Tensor wide_key = widened(key);
  return ops::exact_attention(query, wide_key, widened(value), options).output;
}

// The fewest copies of each key head that give all members equal work, or else the most.
int64_t copies_of_key_heads(int64_t heads, int64_t key_heads, int64_t members) {
  const int64_t group = heads / key_heads;
  int64_t copies = 1;
  while (copies < group && (group % copies != 0 || key_heads * copies % members != 0)) {
    ++copies;
  }
  return copies;
}

// `learnt` has the other tensors that `attend` uses.
Tensor attend_between_all_to_alls(const std::vector<Tensor>& operands, int64_t length,
                                  const HeadAttention& attend, const train::Domain& domain,
                                  const std::vector<Tensor>& learnt) {
  const int64_t key_heads = operands[1].size(1);
  const int64_t group = operands[0].size(1) / key_heads;
  const train::Share own = domain.share(key_heads);
  const train::Share heads{own.begin * group, own.end * group};
  if (!domain.is_split()) {
    return attend(operands, heads);
  }
  // [B, key heads, heads of each, tokens, features]
  std::vector<Tensor> whole;
  whole.reserve(operands.size());
  for (const Tensor& operand : operands) {
    const Tensor grouped = operand.unflatten(1, {key_heads, operand.size(1) / key_heads});
    whole.push_back(domain.all_to_all(grouped, 3, length, 1).flatten(1, 2));
  }
  Tensor output;
  if (own.size() > 0) {
    output = attend(whole, heads).to(operands[2].scalar_type());
  } else {
    // It has no values, but all members must send the same gradients, in the same order.
    output = whole[2];
    std::ranges::copy_if(learnt, std::back_inserter(whole), &Tensor::defined);
    for (const Tensor& operand : whole) {
      output = output + operand.sum().to(output.scalar_type());
    }
    output = output.to(operands[2].scalar_type());
  }
  return domain.all_to_all(output.unflatten(1, {own.size(), group}), 1, key_heads, 3).flatten(1, 2);
}

}  // namespace

Tensor attend_by_heads(const std::vector<Tensor>& operands, int64_t length,
                       const HeadAttention& attend, const train::Domain& domain) {
  check_shares("attend_by_heads", operands, length, domain);
  return attend_between_all_to_alls(operands, length, attend, domain, {});
}

Tensor split_attention(const Tensor& query, const Tensor& key, const Tensor& value, int64_t length,
                       const ops::AttentionOptions& options, const train::Domain& domain) {
  check_shares("split_attention", {query, key, value}, length, domain);
  if (!domain.is_split()) {
    return ops::exact_attention(query, key, value, options).output;
  }
  if (options.causal && options.window_left >= 0 && options.window_left < length / domain.size() &&
      options.first_tokens == 0 && !is_given(options.key_range) &&
      !is_given(options.cu_seqlens_q) && !is_given(options.cu_seqlens_k)) {
    return attend_with_halo(query, key, value, length, options, domain);
  }
  const int64_t copies = copies_of_key_heads(query.size(1), key.size(1), domain.size());
  const auto repeated = [&](const Tensor& heads) {
    return copies == 1 ? heads : heads.unsqueeze(2).expand({-1, -1, copies, -1, -1}).flatten(1, 2);
  };
  const auto attend = [&](const std::vector<Tensor>& whole, train::Share heads) {
    ops::AttentionOptions own = options;
    narrow_option("alibi_slopes", own.alibi_slopes, -1, query.size(1), heads);
    narrow_option("sinks", own.sinks, -1, query.size(1), heads);
    narrow_option("key_bias", own.key_bias, -2, query.size(1), heads, /*may_broadcast=*/true);
    return ops::exact_attention(whole[0], whole[1], whole[2], own).output;
  };
  return attend_between_all_to_alls(
      {query, repeated(key), repeated(value)}, length, attend, domain,
      {options.sinks.value_or(Tensor()), options.key_bias.value_or(Tensor())});
}

}  // namespace offgrid::nn
