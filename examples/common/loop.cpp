#include "common/loop.h"

#include <cmath>
#include <csignal>
#include <iostream>

#include <ATen/ATen.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "offgrid/runtime.h"
#include "offgrid/train/schedule.h"

#include "common/progress.h"
#include "common/stop_signal.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr std::string_view kBest = "best/";

// Unlike libtorch's, it does not wait for the device.
void clip_gradients(const std::vector<Tensor>& parameters, double limit) {
  std::vector<Tensor> gradients;
  for (const Tensor& parameter : parameters) {
    if (parameter.grad().defined()) {
      gradients.push_back(parameter.grad());
    }
  }
  at::_foreach_mul_(gradients, (limit / at::flatten_dense_tensors(gradients).norm()).clamp_max(1));
}

}  // namespace

Trainer::Loop::Loop(Trainer& trainer, const Task& task)
    : trainer_(&trainer),
      task_(&task),
      options_(&trainer.options_),
      world_(&trainer.world_),
      run_(std::ssize(trainer.history_.results)),
      order_(task.samples, task.batch_size, trainer.seed() + run_),
      steps_(task.epochs * order_.steps_per_epoch()),
      parameters_(task.model->parameters()),
      epoch_loss_(at::zeros({}, at::device(options_->device).dtype(at::kDouble))) {
  const int64_t smallest = task.samples / order_.steps_per_epoch();
  const int64_t shares = trainer.batch_group_.size();
  TORCH_CHECK(smallest >= shares, "a batch of ", smallest, " cannot be shared among ", shares,
              trainer.domain_.size() > 1 ? " groups of" : "", " processes; raise --batch-size");
  if (trainer.amp_dtype_ == at::kHalf) {
    scaler_.emplace(options_->device);
  }
  if (options_->resume.has_value()) {
    resume(*options_->resume);
  } else {
    trainer.history_.runs.emplace_back();
    if (trainer.weights_.has_value()) {
      trainer.weights_->load_into(*task.model);
    }
  }
  const size_t recipe = c10::get_hash(order_.seed(), task.samples, task.batch_size, task.epochs,
                                      trainer.config_.record().run.at("fingerprint").dump());
  train::check_same(at::tensor(static_cast<int64_t>(recipe)),
                    "the processes must have the same data, --seed, --batch-size and --epochs",
                    trainer.everyone_);
  world_->broadcast(*task.model);
  const auto all_steps = world_->sum(at::scalar_tensor(step_, at::kLong)).item<int64_t>();
  TORCH_CHECK(all_steps == step_ * world_->size(),
              "the processes start from different steps; each must see the same checkpoint");
}

train::TrainingState Trainer::Loop::state() {
  return {.model = task_->model,
          .optimizer = task_->optimizer,
          .scaler = scaler_.has_value() ? &*scaler_ : nullptr,
          .order = &order_};
}

void Trainer::Loop::resume(const fs::path& path) {
  const train::Progress progress = train::load_checkpoint(path, state());
  step_ = progress.step;
  for (const auto& [name, tensor] : progress.extra.tensors) {
    if (name.starts_with(kBest)) {
      best_[name.substr(kBest.size())] = tensor;
    } else if (name == "epoch_loss" && trainer_->is_leader()) {
      epoch_loss_.copy_(tensor);
    }
  }
  if (trainer_->is_leader()) {
    std::cerr << "resuming from " << path.string() << " after step " << step_ << '\n';
  }
}

// All processes call this.
void Trainer::Loop::save_checkpoint() {
  train::Progress progress{.step = step_,
                           .extra = {.tensors = {{"epoch_loss", world_->sum(epoch_loss_)}},
                                     .metadata = trainer_->config_.record().metadata()}};
  progress.extra.metadata["history"] = trainer_->history_.text();
  synchronize();
  check_finite(progress.extra.tensors["epoch_loss"].item<double>());
  for (const auto& [name, tensor] : best_) {
    progress.extra.tensors[std::string(kBest) + name] = tensor;
  }
  if (trainer_->owns_folder_) {
    train::save_checkpoint(trainer_->folder_ / RunFolder::kCheckpoint, state(), progress);
    trainer_->history_.draw(trainer_->folder_ / RunFolder::kCurve);
  }
  saved_ = Clock::now();
}

void Trainer::Loop::check_finite(double loss) const {
  TORCH_CHECK(std::isfinite(loss), "the loss became ", loss, " in epoch ",
              history().epochs.size() + 1, "; try a lower --lr");
}

Tensor Trainer::Loop::scaled_loss(const Tensor& members, Tensor& unscaled) {
  const train::AutocastGuard autocast = trainer_->autocast();
  const Tensor loss = task_->loss(members, step_);
  unscaled = loss.detach();
  return scaler_.has_value() ? scaler_->scale(loss) : loss;
}

void Trainer::Loop::compute_gradients(const Tensor& members, int64_t batch_size) {
  // Each process of a domain has the whole loss of its samples.
  const double weight = static_cast<double>(members.numel()) /
                        static_cast<double>(batch_size * trainer_->domain_.size());
  const at::Device device = task_->steady_from.has_value() ? options_->device : members.device();
  if (!options_->captures || step_ < task_->steady_from.value_or(steps_)) {
    // With one device to a process, handing the pass to autograd's thread only costs time.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    const auto restore = c10::make_scope_exit(
        [] { c10::AutogradState::get_tls_state().set_multithreading_enabled(true); });
    task_->optimizer->zero_grad();
    world_->backward(scaled_loss(members.to(device, /*non_blocking=*/true), loss_), parameters_,
                     weight);
    return;
  }
  if (!replays_.contains(batch_size)) {
    const auto loss = [this, batch_size] {
      Replay& replay = replays_.at(batch_size);
      return scaled_loss(replay.members, replay.loss);
    };
    replays_.emplace(
        batch_size,
        Replay{at::empty_like(members, device), {}, {parameters_, loss, *world_, weight}});
  }
  Replay& replay = replays_.at(batch_size);
  replay.members.copy_(members, /*non_blocking=*/true);
  replay.step();
  loss_ = replay.loss;
}

void Trainer::Loop::take_step() {
  torch::optim::Optimizer& optimizer = *task_->optimizer;
  const Tensor batch = order_.batch(step_);
  const train::ProcessGroup& group = trainer_->batch_group_;
  const train::Share own = group.share(batch.size(0));
  const Tensor members = batch.slice(0, own.begin, own.end);
  if (group.size() > 1) {
    // Each share needs its own random numbers, and the checkpoint holds only the first one's.
    at::manual_seed(c10::twang_mix64(c10::get_hash(order_.seed(), step_, group.rank())));
  }
  train::set_learning_rate(optimizer, task_->learning_rate(step_, steps_));
  compute_gradients(members, batch.numel());
  if (const std::optional<double> limit = task_->max_gradient_norm) {
    if (scaler_.has_value()) {
      scaler_->unscale(optimizer);
    }
    clip_gradients(train::unique_parameters(*task_->model), *limit);
  }
  if (scaler_.has_value()) {
    scaler_->step(optimizer);
  } else {
    optimizer.step();
  }
  if (trainer_->domain_.rank() == 0) {
    epoch_loss_.add_(loss_, members.numel());
  }
  ++step_;
}

void Trainer::Loop::finish_epoch() {
  Epoch epoch{
      .learning_rate = task_->optimizer->param_groups().front().options().get_lr(),
      .loss = world_->sum(epoch_loss_).item<double>() / static_cast<double>(task_->samples)};
  epoch.step_ms = std::chrono::duration<double, std::milli>(Clock::now() - timed_from_).count() /
                  static_cast<double>(step_ - timed_from_step_);
  check_finite(epoch.loss);
  epoch_loss_.zero_();
  if (task_->validate) {
    const at::NoGradGuard no_gradient;
    const train::AutocastGuard autocast = trainer_->autocast();
    task_->model->eval();
    const auto [loss, accuracy] = task_->validate();
    task_->model->train();
    // All processes must stop in the same epoch.
    const Tensor mean = world_->sum(at::tensor({loss, accuracy}, at::kDouble)) / world_->size();
    epoch.validation = {mean[0].item<double>(), mean[1].item<double>()};
    check_finite(epoch.validation->loss);
  }
  history().epochs.push_back(epoch);
  if (task_->validate && history().last_is_best()) {
    for (const auto& [name, tensor] : train::state_dict(*task_->model)) {
      best_[name] = tensor.clone();
    }
  }
  if (trainer_->owns_folder_) {
    trainer_->history_.append_last_epoch(trainer_->folder_ / RunFolder::kMetrics);
  }
  timed_from_step_ = step_;
  timed_from_ = Clock::now();
}

bool Trainer::Loop::has_ended() const {
  return step_ >= steps_ || (task_->validate && history().epochs_without_gain() >= task_->patience);
}

std::string Trainer::Loop::status() const {
  const std::vector<Epoch>& epochs = history().epochs;
  const int64_t runs = trainer_->run_count_;
  return c10::str(runs > 1 ? c10::str("run ", run_ + 1, "/", runs, "  ") : "", "epoch ",
                  (step_ - 1) / order_.steps_per_epoch() + 1, "/", task_->epochs, "  loss ",
                  std::to_string(epochs.empty() ? loss_.item<double>() : epochs.back().loss));
}

void Trainer::Loop::run() {
  if (has_ended()) {
    trainer_->claim_folder(/*takes_steps=*/false);
  } else {
    catch_stop_signals();
  }
  ProgressBar bar(step_, steps_, (trainer_->run_count_ - run_ - 1) * steps_);
  task_->model->train();
  timed_from_step_ = step_;
  timed_from_ = saved_ = Clock::now();
  while (!has_ended()) {
    take_step();
    trainer_->claim_folder(/*takes_steps=*/true);
    if (step_ % order_.steps_per_epoch() == 0) {
      finish_epoch();
    }
    if (trainer_->is_leader() && bar.is_due(step_)) {
      bar.show(step_, status());
    }
    // A signal may reach only one process, and their clocks differ.
    const bool is_due = Clock::now() - saved_ >= options_->checkpoint_interval;
    const Tensor votes =
        world_->sum(at::tensor({stop_signal(), static_cast<int>(is_due)}, at::kInt));
    const bool stops = votes.const_data_ptr<int>()[0] != 0;
    if (stops || votes.const_data_ptr<int>()[1] != 0) {
      save_checkpoint();
    }
    if (stops) {
      throw Stopped(c10::str("stopped after step ", step_, "; go on with --resume ",
                             (trainer_->folder_ / RunFolder::kCheckpoint).string()),
                    stop_signal() != 0 ? stop_signal() : SIGTERM);
    }
  }
  save_checkpoint();
  if (!best_.empty()) {
    train::load_state_dict(*task_->model, best_);
  }
  task_->model->eval();
}

}  // namespace offgrid::examples
