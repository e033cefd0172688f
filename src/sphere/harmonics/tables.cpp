// The tables of associated Legendre functions, by the three-term recurrence in float64.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

#include <ATen/ATen.h>

#include "core/kernel/cpu/parallel.h"
#include "sphere/harmonics/cuda_kernels.h"
#include "sphere/harmonics/harmonics.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;

constexpr std::string_view kHarmonicPlan = "HarmonicPlan";

// Beyond it, the recurrence would start from values that float64 cannot hold.
constexpr int64_t kMaxDegrees = 1800;

// The orthonormal functions of one order, without the Condon-Shortley factor.
class LegendreOrder {
 public:
  LegendreOrder(int64_t order, int64_t degrees, c10::ArrayRef<double> colatitudes)
      : order_(order),
        rows_(colatitudes.size()),
        values_(std::max<int64_t>(degrees - order, 0) * rows_) {
    const auto m = static_cast<double>(order);
    double first = 1 / std::sqrt(4 * std::numbers::pi);
    for (int64_t k = 1; k <= order; ++k) {
      first *= std::sqrt(1 + 0.5 / static_cast<double>(k));
    }
    std::vector<double> cosines(rows_);
    for (size_t i = 0; i < rows_ && order < degrees; ++i) {
      cosines[i] = std::cos(colatitudes[i]);
      values_[i] = first * std::pow(std::sin(colatitudes[i]), m);
    }
    double last_factor = 1;
    for (int64_t degree = order + 1; degree < degrees; ++degree) {
      const auto l = static_cast<double>(degree);
      const double factor = std::sqrt((4 * l * l - 1) / (l * l - m * m));
      for (size_t i = 0; i < rows_; ++i) {
        values_[(degree - order) * rows_ + i] =
            factor * (cosines[i] * at(degree - 1, i) - at(degree - 2, i) / last_factor);
      }
      last_factor = factor;
    }
  }

  [[nodiscard]] double at(int64_t degree, size_t row) const {
    return degree < order_ ? 0 : values_[(degree - order_) * rows_ + row];
  }

 private:
  int64_t order_;
  size_t rows_;
  std::vector<double> values_;
};

// Calls write(degree, row, value) for one order.
template <class Write>
void evaluate_order(LegendreKind function, int64_t order, int64_t degrees,
                    c10::ArrayRef<double> colatitudes, const Write& write) {
  const LegendreOrder own(order, degrees, colatitudes);
  const int64_t beside = function == LegendreKind::kValue ? 0 : degrees;
  const LegendreOrder lower(std::abs(order - 1), beside, colatitudes);
  const LegendreOrder higher(order + 1, beside, colatitudes);
  const auto m = static_cast<double>(order);
  for (int64_t degree = order; degree < degrees; ++degree) {
    const auto l = static_cast<double>(degree);
    const double down = (order == 0 ? -0.5 : 0.5) * std::sqrt((l + m) * (l - m + 1));
    const double up = 0.5 * std::sqrt((l - m) * (l + m + 1));
    for (size_t i = 0; i < colatitudes.size(); ++i) {
      const auto slope = [&] { return down * lower.at(degree, i) - up * higher.at(degree, i); };
      if (function != LegendreKind::kOverSine) {
        write(degree, i, function == LegendreKind::kValue ? own.at(degree, i) : slope());
      } else if (const double sine = std::sin(colatitudes[i]); sine > 1e-12) {
        write(degree, i, m * own.at(degree, i) / sine);
      } else if (order == 1) {
        write(degree, i, slope() * std::cos(colatitudes[i]));  // the limit at a pole
      }
    }
  }
}

// The same for the plan's rows and convention.
template <class Write>
void tabulate_order(const Harmonics& plan, LegendreKind function, int64_t order,
                    const Write& write) {
  // Products with smaller values would be subnormal in float32, which is slow on a CPU.
  constexpr double kNegligible = 1e-22;
  const double sign = plan.options.csphase && order % 2 == 1 ? -1 : 1;
  evaluate_order(function, order, plan.degrees,
                 c10::ArrayRef(plan.grid.grid().colatitudes).slice(0, plan.rows),
                 [&](int64_t l, size_t i, double value) {
                   write(l, static_cast<int64_t>(i),
                         std::abs(value) > kNegligible ? sign * value : 0);
                 });
}

int table_key(LegendreKind function, int form) { return 3 * static_cast<int>(function) + form; }

bool is_symmetric(const std::vector<double>& colatitudes) {
  return std::ranges::equal(colatitudes, colatitudes | std::views::reverse, [](double a, double b) {
    return std::abs(a + b - std::numbers::pi) < 1e-14;
  });
}

}  // namespace

int64_t count_degrees(std::string_view kind, int64_t nlat, int64_t nlon,
                      const ops::HarmonicOptions& options) {
  TORCH_CHECK(options.norm == "ortho" || options.norm == "unnorm" || options.norm == "schmidt",
              kHarmonicPlan, ": norm must be ortho, unnorm or schmidt, but is '", options.norm,
              "'");
  int64_t exact = kind == "driscoll-healy" ? nlat / 2 : (nlat + 1) / 2;
  if (kind == "legendre-gauss" || kind == "lobatto") {
    exact = kind == "lobatto" ? nlat - 1 : nlat;
  }
  const int64_t degrees =
      std::min(options.lmax.value_or(exact), options.mmax.value_or(nlon / 2 + 1));
  TORCH_CHECK(degrees > 0 && degrees <= kMaxDegrees, kHarmonicPlan,
              ": the smaller of lmax and mmax must be from 1 to ", kMaxDegrees, ", but is ",
              degrees);
  return degrees;
}

Harmonics::Harmonics(ops::SphereGrid grid_, ops::HarmonicOptions options_)
    : grid(std::move(grid_)),
      options(std::move(options_)),
      degrees(count_degrees(grid.kind(), grid.nlat(), grid.nlon(), options)),
      orders(std::min(degrees, grid.nlon() / 2 + 1)),
      is_folded(is_symmetric(grid.grid().colatitudes)),
      rows(is_folded ? (grid.nlat() + 1) / 2 : grid.nlat()) {}

const std::vector<Tensor>& Harmonics::table(LegendreKind function, at::Device device,
                                            at::ScalarType dtype) const {
  return tables.on(device, table_key(function, dtype == at::kDouble ? 1 : 0), [&] {
    std::vector<Tensor> blocks;
    for (int64_t first = 0; first < orders; first += kOrderBlock) {
      const int64_t count = std::min(kOrderBlock, orders - first);
      const Tensor block = at::zeros({2, count, (degrees - first + 1) / 2, rows}, at::kDouble);
      auto entries = block.accessor<double, 4>();
      kernel::cpu::parallel_for(count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t m = first + begin; m < first + end; ++m) {
          tabulate_order(*this, function, m, [&](int64_t l, int64_t i, double value) {
            entries[(l - m) % 2][m - first][(l - m) / 2][i] = value;
          });
        }
      });
      blocks.push_back(block.to(dtype));
    }
    return blocks;
  });
}

const Tensor& Harmonics::table_by_order(LegendreKind function, at::Device device) const {
  constexpr int64_t kCacheLine = 32;
  const auto make = [&] {
    const Tensor table =
        at::zeros({order_start(orders, degrees), kernel::ceil_div(rows, kCacheLine) * kCacheLine},
                  at::kFloat);
    auto entries = table.accessor<float, 2>();
    kernel::cpu::parallel_for(orders, 1, [&](int64_t begin, int64_t end) {
      for (int64_t m = begin; m < end; ++m) {
        tabulate_order(*this, function, m, [&](int64_t l, int64_t i, double value) {
          entries[order_start(m, degrees) + l - m][i] = static_cast<float>(value);
        });
      }
    });
    return std::vector{table};
  };
  return tables.on(device, table_key(function, 2), make).front();
}

}  // namespace offgrid::sphere

namespace offgrid::ops {

HarmonicPlan::HarmonicPlan(const SphereGrid& grid, const HarmonicOptions& options)
    : harmonics_(std::make_shared<const sphere::Harmonics>(grid, options)) {}

const SphereGrid& HarmonicPlan::grid() const { return harmonics_->grid; }

int64_t HarmonicPlan::degrees() const { return harmonics_->degrees; }

}  // namespace offgrid::ops
