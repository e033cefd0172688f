// The fused kernels and the selection against the dense formula, across their path boundaries.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include "offgrid/runtime.h"

#include "attention/accuracy_test.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

struct FusedCase {
  int64_t queries = 150;
  int64_t keys = 170;
  int64_t head_dim = 40;
  int64_t head_dim_v = 40;
  int64_t block = 32;
  int64_t heads = 2;
  int64_t key_heads = 2;
  double density = 0.6;
  bool causal = false;
  bool masks = false;
};

class FusedAttention : public AccuracyTest {
 protected:
  using AccuracyTest::check;

  static void check(const FusedCase& c) {
    SCOPED_TRACE(c10::str(c.queries, " x ", c.keys, " tokens of ", c.head_dim, " in blocks of ",
                          c.block, c.causal ? ", causal" : ""));
    const ops::BlockGrid grid{
        .query_length = c.queries, .key_length = c.keys, .block_size = c.block};
    const Tensor listed =
        at::rand({2, c.heads, grid.query_blocks(), grid.key_blocks()}, device()) < c.density;
    const ops::BlockLayout layout = ops::BlockLayout::from_mask(listed, c.block);
    const ops::AttentionOptions options{
        .key_mask = c.masks ? at::rand({2, c.keys}, device()) < 0.7 : Tensor(), .causal = c.causal};
    check(
        [&](const Tensors& in) { return fused(in, layout, options); },
        [&](const Tensors& in) {
          return plain::attention(in[0], in[1], in[2], listed, c.block, options);
        },
        {tokens({2, c.heads, c.queries, c.head_dim}), tokens({2, c.key_heads, c.keys, c.head_dim}),
         tokens({2, c.key_heads, c.keys, c.head_dim_v})});
  }

  static Tensors fused(const Tensors& in, const ops::BlockLayout& layout,
                       const ops::AttentionOptions& options = {}) {
    const auto [output, lse] = ops::block_sparse_attention(in[0], in[1], in[2], layout, options);
    return {output, lse};
  }

  static ops::BlockLayout all_blocks(int64_t queries, int64_t keys, int64_t block = 32) {
    return ops::BlockLayout::global_tokens({queries, keys, block, device()}, queries);
  }
};
OFFGRID_ON_EACH_DEVICE(FusedAttention);

TEST_P(FusedAttention, TakesEachBlockSize) {
  for (const int64_t block : {16, 32, 64, 128}) {
    check({.queries = 257, .keys = 200, .block = block, .causal = true});
    check({.queries = 97, .keys = 260, .block = block, .heads = 4, .masks = true});
  }
}

TEST_P(FusedAttention, TakesEachHeadSize) {
  for (const auto& [head_dim, head_dim_v] :
       {std::pair{1, 3}, {32, 32}, {64, 64}, {96, 20}, {128, 128}, {7, 136}, {256, 256}}) {
    check({.queries = 70,
           .keys = 90,
           .head_dim = head_dim,
           .head_dim_v = head_dim_v,
           .block = head_dim == 128 ? 64 : 32,
           .causal = head_dim > 64});
  }
}

// Few blocks of small heads run in Hopper's kernel for heads of 64.
TEST_P(FusedAttention, TakesSmallHeadsInBlocksOf64) {
  for (const auto& [head_dim, head_dim_v] : {std::pair{32, 32}, {8, 24}, {1, 3}}) {
    check({.queries = 200,
           .keys = 300,
           .head_dim = head_dim,
           .head_dim_v = head_dim_v,
           .block = 64,
           .causal = head_dim == 8,
           .masks = head_dim == 32});
  }
}

// Heads of 65 to 96 have kernels of their own.
TEST_P(FusedAttention, TakesHeadsBetween64And128) {
  for (const auto& [head_dim, head_dim_v, block] :
       {std::tuple{80, 80, 32}, {96, 96, 64}, {65, 90, 128}, {96, 72, 16}}) {
    check({.queries = 200,
           .keys = 330,
           .head_dim = head_dim,
           .head_dim_v = head_dim_v,
           .block = block,
           .key_heads = 1,
           .density = 0.9,
           .causal = head_dim == 65,
           .masks = head_dim != 96});
  }
}

// Hopper's steps are 64 keys, of which either half may be masked or beyond the last.
TEST_P(FusedAttention, TakesHalfEmptyBlocks) {
  for (const int64_t block : {64, 128}) {
    const Tensor places = at::arange(340, device());
    const ops::AttentionOptions options{
        .key_mask = at::stack({places % 64 >= 32, (places % 64 < 32) & (places >= 64)})};
    const ops::BlockLayout layout = all_blocks(140, 340, block);
    check([&](const Tensors& in) { return fused(in, layout, options); },
          [&](const Tensors& in) {
            return plain::attention(in[0], in[1], in[2], layout.block_mask(), block, options);
          },
          {tokens({2, 2, 140, 40}), tokens({2, 1, 340, 40}), tokens({2, 1, 340, 40})});
  }
}

// Hopper has kernels of its own for these heads and blocks.
TEST_P(FusedAttention, AgreesOnNativeAndPortableKernels) {
  const auto restore = c10::make_scope_exit([] { set_portable_kernels(false); });
  for (const bool is_portable : {false, true}) {
    set_portable_kernels(is_portable);
    const Names kernels = kernels_of([] {
      for (const int64_t block : {32, 64, 128}) {
        check({.queries = 290, .keys = 410, .head_dim = 64, .head_dim_v = 64, .block = block});
        check({.queries = 270,
               .keys = 300,
               .head_dim = 80,
               .head_dim_v = 128,
               .block = block,
               .key_heads = 1,
               .density = 0.9,
               .causal = true,
               .masks = true});
      }
    });
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "attention_sm90")),
              device().is_cuda() && can_run_hopper_kernels() && !is_portable);
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "attention_sm80<.*MmaHalf")),
              device().is_cuda() && (!can_run_hopper_kernels() || is_portable));
  }
}

TEST_P(FusedAttention, TakesLongLeadingRowsAndColumns) {
  for (const int64_t block : {16, 32}) {
    const int64_t length = 34 * block;
    const ops::BlockGrid grid{length, length, block, device()};
    const ops::BlockLayout layout =
        ops::BlockLayout::global_tokens(grid, 96) | ops::BlockLayout::dilated(grid, 1, 1);
    check([&](const Tensors& in) { return fused(in, layout); },
          [&](const Tensors& in) {
            return plain::attention(in[0], in[1], in[2], layout.block_mask(), block, {});
          },
          {tokens({1, 2, length, 40}), tokens({1, 1, length, 40}), tokens({1, 1, length, 40})});
  }
}

TEST_P(FusedAttention, IgnoresNanInMaskedKeysIn16Bits) {
  const Tensor is_real = at::rand({1, 200}, device()) < 0.7;
  const Tensor is_masked = ~is_real.view({1, 1, -1, 1});
  const Tensors in{tokens({1, 2, 100, 72}), tokens({1, 2, 200, 72}), tokens({1, 2, 200, 72})};
  for (const int64_t block : {16, 32, 64}) {
    const Function ours = [&](const Tensors& x) {
      return fused(x, all_blocks(100, 200, block), {.key_mask = is_real});
    };
    const Tensors expected = both_ways(ours, in, at::kBFloat16);
    const Tensors actual = both_ways(
        ours, {in[0], in[1].masked_fill(is_masked, kNan), in[2].masked_fill(is_masked, kNan)},
        at::kBFloat16);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(same(actual[i], expected[i])) << block << ", result " << i;
    }
  }
}

TEST_P(FusedAttention, TakesOneQueryOrRowsOfManyWords) {
  check({.queries = 1, .keys = 1025, .heads = 3, .key_heads = 1, .causal = true});
  check({.queries = 20,
         .keys = 17'000,
         .head_dim = 8,
         .head_dim_v = 8,
         .block = 16,
         .density = 0.01});
  check({.queries = 17'000,
         .keys = 20,
         .head_dim = 8,
         .head_dim_v = 8,
         .block = 16,
         .key_heads = 1,
         .density = 0.01});
}

TEST_P(FusedAttention, UsesTf32OnlyWhenAllowed) {
  const Tensors inputs{at::randn({1, 2, 90, 72}, device()), at::randn({1, 2, 90, 72}, device()),
                       at::randn({1, 2, 90, 72}, device())};
  const Function ours = [](const Tensors& in) { return fused(in, all_blocks(90, 90)); };
  const Tensors exact = both_ways(ours, inputs, at::kDouble);
  at::globalContext().setAllowTF32CuBLAS(true);
  const auto restore = c10::make_scope_exit([] { at::globalContext().setAllowTF32CuBLAS(false); });
  const Tensors actual = both_ways(ours, inputs, at::kFloat);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_TRUE(close(actual[i], exact[i], 5e-3, 5e-3));
  }
  EXPECT_EQ((actual[0] - exact[0]).abs().max().item<double>() > 2e-5, device().is_cuda());
}

// With the identity for values, the output shows which weights were kept.
TEST_P(FusedAttention, DropsTheSameWeightsInBothPasses) {
  constexpr int64_t kKeys = 70;
  ops::BlockLayout layout = all_blocks(50, kKeys, 16);
  const auto dropped = [&](const Tensors& in) {
    torch::manual_seed(5);
    return fused(in, layout, {.dropout_p = 0.25});
  };
  const Tensors inputs{tokens({2, 4, 50, 16}), tokens({2, 2, kKeys, 16}),
                       tokens({2, 2, kKeys, 40})};
  const Tensors probes{inputs[0], inputs[1],
                       at::eye(kKeys, inputs[0].options()).expand({2, 2, -1, -1})};
  const Tensor kept = dropped(probes)[0] != 0;
  EXPECT_NEAR(kept.mean(at::kDouble).item<double>(), 0.75, 0.01);
  const Tensor later = fused(probes, layout, {.dropout_p = 0.25})[0] != 0;
  for (const Tensor& other : {later, kept.roll(1, 0), kept.roll(1, 1), kept.roll(1, 2),
                              kept.roll(8, 2), kept.roll(1, 3), kept.roll(8, 3)}) {
    EXPECT_NEAR((kept & other).mean(at::kDouble).item<double>(), 0.75 * 0.75, 0.015);
  }
  for (const int64_t block : {16, 32, 64}) {
    layout = all_blocks(50, kKeys, block);
    check(
        dropped,
        [&](const Tensors& in) {
          return plain::attention(in[0], in[1], in[2], layout.block_mask(), block, {},
                                  kept.to(in[0].dtype()) / 0.75);
        },
        inputs);
  }
}

// On Hopper, wgmma reads these heads' queries from registers, step after step.
TEST_P(FusedAttention, DropsWeightsOfWideHeads) {
  constexpr int64_t kKeys = 200;
  const ops::BlockLayout layout = all_blocks(70, kKeys, 64);
  const auto dropped = [&](const Tensors& in) {
    torch::manual_seed(5);
    return fused(in, layout, {.dropout_p = 0.25});
  };
  for (const int64_t head_dim : {96, 128}) {
    const Tensors inputs{tokens({1, 1, 70, head_dim}), tokens({1, 1, kKeys, head_dim}),
                         tokens({1, 1, kKeys, head_dim})};
    const Tensor kept =
        dropped({inputs[0], inputs[1],
                 at::eye(kKeys, inputs[0].options()).expand({1, 1, -1, -1})})[0] != 0;
    check(
        dropped,
        [&](const Tensors& in) {
          return plain::attention(in[0], in[1], in[2], layout.block_mask(), 64, {},
                                  kept.to(in[0].dtype()) / 0.75);
        },
        inputs);
  }
}

TEST_P(FusedAttention, GivesMra2InEachDtype) {
  for (const plain::Mra& m : {plain::Mra{14}, {3}, {0}, {20, "sparse"}, {30, "full", 1, 3}}) {
    for (const int64_t head_dim : {20, 160}) {
      const Tensors inputs{tokens({2, 2, 210, head_dim}), tokens({2, 2, 210, head_dim}),
                           tokens({2, 2, 210, head_dim})};
      const Tensor mask = at::arange(210, device()) < longs({210, 100}).unsqueeze(1);
      const Tensor selected = plain::selection(inputs[0], inputs[1], mask, m);
      check(
          [&](const Tensors& in) {
            return Tensors{ops::mra2_attention(in[0], in[1], in[2], mask, m.num_blocks, m.mode,
                                               m.first_blocks, m.diagonal_blocks)};
          },
          [&](const Tensors& in) {
            return Tensors{plain::mra2(in[0], in[1], in[2], mask, m, selected)};
          },
          inputs);
    }
  }
}

// On CUDA, these have no table of coarse weights. The reference is the same op in float64, which
// has one.
TEST_P(FusedAttention, GivesMra2OfLongSequencesInBFloat16) {
  if (!device().is_cuda()) {
    GTEST_SKIP();
  }
  const auto restore =
      c10::make_scope_exit([was = small_shared_memory()] { set_small_shared_memory(was); });
  for (const auto& [length, head_dim, budget] :
       {std::tuple{4090, 20, 600}, {4224, 64, 0}, {5001, 80, 900}, {4400, 128, 0}}) {
    SCOPED_TRACE(c10::str(length, " tokens of ", head_dim));
    // Rolling makes the heads differ, for less than drawing them all.
    const auto operand = [&] {
      const Tensor one = tokens({2, 1, length, head_dim}).squeeze(1);
      Tensors heads;
      for (int64_t head = 0; head < head_dim / 6 + 2; ++head) {
        heads.push_back(one.roll(head, 2).roll(32 * head, 1));
      }
      return at::stack(heads, 2).transpose(1, 2);
    };
    // Large logits would show a mean that was rounded to 16 bits.
    const Tensors inputs{8 * operand(), operand(), operand()};
    const Tensor places = at::arange(length, device());
    const Tensor mask = (places < longs({length, 3000}).unsqueeze(1)) & (places % 1000 > 70);
    const Function ours = [&](const Tensors& in) {
      return Tensors{ops::mra2_attention(in[0], in[1], in[2], mask, budget, "full")};
    };
    const Tensors exact = both_ways(ours, inputs, at::kDouble);
    constexpr double kRounding = 0x1p-8;
    const auto compare = [&](bool is_exactly_rounded) {
      const Tensors actual = both_ways(ours, inputs, at::kBFloat16);
      EXPECT_TRUE(!is_exactly_rounded || close(actual[0], exact[0], kRounding, 2e-4));
      for (size_t i = 0; i < exact.size(); ++i) {
        EXPECT_LT(((actual[i] - exact[i]).norm() / exact[i].norm()).item<double>(), 2 * kRounding)
            << "result " << i;
      }
    };
    set_small_shared_memory(false);
    const Names kernels = kernels_of([&] { compare(budget == 0); });
    if (head_dim <= 64) {
      EXPECT_TRUE(has_kernel(kernels, "coarse_attention<"));
    } else if (budget > 0) {
      set_small_shared_memory(true);
      EXPECT_FALSE(has_kernel(kernels_of([&] { compare(false); }), "coarse_attention<"));
    }
  }
}

// Whole numbers make every score exact, and many of them equal.
TEST_P(FusedAttention, SelectsExactlyAndBreaksTiesByIndex) {
  for (const int64_t n : {1, 5, 33, 128, 150, device().is_cuda() ? 1101 : 2}) {
    const auto blocks = [&] {
      return at::randint(-9, 10, {2, 2, n, 4}, device()).to(at::kFloat).repeat_interleave(32, 2);
    };
    const Tensor query = blocks();
    const Tensor key = blocks();
    const Tensor mask = (at::rand({2, n}, device()) < 0.8).repeat_interleave(32, 1);
    for (const plain::Mra& m :
         {plain::Mra{n / 2}, {4 * n}, {n * n / 2}, {n * n + 1}, {5 * n, "full", 2, 4}}) {
      const Tensor expected = plain::selection(query, key, mask, m);
      for (const at::ScalarType dtype : {at::kBFloat16, at::kDouble}) {
        EXPECT_TRUE(same(ops::mra2_layout(query.to(dtype), key.to(dtype), mask, m.num_blocks,
                                          m.first_blocks, m.diagonal_blocks)
                             .block_mask(),
                         expected))
            << m.num_blocks << " of " << n << " x " << n;
      }
    }
  }
}

// The coarse level is then exact, whatever is selected. Its rows are long here.
TEST_P(FusedAttention, IsExactWhereEachBlockRepeatsOneToken) {
  for (const int64_t blocks : {300, device().is_cuda() ? 2100 : 33}) {
    const Tensors in{tokens({1, 2, blocks, 16}), tokens({1, 2, blocks, 16}),
                     tokens({1, 2, blocks, 16})};
    const auto repeated = [](const Tensor& x) { return x.to(at::kFloat).repeat_interleave(32, 2); };
    EXPECT_TRUE(close(ops::mra2_attention(repeated(in[0]), repeated(in[1]), repeated(in[2]), {},
                                          2 * blocks, "full"),
                      repeated(at::scaled_dot_product_attention(in[0], in[1], in[2])), 1e-4, 1e-5));
  }
}

TEST_P(FusedAttention, IsExactWithEveryBlock) {
  const Tensors in{tokens({2, 3, 100, 32}), tokens({2, 3, 100, 32}), tokens({2, 3, 100, 32})};
  const Tensor exact = at::scaled_dot_product_attention(in[0], in[1], in[2]);
  EXPECT_TRUE(close(fused(in, all_blocks(100, 100))[0], exact, 1e-12, 1e-12));
  for (const char* mode : {"full", "sparse"}) {
    EXPECT_TRUE(close(ops::mra2_attention(in[0], in[1], in[2], {}, 64, mode), exact, 1e-12, 1e-12));
  }
}

}  // namespace
}  // namespace offgrid::test
