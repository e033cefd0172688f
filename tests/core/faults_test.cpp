// When a kernel's complaint about bad data reaches the caller.
#include <cstdlib>
#include <future>

#include <torch/nn/modules/linear.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/io/npy.h"
#include "offgrid/offgrid.h"
#include "offgrid/train/captured_step.h"
#include "offgrid/train/fused_adam.h"
#include "offgrid/train/weights.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

TEST(CpuFaults, ThrowAtOnceAndLeaveOutAlone) {
  const Tensor out = at::ones({2});
  EXPECT_THROW(ops::scatter_sum(at::ones({3}), at::arange(3), 0, out), c10::Error);
  EXPECT_TRUE(holds(out, {1, 1}));
}

#if OFFGRID_CUDA
class CudaFaults : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }

  static Tensor sum_of_ones(const Tensor& index) {
    return ops::scatter_sum(at::ones({3}, at::kCUDA), index, 0, {}, 2);
  }
  static Tensor good() { return at::tensor({0, 1, 1}).cuda(); }
  static Tensor bad() { return at::tensor({0, 7, 1}).cuda(); }
};

TEST_F(CudaFaults, SynchronizeThrowsOnce) {
  EXPECT_NO_THROW(sum_of_ones(bad()));
  EXPECT_TRUE(fails_with([] {}, {"scatter_sum", "index 7 at position 1"}));
  EXPECT_NO_THROW(synchronize());
  EXPECT_TRUE(holds(sum_of_ones(good()), {1, 2}));
}

TEST_F(CudaFaults, TheNextCallThrowsAndNamesTheFaultyOp) {
  const Tensor index = good();
  sum_of_ones(bad());
  c10::cuda::device_synchronize();
  bool returned = false;
  EXPECT_TRUE(fails_with(
      [&] {
        ops::index_to_indptr(index, 2);
        returned = true;
      },
      {"scatter_sum", "index 7"}));
  EXPECT_FALSE(returned);
  EXPECT_TRUE(holds(sum_of_ones(index), {1, 2}));
}

TEST_F(CudaFaults, WaitDuringCaptureAndArriveFromReplays) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const Tensor index = good();
  sum_of_ones(bad());
  c10::cuda::device_synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor sum = sum_of_ones(index);
  graph.capture_end();
  EXPECT_TRUE(fails_with([] {}, {"index 7"}));

  graph.replay();
  EXPECT_TRUE(holds(sum, {1, 2}));
  index.fill_(-4);
  EXPECT_TRUE(fails_with([&] { graph.replay(); }, {"scatter_sum", "index -4"}));
}

// Unlike fails_with, this does not synchronise.
bool throws_index_7(const std::function<void()>& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return std::string(error.what()).find("index 7") != std::string::npos;
  }
  return false;
}

TEST_F(CudaFaults, StopReplaysStepsAndSaves) {
  const Tensor index = good();
  torch::nn::Linear model(1, 3);
  model->to(at::kCUDA);
  train::FusedAdam optimizer(model->parameters());
  train::CapturedStep step({model->bias},
                           [&] { return ops::scatter_sum(model->bias, index, 0, {}, 2).sum(); });
  step();
  step();
  const ScratchFolder folder;
  for (const auto& action : std::vector<std::function<void()>>{
           [&] { step(); }, [&] { optimizer.step(); },
           [&] { train::save_weights(*model, folder.path() / "model.safetensors"); },
           [&] { io::write_npy(folder.path() / "bias.npy", model->bias); }}) {
    index.copy_(bad());
    step().item<double>();
    index.copy_(good());
    EXPECT_TRUE(throws_index_7(action));
    EXPECT_NO_THROW(synchronize());
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(CudaFaults, ReachTheirOwnThreadWhateverOthersDo) {
  const auto elsewhere = [](const std::function<void()>& action) {
    return std::async(std::launch::async, throws_index_7, action).get();
  };
  const Tensor index = good();
  sum_of_ones(bad()).cpu();
  EXPECT_FALSE(elsewhere([&] { sum_of_ones(index); }));
  EXPECT_TRUE(elsewhere(synchronize));
  EXPECT_FALSE(elsewhere(synchronize));
  EXPECT_TRUE(throws_index_7([&] { sum_of_ones(index); }));

  EXPECT_FALSE(elsewhere([] { sum_of_ones(bad()).cpu(); }));
  EXPECT_NO_THROW(sum_of_ones(index));
  EXPECT_TRUE(throws_index_7(synchronize));
  EXPECT_NO_THROW(synchronize());
}

TEST_F(CudaFaults, StopTheBackwardPassOfTheirThread) {
  const Tensor x = at::ones({3}, at::kCUDA).requires_grad_();
  const Tensor loss = ops::scatter_sum(x, bad(), 0, {}, 2).sum();
  loss.item<double>();
  EXPECT_TRUE(throws_index_7([&] { loss.backward(); }));
  EXPECT_NO_THROW(synchronize());
}

TEST_F(CudaFaults, FailAProgramThatEndsWithoutLooking) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [](const Tensor& index) {
    sum_of_ones(index).cpu();
    std::exit(EXIT_SUCCESS);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(program(bad()), testing::ExitedWithCode(EXIT_FAILURE), "scatter_sum: index 7");
  EXPECT_EXIT(program(good()), testing::ExitedWithCode(EXIT_SUCCESS), "");
}
#endif

}  // namespace
}  // namespace offgrid::test
