// The graph layers where PyG goes wrong, and as modules. The reference files check their values.
#include <torch/nn/modules.h>

#include "offgrid/offgrid.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/captured_step.h"

#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using torch::nn::AnyModule;

class GraphLayers : public DeviceTest {
 protected:
  static Tensor edges(const std::vector<int64_t>& ends) { return longs(ends).view({2, -1}); }
  static Tensor ring() { return edges({0, 1, 2, 3, 2, 1, 1, 2, 3, 0, 2, 3}); }

  static nn::GCNConv unit_gcn(const nn::GCNConvOptions& options) {
    nn::GCNConv conv(options);
    conv->lin->weight.detach().fill_(1);
    conv->to(device());
    return conv;
  }

  // All take 3 channels. One of each pair narrows them, and the other widens them.
  static std::vector<AnyModule> layers() {
    std::vector<AnyModule> all;
    for (const int64_t out : {2, 5}) {
      all.emplace_back(nn::GCNConv(3, out));
      all.emplace_back(nn::SAGEConv(3, out));
      all.emplace_back(nn::GATConv(3, out, 2));
      all.emplace_back(nn::GINConv(torch::nn::Linear(3, out)));
    }
    for (const AnyModule& layer : all) {
      layer.ptr()->to(device());
      for (const Tensor& parameter : layer.ptr()->parameters()) {
        parameter.detach().uniform_(-1, 1);
      }
    }
    return all;
  }
};

TEST_P(GraphLayers, ImprovedGcnWeighsNewLoopsTwice) {
  EXPECT_TRUE(holds(unit_gcn(nn::GCNConvOptions(1, 1).improved(true))(floats({1, 0}).view({2, 1}),
                                                                      edges({0, 1, 1, 0})),
                    {2.0 / 3, 1.0 / 3}));
}

TEST_P(GraphLayers, GcnHasFiniteGradientsAtADegreeOfZero) {
  const Tensor weight = leaf({1, 4});
  const Tensor y = unit_gcn(nn::GCNConvOptions(1, 1).add_self_loops(false))(
      floats({1, 2, 3}).view({3, 1}), edges({0, 1, 1, 2}), weight);
  EXPECT_TRUE(holds(y, {0, 0, 4}));
  EXPECT_TRUE(holds(gradient(y, weight), {-2, 0.5}));
}

TEST_P(GraphLayers, GcnRefusesANegativeDegree) {
  EXPECT_TRUE(
      fails_with([] { unit_gcn({1, 1})(floats({1, 2}).view({2, 1}), edges({0, 1}), floats({-3})); },
                 {"into node 1", "negative degree"}));
}

TEST_P(GraphLayers, CachedGcnKeepsItsFirstGraph) {
  nn::GCNConv conv = unit_gcn(nn::GCNConvOptions(1, 1).cached(true));
  const Tensor x = leaf({2, 0}).view({2, 1});
  const Tensor loops = edges({0, 1, 0, 1});
  {
    const c10::InferenceMode inference;
    conv(x, edges({0, 1, 1, 0}));
  }
  EXPECT_TRUE(holds(conv(x, loops), {1, 1}));
  EXPECT_TRUE(holds(gradient(conv(x, loops), x), {1, 1}));
  EXPECT_TRUE(
      fails_with([&] { conv(x, edges({0, 1})); }, {"2 edges", "has 2 and 1", "clear_cache"}));
  EXPECT_TRUE(fails_with([&] { conv(at::cat({x, x}), loops); }, {"2 nodes", "has 4 and 2"}));
  conv->clear_cache();
  EXPECT_TRUE(holds(conv(x, loops), {2, 0}));
  EXPECT_TRUE(fails_with([&] { conv(x, loops, leaf({1, 1})); }, {"cached", "gradient"}));
}

TEST_P(GraphLayers, GatHasTheSameSecondDerivativeInBothForms) {
  nn::GATConv conv(3, 2);
  conv->to(device());
  const Tensor x = at::randn({4, 3}, device()).requires_grad_();
  const auto twice = [&](const Tensor& y) {
    return gradient(gradient(y.square(), x, true).square(), x);
  };
  const Tensor unfused = twice(conv->forward_with_attention(x, ring()).y);
  EXPECT_GT(unfused.abs().sum().item<double>(), 0);
  EXPECT_TRUE(close(twice(conv(x, ring())), unfused, 1e-4, 1e-4));
}

TEST_P(GraphLayers, AgreeWithAPlanACloneAndAutocast) {
  const Tensor x = at::randn({4, 3}, device());
  for (AnyModule& layer : layers()) {
    SCOPED_TRACE(c10::str(*layer.ptr()));
    const Tensor expected = layer.forward(x, ring());
    EXPECT_TRUE(close(layer.forward(x, ops::GraphPlan(ring(), 4)), expected, 1e-6, 1e-6));
    EXPECT_TRUE(close(layer.clone().forward(x, ring()), expected, 1e-6, 1e-6));
    const train::AutocastGuard autocast(device().type(), at::kBFloat16);
    const Tensor rough = layer.forward(x, ring());
    EXPECT_EQ(rough.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(close(rough, expected, 0.05, 0.1));
  }
}

TEST_P(GraphLayers, TakeLeadingBatchAxes) {
  const Tensor x = at::randn({2, 4, 3}, device());
  for (AnyModule& layer : layers()) {
    if (layer.ptr()->as<nn::GATConv>() == nullptr) {
      EXPECT_TRUE(close(layer.forward(x, ring())[1], layer.forward(x[1], ring()), 1e-5, 1e-5));
    }
  }
}

TEST_P(GraphLayers, WideningGivesWhatNarrowingDoes) {
  nn::GCNConv wide(3, 5);
  nn::GCNConv narrow(3, 2);
  narrow->lin->weight.detach().copy_(wide->lin->weight.detach().slice(0, 0, 2));
  wide->bias.detach().fill_(1);
  narrow->bias.detach().fill_(1);
  wide->to(device());
  narrow->to(device());
  const Tensor x = at::randn({4, 3}, device());
  EXPECT_TRUE(close(wide(x, ring()).slice(1, 0, 2), narrow(x, ring()), 1e-5, 1e-5));
}

// So none waits for the device.
TEST_P(GraphLayers, CanBeCapturedGivenAPlan) {
  const ops::GraphPlan plan(ring(), 4);
  const Tensor x = at::empty({4, 3}, device());
  for (AnyModule& layer : layers()) {
    train::CapturedStep step(layer.ptr()->parameters(),
                             [&] { return layer.forward(x, plan).square().sum(); });
    for (int i = 0; i < 3; ++i) {
      x.normal_();
      const Tensor loss = step();
      const at::NoGradGuard no_gradient;
      EXPECT_TRUE(close(loss, layer.forward(x, plan).square().sum(), 1e-5, 1e-5));
    }
  }
}

TEST_P(GraphLayers, GatDropsTheSameEdgesFusedOrNot) {
  nn::GATConv conv(nn::GATConvOptions(3, 4).heads(2).dropout(0.5).edge_dim(1).fill_value(0.5));
  conv->to(device());
  const Tensor x = at::randn({4, 3}, device());
  const Tensor features = at::randn({6}, device());
  at::manual_seed(3);
  const Tensor fused = conv(x, ring(), features);
  at::manual_seed(3);
  const nn::GATConvOutput separate = conv->forward_with_attention(x, ring(), features);
  EXPECT_TRUE(close(fused, separate.y, 1e-5, 1e-5));
  EXPECT_GT(separate.alpha.eq(0).sum().item<int64_t>(), 0);
  conv->eval();
  EXPECT_GT(conv->forward_with_attention(x, ring(), features).alpha.min().item<double>(), 0);
}

TEST_P(GraphLayers, ExplainBadInput) {
  const Tensor x = at::randn({4, 3}, device());
  const ops::GraphPlan loopless(ring(), 4, ops::Loops::kSkip);
  for (AnyModule& layer : layers()) {
    EXPECT_TRUE(fails_with([&] { layer.forward(x, edges({0, 9})); },
                           {"Conv: ", " 9", "out of range [0, 4)"}));
    EXPECT_TRUE(
        fails_with([&] { layer.forward(x.slice(0, 1), loopless); }, {"Conv: the plan has 4"}));
  }
  EXPECT_TRUE(fails_with([&] { nn::GCNConv(5, 2)(x, ring()); },
                         {"GCNConv: x must be [nodes, 5]", "[4, 3]"}));
  EXPECT_TRUE(fails_with([&] { nn::GCNConv(3, 2)(x, loopless); }, {"GCNConv", "no self loops"}));
  EXPECT_TRUE(
      fails_with([&] { nn::GCNConv(3, 2)(x, ring(), floats({1})); }, {"edge_weight", "[6]"}));
  EXPECT_TRUE(
      fails_with([&] { nn::GATConv(3, 2)(x, ring(), x); }, {"edge_attr needs", "edge_dim"}));
  EXPECT_TRUE(fails_with(
      [] { nn::GCNConv(nn::GCNConvOptions(1, 1).normalize(false).add_self_loops(true))->eval(); },
      {"add_self_loops needs normalize"}));
  EXPECT_TRUE(
      fails_with([] { nn::SAGEConv(nn::SAGEConvOptions(1, 1).aggr("lstm"))->eval(); }, {"'lstm'"}));
  EXPECT_TRUE(fails_with([] { nn::GATConv(1, 1, 0)->eval(); }, {"heads must be positive"}));
}

OFFGRID_ON_EACH_DEVICE(GraphLayers);

}  // namespace
}  // namespace offgrid::test
