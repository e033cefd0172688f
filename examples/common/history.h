// What each epoch of each run came to.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

namespace offgrid::examples {

struct Validation {
  double loss;
  double accuracy;
};

struct Epoch {
  double learning_rate;
  double loss;
  double step_ms;
  std::optional<Validation> validation;
};

struct RunHistory {
  std::vector<Epoch> epochs;

  // Whether the last epoch has the highest validation accuracy, and of those the lowest loss.
  [[nodiscard]] bool last_is_best() const;

  // The epochs since either of the two last reached its best.
  [[nodiscard]] int64_t epochs_without_gain() const;
};

struct History {
  static constexpr std::string_view kCsvHeader =
      "run,epoch,learning_rate,train_loss,val_loss,val_accuracy,step_ms";

  std::vector<RunHistory> runs;
  std::vector<nlohmann::json> results;  // of the runs that have ended

  [[nodiscard]] std::string text() const;
  static History parse(const std::string& text, const std::filesystem::path& source);

  // NaN before the first epoch.
  [[nodiscard]] double last_loss() const;
  [[nodiscard]] double median_step_ms() const;

  void write_csv(const std::filesystem::path& path) const;
  void append_last_epoch(const std::filesystem::path& path) const;
  void draw(const std::filesystem::path& path) const;
};

}  // namespace offgrid::examples
