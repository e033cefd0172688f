#include "common/configuration.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/json_text.h"
#include "common/run_options.h"

namespace offgrid::examples {
namespace {

using Json = Configuration::Json;

std::string key_of(std::string option) {
  std::ranges::replace(option, '-', '_');
  return option;
}

// As it will read from a file, where a name that was not UTF-8 has changed.
Json as_saved(const Json& value) { return Json::parse(to_text(value)); }

std::string brief(const Json& value) {
  constexpr size_t kLongest = 200;
  const std::string text = value.is_string() ? value.get<std::string>() : to_text(value);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

// As the user would type it.
std::string spelt(const std::string& option, const Json& value) {
  if (value.is_boolean()) {
    return (value.get<bool>() ? "--" : "no --") + option;
  }
  std::string words;
  for (const Json& each : value.is_array() ? value : Json::array({value})) {
    words += c10::str(words.empty() ? "--" : " --", option, " ", brief(each));
  }
  return words;
}

}  // namespace

Configuration::Configuration(const cxxopts::ParseResult& arguments, std::optional<SavedRun> saved)
    : arguments_(&arguments), saved_(std::move(saved)) {
  if (saved_.has_value()) {
    const Json origin =
        resumes() ? saved_->record.run.value("started_from", Json()) : Json(saved_->fingerprint());
    if (!origin.is_null()) {
      record_.run["started_from"] = origin;
    }
  }
}

const Json* Configuration::saved_value(Part part, const std::string& key) const {
  if (!saved_.has_value() || (!resumes() && part != Part::kModel && part != Part::kData)) {
    return nullptr;
  }
  const Json& values = part == Part::kModel ? saved_->record.config : saved_->record.run;
  return values.contains(key) ? &values[key] : nullptr;
}

// `value` is the command line's, or else the usual one.
Json Configuration::settle(Part part, const std::string& option, Json value) {
  const std::string key = key_of(option);
  if (const Json* trained = saved_value(part, key)) {
    if (arguments_->count(option) == 0) {
      value = *trained;
    } else if (part == Part::kModel || (resumes() && part != Part::kSchedule)) {
      check_option(option, value, *trained);
    }
  }
  (part == Part::kModel ? record_.config : record_.run)[key] = value;
  return value;
}

void Configuration::check_option(const std::string& option, const Json& given,
                                 const Json& trained) const {
  TORCH_CHECK(given == trained, file(), ": was trained with ", spelt(option, trained),
              ", but the command has ", spelt(option, given), ". Leave --", option,
              " out, and it comes from the file");
}

int64_t Configuration::integer(Part part, const std::string& option, int64_t least, int64_t usual) {
  const auto value =
      as<int64_t>(option, settle(part, option, integer_or(*arguments_, option, least, usual)));
  TORCH_CHECK(value >= least, file(), ": its --", option, " is ", value, ", below ", least);
  return value;
}

double Configuration::positive(Part part, const std::string& option, double usual) {
  const auto value =
      as<double>(option, settle(part, option, positive_or(*arguments_, option, usual)));
  TORCH_CHECK(value > 0, file(), ": its --", option, " is ", value, ", and not positive");
  return value;
}

std::string Configuration::text(Part part, const std::string& option, const std::string& usual) {
  return as<std::string>(option,
                         settle(part, option, text_option(*arguments_, option).value_or(usual)));
}

bool Configuration::flag(Part part, const std::string& option) {
  return as<bool>(option, settle(part, option, (*arguments_)[option].as<bool>()));
}

void Configuration::name_model(const std::string& name) {
  const std::string trained = saved_.has_value() ? saved_->record.model : "";
  TORCH_CHECK(trained.empty() || trained == name, file(),
              ": was written by another trainer: its model is '", trained, "'");
  record_.model = name;
}

std::string Configuration::choose_model(
    const std::string& option, const std::vector<std::pair<std::string, std::string>>& kinds,
    const std::string& usual) {
  using Kind = std::pair<std::string, std::string>;
  const std::string given = text_option(*arguments_, option).value_or(usual);
  auto kind = std::ranges::find(kinds, given, &Kind::first);
  if (kind == kinds.end()) {
    std::string choices = kinds.front().first;
    for (size_t i = 1; i < kinds.size(); ++i) {
      choices += (i + 1 < kinds.size() ? ", " : " or ") + kinds[i].first;
    }
    TORCH_CHECK(false, "--", option, " must be ", choices, ", but is '", given, "'");
  }
  const auto trained =
      std::ranges::find(kinds, saved_.has_value() ? saved_->record.model : "", &Kind::second);
  if (trained != kinds.end()) {
    if (arguments_->count(option) > 0) {
      check_option(option, given, trained->first);
    }
    kind = trained;
  }
  name_model(kind->second);
  return kind->first;
}

void Configuration::use_data(const std::string& name, const std::string& fingerprint) {
  record_.run["data"] = name;
  record_.run["fingerprint"] = fingerprint;
  const Json* trained = saved_value(Part::kData, "data");
  TORCH_CHECK(!resumes() || trained == nullptr || has_seen_data(), file(),
              ": was trained on other data (", brief(*trained), ") than these (", name,
              "). Pass the same --data to resume, or start from the model with --weights");
}

void Configuration::use_generated_data() {
  const Json* trained = saved_value(Part::kData, "data");
  TORCH_CHECK(resumes() || trained == nullptr || *trained == "generated", file(),
              ": was trained on ", brief(*trained), ", and not on generated data. Pass --data");
  use_data("generated", "seed " + to_text(record_.run.at("seed")));
}

bool Configuration::has_seen_data() const {
  const Json* trained = saved_value(Part::kData, "fingerprint");
  return trained != nullptr && *trained == record_.run.at("fingerprint");
}

void Configuration::set(const std::string& key, Json value) {
  record_.config[key] = std::move(value);
}

void Configuration::require(const std::string& key, const Json& found) {
  const Json* trained = saved_value(Part::kModel, key);
  TORCH_CHECK(trained == nullptr || *trained == as_saved(found), file(), ": was trained with ", key,
              " = ", brief(*trained), ", but --data gives ", brief(found));
  set(key, found);
}

Json Configuration::inherit_json(const std::string& key, const Json& found) {
  if (resumes() && saved_value(Part::kData, "fingerprint") == nullptr) {
    require(key, found);  // Nothing else tells whether these are the same data.
  }
  const Json* trained = saved_value(Part::kModel, key);
  return record_.config[key] = trained != nullptr ? *trained : found;
}

std::vector<int64_t> Configuration::match_json(const std::string& key, const Json& found) {
  const Json names = as_saved(found);
  auto known = as<std::vector<Json>>(key, inherit_json(key, names));
  std::vector<int64_t> outputs(names.size(), -1);
  // Two classes may share a name.
  std::multimap<Json, int64_t> unclaimed;
  for (int64_t output = 0; output < std::ssize(known); ++output) {
    unclaimed.emplace(known[output], output);
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (const auto [first, end] = unclaimed.equal_range(names[i]); first != end) {
      outputs[i] = first->second;
      unclaimed.erase(first);
    }
  }
  std::set<int64_t> spare;
  for (const auto& [name, output] : unclaimed) {
    spare.insert(output);
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (outputs[i] < 0) {
      TORCH_CHECK(!only_tests(*arguments_) && !spare.empty(), file(), ": was trained on ",
                  known.size(), " classes, ", brief(known), ", but --data also has the class '",
                  brief(names[i]), "'");
      outputs[i] = spare.extract(spare.begin()).value();
      known[outputs[i]] = names[i];
    }
  }
  set(key, known);
  return outputs;
}

bool Configuration::is_tuning() const {
  return !record_.run.value("started_from", Json()).is_null();
}

void Configuration::check_started_from(const SavedRun& weights) {
  if (saved_value(Part::kData, "fingerprint") == nullptr) {
    record_.run["started_from"] = weights.fingerprint();  // A checkpoint of offgrid 0.1 cannot say.
  }
  TORCH_CHECK(record_.run.value("started_from", Json()) == weights.fingerprint(), file(),
              ": is of a run that did not start from --weights ", weights.file,
              ". Leave out --weights to go on with that run, or --resume to start a new one");
}

}  // namespace offgrid::examples
