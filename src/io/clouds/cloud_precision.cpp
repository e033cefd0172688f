#include "io/clouds/cloud_precision.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <limits>
#include <vector>

#include <c10/util/Exception.h>

#include "io/text.h"

namespace offgrid::io {
namespace {

// A millimetre or a millisecond. Only values beyond 32768 can move further, however wide the cloud.
constexpr double kMaxError = 1e-3;
// For small clouds and large units, such as degrees.
constexpr double kMaxErrorOfWidth = 1e-5;

struct Rounding {
  double error = 0;
  double value = 0;
};

// The worst in each column.
std::vector<Rounding> round_to_float32(const CloudColumns& cloud) {
  std::vector<Rounding> worst(cloud.names.size());
  for (size_t row = 0; row < cloud.values.size(); row += worst.size()) {
    for (size_t column = 0; column < worst.size(); ++column) {
      const double value = cloud.values[row + column];
      const double error = std::abs(value) > std::numeric_limits<float>::max()
                               ? std::abs(value)
                               : std::abs(value - static_cast<float>(value));
      if (std::isfinite(value) && error > worst[column].error) {
        worst[column] = {error, value};
      }
    }
  }
  return worst;
}

// From the 5th to the 95th percentile, so that stray points do not count. Zeros do not count
// either: they are how scanners and padding mark a missing point.
double width(const CloudColumns& cloud, size_t column) {
  std::vector<double> values;
  for (size_t i = column; i < cloud.values.size(); i += cloud.names.size()) {
    if (std::isfinite(cloud.values[i]) && cloud.values[i] != 0) {
      values.push_back(cloud.values[i]);
    }
  }
  if (values.empty()) {
    return 0;
  }
  const auto percentile = [&](int64_t rank) {
    std::ranges::nth_element(values, values.begin() + rank);
    return values[rank];
  };
  const int64_t tail = std::ssize(values) / 20;
  return percentile(std::ssize(values) - 1 - tail) - percentile(tail);
}

// That of the second widest axis. The narrowest is nothing in a flat cloud, and the widest is the
// height where the other two are in degrees.
double cloud_width(const CloudColumns& cloud) {
  std::array widths{width(cloud, cloud.order[0]), width(cloud, cloud.order[1]),
                    width(cloud, cloud.order[2])};
  std::ranges::sort(widths);
  return widths[1] > 0 ? widths[1] : widths[2];
}

}  // namespace

std::string float32_loss(const CloudColumns& cloud) {
  const std::vector<Rounding> worst = round_to_float32(cloud);
  const bool are_axes_exact = std::ranges::all_of(
      cloud.order.first(3), [&](int64_t axis) { return worst[axis].error == 0; });
  const double axes_width = are_axes_exact ? 0 : cloud_width(cloud);
  for (size_t i = 0; i < cloud.order.size(); ++i) {
    const int64_t column = cloud.order[i];
    const std::string& name = cloud.names[column];
    double extent = i < 3 ? axes_width : 0;
    if (i >= 3 && names_time(name)) {
      extent = width(cloud, column);
    }
    const auto [error, value] = worst[column];
    if (error > kMaxError || (extent > 0 && error > kMaxErrorOfWidth * extent)) {
      const std::string subject =
          c10::str("the value ", std::setprecision(15), value, " of ",
                   name.empty() ? "column " + std::to_string(column + 1) : excerpt(name));
      return std::abs(value) > std::numeric_limits<float>::max()
                 ? subject + " is too large for float32"
                 : c10::str("float32 would lose detail, moving ", subject, " by ",
                            std::setprecision(2), error);
    }
  }
  return "";
}

void check_fits_float64(const std::string& file, const CloudColumns& cloud) {
  for (const int64_t column : cloud.order.subspan(3)) {
    const std::string& name = cloud.names[column];
    bool is_whole = !name.empty() && !names_time(name);
    double largest = 0;
    for (size_t i = column; is_whole && i < cloud.values.size(); i += cloud.names.size()) {
      is_whole = std::isnan(cloud.values[i]) || std::trunc(cloud.values[i]) == cloud.values[i];
      largest = std::max(largest, std::abs(cloud.values[i]));
    }
    TORCH_CHECK(!is_whole || largest < 0x1p53 || largest > 0x1p64, file, ": ", excerpt(name),
                " holds integers of 2^53 or more, which float64 cannot tell apart; renumber them, "
                "or save the cloud without them");
  }
}

}  // namespace offgrid::io
