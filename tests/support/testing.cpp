#include "support/testing.h"

#include <cstdlib>
#include <fstream>
#include <random>

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/cuda.h>
#include <torch/utils.h>

#include "offgrid/runtime.h"

namespace offgrid::test {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void require_device(at::DeviceType device) {
  torch::manual_seed(0);
  set_portable_kernels(environment("OFFGRID_PORTABLE") == "1");
  set_small_shared_memory(environment("OFFGRID_SMALL_SHARED") == "1");
  if (device == at::kCUDA && (OFFGRID_CUDA == 0 || !torch::cuda::is_available())) {
    ASSERT_NE(environment("OFFGRID_REQUIRE_CUDA"), "1") << "there is no GPU, or no CUDA build";
    GTEST_SKIP() << "no GPU";
  }
}

void DeviceTest::SetUp() { require_device(GetParam()); }

Tensor DeviceTest::floats(const std::vector<double>& values, at::ScalarType dtype) {
  return torch::tensor(values, at::kDouble).to(device(), dtype);
}

Tensor DeviceTest::longs(const std::vector<int64_t>& values, at::ScalarType dtype) {
  return torch::tensor(values, at::kLong).to(device(), dtype);
}

AssertionResult close(const Tensor& actual, const Tensor& expected, double rtol, double atol) {
  if (!actual.defined() || actual.sizes() != expected.sizes()) {
    return AssertionFailure() << "expected shape " << expected.sizes() << ", got "
                              << (actual.defined() ? c10::str(actual.sizes()) : "no tensor");
  }
  const at::ScalarType wide = actual.is_floating_point() ? at::kDouble : at::kLong;
  const Tensor got = actual.detach().cpu().to(wide).flatten();
  const Tensor wanted = expected.detach().cpu().to(wide).flatten();
  const Tensor wrong = actual.is_floating_point()
                           ? ~at::isclose(got, wanted, rtol, atol, /*equal_nan=*/true)
                           : got != wanted;
  if (!wrong.any().item<bool>()) {
    return AssertionSuccess();
  }
  const Tensor places = wrong.nonzero().flatten();
  const auto first = places[0].item<int64_t>();
  return AssertionFailure() << places.numel() << " of " << got.numel()
                            << " values differ; the first, number " << first << ", is "
                            << got[first].item<double>() << " and should be "
                            << wanted[first].item<double>();
}

AssertionResult same(const Tensor& actual, const Tensor& expected) {
  if (actual.defined() && actual.dtype() != expected.dtype()) {
    return AssertionFailure() << "expected " << expected.dtype() << ", got " << actual.dtype();
  }
  return close(actual, expected, 0, 0);
}

AssertionResult holds(const Tensor& actual, const std::vector<double>& expected) {
  return close(actual.flatten(), torch::tensor(expected, at::kDouble), 1e-6, 0);
}

AssertionResult fails_with(const std::function<void()>& action,
                           const std::vector<std::string>& fragments) {
  try {
    action();
    synchronize();
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    for (const std::string& fragment : fragments) {
      if (message.find(fragment) == std::string::npos) {
        return AssertionFailure() << "'" << fragment << "' is not in the error: " << message;
      }
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "nothing was thrown";
}

Tensor gradient(const Tensor& y, const Tensor& x, bool create_graph) {
  return torch::autograd::grad({y.sum()}, {x}, {}, /*retain_graph=*/true, create_graph).front();
}

Deterministic::Deterministic() { at::globalContext().setDeterministicAlgorithms(true, false); }

Deterministic::~Deterministic() { at::globalContext().setDeterministicAlgorithms(false, false); }

BackwardOnThisThread::BackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

BackwardOnThisThread::~BackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
}

ScratchFolder::ScratchFolder()
    : path_(std::filesystem::temp_directory_path() /
            ("offgrid-test-" + std::to_string(std::random_device()()))) {
  std::filesystem::create_directory(path_);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void ScratchFolder::write(const std::string& name, const std::string& content) const {
  std::filesystem::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << content;
}

}  // namespace offgrid::test
