// Whether a cloud's values survive rounding to float32 and to float64.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace offgrid::io {

struct CloudColumns {
  std::span<const double> values;      // [points, columns]
  std::span<const std::string> names;  // one for each column
  std::span<const int64_t> order;      // every column, with x, y and z first
};

// What float32 would spoil, as a phrase for a message, or "".
std::string float32_loss(const CloudColumns& cloud);

// Throws at a named column of 64-bit integers that float64 has rounded, since ids would merge.
// Times are spared: nanoseconds since 1970 move by at most 128.
void check_fits_float64(const std::string& file, const CloudColumns& cloud);

}  // namespace offgrid::io
