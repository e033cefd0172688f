#include "common/progress.h"

#include <cmath>
#include <iostream>

#include <c10/util/Exception.h>
#include <unistd.h>

namespace offgrid::examples {

void show_progress(const std::string& task, int64_t done, int64_t total,
                   const std::string& status) {
  constexpr int64_t kBarWidth = 24;
  constexpr int64_t kPipeLines = 4;
  const std::string count = std::to_string(done) + "/" + std::to_string(total);
  if (isatty(STDERR_FILENO) != 0) {
    const int64_t filled = kBarWidth * done / total;
    std::cerr << '\r' << task << " [" << std::string(filled, '#')
              << std::string(kBarWidth - filled, '.') << "] " << count << "  " << status << "\x1b[K"
              << (done == total ? "\n" : "");
  } else if (kPipeLines * done / total > kPipeLines * (done - 1) / total) {
    std::cerr << task << ' ' << count << "  " << status << '\n';
  }
}

void finish_epoch(const std::vector<double>& losses, int64_t epochs) {
  TORCH_CHECK(std::isfinite(losses.back()), "the loss became ", losses.back(), " in epoch ",
              losses.size(), "; try a lower --lr");
  show_progress("epoch", std::ssize(losses), epochs, "loss " + std::to_string(losses.back()));
}

}  // namespace offgrid::examples
