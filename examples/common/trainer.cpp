#include "common/trainer.h"

#include <iostream>
#include <utility>

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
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

Trainer::Trainer(const cxxopts::ParseResult& arguments, const std::string& amp_on_gpu)
    : options_(arguments),
      only_tests_(only_tests(arguments)),
      on_device_(options_.device),
      everyone_(options_.rendezvous, options_.message_device, options_.timeout),
      world_(everyone_),
      // Neighbouring ranks, which usually have the fastest links, share a sample.
      batch_group_(options_.split.has_value() ? everyone_.split(everyone_.rank() % *options_.split)
                                              : everyone_),
      domain_(options_.split.has_value() ? everyone_.split(everyone_.rank() / *options_.split)
                                         : train::Domain()),
      folder_(options_.out),
      config_(arguments, read_start()),
      seed_(config_.integer(Part::kData, "seed", 0, 0)),
      amp_(config_.text(Part::kSchedule, "amp", device().is_cuda() ? amp_on_gpu : "off")),
      amp_dtype_(amp_dtype(amp_)) {
  if (config_.flag(Part::kSchedule, "deterministic")) {
    c10::utils::set_env("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/false);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  if (const std::optional<SavedRun>& saved = config_.saved(); saved && saved->is_checkpoint) {
    history_ = saved->history;
    // Weights that were in --out have moved aside since, or have given way to the run's own.
    std::error_code absent;
    if (options_.weights.has_value() && fs::exists(*options_.weights) &&
        !fs::equivalent(*options_.weights, folder_ / RunFolder::kModel, absent)) {
      weights_ = SavedRun::read_weights(*options_.weights);
      config_.check_started_from(*weights_);
    }
  } else {
    weights_ = saved;
  }
  at::manual_seed(seed_);
}

// Takes the lock first, so that no other run changes what is read. Leaves `options_.resume` as a
// checkpoint that exists, or none.
std::optional<SavedRun> Trainer::read_start() {
  if (is_leader() && !only_tests_) {
    folder_.lock();
  }
  if (options_.resume.has_value()) {
    const fs::path own = folder_ / RunFolder::kCheckpoint;
    const auto is_same = [](const fs::path& a, const fs::path& b) {
      return fs::weakly_canonical(fs::absolute(a) / "") ==
             fs::weakly_canonical(fs::absolute(b) / "");
    };
    fs::path path = options_.resume->empty() ? own : *options_.resume;
    if (fs::is_directory(path) || is_same(path, folder_.path())) {
      path /= RunFolder::kCheckpoint;
    }
    if (fs::exists(path)) {
      options_.resume = path;
      return SavedRun::read_checkpoint(path);
    }
    // So the same command starts a job and restarts it.
    TORCH_CHECK(is_same(path, own) && (!only_tests_ || options_.weights.has_value()),
                "--resume: ", path.string(), " does not exist");
    options_.resume.reset();
  }
  return options_.weights.has_value() ? std::optional(SavedRun::read_weights(*options_.weights))
                                      : std::nullopt;
}

bool Trainer::resumes_in_place() const {
  std::error_code absent;
  return options_.resume.has_value() &&
         fs::equivalent(*options_.resume, folder_ / RunFolder::kCheckpoint, absent);
}

// The loop calls this once its first step has worked, or it has none to take.
void Trainer::claim_folder(bool takes_steps) {
  if (!is_leader() || owns_folder_) {
    return;
  }
  // An untrained model is saved only where it displaces nothing.
  const bool is_test = only_tests_ && (config_.saved().has_value() || folder_.holds_run());
  const bool had_finished = !takes_steps && std::ssize(history_.runs) == run_count_ &&
                            resumes_in_place() && fs::exists(folder_ / RunFolder::kModel);
  if (!is_test && !had_finished) {
    folder_.claim(resumes_in_place());
    owns_folder_ = true;
    history_.write_csv(folder_ / RunFolder::kMetrics);
  }
}

at::Tensor Trainer::mean_over_batch(const at::Tensor& sum, const at::Tensor& count) const {
  const at::Tensor totals = train::all_reduce(at::stack({sum, count}), batch_group_);
  return totals[0] / totals[1];
}

std::vector<nlohmann::json> Trainer::repeat(int64_t count,
                                            const std::function<nlohmann::json(int64_t)>& run) {
  run_count_ = count;
  TORCH_CHECK(std::ssize(history_.results) < count, "the checkpoint is of run ",
              history_.results.size() + 1, ", but there are only ", count);
  TORCH_CHECK(!only_tests_ || !options_.resume.has_value() || std::ssize(history_.runs) == count,
              "the checkpoint is of run ", history_.runs.size(), " of ", count,
              ", so --epochs 0 would test the others untrained");
  TORCH_CHECK(weights_.has_value() || !config_.is_tuning() || std::ssize(history_.runs) == count,
              config_.file(), ": is of a run that started from --weights; pass that file again, ",
              "for the runs that are still to start");
  while (std::ssize(history_.results) < count) {
    nlohmann::json result = run(std::ssize(history_.results));
    history_.results.push_back(std::move(result));
  }
  return history_.results;
}

void Trainer::fit(const Task& task) {
  TORCH_INTERNAL_ASSERT(
      !config_.record().model.empty() && config_.record().run.contains("fingerprint"),
      "a trainer must name its model and its data in config() before it calls fit");
  Loop(*this, task).run();
  options_.resume.reset();
}

void Trainer::save(const torch::nn::Module& model, const std::optional<Picture>& picture) const {
  save_with_pictures(model, picture.has_value() ? std::vector{*picture} : std::vector<Picture>());
}

void Trainer::save_with_pictures(const torch::nn::Module& model,
                                 const std::vector<Picture>& pictures) const {
  synchronize();
  if (owns_folder_) {
    // The model names its pictures, so that they move aside with it. It is saved before them.
    std::map<std::string, std::string> metadata = config_.record().metadata();
    const std::function<void(size_t)> save_from = [&](size_t i) {
      if (i == pictures.size()) {
        train::save_weights(model, folder_ / RunFolder::kModel, metadata);
        return;
      }
      write_new_file(folder_.path() / pictures[i].name, [&](const fs::path& path) {
        metadata[RunFolder::picture_key(i)] = path.filename();
        save_from(i + 1);
        pictures[i].draw(path);
      });
    };
    save_from(0);
  } else if (is_leader() && !pictures.empty() && only_tests_) {
    if (folder_.holds_run()) {
      std::cerr << folder_.path().string() << " holds a run; for this test's "
                << pictures.front().name << ", choose another --out\n";
      return;
    }
    for (const Picture& picture : pictures) {
      const fs::path path = write_new_file(folder_.path() / picture.name, picture.draw);
      std::cerr << (fs::exists(path) ? "wrote " + path.string() + "\n" : "");
    }
  }
}

void Trainer::report(nlohmann::ordered_json metrics) const {
  synchronize();
  if (is_leader()) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
    metrics.update(nlohmann::ordered_json{{"train_loss", history_.last_loss()},
                                          {"device", device().str()},
                                          {"amp", amp_},
                                          {"processes", world_.size()},
                                          {"step_ms", history_.median_step_ms()},
                                          {"seconds", elapsed.count()}});
    // A checkpoint may be past the --epochs that it was resumed with.
    if (!only_tests_ && metrics.value("epochs", 0) < std::ssize(history_.runs.back().epochs)) {
      metrics["epochs"] = history_.runs.back().epochs.size();
    }
    if (owns_folder_) {
      std::cerr << "wrote the results to " << folder_.path().string() << '\n';
    }
    std::cout << to_text(metrics) << '\n';
  }
}

}  // namespace offgrid::examples
