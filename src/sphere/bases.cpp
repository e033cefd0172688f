// The built-in filter bases. docs/sphere.md lists what their shapes count.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <numbers>
#include <optional>
#include <vector>

#include "offgrid/ops/disco.h"

namespace offgrid::ops {
namespace {

using std::numbers::pi;

// A cell on the edge is inside, so that rounding never decides a support.
std::optional<double> hat(double distance, double half_width) {
  if (std::abs(distance) > half_width + 1e-9) {
    return std::nullopt;
  }
  return std::max(0.0, 1 - std::abs(distance) / half_width);
}

// Hats on `rings` radii across the diameter, and `sectors` angles.
class PiecewiseLinear final : public FilterBasis {
 public:
  PiecewiseLinear(int rings, int sectors) : rings_(rings), sectors_(sectors), centres_(rings % 2) {}

  [[nodiscard]] int64_t size() const override { return rings_ / 2 * sectors_ + centres_; }

  [[nodiscard]] bool is_isotropic(int64_t k) const override {
    return sectors_ == 1 || k < centres_;
  }

  [[nodiscard]] std::optional<double> value(int64_t k, double r, double phi,
                                            double radius) const override {
    const double step = 2 * radius / (rings_ + 1);
    if (k < centres_) {
      return hat(r, step);
    }
    const auto [ring, sector] = std::div(static_cast<int>(k) - centres_, sectors_);
    const double centre = (ring + (centres_ == 1 ? 1 : 0.5)) * step;
    if (sectors_ == 1) {
      return hat(r - centre, step);
    }
    const double width = 2 * pi / sectors_;
    const double offset = phi - (sector * width - pi);
    const auto patch = [&](double signed_r, double angle) -> std::optional<double> {
      const auto radial = hat(signed_r - centre, step);
      const auto angular = hat(std::remainder(angle, 2 * pi), width);
      return radial.has_value() && angular.has_value() ? std::optional(*radial * *angular)
                                                       : std::nullopt;
    };
    // Without a central hat, the innermost ones reach through the centre.
    const auto near = patch(r, offset);
    const auto far = centres_ == 1 ? std::nullopt : patch(-r, offset + pi);
    return far.has_value() ? std::optional(near.value_or(0) + *far) : near;
  }

 private:
  int rings_;
  int sectors_;
  int centres_;
};

// Plane waves under a Hann window.
class Harmonic final : public FilterBasis {
 public:
  Harmonic(int southward, int eastward, bool is_normalised)
      : eastward_(eastward), norms_(static_cast<size_t>(southward) * eastward, 1) {
    // Trained weights depend on this very sum, and not on the integral that it stands for.
    constexpr int kRadii = 50;
    constexpr int kAngles = 200;
    for (int k = 0; is_normalised && k < std::ssize(norms_); ++k) {
      double sum = 0;
      for (int i = 0; i < kRadii; ++i) {
        const double u = (i + 0.5) / kRadii;
        for (int j = 0; j < kAngles; ++j) {
          sum += std::pow(windowed(k, u, 2 * pi * j / kAngles), 2) * u;
        }
      }
      norms_[k] = std::sqrt(sum * 2 * pi / (kRadii * kAngles));
    }
  }

  [[nodiscard]] int64_t size() const override { return std::ssize(norms_); }

  [[nodiscard]] bool is_isotropic(int64_t k) const override { return k == 0; }

  [[nodiscard]] std::optional<double> value(int64_t k, double r, double phi,
                                            double radius) const override {
    return windowed(static_cast<int>(k), r / radius, phi) / norms_[k];
  }

 private:
  static double wave(int order, double z) {
    const int periods = (order + 1) / 2;
    return order % 2 == 1 ? std::sin(periods * pi * z) : std::cos(periods * pi * z);
  }

  [[nodiscard]] double windowed(int k, double u, double phi) const {
    return std::pow(std::cos(pi * u / 2), 2) * wave(k % eastward_, u * std::sin(phi)) *
           wave(k / eastward_, u * std::cos(phi));
  }

  int eastward_;
  std::vector<double> norms_;
};

class Zernike final : public FilterBasis {
 public:
  explicit Zernike(int degrees) {
    for (int n = 0; n < degrees; ++n) {
      for (int m = -n; m <= n; m += 2) {
        modes_.push_back({.n = n, .m = m});
      }
    }
  }

  [[nodiscard]] int64_t size() const override { return std::ssize(modes_); }

  [[nodiscard]] bool is_isotropic(int64_t k) const override { return modes_[k].m == 0; }

  [[nodiscard]] std::optional<double> value(int64_t k, double r, double phi,
                                            double radius) const override {
    const auto [n, m] = modes_[k];
    const int up = (n + std::abs(m)) / 2;
    const int down = n - up;
    double coefficient = 1;  // n choose down
    for (int i = 1; i <= down; ++i) {
      coefficient *= 1.0 * (up + i) / i;
    }
    double radial = 0;
    for (int t = 0; t <= down; ++t) {
      radial += coefficient * std::pow(r / radius, n - 2 * t);
      coefficient *= -1.0 * (up - t) * (down - t) / ((t + 1) * std::max(n - t, 1));
    }
    return radial * (m >= 0 ? std::cos(m * phi) : std::sin(m * phi)) /
           std::sqrt(pi * (m == 0 ? 2 : 1) / (2 * n + 2));
  }

 private:
  struct Mode {
    int n;
    int m;
  };
  std::vector<Mode> modes_;
};

// The modes of a drum, by rising frequency.
class FourierBessel final : public FilterBasis {
 public:
  FourierBessel(int radial, int angular) {
    // Zero n of J_0 lies just above (n - 1/4) pi, and the next more than 3 further on.
    const double highest = zeros(0, radial * pi).back();
    for (int m = 0; m <= angular && m < highest; ++m) {
      for (const double zero : zeros(m, highest)) {
        const double norm =
            std::abs(std::cyl_bessel_j(m + 1, zero)) * std::sqrt(pi * (m == 0 ? 1 : 0.5));
        for (int copy = 0; copy < (m == 0 ? 1 : 2); ++copy) {
          modes_.push_back({.m = m, .zero = zero, .norm = norm, .is_sine = copy == 1});
        }
      }
    }
    std::ranges::stable_sort(modes_, {}, &Mode::zero);
  }

  [[nodiscard]] int64_t size() const override { return std::ssize(modes_); }

  [[nodiscard]] bool is_isotropic(int64_t k) const override { return modes_[k].m == 0; }

  [[nodiscard]] std::optional<double> value(int64_t k, double r, double phi,
                                            double radius) const override {
    const Mode& mode = modes_[k];
    return std::cyl_bessel_j(mode.m, mode.zero * r / radius) *
           (mode.is_sine ? std::sin(mode.m * phi) : std::cos(mode.m * phi)) / mode.norm;
  }

 private:
  struct Mode {
    int m;
    double zero;
    double norm;
    bool is_sine;
  };

  // Those of J_m in (0, limit]. They lie beyond m, and more than 3 apart.
  static std::vector<double> zeros(int m, double limit) {
    const auto is_positive = [&](double x) { return std::cyl_bessel_j(m, x) > 0; };
    std::vector<double> found;
    for (int whole = m; whole < limit; ++whole) {
      double low = whole;
      double high = whole + 1;
      if (is_positive(low) != is_positive(high)) {
        for (int bit = 0; bit < 53; ++bit) {
          const double middle = (low + high) / 2;
          (is_positive(middle) == is_positive(low) ? low : high) = middle;
        }
        if (low <= limit) {
          found.push_back(low);
        }
      }
    }
    return found;
  }

  std::vector<Mode> modes_;
};

}  // namespace

std::shared_ptr<const FilterBasis> filter_basis(std::string_view type, KernelShape shape) {
  constexpr int64_t kLargest = 256;
  const auto count = [&](int64_t number, int64_t least) {
    TORCH_CHECK(number >= least && number <= kLargest,
                "filter_basis: kernel_shape must hold numbers from ", least, " to ", kLargest,
                ", but holds ", number);
    return static_cast<int>(number);
  };
  const int first = count(shape.first, 1);
  if (type == "piecewise linear") {
    return std::make_shared<PiecewiseLinear>(first, count(shape.second.value_or(1), 1));
  }
  if (type == "harmonic" || type == "morlet") {
    return std::make_shared<Harmonic>(first, count(shape.second.value_or(first), 1),
                                      type == "harmonic");
  }
  if (type == "zernike") {
    return std::make_shared<Zernike>(first);
  }
  TORCH_CHECK(type == "fourier-bessel", "filter_basis: unknown basis_type '", type,
              "'; the types are piecewise linear, harmonic, morlet, zernike and fourier-bessel");
  return std::make_shared<FourierBessel>(first, count(shape.second.value_or(first), 0));
}

}  // namespace offgrid::ops
