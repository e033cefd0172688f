// Inputs on which other sparse attention goes wrong, and what layouts and modules promise.
#include <torch/nn/modules/container/sequential.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/nn/attention.h"
#include "offgrid/ops/mra.h"

#include "attention/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using ops::BlockLayout;

class Attention : public DeviceTest {
 protected:
  static Tensor tokens(at::IntArrayRef sizes) {
    return plain::clustered(sizes).to(device(), at::kFloat);
  }

  // [1, 1, length, 64], zero but for feature 0.
  static Tensor along_one_feature(int64_t length, double value) {
    return at::constant_pad_nd(at::full({1, 1, length, 1}, value, device()), {0, 63});
  }

  static Tensor lengths_mask(const std::vector<int64_t>& lengths, int64_t length) {
    return at::arange(length, device()) < longs(lengths).unsqueeze(1);
  }

  // A row of '#' and '.' for each query block of the first head.
  static std::string drawing(const BlockLayout& layout) {
    std::string text;
    for (const Tensor& row : layout.block_mask()[0][0].cpu().unbind()) {
      for (const Tensor& cell : row.unbind()) {
        text += cell.item<bool>() ? '#' : '.';
      }
      text += ' ';
    }
    return text;
  }

  static nn::MraOptions small_options() {
    return nn::MraOptions()
        .hidden_size(24)
        .num_attention_heads(2)
        .intermediate_size(16)
        .num_hidden_layers(2)
        .initializer_range(0.3);
  }
};
OFFGRID_ON_EACH_DEVICE(Attention);

TEST_P(Attention, FindsExactMaxima) {
  for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kBFloat16}) {
    const Tensor values = floats({0.0009, -1.2345, -2e4, -5, kNan, 1}, dtype);
    const auto [maxima, spread] =
        ops::mra::index_max(values.expand({1, 32, 6}).clone().requires_grad_(),
                            longs({0, 1, 2, 1, 4, 4}).view({1, 6}), 5, 1);
    EXPECT_TRUE(same(maxima.view({5, 32}).select(1, 7),
                     floats({0.0009, -1.2345, -2e4, -kInf, kNan}, dtype)));
    EXPECT_TRUE(same(spread[0][7], values.index_select(0, longs({0, 1, 2, 1, 4, 4}))));
    EXPECT_FALSE(maxima.requires_grad() || spread.requires_grad());
  }
}

TEST_P(Attention, TakesManyMatricesRowsOrEntriesInThePrimitives) {
  for (const auto& [matrices, count, rows] :
       {std::array<int64_t, 3>{65'536, 1, 1}, {2, 40, 9000}, {2, 2100, 3}}) {
    const Tensor indices = at::randint(2 * rows, {matrices, count}, device()).to(at::kLong);
    const Tensor owners = indices.floor_divide(2).unsqueeze(2).expand({-1, -1, 32});
    const Tensor lines = at::randint(-3, 4, {matrices, rows, 32}, device()).to(at::kHalf);
    const Tensor sparse = ops::mra::scatter(lines, indices, 2);
    const Tensor entries = lines.gather(1, owners);
    EXPECT_TRUE(same(sparse.select(2, 31), entries));
    const Tensor sums = at::zeros(lines.sizes(), device())
                            .scatter_add(1, owners, entries.to(at::kFloat) * 32)
                            .to(at::kHalf);
    EXPECT_TRUE(same(ops::mra::reduce_sum(sparse, indices, rows, 2), sums));
    EXPECT_TRUE(
        same(ops::mra::sparse_dense_mm(sparse, indices, lines.new_ones({matrices, 2, 1, 32}), rows)
                 .squeeze(2),
             sums));
    EXPECT_TRUE(
        same(std::get<1>(ops::mra::index_max(entries.mT(), indices, rows, 2)), entries.mT()));
  }
}

TEST_P(Attention, KeepsWeightsNormalisedAtExtremeScoresAndTies) {
  const auto averages_ones = [](const Tensor& query, const Tensor& mask, int64_t budget,
                                const char* mode) {
    const Tensor output = ops::mra2_attention(query, along_one_feature(query.size(2), 8),
                                              at::ones_like(query), mask, budget, mode);
    return close(output, mask.view({1, 1, -1, 1}).expand_as(output).to(at::kFloat), 1e-6, 0);
  };
  const Tensor one_apart = along_one_feature(64, 40);
  one_apart[0][0][5][0] = -40;
  EXPECT_TRUE(averages_ones(one_apart, lengths_mask({64}, 64), 4, "full"));
  EXPECT_TRUE(averages_ones(along_one_feature(64, -30), lengths_mask({60}, 64), 4, "sparse"));
  EXPECT_TRUE(averages_ones(along_one_feature(128, 0), lengths_mask({128}, 128), 8, "full"));
}

TEST_P(Attention, IgnoresPaddingWhateverItHolds) {
  // Every coarse logit is negative.
  const Tensors alone{tokens({1, 2, 96, 16}) + 2, tokens({1, 2, 96, 16}) - 2,
                      tokens({1, 2, 96, 16})};
  Tensors padded;
  for (const Tensor& x : alone) {
    padded.push_back(
        at::cat({tokens({1, 2, 140, 16}), at::constant_pad_nd(x, {0, 0, 0, 44}, kNan)}));
  }
  const auto attend = [](const Tensor& mask) {
    return [=](const Tensors& in) {
      return Tensors{ops::mra2_attention(in[0], in[1], in[2], mask, 5, "full")};
    };
  };
  const auto results = [](const Function& function, const Tensors& in) {
    Tensors all = gradients(function, in, at::ones_like(in[0]));
    all.push_back(function(in)[0]);
    return at::stack(all).select(1, -1);
  };
  EXPECT_TRUE(close(results(attend(lengths_mask({140, 96}, 140).to(at::kInt) * 7), padded),
                    at::constant_pad_nd(results(attend({}), alone), {0, 0, 0, 44}), 1e-4, 1e-4));
}

TEST_P(Attention, GivesZerosForEmptyRowsAndColumnsAndSkipsMaskedBlocks) {
  const BlockLayout layout =
      BlockLayout::from_lists(longs({0, 1, -1, -1, 1, 1}).view({1, 1, 3, 2}), 3);
  const ops::AttentionOptions options{.key_mask = lengths_mask({32}, 96).logical_not()};
  const Function attend = [&](const Tensors& in) {
    return Tensors{std::get<0>(ops::block_sparse_attention(in[0], in[1], in[2], layout, options))};
  };
  const Tensors in{tokens({1, 1, 96, 8}), tokens({1, 1, 96, 8}), tokens({1, 1, 96, 8})};
  const auto by_block = [](const Tensor& x) { return x.abs().view({3, -1}).sum(1).sign(); };
  const Tensors grads = gradients(attend, in, tokens({1, 1, 96, 8}));
  EXPECT_TRUE(holds(by_block(attend(in)[0]), {1, 0, 1}));
  EXPECT_TRUE(holds(by_block(grads[0]), {1, 0, 1}));
  EXPECT_TRUE(holds(by_block(grads[1]), {0, 1, 0}));
  EXPECT_TRUE(holds(by_block(grads[2]), {0, 1, 0}));
  EXPECT_TRUE(at::cat(grads).isfinite().all().item<bool>());
}

TEST_P(Attention, TakesSlicesSumsAndALossOnLseAlone) {
  const Tensor query = tokens({2, 40, 3, 16}).transpose(1, 2);
  const Tensor longer = tokens({2, 3, 80, 16}).requires_grad_();
  const Tensor key = longer.slice(2, 7, 60);
  const BlockLayout layout = BlockLayout::sliding_window({40, 53, 16, device()}, 5);
  const auto [output, lse] = ops::block_sparse_attention(query, key, key, layout, {.scale = -0.5});
  const Tensors expected = plain::attention(query, key, key, layout.block_mask(), 16,
                                            {.scale = -0.5, .window_left = 5, .window_right = 5});
  EXPECT_TRUE(
      close(gradient(output, longer, true), gradient(expected[0], longer, true), 1e-4, 1e-4));
  EXPECT_TRUE(close(gradient(lse, longer), gradient(expected[1], longer), 1e-4, 1e-4));
  EXPECT_TRUE(output.transpose(1, 2).is_contiguous());
}

TEST_P(Attention, BuildsReadyMadeLayouts) {
  const ops::BlockGrid square{120, 120, 32, device()};
  EXPECT_EQ(drawing(BlockLayout::sliding_window(square, 0)), "#... .#.. ..#. ...# ");
  EXPECT_EQ(drawing(BlockLayout::sliding_window(square, 32)), "##.. ###. .### ..## ");
  EXPECT_EQ(drawing(BlockLayout::sliding_window(square, 33)), "###. #### #### .### ");
  EXPECT_EQ(drawing(BlockLayout::sliding_window({3, 66, 16, device()}, 0)), "...## ");
  EXPECT_EQ(drawing(BlockLayout::global_tokens(square, 1)), "#### #... #... #... ");
  EXPECT_EQ(drawing(BlockLayout::dilated(square, 1, 2)), "#.#. .#.# #.#. .#.# ");
  EXPECT_EQ(drawing(BlockLayout::dilated(square, 1, 3) | BlockLayout::global_tokens(square, 1)),
            "#### ##.. #.#. #..# ");
  const Tensor drawn = BlockLayout::random({3000, 3000, 32, device()}, 3, 2).block_mask();
  EXPECT_TRUE(same(drawn.sum(3), at::full({1, 2, 94}, 3, at::kLong)));
  EXPECT_FALSE(drawn[0][0].equal(drawn[0][1]));
  EXPECT_EQ(
      drawing(
          BlockLayout::from_indices(longs({5, 0, 5}, at::kInt).view({1, 1, 3}), 2, 3).to(at::kCPU)),
      "#.. ..# ");
}

TEST_P(Attention, RefusesAMaskThatMightBeAdditive) {
  const Tensor zeros = at::zeros({1, 1, 3, 1}, device());
  const Tensor value = floats({1, 3, 100}).view({1, 1, 3, 1});
  const auto layout = ops::BlockLayout::sliding_window({3, 3, 32, device()}, 3);
  const auto attend = [&](const Tensor& mask) {
    return std::get<0>(
        ops::block_sparse_attention(zeros, zeros, value, layout, {.key_mask = mask}));
  };
  const Tensor additive = floats({0, 0, -kInf}).view({1, 3});
  EXPECT_TRUE(holds(attend(additive == 0), {2, 2, 2}));
  EXPECT_TRUE(holds(attend(longs({1, 1, 0}).view({1, 3})), {2, 2, 2}));

  nn::BlockSparseAttention windowed(nn::BlockSparseAttentionOptions(2, 1));
  nn::MraSelfAttention adaptive(nn::MraOptions().hidden_size(2).num_attention_heads(1));
  windowed->to(device());
  adaptive->to(device());
  const Tensor x = at::ones({1, 3, 2}, device());
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { attend(additive); }, [&] { attend(at::zeros_like(additive, at::kBFloat16)); },
           [&] { ops::mra2_attention(zeros, zeros, value, additive, 1, "full"); },
           [&] { ops::mra2_layout(zeros, zeros, additive, 1); }, [&] { windowed(x, additive); },
           [&] { adaptive(x, additive); }}) {
    EXPECT_TRUE(fails_with(call, {"must be bool or integer", "mask == 0"}));
  }
  for (const at::ScalarType dtype : {at::kChar, at::kInt, at::kLong}) {
    const Tensor negative = longs({0, 0, -100}).view({1, 3}).to(dtype);
    EXPECT_TRUE(holds(attend(negative.div(100, "floor") + 1), {2, 2, 2}));
    EXPECT_TRUE(fails_with([&] { attend(negative); }, {"-100 at position 2", "mask == 0"}));
    EXPECT_TRUE(fails_with([&] { adaptive(x, negative); }, {"-100 at position 2"}));
  }
}

TEST_P(Attention, ExplainsBadLayouts) {
  const Tensor lists = longs({0, 6}).view({1, 1, 1, 2});
  EXPECT_TRUE(fails_with([&] { BlockLayout::from_lists(lists, 6); },
                         {"BlockLayout", "index 6 at position 1", "[0, 6)"}));
  EXPECT_TRUE(fails_with([&] { BlockLayout::from_indices(lists[0] - 1, 2, 3); },
                         {"index -1 at position 0"}));
  EXPECT_TRUE(fails_with([&] { BlockLayout::from_lists(lists, 7, 48); },
                         {"block_size must be 16, 32, 64 or 128", "48"}));
  EXPECT_TRUE(fails_with([&] { BlockLayout::from_mask(lists); }, {"block_mask must be bool"}));
  EXPECT_TRUE(
      fails_with([&] { BlockLayout::from_lists(lists, 7) | BlockLayout::from_lists(lists, 8); },
                 {"a union needs layouts of one shape"}));
}

TEST_P(Attention, StacksLayersUnderHuggingFaceNames) {
  nn::MraEncoder encoder(small_options());
  encoder->to(device());
  encoder->eval();
  const auto parameters = encoder->named_parameters();
  EXPECT_EQ(parameters.size(), 32);
  const auto part = [&](const std::string& name, const Tensor& x) {
    const std::string prefix = "layer.1." + name;
    return name.ends_with("LayerNorm")
               ? at::layer_norm(x, {24}, parameters[prefix + ".weight"],
                                parameters[prefix + ".bias"])
               : at::linear(x, parameters[prefix + ".weight"], parameters[prefix + ".bias"]);
  };
  // The budget exceeds these 16 pairs, and the head size is 12.
  const Tensor input = at::randn({2, 100, 24}, device());
  const Tensor mask = lengths_mask({100, 37}, 100);
  const Tensor x = encoder->layer[0](input, mask);
  const auto heads = [&](const std::string& name) {
    return part("attention.self." + name, x).unflatten(2, {2, 12}).transpose(1, 2);
  };
  const Tensor mixed = plain::mra2(heads("query"), heads("key"), heads("value"), mask, {16})
                           .transpose(1, 2)
                           .flatten(2);
  const Tensor attended =
      part("attention.output.LayerNorm", x + part("attention.output.dense", mixed));
  const Tensor expected =
      part("output.LayerNorm",
           attended + part("output.dense", at::gelu(part("intermediate.dense", attended))));
  EXPECT_TRUE(close(encoder(input, mask), expected, 1e-4, 1e-4));
  EXPECT_TRUE(
      same(encoder->clone()->as<nn::MraEncoder>()->forward(input, mask), encoder(input, mask)));
  EXPECT_TRUE(fails_with([&] { encoder(input[0]); }, {"must be [B, L, 24]"}));
  EXPECT_TRUE(fails_with([] { nn::MraSelfAttention(small_options().num_attention_heads(5)); },
                         {"multiple of the 5 heads"}));
}

TEST_P(Attention, KeepsNoStateAndDropsOnlyInTraining) {
  torch::nn::Sequential layers(
      nn::MraSelfAttention(small_options().block_per_row(1).attention_probs_dropout_prob(0.5)),
      nn::BlockSparseAttention(nn::BlockSparseAttentionOptions(24, 4).dropout(0.5)));
  layers->to(device());
  const Tensor x = at::randn({1, 400, 24}, device());
  EXPECT_FALSE(layers->forward(x).equal(layers->forward(x)));
  layers->eval();
  const Tensor before = layers->forward(x);
  layers->forward(x.slice(1, 0, 8));
  EXPECT_TRUE(same(layers->forward(x), before));
}

TEST_P(Attention, DecodesTheLastTokensAsTheWholeSequenceDoes) {
  nn::BlockSparseAttention layer(nn::BlockSparseAttentionOptions(32, 4)
                                     .num_key_value_heads(2)
                                     .causal(true)
                                     .rotary(true)
                                     .pattern([](const ops::BlockGrid& grid) {
                                       return BlockLayout::global_tokens(grid, grid.key_length);
                                     }));
  layer->to(device());
  const Tensor x = at::randn({2, 75, 32}, device());
  const Tensor whole = layer(x);
  EXPECT_TRUE(
      close(layer->attend(x.slice(1, -5), x, BlockLayout::global_tokens({5, 75, 64, device()}, 75)),
            whole.slice(1, -5), 1e-4, 1e-5));
  EXPECT_TRUE(close(layer(x.slice(1, 0, 40)), whole.slice(1, 0, 40), 1e-4, 1e-5));

  const Tensor turned = nn::rotate_positions(floats({1, 2, 0, 0}).expand({1, 1, 3, 4}), 1);
  EXPECT_TRUE(
      holds(turned[0][0][2], {std::cos(3), 2 * std::cos(0.03), std::sin(3), 2 * std::sin(0.03)}));
}

#if OFFGRID_CUDA
TEST(AttentionOnCuda, DrawsANewMaskForEachReplayOfACapturedGraph) {
  require_device(at::kCUDA);
  if (IsSkipped() || HasFailure()) {
    return;
  }
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const Tensor x = at::randn({1, 1, 64, 16}, at::kCUDA);
  const BlockLayout layout = BlockLayout::sliding_window({64, 64, 32, at::kCUDA}, 64);
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor output =
      std::get<0>(ops::block_sparse_attention(x, x, x, layout, {.dropout_p = 0.5}));
  graph.capture_end();
  graph.replay();
  const Tensor first = output.clone();
  graph.replay();
  EXPECT_FALSE(output.equal(first));
}
#endif

}  // namespace
}  // namespace offgrid::test
