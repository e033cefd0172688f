// The benchmark's table and CSV file, and the bars that it holds results against.
#pragma once

#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "benchmark/measure.h"

namespace offgrid::bench {

class Report {
 public:
  // Prints the table's heading. An empty path means no such file.
  Report(std::string device, const PeakRates& peak, const std::string& csv_path,
         const std::string& bars_path);

  void add(const Row& row, const Measurement& measurement);

  [[nodiscard]] int missed_bars() const { return missed_bars_; }

 private:
  using Record = std::map<std::string, std::string>;

  struct Verdict {
    std::optional<Times> peer;
    std::string text;
  };

  void read_bars(const std::string& path);
  [[nodiscard]] Verdict judge(const Row& row, const Measurement& measurement) const;
  [[nodiscard]] Verdict judge_slowdown(const Row& row, const Times& ours) const;

  std::string device_;
  std::string csv_path_;
  std::ofstream csv_;
  std::map<std::string, Record> bars_;  // by Row::key
  std::map<std::string, Times> plain_;  // by op
  int missed_bars_ = 0;
};

}  // namespace offgrid::bench
