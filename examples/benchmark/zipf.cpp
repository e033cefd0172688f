#include "benchmark/zipf.h"

#include <numeric>

#include <ATen/ATen.h>

namespace offgrid::bench {

using at::Tensor;

Tensor zipf_lengths(int64_t groups, int64_t rows, double skew) {
  const Tensor rank = at::arange(groups, at::kLong);
  const Tensor running = (rank + 1).to(at::kDouble).pow(-skew).cumsum(0);
  const Tensor ends = (running * (rows / running[-1])).round().to(at::kLong);
  const Tensor lengths = at::diff(ends, 1, 0, at::zeros({1}, at::kLong));
  int64_t step = 7919;
  while (std::gcd(step, groups) != 1) {
    ++step;
  }
  return at::empty_like(lengths).scatter_(0, (rank * step + 12345) % groups, lengths);
}

Tensor offsets_of(const Tensor& lengths) { return at::constant_pad_nd(lengths.cumsum(0), {1, 0}); }

}  // namespace offgrid::bench
