// Threads stand in for processes here. tests/examples/loop_test.cpp runs real ones.
#include "offgrid/train/data_parallel.h"

#include <cstdlib>
#include <future>
#include <thread>

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/nn/modules.h>

#include "support/process.h"
#include "support/testing.h"

namespace offgrid::test {
namespace {

void on_ranks(int64_t size, at::Device device,
              const std::function<void(const train::DataParallel&)>& body) {
  const int port = free_port();
  std::vector<std::future<void>> ranks(size);
  for (int64_t rank = 0; rank < size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      body(train::DataParallel(train::Rendezvous{rank, size, 0, "127.0.0.1", port}, device));
    });
  }
  for (std::future<void>& rank : ranks) {
    rank.get();
  }
}

class Gloo : public testing::Test {
 protected:
  void SetUp() override { require_gloo(); }
};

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

class CudaNccl : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }
};

TEST_F(CudaNccl, AveragesGradientsInAWorldOfOne) {
  on_ranks(1, at::kCUDA,
           [](const train::DataParallel& world) { average_mixed_gradients(world, at::kCUDA); });
}

}  // namespace
}  // namespace offgrid::test
