// The CUDA kernels for messages against the same ops in float64 on the CPU, which the op table
// holds to their formulas.
#include "offgrid/nn/graph_attention.h"
#include "offgrid/ops/messages.h"
#include "offgrid/ops/neighbor_list.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/weights.h"

#include "support/gradcheck.h"
#include "support/kernels_run.h"

namespace offgrid::test {
namespace {

using OnEdges = std::function<Tensor(const Tensors&, const ops::Edges&)>;

// The same graph on the CPU and on the GPU.
struct TwinGraph {
  int64_t nodes;
  ops::GraphPlan on_cpu;
  ops::GraphPlan on_gpu;

  [[nodiscard]] int64_t edges() const { return on_cpu.num_edges(); }
};

TwinGraph twins_of(const Tensor& list, int64_t nodes) {
  return {nodes, ops::GraphPlan(list, nodes), ops::GraphPlan(list.cuda(), nodes)};
}

// Rows of 255 to 257 edges and of several tiles, at both ends and in any order; then spare edges.
std::vector<TwinGraph> twin_graphs() {
  const Tensor degrees =
      at::cat({at::tensor({3, 255, 256, 0, 257, 900, 512, 600}), at::randint(40, {93}, at::kInt)});
  const Tensor ends = at::repeat_interleave(degrees.to(at::kLong));
  const auto shuffled = [&] { return ends.index({at::randperm(ends.numel(), at::kLong)}); };
  const Tensor pos = at::rand({37, 3}, at::kDouble);
  const auto padded = [](const Tensor& atoms) {
    return ops::neighbor_list(atoms, 0.5, {}, {}, {}, {.capacity = 1101}).plan;
  };
  return {twins_of(at::stack({shuffled(), shuffled()}), degrees.numel()),
          {37, padded(pos), padded(pos.cuda())}};
}

// The result, its gradients, and with `twice` those of the sum of their squares.
Tensors derivatives_of(const std::function<Tensor(const Tensors&)>& op, Tensors inputs,
                       bool twice) {
  for (Tensor& input : inputs) {
    input = input.detach().requires_grad_();
  }
  const Tensor y = op(inputs);
  const Tensor cotangent =
      (at::arange(y.numel(), y.options().dtype(at::kLong)) % 7 - 3).to(y.dtype()).view_as(y) / 4;
  Tensors all = torch::autograd::grad({y}, inputs, {cotangent}, /*retain_graph=*/true);
  all.insert(all.begin(), y);
  if (twice) {
    Tensor squares = at::zeros({}, y.options());
    for (const Tensor& slope :
         torch::autograd::grad({y}, inputs, {cotangent}, true, /*create_graph=*/true)) {
      squares = squares + slope.square().sum();
    }
    for (const Tensor& slope :
         torch::autograd::grad({squares}, inputs, {}, false, false, /*allow_unused=*/true)) {
      all.push_back(slope.defined() ? slope : at::zeros({}));
    }
  }
  return all;
}

class CudaMessageKernels : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }

  struct Expectation {
    at::ScalarType dtype;
    double error;  // relative, in the Euclidean norm
    std::string kernel;
    bool twice = false;
  };

  // It also runs twice, for the same bits.
  static void expect_accurate(const OnEdges& op, const Tensors& inputs, const TwinGraph& graph,
                              const Expectation& expected) {
    Tensors narrow;
    Tensors wide;
    for (const Tensor& input : inputs) {
      narrow.push_back(input.to(at::kCUDA, expected.dtype));
      wide.push_back(narrow.back().to(at::kCPU, at::kDouble));
    }
    const auto on_gpu = [&] {
      return derivatives_of([&](const Tensors& in) { return op(in, graph.on_gpu); }, narrow,
                            expected.twice);
    };
    Tensors actual;
    EXPECT_TRUE(has_kernel(kernels_of([&] { actual = on_gpu(); }), expected.kernel));
    const Tensors again = on_gpu();
    const Tensors exact = derivatives_of([&](const Tensors& in) { return op(in, graph.on_cpu); },
                                         wide, expected.twice);
    for (size_t i = 0; i < exact.size(); ++i) {
      SCOPED_TRACE(c10::str("result ", i, " in ", expected.dtype, " on ", graph.edges(), " edges"));
      EXPECT_LE((actual[i].to(exact[i].options()) - exact[i]).norm().item<double>() /
                    (exact[i].norm().item<double>() + 1e-30),
                expected.error);
      // Autograd adds the terms of a second derivative in no fixed order.
      EXPECT_TRUE(i > inputs.size() || same(again[i], actual[i]));
    }
  }
};

TEST_F(CudaMessageKernels, AttendInOnePass) {
  for (const TwinGraph& graph : twin_graphs()) {
    for (const auto& [heads, channels] : {std::pair(8, 32), {3, 5}, {1, 256}, {5, 40}}) {
      SCOPED_TRACE(c10::str(heads, " heads of ", channels));
      const auto rows = [&] { return at::randn({graph.nodes, heads, channels}); };
      const double scale = 2 / std::sqrt(channels);
      for (const Expectation& expected :
           {Expectation{at::kFloat, 2e-5, "attend_edges", /*twice=*/true},
            {at::kHalf, 2e-3, "attend_edges"},
            {at::kBFloat16, 1.5e-2, "attend_edges"}}) {
        expect_accurate(
            [](const Tensors& in, const ops::Edges& on) {
              return ops::gather_dot_attention(in[0], in[1], in[2], on);
            },
            {rows(), rows() * scale, rows()}, graph, expected);
        expect_accurate(
            [](const Tensors& in, const ops::Edges& on) {
              return ops::gather_additive_attention(in[0], in[1], in[2], on, 0.1);
            },
            {rows(), rows(), at::randn({heads, channels}) * scale}, graph, expected);
      }
    }
  }
}

// A team then takes several rows, for the gradient of `att`.
TEST_F(CudaMessageKernels, AttendOverManyNodes) {
  constexpr int64_t kNodes = 33'001;
  const auto rows = [] { return at::randn({kNodes, 4, 64}); };
  expect_accurate(
      [](const Tensors& in, const ops::Edges& on) {
        return ops::gather_additive_attention(in[0], in[1], in[2], on);
      },
      {rows(), rows(), at::randn({4, 64}) / 8},
      twins_of(at::randint(kNodes, {2, 50'000}, at::kLong), kNodes),
      {at::kFloat, 2e-5, "attend_edges"});
}

// The layers on one input are then a single node, which also sums the gradients of their biases.
TEST_F(CudaMessageKernels, ProjectManyNodes) {
  constexpr int64_t kNodes = 9001;
  const Tensor list = at::randint(kNodes, {2, 20'000}, at::kLong);
  const Tensor x = at::randn({2, kNodes, 4}, at::kDouble);
  const auto check = [&](auto layer, bool is_bipartite) {
    const auto gradients_on = [&](at::Device device, at::ScalarType dtype) {
      layer->to(device, dtype);
      Tensors inputs = train::unique_parameters(*layer);
      const Tensor both = inputs.emplace_back(x.to(device, dtype).detach().requires_grad_());
      const Tensor loss = [&] {
        const train::AutocastGuard autocast(
            at::kCUDA, dtype == at::kFloat ? std::optional(at::kHalf) : std::nullopt);
        Tensor y = layer(both[0], list.to(device), Tensor(), is_bipartite ? both[1] : Tensor());
        return y.relu_().to(dtype).square().sum() / 16;
      }();
      const bool twice = dtype == at::kDouble;
      const Tensors all = torch::autograd::grad({loss}, inputs, {}, twice, /*create_graph=*/twice);
      Tensors results{at::flatten_dense_tensors(all)};
      if (twice) {
        results.push_back(
            at::flatten_dense_tensors(torch::autograd::grad({results[0].square().sum()}, inputs)));
      }
      return results;
    };
    const Tensors expected = gradients_on(at::kCPU, at::kDouble);
    for (const auto& [dtype, error] : {std::pair(at::kDouble, 1e-11), {at::kFloat, 5e-3}}) {
      const Tensors actual = gradients_on(at::kCUDA, dtype);
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(close(actual[i].to(at::kDouble), expected[i], 0,
                          error * expected[i].abs().max().item<double>()))
            << layer->name() << i << dtype;
      }
    }
  };
  for (const bool is_bipartite : {false, true}) {
    check(nn::GATv2Conv(4, 3, 2), is_bipartite);
    check(nn::TransformerConv(4, 3, 2), is_bipartite);
  }
  check(nn::GATv2Conv(nn::GATv2ConvOptions(4, 3).share_weights(true)), false);
  check(nn::TransformerConv(nn::TransformerConvOptions(4, 3).bias(false)), false);
}

TEST_F(CudaMessageKernels, FilterAtAnyWidthAndDepth) {
  for (const TwinGraph& graph : twin_graphs()) {
    for (const auto& [channels, depth] : {std::pair(128, 21), {7, 1}, {72, 67}}) {
      SCOPED_TRACE(c10::str(channels, " channels from ", depth));
      const Tensor basis = at::randn({graph.edges(), depth});
      const Expectation expected{at::kFloat, 3e-6, "sum_filtered", /*twice=*/true};
      expect_accurate(
          [](const Tensors& in, const ops::Edges& on) {
            return ops::filter_conv(in[0], in[1], in[2], on);
          },
          {at::randn({graph.nodes, channels}), basis, at::randn({channels, depth})}, graph,
          expected);
      expect_accurate(
          [](const Tensors& in, const ops::Edges& on) {
            return ops::equivariant_filter_conv(in[0], in[1], in[2], in[3], on);
          },
          {at::randn({graph.nodes, 5, channels}), basis, at::randn({3 * channels, depth}),
           at::randn({graph.edges(), 3})},
          graph, expected);
    }
  }
}

// The kernel takes 128 channels at a time. Without a gradient for x, it leaves out its sums.
TEST_F(CudaMessageKernels, DifferentiateFiltersByThreeOperandsAtOnce) {
  const BackwardOnThisThread in_order;
  for (const TwinGraph& graph : twin_graphs()) {
    for (const auto& [channels, depth] : {std::pair(136, 24), {7, 1}, {64, 21}}) {
      SCOPED_TRACE(c10::str(channels, " channels from ", depth));
      const Tensor x = at::randn({graph.nodes, 5, channels});
      const Tensors inputs{at::randn({graph.edges(), depth}), at::randn({3 * channels, depth}),
                           at::randn({graph.edges(), 3}), x};
      const OnEdges op = [&](const Tensors& in, const ops::Edges& on) {
        return ops::equivariant_filter_conv(in.size() > 3 ? in[3] : x.to(in[0].options()), in[0],
                                            in[1], in[2], on);
      };
      const Expectation expected{at::kFloat, 3e-6, "joint_filter_derivatives",
                                 /*twice=*/channels < 64};
      expect_accurate(op, inputs, graph, expected);
      expect_accurate(op, {inputs.begin(), inputs.end() - 1}, graph, expected);
    }
  }
}

// The longest table does not fit in shared memory.
TEST_F(CudaMessageKernels, InterpolateFiltersInTablesOfAnySize) {
  for (const TwinGraph& graph : twin_graphs()) {
    for (const auto& [channels, rows] : {std::pair(128, 790), {5, 6}, {168, 9}, {40, 3000}}) {
      SCOPED_TRACE(c10::str(channels, " channels in ", rows, " rows"));
      expect_accurate(
          [](const Tensors& in, const ops::Edges& on) {
            return ops::tabulated_filter_conv(in[0], in[1], in[2], on);
          },
          {at::randn({graph.nodes, channels}), (at::rand({graph.edges()}) * 1.2 - 0.1) * (rows - 5),
           at::randn({rows, channels})},
          graph, {at::kFloat, 1e-5, "interpolate_filters", /*twice=*/true});
    }
  }
}

// The inputs are the edges, the two ends, the weights and the vectors.
struct MlpCase {
  int64_t width;
  int64_t layers;
  const char* activation;
  bool adds_input;

  [[nodiscard]] Tensors inputs(const TwinGraph& graph) const {
    return {at::randn({graph.edges(), width}), at::randn({graph.nodes, width}),
            at::randn({graph.nodes, width}), at::randn({layers, width, width}) / std::sqrt(width),
            at::randn({layers + 2, width})};
  }
  [[nodiscard]] ops::NormedMlp mlp(const Tensors& in) const {
    return {
        in[3].unbind(), in[4].slice(0, 0, layers).unbind(), activation, in[4][-2], in[4][-1], 1e-5,
        adds_input};
  }
  [[nodiscard]] OnEdges on_edges() const {
    return [*this](const Tensors& in, const ops::Edges& on) {
      return ops::edge_mlp(in[0], in[1], in[2], on, mlp(in));
    };
  }
};

TEST_F(CudaMessageKernels, RunAnEdgeMlpInOneKernel) {
  for (const TwinGraph& graph : twin_graphs()) {
    for (const MlpCase& shape : {MlpCase{128, 3, "silu", true},
                                 {64, 2, "silu", false},
                                 {128, 2, "relu", false},
                                 {64, 3, "relu", true},
                                 {64, 7, "silu", true}}) {
      SCOPED_TRACE(c10::str(shape.layers, " layers of ", shape.width, " with ", shape.activation));
      // Rounding tips some ReLUs, which moves a gradient by the root of their share.
      const bool tips = shape.activation == std::string_view("relu");
      const double roundings = std::sqrt(static_cast<double>(shape.layers));
      expect_accurate(shape.on_edges(), shape.inputs(graph), graph,
                      {at::kHalf, tips ? 4e-2 : 1.1e-3 * roundings, "fused_mlp"});
      expect_accurate(shape.on_edges(), shape.inputs(graph), graph,
                      {at::kBFloat16, tips ? 0.12 : 2e-2, "fused_mlp", /*twice=*/!tips});
    }
  }
}

TEST_F(CudaMessageKernels, RunAnMlpOnMoreRowsThanAChunkUnderAutocast) {
  const MlpCase shape{64, 2, "silu", true};
  const TwinGraph graph = twins_of(at::randint(5000, {2, 130'003}, at::kLong), 5000);
  const auto with_autocast = [](const OnEdges& op) {
    return [=](const Tensors& in, const ops::Edges& on) {
      const train::AutocastGuard autocast(at::kCUDA, at::kHalf);
      Tensor y = op(in, on);
      EXPECT_EQ(y.scalar_type(), in[0].scalar_type());
      return y;
    };
  };
  expect_accurate(with_autocast(shape.on_edges()), shape.inputs(graph), graph,
                  {at::kFloat, 2e-3, "fused_mlp"});
  const auto with_addend = [&](const Tensors& in, const ops::Edges& /*on*/) {
    return ops::normed_mlp(in[1], shape.mlp(in), in[2] + in[0][0]);
  };
  expect_accurate(with_autocast(with_addend), shape.inputs(graph), graph,
                  {at::kFloat, 2e-3, "fused_mlp"});
}

TEST_F(CudaMessageKernels, NormaliseOtherMlpsInOnePass) {
  const TwinGraph graph = twin_graphs().back();
  for (const MlpCase& shape :
       {MlpCase{8, 2, "relu", true}, {128, 3, "silu", false}, {520, 2, "silu", true}}) {
    expect_accurate(shape.on_edges(), shape.inputs(graph), graph,
                    {at::kFloat, 1e-5, "layer_norm", /*twice=*/true});
  }
  const MlpCase wide{512, 2, "silu", true};
  expect_accurate(wide.on_edges(), wide.inputs(graph), graph, {at::kBFloat16, 2e-2, "layer_norm"});
}

}  // namespace
}  // namespace offgrid::test
