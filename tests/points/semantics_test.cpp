// Inputs on which other libraries go wrong. The op table covers dtypes, strides, streams, graphs
// and repeatability for every op.
#include <torch/cuda.h>

#include "offgrid/offgrid.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class PointSemantics : public DeviceTest {
 protected:
  // Points on the x axis, as a stack.
  static Tensor line(const std::vector<double>& xs) {
    return at::constant_pad_nd(floats(xs).unsqueeze(1), {0, 2});
  }
  static Tensor batch(const std::vector<double>& xs) { return line(xs).unsqueeze(0); }
};

TEST_P(PointSemantics, DoesNothingWithNothing) {
  const Tensor features = at::ones({1, 2, 5}, device()).requires_grad_();
  const Tensor grouped = ops::group_points(features, longs({}).view({1, 0, 4}));
  EXPECT_EQ(grouped.sizes(), at::IntArrayRef({1, 2, 0, 4}));
  EXPECT_TRUE(same(gradient(grouped, features), at::zeros({1, 2, 5})));

  const Tensor none = at::zeros({0, 4, 3}, device());
  EXPECT_EQ(ops::farthest_point_sample(none, 2).sizes(), at::IntArrayRef({0, 2}));
  EXPECT_EQ(ops::farthest_point_sample(batch({}), 0).sizes(), at::IntArrayRef({1, 0}));
  EXPECT_EQ(ops::ball_query(1, 2, none, none).idx.sizes(), at::IntArrayRef({0, 4, 2}));
  EXPECT_TRUE(holds(ops::ball_query(1, 0, batch({0}), batch({0})).count, {0}));
  EXPECT_TRUE(holds(ops::ball_query(1, 2, batch({}), batch({0})).idx, {0, 0}));
  EXPECT_TRUE(holds(std::get<1>(ops::knn(2, batch({}), batch({0}))), {-1, -1}));
  EXPECT_EQ(std::get<0>(ops::stack_knn(0, line({}), longs({}), line({}), longs({}))).numel(), 0);

  nn::SetAbstraction layer(nn::SetAbstractionOptions(4, {{1, 2, {2, 6}}}));
  layer->to(device());
  const Tensor y = std::get<1>(layer(batch({0, 1, 2, 3, 4}), features, batch({})));
  EXPECT_EQ(y.sizes(), at::IntArrayRef({1, 6, 0}));
  EXPECT_TRUE(same(gradient(y, features), at::zeros({1, 2, 5})));
  EXPECT_TRUE(same(layer->mlps[0]->norms[0]->running_var, at::ones({6})));
}

TEST_P(PointSemantics, RefusesCountsThatDoNotAddUp) {
  const Tensor five = line({0, 1, 2, 3, 4});
  EXPECT_TRUE(fails_with([&] { ops::stack_ball_query(1, 2, line({}), longs({}), five, longs({})); },
                         {"new_cnt", "no counts", "5 rows"}));
  EXPECT_TRUE(
      fails_with([&] { ops::stack_ball_query(1, 2, five, longs({2, 3}), five, longs({2, 9})); },
                 {"new_cnt", "add up to 11", "5 rows"}));
  EXPECT_TRUE(fails_with(
      [&] { ops::stack_group_points(five, longs({2, 2}), longs({0}).view({1, 1}), longs({1, 0})); },
      {"xyz_cnt", "add up to 4", "5 rows"}));
}

TEST_P(PointSemantics, KeepsIndicesInTheirCloud) {
  const Tensor idx = longs({2, 0}).view({2, 1});
  EXPECT_TRUE(fails_with(
      [&] { ops::stack_group_points(line({0, 1, 2, 3}), longs({2, 2}), idx, longs({1, 1})); },
      {"stack_group_points: index 2 at position 0 is outside its cloud of 2 points"}));
  const ops::MlpLayer layer{.weight = line({1})};
  EXPECT_TRUE(fails_with(
      [&] {
        ops::stack_grouped_mlp(line({0, 1, 2, 3}), longs({2, 2}), line({0, 1}), longs({1, 1}), {},
                               idx, layer);
      },
      {"stack_grouped_mlp: index 2 at position 0 is outside its cloud of 2 points"}));
}

TEST_P(PointSemantics, WidensSixteenBitCoordinates) {
  // 300 squared overflows float16.
  const Tensor xyz = batch({0, 300, 400}).to(at::kHalf);
  EXPECT_TRUE(holds(ops::farthest_point_sample(xyz, 2), {0, 2}));
  const Tensor dist2 = std::get<0>(ops::knn(2, xyz, batch({0}).to(at::kBFloat16)));
  EXPECT_EQ(dist2.scalar_type(), at::kFloat);
  EXPECT_TRUE(holds(dist2, {0, 90'000}));
}

TEST_P(PointSemantics, UsesTheDeviceOfItsTensors) {
  if (device().is_cpu() || torch::cuda::device_count() < 2) {
    GTEST_SKIP() << "needs two GPUs";
  }
  const at::Device second(at::kCUDA, 1);
  const Tensor picks = ops::farthest_point_sample(batch({0, 1, 5}).to(second), 2);
  EXPECT_EQ(picks.device(), second);
  EXPECT_TRUE(holds(picks, {0, 2}));
}

TEST_P(PointSemantics, SamplesWithoutRepeatsCapsOrLuck) {
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({0, 1, 1, 2}), 4), {0, 3, 1, 2}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({0, 1, -1, 0.5}), 2), {0, 1}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({0, 1, 2e5, 9e5}), 2), {0, 3}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({0, kNan, 1, 2}), 5), {0, 3, 2, 1, 0}));
  EXPECT_TRUE(holds(ops::stack_farthest_point_sample(line({0, 1, 2, 3, 9}), longs({2, 3}), {0, 2}),
                    {2, 4}));
  EXPECT_TRUE(
      fails_with([] { ops::stack_farthest_point_sample(line({0, 1, 2}), longs({0, 3}), {2, 2}); },
                 {"cloud 0 has no points"}));
}

TEST_P(PointSemantics, StartsSamplingAtAFinitePoint) {
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({kNan, 0, 1, 5}), 2), {1, 3}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({kNan, 0, 1, 5}), 5), {1, 3, 2, 0, 1}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({kNan, 0, 1, kInf}), 2, longs({3})), {1, 2}));
  EXPECT_TRUE(holds(ops::farthest_point_sample(batch({kNan, kNan}), 3), {0, 1, 0}));
  EXPECT_TRUE(
      holds(ops::stack_farthest_point_sample(line({0, 1, kNan, 3, 9}), longs({2, 3}), {1, 3}, {},
                                             /*skip_holes=*/true),
            {0, 3, 4, 3}));

  const Tensor scan = at::rand({1, 9000, 3});
  scan.slice(1, 0, 8990).fill_(kNan);
  const Tensor picks = ops::farthest_point_sample(scan.to(device()), 4000, {}, /*skip_holes=*/true);
  EXPECT_TRUE(same(picks, ops::farthest_point_sample(scan.slice(1, 8990), 4000) + 8990));
}

TEST_P(PointSemantics, TakesTheFirstHitsStrictlyInsideTheRadius) {
  const Tensor crowd = at::rand({1, 200, 3}, device()) / 2;
  EXPECT_TRUE(holds(ops::ball_query(1, 4, crowd, batch({0})).idx, {0, 1, 2, 3}));
  const Tensor xyz = batch({1, 0.25, 0, kNan, 0.5});
  EXPECT_TRUE(holds(ops::ball_query(1, 4, xyz, batch({0})).idx, {1, 2, 4, 1}));
  EXPECT_TRUE(
      holds(ops::ball_query(1, 3, xyz, batch({0, 9}), {.min_radius = 0.5, .mark_empty = true}).idx,
            {2, 4, 2, -1, -1, -1}));
  EXPECT_TRUE(fails_with([&] { ops::ball_query(kNan, 1, xyz, xyz); },
                         {"radius must not be negative", "nan"}));
  EXPECT_TRUE(fails_with([&] { ops::ball_query(1, -1, xyz, xyz); }, {"nsample must be from 0"}));
}

TEST_P(PointSemantics, FindsTwoHundredNeighbours) {
  const Tensor xs = at::arange(300, device()).flip(0).to(at::kFloat);
  const auto [dist2, idx] =
      ops::knn(200, at::constant_pad_nd(xs.view({1, 300, 1}), {0, 2}), batch({0}));
  EXPECT_TRUE(same(dist2.flatten(), at::arange(200, at::kFloat).square()));
  EXPECT_TRUE(same(idx.flatten(), 299 - at::arange(200, at::kInt)));
}

TEST_P(PointSemantics, GivesSpareNeighboursNoGradient) {
  const Tensor xyz = batch({1, kNan}).requires_grad_();
  const Tensor centre = batch({4}).requires_grad_();
  const Tensor dist2 = std::get<0>(ops::knn(3, xyz, centre));
  EXPECT_TRUE(holds(dist2, {9, kInf, kInf}));
  dist2.sum().backward();
  EXPECT_TRUE(holds(xyz.grad(), {-6, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(holds(centre.grad(), {6, 0, 0}));
  EXPECT_FALSE(std::get<0>(ops::three_nn(centre, xyz)).requires_grad());
}

TEST_P(PointSemantics, GivesInterpolationWeightsAGradient) {
  const Tensor weight = leaf({0.5, 0.25, 7}).view({1, 1, 3});
  const Tensor y = ops::three_interpolate(floats({2, 8}).view({1, 1, 2}),
                                          longs({1, 0, -1}).view({1, 1, 3}), weight);
  EXPECT_TRUE(holds(y, {4.5}));
  EXPECT_TRUE(holds(gradient(y, weight), {8, 2, 0}));
}

TEST_P(PointSemantics, PropagatesZerosFromACloudWithNoKnownPoints) {
  nn::FeaturePropagation layer(nn::SharedMlpOptions({1, 1}).bn(false));
  layer->to(device());
  layer->mlp->convolutions[0]->weight.detach().fill_(1);
  layer->mlp->convolutions[0]->bias.detach().fill_(0.5);
  const Tensor unknown = line({1, 5, 6}).requires_grad_();
  const Tensor known = line({0, 4}).requires_grad_();
  const Tensor features = leaf({8, 4});
  const Tensor y = layer->forward_stacked(unknown, longs({1, 2}), known, longs({2, 0}), {},
                                          features.view({2, 1}));
  EXPECT_TRUE(holds(y, {7.5, 0.5, 0.5}));
  y.sum().backward();
  EXPECT_TRUE(holds(features.grad(), {0.75, 0.25}));
  EXPECT_FALSE(unknown.grad().defined() || known.grad().defined());
}

TEST_P(PointSemantics, LeavesOptionsUntouchedAndHonoursThem) {
  const nn::SetAbstractionOptions options(4, {{1, 2, {5, 8, 6}}});
  const nn::SetAbstraction first(options);
  const nn::SetAbstraction second(nn::SetAbstractionOptions(first->options).bn(false));
  EXPECT_EQ(second->options.scales()[0].mlp, (std::vector<int64_t>{5, 8, 6}));
  EXPECT_EQ(second->named_parameters().keys(),
            (std::vector<std::string>{"mlps.0.0.weight", "mlps.0.0.bias", "mlps.0.2.weight",
                                      "mlps.0.2.bias"}));
  EXPECT_EQ(second->named_parameters()["mlps.0.0.weight"].sizes(), at::IntArrayRef({8, 8, 1, 1}));
  EXPECT_TRUE(second->buffers().empty());
}

OFFGRID_ON_EACH_DEVICE(PointSemantics);

}  // namespace
}  // namespace offgrid::test
