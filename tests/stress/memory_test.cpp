// Long training runs, and running out of memory, for a layer of each family.
#include <c10/util/ScopeExit.h>
#include <malloc.h>

#if OFFGRID_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "offgrid/offgrid.h"
#include "offgrid/train/fused_adam.h"

#include "stress/problems.h"

namespace offgrid::test {
namespace {

constexpr int64_t kWidth = 32;

struct Model {
  std::shared_ptr<torch::nn::Module> module;
  // On new random data, in an amount that grows with `size`.
  std::function<Tensor(int64_t size, at::Device)> forward;
};

Tensor features(at::IntArrayRef sizes, at::Device device) {
  return at::randn(sizes, at::device(device).requires_grad(true));
}

Tensor numbers_below(int64_t count, at::IntArrayRef sizes, at::Device device) {
  return at::randint(count, sizes, at::device(device).dtype(at::kLong));
}

Model pooling() {
  const auto layer = nn::AttentionalAggregation(torch::nn::Linear(kWidth, 1)).ptr();
  return {layer, [=](int64_t size, at::Device device) {
            const Tensor x = features({256 * size, kWidth}, device);
            const Tensor index = numbers_below(8 * size, {256 * size}, device);
            return layer->forward(x, index) + std::get<0>(ops::scatter_max(x, index, 0));
          }};
}

Model graph() {
  const auto layer = nn::GATConv(kWidth, kWidth).ptr();
  return {layer, [=](int64_t size, at::Device device) {
            return layer->forward(features({64 * size, kWidth}, device),
                                  numbers_below(64 * size, {2, 512 * size}, device));
          }};
}

Model points() {
  const auto layer =
      nn::SetAbstraction(nn::SetAbstractionOptions(16, {{0.4, 8, {kWidth, 16, 16}}})).ptr();
  return {layer, [=](int64_t size, at::Device device) {
            return std::get<1>(layer->forward(at::rand({2, 64 * size, 3}, device),
                                              features({2, kWidth, 64 * size}, device)));
          }};
}

Model sphere() {
  const auto layer = nn::DiscreteContinuousConvS2(
                         nn::DiscreteContinuousConvS2Options(4, 8, {16, 32}, {16, 32}, {3, 3}))
                         .ptr();
  return {layer, [=](int64_t size, at::Device device) {
            return layer->forward(features({size, 4, 16, 32}, device));
          }};
}

Model attention() {
  const auto layer = nn::MraSelfAttention(nn::MraOptions()
                                              .hidden_size(kWidth)
                                              .num_attention_heads(1)
                                              .max_position_embeddings(96)
                                              .block_per_row(2))
                         .ptr();
  return {layer, [=](int64_t size, at::Device device) {
            return layer->forward(features({size, 96, kWidth}, device));
          }};
}

Model on(at::Device device, Model (*make)()) {
  at::manual_seed(0);
  Model model = make();
  model.module->to(device);
  return model;
}

constexpr std::array kModels{pooling, graph, points, sphere, attention};

int64_t host_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

int64_t device_bytes([[maybe_unused]] at::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    return c10::cuda::CUDACachingAllocator::getDeviceStats(0).requested_bytes[0].current;
  }
#endif
  return 0;
}

using Stress = DeviceTest;

TEST_P(Stress, AThousandTrainingStepsKeepNoMemory) {
  const BackwardOnThisThread in_order;
  for (const auto make : kModels) {
    const Model model = on(device(), make);
    SCOPED_TRACE(model.module->name());
    train::FusedAdam optimizer(model.module->parameters());
    const auto bytes_after = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad();
        model.forward(1 + step % 2, device()).square().mean().backward();
        optimizer.step();
      }
      synchronize();
      return std::pair(host_bytes(), device_bytes(device()));
    };
    const auto [host_before, device_before] = bytes_after(100);
    const auto [host_after, device_after] = bytes_after(1000);
    EXPECT_LE(device_after, device_before);
    // malloc's thread caches count as in use. One tensor kept for each step would take 200 kB.
    EXPECT_LT(host_after - host_before, 100'000);
  }
}

OFFGRID_ON_EACH_DEVICE(Stress);

#if OFFGRID_CUDA
class CudaOutOfMemory : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }
};

// Whether a step fits in `bytes` more than are in use.
bool fits(const std::function<void()>& step, double bytes) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  allocator::emptyCache();
  size_t unused = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&unused, &total));
  const auto reserved = static_cast<double>(allocator::getDeviceStats(0).reserved_bytes[0].current);
  allocator::setMemoryFraction((reserved + bytes) / static_cast<double>(total), 0);
  const auto lift = c10::make_scope_exit([] { allocator::setMemoryFraction(1, 0); });
  try {
    step();
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

// The limit rises in small steps, so that one allocation after another is the one that fails.
TEST_F(CudaOutOfMemory, LeavesTheNextSmallerCallRight) {
  const auto small_step = [](const Model& model) {
    at::manual_seed(1);
    const Tensor result = model.forward(2, at::kCUDA);
    return Tensors{result, gradient(result.square(), model.module->parameters().front())};
  };
  for (const auto make : kModels) {
    const Tensors expected = small_step(on(at::kCUDA, make));
    const Model model = on(at::kCUDA, make);
    SCOPED_TRACE(model.module->name());
    const auto large_step = [&] { model.forward(4096, at::kCUDA).square().mean().backward(); };
    int failures = 0;
    for (; !fits(large_step, 2e7 * std::pow(1.15, failures)); ++failures) {
      const Tensors actual = small_step(model);
      EXPECT_TRUE(close(actual[0], expected[0], 1e-4, 1e-4));
      EXPECT_TRUE(close(actual[1], expected[1], 1e-3, 1e-3));
    }
    EXPECT_GT(failures, 3);
  }
  synchronize();
}

// The tables that a plan builds on first use are among the allocations that fail.
TEST_F(CudaOutOfMemory, LeavesEachProblemRight) {
  for (int kind = 0; kind < problem_kinds(); ++kind) {
    SCOPED_TRACE(problem_name(kind));
    const Problem problem = draw_problem(kind, 1, Sizes::kWide);
    const auto options = at::device(at::kCUDA).dtype(problem.has_16_bits ? at::kHalf : at::kFloat);
    const Tensors one = problem.inputs(1, options);
    const Tensors many = problem.inputs(30'000'000 / one.front().numel(), options);
    int failures = 0;
    while (!fits([&] { result_and_gradients(problem, many); }, 1e6 * std::pow(1.3, failures))) {
      ++failures;
    }
    EXPECT_GT(failures, 3);
    const Tensors actual = result_and_gradients(problem, one);
    const Tensors expected = result_and_gradients(draw_problem(kind, 1, Sizes::kWide), one);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(agree(actual[i], expected[i], 2e-3)) << i;
    }
  }
  synchronize();
}
#endif

}  // namespace
}  // namespace offgrid::test
