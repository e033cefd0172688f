// The modules' values are checked against the reference files; here is how they behave as modules.
#include <torch/nn/modules.h>

#include "offgrid/offgrid.h"

#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using torch::nn::Linear;
using torch::nn::Sequential;

class Modules : public DeviceTest {
 protected:
  static Tensor rows() { return floats({1, 2, 3, 4, 5, 7}).view({3, 2}); }
  static Tensor edges() { return longs({0, 1, 1, 2, 2, 0}).view({2, 3}); }
  static Sequential mlp() {
    Sequential layers(Linear(2, 4), torch::nn::Tanh(), Linear(4, 2));
    return layers;
  }

  template <class Holder, class Call>
  static void expect_independent_clone(Holder module, const Call& call) {
    module->to(device());
    Holder copy(std::dynamic_pointer_cast<typename Holder::ContainedType>(module->clone()));
    const Tensor expected = call(module);
    EXPECT_TRUE(close(call(copy), expected, 1e-6, 1e-6));
    EXPECT_EQ(copy->named_parameters().keys(), module->named_parameters().keys());

    const at::NoGradGuard no_grad;
    for (const Tensor& parameter : copy->parameters()) {
      parameter.mul_(-2);
    }
    EXPECT_TRUE(close(call(module), expected, 1e-6, 1e-6));
    EXPECT_FALSE(close(call(copy), expected, 1e-3, 1e-3));
  }
};

TEST_P(Modules, ScatterPoolTakesAnIndexAnIndptrOrAPlan) {
  nn::ScatterPool pool("mean");
  const Tensor index = longs({0, 1, 1});
  EXPECT_TRUE(holds(pool(rows(), index), {1, 2, 4, 5.5}));
  EXPECT_TRUE(holds(pool(rows(), index, 3), {1, 2, 4, 5.5, 0, 0}));
  EXPECT_TRUE(holds(pool(rows(), ops::IndexPlan(index)), {1, 2, 4, 5.5}));
  EXPECT_TRUE(holds(pool(rows(), ops::Groups::from_indptr(longs({0, 1, 3}))), {1, 2, 4, 5.5}));
  EXPECT_TRUE(holds(nn::ScatterPool("max", -1)(rows(), longs({0, 0})), {2, 4, 7}));
}

TEST_P(Modules, GlobalPoolsTreatAllRowsAsOneGraphByDefault) {
  EXPECT_TRUE(same(nn::global_add_pool(rows()), floats({9, 13}).view({1, 2})));
  EXPECT_TRUE(same(nn::global_max_pool(rows(), Tensor()), floats({5, 7}).view({1, 2})));
  EXPECT_TRUE(same(nn::global_mean_pool(floats({1, 2})), floats({1.5})));
  EXPECT_TRUE(same(nn::global_add_pool(floats({1, 2, 4}), longs({1, 0, 1})), floats({2, 5})));
  EXPECT_EQ(nn::global_mean_pool(rows().expand({4, 3, 2})).sizes(), at::IntArrayRef({4, 1, 2}));
}

TEST_P(Modules, WorkInSequential) {
  const Tensor index = longs({1, 0, 1});
  Sequential pool(nn::ScatterPool("sum"), torch::nn::ReLU());
  EXPECT_TRUE(holds(pool->forward(rows(), index), {3, 4, 6, 9}));
  EXPECT_TRUE(holds(pool->forward(rows(), index, 3), {3, 4, 6, 9, 0, 0}));
  EXPECT_TRUE(holds(pool->forward(rows(), ops::IndexPlan(index), int64_t{2}), {3, 4, 6, 9}));

  Sequential conv(nn::GINConv(torch::nn::Identity(), nn::GINConvOptions().eps(1)),
                  torch::nn::ReLU());
  conv->to(device());
  EXPECT_TRUE(holds(conv->forward(rows(), edges()), {5, 8, 6, 8, 14, 20}));
}

TEST_P(Modules, CloneDeeply) {
  const auto pool = [](auto& module) { return module(rows(), longs({1, 0, 1})); };
  expect_independent_clone(nn::AttentionalAggregation(Linear(2, 1), mlp()), pool);
  expect_independent_clone(nn::SoftmaxAggregation(nn::SoftmaxAggregationOptions().learn(true)),
                           pool);
  expect_independent_clone(nn::GINConv(mlp(), nn::GINConvOptions().eps(0.5).train_eps(true)),
                           [](auto& module) { return module(rows(), edges()); });
}

TEST_P(Modules, AreTwiceDifferentiable) {
  nn::GINConv conv(mlp());
  nn::AttentionalAggregation pool(mlp());
  conv->to(device(), at::kDouble);
  pool->to(device(), at::kDouble);
  const Function network = [&](const Tensors& in) {
    return Tensors{pool(conv(in[0], edges()), longs({1, 0, 1}), 2)};
  };
  EXPECT_TRUE(gradcheck(network, {rows().to(at::kDouble) / 7}));
  EXPECT_TRUE(gradgradcheck(network, {rows().to(at::kDouble) / 7}));
}

TEST_P(Modules, GiveResultsThatMayChangeInPlace) {
  const auto expect_in_place = [](auto module, at::IntArrayRef sizes, const auto&... rest) {
    module->to(device());
    module->eval();
    const Tensor x = at::randn(sizes, device()).requires_grad_();
    const Tensor expected = gradient(module(x, rest...).relu(), x);
    EXPECT_TRUE(close(gradient(module(x, rest...).relu_(), x), expected, 1e-5, 1e-6)) << *module;
  };
  expect_in_place(nn::GATConv(nn::GATConvOptions(2, 3).heads(2).bias(false)), {3, 2}, edges());
  for (const int64_t out : {1, 4}) {
    expect_in_place(nn::GCNConv(nn::GCNConvOptions(2, out).bias(false)), {3, 2}, edges());
    expect_in_place(nn::GCNConv(nn::GCNConvOptions(2, out).bias(false).cached(true)), {5, 3, 2},
                    edges());
    expect_in_place(nn::SAGEConv(nn::SAGEConvOptions(2, out).bias(false).root_weight(false)),
                    {3, 2}, edges());
    using Disco = nn::DiscreteContinuousConvS2Options;
    expect_in_place(nn::DiscreteContinuousConvS2(Disco(2, out, {5, 8}, {5, 8}).bias(false)),
                    {1, 2, 5, 8});
    expect_in_place(nn::DiscreteContinuousConvTransposeS2(Disco(2, out, {5, 8}, {9, 16})),
                    {1, 2, 5, 8});
  }
  const Tensor index = longs({1, 0, 1});
  for (const char* reduce : {"sum", "mean", "max", "mul", "div"}) {
    expect_in_place(nn::ScatterPool(reduce), {3, 2}, index);
  }
  expect_in_place(nn::SoftmaxAggregation(), {3, 2}, index);
  expect_in_place(nn::AttentionalAggregation(Linear(2, 1)), {3, 2}, index);
  expect_in_place(nn::MraSelfAttention(nn::MraOptions().hidden_size(8).num_attention_heads(2)),
                  {1, 40, 8});
  expect_in_place(nn::QuadratureS2(5, 8), {2, 5, 8});
  expect_in_place(nn::GroupAll(), {2, 5, 3});
}

TEST_P(Modules, ExplainBadInput) {
  nn::GINConv conv(mlp());
  nn::AttentionalAggregation attention(Linear(2, 3));
  nn::SoftmaxAggregation softmax(nn::SoftmaxAggregationOptions().learn(true).channels(5));
  conv->to(device());
  attention->to(device());
  EXPECT_TRUE(fails_with([&] { conv(rows(), edges().t()); }, {"GINConv", "[2, E]", "[3, 2]"}));
  EXPECT_TRUE(fails_with([&] { conv(rows(), edges() + 1); }, {" 3", "out of range [0, 3)"}));
  EXPECT_TRUE(fails_with([&] { attention(rows(), longs({0, 0, 1})); }, {"gate must be 1 wide"}));
  EXPECT_TRUE(fails_with([&] { softmax(rows(), longs({0, 0, 1})); }, {"must have 5 channels"}));
}

OFFGRID_ON_EACH_DEVICE(Modules);

TEST(ModuleOptions, AreChecked) {
  using Options = nn::SoftmaxAggregationOptions;
  EXPECT_TRUE(fails_with([] { nn::ScatterPool("median")->eval(); }, {"ScatterPool", "'median'"}));
  EXPECT_TRUE(
      fails_with([] { nn::SoftmaxAggregation(Options().learn(true).semi_grad(true))->eval(); },
                 {"semi_grad"}));
  EXPECT_TRUE(fails_with([] { nn::SoftmaxAggregation(Options().channels(4))->eval(); },
                         {"channels", "learn"}));
  EXPECT_TRUE(fails_with([] { nn::GINConv(nn::Subnetwork())->eval(); }, {"nn must be a module"}));
}

TEST(ModuleState, KeepsEpsEitherWayAndSharesTheCallersNetwork) {
  const Linear linear(2, 2);
  const nn::GINConv fixed(linear);
  const nn::GINConv trained(linear, nn::GINConvOptions().train_eps(true));
  EXPECT_EQ(fixed->named_buffers().keys(), Names{"eps"});
  EXPECT_EQ(trained->named_parameters().keys(), (Names{"eps", "nn.weight", "nn.bias"}));
  EXPECT_TRUE(fixed->named_parameters()["nn.weight"].is_same(linear->weight));
}

TEST(ModuleState, Prints) {
  EXPECT_EQ(c10::str(nn::ScatterPool("max")), "offgrid::nn::ScatterPool(reduce=max, dim=-2)");
  EXPECT_EQ(c10::str(nn::SoftmaxAggregation()),
            "offgrid::nn::SoftmaxAggregation(t=1, learn=false, semi_grad=false, channels=1)");
  EXPECT_TRUE(
      c10::str(nn::GINConv(Linear(2, 2)))
          .starts_with("offgrid::nn::GINConv(eps=0, train_eps=false)(\n  (nn): torch::nn::Linear"));
}

}  // namespace
}  // namespace offgrid::test
