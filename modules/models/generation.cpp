#include "offgrid/models/generation.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "offgrid/runtime.h"

namespace offgrid::models {
namespace {

using at::Tensor;

Tensor checked_lengths(const Tensor& input_ids, const Tensor& given) {
  TORCH_CHECK(input_ids.dim() == 2 && input_ids.size(1) > 0,
              "Generation: input_ids must be [B, L] with at least one token, but has shape ",
              input_ids.sizes());
  if (!given.defined()) {
    return at::full({input_ids.size(0)}, input_ids.size(1), input_ids.options().dtype(at::kLong));
  }
  TORCH_CHECK(given.dim() == 1 && given.size(0) == input_ids.size(0) && !given.is_floating_point(),
              "Generation: lengths must be integer [", input_ids.size(0), "], but is ",
              given.scalar_type(), " ", given.sizes());
  const Tensor lengths = given.to(at::kLong);
  TORCH_CHECK((lengths.ge(1) & lengths.le(input_ids.size(1))).all().item<bool>(),
              "Generation: lengths must be 1 to ", input_ids.size(1), ", but run from ",
              lengths.min().item(), " to ", lengths.max().item());
  return lengths.to(input_ids.device());
}

}  // namespace

Tensor sample_tokens(const Tensor& logits, const Sampling& sampling) {
  TORCH_CHECK(logits.dim() == 2, "sample_tokens: logits must be [B, V], but has shape ",
              logits.sizes());
  TORCH_CHECK(
      sampling.temperature >= 0 && std::isfinite(sampling.temperature) && sampling.top_k >= 0 &&
          sampling.top_p > 0 && sampling.top_p <= 1,
      "sample_tokens: temperature and top_k must not be negative, and top_p must lie in (0, 1], "
      "but they are ",
      sampling.temperature, ", ", sampling.top_k, " and ", sampling.top_p);
  if (sampling.temperature == 0) {
    return logits.argmax(1);
  }
  Tensor scores = logits.to(at::kFloat);
  Tensor ids;
  if (sampling.top_k > 0 || sampling.top_p < 1) {
    std::tie(scores, ids) = scores.topk(
        sampling.top_k > 0 ? std::min(sampling.top_k, scores.size(1)) : scores.size(1), 1);
  }
  Tensor probabilities =
      ((scores - scores.amax(1, /*keepdim=*/true)) / sampling.temperature).softmax(1);
  if (sampling.top_p < 1) {
    probabilities =
        probabilities.masked_fill(probabilities.cumsum(1) - probabilities >= sampling.top_p, 0);
  }
  // The first of several exponential clocks to ring is a draw by their rates. at::multinomial would
  // wait.
  const Tensor times =
      at::empty_like(probabilities).exponential_().clamp_min_(std::numeric_limits<float>::min());
  const Tensor chosen = (probabilities / times).argmax(1, /*keepdim=*/true);
  return (ids.defined() ? ids.gather(1, chosen) : chosen).squeeze(1);
}

Generation::Generation(CausalLM model, const Tensor& input_ids, const GenerationOptions& options)
    : model_(std::move(model)),
      sampling_(options.sampling),
      limit_(options.max_new_tokens),
      step_(input_ids.device(), "Generation") {
  constexpr int64_t kMaxTokens = int64_t{1} << 30;
  TORCH_CHECK(limit_ >= 0 && limit_ <= kMaxTokens,
              "Generation: max_new_tokens must be 0 to 2^30, but is ", limit_);
  const at::NoGradGuard no_gradient;
  const Tensor lengths = checked_lengths(input_ids, options.lengths);
  const auto [batch, length] = std::pair(input_ids.size(0), input_ids.size(1));
  cache_ = model_->model->new_cache(batch, length + limit_);
  // No token sees those after it, so the padding can go in with the prompt, and then be forgotten.
  const Tensor is_padding = at::arange(length, lengths.options()) >= lengths.unsqueeze(1);
  const Tensor states =
      model_->model(input_ids.masked_fill(is_padding, 0), DecoderInputs{.cache = &cache_});
  cache_.lengths.copy_(lengths);
  logits_ = model_->head(states.index({at::arange(batch, lengths.options()), lengths - 1}));
  tokens_ = sample_tokens(logits_, sampling_);
}

Tensor Generation::next() {
  TORCH_CHECK(count_ < limit_, "Generation: the cache is full, since max_new_tokens is ", limit_);
  const at::NoGradGuard no_gradient;
  if (count_++ > 0) {
    // The graph must not point to autocast's copies of the weights, which may go before it does.
    const auto restore = c10::make_scope_exit([was = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(was);
    });
    at::autocast::set_autocast_cache_enabled(false);
    step_([&] {
      logits_.copy_(model_(tokens_.unsqueeze(1), DecoderInputs{.cache = &cache_}).squeeze(1));
      tokens_.copy_(sample_tokens(logits_, sampling_));
    });
  }
  return tokens_.clone();
}

std::vector<std::vector<int64_t>> generate(const CausalLM& model, const Tensor& input_ids,
                                           const GenerationOptions& options) {
  Generation generation(model, input_ids, options);
  std::vector<std::vector<int64_t>> texts(input_ids.size(0));
  const auto has_stopped = [&](const std::vector<int64_t>& text) {
    return !text.empty() && std::ranges::count(options.stop_tokens, text.back()) > 0;
  };
  for (int64_t i = 0; i < options.max_new_tokens && !std::ranges::all_of(texts, has_stopped); ++i) {
    const Tensor tokens = generation.next().cpu();
    if (!generation.logits().amax(1).isfinite().all().item<bool>()) {
      synchronize();  // a bad prompt is the better explanation
      TORCH_CHECK(false, "generate: the logits of new token ", i,
                  " are not finite; the weights may hold NaN, or overflow in ",
                  generation.logits().scalar_type());
    }
    for (size_t sample = 0; sample < texts.size(); ++sample) {
      if (!has_stopped(texts[sample])) {
        texts[sample].push_back(tokens.const_data_ptr<int64_t>()[sample]);
      }
    }
  }
  synchronize();  // so that text from a bad prompt is never returned
  return texts;
}

}  // namespace offgrid::models
