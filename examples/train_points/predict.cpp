// Labels files with a trained model.
#include <algorithm>
#include <cctype>
#include <charconv>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/runtime.h"

#include "common/json_text.h"
#include "train_points/model.h"
#include "train_points/shapes.h"
#include "train_points/tasks.h"
#include "train_points/top_view.h"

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

// Classes that are named by numbers, as those of LAS files are, keep them.
Tensor label_numbers(const std::vector<std::string>& classes) {
  std::vector<int> numbers;
  for (const std::string& name : classes) {
    const char* end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data(), end, numbers.emplace_back());
    if (error != std::errc() || stop != end) {
      return at::arange(std::ssize(classes), at::kInt);
    }
  }
  return at::tensor(numbers);
}

// A scene's label is that of most of its points.
Json describe_scene(const Tensor& xyz, const Tensor& labels,
                    const std::vector<std::string>& classes, const std::string& file,
                    const std::optional<fs::path>& out, bool writes_labels) {
  const Tensor counts = labels.bincount({}, std::ssize(classes));
  Json result{{"label", classes[counts.argmax().item<int64_t>()]}};
  for (int64_t i = 0; i < std::ssize(classes); ++i) {
    Json& count = result["counts"][classes[i]];  // two classes may share a name
    count = (count.is_null() ? 0 : count.get<int64_t>()) + counts[i].item<int64_t>();
  }
  if (out.has_value()) {
    const Tensor colours =
        colours_of(at::arange(std::ssize(classes), at::kLong)).index_select(0, labels);
    result["ply"] =
        write_new_file(*out / (fs::path(file).stem().string() + "_labelled.ply"),
                       [&](const fs::path& path) {
                         io::write_ply(
                             path, xyz, colours,
                             writes_labels
                                 ? std::optional(label_numbers(classes).index_select(0, labels))
                                 : std::nullopt);
                       })
            .string();
  }
  return result;
}

// `describe` gives what a file's line says of its cloud.
template <class Model>
bool label_each(Model& model, const PredictSettings& settings,
                const std::function<Json(const io::PointCloud&, const std::string&)>& describe) {
  model.network().eval();
  const c10::InferenceMode inference;
  const train::AutocastGuard autocast(model.device().type(), settings.amp_dtype);
  bool all_labelled = true;
  for (const std::string& file : settings.files) {
    try {
      at::manual_seed(settings.seed);  // so that a label does not depend on the other files
      const io::PointCloud cloud = read_cloud(file, settings.columns);
      Json line{{"file", file}, {"points", cloud.xyz.size(0)}};
      line.update(describe(cloud, file));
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

}  // namespace

bool predict(PointModel& model, const PredictSettings& settings) {
  return label_each(model, settings, [&](const io::PointCloud& cloud, const std::string& file) {
    if (!model.config().segments) {
      return label_shape(model, cloud, file);
    }
    const Tensor xyz = finite_points(cloud.xyz, file);
    const Tensor order = at::randperm(xyz.size(0), at::kLong);
    const Tensor labels = at::empty_like(order).index_put_(
        {order}, model.segment({xyz.index({order})}).argmax(1).cpu());
    return describe_scene(xyz, labels, model.config().classes, file, settings.out,
                          /*writes_labels=*/false);
  });
}

bool predict(SceneModel& model, const PredictSettings& settings, int64_t votes) {
  return label_each(model, settings, [&](const io::PointCloud& cloud, const std::string& file) {
    const Tensor xyz = finite_points(cloud.xyz, file);
    return describe_scene(xyz, model.label(xyz, votes), model.config().classes, file, settings.out,
                          /*writes_labels=*/true);
  });
}

}  // namespace offgrid::examples
