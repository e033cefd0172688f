// Trains on discs from the training scenes, and then labels every point of the test scenes, once.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <numbers>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/nn/shared_statistics.h"
#include "offgrid/nn/sparse_conv.h"
#include "offgrid/train/collectives.h"
#include "offgrid/train/fused_adam.h"

#include "train_points/scene_set.h"
#include "train_points/tasks.h"
#include "train_points/top_view.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// With labels that count the model's classes.
SceneSet chosen_scenes(Configuration& config, const PointSettings& settings) {
  SceneSet set =
      settings.data.has_value() ? read_scenes(*settings.data) : generate_scenes(settings.samples);
  if (settings.data.has_value()) {
    config.use_data(set.name, set.fingerprint.text());
  } else {
    config.use_generated_data();
  }
  const Tensor outputs = at::tensor(config.match_classes("classes", set.classes));
  for (std::vector<LabelledScene>* part : {&set.train, &set.test}) {
    for (LabelledScene& scene : *part) {
      scene.labels = outputs.index_select(0, scene.labels);
    }
  }
  return set;
}

// Mean IoU counts every class alike, so rare ones weigh more.
Tensor class_weights(const SceneSet& set) {
  Tensor counts = at::ones({std::ssize(set.classes)});
  for (const LabelledScene& scene : set.train) {
    counts += scene.labels.bincount({}, counts.numel());
  }
  return (counts / counts.sum() + 1e-3).pow(-0.25);
}

// One less the mean soft IoU of the classes that the batch has, over all processes.
Tensor jaccard_loss(const Tensor& logits, const Tensor& labels, const train::ProcessGroup& group) {
  const Tensor probabilities = logits.softmax(1);
  const Tensor truth = labels.unsqueeze(1) == at::arange(logits.size(1), labels.options());
  const Tensor sums =
      train::all_reduce(at::stack({(probabilities * truth).sum(0), probabilities.sum(0),
                                   truth.sum(0).to(at::kFloat)}),
                        group);
  const Tensor shared = sums[0];
  const Tensor counts = sums[2].detach();
  return 1 - (shared / (sums[1] + counts - shared + 1)).sum() / counts.count_nonzero();
}

// A turn about the vertical, perhaps a mirror image, and a stretch. Heights change least, since
// classes may be defined by them.
Tensor random_transforms(int64_t count) {
  const Tensor stretch = at::empty({count, 3, 1}).uniform_(0.85, 1.15);
  stretch.select(1, 2).uniform_(0.95, 1.05);
  stretch.select(1, 0).mul_(2 * at::randint(2, {count, 1}) - 1);
  return stretch * rotations(2 * std::numbers::pi * at::rand({count}));
}

void fit(Trainer& trainer, SceneModel& model, const SceneSet& set, const PointSettings& settings) {
  std::vector<TiledScene> scenes;
  std::vector<int64_t> ends;
  for (const LabelledScene& scene : set.train) {
    scenes.emplace_back(scene.xyz, model.config().voxel_size);
    ends.push_back((ends.empty() ? 0 : ends.back()) + scene.xyz.size(0));
  }
  const Tensor weights = class_weights(set).to(model.device());
  const auto loss = [&](const Tensor& members, int64_t steps_done) {
    average_statistics(model.network(), steps_done);
    std::vector<Tensor> parts;
    std::vector<Tensor> labels;
    // BatchNorm needs two rows on the coarsest level, which one small disc might not give.
    const int64_t discs =
        std::max<int64_t>(members.numel(), trainer.batch_group().size() > 1 ? 1 : 2);
    for (int64_t i = 0; i < discs; ++i) {
      const auto point = at::randint(ends.back(), {}, at::kLong).item<int64_t>();
      const auto number = std::ranges::upper_bound(ends, point) - ends.begin();
      const Disc disc = scenes[number].around_point(ends[number] - 1 - point);
      const Tensor part = model.parts_of(disc.rows.numel()).front();
      // The shift moves the points against the grid of voxels.
      parts.push_back(disc.xyz.index_select(0, part) + at::rand({3}));
      labels.push_back(set.train[number].labels.index_select(0, disc.rows.index_select(0, part)));
    }
    const Tensor truth = at::cat(labels).to(model.device());
    const Tensor logits = model.segment(parts, random_transforms(std::ssize(parts))).to(at::kFloat);
    const Tensor shares = weights.index_select(0, truth);
    const Tensor losses = at::cross_entropy_loss(logits, truth, {}, at::Reduction::None);
    return trainer.mean_over_batch((losses * shares).sum(), shares.sum()) +
           jaccard_loss(logits, truth, trainer.batch_group());
  };
  train::FusedAdamW optimizer(model.network().parameters(),
                              torch::optim::AdamWOptions().weight_decay(0.05));
  nn::share_batch_statistics(model.network(), trainer.batch_group());
  trainer.fit({.model = &model.network(),
               .optimizer = &optimizer,
               .samples = settings.samples,
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss = loss});
}

// `counts` is [true class, predicted class]. A class that is neither has no IoU.
nlohmann::ordered_json scores_of(const Tensor& counts, const std::vector<std::string>& classes) {
  const Tensor right = counts.diagonal();
  const Tensor iou = right / (counts.sum(0) + counts.sum(1) - right);
  auto of_class = nlohmann::ordered_json::array();
  for (int64_t i = 0; i < iou.numel(); ++i) {
    of_class.push_back(iou[i].item<double>());
    std::cerr << "IoU " << std::fixed << std::setprecision(3) << iou[i].item<double>() << "  "
              << classes[i] << '\n';
  }
  return {{"test_points", counts.sum().item<int64_t>()},
          {"test_accuracy", (right.sum() / counts.sum()).item<double>()},
          {"test_mean_iou", iou.nanmean().item<double>()},
          {"classes", classes},
          {"test_iou", of_class}};
}

}  // namespace

void train_on_scenes(Trainer& trainer, const PointSettings& settings, const std::string& network,
                     int64_t votes) {
  Configuration& config = trainer.config();
  const SceneSet set = chosen_scenes(config, settings);
  const auto largest = std::ranges::max_element(
      set.train, {}, [](const LabelledScene& scene) { return scene.xyz.size(0); });
  const double voxel_size =
      config.positive(Part::kModel, "voxel-size", voxel_size_for(largest->xyz));
  SceneModel model({.network = network, .voxel_size = voxel_size, .classes = set.classes},
                   trainer.device());
  fit(trainer, model, set, settings);
  if (!trainer.is_leader()) {
    return;
  }
  const int64_t classes = std::ssize(set.classes);
  Tensor counts = at::zeros({classes, classes}, at::kDouble);
  Tensor shown;
  for (const LabelledScene& scene : set.test) {
    const c10::InferenceMode inference;
    const train::AutocastGuard autocast = trainer.autocast();
    at::manual_seed(trainer.seed());  // as --predict does
    const Tensor predicted = model.label(scene.xyz, votes);
    counts = counts +
             (scene.labels * classes + predicted).bincount({}, classes * classes).view_as(counts);
    shown = shown.defined() ? shown : predicted;
  }
  trainer.save(model.network(), Picture{"scene.png", [&](const std::filesystem::path& path) {
                                          draw_top_view(path, set.test.front(), shown, set.classes);
                                        }});
  nlohmann::ordered_json metrics{{"task", "segment"},
                                 {"model", network},
                                 {"data", set.name},
                                 {"epochs", settings.epochs},
                                 {"voxel_size", voxel_size}};
  metrics.update(scores_of(counts, set.classes));
  trainer.report(metrics);
}

}  // namespace offgrid::examples
