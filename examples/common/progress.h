// Progress on standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace offgrid::examples {

// On a terminal, one line that is redrawn. In a pipe, a plain line for every quarter of the work,
// and after 30 s of silence.
class ProgressBar {
 public:
  // `later` steps, of other bars, count towards the time left.
  ProgressBar(int64_t done, int64_t total, int64_t later);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Call after each step.
  [[nodiscard]] bool is_due(int64_t done) const;
  void show(int64_t done, const std::string& status);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t first_;
  int64_t total_;
  int64_t later_;
  bool is_terminal_;
  bool is_open_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

}  // namespace offgrid::examples
