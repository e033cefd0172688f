// Dates in the calendars of the CF conventions, whose names are in lower case here.
#pragma once

#include <optional>
#include <string>

namespace offgrid::io {

// On average.
double days_in_year(const std::string& calendar);

// From 1970-01-01 to the first of a month. Gregorian, unless `year_days` is whole.
double days_to_month(int year, int month, double year_days);

// The date in units such as "hours since 1900-1-1 00:00:0.0", in hours since 1970-01-01 UTC.
std::optional<double> epoch_of(const std::string& units, const std::string& calendar);

}  // namespace offgrid::io
