// Progress on standard error.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace offgrid::examples {

// On a terminal, one line that is redrawn. In a pipe, a plain line for every quarter of the work.
void show_progress(const std::string& task, int64_t done, int64_t total, const std::string& status);

// Shows the mean loss of the epoch that has just ended, and throws if it is not finite.
void finish_epoch(const std::vector<double>& losses, int64_t epochs);

}  // namespace offgrid::examples
