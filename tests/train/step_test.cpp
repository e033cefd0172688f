// The parts of a training step.
#include <ATen/autocast_mode.h>
#include <torch/nn/modules.h>
#include <torch/optim/sgd.h>

#include "offgrid/train/autocast.h"
#include "offgrid/train/captured_step.h"
#include "offgrid/train/data_order.h"
#include "offgrid/train/fused_adam.h"
#include "offgrid/train/loss_scaler.h"
#include "offgrid/train/schedule.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using Step = DeviceTest;

TEST_P(Step, AutocastGuardsNestAndSeeUpdatedWeights) {
  const Tensor weight = leaf({1, 1, 1, 1}).view({2, 2}).detach().requires_grad_();
  const auto product = [&] { return at::mm(weight, weight); };
  {
    const train::AutocastGuard outer(device().type(), at::kBFloat16);
    EXPECT_EQ(product().scalar_type(), at::kBFloat16);
    for (const auto dtype : {std::optional(at::kHalf), std::optional<at::ScalarType>()}) {
      const train::AutocastGuard inner(device().type(), dtype);
      EXPECT_EQ(product().scalar_type(), dtype.value_or(at::kFloat));
    }
    EXPECT_EQ(product().scalar_type(), at::kBFloat16);
  }
  EXPECT_EQ(product().scalar_type(), at::kFloat);
  weight.detach().fill_(2);
  const train::AutocastGuard later(device().type(), at::kBFloat16);
  EXPECT_TRUE(holds(product(), {8, 8, 8, 8}));
  EXPECT_TRUE(
      fails_with([] { const train::AutocastGuard bad(device().type(), at::kDouble); }, {"Double"}));
}

TEST_P(Step, TheScalerSavesTinyGradientsAndSkipsOverflows) {
  const Tensor weight = leaf({0});
  torch::optim::SGD optimizer(Tensors{weight}, 0x1p30);
  train::LossScaler scaler(device(), {.growth_interval = 2});
  const auto step = [&](double slope) {
    optimizer.zero_grad();
    scaler.scale(weight.to(at::kHalf).to(at::kFloat).sum() * slope).backward();
    return scaler.step(optimizer);
  };
  EXPECT_TRUE(step(0x1p-30));  // 0 in float16
  EXPECT_TRUE(holds(weight, {-1}));
  EXPECT_FALSE(step(2));
  EXPECT_TRUE(holds(weight, {-1}));
  EXPECT_TRUE(holds(scaler.current_scale(), {32768}));
  EXPECT_TRUE(step(0x1p-30) && step(0x1p-30));
  EXPECT_TRUE(holds(weight, {-3}));
  EXPECT_TRUE(holds(scaler.current_scale(), {65536}));
  scaler.unscale(optimizer);
  EXPECT_TRUE(fails_with([&] { scaler.unscale(optimizer); }, {"already"}));
}

TEST_P(Step, TheScalerUnscalesEachGradientOnceByTheScaleThatItHas) {
  const Tensor tied = leaf({0});
  const Tensor other = leaf({0});
  torch::optim::SGD first(Tensors{tied, tied}, 0);
  torch::optim::SGD second(Tensors{other}, 0);
  train::LossScaler scaler(device(), {.growth_interval = 1});
  for (const bool unscales_first : {false, true}) {
    first.zero_grad();
    second.zero_grad();
    scaler.scale(3 * tied + 5 * other).backward();
    if (unscales_first) {
      scaler.unscale(second);
    }
    EXPECT_TRUE(scaler.step(first) && scaler.step(second));
    EXPECT_TRUE(holds(tied.grad(), {3}));
    EXPECT_TRUE(holds(other.grad(), {5}));
  }
}

TEST_P(Step, TheScalerGivesUpOnALossThatStaysNan) {
  const Tensor weight = leaf({1});
  torch::optim::SGD optimizer(Tensors{weight}, 1);
  train::LossScaler scaler(device());
  EXPECT_TRUE(fails_with(
      [&] {
        for (int step = 0; step < 100; ++step) {
          scaler.scale(weight * kNan).backward();
          scaler.step(optimizer);
        }
      },
      {"at any scale"}));
  EXPECT_TRUE(holds(weight, {1}));
}

TEST_P(Step, CapturedStepsFollowInputsAndWeightsAndDrawAnew) {
  const Tensor weight = leaf({1, 2});
  const Tensor x = floats({0, 0});
  Tensor noise;
  train::CapturedStep step({weight}, [&] {
    noise = at::rand({8}, device());
    return (weight.square() * x).sum();
  });
  Tensor earlier = at::zeros({8}, device());
  for (const double i : {1, 2, 3, 4}) {
    x.fill_(i);
    weight.detach().fill_(i);
    weight.mutable_grad() = at::ones_like(weight);
    EXPECT_TRUE(holds(step(), {2 * i * i * i}));
    EXPECT_TRUE(holds(weight.grad(), {2 * i * i, 2 * i * i}));
    EXPECT_FALSE(noise.equal(earlier));
    earlier = noise.clone();
  }
}

template <class Fused, class Plain, class Options>
void expect_same_steps(const Options& options, at::Device device) {
  const Tensors ours{at::randn({3, 5}, device).t().requires_grad_(),
                     at::randn({4}, device).requires_grad_()};
  const Tensors theirs{ours[0].detach().clone().requires_grad_(),
                       ours[1].detach().clone().requires_grad_()};
  Fused fused(ours, options);
  Plain plain(theirs, options);
  for (int step = 0; step < 6; ++step) {
    for (int i = 0; i < 2; ++i) {
      ours[i].mutable_grad() =
          i == 1 && step % 3 == 0 ? Tensor() : at::randn(ours[i].sizes(), device);
      theirs[i].mutable_grad() = ours[i].grad().defined() ? ours[i].grad().clone() : Tensor();
    }
    fused.step();
    plain.step();
  }
  EXPECT_TRUE(close(ours[0], theirs[0], 1e-5, 1e-5));
  EXPECT_TRUE(close(ours[1], theirs[1], 1e-5, 1e-5));
}

TEST_P(Step, FusedOptimisersMatchTheirBases) {
  using namespace torch::optim;
  expect_same_steps<train::FusedAdam, Adam>(AdamOptions(0.1).weight_decay(0.3).amsgrad(true),
                                            device());
  expect_same_steps<train::FusedAdamW, AdamW>(AdamWOptions(0.1).weight_decay(0.3), device());
}

TEST_P(Step, FusedAdamFailsABackwardPassThatNeedsTheOldWeights) {
  for (const Tensor& weight :
       {leaf({1, 2}), floats({1, 2, 3}).slice(0, 0, 3, 2).detach().requires_grad_()}) {
    train::FusedAdam optimizer(Tensors{weight});
    weight.mutable_grad() = at::ones_like(weight);
    const Tensor loss = weight.square().sum();
    optimizer.step();
    EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"modified by an inplace operation"}));
  }
}

// Takes four steps on `ours`, and on a plain copy with libtorch's AdamW. `between` follows each.
void expect_plain_steps(
    train::FusedAdamW fused, const Tensor& ours, const std::function<void()>& between = [] {}) {
  const Tensor theirs = ours.detach().clone(at::MemoryFormat::Contiguous).requires_grad_();
  torch::optim::AdamW plain(Tensors{theirs},
                            static_cast<torch::optim::AdamWOptions&>(fused.defaults()));
  for (int step = 0; step < 4; ++step) {
    theirs.mutable_grad() = at::randn_like(theirs);
    ours.mutable_grad() = theirs.grad().to(ours.dtype(), /*non_blocking=*/false, /*copy=*/true);
    fused.step();
    plain.step();
    between();
  }
  EXPECT_TRUE(close(ours, theirs, 1e-5, 1e-5));
}

TEST_P(Step, FusedAdamStepsASliceAndNothingAroundIt) {
  const Tensor all = at::randn({4, 6}, device());
  const Tensor before = all.clone();
  const Tensor slice = all.slice(1, 0, 3).detach().requires_grad_();
  expect_plain_steps(train::FusedAdamW(Tensors{slice}, 0.1), slice);
  EXPECT_TRUE(same(all.slice(1, 3), before.slice(1, 3)));
}

TEST_P(Step, FusedAdamFollowsAParameterWhoseDataIsReplaced) {
  const Tensor weight = at::randn({2, 3, 4, 5}, device()).requires_grad_();
  const auto options = torch::optim::AdamWOptions(0.1).amsgrad(true);
  expect_plain_steps(train::FusedAdamW(Tensors{weight}, options), weight, [&] {
    weight.set_data(weight.is_contiguous()
                        ? weight.detach().contiguous(at::MemoryFormat::ChannelsLast)
                        : weight.detach().contiguous().to(at::kDouble));
  });
  train::FusedAdamW optimizer(Tensors{weight});
  optimizer.step();
  weight.set_data(at::ones({200}, device()));
  weight.mutable_grad() = at::ones_like(weight);
  EXPECT_TRUE(fails_with([&] { optimizer.step(); }, {"FusedAdam", "[200]", "[2, 3, 4, 5]"}));
}

TEST_P(Step, FusedAdamStepsATiedWeightOnce) {
  const Tensor weight = at::randn({5}, device()).requires_grad_();
  expect_plain_steps(train::FusedAdamW(Tensors{weight, weight}, 0.1), weight);
  const std::vector<torch::optim::OptimizerParamGroup> groups{Tensors{weight}, Tensors{weight}};
  expect_plain_steps(train::FusedAdamW(groups, 0.1), weight);
}

TEST_P(Step, FusedAdamAppliesBothGradientsOfSharedMemory) {
  const Tensor memory = at::zeros({100'000}, device());
  const Tensors aliases{memory.detach().requires_grad_(), memory.detach().requires_grad_()};
  for (const Tensor& alias : aliases) {
    alias.mutable_grad() = at::ones_like(memory);
  }
  train::FusedAdam(aliases, 0.1).step();
  EXPECT_TRUE(close(memory, at::full_like(memory, -0.2), 1e-4, 0));
}

OFFGRID_ON_EACH_DEVICE(Step);

TEST(Schedule, RisesThenFallsAlongACosine) {
  for (const auto& [step, rate] :
       {std::pair{0, 0.25}, {3, 1.0}, {4, 1.0}, {9, 0.55}, {14, 0.1}, {99, 0.1}}) {
    EXPECT_NEAR(train::warm_cosine(step, 4, 14, 0.1), rate, 1e-12) << step;
  }
  EXPECT_EQ(train::warm_cosine(0, 0, 5), 1);
  EXPECT_TRUE(fails_with([] { train::warm_cosine(0, 9, 5); }, {"warm_steps"}));
}

TEST(DataOrder, VisitsEachSampleOnceAnEpochInEvenBatches) {
  for (const auto& [samples, size] : {std::pair<int64_t, int64_t>{23, 5}, {7, 2}, {3, 8}, {4, 1}}) {
    train::DataOrder order(samples, size, 1);
    Tensors batches;
    for (int64_t step = 0; step < order.steps_per_epoch(); ++step) {
      batches.push_back(order.batch(order.steps_per_epoch() + step));
      EXPECT_LE(batches.front().numel() - batches.back().numel(), 1);
      EXPECT_GE(batches.back().numel(), std::min<int64_t>(size, 2));
    }
    EXPECT_TRUE(same(std::get<0>(at::cat(batches).sort()), at::arange(samples)));
  }
  train::DataOrder order(50, 50, 1);
  EXPECT_FALSE(order.batch(0).equal(order.batch(1)));
  EXPECT_FALSE(order.batch(1).equal(train::DataOrder(50, 50, 2).batch(1)));
  EXPECT_TRUE(same(order.batch(1), train::DataOrder(50, 50, 1).batch(1)));
}

}  // namespace
}  // namespace offgrid::test
