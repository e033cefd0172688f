// Both tasks train for a fixed number of epochs and are tested once, at the end.
#include <chrono>
#include <cmath>
#include <iostream>
#include <numbers>

#include <ATen/ATen.h>
#include <torch/optim/adamw.h>

#include "offgrid/runtime.h"

#include "common/json_text.h"
#include "common/learning_curve.h"
#include "common/progress.h"
#include "train_points/model.h"
#include "train_points/shapes.h"
#include "train_points/solids.h"
#include "train_points/tasks.h"

namespace offgrid::examples {
namespace {

using at::Tensor;
using Clock = std::chrono::steady_clock;

// The logits and the true labels of the samples with these numbers.
using Step = std::function<std::pair<Tensor, Tensor>(const Tensor& members)>;

// Of nearly equal size, and never of one, which BatchNorm cannot take.
std::vector<Tensor> batches_of(const Tensor& members, int64_t size) {
  return members.tensor_split(
      std::max<int64_t>(1, std::min((members.numel() - 1) / size + 1, members.numel() / 2)));
}

// Running variances start at 1, far above those of small offsets, which a short run would keep.
void average_statistics(const torch::nn::Module& network, int64_t steps_done) {
  constexpr double kUsualMomentum = 0.1;
  for (const auto& module : network.modules(/*include_self=*/false)) {
    if (auto* norm = module->as<torch::nn::BatchNorm2d>()) {
      norm->options.momentum(std::max(kUsualMomentum, 1 / static_cast<double>(steps_done + 1)));
    }
  }
}

// Returns the mean loss of each epoch.
std::vector<double> fit(const PointModel& model, int64_t samples, const Step& step,
                        const PointSettings& settings) {
  constexpr double kSmoothing = 0.2;
  torch::optim::AdamW optimizer(
      model.network().parameters(),
      torch::optim::AdamWOptions(settings.learning_rate).weight_decay(0.05));
  std::vector<double> losses;
  int64_t steps = 0;
  for (int64_t epoch = 0; epoch < settings.epochs; ++epoch) {
    const double progress = static_cast<double>(epoch) / static_cast<double>(settings.epochs);
    optimizer.param_groups().front().options().set_lr(
        settings.learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2);
    const Tensor total = at::zeros({}, settings.device);
    for (const Tensor& members :
         batches_of(at::randperm(samples, at::kLong), settings.batch_size)) {
      average_statistics(model.network(), steps++);
      const auto [logits, labels] = step(members);
      const Tensor loss =
          at::cross_entropy_loss(logits, labels, {}, at::Reduction::Mean, -100, kSmoothing);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      total.add_(loss.detach(), members.numel());
    }
    losses.push_back(total.item<double>() / static_cast<double>(samples));
    finish_epoch(losses, settings.epochs);
  }
  return losses;
}

// [true class, predicted class] counts.
Tensor confusion(const PointModel& model, int64_t samples, const Step& step,
                 const PointSettings& settings) {
  const c10::InferenceMode inference;
  model.network().eval();
  const int64_t classes = std::ssize(model.config().classes);
  std::vector<Tensor> pairs;
  for (const Tensor& members : batches_of(at::arange(samples, at::kLong), settings.batch_size)) {
    const auto [logits, labels] = step(members);
    pairs.push_back(labels * classes + logits.argmax(1));
  }
  synchronize();
  return at::cat(pairs)
      .cpu()
      .bincount({}, classes * classes)
      .view({classes, classes})
      .to(at::kDouble);
}

void report(const PointModel& model, const std::string& data, const std::vector<double>& losses,
            const Tensor& counts, const PointSettings& settings, Clock::time_point started) {
  if (settings.out.has_value()) {
    model.save(*settings.out / "model.safetensors");
    draw_learning_curve(*settings.out / "loss.svg", {losses});
    std::cerr << "wrote model.safetensors and loss.svg to " << settings.out->string() << '\n';
  }
  const Tensor right = counts.diagonal();
  const bool segments = model.config().segments;
  const Tensor of_class =
      segments ? right / (counts.sum(0) + counts.sum(1) - right) : right / counts.sum(1);
  std::cout << to_text({{"task", segments ? "segment" : "classify"},
                        {"data", data},
                        {"device", settings.device.str()},
                        {"epochs", settings.epochs},
                        {"train_loss", losses.back()},
                        {"test_accuracy", (right.sum() / counts.sum()).item<double>()},
                        {segments ? "test_mean_iou" : "test_class_accuracy",
                         of_class.nanmean().item<double>()},
                        {"seconds", std::chrono::duration<double>(Clock::now() - started).count()}})
            << '\n';
}

// Stretches each axis, and shifts and jitters a little. Shapes keep their upright pose.
Tensor varied(const Tensor& xyz) {
  const auto uniform = [&](double low, double high) {
    return xyz.new_empty({xyz.size(0), 1, 3}).uniform_(low, high);
  };
  return xyz * uniform(0.8, 1.2) + uniform(-0.1, 0.1) + 0.005 * at::randn_like(xyz);
}

}  // namespace

void train_classifier(const PointSettings& settings) {
  const auto started = Clock::now();
  const ShapeSet set = settings.data.has_value()
                           ? read_shapes(*settings.data, settings.points)
                           : generate_shapes(settings.samples, settings.points);
  PointModel model({.multi_scale = settings.multi_scale,
                    .classes = set.classes,
                    .points = set.train.xyz.size(1)},
                   settings.device);
  const auto step_on = [&](const Shapes& shapes, bool trains) -> Step {
    return [&model, trains, xyz = shapes.xyz.to(settings.device),
            labels = shapes.labels.to(settings.device)](const Tensor& members) {
      const Tensor rows = members.to(xyz.device());
      Tensor batch = xyz.index_select(0, rows);
      if (trains) {
        // Another order gives other centres, and other points in each ball.
        batch =
            varied(batch.index_select(1, at::randperm(batch.size(1), at::kLong).to(xyz.device())));
      }
      return std::pair(model.classify(batch), labels.index_select(0, rows));
    };
  };
  const std::vector<double> losses =
      fit(model, set.train.labels.numel(), step_on(set.train, true), settings);
  report(model, set.name, losses,
         confusion(model, set.test.labels.numel(), step_on(set.test, false), settings), settings,
         started);
}

void train_segmenter(const PointSettings& settings) {
  const auto started = Clock::now();
  std::vector<Room> train(settings.samples);
  std::vector<Room> test((settings.samples + 3) / 4);
  std::ranges::generate(train, generate_room);
  std::ranges::generate(test, generate_room);
  PointModel model({.segments = true, .classes = room_class_names()}, settings.device);
  const auto step_on = [&](const std::vector<Room>& rooms) -> Step {
    return [&](const Tensor& members) {
      std::vector<Tensor> scenes;
      std::vector<Tensor> labels;
      for (const Tensor& member : members.unbind()) {
        const Room& room = rooms[member.item<int64_t>()];
        scenes.push_back(room.xyz);
        labels.push_back(room.labels);
      }
      return std::pair(model.segment(scenes), at::cat(labels).to(model.device()));
    };
  };
  const std::vector<double> losses = fit(model, std::ssize(train), step_on(train), settings);
  const Tensor counts = confusion(model, std::ssize(test), step_on(test), settings);

  const c10::InferenceMode inference;
  if (settings.out.has_value()) {
    const std::filesystem::path picture = *settings.out / "scene.ply";
    write_labelled_ply(picture, test.front().xyz, model.segment({test.front().xyz}).argmax(1));
    std::cerr << "wrote a test scene, coloured by its predicted labels, to " << picture.string()
              << '\n';
  }
  report(model, "generated", losses, counts, settings, started);
}

}  // namespace offgrid::examples
