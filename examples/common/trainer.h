// The training loop of all the trainers, built from offgrid::train.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/DeviceGuard.h>
#include <torch/optim/optimizer.h>

#include "offgrid/train/autocast.h"
#include "offgrid/train/domain.h"

#include "common/configuration.h"
#include "common/history.h"
#include "common/run_folder.h"
#include "common/run_options.h"

namespace offgrid::examples {

using Schedule = std::function<double(int64_t step, int64_t steps)>;

// Rises to `peak` over that share of the steps, and falls along a cosine.
Schedule warm_cosine(double peak, double warm_share);

struct Task {
  torch::nn::Module* model;
  torch::optim::Optimizer* optimizer;
  int64_t samples;
  int64_t batch_size;  // over all processes
  int64_t epochs;
  Schedule learning_rate;
  // The mean over the samples with these numbers, which are on the CPU unless `steady_from` is
  // given. Or else the loss of the whole batch, from collectives.
  std::function<at::Tensor(const at::Tensor& members, int64_t step)> loss;
  // From this step on, `loss` does the same for all batches of one size and never waits for the
  // GPU, so that it can be captured.
  std::optional<int64_t> steady_from;
  // If given, runs after each epoch. The model ends with its best epoch's weights, after at most
  // `patience` epochs without a gain.
  std::function<Validation()> validate;
  int64_t patience = 0;
  // A gradient that is longer than this is scaled down to it.
  std::optional<double> max_gradient_norm;
};

// A file that shows what a model does.
struct Picture {
  std::string name;
  FileWriter draw;
};

// A trainer asks config() for its options, names its model and its data there, and then calls fit,
// save and report. It writes no file of its own.
class Trainer {
 public:
  // Joins the other processes, if there are any. Only the first writes files and output.
  // `amp_on_gpu` is the default of --amp there.
  explicit Trainer(const cxxopts::ParseResult& arguments, const std::string& amp_on_gpu = "off");

  [[nodiscard]] Configuration& config() { return config_; }
  [[nodiscard]] at::Device device() const { return options_.device; }
  [[nodiscard]] int64_t seed() const { return seed_; }
  [[nodiscard]] bool is_leader() const { return world_.rank() == 0; }
  // The processes that hold different samples.
  [[nodiscard]] const train::ProcessGroup& batch_group() const { return batch_group_; }
  // Those that hold the parts of one. They draw the same random numbers.
  [[nodiscard]] const train::Domain& domain() const { return domain_; }
  // Whether this process is the leader, or must help it to test a split model.
  [[nodiscard]] bool tests() const { return batch_group_.rank() == 0; }
  [[nodiscard]] train::AutocastGuard autocast() const { return {device().type(), amp_dtype_}; }

  // The total of `sum` over batch_group(), divided by that of `count`.
  [[nodiscard]] at::Tensor mean_over_batch(const at::Tensor& sum, const at::Tensor& count) const;

  // The results of run(0) to run(count - 1), which each seed, build, fit and test a model. Runs
  // that had ended before a checkpoint are not done again.
  std::vector<nlohmann::json> repeat(int64_t count,
                                     const std::function<nlohmann::json(int64_t)>& run);

  // Leaves the model in eval mode. Throws Stopped, after a checkpoint, at Ctrl-C or SIGTERM.
  void fit(const Task& task);

  // Writes model.safetensors, with the configuration, and the picture. A test writes the picture
  // alone, and only into a folder that holds no run.
  void save(const torch::nn::Module& model, const std::optional<Picture>& picture = {}) const;
  void save_with_pictures(const torch::nn::Module& model,
                          const std::vector<Picture>& pictures) const;

  // Prints these and the figures of the run, as one line.
  void report(nlohmann::ordered_json metrics) const;

 private:
  class Loop;

  std::optional<SavedRun> read_start();
  [[nodiscard]] bool resumes_in_place() const;
  void claim_folder(bool takes_steps);

  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  RunOptions options_;
  bool only_tests_;
  c10::DeviceGuard on_device_;
  train::ProcessGroup everyone_;
  train::DataParallel world_;
  train::ProcessGroup batch_group_;
  train::Domain domain_;
  RunFolder folder_;
  Configuration config_;
  int64_t seed_;
  std::string amp_;
  std::optional<c10::ScalarType> amp_dtype_;
  std::optional<SavedRun> weights_;  // that each run starts from
  History history_;
  int64_t run_count_ = 1;
  bool owns_folder_ = false;
};

}  // namespace offgrid::examples
