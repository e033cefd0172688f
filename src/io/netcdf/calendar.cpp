#include "io/netcdf/calendar.h"

#include <chrono>
#include <cmath>
#include <tuple>

#include "io/text.h"

namespace offgrid::io {
namespace {

// The digits at the start of `text`, which loses them and one of `then` after them.
std::optional<double> take_number(std::string_view& text, std::string_view then) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  text.remove_prefix(digits.size());
  if (!text.empty() && then.find(text.front()) != std::string_view::npos) {
    text.remove_prefix(1);
  }
  return parse_number(digits);
}

// From text such as "06:30:00.0 +01:00", or none of it, to UTC.
std::optional<double> hours_of_day(std::string_view text) {
  double hours = take_number(text, ":").value_or(0);
  hours += take_number(text, ":").value_or(0) / 60;
  hours += take_number(text, "").value_or(0) / 3600;
  text = trim(text);
  if (text.starts_with('+') || text.starts_with('-')) {
    const double sign = text.starts_with('+') ? -1 : 1;
    text.remove_prefix(1);
    const double zone = take_number(text, ":").value_or(0);
    hours += sign * (zone < 24 ? zone : std::floor(zone / 100) + std::fmod(zone, 100) / 60);
    hours += sign * take_number(text, "").value_or(0) / 60;
  }
  return text.empty() || text == "z" || text == "utc" || text == "gmt" ? std::optional(hours)
                                                                       : std::nullopt;
}

}  // namespace

double days_in_year(const std::string& calendar) {
  if (calendar == "360_day") {
    return 360;
  }
  if (calendar == "noleap" || calendar == "365_day") {
    return 365;
  }
  return calendar == "all_leap" || calendar == "366_day" ? 366 : 365.2425;
}

double days_to_month(int year, int month, double year_days) {
  const auto gregorian = [](int y, int m) {
    return static_cast<double>(
        std::chrono::sys_days(std::chrono::year(y) / m / 1).time_since_epoch().count());
  };
  if (year_days != std::floor(year_days)) {
    return gregorian(year, month);
  }
  // In a model's calendar, all years are alike.
  const int like = year_days == 366 ? 1972 : 1970;
  return (year - 1970) * year_days +
         (year_days == 360 ? 30 * (month - 1) : gregorian(like, month) - gregorian(like, 1));
}

std::optional<double> epoch_of(const std::string& units, const std::string& calendar) {
  constexpr std::string_view kStart = "hours since ";
  const std::string lower = lower_case(units);
  if (!lower.starts_with(kStart)) {
    return std::nullopt;
  }
  std::string_view text = trim(std::string_view(lower).substr(kStart.size()));
  const double year = take_number(text, "-").value_or(-1);
  const double month = take_number(text, "-").value_or(0);
  const double day = take_number(text, "t").value_or(0);
  const std::optional<double> hours = hours_of_day(trim(text));
  if (year < 0 || year > 9999 || month < 1 || month > 12 || day < 1 || day > 31 ||
      !hours.has_value()) {
    return std::nullopt;
  }
  double days =
      days_to_month(static_cast<int>(year), static_cast<int>(month), days_in_year(calendar)) + day -
      1;
  // The usual calendar is Julian before the reform, and NCEP's files count from the year 1.
  const bool is_mixed = calendar.empty() || calendar == "standard" || calendar == "gregorian";
  if (calendar == "julian" ||
      (is_mixed && std::tuple(year, month, day) < std::tuple(1582, 10, 15))) {
    const double centuries = std::floor((year - (month < 3 ? 1 : 0)) / 100);
    days += centuries - std::floor(centuries / 4) - (is_mixed ? 2 : 15);
  }
  return 24 * days + *hours;
}

}  // namespace offgrid::io
