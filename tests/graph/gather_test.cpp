// The graph ops across the engines' path boundaries, and at their edge cases.
#include "offgrid/offgrid.h"

#include "graph/plain.h"
#include "support/gradcheck.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

class Gather : public DeviceTest {
 protected:
  static constexpr int64_t kSources = 700;
  static constexpr int64_t kTargets = 3000;

  // Each side has a hub, and the targets a long run without edges.
  static Tensor skewed_edges(int64_t count, bool sorted) {
    const auto ends = [&](int64_t nodes, int64_t hub) {
      return at::randint(nodes, {count}, at::kLong).masked_fill(at::rand({count}) < 0.3, hub);
    };
    const Tensor targets = ends(kTargets / 5, kTargets - 9);
    return at::stack({ends(kSources, 5), sorted ? std::get<0>(targets.sort()) : targets});
  }

  // CUDA takes few edges by group, and many on the merge path.
  static std::vector<int64_t> edge_counts(int64_t few, int64_t columns) {
    const int64_t many = columns < 40 ? 90'000 : 42'000;
    return device().is_cuda() ? std::vector<int64_t>{few, many} : std::vector{few};
  }

  // The result and each gradient. `ours` gets the inputs on the device in `dtype`.
  static void expect_like_plain(const Function& ours, const Function& plain, const Tensors& inputs,
                                at::ScalarType dtype, double rtol, double atol) {
    Tensors moved;
    for (const Tensor& input : inputs) {
      moved.push_back(input.to(device(), dtype));
    }
    Tensors expected = plain(inputs);
    Tensors actual = ours(moved);
    const Tensor cotangent = at::randint(-2, 3, expected[0].sizes(), at::kDouble);
    std::ranges::move(gradients(plain, inputs, cotangent), std::back_inserter(expected));
    std::ranges::move(gradients(ours, moved, cotangent.to(device(), dtype)),
                      std::back_inserter(actual));
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i].to(actual[i].scalar_type()), rtol, atol))
          << "result " << i;
    }
  }

  static Tensor edges(const std::vector<int64_t>& ends) { return longs(ends).view({2, -1}); }
};

// Small whole numbers make sums exact in any order, and give max many ties.
TEST_P(Gather, ReducesExactlyAtEveryWidth) {
  at::manual_seed(1);
  const std::vector<std::pair<int64_t, int64_t>> widths{
      {1, 1},  {1, 3},  {1, 4},  {3, 2},  {2, 6},  {4, 8},  {1, 128}, {1, 301},
      {5, 64}, {1, 68}, {1, 13}, {1, 20}, {1, 33}, {1, 41}, {1, 54}};
  for (const auto& [heads, channels] : widths) {
    for (const int64_t count :
         edge_counts(heads * channels > 100 ? 6000 : 20'000, heads * channels)) {
      const Tensor list = skewed_edges(count, /*sorted=*/channels % 3 == 0);
      const ops::GraphPlan plan(list.to(device()), kSources, kTargets);
      const Tensors inputs{at::randint(-4, 5, {kSources, heads, channels}, at::kDouble),
                           at::randint(-2, 3, {count, heads}, at::kDouble)};
      for (const auto dtype : {at::kFloat, channels % 4 == 0 ? at::kBFloat16 : at::kDouble}) {
        SCOPED_TRACE(c10::str(heads, " heads of ", channels, " in ", dtype));
        expect_like_plain(
            [&](const Tensors& in) { return Tensors{ops::gather_reduce(in[0], plan, in[1])}; },
            [&](const Tensors& in) {
              return plain::gather_reduce("sum", in[0], list, in[1], kTargets);
            },
            inputs, dtype, 0, 0);
        expect_like_plain(
            [&](const Tensors& in) {
              const auto [values, winners] = ops::gather_max(in[0], plan, in[1]);
              return Tensors{values, winners};
            },
            [&](const Tensors& in) {
              return plain::gather_reduce("max", in[0], list, in[1], kTargets);
            },
            inputs, dtype, 0, 0);
      }
    }
  }
}

// Most nodes have few edges, so CUDA gives each result a thread, and cuts the hubs into pieces.
TEST_P(Gather, ReducesASparseGraphWithHubs) {
  constexpr int64_t kNodes = 30'001;
  constexpr int64_t kEdges = 100'003;
  const Tensor list =
      at::where(at::rand({2, kEdges}) < 0.3, at::randint(40, {2, kEdges}, at::kLong).square(),
                at::randint(kNodes, {2, kEdges}, at::kLong));
  const ops::GraphPlan plan(list.to(device()), kNodes, kNodes);
  for (const auto& [heads, channels] : {std::pair{1, 3}, {2, 4}}) {
    const Tensors inputs{at::randint(-4, 5, {kNodes, heads, channels}, at::kDouble),
                         at::randint(-2, 3, {kEdges, heads}, at::kDouble)};
    for (const char* reduce : {"sum", "max"}) {
      const Names kernels = kernels_of([&] {
        expect_like_plain(
            [&](const Tensors& in) {
              return Tensors{ops::gather_reduce(in[0], plan, in[1], reduce)};
            },
            [&](const Tensors& in) {
              return Tensors{plain::gather_reduce(reduce, in[0], list, in[1], kNodes)[0]};
            },
            inputs, at::kFloat, 0, 0);
      });
      EXPECT_EQ(static_cast<bool>(has_kernel(kernels, "reduce_results")), device().is_cuda());
    }
  }
}

// With so many elements, CUDA goes backward through a bit for each edge and column.
TEST_P(Gather, FindsTheWinnersAmongManyEdges) {
  if (device().is_cpu()) {
    GTEST_SKIP() << "the CPU has one path for all sizes";
  }
  at::manual_seed(4);
  const std::vector<std::tuple<int64_t, int64_t, at::ScalarType>> kinds{
      {1, 32, at::kFloat}, {3, 56, at::kBFloat16}, {2, 150, at::kDouble}, {1, 128, at::kFloat}};
  for (const auto& [heads, channels, dtype] : kinds) {
    SCOPED_TRACE(c10::str(heads, " heads of ", channels, " in ", dtype));
    const int64_t count = 17'000'000 / (heads * channels);
    const Tensor list = skewed_edges(count, /*sorted=*/heads == 3);
    const auto run = [&](const Tensor& edge_list) -> Function {
      return [=](const Tensors& in) {
        const std::optional<Tensor> weight = in.size() > 1 ? std::optional(in[1]) : std::nullopt;
        return Tensors{
            ops::gather_reduce(in[0], edge_list, weight, heads == 2 ? "min" : "max", kTargets)};
      };
    };
    Tensors inputs{at::randint(-40, 41, {kSources, heads, channels}, at::kDouble)};
    if (channels != 128) {
      inputs.push_back(at::randint(-2, 3, {count, heads}, at::kDouble));
    }
    expect_like_plain(run(list.to(device())), run(list), inputs, dtype, 0, 0);
  }
}

// A few sources win at thousands of targets, whose terms atomics would add in varying order.
TEST_P(Gather, RepeatsRecordedGradientsOfExtremes) {
  const Tensor list =
      at::stack({at::randint(5, {20'000}), at::randint(4000, {20'000})}).to(device(), at::kLong);
  const ops::GraphPlan plan(list, 5, 4000);
  const Tensor x = at::randn({5, 24}, device()).requires_grad_();
  const Tensor weight = at::randn({20'000}, device()).requires_grad_();
  for (const char* reduce : {"min", "max"}) {
    const auto derivatives = [&] {
      const Tensor loss = ops::gather_reduce(x, plan, weight, reduce).sin();
      const Tensor of_x = gradient(loss, x, /*create_graph=*/true);
      const Tensor of_weight = gradient(loss, weight, /*create_graph=*/true);
      const Tensor penalty = of_x.square().sum() + of_weight.square().sum();
      return at::cat({of_x.flatten(), of_weight, gradient(penalty, x, true).flatten(),
                      gradient(penalty, weight)});
    };
    const Tensor first = derivatives();
    for (int run = 0; run < 3; ++run) {
      EXPECT_TRUE(same(derivatives(), first));
    }
  }
}

// Scores far beyond exp's range, across the tiles of a hub.
TEST_P(Gather, AttendsAtEveryWidth) {
  at::manual_seed(2);
  for (const auto& [heads, channels] :
       {std::pair<int64_t, int64_t>{1, 1}, {1, 7}, {8, 8}, {3, 6}, {1, 21}, {1, 69}, {2, 160}}) {
    for (const int64_t count : edge_counts(9000, heads * channels)) {
      SCOPED_TRACE(c10::str(heads, " heads of ", channels));
      const Tensor list = skewed_edges(count, /*sorted=*/heads == 3);
      const ops::GraphPlan plan(list.to(device()), kSources, kTargets);
      // Sums of these are exact, so that no score crosses 0 by rounding.
      const auto scores = [&](int64_t rows) {
        return at::randint(-20, 21, {rows, heads}, at::kDouble) / 8;
      };
      const Tensor factor = at::rand({count, heads}).lt(0.7).to(at::kFloat) * 2;
      const Tensors inputs{at::randn({kSources, heads, channels}).to(at::kDouble), scores(kSources),
                           scores(kTargets) + 128 * at::randint(2, {kTargets, 1}, at::kDouble),
                           scores(count)};
      for (const auto& [dtype, tolerance] : {std::pair{at::kDouble, 1e-11}, {at::kFloat, 3e-4}}) {
        expect_like_plain(
            [&](const Tensors& in) {
              return Tensors{
                  ops::gather_attention(in[0], plan, in[1], in[2], in[3], factor.to(device()))};
            },
            [&](const Tensors& in) {
              return Tensors{plain::gather_attention(in[0], list, in[1], in[2], in[3], factor)};
            },
            inputs, dtype, tolerance, tolerance);
      }
    }
  }
}

TEST_P(Gather, WeightedGraphsKeepTheirWeights) {
  at::manual_seed(3);
  for (const bool has_heads : {false, true}) {
    const Tensor list = skewed_edges(5000, /*sorted=*/has_heads);
    const Tensor weight = at::randint(
        -2, 3, has_heads ? std::vector<int64_t>{5000, 3} : std::vector<int64_t>{5000}, at::kFloat);
    const Tensor given = weight.to(device(), at::kFloat, false, /*copy=*/true);
    const ops::WeightedGraph graph({list.to(device()), kSources, kTargets}, given);
    given.zero_();
    const Function ours = [&](const Tensors& in) {
      return Tensors{ops::gather_reduce(in[0], graph)};
    };
    const Tensor x = at::randint(-4, 5, {kSources, 3, 8}, at::kDouble);
    for (const auto dtype : {at::kBFloat16, at::kDouble}) {
      expect_like_plain(
          ours,
          [&](const Tensors& in) {
            return plain::gather_reduce("sum", in[0], list, weight, kTargets);
          },
          {x}, dtype, 0, 0);
    }
    EXPECT_TRUE(gradgradcheck(ours, {x.to(device())}));
  }
  const ops::GraphPlan plan(edges({0, 1}), 2);
  EXPECT_TRUE(
      fails_with([&] { const ops::WeightedGraph graph(plan, leaf({1})); }, {"no gradient"}));
  EXPECT_TRUE(
      fails_with([&] { const ops::WeightedGraph graph(plan, floats({1, 2})); }, {"[E] or [E, H]"}));
}

TEST_P(Gather, TreatsInfinitiesAndNanAsValues) {
  const Tensor list = edges({0, 0, 1, 2, 1, 0, 0, 1, 1, 1});
  const auto [values, winners] = ops::gather_max(floats({-kInf, 1, kNan}), list);
  EXPECT_TRUE(holds(values, {-kInf, kNan, 0}));
  EXPECT_TRUE(holds(winners, {0, 3, 5}));
}

TEST_P(Gather, MasksEdgesWithAScoreOfMinusInfinity) {
  const Tensor x = leaf({1, 10});
  const Tensor none = floats({0, 0}).view({2, 1});
  const Tensor y = ops::gather_attention(x.view({2, 1, 1}), edges({0, 1, 1, 0, 0, 1}), none, none,
                                         floats({-kInf, 0, -kInf}).view({3, 1}));
  EXPECT_TRUE(holds(y, {10, 0}));
  EXPECT_TRUE(holds(gradient(y, x), {0, 1}));
}

TEST_P(Gather, PlansAreIndependentOfTheirList) {
  const Tensor list = edges({2, 0, 1, 1, 1, 0, 1, 1}).to(at::kInt);
  const Tensor original = list.to(at::kLong);
  const ops::GraphPlan plan = [&] {
    const c10::InferenceMode inference;
    return ops::GraphPlan(list, 3, 2);
  }();
  list.zero_();
  const Tensor x = leaf({1, 10, 100});
  const Tensor y = ops::gather_reduce(x, plan);
  EXPECT_TRUE(holds(y, {1, 120}));
  EXPECT_TRUE(holds(gradient(y, x), {1, 2, 1}));
  EXPECT_TRUE(same(plan.edge_index(), original));
  EXPECT_TRUE(holds(ops::scatter_sum(floats({1, 2, 4, 8}), plan.by_source()), {2, 12, 1}));

  const ops::SelfLoops loops = ops::Edges(plan).with_self_loops("test", 3, 2);
  EXPECT_TRUE(holds(loops.plan.edge_index(), {2, 0, 1, 1, 0, 1}));
  EXPECT_TRUE(holds(loops.origins, {0, 1, 3}));
}

TEST_P(Gather, PlansExplainWhatDoesNotFit) {
  const Tensor list = edges({0, 1, 1, 4});
  EXPECT_TRUE(
      fails_with([&] { const ops::GraphPlan plan(list, 3); }, {"edge 1 goes to node 4", "[0, 3)"}));
  EXPECT_TRUE(
      fails_with([&] { const ops::GraphPlan plan(list, 1, 5); }, {"edge 1 comes from node 1"}));
  EXPECT_TRUE(fails_with([&] { ops::gather_reduce(floats({1, 2}), ops::GraphPlan(list, 5)); },
                         {"the plan has 5 sources", "have 2"}));
}

TEST_P(Gather, BatchesGraphsOfUnequalSize) {
  const Tensor none = longs({}).view({2, 0});
  const ops::GraphBatch batch = ops::batch_graphs({floats({1, 2}), floats({}), floats({3, 4, 5})},
                                                  {edges({0, 1}), none, edges({2, 0, 1, 1})});
  EXPECT_TRUE(holds(batch.x, {1, 2, 3, 4, 5}));
  EXPECT_TRUE(holds(batch.edge_index, {0, 4, 2, 1, 3, 3}));
  EXPECT_TRUE(holds(batch.batch, {0, 0, 2, 2, 2}));
  EXPECT_TRUE(holds(batch.indptr, {0, 2, 2, 5}));
  EXPECT_TRUE(
      fails_with([&] { ops::batch_graphs({floats({1, 2}), floats({3})}, {edges({0, 2}), none}); },
                 {"graph 0", "goes to node 2"}));
}

OFFGRID_ON_EACH_DEVICE(Gather);

}  // namespace
}  // namespace offgrid::test
