// docs/formats.md lists the names in the file.
#include "offgrid/train/checkpoint.h"

#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <ATen/ATen.h>

#include "train/optimizer_state.h"
#include "train/pending_load.h"

namespace offgrid::train {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr const char* kFormat = "offgrid checkpoint";

template <class Map>
void add_under(Map& all, const std::string& prefix, const Map& part) {
  for (const auto& [name, value] : part) {
    all.emplace(prefix + name, value);
  }
}

template <class Map>
Map under(const Map& all, const std::string& prefix) {
  Map part;
  for (const auto& [name, value] : all) {
    if (name.starts_with(prefix)) {
      part.emplace(name.substr(prefix.size()), value);
    }
  }
  return part;
}

// By their names in the file.
std::map<std::string, at::Generator> generators_of(const torch::nn::Module& model) {
  std::map<std::string, at::Generator> generators{
      {"generator/cpu", at::globalContext().defaultGenerator(at::kCPU)}};
  for (const auto& [name, tensor] : state_dict(model)) {
    if (tensor.is_cuda()) {
      generators.try_emplace("generator/cuda",
                             at::globalContext().defaultGenerator(tensor.device()));
    }
  }
  return generators;
}

class CheckpointFile {
 public:
  explicit CheckpointFile(const fs::path& path)
      : name_(path.string()), file_(io::read_safetensors(path)) {
    TORCH_CHECK(text("format") == kFormat, name_, ": is not a checkpoint");
    TORCH_CHECK(text("format_version") == std::to_string(kCheckpointVersion), name_,
                ": has format_version '", text("format_version"), "', but this library reads ",
                kCheckpointVersion, "; use a newer offgrid");
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has(const std::string& key) const { return file_.tensors.contains(key); }
  [[nodiscard]] NamedTensors part(const std::string& prefix) const {
    return under(file_.tensors, prefix);
  }
  [[nodiscard]] std::string text(const std::string& key) const {
    return file_.metadata.contains(key) ? file_.metadata.at(key) : "";
  }
  [[nodiscard]] Tensor tensor(const std::string& key) const {
    TORCH_CHECK(has(key), name_, ": has no '", key, "'");
    return file_.tensors.at(key);
  }
  [[nodiscard]] Tensor scalar(const std::string& key) const {
    TORCH_CHECK(tensor(key).dim() == 0, name_, ": its '", key, "' is not one number");
    return tensor(key);
  }
  [[nodiscard]] int64_t integer(const std::string& key) const {
    return scalar(key).item<int64_t>();
  }

  [[nodiscard]] Progress progress() const {
    TORCH_CHECK(integer("step") >= 0, name_, ": its step is negative");
    return {.step = integer("step"),
            .extra = {.tensors = part("extra/"), .metadata = under(file_.metadata, "extra/")}};
  }

 private:
  std::string name_;
  io::TensorFile file_;
};

}  // namespace

void save_checkpoint(const fs::path& path, const TrainingState& state, const Progress& progress) {
  TORCH_CHECK(state.model != nullptr, "save_checkpoint: there is no model");
  TORCH_CHECK(progress.step >= 0, "save_checkpoint: step must not be negative");
  const auto integer = [](int64_t value) { return at::scalar_tensor(value, at::kLong); };
  io::TensorFile file{
      .tensors = {{"step", integer(progress.step)}},
      .metadata = {{"format", kFormat}, {"format_version", std::to_string(kCheckpointVersion)}}};
  add_under(file.tensors, "model/", state_dict(*state.model));
  if (state.optimizer != nullptr) {
    file.metadata["optimizer"] = kind_of(*state.optimizer);
    add_under(file.tensors, "optimizer/", optimizer_state(*state.optimizer, *state.model));
  }
  if (state.scaler != nullptr) {
    file.tensors["scaler/scale"] = state.scaler->current_scale();
    file.tensors["scaler/good_steps"] = state.scaler->good_steps();
  }
  if (state.order != nullptr) {
    file.tensors["order/samples"] = integer(state.order->samples());
    file.tensors["order/batch_size"] = integer(state.order->batch_size());
    file.tensors["order/seed"] = integer(state.order->seed());
  }
  for (auto& [name, generator] : generators_of(*state.model)) {
    const std::scoped_lock lock(generator.mutex());
    file.tensors[name] = generator.get_state();
  }
  add_under(file.tensors, "extra/", progress.extra.tensors);
  add_under(file.metadata, "extra/", progress.extra.metadata);
  io::write_safetensors(path, file);
}

Progress load_checkpoint(const fs::path& path, const TrainingState& state) {
  TORCH_CHECK(state.model != nullptr, "load_checkpoint: there is no model");
  const CheckpointFile file(path);
  Progress progress = file.progress();
  const PendingLoad weights(*state.model, {.tensors = file.part("model/")}, {}, file.name());
  std::optional<PendingOptimizerLoad> moments;
  if (state.optimizer != nullptr) {
    TORCH_CHECK(file.text("optimizer") == kind_of(*state.optimizer), file.name(),
                ": its optimiser is '", file.text("optimizer"), "', but this one is '",
                kind_of(*state.optimizer), "'");
    moments.emplace(*state.optimizer, *state.model, file.part("optimizer/"), file.name());
  }
  std::optional<DataOrder> order;
  if (state.order != nullptr) {
    order.emplace(file.integer("order/samples"), file.integer("order/batch_size"),
                  file.integer("order/seed"));
    TORCH_CHECK(order->samples() == state.order->samples(), file.name(), ": was trained on ",
                order->samples(), " samples, but there are ", state.order->samples());
  }
  std::vector<std::pair<Tensor, Tensor>> scaling;
  if (state.scaler != nullptr && file.has("scaler/scale")) {
    scaling = {{state.scaler->current_scale(), file.scalar("scaler/scale")},
               {state.scaler->good_steps(), file.scalar("scaler/good_steps")}};
  }
  auto generators = generators_of(*state.model);
  std::erase_if(generators, [&](const auto& entry) { return !file.has(entry.first); });
  for (const auto& [name, generator] : generators) {
    try {
      generator.clone().set_state(file.tensor(name));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, file.name(), ": its '", name,
                  "' is damaged: ", error.what_without_backtrace());
    }
  }

  weights.apply();
  if (moments.has_value()) {
    std::move(*moments).apply(*state.optimizer);
  }
  if (order.has_value()) {
    *state.order = *order;
  }
  for (const auto& [to, from] : scaling) {
    to.copy_(from);
  }
  for (auto& [name, generator] : generators) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(file.tensor(name));
  }
  return progress;
}

Progress read_progress(const fs::path& path) { return CheckpointFile(path).progress(); }

}  // namespace offgrid::train
