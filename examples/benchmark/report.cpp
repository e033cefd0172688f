#include "benchmark/report.h"

#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <utility>
#include <vector>

namespace offgrid::bench {
namespace {

using Figure = std::optional<double>;

std::string fixed(Figure value, int decimals, const char* unit = "") {
  std::ostringstream text;
  if (value.has_value()) {
    text << std::fixed << std::setprecision(decimals) << *value << unit;
  }
  return text.str();
}

Figure ratio(Figure above, Figure below, double scale = 1) {
  return above.has_value() && below.has_value() ? Figure(scale * *above / *below) : std::nullopt;
}

// "forward / train", for `above` over `below`.
std::string ratios(const std::optional<Times>& above, const Times& below, bool as_percent) {
  if (!above.has_value()) {
    return "";
  }
  const auto text = [&](Figure a, Figure b) {
    return as_percent ? fixed(ratio(a, b, 100), 0, "%") : fixed(ratio(a, b), 2, "x");
  };
  const std::string train = text(above->train_ms, below.train_ms);
  return text(above->forward_ms, below.forward_ms) + (train.empty() ? "" : " / " + train);
}

void print_line(const std::vector<std::string>& cells) {
  const std::vector<int> widths{46, 9, 9, 8, 13, 17, 35, 15, 0};
  for (size_t i = 0; i < cells.size(); ++i) {
    std::cout << std::left << std::setw(widths[i]) << cells[i] << ' ';
  }
  std::cout << '\n' << std::flush;
}

std::vector<std::string> split_fields(std::string line) {
  std::erase(line, '\r');
  std::vector<std::string> fields;
  std::istringstream stream(line + ",");
  for (std::string field; std::getline(stream, field, ',');) {
    fields.push_back(field);
  }
  return fields;
}

}  // namespace

Report::Report(std::string device, const PeakRates& peak, const std::string& csv_path,
               const std::string& bars_path)
    : device_(std::move(device)), csv_path_(csv_path) {
  if (!bars_path.empty()) {
    read_bars(bars_path);
  }
  if (!csv_path.empty()) {
    csv_.open(csv_path);
    csv_ << "family,workload,op,dtype,device,fwd_ms,train_ms,peak_mb\n";
    TORCH_CHECK(csv_.good(), csv_path, ": cannot be written");
  }
  std::cout << device_ << " copies at " << fixed(peak.bytes_per_ms / 1e6, 0)
            << " GB/s, and multiplies at " << fixed(peak.flops_per_ms / 1e9, 2) << " TFLOP/s."
            << " Pairs are forward / forward and backward.\n";
  print_line({"row", "fwd ms", "train ms", "peak MB", "of floor", "vs libtorch", "libtorch's best",
              device_.starts_with("CPU") ? "vs one thread" : "vs peer",
              bars_.empty() ? "" : "bar"});
}

// Peers were timed on an H100, so no other device has bars.
void Report::read_bars(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  TORCH_CHECK(!std::getline(file, line).fail(), path, ": cannot be read");
  const std::vector<std::string> names = split_fields(line);
  for (int number = 2; device_.find("H100") != std::string::npos && std::getline(file, line);
       ++number) {
    const std::vector<std::string> fields = split_fields(line);
    TORCH_CHECK(fields.size() == names.size() || fields.size() == 1, path, ", line ", number,
                ": has ", fields.size(), " fields, but the header has ", names.size());
    Record bar;
    for (size_t i = 0; i < fields.size(); ++i) {
      bar[names[i]] = fields[i];
    }
    bars_[bar["family"] + "," + bar["workload"] + "," + bar["op"] + "," + bar["dtype"]] = bar;
  }
}

void Report::add(const Row& row, const Measurement& measurement) {
  const Times& ours = measurement.ours;
  if (row.workload == kPlain) {
    plain_[row.op] = ours;
  }
  const Verdict verdict =
      row.most_slowdown.has_value() ? judge_slowdown(row, ours) : judge(row, measurement);
  missed_bars_ += verdict.text.starts_with("missed") ? 1 : 0;
  print_line({row.workload + " " + row.op + " " + row.dtype, fixed(ours.forward_ms, 3),
              fixed(ours.train_ms, 3), fixed(measurement.peak_mb, 0),
              measurement.floor.forward_ms > 0 ? ratios(measurement.floor, ours, true) : "",
              ratios(measurement.rival, ours, false), measurement.rival_names,
              ratios(verdict.peer.has_value() ? verdict.peer : measurement.one_thread, ours, false),
              verdict.text});
  if (csv_.is_open()) {
    csv_ << row.key() << ',' << device_ << ',' << fixed(ours.forward_ms, 4) << ','
         << fixed(ours.train_ms, 4) << ',' << fixed(measurement.peak_mb, 1) << '\n'
         << std::flush;
    TORCH_CHECK(csv_.good(), csv_path_, ": cannot be written");
  }
}

Report::Verdict Report::judge_slowdown(const Row& row, const Times& ours) const {
  const auto plain = plain_.find(row.op);
  if (plain == plain_.end()) {
    return {};
  }
  const Figure slowdown = ours.train_ms.has_value()
                              ? ratio(ours.train_ms, plain->second.train_ms)
                              : ratio(ours.forward_ms, plain->second.forward_ms);
  const char* outcome = slowdown > row.most_slowdown ? "missed: " : "met: ";
  return {.text = (bars_.empty() ? "" : outcome) + fixed(slowdown, 2, "x") + " the plain time"};
}

Report::Verdict Report::judge(const Row& row, const Measurement& measurement) const {
  const auto found = bars_.find(row.key());
  if (found == bars_.end()) {
    return {};
  }
  const auto figure = [&](const std::string& name) -> Figure {
    const auto field = found->second.find(name);
    TORCH_CHECK(field != found->second.end(), "the bars have no column ", name);
    char* end = nullptr;
    const double value = std::strtod(field->second.c_str(), &end);
    TORCH_CHECK(*end == '\0', "the bars' ", name, " of ", row.key(), " is not a number");
    return field->second.empty() ? std::nullopt : Figure(value);
  };
  const Times peer{.forward_ms = figure("h100_fwd_ms").value_or(0),
                   .train_ms = figure("h100_train_ms")};
  std::string missed;
  missed += ratio(peer.forward_ms, measurement.ours.forward_ms) < figure("bar_fwd") ? " fwd" : "";
  missed += ratio(peer.train_ms, measurement.ours.train_ms) < figure("bar_train") ? " train" : "";
  const Figure most_mb = figure("bar_peak_mb");
  missed += most_mb.has_value() && measurement.peak_mb > most_mb ? " memory" : "";
  return {.peer = peer, .text = missed.empty() ? "met" : "missed:" + missed};
}

}  // namespace offgrid::bench
