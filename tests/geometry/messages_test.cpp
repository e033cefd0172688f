// The fused messages across their tiles, on hubs and on spare edges, and the layers on top of them.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>

#include "offgrid/models/mesh_graph_net.h"
#include "offgrid/offgrid.h"
#include "offgrid/train/autocast.h"

#include "geometry/plain.h"
#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using torch::nn::Linear;
using torch::nn::Sequential;

constexpr int64_t kMessageNodes = 40;

// An op on given edges, beside its formula. `by_edge` lists the inputs with a row for each edge.
struct MessageOp {
  const char* name;
  Tensors inputs;
  std::vector<size_t> by_edge;
  std::function<Tensor(const Tensors&, const ops::Edges&)> run;
  std::function<Tensor(const Tensors&, const Tensor&)> formula;
};

std::vector<MessageOp> message_ops(int64_t edges, int64_t channels, int64_t depth) {
  using In = const Tensors&;
  using On = const ops::Edges&;
  using List = const Tensor&;
  constexpr int64_t kNodes = kMessageNodes;
  const auto values = [](at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); };
  const Tensor features = values({edges, depth});
  const Tensor x = values({kNodes, channels});
  const Tensor heads = values({kNodes, 3, channels});
  const Tensor wide = values({3 * channels, depth}) / std::sqrt(depth);
  const Tensor narrow = wide.slice(0, 0, channels);
  return {
      {"additive_scores",
       {heads, heads.flip(0), values({3, channels}), features, wide},
       {3},
       [](In in, On on) { return ops::additive_scores(in[0], in[1], in[2], on, in[3], in[4]); },
       [](In in, List list) {
         return plain::additive_scores(in[0], in[1], in[2], list, in[3], in[4]);
       }},
      {"gather_relu_sum",
       {x, features, narrow},
       {1},
       [](In in, On on) { return ops::gather_relu_sum(in[0], in[1], on, in[2]); },
       [](In in, List list) { return plain::gather_relu_sum(in[0], in[1], list, in[2], kNodes); }},
      {"gather_relu_sum without a weight",
       {x, values({edges, channels})},
       {1},
       [](In in, On on) { return ops::gather_relu_sum(in[0], in[1], on); },
       [](In in, List list) { return plain::gather_relu_sum(in[0], in[1], list, {}, kNodes); }},
      {"filter_conv",
       {x, features, narrow},
       {1},
       [](In in, On on) { return ops::filter_conv(in[0], in[1], in[2], on); },
       [](In in, List list) { return plain::filter_conv(in[0], in[1], in[2], {}, list, kNodes); }},
      {"equivariant_filter_conv",
       {values({kNodes, 5, channels}), features, wide, values({edges, 3})},
       {1, 3},
       [](In in, On on) { return ops::equivariant_filter_conv(in[0], in[1], in[2], in[3], on); },
       [](In in, List list) {
         return plain::filter_conv(in[0], in[1], in[2], in[3], list, kNodes);
       }}};
}

Tensors converted(Tensors tensors, at::Device device, at::ScalarType dtype) {
  for (Tensor& tensor : tensors) {
    tensor = tensor.to(device, dtype);
  }
  return tensors;
}

// The result, and then its gradients.
Tensors both_ways(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs) {
  const Tensor y = function(inputs);
  const Tensor cotangent =
      (at::arange(y.numel(), y.options().dtype(at::kLong)) % 5 - 2).to(y.dtype()).view_as(y);
  Tensors all =
      gradients([&](const Tensors& in) { return Tensors{function(in)}; }, inputs, cotangent);
  all.insert(all.begin(), y);
  return all;
}

void expect_near(const Tensors& actual, const Tensors& expected, double share) {
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(actual[i], expected[i], 0, share * expected[i].abs().max().item<double>()))
        << "result " << i;
  }
}

using FusedMessages = DeviceTest;

// Rows of 255 to 257 edges and of several tiles, at both ends, in any order.
TEST_P(FusedMessages, MatchTheirFormulasOnHubsInEveryDtype) {
  const Tensor degrees =
      at::cat({at::tensor({3, 255, 256, 0, 257, 900, 512}), at::randint(9, {33}, at::kInt)});
  const Tensor ends = at::repeat_interleave(degrees.to(at::kLong));
  const auto shuffled = [&] { return ends.index({at::randperm(ends.numel(), at::kLong)}); };
  const Tensor list = at::stack({shuffled(), shuffled()});
  const ops::GraphPlan plan(list.to(device()), kMessageNodes);
  for (const auto& [dtype, share] : {std::pair(at::kDouble, 1e-12),
                                     {at::kFloat, 1e-5},
                                     {at::kHalf, 1e-3},
                                     {at::kBFloat16, 8e-3}}) {
    for (const MessageOp& op :
         message_ops(ends.numel(), dtype == at::kFloat ? 20 : 16, dtype == at::kHalf ? 8 : 29)) {
      SCOPED_TRACE(c10::str(op.name, " in ", dtype));
      const Tensors inputs = converted(op.inputs, device(), dtype);
      expect_near(both_ways([&](const Tensors& in) { return op.run(in, plan); }, inputs),
                  both_ways([&](const Tensors& in) { return op.formula(in, list); },
                            converted(inputs, at::kCPU, at::kDouble)),
                  share);
    }
  }
}

TEST_P(FusedMessages, NeitherReadNorTeachSpareEdges) {
  const Tensor pos = at::rand({kMessageNodes, 3}, device());
  const ops::NeighborList exact = ops::neighbor_list(pos, 0.6);
  const int64_t edges = exact.shifts.size(0);
  const ops::GraphPlan padded =
      ops::neighbor_list(pos, 0.6, {}, {}, {}, {.capacity = edges + 301}).plan;
  for (const MessageOp& op : message_ops(edges, 8, 5)) {
    SCOPED_TRACE(op.name);
    Tensors inputs = converted(op.inputs, device(), at::kDouble);
    Tensors expected = both_ways([&](const Tensors& in) { return op.run(in, exact.plan); }, inputs);
    for (const size_t i : op.by_edge) {
      inputs[i] = at::constant_pad_nd(inputs[i], {0, 0, 0, 301}, kNan);
      expected[i + 1] = at::constant_pad_nd(expected[i + 1], {0, 0, 0, 301});
    }
    if (expected[0].size(0) == edges) {
      expected[0] = at::constant_pad_nd(expected[0], {0, 0, 0, 301});
    }
    expect_near(both_ways([&](const Tensors& in) { return op.run(in, padded); }, inputs), expected,
                1e-12);
  }
}

TEST_P(FusedMessages, KeepNanOnSpareEdgesOutOfWeightsAndTables) {
  const ops::NeighborList list =
      ops::neighbor_list(at::rand({9, 3}, device()), 0.6, {}, {}, {}, {.capacity = 80});
  const Tensor spare = at::arange(80, device()) >= list.count;
  const Tensor x = at::randn({9, 8}, device());
  nn::MeshEdgeBlock block(8, 8, nn::MeshBlockOptions().hidden_dim(8));
  block->to(device());
  const Tensor edges =
      block(at::randn({80, 8}, device()).masked_fill(spare.unsqueeze(1), kNan), x, list.plan);
  EXPECT_TRUE(edges.index({spare}).eq(0).all().item<bool>());
  const Tensor table = at::randn({9, 8}, device()).requires_grad_();
  const Tensor y = ops::tabulated_filter_conv(x, at::rand({80}, device()).masked_fill(spare, kNan),
                                              table, list.plan);
  Tensors weights = block->parameters();
  weights.push_back(table);
  for (const Tensor& slope : torch::autograd::grad({edges.square().sum() + y.sum()}, weights)) {
    EXPECT_TRUE(slope.isfinite().all().item<bool>());
  }
}

// Target 0 is a hub whose scores are all huge, target 1 has such scores too, and target 2 masks an
// edge.
TEST_P(FusedMessages, AttendWithHugeAndInfiniteScores) {
  const Tensor sources =
      at::cat({at::arange(700) % 3 * (at::arange(700) > 300), at::tensor({0L, 1L, 3L, 4L})});
  const Tensor list =
      at::stack({sources, at::cat({at::zeros({700}, at::kLong), at::tensor({1L, 1L, 2L, 2L})})});
  const Tensor keys = at::zeros({5, 1, 24}, at::kDouble);
  keys.select(2, 0).copy_(at::tensor({-1e9, -1e9, -1e9, -HUGE_VAL, 1.0}).unsqueeze(1));
  const Tensor values = at::randn({5, 1, 24}, at::kDouble);
  const auto outcome = [&](at::Device on, at::ScalarType dtype) {
    return both_ways(
        [&](const Tensors& in) {
          return ops::gather_dot_attention(keys.to(on, dtype), at::ones_like(in[0]).slice(0, 0, 3),
                                           in[0], list.to(on));
        },
        {values.to(on, dtype)});
  };
  expect_near(outcome(device(), at::kFloat), outcome(at::kCPU, at::kDouble), 1e-5);
}

TEST_P(FusedMessages, NameWhatIsWrongWithAnMlp) {
  const Tensor x = at::randn({5, 4}, device());
  const Tensor vector = at::ones({3}, device());
  const ops::NormedMlp good{{at::randn({3, 4}, device())}, {vector}, "relu", vector, vector};
  const auto fails = [&](const auto& spoil, const Names& words) {
    ops::NormedMlp mlp = good;
    spoil(mlp);
    return fails_with([&] { ops::normed_mlp(x, mlp); }, words);
  };
  using Mlp = ops::NormedMlp&;
  EXPECT_TRUE(
      fails([](Mlp mlp) { mlp.adds_input = true; }, {"normed_mlp", "4 channels", "result of 3"}));
  EXPECT_TRUE(fails([](Mlp mlp) { mlp.biases.clear(); }, {"a bias for each"}));
  EXPECT_TRUE(fails([](Mlp mlp) { mlp.activation = "gelu"; }, {"'gelu'"}));
  EXPECT_TRUE(
      fails([](Mlp mlp) { mlp.weights[0] = mlp.weights[0].t(); }, {"weight 0", "[out, in]"}));
  EXPECT_TRUE(fails_with([&] { ops::normed_mlp(x, good, x); }, {"addend"}));
  const Tensor nodes = at::ones({2, 3}, device());
  EXPECT_TRUE(fails_with([&] { ops::edge_mlp(x, nodes, nodes, longs({0, 1}).view({2, 1}), good); },
                         {"edge_mlp", "[E, in]"}));
}

TEST_P(FusedMessages, HaveThirdDerivativesOfFilters) {
  const Tensor list = at::randint(kMessageNodes, {2, 30}, at::kLong).to(device());
  const MessageOp op = message_ops(30, 2, 2).back();
  const Function run = [&](const Tensors& in) { return Tensors{op.run(in, list).square()}; };
  const Function slope = [&](const Tensors& in) {
    return Tensors{gradients(run, in, at::ones({kMessageNodes, 4, 2}, in[0].options()), true)[3]};
  };
  EXPECT_TRUE(gradgradcheck(slope, converted(op.inputs, device(), at::kDouble)));
}

OFFGRID_ON_EACH_DEVICE(FusedMessages);

class GeometryLayers : public DeviceTest {
 protected:
  static Tensor rows(int64_t count, int64_t channels) {
    return at::randn({count, channels}, at::kDouble).to(device());
  }
  static Tensor edges() { return at::randint(7, {2, 20}, at::kLong).to(device()); }

  // Calls check(layer) for each layer that takes (x, edges, edge_attr), in float64.
  template <class Check>
  static void for_each_layer(const Check& check) {
    const auto on_device = [&](auto layer) {
      SCOPED_TRACE(layer->name());
      layer->to(device(), at::kDouble);
      check(layer);
    };
    on_device(nn::GATConv(nn::GATConvOptions(4, 3).heads(2).edge_dim(2)));
    on_device(nn::GATv2Conv(nn::GATv2ConvOptions(4, 3).heads(2).edge_dim(2).share_weights(true)));
    on_device(
        nn::TransformerConv(nn::TransformerConvOptions(4, 3).heads(2).edge_dim(2).beta(true)));
    on_device(nn::GINEConv(Sequential(Linear(4, 3), torch::nn::Tanh()),
                           nn::GINEConvOptions().edge_dim(2)));
  }
};

TEST_P(GeometryLayers, HaveSecondDerivatives) {
  const Tensor list = edges();
  for_each_layer([&](auto layer) {
    EXPECT_TRUE(gradgradcheck([&](const Tensors& in) { return Tensors{layer(in[0], list, in[1])}; },
                              {rows(7, 4), rows(20, 2)}));
  });
}

TEST_P(GeometryLayers, CloneAndRunUnderAutocast) {
  const Tensor list = edges();
  const Tensor x = rows(7, 4).to(at::kFloat).requires_grad_();
  const Tensor edge_attr = rows(20, 2).to(at::kFloat);
  for_each_layer([&](auto layer) {
    layer->to(at::kFloat);
    const auto copy =
        std::dynamic_pointer_cast<typename decltype(layer)::ContainedType>(layer->clone());
    const Tensor expected = layer(x, list, edge_attr);
    EXPECT_TRUE(same(copy->forward(x, list, edge_attr), expected));
    Tensor y;
    {
      const train::AutocastGuard autocast(device().type(), at::kBFloat16);
      y = layer(x, list, edge_attr);
    }
    EXPECT_TRUE(close(y, expected, 0.05, 0.05));
    EXPECT_TRUE(gradient(y, x).isfinite().all().item<bool>());
  });
}

TEST_P(GeometryLayers, RefuseModulesThatTheyWouldIgnore) {
  const Tensor x = at::ones({7, 4}, device());
  nn::MeshGraphMLP mlp(4, 4, nn::MeshBlockOptions().hidden_dim(4));
  mlp->to(device());
  mlp->model->push_back(torch::nn::Tanh());
  EXPECT_TRUE(fails_with([&] { mlp(x); }, {"Linear layers with silu"}));
  nn::CFConv conv(nn::SchNetLayerOptions{4, 4, 3});
  conv->to(device());
  conv->nn->push_back(torch::nn::Tanh());
  EXPECT_TRUE(
      fails_with([&] { conv(x, edges(), nn::expand_lengths(at::ones({20}, device()), 3, 2)); },
                 {"CFConv", "three modules"}));
}

TEST_P(GeometryLayers, FillTheLoopsOfABipartiteGraph) {
  nn::GATv2Conv layer(nn::GATv2ConvOptions({4, 5}, 3).edge_dim(2));
  layer->to(device(), at::kDouble);
  const nn::GATConvOutput result =
      layer->forward_with_attention(rows(2, 4), longs({1, 3}).view({2, 1}), rows(1, 2), rows(4, 5));
  EXPECT_TRUE(holds(result.edge_index, {1, 0, 1, 3, 0, 1}));
  EXPECT_TRUE(holds(result.alpha, {1, 1, 1}));
}

TEST_P(GeometryLayers, RefuseEdgeFeaturesWithoutEdgeDim) {
  const Tensor x = at::ones({7, 4}, device());
  const Tensor edge_attr = at::ones({20, 2}, device());
  EXPECT_TRUE(
      fails_with([&] { nn::GATv2Conv(4, 3)(x, edges(), edge_attr); }, {"GATv2Conv", "edge_dim"}));
  EXPECT_TRUE(fails_with([&] { nn::TransformerConv(4, 3)(x, edges(), edge_attr); },
                         {"TransformerConv", "edge_dim"}));
  EXPECT_TRUE(fails_with([&] { nn::GINEConv(Linear(4, 3))(x, edges(), edge_attr); },
                         {"GINEConv", "[20, 4]"}));
}

// An identity at the end of the network makes the layer run it on every edge.
TEST_P(GeometryLayers, TrainEdgeConvOnNodesAsOnEdges) {
  Sequential fused(Linear(8, 6), torch::nn::BatchNorm1d(6), torch::nn::LeakyReLU());
  fused->to(device(), at::kDouble);
  fused->named_parameters()["1.weight"].detach().normal_();
  Sequential unfused(std::dynamic_pointer_cast<torch::nn::SequentialImpl>(fused->clone()));
  unfused->push_back(torch::nn::Identity());
  const Tensor list = edges();
  const Tensors inputs{rows(9, 4), rows(8, 4)};
  std::vector<Tensors> outcomes;
  for (const Sequential& network : {fused, unfused}) {
    nn::EdgeConv layer(network);
    Tensors& outcome = outcomes.emplace_back(
        both_ways([&](const Tensors& in) { return layer(in[0], list, in[1]); }, inputs));
    layer(inputs[0], list).square().sum().backward();
    outcome.push_back(network->parameters()[0].grad());
    outcome.push_back(network->parameters()[2].grad());
    std::ranges::move(network->buffers(), std::back_inserter(outcome));
  }
  expect_near(outcomes[0], outcomes[1], 1e-10);
}

TEST_P(GeometryLayers, KeepSpareEdgesOutOfEdgeConvsStatistics) {
  const Tensor pos = rows(12, 3);
  for (const char* aggr : {"max", "mean"}) {
    nn::EdgeConv layer(Sequential(Linear(6, 4), torch::nn::BatchNorm1d(4)), aggr);
    layer->to(device(), at::kDouble);
    const auto outcome = [&](const ops::NeighborListOptions& options) {
      const ops::GraphPlan plan = ops::neighbor_list(pos, 2, {}, {}, {}, options).plan;
      return both_ways([&](const Tensors& in) { return layer(in[0], plan); }, {pos});
    };
    expect_near(outcome({.capacity = 200}), outcome({}), 1e-10);
  }
}

TEST_P(GeometryLayers, KeepEdgeConvsOffsetsUnderAutocast) {
  const Tensor pos = at::rand({300, 3}, device()) + 50;
  const Tensor list = ops::knn_graph(pos, 8);
  Sequential network(Linear(6, 8), torch::nn::ReLU());
  network->parameters()[0].detach().narrow(1, 0, 3).zero_();
  nn::EdgeConv layer(network);
  layer->to(device());
  const Tensor exact = layer(pos, list);
  const train::AutocastGuard autocast(device().type(), at::kBFloat16);
  const Tensor rounded = layer(pos, list);
  EXPECT_EQ(rounded.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(close(rounded.to(at::kFloat), exact, 1e-2, 1e-4));
}

TEST_P(GeometryLayers, CheckpointMeshGraphNetWithoutChangingAValue) {
  const Tensor list = edges();
  const Tensors inputs{rows(7, 4), rows(20, 2)};
  std::vector<Tensors> outcomes;
  for (const int64_t segments : {0, 2, 3}) {
    at::manual_seed(1);
    models::MeshGraphNet network(
        models::MeshGraphNetConfig{.input_dim_nodes = 4,
                                   .input_dim_edges = 2,
                                   .output_dim = 3,
                                   .processor_size = 3,
                                   .hidden_dim_processor = 8,
                                   .num_processor_checkpoint_segments = segments});
    network->to(device(), at::kDouble);
    const Tensor y = network(inputs[0], inputs[1], list);
    outcomes.push_back(torch::autograd::grad({y.square().sum()}, network->parameters()));
    outcomes.back().push_back(y);
    expect_near(outcomes.back(), outcomes.front(), 1e-13);
  }
}

OFFGRID_ON_EACH_DEVICE(GeometryLayers);

using Collating = DeviceTest;

TEST_P(Collating, RefusesWhatItWouldGetWrong) {
  const ops::GraphData graph{2, {{"frame_index", longs({7})}}};
  EXPECT_TRUE(fails_with([&] { ops::collate({graph, graph}); },
                         {"'frame_index'", "7", "2 nodes", "kRows"}));
  EXPECT_TRUE(holds(ops::collate({graph, graph}, {.joins = {{"frame_index", ops::Join::kRows}}})
                        .attributes.at("frame_index"),
                    {7, 7}));
  EXPECT_TRUE(fails_with([&] { ops::collate({{2, {}}, graph}); },
                         {"graph 1 has 'frame_index'", "graph 0"}));
  EXPECT_TRUE(
      fails_with([&] { ops::collate({{1, {{"y", floats({1})}}}, {1, {{"y", longs({1})}}}}); },
                 {"'y' of graph 1"}));
  const ops::GraphData narrow{100, {{"edge_index", longs({99}, at::kChar)}}};
  EXPECT_TRUE(fails_with([&] { ops::collate({narrow, narrow}); }, {"edge_index", "199"}));
}

TEST_P(Collating, RaisesGroupsPastThoseOfEarlierGraphs) {
  const auto graph = [](const std::vector<int64_t>& groups) {
    return ops::GraphData{1, {{"motif_batch", longs(groups, at::kInt)}}};
  };
  const Tensor joined = ops::collate({graph({0, 2}), graph({}), graph({1, 0}), graph({0})})
                            .attributes.at("motif_batch");
  EXPECT_TRUE(holds(joined, {0, 2, 4, 3, 5}));
  EXPECT_EQ(joined.scalar_type(), at::kInt);
}

OFFGRID_ON_EACH_DEVICE(Collating);

}  // namespace
}  // namespace offgrid::test
