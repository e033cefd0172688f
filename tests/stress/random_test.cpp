// Random problems against float64, which takes other kernels. OFFGRID_RANDOM_CASES asks for more.
#include <array>
#include <future>
#include <tuple>

#if OFFGRID_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

#include "offgrid/runtime.h"

#include "stress/problems.h"

namespace offgrid::test {
namespace {

// The same values: as they are, off their alignment, inside longer rows, or transposed.
Tensor viewed(const Tensor& input, int64_t way) {
  switch (way) {
    case 0:
      return at::constant_pad_nd(input.flatten(), {1, 0}, kNan).slice(0, 1).view(input.sizes());
    case 1:
      return at::constant_pad_nd(input, {0, 8}, kNan).slice(-1, 0, -8);
    case 2:
      return at::constant_pad_nd(input, {3, 0}, kNan).slice(-1, 3);
    case 3:
      return input.dim() > 2 ? input.transpose(1, 2).contiguous().transpose(1, 2) : input;
    default:
      return input;
  }
}

Tensors on_a_side_stream(const Problem& problem, const Tensors& inputs) {
#if OFFGRID_CUDA
  if (inputs.front().is_cuda()) {
    const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
    Tensors results = result_and_gradients(problem, inputs);
    side.current_stream().synchronize();
    return results;
  }
#endif
  return result_and_gradients(problem, inputs);
}

// A few dozen roundings in float32, and a few in 16 bits.
double tolerance_in(at::ScalarType dtype) {
  if (dtype == at::kFloat) {
    return 3e-5;
  }
  return dtype == at::kHalf ? 4e-3 : 3e-2;
}

class RandomProblems : public testing::TestWithParam<std::tuple<int, at::DeviceType>> {
 protected:
  void SetUp() override { require_device(std::get<1>(GetParam())); }
};

TEST_P(RandomProblems, MatchFloat64FromViewsOnTwoThreads) {
  const auto [kind, device] = GetParam();
  const std::string asked = environment("OFFGRID_RANDOM_CASES");
  const int usual = device == at::kCPU ? 3 : 12;
  for (int seed = 0; seed < (asked.empty() ? usual : std::stoi(asked)); ++seed) {
    const Problem problem = draw_problem(kind, seed);
    const auto dtype =
        std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(problem.has_16_bits ? seed % 3 : 0);
    SCOPED_TRACE(c10::str("seed ", seed, " in ", dtype, ": ", problem.label()));
    Tensors exact;
    std::array<Tensors, 2> inputs;
    for (const Tensor& input : problem.inputs(1 + seed % 2, at::device(device).dtype(dtype))) {
      exact.push_back(input.to(at::kDouble));
      inputs[0].push_back(input);
      inputs[1].push_back(viewed(input, at::randint(5, {}).item<int64_t>()));
    }
    synchronize();
    std::array runs{std::async(std::launch::async, on_a_side_stream, problem, inputs[0]),
                    std::async(std::launch::async, on_a_side_stream, problem, inputs[1])};
    const Tensors expected = result_and_gradients(problem, exact);
    for (auto& run : runs) {
      const Tensors actual = run.get();
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(agree(actual[i], expected[i], tolerance_in(dtype))) << "result " << i;
      }
      synchronize();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomProblems,
                         testing::Combine(testing::Range(0, problem_kinds()),
                                          testing::Values(at::kCPU, at::kCUDA)),
                         [](const auto& test) {
                           return problem_name(std::get<0>(test.param)) + "_" +
                                  c10::DeviceTypeName(std::get<1>(test.param), true);
                         });

}  // namespace
}  // namespace offgrid::test
