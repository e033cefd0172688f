#include "sphere/harmonics/libtorch_fft.h"

#include <cstdint>
#include <mutex>
#include <set>
#include <vector>

#include <ATen/ops/fft_irfft.h>
#include <ATen/ops/fft_rfft.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/launch.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

// A new cuFFT plan whose first run is on another stream than the default one can read its tables
// before they are ready. So each plan first runs to its end on the default stream. `in` and
// `length` determine the plan that libtorch makes for `transform`.
template <class Transform>
void prepare_plan(const Tensor& in, int64_t length, const Transform& transform) {
  if (!in.is_cuda() || core::is_capturing(in.device())) {
    return;
  }
  const auto address = reinterpret_cast<uintptr_t>(core::input_data(in));
  std::vector<int64_t> key{in.device().index(), static_cast<int64_t>(in.scalar_type()), length,
                           address % (2 * in.element_size()) == 0 ? 0 : 1};
  key.insert(key.end(), in.sizes().begin(), in.sizes().end());
  key.insert(key.end(), in.strides().begin(), in.strides().end());

  constexpr size_t kMostPlans = 1024;  // well within libtorch's cache of 4096
  static std::mutex mutex;
  static std::set<std::vector<int64_t>> prepared;
  const std::scoped_lock lock(mutex);
  if (prepared.contains(key)) {
    return;
  }
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  cuda.getStream(in.device()).synchronize();
  const c10::Stream first = cuda.getDefaultStream(in.device());
  const c10::StreamGuard on_default(first);
  transform();
  first.synchronize();
  if (prepared.size() == kMostPlans) {
    prepared.clear();
  }
  prepared.insert(std::move(key));
}

}  // namespace

Tensor rfft(const Tensor& fields) {
  const auto transform = [&] { return at::fft_rfft(fields); };
  prepare_plan(fields, fields.size(-1), transform);
  return transform();
}

void irfft(const Tensor& spectra, Tensor fields) {
  const auto transform = [&] {
    at::fft_irfft_out(fields, spectra, fields.size(-1), -1, "forward");
  };
  prepare_plan(spectra, fields.size(-1), transform);
  transform();
}

}  // namespace offgrid::sphere
