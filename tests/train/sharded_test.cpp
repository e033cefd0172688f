#include "offgrid/train/sharded.h"

#include <atomic>

#include <torch/nn/module.h>

#include "offgrid/train/checkpoint.h"
#include "offgrid/train/fused_adam.h"

#include "train/processes.h"

namespace offgrid::test {
namespace {

namespace optim = torch::optim;
using train::ProcessGroup;
using train::Sharded;

// Of several sizes and layouts. Two share their memory, and one never gets a gradient.
struct MixedWeights : torch::nn::Module {
  MixedWeights() {
    const auto numbers = [](int64_t count) { return at::arange(count, at::kDouble).cos(); };
    register_parameter("turned", numbers(12).view({3, 4}).t().detach());
    const Tensor tied = register_parameter("tied", numbers(5));
    register_parameter("twin", numbers(5)).set_data(tied.detach());
    register_parameter("wide", numbers(11));
    register_parameter("single", at::ones({}, at::kFloat));
    register_parameter("unused", numbers(9));
  }

  void train_with(optim::Optimizer& optimizer, int steps) const {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      optimizer.step([&] {
        Tensor loss = at::zeros({}, at::kDouble);
        for (const auto& item : named_parameters()) {
          loss = item.key() == "unused" ? loss : loss + (2 * item.value()).sin().sum();
        }
        loss.backward();
        return loss;
      });
    }
  }
};

void expect_same_weights(const MixedWeights& actual, const MixedWeights& expected) {
  for (const auto& item : expected.named_parameters()) {
    EXPECT_TRUE(actual.named_parameters()[item.key()].equal(item.value())) << item.key();
  }
}

// Three processes train, two go on from their checkpoint, and a plain optimiser from theirs.
template <class Base, class Options>
void expect_as_unsharded(const Options& options) {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "run.ckpt";
  MixedWeights expected;
  Base plain(expected.parameters(), options);
  for (const int64_t size : {3, 2}) {
    expected.train_with(plain, 3);
    std::atomic<size_t> states = 0;
    as_processes(size, [&](const train::Rendezvous& place) {
      const ProcessGroup group(place, at::kCPU);
      MixedWeights model;
      Sharded<Base> optimizer(group, model.parameters(), options);
      if (size == 2) {
        train::load_checkpoint(path, {&model, &optimizer});
        EXPECT_LT(optimizer.state().size(), plain.state().size());
      }
      model.train_with(optimizer, 1);
      optimizer.gather_state();
      model.train_with(optimizer, 2);
      expect_same_weights(model, expected);
      EXPECT_TRUE(model.parameters().front().grad().defined());
      EXPECT_LT(optimizer.state().size(), plain.state().size());
      states += optimizer.state().size();
      const auto save = [&] { train::save_checkpoint(path, {&model, &optimizer}, {}); };
      EXPECT_TRUE(fails_with(save, {"Call gather_state()"}));
      optimizer.gather_state();
      if (group.rank() == 0) {
        save();
      }
    });
    EXPECT_EQ(states, plain.state().size());
  }
  MixedWeights resumed;
  Base alone(resumed.parameters(), options);
  train::load_checkpoint(path, {&resumed, &alone});
  resumed.train_with(alone, 2);
  expected.train_with(plain, 2);
  expect_same_weights(resumed, expected);
}

TEST_F(Gloo, ShardsEachOptimiserAndResumesOnAnyNumberOfProcesses) {
  expect_as_unsharded<train::FusedAdamW>(optim::AdamWOptions(0.1).amsgrad(true));
  expect_as_unsharded<optim::Adam>(optim::AdamOptions(0.1));
  expect_as_unsharded<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  expect_as_unsharded<optim::RMSprop>(optim::RMSpropOptions(0.1).centered(true));
  expect_as_unsharded<optim::Adagrad>(optim::AdagradOptions(0.1));
}

TEST_F(Gloo, ShardsAGroupThatIsAddedLaterAndSkipsAnOverflowEverywhere) {
  as_processes(2, [](const train::Rendezvous& place) {
    const Tensors weights{at::zeros({1}).requires_grad_(), at::zeros({9}).requires_grad_()};
    Sharded<optim::SGD> optimizer(ProcessGroup(place, at::kCPU), Tensors{weights[0]},
                                  optim::SGDOptions(1).momentum(0.5));
    optimizer.add_param_group(Tensors{weights[1]});
    train::LossScaler scaler(at::kCPU);
    for (const double factor : {1.0, kNan, 1.0}) {
      optimizer.zero_grad();
      scaler.scale(factor * weights[0].sum() + weights[1].sum()).backward();
      EXPECT_EQ(scaler.step(optimizer), factor == 1);
    }
    EXPECT_TRUE(at::cat(weights).eq(-2.5).all().item<bool>());
    EXPECT_EQ(optimizer.state().size(), 1);
  });
}

TEST_F(Gloo, RefusesShardsOfParametersInAnotherOrder) {
  as_processes(2, [](const train::Rendezvous& place) {
    Tensors parameters{at::zeros({3}).requires_grad_(), at::ones({3}).requires_grad_()};
    std::swap(parameters[0], parameters[place.rank]);
    train::Sharded<torch::optim::SGD> optimizer(train::ProcessGroup(place, at::kCPU), parameters,
                                                0.1);
    EXPECT_TRUE(fails_with([&] { optimizer.step(); }, {"equal parameters, in the same order"}));
  });
}

}  // namespace
}  // namespace offgrid::test
