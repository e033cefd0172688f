// The kernels for all patterns against their formulas, in every dtype and across their tile
// boundaries.
#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "offgrid/runtime.h"

#include "attention/accuracy_test.h"
#include "decoder/plain.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

struct Sizes {
  int64_t queries = 300;
  int64_t keys = 300;
  int64_t head_dim = 64;
  int64_t heads = 4;
  int64_t key_heads = 2;
  int64_t batch = 1;
  int64_t head_dim_v = head_dim;
};

class PatternKernels : public AccuracyTest {
 protected:
  static Tensors operands(const Sizes& s) {
    return {tokens({s.batch, s.heads, s.queries, s.head_dim}),
            tokens({s.batch, s.key_heads, s.keys, s.head_dim}),
            tokens({s.batch, s.key_heads, s.keys, s.head_dim_v})};
  }
  static Tensors pair_of(const ops::AttentionResult& result) { return {result.output, result.lse}; }

  // On the CPU all head sizes run the same code.
  static std::vector<int64_t> head_dims() {
    return device().is_cpu() ? std::vector<int64_t>{24} : std::vector<int64_t>{40, 64, 128, 256};
  }

  // The kernel that CUDA must give 16 bits.
  static void expect_specialized(const Names& kernels, const std::vector<std::string>& passes) {
    const bool is_hopper = device().is_cuda() && can_run_hopper_kernels() && !portable_kernels() &&
                           !small_shared_memory();
    for (const std::string& pass : passes) {
      EXPECT_EQ(static_cast<bool>(has_kernel(kernels, c10::str("attention_specialized<.*", pass,
                                                               "Params,.*BFloat16>, [0-9]+, ",
                                                               is_hopper ? "true" : "false"))),
                device().is_cuda())
          << pass;
    }
  }

  // With `learns`, a bias and sinks get gradients too.
  static void check_exact(const Sizes& s, const ops::AttentionOptions& options,
                          bool learns = false) {
    SCOPED_TRACE(
        c10::str(s.queries, " x ", s.keys, " tokens of ", s.head_dim, " in ", s.heads, " heads"));
    Tensors inputs = operands(s);
    if (learns) {
      inputs.insert(inputs.end(), {tokens({1, s.heads, s.keys, 1}).squeeze(3),
                                   tokens({1, 1, 1, s.heads}).flatten()});
    }
    const auto with = [&](const Tensors& in) {
      ops::AttentionOptions all = options;
      all.key_bias = learns ? in[3] : Tensor();
      all.sinks = learns ? in[4] : options.sinks;
      return all;
    };
    check(
        [&](const Tensors& in) {
          return pair_of(ops::exact_attention(in[0], in[1], in[2], with(in)));
        },
        [&](const Tensors& in) { return plain::exact(in[0], in[1], in[2], with(in)); }, inputs);
  }

  static void check_selected(const Sizes& s, int64_t list_heads, int64_t length,
                             const ops::SelectedOptions& options, int64_t blocks) {
    SCOPED_TRACE(c10::str(s.heads, " heads of ", s.head_dim, " in blocks of ", options.block_size));
    const Tensor lists =
        at::randint(-1, blocks, {s.batch, list_heads, s.queries, length}, longs({}).options());
    check(
        [&](const Tensors& in) {
          return pair_of(ops::selected_attention(in[0], in[1], in[2], lists, options));
        },
        [&](const Tensors& in) { return plain::selected(in[0], in[1], in[2], lists, options); },
        operands(s));
  }

  static void check_neighborhood(const std::vector<int64_t>& shape, int64_t head_dim,
                                 const ops::NeighborhoodOptions& options) {
    SCOPED_TRACE(c10::str(at::IntArrayRef(shape), " with heads of ", head_dim));
    const int64_t length = c10::multiply_integers(shape);
    Tensors inputs = operands(
        {.queries = length, .keys = length, .head_dim = head_dim, .heads = 2, .key_heads = 1});
    for (Tensor& input : inputs) {
      input = input.transpose(1, 2).unflatten(1, shape);
    }
    check(
        [&](const Tensors& in) {
          return pair_of(ops::neighborhood_attention(in[0], in[1], in[2], options));
        },
        [&](const Tensors& in) { return plain::neighborhood(in[0], in[1], in[2], options); },
        inputs);
  }
};
OFFGRID_ON_EACH_DEVICE(PatternKernels);

TEST_P(PatternKernels, TakeWindowsAtEachHeadSize) {
  for (const int64_t head_dim : head_dims()) {
    expect_specialized(kernels_of([&] {
                         check_exact({.queries = 390, .keys = 420, .head_dim = head_dim},
                                     {.causal = true});
                         check_exact({.head_dim = head_dim, .heads = 3, .key_heads = 1, .batch = 2},
                                     {.window_left = 130, .window_right = 7, .first_tokens = 3});
                       }),
                       {"Forward", "Dq", "Dkv"});
  }
  check_exact({.queries = 200, .keys = 70, .head_dim = 1, .head_dim_v = 3},
              {.causal = true, .scale = -0.5});
  check_exact({.queries = 130, .keys = 129, .head_dim = 96, .head_dim_v = 20},
              {.window_left = 0, .window_right = 0});
}

// More work tiles than a GPU runs at once, so that a block's buffers go round.
TEST_P(PatternKernels, TakeManyTiles) {
  for (const int64_t head_dim : head_dims()) {
    check_exact(
        {.queries = 270, .keys = 270, .head_dim = head_dim, .batch = device().is_cpu() ? 1 : 70},
        {.causal = true, .window_left = 150, .sinks = floats({0, 1, -1, 2})});
  }
}

TEST_P(PatternKernels, TakeNarrowWindowsInTallTiles) {
  const bool is_large = device().is_cuda();
  const Names kernels = kernels_of([&] {
    check_exact({.head_dim = 40, .batch = is_large ? 40 : 1},
                {.causal = true, .window_left = 69, .sinks = floats({1, 0, -1, 2})});
    check_exact(
        {.queries = 333, .keys = 333, .heads = is_large ? 96 : 8, .key_heads = is_large ? 12 : 1},
        {.key_mask = at::arange(333, device()).remainder(7).ne(3).unsqueeze(0),
         .window_left = 90,
         .window_right = 40,
         .first_tokens = 5,
         .cu_seqlens = longs({0, 1, 1, 200, 320})});
  });
  // A kernel's name has the number of Variant::kShortTiles.
  EXPECT_EQ(static_cast<bool>(has_kernel(kernels, R"(Variant\)1>)")),
            is_large && can_run_hopper_kernels() && !portable_kernels() && !small_shared_memory());
}

// The short documents decide the kernel, and the long one takes it many steps.
TEST_P(PatternKernels, TakeMostlyShortDocumentsInTallTiles) {
  if (!device().is_cuda()) {
    GTEST_SKIP();
  }
  const Tensor offsets = at::cat({at::arange(0, 250, 5, longs({}).options()), longs({901})});
  for (const bool causal : {false, true}) {
    const Names kernels = kernels_of([&] {
      check_exact({.queries = 901, .keys = 901, .heads = 16, .key_heads = 16},
                  {.causal = causal, .cu_seqlens = offsets});
    });
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, R"(Variant\)1>)")),
              can_run_hopper_kernels() && !portable_kernels() && !small_shared_memory());
  }
}

TEST_P(PatternKernels, TakeDocumentsRangesAndMasks) {
  for (const int64_t head_dim : head_dims()) {
    check_exact({.queries = 450, .keys = 450, .head_dim = head_dim},
                {.causal = true,
                 .window_left = 140,
                 .first_tokens = 2,
                 .cu_seqlens = longs({0, 1, 1, 129, 160, 440})});
    check_exact({.head_dim = head_dim}, {.cu_seqlens_q = longs({0, 140, 140, 200, 300}, at::kInt),
                                         .cu_seqlens_k = longs({0, 20, 50, 50, 290})});
    const Tensor first = at::randint(-20, 200, {2, 300, 1}, longs({}).options());
    check_exact({.head_dim = head_dim, .batch = 2},
                {.key_mask = at::rand({2, 300}, device()) < 0.8,
                 .key_range = at::cat({first, first.flip(1) + 130}, 2)});
  }
}

TEST_P(PatternKernels, ChangeScores) {
  for (const int64_t head_dim : head_dims()) {
    check_exact({.queries = 170, .head_dim = head_dim, .heads = 16, .batch = 2},
                {.causal = true, .softcap = 2, .alibi_slopes = at::arange(16, device()) / 64},
                /*learns=*/true);
  }
  check_exact({},
              {.cu_seqlens = longs({0, 100, 300}), .alibi_slopes = floats({0.5, 0.125, 0, 0.25})},
              /*learns=*/true);
}

TEST_P(PatternKernels, SplitLongRowsAndColumns) {
  const Names kernels = kernels_of([] {
    check_exact({.queries = 40, .keys = 2100, .head_dim = 16},
                {.causal = true, .sinks = floats({0, 1, -1, 2})});
    for (const int64_t head_dim : head_dims()) {
      check_exact({.queries = 1200, .keys = 70, .head_dim = head_dim, .key_heads = 1}, {});
    }
  });
  for (const char* kernel : {"merge_partials", "add_pieces"}) {
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, kernel)), device().is_cuda());
  }
}

TEST_P(PatternKernels, StreamKeysPastFewQueries) {
  for (const int64_t head_dim : head_dims()) {
    const Names kernels = kernels_of([&] {
      check_exact({.queries = 1, .keys = 700, .head_dim = head_dim, .heads = 6, .batch = 2},
                  {.causal = true});
      check_exact({.queries = 9, .keys = 500, .head_dim = head_dim},
                  {.key_mask = at::rand({1, 500}, device()) < 0.8,
                   .causal = true,
                   .window_left = 300,
                   .first_tokens = 4,
                   .softcap = 3},
                  /*learns=*/true);
    });
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "attention_decode<.*BFloat16")),
              device().is_cuda());
  }
}

TEST_P(PatternKernels, KeepLayoutsExactToTheToken) {
  using ops::BlockLayout;
  const Tensor j = at::arange(330, longs({}).options());
  const Tensor i = j.slice(0, 0, 290).unsqueeze(1);
  const Tensor near = (i + 40 - j).abs() <= 21;
  const Tensor global = (i < 5) | (j < 5);
  const Tensors inputs = operands({.queries = 290, .keys = 330, .head_dim = 40});
  for (const int64_t block : {16, 32, 64, 128}) {
    const ops::BlockGrid grid{290, 330, block, device()};
    const BlockLayout window = BlockLayout::sliding_window(grid, 21);
    const BlockLayout drawn = BlockLayout::random(grid, 1, /*heads=*/4);
    const Tensor whole =
        drawn.block_mask().index({"...", i.floor_divide(block), j.floor_divide(block)});
    const BlockLayout both = window | BlockLayout::global_tokens(grid, 5);
    for (const auto& [layout, listed] :
         {std::pair{window, near}, {both, near | global}, {drawn | both, near | global | whole}}) {
      SCOPED_TRACE(c10::str("blocks of ", block));
      const ops::AttentionOptions options{.causal = block == 32};
      check(
          [&](const Tensors& in) {
            const auto [output, lse] =
                ops::block_sparse_attention(in[0], in[1], in[2], layout, options);
            return Tensors{output, lse};
          },
          [&](const Tensors& in) { return plain::exact(in[0], in[1], in[2], options, listed); },
          inputs);
    }
  }
}

TEST_P(PatternKernels, DropTheSamePairsInEveryPass) {
  constexpr int64_t kKeys = 200;
  const ops::AttentionOptions options{
      .dropout_p = 0.25, .window_left = 50, .cu_seqlens = longs({0, 37, kKeys})};
  const auto dropped = [&](const Tensors& in) {
    torch::manual_seed(3);
    return pair_of(ops::exact_attention(in[0], in[1], in[2], options));
  };
  const Tensors inputs = operands({.queries = kKeys, .keys = kKeys, .head_dim = 16});
  const Tensor identity = at::eye(kKeys, inputs[0].options()).expand({1, 2, -1, -1});
  const Tensor kept = dropped({inputs[0], inputs[1], identity})[0] != 0;
  const Tensor seen = plain::exact(inputs[0], inputs[1], identity, options)[0] != 0;
  EXPECT_NEAR((kept.sum() / seen.sum()).item<double>(), 0.75, 0.01);
  check(
      dropped,
      [&](const Tensors& in) {
        return plain::exact(in[0], in[1], in[2], options, {}, kept.to(in[0].scalar_type()) / 0.75);
      },
      inputs);
}

TEST_P(PatternKernels, TakeSelectedBlocks) {
  for (const int64_t head_dim : head_dims()) {
    expect_specialized(kernels_of([&] {
                         check_selected({.head_dim = head_dim, .heads = 6, .batch = 2}, 2, 4,
                                        {.block_size = 64}, 5);
                         check_selected({.head_dim = head_dim}, 4, 3,
                                        {.block_size = 20, .cu_seqlens = longs({0, 130, 130, 290})},
                                        7);
                       }),
                       {"Forward", "Dq", "Dkv"});
    check_selected({.queries = 1, .keys = 900, .head_dim = head_dim, .batch = 2}, 1, 9,
                   {.block_size = 50}, 18);
  }
  check_selected({.queries = 150, .head_dim = 16, .heads = 18, .key_heads = 1}, 1, 3,
                 {.block_size = 33}, 10);
  check_selected({.queries = 90, .head_dim = 16}, 2, 80, {.block_size = 1, .causal = false}, 300);
  check_selected({.head_dim = 16}, 2, 2, {.block_size = 200}, 2);
}

TEST_P(PatternKernels, ChooseTheBlocksOfFloat64) {
  // On CUDA, a thread selects for a group of three heads, and a warp for one of five.
  int64_t heads = 6;
  for (const int64_t head_dim : head_dims()) {
    heads = heads == 6 ? 10 : 6;
    const Tensors in =
        operands({.queries = 420, .keys = 420, .head_dim = head_dim, .heads = heads});
    const Tensor offsets = longs({0, 0, 90, 410});
    const ops::NsaOptions nsa{.block_size = 7, .block_counts = 6, .cu_seqlens = offsets};
    const ops::MobaOptions moba{.moba_chunk_size = 5, .moba_topk = 4, .cu_seqlens = offsets};
    const Tensors expected{plain::nsa_lists(in[0], in[1], nsa),
                           plain::moba_lists(in[0], in[1], moba)};
    const Names kernels = kernels_of([&] {
      for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
        const Tensors actual{ops::nsa_block_indices(in[0].to(dtype), in[1].to(dtype), nsa),
                             ops::moba_block_indices(in[0].to(dtype), in[1].to(dtype), moba)};
        for (size_t i = 0; i < 2; ++i) {
          // The inputs are multiples of 1 / 32, so a few scores tie exactly, and rounding orders
          // those.
          EXPECT_LE(actual[i].ne(expected[i]).any(3).sum().item<int64_t>(), 2) << dtype << " " << i;
        }
      }
    });
    EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "choose_blocks<.*BFloat16")),
              device().is_cuda());
  }
}

TEST_P(PatternKernels, ComposeNsa) {
  const ops::NsaOptions options{
      .block_size = 16, .block_counts = 5, .window_size = 40, .cu_seqlens = longs({0, 70, 300})};
  Tensors inputs = operands({.head_dim = 32});
  const Tensor lists = plain::nsa_lists(inputs[0], inputs[1], options);
  for (int gate = 0; gate < 3; ++gate) {
    inputs.push_back(at::randint(17, {1, 4, 300}, inputs[0].options()) / 16);
  }
  check(
      [&](const Tensors& in) {
        return Tensors{ops::nsa_attention(in[0], in[1], in[2], in[3], in[4], in[5], options)};
      },
      [&](const Tensors& in) { return Tensors{plain::nsa(in, lists, options)}; }, inputs);
}

TEST_P(PatternKernels, TakeNeighborhoods) {
  for (const int64_t head_dim : head_dims()) {
    expect_specialized(kernels_of([&] { check_neighborhood({19, 23}, head_dim, {{7, 13}}); }),
                       {"Forward", "Dq", "Dkv"});
  }
  check_neighborhood({333}, 16, {{40}, {7}, {3}, {true}});
  check_neighborhood({301}, 16, {{150}, {4}});
  check_neighborhood({18, 21}, 16, {{4, 5}, {4, 2}, {3, 4}, {false, true}});
  check_neighborhood({5, 9, 11}, 16, {{3, 6, 5}, {2, 3, 1}, {1, 1, 2}, {true, false, false}});
}

TEST_P(PatternKernels, AgreeOnPortableKernelsAndSmallSharedMemory) {
  const auto restore =
      c10::make_scope_exit([portable = portable_kernels(), small = small_shared_memory()] {
        set_portable_kernels(portable);
        set_small_shared_memory(small);
      });
  set_portable_kernels(true);
  set_small_shared_memory(true);
  for (const int64_t head_dim : head_dims()) {
    expect_specialized(
        kernels_of([&] {
          check_exact({.head_dim = head_dim},
                      {.causal = true, .window_left = 100, .cu_seqlens = longs({0, 50, 290})});
          check_exact({.queries = 100, .head_dim = head_dim}, {.softcap = 2}, /*learns=*/true);
          check_selected({.head_dim = head_dim}, 2, 3, {.block_size = 48}, 7);
          check_neighborhood({13, 17}, head_dim, {{5, 6}});
        }),
        {"Forward", "Dq", "Dkv"});
  }
}

TEST_P(PatternKernels, RepeatBitForBitIn16Bits) {
  const Tensors inputs = operands(
      {.queries = 700, .keys = 700, .head_dim = device().is_cpu() ? 8 : 128, .key_heads = 1});
  const Function function = [](const Tensors& in) {
    return Tensors{ops::exact_attention(in[0], in[1], in[2],
                                        {.causal = true, .window_left = 300, .first_tokens = 4})
                       .output,
                   ops::moba_attention(in[0], in[1], in[2], {.moba_chunk_size = 64})};
  };
  const Tensors first = both_ways(function, inputs, at::kBFloat16);
  for (int run = 0; run < (device().is_cpu() ? 2 : 30); ++run) {
    const Tensors again = both_ways(function, inputs, at::kBFloat16);
    for (size_t i = 0; i < first.size(); ++i) {
      ASSERT_TRUE(same(again[i], first[i])) << "result " << i;
    }
  }
}

TEST_P(PatternKernels, FuseTheStepsAroundAttention) {
  const Tensor targets = at::randint(1200, {1, 1, 70}, longs({}).options());
  for (const int64_t width : {37, 328}) {
    const Tensors inputs{tokens({1, 1, 70, width}), tokens({1, 1, 70, width}),
                         tokens({1, 1, 1, width}).flatten(),
                         tokens({1, 1, 1200, width})[0][0] / 16};
    check(
        [&](const Tensors& in) {
          const auto [normed, sum] = ops::add_rms_norm(in[0], in[1], in[2]);
          return Tensors{normed, sum, ops::swiglu_linear(in[0], in[1], in[3]),
                         ops::linear_cross_entropy(in[0], in[3], targets)};
        },
        [&](const Tensors& in) {
          const Tensor sum = in[0] + in[1];
          const Tensor wide = sum.to(at::promote_types(sum.scalar_type(), at::kFloat));
          const Tensor normed = (wide * (wide.square().mean(3, /*keepdim=*/true) + 1e-6).rsqrt())
                                    .to(sum.scalar_type());
          const Tensor logits = plain::product(in[0], in[3].t()).to(wide.scalar_type());
          return Tensors{in[2] * normed, sum, plain::product(at::silu(in[0]) * in[1], in[3].t()),
                         -logits.log_softmax(3).gather(3, targets.unsqueeze(3)).squeeze(3)};
        },
        inputs);
  }
}

}  // namespace
}  // namespace offgrid::test
