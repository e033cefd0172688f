// Tensors of more than 2^31 elements. These need OFFGRID_LARGE=1 and a GPU with 80 GB.
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/autograd.h>

#include "offgrid/offgrid.h"

#include "stress/problems.h"

namespace offgrid::test {
namespace {

class Large : public testing::Test {
 protected:
  void SetUp() override {
    if (environment("OFFGRID_LARGE") != "1") {
      GTEST_SKIP() << "set OFFGRID_LARGE=1";
    }
    require_device(at::kCUDA);
  }

  static at::TensorOptions of(at::ScalarType dtype) { return at::device(at::kCUDA).dtype(dtype); }
};

TEST_F(Large, ScatterMaxOfWideRows) {
  constexpr int64_t kRows = 12'500'000;
  constexpr int64_t kWidth = 176;
  constexpr int64_t kGroups = 1000;
  const Tensor x = at::rand({kRows, kWidth}, of(at::kFloat)).requires_grad_();
  const auto [values, arg] = ops::scatter_max(x, at::arange(kRows, of(at::kLong)) % kGroups, 0);
  EXPECT_TRUE(same(values, x.detach().view({-1, kGroups, kWidth}).amax(0)));
  EXPECT_TRUE(same(x.gather(0, arg), values));
  const Tensor grad = gradient(values, x);
  EXPECT_TRUE(grad.gather(0, arg).eq(1).all().item<bool>());
  EXPECT_EQ(grad.sum().item<double>(), kGroups * kWidth);
}

TEST_F(Large, SoftmaxOfWideRows) {
  const Tensor x = at::randn({12'500'000, 176}, of(at::kBFloat16));
  const Tensor y = ops::scatter_softmax(x, at::arange(x.size(0), of(at::kInt)).floor_divide(10), 0);
  const Tensor last = x.slice(0, -1000).view({100, 10, 176}).to(at::kFloat);
  EXPECT_TRUE(close(y.slice(0, -1000), last.softmax(1).flatten(0, 1), 0x1p-8, 0));
}

TEST_F(Large, OneColumnOfManyRows) {
  constexpr int64_t kRows = (int64_t{1} << 31) + 1000;
  const Tensor indptr = at::tensor({int64_t{0}, int64_t{5}, kRows - 10, kRows}).cuda();
  const Tensor index = ops::expand_indptr(indptr, at::kInt, {}, kRows);
  EXPECT_TRUE(holds(index.slice(0, -11, -9), {1, 2}));
  EXPECT_TRUE(same(ops::index_to_indptr(index, 3, at::kLong), indptr));

  const Tensor x = at::zeros({kRows}, of(at::kHalf));
  x[kRows - 20] = 3;
  x[kRows - 2] = 5;
  EXPECT_TRUE(holds(ops::segment_sum_csr(x, indptr), {0, 3, 5}));
  EXPECT_TRUE(holds(ops::scatter_sum(x, index, 0, {}, 3), {0, 3, 5}));
  EXPECT_TRUE(holds(std::get<1>(ops::segment_max_csr(x, indptr)), {0, kRows - 20, kRows - 2}));
  EXPECT_TRUE(holds(std::get<1>(ops::scatter_max(x, index, 0, {}, 3)), {0, kRows - 20, kRows - 2}));
  EXPECT_TRUE(holds(ops::gather_csr(x.slice(0, -3), indptr).slice(0, -11, -9), {5, 0}));
}

TEST_F(Large, GatherAlongEdgesOfWideRows) {
  constexpr int64_t kNodes = 12'500'000;
  const Tensor x = at::randint(-9, 10, {kNodes, 2, 88}, of(at::kBFloat16)).requires_grad_();
  const Tensor nodes = at::arange(kNodes, of(at::kInt));
  const ops::GraphPlan plan(at::stack({nodes, nodes.roll(-1)}), kNodes, ops::Loops::kSkip);
  const Tensor weight = at::ones({kNodes, 2}, of(at::kFloat)).requires_grad_();
  const auto ends = [](const Tensor& rows) {
    return at::cat({rows.slice(0, 0, 99), rows.slice(0, -99)});
  };
  const Tensor expected = ends(x.detach().roll(1, 0));
  for (const char* reduce : {"sum", "max"}) {
    const Tensor y = ops::gather_reduce(x, plan, weight, reduce);
    EXPECT_TRUE(same(ends(y), expected));
    const Tensors grads = torch::autograd::grad({y}, {x, weight}, {y.detach()});
    EXPECT_TRUE(same(ends(grads[0]), ends(x)));
    EXPECT_TRUE(same(ends(grads[1]), ends(x).to(at::kFloat).square().sum(2)));
  }
  EXPECT_TRUE(same(ends(ops::gather_attention(x, plan, weight, weight)), expected));
}

TEST_F(Large, GroupingWithTwoToThe32Outputs) {
  constexpr int64_t kPoints = 4096;
  const Tensor features = at::randn({8, 256, kPoints}, of(at::kHalf)).requires_grad_();
  const Tensor idx = at::randint(kPoints, {8, 16'384, 128}, of(at::kInt));
  const Tensor grouped = ops::group_points(features, idx);
  const Tensor last = idx[7].flatten().to(at::kLong);
  EXPECT_TRUE(same(grouped[7][255].flatten(), features[7][255].index({last})));
  EXPECT_TRUE(same(gradient(grouped, features)[7][255], last.bincount({}, kPoints).to(at::kHalf)));
}

TEST_F(Large, StackedGroupingAndInterpolation) {
  constexpr int64_t kPoints = 50'000;
  const Tensor features = at::randn({kPoints, 256}, of(at::kHalf)).requires_grad_();
  const Tensor idx = at::randint(kPoints, {140'000, 64}, of(at::kLong));
  const Tensor counts = at::tensor({kPoints, idx.size(0)}).cuda();
  const Tensor grouped =
      ops::stack_group_points(features, counts.slice(0, 0, 1), idx, counts.slice(0, 1));
  EXPECT_TRUE(same(grouped[-1], features.index({idx[-1]}).t()));
  EXPECT_TRUE(same(gradient(grouped, features).select(1, 255),
                   idx.flatten().bincount({}, kPoints).to(at::kHalf)));

  const Tensor neighbours = idx.view({-1, 1}).expand({-1, 3});
  const Tensor blended = ops::stack_three_interpolate(
      features, neighbours, at::tensor({0.5, 0.25, 0.25}).cuda().expand_as(neighbours));
  EXPECT_TRUE(same(blended[-1], features[neighbours[-1][0]]));
}

// Copies of the same groups have the statistics of one copy, and that many times its gradients.
TEST_F(Large, FusedMlpWithAWideHiddenLayer) {
  constexpr int64_t kCopies = 540;
  const Tensor xyz = at::randn({1, 100, 3}, of(at::kFloat));
  const Tensor idx = at::randint(100, {1, 1000, 32}, of(at::kInt));
  const Tensor centres = at::randn({1, 1000, 3}, of(at::kFloat));
  const Tensor weight = at::randn({128, 3}, of(at::kFloat)).requires_grad_();
  const std::vector<ops::MlpLayer> layers{
      {.weight = weight, .statistics = ops::MlpLayer::Statistics::kBatch},
      {.weight = at::randn({8, 128}, of(at::kFloat))}};
  const Tensor one = ops::grouped_mlp(xyz, centres, {}, idx, layers);
  const Tensor many = ops::grouped_mlp(xyz, centres.repeat({1, kCopies, 1}), {},
                                       idx.repeat({1, kCopies, 1}), layers);
  EXPECT_TRUE(close(many.slice(2, -1000), one, 1e-4, 1e-4));
  const Tensor expected = gradient(one, weight);
  EXPECT_LT(((gradient(many, weight) / kCopies - expected).norm() / expected.norm()).item<double>(),
            2e-3);
}

// Each sample is the first times a power of two.
TEST_F(Large, DiscoLayerAndContractionOfManyPlanes) {
  constexpr int64_t kBatch = 4200;
  nn::DiscreteContinuousConvS2 layer(
      nn::DiscreteContinuousConvS2Options(2, 2, {361, 720}, {361, 720}).bias(false));
  layer->to(at::kCUDA, at::kBFloat16);
  const Tensor factors =
      at::arange(kBatch, of(at::kInt)).remainder(5).exp2().to(at::kBFloat16).view({-1, 1, 1, 1});
  const Tensor first = at::randn({1, 2, 361, 720}, of(at::kBFloat16)).requires_grad_();
  const Tensor x = (first.detach() * factors).requires_grad_();
  const auto matches = [&](const Tensor& all, const Tensor& one) {
    return close(all[-1], one[0] * factors[-1][0], 0.02, 0.2);
  };
  EXPECT_TRUE(matches(layer(x), layer(first)));
  EXPECT_TRUE(matches(gradient(layer(x).square(), x), gradient(layer(first).square(), first)));

  const at::NoGradGuard no_grad;
  const Tensor z = ops::disco_contract(x, layer->plan());
  const Tensor first_z = ops::disco_contract(first, layer->plan());
  EXPECT_TRUE(matches(z, first_z));
  const Tensor first_back = ops::disco_contract_transpose(first_z, layer->plan());
  EXPECT_TRUE(matches(ops::disco_contract_transpose(z, layer->plan()), first_back));
  const ops::Psi psi = layer->plan().psi();
  EXPECT_TRUE(matches(
      ops::disco_contract_transpose(z, psi.roff_idx.cuda(), psi.ker_idx.cuda(), psi.row_idx.cuda(),
                                    psi.col_idx.cuda(), psi.val.cuda(), psi.K, 361, 720),
      first_back));
  EXPECT_TRUE(matches(layer(x.contiguous(at::MemoryFormat::ChannelsLast)), layer(first)));
  nn::ResampleS2 resample(361, 720, 360, 722);
  EXPECT_TRUE(matches(resample(x), resample(first)));
}

TEST_F(Large, AttentionOverManyHeads) {
  const Tensor first = at::randn({1, 1, 4100, 128}, of(at::kBFloat16));
  const Tensor x = first.repeat({64, 65, 1, 1}).requires_grad_();
  const Tensor alone = first.clone().requires_grad_();
  const auto attend = [](const Tensor& tokens) {
    return ops::mra2_attention(tokens, tokens, tokens, {}, 385, "full", 0, 3);
  };
  const Tensor y = attend(x);
  EXPECT_TRUE(close(y[-1][-1], attend(alone)[0][0], 0.01, 0.01));
  EXPECT_TRUE(close(gradient(y, x)[-1][-1], gradient(attend(alone), alone)[0][0], 0.02, 0.02));
}

// One sample passes the limit by itself. The last queries see only the last keys.
TEST_F(Large, AttentionInAWindowOfOneLongSequence) {
  constexpr int64_t kWindow = 300;
  const Problem window{.samples = {{32, 560'000, 128}}, .run = [](const Tensors& x) {
                         return ops::exact_attention(x[0], x[0], x[0],
                                                     {.causal = true, .window_left = kWindow})
                             .output.slice(2, -kWindow);
                       }};
  const Tensor x = window.inputs(1, of(at::kBFloat16)).front();
  const Tensors whole = result_and_gradients(window, {x});
  const Tensors end = result_and_gradients(window, {x.slice(2, -2 * kWindow).contiguous()});
  EXPECT_TRUE(agree(whole[0], end[0], 0.02));
  EXPECT_TRUE(agree(whole[1].slice(2, -2 * kWindow), end[1], 0.02));
}

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest gives a fixture parameters in this way
class LargeProblems : public Large, public testing::WithParamInterface<int> {};

TEST_P(LargeProblems, GiveTheirLastSampleAsIfAlone) {
  const Problem problem = draw_problem(GetParam(), 0, Sizes::kWide);
  SCOPED_TRACE(problem.label());
  const at::TensorOptions options = of(problem.has_16_bits ? at::kBFloat16 : at::kFloat);
  int64_t most = problem.run(problem.inputs(1, options)).numel();
  for (const std::vector<int64_t>& shape : problem.samples) {
    most = std::max(most, c10::multiply_integers(shape));
  }
  Tensors inputs = problem.inputs((int64_t{1} << 31) / most + 2, options);
  const Tensors actual = result_and_gradients(problem, inputs);
  for (size_t i = 0; i < problem.samples.size(); ++i) {
    inputs[i] = inputs[i].slice(0, -1).clone();
  }
  const Tensors expected = result_and_gradients(problem, inputs);
  for (size_t i = 0; i <= problem.samples.size(); ++i) {
    EXPECT_TRUE(agree(actual[i].slice(0, -1), expected[i], problem.has_16_bits ? 0.02 : 3e-5)) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(, LargeProblems, testing::Range(0, problem_kinds()),
                         [](const auto& test) { return problem_name(test.param); });

}  // namespace
}  // namespace offgrid::test
