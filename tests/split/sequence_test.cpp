// Attention on a sequence that is split among processes.
#include "offgrid/models/causal_lm.h"
#include "offgrid/nn/split_attention.h"
#include "offgrid/ops/selected_attention.h"
#include "offgrid/train/autocast.h"

#include "split/split_test.h"

namespace offgrid::test {
namespace {

using torch::nn::Module;
using train::Domain;

class SplitSequence : public SplitTest {};
OFFGRID_ON_EACH_DEVICE(SplitSequence);

TEST_P(SplitSequence, HasEveryOptionOfAttention) {
  constexpr int64_t kLength = 67;
  const Tensor documents = longs({0, 5, 5, 17, 50, 61});
  const Tensor mask = at::rand({1, kLength}, device()) > 0.3;
  const Tensor slopes = at::rand({6}, device());
  const Tensor first = at::randint(kLength, {1, kLength}, at::device(device()).dtype(at::kLong));
  const std::vector<ops::AttentionOptions> all{
      {},
      {.key_mask = mask, .causal = true, .cu_seqlens = documents},
      {.causal = true, .window_left = 0},
      {.key_mask = mask, .causal = true, .window_left = 15, .softcap = 2, .alibi_slopes = slopes},
      {.causal = true, .window_left = 9, .cu_seqlens = documents},
      {.causal = true, .window_left = 30, .cu_seqlens = documents},
      {.causal = true, .window_left = 4, .first_tokens = 2, .alibi_slopes = slopes},
      {.window_left = 3, .window_right = 5},
      {.key_range = at::stack({first, (first + 9).clamp_max(kLength)}, 2)}};
  const Tensors operands{at::randn({1, 6, kLength, 8}), at::randn({1, 2, kLength, 8}),
                         at::randn({1, 2, kLength, 16}), at::randn({1, 6, kLength}),
                         at::randn({6})};
  std::vector<SplitCase> cases;
  for (const ops::AttentionOptions& given : all) {
    const auto call = [given](Module& /*model*/, const Tensors& in, const Domain& domain) {
      ops::AttentionOptions options = given;
      if (in.size() > 3) {
        options.key_bias = in[3];
        options.sinks = in[4];
      }
      const auto part = [&](size_t i) { return domain.part_of(in[i], 2); };
      return domain.all_gather(
          nn::split_attention(part(0), part(1), part(2), kLength, options, domain), 2, kLength);
    };
    cases.push_back({std::make_shared<NoLayers>(), operands, call});
    cases.push_back({std::make_shared<NoLayers>(), {operands[0], operands[1], operands[2]}, call});
  }
  expect_as_one_process(cases);
}

TEST_P(SplitSequence, SelectsTheSameBlocks) {
  constexpr int64_t kLength = 101;
  const Tensor documents = longs({0, 20, kLength});
  const nn::WeightInit init{.initializer_range = 0.2};
  const nn::NativeSparseAttention nsa(nn::NativeSparseAttentionOptions()
                                          .hidden_size(16)
                                          .num_heads(4)
                                          .num_kv_heads(2)
                                          .head_dim(8)
                                          .block_size(8)
                                          .block_counts(4)
                                          .window_size(8)
                                          .init(init));
  const auto call_nsa = [&](Module& model, const Tensors& in, const Domain& domain) {
    auto& layer = *model.as<nn::NativeSparseAttention>();
    return domain.all_gather(layer.forward(domain.part_of(in[0], 1), documents, kLength), 1,
                             kLength);
  };
  const nn::CausalSelfAttention moba(nn::CausalSelfAttentionOptions(24, 3).init(init).attention(
      [](const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& offsets) {
        return ops::moba_attention(query, key, value,
                                   {.moba_chunk_size = 8, .moba_topk = 2, .cu_seqlens = offsets});
      }));
  const auto call_moba = [&](Module& model, const Tensors& in, const Domain& domain) {
    const Tensor y = model.as<nn::CausalSelfAttention>()->forward(
        domain.part_of(in[0], 1), {.cu_seqlens = documents, .length = kLength});
    return domain.all_gather(y, 1, kLength);
  };
  expect_as_one_process({{nsa.ptr(), {at::randn({1, kLength, 16})}, call_nsa, 20},
                         {moba.ptr(), {at::randn({1, kLength, 24})}, call_moba, 20}});
}

// One layer has a halo, one has a longer window than a share, and one sees all tokens.
models::CausalLM small_decoder() {
  return models::CausalLM(models::DecoderConfig{.vocab_size = 19,
                                                .hidden_size = 32,
                                                .intermediate_size = 24,
                                                .num_hidden_layers = 3,
                                                .num_attention_heads = 4,
                                                .num_key_value_heads = 2,
                                                .sliding_windows = {6, 25, 0},
                                                .qk_norm = true,
                                                .tie_word_embeddings = true,
                                                .initializer_range = 0.1});
}

TEST_P(SplitSequence, TrainsADecoderAsOneProcess) {
  const auto ids = [](int64_t batch, int64_t length) {
    return at::randint(19, {batch, length}, at::kLong);
  };
  const auto masked = [](Module& model, const Tensors& in, const Domain& /*domain*/) {
    return model.as<models::CausalLM>()->loss(in[0],
                                              {.attention_mask = in[1], .position_ids = in[2]});
  };
  const auto packed = [](Module& model, const Tensors& in, const Domain& /*domain*/) {
    return model.as<models::CausalLM>()->token_losses(in[0], {.cu_seqlens = in[1]});
  };
  const auto logits = [](Module& model, const Tensors& in, const Domain& domain) {
    return domain.all_gather(model.as<models::CausalLM>()->forward(in[0]), 1, in[0].size(1));
  };
  const auto model = small_decoder().ptr();
  expect_as_one_process({{model, {ids(2, 41), ids(2, 41) > 3, ids(2, 41)}, masked, 20},
                         {model, {ids(1, 41), longs({0, 9, 30, 39})}, packed, 20},
                         {model, {ids(2, 41)}, logits},
                         {model, {ids(2, 2)}, logits}});  // some have no token
  const auto mixed = [&](Module& decoder, const Tensors& in, const Domain& domain) {
    const train::AutocastGuard autocast(device().type(), at::kBFloat16);
    return logits(decoder, in, domain);
  };
  expect_as_one_process({{model, {ids(2, 41)}, mixed}}, 4e-2);
}

TEST_F(Gloo, NamesWhatIsWrongWithASplitSequence) {
  as_processes(2, [](const train::Rendezvous& place) {
    const train::ProcessGroup group(place, at::kCPU);
    models::CausalLM model = small_decoder();
    train::split_sample(*model, group);
    models::DecoderCache cache = model->model->new_cache(1, 8);
    EXPECT_TRUE(fails_with([&] { model->forward(at::zeros({1, 4}, at::kLong), {.cache = &cache}); },
                           {"a cache cannot be split"}));
    const Tensor turned = at::arange(4, at::kLong).roll(place.rank).unsqueeze(0);
    EXPECT_TRUE(fails_with([&] { model->loss(turned); }, {"the same whole input_ids"}));
    nn::CausalSelfAttention layer = model->model->layers[0]->self_attn;
    const Tensor x = at::zeros({1, 4, 32});
    EXPECT_TRUE(fails_with([&] { layer->forward(x); }, {"needs its whole length"}));
    EXPECT_TRUE(fails_with([&] { layer->forward(x, {.length = 4}); }, {"has 2 of the 4 tokens"}));
    const Tensor own = at::ones({1, 4}, at::kLong);
    EXPECT_TRUE(fails_with([&] { layer->forward(x, {.position_ids = own, .length = 8}); },
                           {"position_ids must be [B or 1, 8]"}));
    const Tensor heads = at::zeros({1, 2, 4, 8});
    const auto attends = [&](const ops::AttentionOptions& options) {
      return [&, options] { nn::split_attention(heads, heads, heads, 8, options, group); };
    };
    EXPECT_TRUE(fails_with(attends({.key_mask = own, .causal = true, .window_left = 1}),
                           {"key_mask must have all 8"}));
    EXPECT_TRUE(
        fails_with(attends({.causal = true, .window_left = 1, .cu_seqlens = at::tensor({0, 9})}),
                   {"cu_seqlens"}));
  });
}

}  // namespace
}  // namespace offgrid::test
