#include "benchmark/measure.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <numeric>
#include <span>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#if OFFGRID_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include "offgrid/runtime.h"
#include "offgrid/train/captured_call.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Work = std::function<void()>;

struct Patience {
  int fewest_rounds;
  int most_rounds;
  double budget_ms;   // for an entry's rounds, past the fewest
  double warm_up_ms;  // on CUDA, where launches count
  double busy_ms;     // for which the GPU is kept busy at least, where they do not
};

Patience patience_of(Effort effort, at::Device device) {
  const bool is_cpu = device.is_cpu();
  if (effort == Effort::kFull) {
    return {3, 31, is_cpu ? 1500.0 : 100.0, 100, 2};
  }
  return effort == Effort::kGlance ? Patience{1, is_cpu ? 9 : 3, is_cpu ? 20.0 : 5.0, 2, 0.4}
                                   : Patience{3, is_cpu ? 31 : 11, is_cpu ? 150.0 : 20.0, 10, 1};
}

// Something to time, and on how many CPU threads.
struct Entry {
  Work work;
  int threads = at::get_num_threads();
  bool hides_launches = false;
  std::vector<double> times;
  double host_ms = 0;  // that the work takes to queue on an idle GPU

  [[nodiscard]] double median() const {
    std::vector<double> sorted = times;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
};

double host_time(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

// On CUDA the clock starts on an idle GPU, so launch time counts, unless the entry hides it.
double time_once(const Entry& entry, [[maybe_unused]] at::Device device,
                 [[maybe_unused]] const Patience& patience) {
#if OFFGRID_CUDA
  if (device.is_cuda()) {
    at::cuda::CUDAEvent start(cudaEventDefault);
    at::cuda::CUDAEvent stop(cudaEventDefault);
    c10::cuda::device_synchronize();
    if (entry.hides_launches) {
      constexpr double kCyclesPerMs = 2e6;
      at::cuda::sleep(std::llround(kCyclesPerMs * std::max(patience.busy_ms, 2 * entry.host_ms)));
    }
    start.record();
    entry.work();
    stop.record();
    stop.synchronize();
    return start.elapsed_time(stop);
  }
#endif
  return host_time(entry.work);
}

void use_threads(int threads) {
  if (threads != at::get_num_threads()) {
    at::set_num_threads(threads);
  }
}

// The first run fills caches and lays out plans. Host threads that have waited for a GPU then take
// tens of milliseconds to come back to full speed.
void warm_up(Entry& entry, at::Device device, const Patience& patience) {
  time_once(entry, device, patience);
  if (device.is_cuda() && entry.hides_launches) {
    entry.host_ms = host_time(entry.work);
  }
  for (double spent_ms = 0;
       device.is_cuda() && !entry.hides_launches && spent_ms < patience.warm_up_ms;) {
    spent_ms += time_once(entry, device, patience);
  }
}

// The entries take turns, so that a busy moment on the machine slows them all alike.
void time_in_turns(std::span<Entry> entries, at::Device device, const Patience& patience) {
  const int usual_threads = at::get_num_threads();
  for (int round = 0; round <= patience.most_rounds; ++round) {
    for (Entry& entry : entries) {
      if (round > patience.fewest_rounds &&
          std::reduce(entry.times.begin(), entry.times.end()) > patience.budget_ms) {
        continue;
      }
      use_threads(entry.threads);
      if (round == 0) {
        warm_up(entry, device, patience);
      } else {
        entry.times.push_back(time_once(entry, device, patience));
      }
    }
  }
  use_threads(usual_threads);
}

// On CUDA each entry runs back to back, as the peers' figures were taken. After a slow rival's
// turn, the host threads would start cold.
void time_entries(std::span<Entry> entries, at::Device device, Effort effort) {
  const size_t together = device.is_cpu() ? entries.size() : 1;
  for (size_t first = 0; first < entries.size(); first += together) {
    time_in_turns(entries.subspan(first, together), device, patience_of(effort, device));
  }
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

bool has_backward(const Contest& contest) {
  return !contest.inputs.empty() || !contest.parameters.empty();
}

// The result, then the gradient of each leaf and each parameter.
std::vector<Tensor> train_step(const Contest& contest, const Computation& computation,
                               std::vector<Tensor> leaves, const Tensor& cotangent) {
  std::vector<Tensor> results{computation(leaves)};
  if (has_backward(contest)) {
    leaves.insert(leaves.end(), contest.parameters.begin(), contest.parameters.end());
    const auto gradients = torch::autograd::grad(results, leaves, {cotangent});
    results.insert(results.end(), gradients.begin(), gradients.end());
  }
  return results;
}

Tensor make_cotangent(const Contest& contest) {
  return has_backward(contest) ? at::randn_like(contest.ours(contest.inputs)) : Tensor();
}

struct Contender {
  const Computation* run;
  int threads;
};

std::vector<Times> time_all(const std::vector<Contender>& contenders, const Contest& contest,
                            const Tensor& cotangent, at::Device device, Effort effort) {
  const std::vector<Tensor> leaves = leaves_of(contest.inputs, false);
  std::vector<Entry> forward;
  std::vector<Entry> train;
  for (const Contender& one : contenders) {
    forward.push_back({[&] { (*one.run)(contest.inputs); }, one.threads, contest.hides_launches});
    if (has_backward(contest)) {
      train.push_back({[&] { train_step(contest, *one.run, leaves, cotangent); }, one.threads,
                       contest.hides_launches});
    }
  }
  for (std::vector<Entry>* entries : {&forward, &train}) {
    if (contest.is_captured && !entries->empty()) {
      Work& ours = entries->front().work;
      ours = [work = ours, call = std::make_shared<train::CapturedCall>(device)] { (*call)(work); };
    }
    time_entries(*entries, device, effort);
  }
  std::vector<Times> times;
  times.reserve(contenders.size());
  for (size_t i = 0; i < contenders.size(); ++i) {
    times.push_back({.forward_ms = forward[i].median(),
                     .train_ms = train.empty() ? std::nullopt : std::optional(train[i].median())});
  }
  return times;
}

// `times` are those of the contest's rivals.
template <class Result>
void note_best_rivals(const Contest& contest, std::span<const Times> times, Result& result) {
  const auto forward = std::ranges::min_element(times, {}, &Times::forward_ms);
  const auto train = std::ranges::min_element(times, {}, &Times::train_ms);
  result.rival = Times{.forward_ms = forward->forward_ms, .train_ms = train->train_ms};
  result.rival_names = contest.rivals[forward - times.begin()].name;
  if (train->train_ms.has_value() && train != forward) {
    result.rival_names += " / " + contest.rivals[train - times.begin()].name;
  }
}

// What a check compares: the result, each input's gradient, and all parameters' as one, since some
// of those are zero but for rounding.
std::vector<Tensor> outcome(const Contest& contest, const Computation& computation,
                            const Tensor& cotangent, bool in_float32) {
  at::manual_seed(0);  // for dropout
  std::vector<Tensor> results =
      train_step(contest, computation, leaves_of(contest.inputs, in_float32),
                 cotangent.defined() && in_float32 ? cotangent.to(at::kFloat) : cotangent);
  const c10::NoGradGuard no_grad;
  const size_t own = 1 + contest.inputs.size();
  for (size_t i = 1; i < results.size(); ++i) {
    if (i >= own) {
      results[i] = results[i].flatten();
    } else if (contest.has_ties) {
      results[i] = (results[i].to(at::kFloat) * contest.inputs[i - 1]).sum(0);
    }
  }
  if (results.size() > own) {
    results[own] = at::cat(at::TensorList(results).slice(own));
    results.resize(own + 1);
  }
  return results;
}

double relative_error(const Tensor& values, const Tensor& exact) {
  const c10::NoGradGuard no_grad;
  return ((values - exact).norm() / exact.norm()).item<double>();
}

}  // namespace

PeakRates measure_peak_rates(at::Device device) {
  const Tensor from = at::rand({device.is_cpu() ? 64'000'000 : 512'000'000}, device);
  const Tensor to = at::empty_like(from);
  const Tensor square = device.is_cpu()
                            ? at::randn({1024, 1024})
                            : at::randn({8192, 8192}, at::device(device).dtype(at::kBFloat16));
  std::vector<Entry> entries{{[&] { to.copy_(from); }}, {[&] { square.mm(square.t()); }}};
  time_entries(entries, device, Effort::kFull);
  return {.bytes_per_ms = 2.0 * static_cast<double>(from.nbytes()) / entries[0].median(),
          .flops_per_ms =
              2.0 * static_cast<double>(square.numel() * square.size(0)) / entries[1].median()};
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

void allow_tf32(bool allowed) {
  at::globalContext().setAllowTF32CuBLAS(allowed);
  at::globalContext().setAllowTF32CuDNN(allowed);
}

void check_against_rival(const Contest& contest) {
  const Computation& reference = contest.reference ? contest.reference : contest.rivals.front().run;
  const Tensor cotangent = make_cotangent(contest);
  const auto ours = outcome(contest, contest.ours, cotangent, false);
  const auto theirs = outcome(contest, reference, cotangent, true);
  const bool has_tf32 = at::globalContext().allowTF32CuBLAS();
  allow_tf32(false);
  const auto exact = has_tf32 ? outcome(contest, reference, cotangent, true) : theirs;
  allow_tf32(has_tf32);
  synchronize();
  for (size_t i = 0; i < ours.size(); ++i) {
    const char* what = i == 0 ? "result" : "gradient";
    if (!ours[i].is_floating_point()) {
      TORCH_CHECK(ours[i].equal(exact[i]), "our ", what, " differs from the reference's");
      continue;
    }
    // Rounding can tip a ReLU or a maximum the other way, which moves a layer's gradients further.
    const bool can_tip = i > 0 && !contest.parameters.empty();
    const double rounding = ours[0].element_size() == 2 || can_tip ? 1e-2 : 1e-4;
    const double tolerance =
        (contest.rounds_to_16_bits ? 5e-2 : rounding) + 3 * relative_error(theirs[i], exact[i]);
    const double error = relative_error(ours[i], exact[i]);
    TORCH_CHECK(error <= tolerance, "our ", what, " differs from the reference's by a relative ",
                error, ", and may by ", tolerance);
  }
}

Measurement measure(const Contest& contest, at::Device device, const PeakRates& peak,
                    bool with_rivals) {
  const Tensor cotangent = make_cotangent(contest);
  const int threads = at::get_num_threads();
  const bool with_one_thread = device.is_cpu() && threads > 1;
  std::vector<Contender> contenders{{&contest.ours, threads}};
  if (with_one_thread) {
    contenders.push_back({&contest.ours, 1});
  }
  const size_t first_rival = contenders.size();
  for (size_t i = 0; with_rivals && i < contest.rivals.size(); ++i) {
    contenders.push_back({&contest.rivals[i].run, threads});
  }
  const std::vector<Times> times = time_all(contenders, contest, cotangent, device, Effort::kFull);

  const std::vector<Tensor> leaves = leaves_of(contest.inputs, false);
  const auto floor_ms = [&](double bytes, double flops) {
    return std::max(bytes / peak.bytes_per_ms, flops / peak.flops_per_ms);
  };
  Measurement result{
      .ours = times[0],
      .peak_mb = peak_mb([&] { train_step(contest, contest.ours, leaves, cotangent); }, device),
      .one_thread = with_one_thread ? std::optional(times[1]) : std::nullopt,
      .floor = {.forward_ms = floor_ms(contest.forward_bytes, contest.forward_flops),
                .train_ms = floor_ms(contest.train_bytes, contest.train_flops)}};
  if (with_rivals) {
    note_best_rivals(contest, std::span(times).subspan(first_rival), result);
  }
  return result;
}

Comparison compare_times(const Contest& contest, at::Device device, bool with_rivals,
                         Effort effort) {
  std::vector<Contender> contenders{{&contest.ours, at::get_num_threads()}};
  for (size_t i = 0; with_rivals && i < contest.rivals.size(); ++i) {
    contenders.push_back({&contest.rivals[i].run, at::get_num_threads()});
  }
  const std::vector<Times> times =
      time_all(contenders, contest, make_cotangent(contest), device, effort);
  Comparison result{.ours = times[0]};
  if (with_rivals) {
    note_best_rivals(contest, std::span(times).subspan(1), result);
  }
  return result;
}

}  // namespace offgrid::bench
