// Progress on standard error.
#pragma once

#include <cstdint>
#include <string>

namespace offgrid::examples {

// On a terminal, one line that is redrawn. In a pipe, a plain line for every quarter of the work.
void show_progress(const std::string& task, int64_t done, int64_t total, const std::string& status);

}  // namespace offgrid::examples
