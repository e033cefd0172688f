#include "io/netcdf/time.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include <ATen/ops/tensor.h>
#include <c10/util/Exception.h>
#include <netcdf.h>

#include "io/netcdf/calendar.h"
#include "io/netcdf/values.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using Values = std::vector<double>;
using Counts = std::vector<int64_t>;

constexpr int kMaxTicks = 3600;  // in the shortest interval
constexpr const char* kDateUnits = "hours since 1970-01-01";

// In kDateUnits, from YYYYMM, YYYYDDD, or YYYYMMDD with any of hh, mm and ss after it.
std::optional<double> hours_of_date(std::string digits, double year_days) {
  const bool has_day_of_year = digits.size() == 7;
  if (digits.size() < 6 || digits.size() > 14 || (digits.size() % 2 == 1 && !has_day_of_year)) {
    return std::nullopt;
  }
  const int day_of_year = has_day_of_year ? std::stoi(digits.substr(4)) : 1;
  digits.resize(has_day_of_year ? 4 : digits.size());
  digits += std::string("00000101000000").substr(digits.size());
  const auto part = [&](size_t start) { return std::stoi(digits.substr(start, 2)); };
  const int year = 100 * part(0) + part(2);
  if (year < 1500 || year > 2500 || part(4) < 1 || part(4) > 12 || part(6) < 1 || part(6) > 31 ||
      part(8) > 24 || part(10) > 59 || part(12) > 59 || day_of_year < 1 || day_of_year > 366) {
    return std::nullopt;
  }
  return 24 * (days_to_month(year, part(4), year_days) + part(6) - 1 + day_of_year - 1) + part(8) +
         part(10) / 60.0 + part(12) / 3600.0;
}

// Numbers such as 19790101, where a fraction is one of a day. None unless all are dates.
std::optional<Values> hours_of_dates(Values numbers, double year_days) {
  for (double& number : numbers) {
    const std::string digits =
        number > 0 && number < 1e14 ? std::to_string(static_cast<int64_t>(number)) : "";
    const std::optional<double> hours = hours_of_date(digits, year_days);
    if (!hours.has_value()) {
      return std::nullopt;
    }
    number = *hours + 24 * (number - std::floor(number));
  }
  return numbers;
}

// Text such as 1979-01-01T06:00.
Values hours_of_labels(const NetcdfFile& file, const NetcdfFile::Variable& coordinate,
                       double year_days) {
  Values values;
  for (const std::string& label : read_labels(file, coordinate)) {
    std::string digits = label;
    std::erase_if(digits, [](char letter) { return letter < '0' || letter > '9'; });
    digits.resize(std::min<size_t>(digits.size(), 14));
    // Seven digits in text are more likely a month or a day without its leading zero.
    const auto hours = digits.size() == 7 ? std::nullopt : hours_of_date(digits, year_days);
    TORCH_CHECK(hours.has_value(), file.name(), ": the time coordinate '", coordinate.name,
                "' holds ", excerpt(label), ", which is not a date such as 1979-01-31 06:00");
    values.push_back(*hours);
  }
  return values;
}

// Each of the rising intervals in ticks, if all are whole numbers of them but for `rounding` and 1%
// of a tick.
std::optional<Counts> in_ticks(const Values& intervals, double tick, double rounding) {
  Counts counts;
  double length = 0;
  double ticks = 0;
  for (const double interval : intervals) {
    const double count = std::round(interval / tick);
    // The tick is only as exact as the intervals that it was measured on.
    const double slack = 0.01 * tick + rounding * (1 + count / std::max(ticks, 1.0));
    if (std::abs(interval - count * tick) > slack) {
      return std::nullopt;
    }
    counts.push_back(static_cast<int64_t>(count));
    length += interval;
    ticks += count;
    tick = length / ticks;
  }
  return counts;
}

// Each interval in calendar months, whichever day of its month a time is stamped with.
std::optional<Counts> in_months(const Values& intervals, double unit_days, double year_days) {
  Counts counts;
  for (const double interval : intervals) {
    const double days = interval * unit_days;
    const double months = std::round(12 * days / year_days);
    if (days < 27.9 * months || days > 31.1 * months ||
        std::abs(days - months * year_days / 12) > 3.5) {
      return std::nullopt;
    }
    counts.push_back(static_cast<int64_t>(months));
  }
  return counts;
}

// Each interval on the slowest clock that has them all. They rise, and `unit_days` is 0 if unknown.
Counts count_ticks(const Values& intervals, double rounding, double unit_days, double year_days) {
  const double shortest = intervals.front();
  // Beyond this, an interval could be taken for the next count.
  rounding = std::min(rounding, shortest / 8);
  std::optional<Counts> counts = in_ticks(intervals, shortest, rounding);
  if (!counts.has_value() && unit_days > 0) {
    counts = in_months(intervals, unit_days, year_days);
  }
  // At the last try, any interval is within the slack of some count.
  for (int parts = 2; !counts.has_value(); ++parts) {
    counts = in_ticks(intervals, shortest / parts, parts < kMaxTicks ? rounding : shortest);
  }
  const int64_t common = std::reduce(counts->begin(), counts->end(), int64_t{0},
                                     [](int64_t a, int64_t b) { return std::gcd(a, b); });
  for (int64_t& count : *counts) {
    count /= common;
  }
  return *counts;
}

Counts steps_of(const Values& times, double rounding, double unit_days, double year_days) {
  Counts steps(times.size());
  if (times.size() == 1) {
    return steps;
  }
  Values intervals(times.size());
  std::adjacent_difference(times.begin(), times.end(), intervals.begin());
  Values rising(intervals.begin() + 1, intervals.end());
  std::ranges::sort(rising);
  const Counts ticks = count_ticks(rising, rounding, unit_days, year_days);
  for (size_t i = 1; i < times.size(); ++i) {
    steps[i] =
        steps[i - 1] + ticks[std::ranges::lower_bound(rising, intervals[i]) - rising.begin()];
  }
  return steps;
}

// The times in the file's order.
struct Reading {
  Values values;
  std::string units;
  double unit_days = 0;  // if known
  double rounding = 0;   // what the stored type can add to an interval
};

Reading read_in_hours(const NetcdfFile& file, const NetcdfFile::Variable& coordinate,
                      double year_days) {
  if (!coordinate.is_numeric()) {
    return {.values = hours_of_labels(file, coordinate, year_days),
            .units = kDateUnits,
            .unit_days = 1.0 / 24};
  }
  Reading reading{.values = read_coordinate(file, coordinate),
                  .units = std::string(trim(file.text(coordinate, "units")))};
  const std::string units = lower_case(reading.units);
  const std::string unit = units.substr(0, units.find(' '));
  const bool has_epoch = units.find(" since ") != std::string::npos;
  const std::optional<double> seconds = seconds_in(unit);
  if (seconds.has_value() && (has_epoch || units == unit)) {
    for (double& value : reading.values) {
      value = value * *seconds / 3600;
    }
    reading.units.replace(0, unit.size(), "hours");
    reading.unit_days = 1.0 / 24;
  } else if (auto dates = hours_of_dates(reading.values, year_days); dates && !has_epoch) {
    return {.values = std::move(*dates), .units = kDateUnits, .unit_days = 1.0 / 24};
  } else if (unit.starts_with("year") || lower_case(coordinate.name).starts_with("year")) {
    reading.unit_days = year_days;
  }
  if (coordinate.type == NC_FLOAT) {
    const auto [lowest, highest] = std::ranges::minmax(reading.values);
    reading.rounding = std::max(-lowest, highest) * std::numeric_limits<float>::epsilon();
  }
  return reading;
}

}  // namespace

std::optional<double> seconds_in(std::string_view unit) {
  static const std::map<std::string_view, double> lengths{{"nanosecond", 1e-9},
                                                          {"ns", 1e-9},
                                                          {"microsecond", 1e-6},
                                                          {"us", 1e-6},
                                                          {"millisecond", 1e-3},
                                                          {"ms", 1e-3},
                                                          {"second", 1},
                                                          {"sec", 1},
                                                          {"s", 1},
                                                          {"minute", 60},
                                                          {"min", 60},
                                                          {"hour", 3600},
                                                          {"hr", 3600},
                                                          {"h", 3600},
                                                          {"day", 86400},
                                                          {"d", 86400},
                                                          {"week", 604800}};
  if (unit.size() > 2 && unit.ends_with('s')) {
    unit.remove_suffix(1);
  }
  const auto found = lengths.find(unit);
  return found != lengths.end() ? std::optional(found->second) : std::nullopt;
}

Times read_times(const NetcdfFile& file, const NetcdfFile::Variable& coordinate) {
  const std::string where = file.name() + ": the time coordinate '" + coordinate.name + "'";
  const std::string calendar = lower_case(file.text(coordinate, "calendar"));
  const Reading reading = read_in_hours(file, coordinate, days_in_year(calendar));
  // Sorting would put the January that follows a December before it.
  TORCH_CHECK(
      reading.unit_days > 0 || lower_case(reading.units).find(" since ") != std::string::npos ||
          std::ranges::is_sorted(reading.values) ||
          std::ranges::is_sorted(reading.values, std::greater()),
      where, " rises and falls, and has no units such as 'days since 1979-01-01' to order it by");

  Times times{.units = reading.units,
              .calendar = calendar,
              .unit_days = reading.unit_days,
              .rounding = reading.rounding,
              .stored = std::vector<size_t>(reading.values.size())};
  std::iota(times.stored.begin(), times.stored.end(), 0);
  std::ranges::stable_sort(times.stored, {}, [&](size_t i) { return reading.values[i]; });
  for (const size_t i : times.stored) {
    times.values.push_back(reading.values[i]);
  }
  // Closer times than this could not be counted in 64 bits.
  const double resolution = (times.values.back() - times.values.front()) * 0x1p-48;
  for (size_t i = 1; i < times.values.size(); ++i) {
    TORCH_CHECK(times.values[i] - times.values[i - 1] > resolution, where,
                " has the same time at index ", times.stored[i - 1], " and at index ",
                times.stored[i], "; keep one of them");
  }
  return times;
}

void set_times(GlobalFields& fields, const Times& times) {
  fields.times = at::tensor(times.values, at::kDouble);
  fields.time_units = times.units;
  fields.steps = at::tensor(
      steps_of(times.values, times.rounding, times.unit_days, days_in_year(times.calendar)),
      at::kLong);
  fields.calendar = times.calendar;
  fields.epoch_hours = epoch_of(times.units, times.calendar);
}

}  // namespace offgrid::io
