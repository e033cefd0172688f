// Both tasks train for a fixed number of epochs and are tested once, at the end.
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/nn/shared_statistics.h"
#include "offgrid/train/fused_adam.h"

#include "train_points/model.h"
#include "train_points/shapes.h"
#include "train_points/solids.h"
#include "train_points/tasks.h"
#include "train_points/top_view.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// The logits and the true labels of the samples with these numbers.
using Step = std::function<std::pair<Tensor, Tensor>(const Tensor& members)>;

void fit(Trainer& trainer, const PointModel& model, int64_t samples, const Step& step,
         const PointSettings& settings) {
  constexpr double kSmoothing = 0.2;
  const auto loss = [&](const Tensor& members, int64_t steps_done) {
    average_statistics(model.network(), steps_done);
    const auto [logits, labels] = step(members);
    Tensor mean = at::cross_entropy_loss(logits.to(at::kFloat), labels, {}, at::Reduction::Mean,
                                         -100, kSmoothing);
    if (!model.config().segments || trainer.batch_group().size() == 1) {
      return mean;
    }
    // Every point counts alike, and the processes have different numbers of them.
    const Tensor points = at::full_like(mean, labels.numel());
    return trainer.mean_over_batch(mean * points, points);
  };
  train::FusedAdamW optimizer(model.network().parameters(),
                              torch::optim::AdamWOptions().weight_decay(0.05));
  nn::share_batch_statistics(model.network(), trainer.batch_group());
  trainer.fit(
      {.model = &model.network(),
       .optimizer = &optimizer,
       .samples = samples,
       .batch_size = settings.batch_size,
       .epochs = settings.epochs,
       .learning_rate = warm_cosine(settings.learning_rate, 0),
       .loss = loss,
       // Rooms differ in size.
       .steady_from = model.config().segments ? std::nullopt : std::optional(kAveragedSteps)});
}

// [true class, predicted class] counts.
Tensor confusion(const Trainer& trainer, const PointModel& model, int64_t samples, const Step& step,
                 const PointSettings& settings) {
  const c10::InferenceMode inference;
  const train::AutocastGuard autocast = trainer.autocast();
  const int64_t classes = std::ssize(model.config().classes);
  std::vector<Tensor> pairs;
  for (const Tensor& members : at::arange(samples, at::kLong).split(settings.batch_size)) {
    const auto [logits, labels] = step(members);
    pairs.push_back(labels * classes + logits.argmax(1));
  }
  return at::cat(pairs)
      .cpu()
      .bincount({}, classes * classes)
      .view({classes, classes})
      .to(at::kDouble);
}

void report(const Trainer& trainer, const PointModel& model, const std::string& data,
            const Tensor& counts, const PointSettings& settings) {
  const Tensor right = counts.diagonal();
  const bool segments = model.config().segments;
  const Tensor of_class =
      segments ? right / (counts.sum(0) + counts.sum(1) - right) : right / counts.sum(1);
  trainer.report(
      {{"task", segments ? "segment" : "classify"},
       {"data", data},
       {"epochs", settings.epochs},
       {"test_accuracy", (right.sum() / counts.sum()).item<double>()},
       {segments ? "test_mean_iou" : "test_class_accuracy", of_class.nanmean().item<double>()}});
}

// Stretches each axis, and shifts and jitters a little. Shapes keep their upright pose.
Tensor varied(const Tensor& xyz) {
  const auto uniform = [&](double low, double high) {
    return xyz.new_empty({xyz.size(0), 1, 3}).uniform_(low, high);
  };
  return xyz * uniform(0.8, 1.2) + uniform(-0.1, 0.1) + 0.005 * at::randn_like(xyz);
}

// With labels that count the model's classes.
ShapeSet chosen_shapes(Configuration& config, const PointSettings& settings, int64_t points) {
  ShapeSet set = settings.data.has_value() ? read_shapes(*settings.data, points)
                                           : generate_shapes(settings.samples, points);
  if (settings.data.has_value()) {
    config.use_data(set.name, set.fingerprint.text());
  } else {
    config.use_generated_data();
  }
  // Where either side has no names, a label is the number of an output.
  const auto trained = config.trained_with<std::vector<std::string>>("classes");
  if (trained.has_value() && trained->size() >= set.classes.size() &&
      (are_unnamed(*trained) || are_unnamed(set.classes))) {
    if (are_unnamed(set.classes)) {
      set.classes.clear();
    }
    set.classes.insert(set.classes.end(), trained->begin() + std::ssize(set.classes),
                       trained->end());
    config.set("classes", set.classes);
    return set;
  }
  const Tensor outputs = at::tensor(config.match_classes("classes", set.classes));
  for (Shapes* part : {&set.train, &set.test}) {
    part->labels = outputs.index_select(0, part->labels);
  }
  return set;
}

}  // namespace

void train_classifier(Trainer& trainer, const PointSettings& settings, ModelConfig config) {
  const ShapeSet set = chosen_shapes(trainer.config(), settings, config.points);
  config.classes = set.classes;
  config.points = set.train.xyz.size(1);
  trainer.config().set("points", config.points);
  PointModel model(std::move(config), trainer.device());
  const auto step_on = [&](const Shapes& shapes, bool trains) -> Step {
    return [&model, trains, xyz = shapes.xyz.to(trainer.device()),
            labels = shapes.labels.to(trainer.device())](const Tensor& members) {
      const Tensor rows = members.to(xyz.device());
      Tensor batch = xyz.index_select(0, rows);
      if (trains) {
        // Another order gives other centres, and other points in each ball.
        batch = varied(batch.index_select(1, at::randperm(batch.size(1), rows.options())));
      }
      return std::pair(model.classify(batch), labels.index_select(0, rows));
    };
  };
  fit(trainer, model, set.train.labels.numel(), step_on(set.train, true), settings);
  if (trainer.is_leader()) {
    trainer.save(model.network());
    report(trainer, model, set.name,
           confusion(trainer, model, set.test.labels.numel(), step_on(set.test, false), settings),
           settings);
  }
}

void train_segmenter(Trainer& trainer, const PointSettings& settings, ModelConfig config) {
  std::vector<Room> train(settings.samples);
  std::vector<Room> test((settings.samples + 3) / 4);
  std::ranges::generate(train, generate_room);
  std::ranges::generate(test, generate_room);
  config.classes = room_class_names();
  trainer.config().use_generated_data();
  trainer.config().require("classes", config.classes);
  trainer.config().set("points", 0);
  PointModel model(std::move(config), trainer.device());
  const auto step_on = [&](const std::vector<Room>& rooms) -> Step {
    return [&](const Tensor& members) {
      std::vector<Tensor> scenes;
      std::vector<Tensor> labels;
      for (const Tensor& member : members.unbind()) {
        const Room& room = rooms[member.item<int64_t>()];
        scenes.push_back(room.xyz);
        labels.push_back(room.labels);
      }
      return std::pair(model.segment(scenes),
                       at::cat(labels).to(model.device(), /*non_blocking=*/true));
    };
  };
  fit(trainer, model, std::ssize(train), step_on(train), settings);
  if (trainer.is_leader()) {
    const Tensor counts = confusion(trainer, model, std::ssize(test), step_on(test), settings);
    trainer.save(model.network(),
                 Picture{"scene.ply", [&](const std::filesystem::path& path) {
                           const c10::InferenceMode inference;
                           const Tensor& xyz = test.front().xyz;
                           io::write_ply(path, xyz, colours_of(model.segment({xyz}).argmax(1)));
                         }});
    report(trainer, model, "generated", counts, settings);
  }
}

}  // namespace offgrid::examples
