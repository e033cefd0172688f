#include "train_points/scene_set.h"

#include <algorithm>
#include <cctype>
#include <iomanip>

#include <ATen/ATen.h>

#include "offgrid/io/point_cloud.h"

#include "train_points/folders.h"
#include "train_points/shapes.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr int64_t kMaxClasses = 1024;

// CloudCompare writes "scalar_" before the name of each field.
Tensor labels_of(const io::PointCloud& cloud, const fs::path& file) {
  std::vector<int64_t> columns;
  for (int64_t i = 0; i < std::ssize(cloud.attribute_names); ++i) {
    std::string name = cloud.attribute_names[i];
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    name.erase(0, name.starts_with("scalar_") ? name.find('_') + 1 : 0);
    if (name == "label" || name == "classification") {
      columns.push_back(i);
    }
  }
  TORCH_CHECK(columns.size() == 1, file.string(),
              ": must have one attribute named label or classification, but has [",
              c10::Join(", ", cloud.attribute_names), "]");
  return cloud.attributes.select(1, columns.front());
}

// A file's finite points, with their labels as it has them.
struct RawScene {
  fs::path file;
  Tensor xyz;
  Tensor labels;
  Tensor is_finite;  // for each of the file's points

  void check_labels(const Tensor& is_good, const std::string& rule) const {
    if (!is_good.all().item<bool>()) {
      const Tensor first = is_good.logical_not().nonzero()[0];
      TORCH_CHECK(false, file.string(), ": point ",
                  is_finite.nonzero().index({first}).item<int64_t>(), " has the label ",
                  std::setprecision(15), labels.index({first}).item<double>(), ", but ", rule);
    }
  }
};

std::vector<RawScene> read_part(const fs::path& folder, Fingerprint& fingerprint) {
  std::vector<RawScene> scenes;
  for (const fs::path& file : list(folder)) {
    const io::PointCloud cloud = io::read_point_cloud(file, at::kDouble);
    const Tensor is_finite = cloud.xyz.isfinite().all(1);
    const RawScene& scene =
        scenes.emplace_back(RawScene{.file = file,
                                     .xyz = finite_points(cloud.xyz, file),
                                     .labels = labels_of(cloud, file).index({is_finite}),
                                     .is_finite = is_finite});
    scene.check_labels(
        (scene.labels == scene.labels.floor()) & (scene.labels >= 0) & (scene.labels < 0x1p53),
        "labels must be whole numbers from 0");
    fingerprint.add(scene.xyz).add(scene.labels);
  }
  TORCH_CHECK(!scenes.empty(), folder.string(),
              ": has no clouds. To segment, --data needs the folders train and test");
  fingerprint.add(folder.filename().string());
  return scenes;
}

}  // namespace

SceneSet generate_scenes(int64_t count) {
  SceneSet set{.name = "generated", .classes = room_class_names()};
  for (int64_t i = 0; i < count + (count + 3) / 4; ++i) {
    const Room room = generate_room();
    (i < count ? set.train : set.test)
        .push_back({.xyz = room.xyz.to(at::kDouble), .labels = room.labels});
  }
  return set;
}

SceneSet read_scenes(const fs::path& folder) {
  SceneSet set{.name = (fs::weakly_canonical(fs::absolute(folder)) / "").parent_path().filename()};
  const std::vector<RawScene> train = read_part(folder / "train", set.fingerprint);
  const std::vector<RawScene> test = read_part(folder / "test", set.fingerprint);
  Tensor known = at::empty({0}, at::kDouble);
  std::string rule = "no training cloud has that label";
  if (const fs::path names = folder / "classes.txt"; fs::exists(names)) {
    set.classes = read_class_names(names);
    set.fingerprint.add(c10::Join("\n", set.classes));
    known = at::arange(std::ssize(set.classes), at::kDouble);
    rule = c10::str(names.string(), " names ", set.classes.size(), " classes, which count from 0");
  } else {
    for (const RawScene& scene : train) {
      known = std::get<0>(at::_unique(at::cat({known, scene.labels}), /*sorted=*/true));
    }
    for (int64_t i = 0; i < std::min(known.numel(), kMaxClasses); ++i) {
      set.classes.push_back(std::to_string(known[i].item<int64_t>()));
    }
  }
  TORCH_CHECK(known.numel() <= kMaxClasses, folder.string(), ": there may be ", kMaxClasses,
              " classes, but there are ", known.numel());
  for (const auto& [raw, scenes] : {std::pair(&train, &set.train), std::pair(&test, &set.test)}) {
    for (const RawScene& scene : *raw) {
      scene.check_labels(at::isin(scene.labels, known), rule);
      scenes->push_back({.xyz = scene.xyz, .labels = at::searchsorted(known, scene.labels)});
    }
  }
  return set;
}

}  // namespace offgrid::examples
