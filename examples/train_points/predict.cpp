// Labels files with a trained model.
#include <algorithm>
#include <cctype>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/runtime.h"

#include "common/json_text.h"
#include "train_points/model.h"
#include "train_points/shapes.h"
#include "train_points/tasks.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;
using Json = nlohmann::ordered_json;

Json label_shape(PointModel& model, const io::PointCloud& cloud, const std::string& file) {
  const Tensor shape = shape_of(cloud, file, model.config().points);
  const auto [confidence, label] = model.classify(shape.unsqueeze(0))[0].softmax(0).max(0);
  return {{"label", model.config().classes[label.item<int64_t>()]},
          {"confidence", confidence.item<double>()}};
}

io::PointCloud read_cloud(const fs::path& file, std::optional<int64_t> columns) {
  std::string extension = file.extension();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return std::tolower(c); });
  return io::read_point_cloud(file, at::kDouble, extension == ".bin" ? columns : std::nullopt);
}

// A scene's label is that of most of its points.
Json label_scene(PointModel& model, const io::PointCloud& cloud, const std::string& file,
                 const std::optional<fs::path>& out) {
  const std::vector<std::string>& classes = model.config().classes;
  const Tensor xyz = finite_points(cloud.xyz, file);
  const Tensor order = at::randperm(xyz.size(0), at::kLong);
  const Tensor labels = at::empty_like(order).index_put_(
      {order}, model.segment({xyz.index({order})}).argmax(1).cpu());
  const Tensor counts = labels.bincount({}, std::ssize(classes));
  Json result{{"label", classes[counts.argmax().item<int64_t>()]}};
  for (int64_t i = 0; i < std::ssize(classes); ++i) {
    result["counts"][classes[i]] = counts[i].item<int64_t>();
  }
  if (out.has_value()) {
    result["ply"] =
        write_new_file(*out / (fs::path(file).stem().string() + "_labelled.ply"),
                       [&](const fs::path& path) { write_labelled_ply(path, xyz, labels); })
            .string();
  }
  return result;
}

}  // namespace

bool predict(PointModel& model, const PredictSettings& settings) {
  model.network().eval();
  const c10::InferenceMode inference;
  const train::AutocastGuard autocast(model.device().type(), settings.amp_dtype);
  bool all_labelled = true;
  for (const std::string& file : settings.files) {
    try {
      at::manual_seed(settings.seed);  // so that a label does not depend on the other files
      const io::PointCloud cloud = read_cloud(file, settings.columns);
      Json line{{"file", file}, {"points", cloud.xyz.size(0)}};
      line.update(model.config().segments ? label_scene(model, cloud, file, settings.out)
                                          : label_shape(model, cloud, file));
      synchronize();
      if (const auto skipped = cloud.xyz.isfinite().all(1).logical_not().sum().item<int64_t>();
          skipped > 0) {
        std::cerr << file << ": left out " << skipped << " points that are not finite\n";
        line["not_finite"] = skipped;
      }
      std::cout << to_text(line) << '\n' << std::flush;
    } catch (const c10::Error& error) {
      const std::string cause = error.what_without_backtrace();
      const bool asks = cause.find("the number of columns") != std::string::npos;
      std::cerr << "train_points: " << cause << (asks ? " (--columns N)\n" : "\n");
      all_labelled = false;
    }
  }
  return all_labelled;
}

}  // namespace offgrid::examples
