#include "offgrid/train/data_parallel.h"

#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/nn/modules.h>

#include "offgrid/train/captured_step.h"
#include "offgrid/train/recompute.h"

#include "train/processes.h"

namespace offgrid::test {
namespace {

void on_ranks(int64_t size, at::Device device,
              const std::function<void(const train::DataParallel&)>& body) {
  as_processes(size,
               [&](const train::Rendezvous& place) { body(train::DataParallel(place, device)); });
}

TEST_F(Gloo, BroadcastsParametersAndBuffers) {
  on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
    torch::nn::BatchNorm1d norm(2);
    norm->weight.detach().fill_(world.rank() + 5);
    norm->num_batches_tracked.fill_(world.rank() + 7);
    world.broadcast(*norm);
    EXPECT_TRUE(holds(norm->weight, {5, 5}));
    EXPECT_TRUE(holds(norm->num_batches_tracked, {7}));
    EXPECT_TRUE(holds(world.sum(world.share(at::arange(5)).sum()), {10}));
  });
}

// Of two dtypes, in more than one bucket; one is used by a single rank, and one by none.
void average_mixed_gradients(const train::DataParallel& world, at::Device device) {
  const Tensors parameters{at::zeros({7'000'000}, device),
                           at::zeros({2, 3}, at::device(device).dtype(at::kDouble)).t(),
                           at::zeros({}, device), at::zeros({1}, device)};
  for (int64_t i = 0; i < 4; ++i) {
    parameters[i].requires_grad_();
    if (i < 2 || (i == 2 && world.rank() == 0)) {
      parameters[i].mutable_grad() = at::full_like(parameters[i], 6 * (world.rank() + 1));
    }
  }
  parameters[1].grad()[2][0].zero_();
  world.average_gradients(parameters);
  const auto size = static_cast<double>(world.size());
  const double mean = 3 * (size + 1);
  EXPECT_TRUE(parameters[0].grad().eq(mean).all().item<bool>());
  EXPECT_TRUE(holds(parameters[1].grad(), {mean, mean, mean, mean, 0, mean}));
  EXPECT_TRUE(holds(parameters[2].grad(), {6 / size}));
  EXPECT_FALSE(parameters[3].grad().defined());
}

TEST_F(Gloo, AveragesComplexGradients) {
  on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
    const Tensor parameter = at::zeros({1}, at::kComplexFloat).requires_grad_();
    parameter.mutable_grad() = at::full_like(parameter, c10::complex<double>(2, 4)) * world.rank();
    world.average_gradients({parameter});
    EXPECT_TRUE(holds(at::view_as_real(parameter.grad()), {1, 2}));
  });
}

TEST_F(Gloo, AveragesGradientsThatSomeRanksLack) {
  on_ranks(2, at::kCPU,
           [](const train::DataParallel& world) { average_mixed_gradients(world, at::kCPU); });
}

TEST_F(Gloo, AddsATiedGradientOnce) {
  on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
    // It fills a bucket, so a second listing would be summed again.
    const Tensor weight = at::zeros({7'000'000}).requires_grad_();
    weight.mutable_grad() = at::full_like(weight, world.rank() + 1);
    world.average_gradients({weight, weight}, 1);
    EXPECT_TRUE(weight.grad().eq(3).all().item<bool>());
  });
}

// Weights that are tied, recomputed, used for only some rows, and never used.
struct Branching {
  explicit Branching(const Tensor& values) : parameters(values.unbind()) {
    for (Tensor& parameter : parameters) {
      parameter = parameter.clone().requires_grad_();
    }
  }

  [[nodiscard]] Tensor loss(const Tensor& rows) const {
    const auto block = [weight = parameters[1]](const Tensor& x) { return x.mm(weight).tanh(); };
    Tensor y = train::checkpoint_activations(block, rows.mm(parameters[0])).mm(parameters[0].t());
    if (const Tensor is_rare = rows.slice(1, 0, 1).eq(7); is_rare.any().item<bool>()) {
      y = y + is_rare * y.mm(parameters[2]);
    }
    return (y - rows).square().sum() / 100;
  }

  void descend() const {
    for (const Tensor& parameter : parameters) {
      if (parameter.grad().defined()) {
        parameter.detach().sub_(parameter.grad(), 0.1);
        parameter.mutable_grad().reset();
      }
    }
  }

  Tensors parameters;
};

void train_as_one_process(int64_t size, at::Device device) {
  const auto options = at::device(device).dtype(at::kDouble);
  const Tensor start = at::randn({4, 3, 3}, options) / 2;
  const Tensor batches = at::randn({20, 2, 3, 3}, options);  // a fourth process gets no rows
  batches.slice(0, 0, 20, 2).select(2, 1).select(2, 0).fill_(7);
  const Branching alone(start);
  for (const Tensor& batch : batches.unbind()) {
    alone.loss(batch.flatten(0, 1)).backward();
    alone.descend();
  }
  on_ranks(size, device, [&](const train::DataParallel& world) {
    const Branching model(start);
    for (const Tensor& batch : batches.unbind()) {
      model.loss(world.share(batch[0])).backward();
      const Tensor rows = world.share(batch[1]);
      world.backward(rows.size(0) > 0 ? model.loss(rows) : Tensor(), model.parameters, 1);
      EXPECT_FALSE(model.parameters[3].grad().defined());
      model.descend();
    }
    EXPECT_TRUE(close(at::stack(model.parameters), at::stack(alone.parameters), 1e-10, 1e-10));
  });
}

TEST_F(Gloo, TrainsAsOneProcessWithGradientsSentInTheBackwardPass) {
  for (const int64_t size : {2, 3, 4}) {
    train_as_one_process(size, at::kCPU);
  }
}

// Rank 0 stops in mid-pass until rank 1 has the sum of the last weight, which fills a bucket.
TEST_F(Gloo, SendsABucketBeforeThePassEndsThoughItHasAnUnusedWeight) {
  std::atomic<bool> has_arrived = false;
  const Tensor watched = at::zeros({7'000'000}).requires_grad_();
  watched.mutable_grad() = at::zeros_like(watched);
  const Tensor sums = watched.grad().detach();
  on_ranks(2, at::kCPU, [&](const train::DataParallel& world) {
    const Tensor first = at::ones({1}).requires_grad_();
    const Tensor unused = at::ones({1}).requires_grad_();
    if (world.rank() == 1) {
      world.average_gradients({first, watched, unused}, 1);
      return;
    }
    const Tensor last = at::ones_like(watched).requires_grad_();
    const Tensor hidden = 3 * first;
    hidden.register_hook([&](const Tensor& /*grad*/) {
      has_arrived = eventually([&] { return sums[0].item<float>() == 3; });
    });
    world.backward((hidden * last).sum(), {first, last, unused}, 1);
  });
  EXPECT_TRUE(has_arrived);
}

TEST_F(Gloo, RefusesAGradientThatChangesAfterItWasSent) {
  on_ranks(1, at::kCPU, [](const train::DataParallel& world) {
    const Tensors weights{at::ones({1}).requires_grad_(), at::ones({2}).requires_grad_()};
    const Tensor hidden = 2 * weights[0];
    hidden.register_hook([&](const Tensor& /*grad*/) {
      const at::AutoGradMode on(true);
      weights[1].sum().backward();
    });
    EXPECT_TRUE(fails_with([&] { world.backward((hidden * weights[1]).sum(), weights); },
                           {"changed after it was final"}));
    EXPECT_TRUE(fails_with([&] { world.average_gradients(weights); }, {"left an earlier step"}));
  });
}

TEST_F(Gloo, SeparatesGradientsThatShareMemory) {
  on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
    const Tensors weights{at::ones({2}).requires_grad_(), at::ones({2}).requires_grad_()};
    weights[0].mutable_grad() = at::full({2}, 3 + 2 * world.rank(), at::kFloat);
    if (world.rank() == 0) {
      weights[1].mutable_grad() = weights[0].grad().view({2});
    }
    world.average_gradients(weights, 1);
    EXPECT_TRUE(holds(weights[0].grad(), {8, 8}));
    EXPECT_TRUE(holds(weights[1].grad(), {3, 3}));
  });
}

TEST_F(Gloo, RefusesProcessesThatFreezeDifferentParameters) {
  on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
    const Tensors weights{at::ones({2}), at::ones({2})};
    weights[world.rank()].requires_grad_();
    EXPECT_TRUE(fails_with([&] { world.average_gradients(weights); }, {"made another call"}));
  });
}

TEST(DataParallel, WeighsGradientsInAProcessThatIsAlone) {
  const Tensor weight = at::ones({1}).requires_grad_();
  train::DataParallel(std::nullopt, at::kCPU).backward(2 * weight.sum(), {weight, weight}, 0.25);
  EXPECT_TRUE(holds(weight.grad(), {0.5}));
}

TEST_F(Gloo, TakesAListOfInterfaces) {
  const auto restore = c10::make_scope_exit(require_gloo);
  for (const char* interfaces : {"lo,lo", "lo, lo,"}) {
    c10::utils::set_env("GLOO_SOCKET_IFNAME", interfaces);
    on_ranks(2, at::kCPU, [](const train::DataParallel& world) {
      for (int turn = 0; turn < 3; ++turn) {
        EXPECT_TRUE(holds(world.sum(at::full({1}, world.rank() + 1)), {3}));
      }
    });
  }
}

// Rank 0 is late both to leave the first meeting and to join the second.
void meet_twice(int port) {
  const auto run = [&](int64_t rank) {
    const auto dawdle = [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(rank == 0 ? 100 : 0));
    };
    for (int meeting = 0; meeting < 2; ++meeting) {
      dawdle();
      const train::DataParallel world(train::Rendezvous{rank, 2, 0, "127.0.0.1", port}, at::kCPU,
                                      std::chrono::seconds(30));
      EXPECT_TRUE(holds(world.sum(at::full({1}, rank + meeting)), {1.0 + 2 * meeting}));
      dawdle();
    }
  };
  std::future<void> other = std::async(std::launch::async, run, 1);
  run(0);
  other.get();
}

TEST_F(Gloo, MeetsAgainOnRankZerosServer) { meet_twice(free_port()); }

TEST_F(Gloo, MeetsAgainOnTheServerOfTorchrun) {
  const c10d::TCPStore agent("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false});
  c10::utils::set_env("TORCHELASTIC_USE_AGENT_STORE", "True");
  const auto restore = c10::make_scope_exit([] { unsetenv("TORCHELASTIC_USE_AGENT_STORE"); });
  meet_twice(agent.getPort());
}

// Rank 0 alone uses the second weight, and none the third.
void replay_as_one_process(int64_t size, at::Device device, at::Device messages) {
  const Tensor start = at::randn({3, 3, 3}, device);
  const Tensor batches = at::randn({6, size, 2, 3}, device);
  const auto loss = [](const Tensors& weights, const Tensor& rows, int64_t rank) {
    const Tensor y = rows.mm(weights[0]).tanh();
    return (rank == 0 ? y.mm(weights[1]) : y).square().mean();
  };
  const Branching alone(start);
  for (const Tensor& batch : batches.unbind()) {
    for (int64_t rank = 0; rank < size; ++rank) {
      (loss(alone.parameters, batch[rank], rank) / 2).backward();
    }
    alone.descend();
  }
  on_ranks(size, messages, [&](const train::DataParallel& world) {
    const Branching model(start);
    const Tensor rows = at::empty({2, 3}, device);
    train::CapturedStep step(
        model.parameters, [&] { return loss(model.parameters, rows, world.rank()); }, world, 0.5);
    for (const Tensor& batch : batches.unbind()) {
      rows.copy_(batch[world.rank()]);
      step();
      EXPECT_FALSE(model.parameters[2].grad().defined());
      model.descend();
    }
    EXPECT_TRUE(close(at::stack(model.parameters), at::stack(alone.parameters), 1e-5, 1e-5));
  });
}

TEST_F(Gloo, SumsTheGradientsOfACapturedStep) { replay_as_one_process(3, at::kCPU, at::kCPU); }

TEST_F(CudaNccl, ReplaysTheMessagesOfACapturedStep) {
  replay_as_one_process(1, at::kCUDA, at::kCUDA);
}

TEST_F(CudaNccl, SendsAfterTheReplayOnGloo) {
  require_gloo();
  if (!IsSkipped()) {
    replay_as_one_process(1, at::kCUDA, at::kCPU);
  }
}

TEST_F(CudaNccl, AveragesGradientsInAWorldOfOne) {
  on_ranks(1, at::kCUDA,
           [](const train::DataParallel& world) { average_mixed_gradients(world, at::kCUDA); });
  train_as_one_process(1, at::kCUDA);
}

}  // namespace
}  // namespace offgrid::test
