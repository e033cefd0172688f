#include "train_sphere/survey.h"

#include <algorithm>

#include <ATen/ATen.h>

#include "common/fingerprint.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// Sums of departures from each cell's first value, so that a constant field has no variance at all.
class Moments {
 public:
  explicit Moments(at::IntArrayRef shape)
      : origin_(at::zeros(shape, at::kDouble)),
        count_(at::zeros_like(origin_)),
        sum_(at::zeros_like(origin_)),
        squares_(at::zeros_like(origin_)) {}

  void add(const Tensor& fields) {
    origin_ = at::where(count_ == 0, fields, origin_);
    count_ += ~fields.isnan();
    const Tensor departure = (fields - origin_).nan_to_num_();
    sum_ += departure;
    squares_.addcmul_(departure, departure);
  }

  [[nodiscard]] Climate climate() const {
    const Tensor shift = sum_ / count_;
    return {.mean = origin_ + shift, .variance = (squares_ / count_ - shift.square()).clamp_min(0)};
  }

 private:
  Tensor origin_;
  Tensor count_;
  Tensor sum_;
  Tensor squares_;
};

}  // namespace

Survey survey_of(Weather& weather, int64_t train_steps, bool keeps) {
  constexpr int64_t kBlockValues = int64_t{1} << 23U;
  const int64_t times = weather.steps.numel();
  const int64_t block = std::max<int64_t>(kBlockValues / weather.step_values(), 1);
  const Tensor kept = at::empty(
      {keeps ? times : 0, std::ssize(weather.names), weather.nlat, weather.nlon}, at::kFloat);
  Fingerprint fingerprint;
  Moments moments(kept.sizes().slice(1));
  const Tensor has_gaps = at::empty({times}, at::kBool);
  for (int64_t first = 0; first < times; first += block) {
    const Tensor fields = weather.read(first, std::min(block, times - first));
    has_gaps.slice(0, first, first + block) = fields.isnan().flatten(1).any(1);
    if (keeps) {
      kept.slice(0, first, first + block) = fields;
    }
    for (int64_t i = 0; i < fields.size(0); ++i) {
      fingerprint.add(fields[i]);
      if (first + i < train_steps) {
        moments.add(fields[i]);
      }
    }
  }
  weather.values = keeps ? kept : Tensor();
  return {.fingerprint = fingerprint.add(weather.steps).text(),
          .climate = moments.climate(),
          .has_gaps = has_gaps};
}

}  // namespace offgrid::examples
