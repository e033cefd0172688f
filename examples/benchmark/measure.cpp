#include "benchmark/measure.h"

#include <algorithm>
#include <chrono>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "offgrid/runtime.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Work = std::function<void()>;

// On CUDA the clock starts on an idle GPU, so launch time counts.
double time_once(const Work& work, [[maybe_unused]] at::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    at::cuda::CUDAEvent start(cudaEventDefault);
    at::cuda::CUDAEvent stop(cudaEventDefault);
    c10::cuda::device_synchronize();
    start.record();
    work();
    stop.record();
    stop.synchronize();
    return start.elapsed_time(stop);
  }
#endif
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

// One run warms up. Then up to 31 are timed, and as few as 3 of a slow one.
double median_ms(const Work& work, at::Device device) {
  const double budget_ms = device.is_cpu() ? 600 : 100;
  time_once(work, device);
  std::vector<double> times;
  for (double total = 0; times.size() < 3 || (times.size() < 31 && total < budget_ms);) {
    total += times.emplace_back(time_once(work, device));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

std::optional<double> peak_mb([[maybe_unused]] const Work& work,
                              [[maybe_unused]] at::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    const auto allocated = [&] {
      return allocator::getDeviceStats(device.index()).allocated_bytes[0];
    };
    allocator::resetPeakStats(device.index());
    const int64_t before = allocated().current;
    work();
    return static_cast<double>(allocated().peak - before) / 1e6;
  }
#endif
  return std::nullopt;
}

std::vector<Tensor> leaves_of(const std::vector<Tensor>& inputs, bool in_float32) {
  std::vector<Tensor> leaves;
  leaves.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    leaves.push_back((in_float32 ? input.to(at::kFloat) : input).detach().requires_grad_());
  }
  return leaves;
}

// The result, then the gradient of each leaf.
std::vector<Tensor> train_step(const Computation& computation, const std::vector<Tensor>& leaves,
                               const Tensor& cotangent) {
  std::vector<Tensor> results{computation(leaves)};
  if (!leaves.empty()) {
    const auto gradients = torch::autograd::grad(results, leaves, {cotangent});
    results.insert(results.end(), gradients.begin(), gradients.end());
  }
  return results;
}

Tensor make_cotangent(const Contest& contest) {
  return contest.inputs.empty() ? Tensor() : at::randn_like(contest.ours(contest.inputs));
}

Times time_both(const Computation& computation, const Contest& contest, const Tensor& cotangent,
                at::Device device) {
  Times times{.forward_ms = median_ms([&] { computation(contest.inputs); }, device)};
  if (!contest.inputs.empty()) {
    const std::vector<Tensor> leaves = leaves_of(contest.inputs, false);
    times.train_ms = median_ms([&] { train_step(computation, leaves, cotangent); }, device);
  }
  return times;
}

void time_rivals(const Contest& contest, const Tensor& cotangent, at::Device device,
                 Measurement& result) {
  Times best = time_both(contest.rivals.front().run, contest, cotangent, device);
  std::string forward_name = contest.rivals.front().name;
  std::string train_name = forward_name;
  for (size_t i = 1; i < contest.rivals.size(); ++i) {
    const Times times = time_both(contest.rivals[i].run, contest, cotangent, device);
    if (times.forward_ms < best.forward_ms) {
      best.forward_ms = times.forward_ms;
      forward_name = contest.rivals[i].name;
    }
    if (times.train_ms < best.train_ms) {
      best.train_ms = times.train_ms;
      train_name = contest.rivals[i].name;
    }
  }
  result.rival = best;
  result.rival_names =
      forward_name == train_name ? forward_name : forward_name + " / " + train_name;
}

void check_close(const char* what, const Tensor& ours, const Tensor& theirs, double tolerance) {
  if (!ours.is_floating_point()) {
    TORCH_CHECK(ours.equal(theirs), "our ", what, " differs from libtorch's");
    return;
  }
  const auto error = ((ours - theirs).norm() / theirs.norm()).item<double>();
  TORCH_CHECK(error <= tolerance, "our ", what, " differs from libtorch's by a relative ", error);
}

}  // namespace

double copy_bytes_per_ms(at::Device device) {
  const Tensor from = at::rand({device.is_cpu() ? 64'000'000 : 512'000'000}, device);
  const Tensor to = at::empty_like(from);
  return 2.0 * static_cast<double>(from.nbytes()) / median_ms([&] { to.copy_(from); }, device);
}

std::string device_name([[maybe_unused]] at::Device device) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
    return properties.name;
  }
#endif
  return "CPU (" + std::to_string(at::get_num_threads()) + " threads)";
}

void check_against_rival(const Contest& contest) {
  const Tensor cotangent = make_cotangent(contest);
  const auto ours = train_step(contest.ours, leaves_of(contest.inputs, false), cotangent);
  const auto theirs = train_step(contest.rivals.front().run, leaves_of(contest.inputs, true),
                                 cotangent.defined() ? cotangent.to(at::kFloat) : cotangent);
  synchronize();
  const at::NoGradGuard no_grad;
  const double tolerance = ours[0].element_size() == 2 ? 1e-2 : 1e-4;
  check_close("result", ours[0], theirs[0], tolerance);
  for (size_t i = 1; i < ours.size(); ++i) {
    const auto summary = [&](const Tensor& gradient) {
      return contest.has_ties ? (gradient.to(at::kFloat) * contest.inputs[i - 1]).sum(0) : gradient;
    };
    check_close("gradient", summary(ours[i]), summary(theirs[i]), tolerance);
  }
}

Measurement measure(const Contest& contest, at::Device device, double bytes_per_ms,
                    bool with_rivals) {
  const Tensor cotangent = make_cotangent(contest);
  const std::vector<Tensor> leaves = leaves_of(contest.inputs, false);
  Measurement result{
      .ours = time_both(contest.ours, contest, cotangent, device),
      .peak_mb = peak_mb([&] { train_step(contest.ours, leaves, cotangent); }, device),
      .floor = {.forward_ms = contest.forward_bytes / bytes_per_ms,
                .train_ms = contest.train_bytes / bytes_per_ms}};
  if (const int threads = at::get_num_threads(); device.is_cpu() && threads > 1) {
    at::set_num_threads(1);
    result.one_thread = time_both(contest.ours, contest, cotangent, device);
    at::set_num_threads(threads);
  }
  if (with_rivals) {
    time_rivals(contest, cotangent, device, result);
  }
  return result;
}

}  // namespace offgrid::bench
