#include "offgrid/train/recompute.h"

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>

#include "offgrid/offgrid.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/captured_step.h"

#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

using train::checkpoint_activations;

class Recomputing : public DeviceTest {
 protected:
  static torch::nn::Sequential block() {
    at::manual_seed(3);
    torch::nn::Sequential layers(torch::nn::Linear(8, 8), torch::nn::BatchNorm1d(8),
                                 torch::nn::Tanh(), torch::nn::Dropout(0.4));
    layers->to(device());
    return layers;
  }

  static void expect_same_state(const torch::nn::Module& actual,
                                const torch::nn::Module& expected) {
    for (const auto& named : expected.named_parameters()) {
      EXPECT_TRUE(
          close(actual.named_parameters()[named.key()].grad(), named.value().grad(), 1e-4, 1e-5))
          << named.key();
    }
    for (const auto& named : expected.named_buffers()) {
      EXPECT_TRUE(same(actual.named_buffers()[named.key()], named.value())) << named.key();
    }
  }
};

// The block runs twice, so its second run must not disturb the first one's replay.
TEST_P(Recomputing, RepeatsDropoutAndAutocastAndUpdatesBatchNormOnce) {
  const Tensor x = at::randn({16, 8}, device());
  for (const std::optional<at::ScalarType> dtype :
       {std::optional<at::ScalarType>(), {at::kBFloat16}}) {
    std::vector<torch::nn::Sequential> blocks;
    Tensors next_draws;
    for (const bool recomputes : {false, true}) {
      torch::nn::Sequential layers = blocks.emplace_back(block());
      Tensor y = x;
      for (int pass = 0; pass < 2; ++pass) {
        const train::AutocastGuard autocast(device().type(), dtype);
        y = recomputes ? checkpoint_activations(layers, y) : layers->forward(y);
      }
      y.to(at::kFloat).square().sum().backward();
      next_draws.push_back(at::rand({4}, device()));
    }
    expect_same_state(*blocks[1], *blocks[0]);
    EXPECT_TRUE(same(next_draws[1], next_draws[0]));
  }
}

TEST_P(Recomputing, UpdatesAParameterOnce) {
  const Tensor codebook = at::ones({2}, device()).requires_grad_();
  const Tensor x = at::ones({2}, device()).requires_grad_();
  const auto update_and_use = [codebook](const Tensor& in) {
    {
      const at::NoGradGuard no_gradient;
      codebook.mul_(2);
    }
    return in * codebook;
  };
  checkpoint_activations(update_and_use, x).sum().backward();
  EXPECT_TRUE(holds(x.grad(), {2, 2}));
  EXPECT_TRUE(holds(codebook.detach(), {2, 2}));
}

TEST_P(Recomputing, UpdatesTheFusedLayersStatisticsOnce) {
  const Tensor xyz = at::rand({2, 600, 3}, device());
  std::vector<nn::PointNet2Segmenter> networks;
  for (const bool recomputes : {false, true}) {
    at::manual_seed(1);
    nn::PointNet2Segmenter network = networks.emplace_back(3);
    network->to(device());
    (recomputes ? checkpoint_activations(network, xyz) : network(xyz)).square().mean().backward();
  }
  expect_same_state(*networks[1], *networks[0]);
}

TEST_P(Recomputing, ReplaysStateThatTheFunctionReadsAndChanges) {
  const Tensor factor = floats({1});
  const auto doubling = [factor](const Tensor& x) { return x * factor.mul_(2).clone(); };
  const Tensor x = leaf({1});
  checkpoint_activations(doubling, checkpoint_activations(doubling, x)).backward();
  EXPECT_TRUE(holds(x.grad(), {8}));
  EXPECT_TRUE(holds(factor, {4}));
}

// As the layers on the sphere build their tables. Each number becomes a short-lived tensor from
// outside, whose address the next table may get.
TEST_P(Recomputing, LeavesAloneWhatTheFunctionBuildsOnFirstUse) {
  Tensors tables;
  const auto scale = [&](Tensor x) {
    for (size_t i = 0; i < 20; ++i) {
      x = x * 1;
      if (tables.size() == i) {
        tables.push_back(at::zeros({2}, device()).fill_(1));
      }
      x = x * tables[i];
    }
    return x;
  };
  const Tensor x = leaf({1, 2});
  EXPECT_TRUE(holds(gradient(checkpoint_activations(scale, x), x), {1, 1}));
}

TEST_P(Recomputing, KeepsNoActivation) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> inner;
  const Tensor x = leaf({1, 2});
  const Tensor y = checkpoint_activations(
      [&inner](const Tensor& in) {
        const Tensor hidden = in.exp();
        inner = hidden.storage().getWeakStorageImpl();
        return hidden.sin();
      },
      x);
  EXPECT_TRUE(inner.has_value() && inner->expired());
  EXPECT_TRUE(close(gradient(y, x), x.exp().cos() * x.exp(), 1e-6, 1e-6));
}

TEST_P(Recomputing, HasHigherDerivativesForInputsAndParametersWhenNested) {
  const Function function = [](const Tensors& in) {
    const auto layer = [weight = in[1]](const Tensor& x) { return x.mm(weight).tanh(); };
    const auto two = [layer](const Tensor& x, const Tensor& same_x) {
      return checkpoint_activations(layer, layer(x)) * same_x;
    };
    const Tensor hidden = checkpoint_activations(layer, in[0]);
    return Tensors{checkpoint_activations(two, hidden, hidden)};
  };
  const Tensors inputs{at::randn({2, 3}, at::kDouble).to(device()),
                       at::randn({3, 3}, at::kDouble).to(device())};
  EXPECT_TRUE(gradcheck(function, inputs));
  EXPECT_TRUE(gradgradcheck(function, inputs));
}

TEST_P(Recomputing, GivesOnlyTheGradientsThatAreAskedFor) {
  const Tensor weight = leaf({3});
  const Tensor x = leaf({2});
  const Tensors results = checkpoint_activations(
      [weight](const Tensors& in) {
        return Tensors{in[0].argmax(), in[0] * weight, in[1], in[0] + 1};
      },
      {x, Tensor()});
  EXPECT_FALSE(results[0].requires_grad() || results[2].defined());
  EXPECT_TRUE(holds(gradient(results[1], x), {3}));
  EXPECT_FALSE(weight.grad().defined());
}

TEST_P(Recomputing, RefusesWhatItCannotRepeat) {
  const Tensor weight = leaf({3});
  const auto times = [](const Tensor& factor) {
    return [factor](const Tensor& x) { return x * factor; };
  };
  EXPECT_TRUE(fails_with([&] { checkpoint_activations(times(weight.exp()), leaf({1})); },
                         {"ExpBackward", "as an input"}));
  const Tensor y = checkpoint_activations(times(weight), leaf({1}));
  weight.detach().add_(1);
  EXPECT_TRUE(fails_with([&] { y.backward(); }, {"inplace"}));
  weight.register_hook([](const Tensor& grad) { return 2 * grad; });
  EXPECT_TRUE(
      fails_with([&] { checkpoint_activations(times(weight), leaf({1})).backward(); }, {"hook"}));
}

// With y = dropout(x) weight, the gradient of y's sum is that sum over the weight.
TEST_P(Recomputing, DrawsTheSameMaskTwiceInACapturedStep) {
  const Tensor weight = leaf({1});
  const Tensor x = at::rand({4096}, device());
  train::CapturedStep step({weight}, [&] {
    return checkpoint_activations(
               [weight](const Tensor& in) { return at::dropout(in, 0.5, true) * weight; }, x)
        .sum();
  });
  Tensor last = floats({0}).squeeze();
  for (int i = 0; i < 4; ++i) {
    const Tensor loss = step().clone();
    EXPECT_TRUE(close(weight.grad().squeeze(), loss, 1e-5, 0));
    EXPECT_FALSE(loss.equal(std::exchange(last, loss)));
  }
}

OFFGRID_ON_EACH_DEVICE(Recomputing);

}  // namespace
}  // namespace offgrid::test
