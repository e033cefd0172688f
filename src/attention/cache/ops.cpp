// Attention to a cache. The lengths stay on the device, so one CUDA graph serves them all.
#include <algorithm>

#include <ATen/MemoryOverlap.h>
#include <ATen/autocast_mode.h>

#include "attention/cache/kernels.h"
#include "attention/core/operands.h"
#include "attention/core/passes.h"
#include "attention/exact/options.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr std::string_view kCached = "cached_attention";

// Returns the lengths. `body` has all but those.
Tensor launch_append(const Tensor& cache_seqlens, const std::function<AppendToCache()>& body) {
  core::Launch launch(kCached, cache_seqlens.device());
  Tensor lengths = core::allocate(cache_seqlens.sym_sizes(), at::kInt, cache_seqlens.device());
  if (!cache_seqlens.is_meta()) {
    const Tensor filled = cache_seqlens.contiguous();
    AppendToCache append = body();
    append.filled = core::index_view(filled);
    append.lengths = core::output_as<int>(lengths);
    launch(kernel::ForEach<AppendToCache>{filled.numel() * append.items_per_sample(), append});
  }
  return lengths;
}

Tensor cache_lengths(const Tensor& cache_seqlens, SymInt capacity) {
  return launch_append(cache_seqlens, [&] {
    return AppendToCache{.capacity = static_cast<int>(core::fixed(capacity))};
  });
}

Tensor append_to_cache(const Tensor& key_cache, const Tensor& value_cache,
                       const Tensor& cache_seqlens, const Tensor& key, const Tensor& value) {
  const auto copy_of = [](const Tensor& source, const Tensor& cache) {
    TORCH_CHECK(at::has_internal_overlap(cache) != at::MemOverlap::Yes, kCached,
                ": a cache that is expanded cannot be written; clone it");
    AppendToCache::Copy copy{.source = core::input_data(source),
                             .cache = core::output_data(cache),
                             .features = static_cast<int>(cache.size(3))};
    std::ranges::copy(source.strides(), copy.source_strides);
    std::ranges::copy(cache.strides(), copy.cache_strides);
    return copy;
  };
  return launch_append(cache_seqlens, [&] {
    TORCH_CHECK(key_cache.numel() == 0 ||
                    core::input_data(key_cache) != core::input_data(value_cache) ||
                    core::input_data(key) == core::input_data(value),
                kCached,
                ": key_cache and value_cache are the same memory, so the new values would "
                "overwrite the new keys");
    return AppendToCache{.copies = {copy_of(key, key_cache), copy_of(value, value_cache)},
                         .element_bytes = static_cast<int>(key.element_size()),
                         .heads = static_cast<int>(key.size(1)),
                         .tokens = static_cast<int>(key.size(2)),
                         .capacity = static_cast<int>(key_cache.size(2))};
  });
}

std::tuple<Tensor, Tensor> attend_to_cache(Tensor query, const Tensor& key_cache,
                                           const Tensor& value_cache, const Tensor& cache_seqlens,
                                           Tensor key, Tensor value,
                                           const ops::CacheOptions& options) {
  const at::NoGradGuard no_gradient;
  core::check_floating(kCached, "key_cache", key_cache);
  for (Tensor* tokens : {&query, &key, &value}) {
    if (tokens->defined() && core::autocast_dtype(*tokens) == core::autocast_dtype(key_cache)) {
      *tokens = tokens->to(key_cache.scalar_type());
    }
  }
  TORCH_CHECK(query.scalar_type() == key_cache.scalar_type(), kCached, ": the cache is ",
              key_cache.scalar_type(), ", but query is ", query.scalar_type());
  // Casting the caches would copy them.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  check_operands(kCached, query, key_cache, value_cache);
  core::check_index(kCached, "cache_seqlens", cache_seqlens);
  core::check_shape(kCached, "cache_seqlens", cache_seqlens, {query.sym_size(0)}, "[B]");
  core::check_same_device(kCached, "cache_seqlens", cache_seqlens, "query", query);
  TORCH_CHECK(key.defined() == value.defined(), kCached,
              ": give both a new key and a new value, or neither");
  Pattern pattern = pattern_of(kCached,
                               {.key_mask = options.key_mask,
                                .causal = options.causal,
                                .scale = options.scale,
                                .window_left = options.window_left,
                                .window_right = options.window_right,
                                .first_tokens = options.first_tokens,
                                .softcap = options.softcap,
                                .alibi_slopes = options.alibi_slopes,
                                .sinks = options.sinks},
                               query, key_cache);
  if (key.defined()) {
    const auto sizes_for = [&](const Tensor& cache) {
      return core::Sizes{cache.sym_size(0), cache.sym_size(1), query.sym_size(2),
                         cache.sym_size(3)};
    };
    check_operand(kCached, "the new key", key, sizes_for(key_cache), "[B, Hkv, Lq, D]", query);
    check_operand(kCached, "the new value", value, sizes_for(value_cache), "[B, Hkv, Lq, Dv]",
                  query);
    pattern.key_lengths =
        core::below<append_to_cache>(key_cache, value_cache, cache_seqlens, key, value);
    for (const Tensor* cache : {&key_cache, &value_cache}) {
      if (!cache->is_inference()) {
        torch::autograd::impl::bump_version(*cache);
      }
    }
  } else {
    pattern.key_lengths = core::below<cache_lengths>(cache_seqlens, key_cache.sym_size(2));
  }
  const auto [output, lse] =
      forward_pass({prepared(query), prepared(key_cache), prepared(value_cache), pattern}, {}, {});
  return {unpadded(output, value_cache), lse};
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<cache_lengths>(library,
                              "_cache_lengths(Tensor cache_seqlens, SymInt capacity) -> Tensor");
  core::define<append_to_cache>(library,
                                "_append_to_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, "
                                "Tensor cache_seqlens, Tensor key, Tensor value) -> Tensor");
  core::define_composite(
      library,
      "cached_attention(Tensor query, Tensor(a!) key_cache, Tensor(b!) value_cache, "
      "Tensor cache_seqlens, Tensor? key=None, Tensor? value=None, bool causal=True, "
      "int window_left=-1, int window_right=-1, int first_tokens=0, float? scale=None, "
      "float softcap=0.0, Tensor? sinks=None, Tensor? alibi_slopes=None, Tensor? key_mask=None) "
      "-> (Tensor, Tensor)",
      [](const Tensor& query, const Tensor& key_cache, const Tensor& value_cache,
         const Tensor& cache_seqlens, const OptionalTensor& key, const OptionalTensor& value,
         bool causal, int64_t window_left, int64_t window_right, int64_t first_tokens,
         std::optional<double> scale, double softcap, const OptionalTensor& sinks,
         const OptionalTensor& alibi_slopes, const OptionalTensor& key_mask) {
        return attend_to_cache(query, key_cache, value_cache, cache_seqlens, key.value_or(Tensor()),
                               value.value_or(Tensor()),
                               {causal, scale, window_left, window_right, first_tokens, softcap,
                                alibi_slopes, sinks, key_mask});
      });
}

}  // namespace
}  // namespace offgrid::attention

namespace offgrid::ops {

using at::Tensor;

AttentionResult cached_attention(const Tensor& query, const Tensor& key_cache,
                                 const Tensor& value_cache, const Tensor& cache_seqlens,
                                 const std::optional<Tensor>& key,
                                 const std::optional<Tensor>& value, const CacheOptions& options) {
  auto [output, lse] =
      attention::attend_to_cache(query, key_cache, value_cache, cache_seqlens,
                                 key.value_or(Tensor()), value.value_or(Tensor()), options);
  return {.output = std::move(output), .lse = std::move(lse)};
}

}  // namespace offgrid::ops
