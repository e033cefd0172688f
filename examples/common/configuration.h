// The one owner of a run's configuration. A trainer asks it for each option, and it answers from
// the command line and the file behind --weights or --resume, and records the answer for the files
// that this run writes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/command_line.h"
#include "common/saved_run.h"

namespace offgrid::examples {

// What an option is a part of, and so what a file has to say about it.
enum class Part : uint8_t {
  kModel,     // Weights and checkpoints both fix it.
  kData,      // A checkpoint fixes it, and weights give its default.
  kBatching,  // A checkpoint fixes it.
  kSchedule,  // A checkpoint gives its default.
};

class Configuration {
 public:
  using Json = nlohmann::ordered_json;

  // `arguments` must outlive this.
  Configuration(const cxxopts::ParseResult& arguments, std::optional<SavedRun> saved);

  // Options. `usual` applies if neither the command line nor the file has one. A value that
  // contradicts a fixed one is an error that names the option.
  int64_t integer(Part part, const std::string& option, int64_t least, int64_t usual);
  double positive(Part part, const std::string& option, double usual);
  std::string text(Part part, const std::string& option, const std::string& usual);
  bool flag(Part part, const std::string& option);
  // Throws if the command line's value is not the one that the file was trained with.
  void check_option(const std::string& option, const Json& given, const Json& trained) const;

  // Names the kind of model, which the file must share.
  void name_model(const std::string& name);
  // The same, where an option chooses among kinds: {value, name}. Returns the value.
  std::string choose_model(const std::string& option,
                           const std::vector<std::pair<std::string, std::string>>& kinds,
                           const std::string& usual);

  // Every trainer must call this. A checkpoint of other data is refused.
  void use_data(const std::string& name, const std::string& fingerprint);
  // The same for data that the seed and the options of Part::kData determine.
  void use_generated_data();
  // Whether the file was trained on this very data.
  [[nodiscard]] bool has_seen_data() const;

  // What the model takes from its data. Each call records its result in the saved `config`.
  void set(const std::string& key, Json value);
  // The data must have what the file has.
  void require(const std::string& key, const Json& found);
  // The file's value if it has one, as for a vocabulary or a normalisation.
  template <class Value>
  Value inherit(const std::string& key, const Value& found) {
    return as<Value>(key, inherit_json(key, found));
  }
  // The model's output for each class of the data, matched by name. In tuning, a new class takes
  // the output of one that the data lack. `classes` becomes the name of each output.
  template <class Name>
  std::vector<int64_t> match_classes(const std::string& key, std::vector<Name>& classes) {
    std::vector<int64_t> outputs = match_json(key, classes);
    classes = as<std::vector<Name>>(key, record_.config[key]);
    return outputs;
  }

  // The entry of the file's `config`, if there is one.
  template <class Value>
  [[nodiscard]] std::optional<Value> trained_with(const std::string& key) const {
    const Json* value = saved_value(Part::kModel, key);
    return value != nullptr ? std::optional(as<Value>(key, *value)) : std::nullopt;
  }

  [[nodiscard]] const std::optional<SavedRun>& saved() const { return saved_; }
  [[nodiscard]] bool resumes() const { return saved_.has_value() && saved_->is_checkpoint; }
  // For messages. Empty without a file.
  [[nodiscard]] std::string file() const { return saved_.has_value() ? saved_->file : ""; }
  [[nodiscard]] const RunRecord& record() const { return record_; }

  // Whether this run, or the one that it resumes, started from --weights.
  [[nodiscard]] bool is_tuning() const;
  // For a command that has both --weights and a checkpoint to resume.
  void check_started_from(const SavedRun& weights);

 private:
  template <class Value>
  [[nodiscard]] Value as(const std::string& key, const Json& value) const {
    try {
      return value.get<Value>();
    } catch (const Json::exception& error) {
      TORCH_CHECK(false, file(), ": its '", key, "' is malformed: ", error.what());
    }
  }

  [[nodiscard]] const Json* saved_value(Part part, const std::string& key) const;
  Json settle(Part part, const std::string& option, Json value);
  Json inherit_json(const std::string& key, const Json& found);
  std::vector<int64_t> match_json(const std::string& key, const Json& found);

  const cxxopts::ParseResult* arguments_;
  std::optional<SavedRun> saved_;
  RunRecord record_;
};

}  // namespace offgrid::examples
