#include "common/progress.h"

#include <cmath>
#include <iostream>

#include <unistd.h>

namespace offgrid::examples {
namespace {

std::string clock_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto two_digits = [](int64_t value) { return std::to_string(100 + value).substr(1); };
  return std::to_string(whole / 3600) + ":" + two_digits(whole / 60 % 60) + ":" +
         two_digits(whole % 60);
}

}  // namespace

ProgressBar::ProgressBar(int64_t done, int64_t total, int64_t later)
    : first_(done), total_(total), later_(later), is_terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() { std::cerr << (is_open_ ? "\n" : ""); }

bool ProgressBar::is_due(int64_t done) const {
  constexpr int64_t kPipeLines = 4;
  const auto silence = Clock::now() - shown_;
  return is_terminal_ ? done == total_ || silence > std::chrono::milliseconds(100)
                      : kPipeLines * done / total_ > kPipeLines * (done - 1) / total_ ||
                            silence > std::chrono::seconds(30);
}

void ProgressBar::show(int64_t done, const std::string& status) {
  constexpr int64_t kBarWidth = 20;
  shown_ = Clock::now();
  const double per_step =
      std::chrono::duration<double>(shown_ - started_).count() / static_cast<double>(done - first_);
  const std::string line =
      status + "  " + clock_text(per_step * static_cast<double>(total_ - done + later_)) + " left";
  if (is_terminal_) {
    const int64_t filled = kBarWidth * done / total_;
    std::cerr << "\r[" + std::string(filled, '#') + std::string(kBarWidth - filled, '.') + "] " +
                     line + "\x1b[K";
    is_open_ = true;
  } else {
    std::cerr << line + "\n";
  }
}

}  // namespace offgrid::examples
