// One run of a Trainer, from its first step or its checkpoint to its last.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "offgrid/train/captured_step.h"
#include "offgrid/train/checkpoint.h"
#include "offgrid/train/weights.h"

#include "common/trainer.h"

namespace offgrid::examples {

class Trainer::Loop {
 public:
  // Loads the checkpoint or the weights that the options name.
  Loop(Trainer& trainer, const Task& task);
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  void run();

 private:
  using Clock = std::chrono::steady_clock;

  // The step for one size of the whole batch, so that all processes record theirs together, with
  // the tensors that it reads and writes.
  struct Replay {
    at::Tensor members;
    at::Tensor loss;
    train::CapturedStep step;
  };

  void resume(const std::filesystem::path& path);
  at::Tensor scaled_loss(const at::Tensor& members, at::Tensor& unscaled);
  void compute_gradients(const at::Tensor& members, int64_t batch_size);
  void take_step();
  void finish_epoch();
  void save_checkpoint();
  void check_finite(double loss) const;
  [[nodiscard]] bool has_ended() const;
  [[nodiscard]] std::string status() const;
  [[nodiscard]] train::TrainingState state();
  [[nodiscard]] RunHistory& history() const { return trainer_->history_.runs.back(); }

  Trainer* trainer_;
  const Task* task_;
  const RunOptions* options_;
  const train::DataParallel* world_;
  int64_t run_;
  train::DataOrder order_;
  int64_t steps_;
  std::optional<train::LossScaler> scaler_;
  std::map<int64_t, Replay> replays_;
  std::vector<at::Tensor> parameters_;

  int64_t step_ = 0;
  at::Tensor epoch_loss_;     // this process's sum over the epoch's samples so far
  train::NamedTensors best_;  // the weights of the best epoch
  at::Tensor loss_;           // of the current step
  int64_t timed_from_step_ = 0;
  Clock::time_point timed_from_;
  Clock::time_point saved_;
};

}  // namespace offgrid::examples
