#include "common/trainer.h"

#include <iostream>
#include <utility>

#include <ATen/Context.h>
#include <c10/util/env.h>

#include "offgrid/runtime.h"
#include "offgrid/train/schedule.h"
#include "offgrid/train/weights.h"

#include "common/json_text.h"
#include "common/loop.h"

namespace offgrid::examples {

namespace fs = std::filesystem;

Schedule warm_cosine(double peak, double warm_share) {
  return [=](int64_t step, int64_t steps) {
    const auto warm_steps = static_cast<int64_t>(warm_share * static_cast<double>(steps));
    return peak * train::warm_cosine(step, warm_steps, steps);
  };
}

Trainer::Trainer(RunOptions options)
    : options_(std::move(options)),
      on_device_(options_.device),
      world_(options_.rendezvous, options_.device, options_.timeout) {
  if (options_.deterministic) {
    c10::utils::set_env("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/false);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  if (options_.resume.has_value()) {
    history_ = Loop::history_in(*options_.resume);
  }
  at::manual_seed(seed());
}

// A run that forgot --resume must not cost the earlier one its checkpoint.
void Trainer::prepare_folder() const {
  fs::create_directories(out());
  const fs::path checkpoint = options_.checkpoint();
  for (const fs::directory_entry& entry : fs::directory_iterator(out())) {
    if (entry.path().filename().string().starts_with(checkpoint.filename().string() +
                                                     ".partial-")) {
      fs::remove(entry);
    }
  }
  if (fs::exists(checkpoint) &&
      !(options_.resume.has_value() && fs::equivalent(*options_.resume, checkpoint))) {
    const fs::path kept = out() / "checkpoint.earlier.safetensors";
    if (options_.resume.has_value() && fs::exists(kept) && fs::equivalent(*options_.resume, kept)) {
      return;
    }
    fs::rename(checkpoint, kept);
    std::cerr << "the checkpoint of an earlier run is now " << kept.string() << '\n';
  }
}

std::vector<nlohmann::json> Trainer::repeat(int64_t count,
                                            const std::function<nlohmann::json(int64_t)>& run) {
  run_count_ = count;
  TORCH_CHECK(std::ssize(history_.results) < count, "the checkpoint is of run ",
              history_.results.size() + 1, ", but there are only ", count);
  while (std::ssize(history_.results) < count) {
    nlohmann::json result = run(std::ssize(history_.results));
    history_.results.push_back(std::move(result));
  }
  return history_.results;
}

void Trainer::fit(const Task& task) {
  Loop loop(*this, task);
  if (is_leader() && !std::exchange(has_folder_, true)) {
    prepare_folder();
  }
  options_.resume.reset();
  loop.run();
}

void Trainer::save(const torch::nn::Module& model, const std::string& name,
                   const nlohmann::ordered_json& config) const {
  synchronize();
  if (is_leader()) {
    train::save_weights(model, out() / "model.safetensors",
                        {{"format_version", "1"}, {"model", name}, {"config", to_text(config)}});
  }
}

void Trainer::report(nlohmann::ordered_json metrics) const {
  synchronize();
  if (is_leader()) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
    metrics.update(nlohmann::ordered_json{{"train_loss", history_.last_loss()},
                                          {"device", device().str()},
                                          {"amp", options_.amp},
                                          {"processes", world_.size()},
                                          {"step_ms", history_.median_step_ms()},
                                          {"seconds", elapsed.count()}});
    std::cerr << "wrote the results to " << out().string() << '\n';
    std::cout << to_text(metrics) << '\n';
  }
}

}  // namespace offgrid::examples
