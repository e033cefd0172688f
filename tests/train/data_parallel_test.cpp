// Threads stand in for processes here. tests/examples/loop_test.cpp runs real ones.
#include "offgrid/train/data_parallel.h"

#include <future>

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

TEST_F(Gloo, AveragesGradientsThatSomeRanksLack) {
  on_ranks(2, at::kCPU,
           [](const train::DataParallel& world) { average_mixed_gradients(world, at::kCPU); });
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
