// What most test files need: devices, comparisons and expected errors.
#pragma once

#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <torch/types.h>

namespace offgrid::test {

using at::Tensor;
using Names = std::vector<std::string>;
using Tensors = std::vector<Tensor>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Call from SetUp. Skips the test without a GPU, or fails it under OFFGRID_REQUIRE_CUDA=1.
void require_device(at::DeviceType device);

// An environment variable, or "".
std::string environment(const char* name);

// A suite that runs on the CPU and on CUDA; instantiate it with OFFGRID_ON_EACH_DEVICE.
class DeviceTest : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override;

  static at::Device device() { return GetParam(); }
  static Tensor floats(const std::vector<double>& values, at::ScalarType dtype = at::kFloat);
  static Tensor longs(const std::vector<int64_t>& values, at::ScalarType dtype = at::kLong);
  static Tensor leaf(const std::vector<double>& values) { return floats(values).requires_grad_(); }
};

#define OFFGRID_ON_EACH_DEVICE(Suite)                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(at::kCPU, at::kCUDA), \
                           [](const auto& test) { return c10::DeviceTypeName(test.param, true); })

// Equal shapes, and |actual - expected| <= atol + rtol |expected|. Integers must be equal, and NaN
// equals NaN. Devices and floating dtypes may differ.
testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double rtol,
                               double atol);
testing::AssertionResult same(const Tensor& actual, const Tensor& expected);

// The flattened values, within float32 rounding.
testing::AssertionResult holds(const Tensor& actual, const std::vector<double>& expected);

// `action`, followed by offgrid::synchronize, throws a c10::Error that contains every fragment.
testing::AssertionResult fails_with(const std::function<void()>& action,
                                    const std::vector<std::string>& fragments);

// The gradient of y.sum().
Tensor gradient(const Tensor& y, const Tensor& x, bool create_graph = false);

// Turns libtorch's deterministic algorithms on, which also fills new tensors with NaN.
class Deterministic {
 public:
  Deterministic();
  ~Deterministic();
  Deterministic(const Deterministic&) = delete;
  Deterministic& operator=(const Deterministic&) = delete;
};

// Autograd's own thread would free a step's tensors some time after it.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread();
  ~BackwardOnThisThread();
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
};

// A new folder that is removed with all it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void write(const std::string& name, const std::string& content) const;

 private:
  std::filesystem::path path_;
};

}  // namespace offgrid::test
