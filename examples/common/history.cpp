#include "common/history.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include <c10/util/Exception.h>

#include "common/learning_curve.h"

namespace offgrid::examples {
namespace {

using nlohmann::json;

constexpr double kNothing = std::numeric_limits<double>::quiet_NaN();

Validation validation_of(const Epoch& epoch) { return epoch.validation.value_or(Validation{}); }

void write_row(std::ostream& csv, size_t run, size_t number, const Epoch& epoch) {
  csv << run + 1 << ',' << number + 1 << ',' << epoch.learning_rate << ',' << epoch.loss << ',';
  if (epoch.validation.has_value()) {
    csv << epoch.validation->loss << ',' << epoch.validation->accuracy;
  } else {
    csv << ',';
  }
  csv << ',' << epoch.step_ms << '\n';
}

void finish(std::ofstream& csv, const std::filesystem::path& path) {
  csv.close();
  TORCH_CHECK(csv.good(), path.string(),
              ": cannot be written: ", std::generic_category().message(errno));
}

}  // namespace

bool RunHistory::last_is_best() const {
  const auto rank = [](const Epoch& epoch) {
    return std::pair(validation_of(epoch).accuracy, -validation_of(epoch).loss);
  };
  return std::ranges::max_element(epochs, {}, rank) + 1 == epochs.end();
}

int64_t RunHistory::epochs_without_gain() const {
  const auto surest = std::ranges::max_element(
      epochs, {}, [](const Epoch& e) { return validation_of(e).accuracy; });
  const auto closest =
      std::ranges::min_element(epochs, {}, [](const Epoch& e) { return validation_of(e).loss; });
  return epochs.empty() ? 0 : epochs.end() - std::max(surest, closest) - 1;
}

std::string History::text() const {
  json lists = json::array();
  for (const RunHistory& run : runs) {
    json& list = lists.emplace_back(json::array());
    for (const Epoch& epoch : run.epochs) {
      json& row = list.emplace_back(json{epoch.learning_rate, epoch.loss, epoch.step_ms});
      if (epoch.validation.has_value()) {
        row.insert(row.end(), {epoch.validation->loss, epoch.validation->accuracy});
      }
    }
  }
  return json{{"epochs", lists}, {"results", results}}.dump();
}

History History::parse(const std::string& text, const std::filesystem::path& source) {
  History history;
  try {
    const json all = json::parse(text);
    for (const json& list : all.at("epochs")) {
      RunHistory& run = history.runs.emplace_back();
      for (const json& row : list) {
        run.epochs.push_back(
            {row.at(0), row.at(1), row.at(2),
             row.size() > 3 ? std::optional(Validation{row.at(3), row.at(4)}) : std::nullopt});
      }
    }
    all.at("results").get_to(history.results);
  } catch (const json::exception& error) {
    TORCH_CHECK(false, source.string(), ": its history is malformed: ", error.what());
  }
  TORCH_CHECK(history.runs.size() == history.results.size() + 1, source.string(),
              ": its history has no run in progress");
  return history;
}

double History::last_loss() const {
  return runs.empty() || runs.back().epochs.empty() ? kNothing : runs.back().epochs.back().loss;
}

double History::median_step_ms() const {
  std::vector<double> times;
  for (const RunHistory& run : runs) {
    std::ranges::transform(run.epochs, std::back_inserter(times), &Epoch::step_ms);
  }
  std::ranges::sort(times);
  return times.empty() ? kNothing : times[times.size() / 2];
}

void History::write_csv(const std::filesystem::path& path) const {
  std::ofstream csv(path);
  csv << kCsvHeader << '\n';
  for (size_t run = 0; run < runs.size(); ++run) {
    for (size_t number = 0; number < runs[run].epochs.size(); ++number) {
      write_row(csv, run, number, runs[run].epochs[number]);
    }
  }
  finish(csv, path);
}

void History::append_last_epoch(const std::filesystem::path& path) const {
  std::ofstream csv(path, std::ios::app);
  write_row(csv, runs.size() - 1, runs.back().epochs.size() - 1, runs.back().epochs.back());
  finish(csv, path);
}

void History::draw(const std::filesystem::path& path) const {
  std::vector<std::vector<double>> losses;
  for (const RunHistory& run : runs) {
    if (!run.epochs.empty()) {
      std::ranges::transform(run.epochs, std::back_inserter(losses.emplace_back()), &Epoch::loss);
    }
  }
  draw_learning_curve(path, losses);
}

}  // namespace offgrid::examples
