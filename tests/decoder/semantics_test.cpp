// The decoder's ops on inputs that other libraries get wrong, and on what must not matter.
#include <numbers>

#include "offgrid/runtime.h"
#include "offgrid/train/captured_call.h"

#include "decoder/plain.h"

namespace offgrid::test {
namespace {

class DecoderOps : public DeviceTest {
 protected:
  // With queries of 0, a result is the mean of the positions that are seen.
  static Tensor zeros(int64_t tokens) { return at::zeros({1, 1, tokens, 1}, device()); }
  static Tensor counting() { return floats({0, 1, 2, 3}).view({1, 1, 4, 1}); }
  static ops::AttentionResult means(const ops::AttentionOptions& options, int64_t queries = 4) {
    return ops::exact_attention(zeros(queries), zeros(4), counting(), options);
  }
  static Tensor noise(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
    return at::randn(sizes, device()).to(dtype);
  }
};
OFFGRID_ON_EACH_DEVICE(DecoderOps);

TEST_P(DecoderOps, ReadEachSideOfAWindowOnItsOwn) {
  EXPECT_TRUE(holds(means({.window_left = 1}).output, {1.5, 1.5, 2, 2.5}));
  EXPECT_TRUE(
      holds(means({.window_right = 4}, 10).output, {0, 0, 0, 0.5, 1, 1.5, 1.5, 1.5, 1.5, 1.5}));
  EXPECT_TRUE(holds(means({.window_right = 4}, 10).lse.slice(2, 0, 3), {-kInf, -kInf, 0}));
  for (const int64_t side : {int64_t{INT32_MAX}, INT64_MAX}) {
    EXPECT_TRUE(
        holds(means({.window_left = side, .window_right = side, .first_tokens = side}).output,
              {1.5, 1.5, 1.5, 1.5}));
  }
}

TEST_P(DecoderOps, GiveTheTrueLseForEmptyRowsAndAlibi) {
  const Tensor nothing = at::zeros({1, 4}, longs({}).options());
  EXPECT_TRUE(holds(means({.key_mask = nothing}, 1).lse, {-kInf}));
  EXPECT_TRUE(holds(means({.key_mask = nothing, .sinks = floats({0.5})}, 1).lse, {0.5}));
  const double slope = std::numbers::ln2;
  EXPECT_TRUE(holds(means({.causal = true, .alibi_slopes = floats({slope})}).lse.exp(),
                    {1, 1.5, 1.75, 1.875}));
}

TEST_P(DecoderOps, ShiftNoPositionForAMask) {
  EXPECT_TRUE(holds(means({.key_mask = longs({1, 1, 1, 0}).unsqueeze(0), .causal = true}).output,
                    {0, 0.5, 1, 1}));
}

TEST_P(DecoderOps, TakeAWindowOfOneAlongAnAxis) {
  const Tensor video = noise({1, 3, 8, 9, 2, 4}).requires_grad_();
  const Tensor frames = video[0];
  const Tensor together = ops::neighborhood_attention(video, video, video, {{1, 7, 7}}).output[0];
  const Tensor apart = ops::neighborhood_attention(frames, frames, frames, {{7}}).output;
  EXPECT_TRUE(close(together, apart, 1e-5, 1e-5));
  EXPECT_TRUE(close(gradient(together, video), gradient(apart, video), 1e-5, 1e-5));
}

TEST_P(DecoderOps, CountARepeatedBlockOnce) {
  const Tensor lists = longs({0, 0, 1}).expand({1, 1, 4, 3});
  const Tensor heads = zeros(4).expand({1, 3, 4, 1});
  EXPECT_TRUE(holds(
      ops::selected_attention(heads, zeros(4), counting(), lists, {.block_size = 2}).output[0][2],
      {0, 0.5, 1, 1.5}));
}

TEST_P(DecoderOps, TakeForcedBlocksFirstAndTiesLow) {
  const Tensor query = at::ones({1, 1, 24, 1}, device());
  const Tensor key = zeros(24);
  key.slice(2, 8, 12).fill_(100);
  EXPECT_TRUE(
      holds(ops::nsa_block_indices(query, key, {.block_size = 4, .block_counts = 3})[0][0][20],
            {0, 4, 5}));
  EXPECT_TRUE(
      holds(ops::nsa_block_indices(query, key, {.block_size = 4, .block_counts = 4})[0][0][20],
            {0, 2, 4, 5}));
  EXPECT_TRUE(
      holds(ops::moba_block_indices(query, key, {.moba_chunk_size = 4, .moba_topk = 3})[0][0][20],
            {0, 2, 5}));
}

TEST_P(DecoderOps, SkipAnEmptyDocument) {
  const Tensor x = noise({1, 2, 40, 4});
  const auto with = [&](const Tensor& offsets) {
    return ops::moba_attention(x, x, x,
                               {.moba_chunk_size = 4, .moba_topk = 2, .cu_seqlens = offsets});
  };
  EXPECT_TRUE(close(with(longs({0, 0, 13, 13, 40, 40})), with(longs({0, 13, 40})), 1e-6, 1e-6));
}

TEST_P(DecoderOps, LetNothingLeakBetweenDocuments) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const auto document = [](const Tensor& all) { return all.slice(2, 70, 270); };
    const auto packed = [&](const Tensor& given) {
      const Tensor x = given.detach().requires_grad_();
      const Tensor y =
          ops::exact_attention(x, x, x, {.cu_seqlens = longs({0, 70, 270, 300})}).output;
      EXPECT_EQ(y.slice(2, 300).count_nonzero().item<int64_t>(), 0);
      return Tensors{document(y), document(gradient(y, x))};
    };
    const Tensor clean = noise({1, 2, 400, 64}, dtype);
    const auto alone = [&](at::ScalarType precision) {
      const Tensor x = document(clean).to(precision).detach().requires_grad_();
      const Tensor y = plain::exact(x, x, x, {})[0];
      return Tensors{y, gradient(y, x)};
    };
    const Tensor among_nans = at::full_like(clean, kNan);
    document(among_nans).copy_(document(clean));
    const Tensors actual = packed(among_nans);
    const Tensors among_numbers = packed(clean);
    const Tensors exact = alone(at::kDouble);
    const Tensors rounded = alone(dtype);
    for (const int i : {0, 1}) {
      EXPECT_TRUE(actual[i].equal(among_numbers[i])) << dtype << ", result " << i;
      const auto plain_error = (rounded[i] - exact[i]).abs().max().item<double>();
      EXPECT_TRUE(close(actual[i], exact[i], 0, (i == 0 ? 2 : 3) * plain_error + 1e-4));
    }
  }
}

TEST_P(DecoderOps, DecodeAsTheFullPassHoweverTheTokensAreDivided) {
  constexpr int64_t kLength = 330;
  const Tensor slopes = floats({0.25, 0, 0.125, 0.01});
  const Tensor sinks = floats({1, 0, -1, 2});
  for (const auto& [dtype, tolerance] :
       {std::pair{at::kDouble, 1e-12}, {at::kFloat, 1e-5}, {at::kBFloat16, 0.03}}) {
    const Tensors in{noise({2, 4, kLength, 64}, dtype), noise({2, 2, kLength, 64}, dtype),
                     noise({2, 2, kLength, 20}, dtype)};
    const Tensor full = ops::exact_attention(in[0], in[1], in[2],
                                             {.causal = true,
                                              .window_left = 99,
                                              .first_tokens = 3,
                                              .softcap = 5,
                                              .alibi_slopes = slopes,
                                              .sinks = sinks})
                            .output;
    const Tensor keys = at::full_like(in[1], kNan);
    const Tensor values = at::full_like(in[2], kNan);
    int64_t done = 0;
    for (const int64_t count : {1, 2, 130, 16, 1, 17, 162, 1}) {
      const auto next = [&](const Tensor& all) { return all.slice(2, done, done + count); };
      const Tensor output = ops::cached_attention(next(in[0]), keys, values, longs({done, done}),
                                                  next(in[1]), next(in[2]),
                                                  {.window_left = 99,
                                                   .first_tokens = 3,
                                                   .softcap = 5,
                                                   .alibi_slopes = slopes,
                                                   .sinks = sinks})
                                .output;
      EXPECT_TRUE(close(output, next(full), tolerance, tolerance)) << dtype << " from " << done;
      done += count;
    }
  }
}

TEST_P(DecoderOps, ServeAllLengthsFromOneGraph) {
  const Tensors in{noise({2, 2, 1, 32}), noise({2, 1, 900, 32}), noise({2, 1, 900, 32})};
  const Tensor lengths = longs({0, 0});
  Tensor output;
  train::CapturedCall call(in[0].device());
  for (const int64_t length : {5, 1, 900, 0, 333}) {
    lengths.copy_(longs({length, 900 - length}));
    call([&] { output = ops::cached_attention(in[0], in[1], in[2], lengths).output; });
    const Tensor mask = at::arange(900, device()) < lengths.unsqueeze(1);
    EXPECT_TRUE(close(output, plain::exact(in[0], in[1], in[2], {.key_mask = mask})[0], 1e-5, 1e-5))
        << length;
  }
}

TEST_P(DecoderOps, WriteNothingIntoAFullCache) {
  const Tensor memory = at::zeros({2, 1, 8, 8}, device());
  const Tensor cache = memory.slice(2, 0, 5);
  const Tensor tokens = at::ones({2, 1, 2, 8}, device());
  EXPECT_TRUE(fails_with(
      [&] { ops::cached_attention(tokens, cache, cache, longs({4, 3}), tokens, tokens); },
      {"the cache is full"}));
  EXPECT_TRUE(holds(memory.sum({1, 3}), {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8, 8, 0, 0, 0}));
}

TEST_P(DecoderOps, RefuseACacheThatCannotHoldTheNewTokens) {
  const Tensor cache = at::zeros({1, 1, 8, 8}, device());
  const Tensor x = noise({1, 1, 2, 8});
  EXPECT_TRUE(fails_with([&] { ops::cached_attention(x, cache, cache, longs({0}), x, -x); },
                         {"the same memory"}));
  EXPECT_EQ(cache.count_nonzero().item<int64_t>(), 0);
  EXPECT_TRUE(fails_with([&] { ops::cached_attention(x.to(at::kHalf), cache, cache, longs({1})); },
                         {"the cache is Float, but query is Half"}));
}

TEST_P(DecoderOps, KeepAnglesExactIn16Bits) {
  const Tensor x = noise({1, 1, 3, 128}, at::kBFloat16);
  const Tensor positions = longs({8191, 131071, 10'000'000}).unsqueeze(0);
  const ops::RotaryOptions options{.theta = 500000};
  EXPECT_TRUE(close(ops::rotary(x, positions, options), plain::rotary(x, positions, options),
                    0x1p-8, 1e-5));
}

}  // namespace
}  // namespace offgrid::test
