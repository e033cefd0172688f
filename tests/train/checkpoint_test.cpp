#include "offgrid/train/checkpoint.h"

#include <csignal>

#include <c10/util/ScopeExit.h>
#include <sys/resource.h>
#include <torch/nn/modules.h>
#include <torch/optim.h>

#include "offgrid/train/autocast.h"
#include "offgrid/train/fused_adam.h"
#include "offgrid/train/weights.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& kind,
                                                 const Tensors& parameters) {
  if (kind == "Adam") {
    return std::make_unique<optim::Adam>(parameters, optim::AdamOptions(0.01).amsgrad(true));
  }
  if (kind == "SGD") {
    return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(0.01).momentum(0.9));
  }
  if (kind == "RMSprop") {
    return std::make_unique<optim::RMSprop>(parameters,
                                            optim::RMSpropOptions().centered(true).momentum(0.5));
  }
  if (kind == "Adagrad") {
    return std::make_unique<optim::Adagrad>(parameters, optim::AdagradOptions().lr_decay(0.1));
  }
  return std::make_unique<train::FusedAdamW>(parameters);
}

// Every part of its state changes its later weights.
struct Training {
  at::Device device;
  torch::nn::Sequential model;
  std::unique_ptr<optim::Optimizer> optimizer;
  train::LossScaler scaler;
  train::DataOrder order;

  Training(at::Device on, const std::string& kind, int64_t seed, int64_t hidden = 8)
      : device(on),
        scaler(on, {.initial_scale = 0x1p19, .growth_interval = 3}),
        order(20, 6, seed) {
    at::manual_seed(seed);
    model = torch::nn::Sequential(torch::nn::Linear(3, hidden), torch::nn::BatchNorm1d(hidden),
                                  torch::nn::Dropout(0.3), torch::nn::Linear(hidden, 1));
    model->to(device);
    Tensors parameters = model->parameters();
    std::ranges::rotate(parameters, parameters.begin() + seed % 3);
    optimizer = make_optimizer(kind, parameters);
  }

  train::TrainingState state() { return {model.get(), optimizer.get(), &scaler, &order}; }

  void run(int64_t from, int64_t to) {
    const Tensor data = at::arange(60, at::kFloat).sin().view({20, 3});
    for (int64_t step = from; step < to; ++step) {
      const Tensor batch = data.index({order.batch(step)});
      const Tensor x = (batch + 0.1 * at::randn_like(batch)).to(device);
      optimizer->zero_grad();
      const Tensor loss = [&] {
        const train::AutocastGuard autocast(device.type(), at::kHalf);
        return (model->forward(x) - x.sum(1, true)).square().mean();
      }();
      scaler.scale(loss).backward();
      scaler.step(*optimizer);
      optim::OptimizerOptions& options = optimizer->param_groups().front().options();
      options.set_lr(0.95 * options.get_lr());
    }
  }
};

testing::AssertionResult same_weights(const Training& a, const Training& b) {
  const train::NamedTensors other = train::state_dict(*b.model);
  for (const auto& [name, tensor] : train::state_dict(*a.model)) {
    if (!tensor.cpu().equal(other.at(name).cpu())) {
      return testing::AssertionFailure() << name << " differs";
    }
  }
  return testing::AssertionSuccess();
}

class Checkpoints : public DeviceTest {
 protected:
  ScratchFolder folder;
  fs::path path = folder.path() / "checkpoint";
};

TEST_P(Checkpoints, ResumeBitForBitWithEachOptimiser) {
  const Deterministic deterministic;
  for (const char* kind : {"Adam", "AdamW", "SGD", "RMSprop", "Adagrad"}) {
    Training whole(device(), kind, 1);
    whole.run(0, 10);
    ASSERT_FALSE(whole.optimizer->state().empty());
    train::save_checkpoint(path, whole.state(),
                           {10, {{{"best", floats({4})}}, {{"note", "mine"}}}});
    whole.run(10, 21);

    Training resumed(device(), kind, 2);
    const train::Progress progress = train::load_checkpoint(path, resumed.state());
    EXPECT_FALSE(same_weights(resumed, whole));
    resumed.run(progress.step, 21);
    EXPECT_TRUE(same_weights(resumed, whole)) << kind;
    EXPECT_TRUE(holds(progress.extra.tensors.at("best"), {4}));
    EXPECT_EQ(progress.extra.metadata.at("note"), "mine");
  }
}

TEST_P(Checkpoints, MoveBetweenDevices) {
  for (const auto& [from, to] :
       {std::pair<at::Device, at::Device>{device(), at::kCPU}, {at::kCPU, device()}}) {
    Training first(from, "Adam", 1);
    first.run(0, 10);
    train::save_checkpoint(path, first.state(), {10});
    Training second(to, "Adam", 2);
    train::load_checkpoint(path, second.state());
    EXPECT_TRUE(same_weights(second, first));
    second.run(10, 14);
    EXPECT_FALSE(same_weights(second, first));
  }
}

TEST_P(Checkpoints, ChangeNothingUnlessAllFits) {
  Training saved(device(), "Adam", 1);
  saved.run(0, 10);
  train::save_checkpoint(path, saved.state(), {10});
  const io::TensorFile good = io::read_safetensors(path);
  const auto expect_refusal = [&](Training target, const std::string& cause) {
    const Tensor before = target.model->parameters().front().detach().clone();
    EXPECT_TRUE(
        fails_with([&] { train::load_checkpoint(path, target.state()); }, {path.string(), cause}));
    EXPECT_TRUE(same(target.model->parameters().front(), before));
    EXPECT_EQ(target.order.seed(), 2);
  };
  const auto expect_damage = [&](const std::function<void(io::TensorFile&)>& damage,
                                 const std::string& cause) {
    io::TensorFile file = good;
    damage(file);
    io::write_safetensors(path, file);
    expect_refusal({device(), "Adam", 2}, cause);
  };
  expect_refusal({device(), "SGD", 2}, "its optimiser is 'Adam', but this one is 'SGD'");
  expect_refusal({device(), "Adam", 2, 9}, "misshapen: 0.bias");
  fs::resize_file(path, fs::file_size(path) - 1);
  expect_refusal({device(), "Adam", 2}, "truncated");
  expect_damage([](io::TensorFile& file) { file.metadata["format_version"] = "2"; },
                "newer offgrid");
  expect_damage([](io::TensorFile& file) { file.metadata.clear(); }, "is not a checkpoint");
  expect_damage([](io::TensorFile& file) { file.tensors.erase("optimizer/0.bias/exp_avg"); },
                "exp_avg of '0.bias'");
  expect_damage(
      [](io::TensorFile& file) { file.tensors["generator/cpu"] = at::ones({3}, at::kByte); },
      "generator/cpu");
  expect_damage(
      [](io::TensorFile& file) { file.tensors["order/samples"] = at::ones({}, at::kLong); },
      "on 1 samples");
}

// A limit on the size of files fails a write part of the way, as a full disk does.
TEST_P(Checkpoints, SurviveAFailedWrite) {
  Training training(device(), "Adam", 1);
  train::save_checkpoint(path, training.state(), {3});
  {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    const auto restore = c10::make_scope_exit([&] {
      setrlimit(RLIMIT_FSIZE, &usual);
      std::ignore = std::signal(SIGXFSZ, handler);
    });
    const rlimit small{2000, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    EXPECT_TRUE(fails_with([&] { train::save_checkpoint(path, training.state(), {4}); },
                           {"cannot be written: File too large"}));
  }
  EXPECT_EQ(train::load_checkpoint(path, training.state()).step, 3);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

// This file must load in every later release.
TEST_P(Checkpoints, OfVersion1StillLoad) {
  Training training(device(), "Adam", 2);
  const fs::path kept = OFFGRID_SOURCE_DIR "/tests/train/checkpoint_v1.safetensors";
  const train::Progress progress = train::load_checkpoint(kept, training.state());
  train::save_checkpoint(path, training.state(), progress);
  const io::TensorFile again = io::read_safetensors(path);
  for (const auto& [name, tensor] : io::read_safetensors(kept).tensors) {
    EXPECT_TRUE(same(again.tensors.at(name), tensor)) << name;
  }
  EXPECT_EQ(progress.step, 10);
}

OFFGRID_ON_EACH_DEVICE(Checkpoints);

}  // namespace
}  // namespace offgrid::test
