#include "train_points/shapes.h"

#include <algorithm>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/io/npy.h"

#include "common/progress.h"
#include "train_points/folders.h"
#include "train_points/solids.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr int64_t kUsualPoints = 1024;

// [.., points, 3], centred on the mean. The arithmetic is float64 for the sake of map coordinates.
Tensor in_unit_ball(const Tensor& xyz) {
  const Tensor wide = xyz.to(at::kDouble);
  const Tensor centred = wide - wide.mean(-2, /*keepdim=*/true);
  return (centred /
          centred.norm(2, -1, /*keepdim=*/true).amax(-2, /*keepdim=*/true).clamp_min(1e-300))
      .to(at::kFloat);
}

Shapes generate(int64_t count, int64_t points) {
  const Tensor labels = at::arange(count, at::kLong) % std::ssize(solid_names());
  std::vector<Tensor> shapes;
  shapes.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    shapes.push_back(in_unit_ball(generate_solid(labels[i].item<int64_t>(), points)));
  }
  return {at::stack(shapes), labels};
}

// `count` of a cloud's points, which repeat if there are fewer. A ball takes its first points, so
// they must not come in the order that a scanner met them.
Tensor drawn_from(const Tensor& xyz, int64_t count) {
  const Tensor order = at::randperm(xyz.size(0), at::kLong);
  return xyz.index({order.index({at::arange(count, at::kLong) % xyz.size(0)})});
}

// [shapes, any, 3] -> [shapes, count, 3], all finite. A whole shape of that size stays as it is.
Tensor without_holes(const Tensor& xyz, int64_t count, const std::string& file) {
  const Tensor holes = xyz.isfinite().all(2).logical_not().sum(1);
  const auto all_holes = holes.sum().item<int64_t>();
  std::vector<Tensor> shapes = xyz.unbind();
  for (int64_t i = 0; i < std::ssize(shapes); ++i) {
    if (xyz.size(1) != count || holes.const_data_ptr<int64_t>()[i] > 0) {
      shapes[i] = drawn_from(finite_points(shapes[i], c10::str(file, ", shape ", i)), count);
    }
  }
  if (all_holes > 0) {
    std::cerr << file << ": left out " << all_holes << " points that are not finite\n";
  }
  return at::stack(shapes);
}

Shapes read_arrays(const fs::path& folder, const std::string& part, int64_t count,
                   Fingerprint& fingerprint) {
  const std::string points_file = folder / (part + "_points.npy");
  const std::string labels_file = folder / (part + "_labels.npy");
  const Tensor points = io::read_npy(points_file);
  Tensor labels = io::read_npy(labels_file);
  TORCH_CHECK(points.dim() == 3 && points.size(2) >= 3 && points.numel() > 0, points_file,
              ": must be [shapes, points, 3 or more], but has shape ", points.sizes());
  labels = labels.dim() == 2 ? labels.squeeze(1) : labels;
  TORCH_CHECK(labels.sizes() == points.sizes().slice(0, 1), labels_file,
              ": must have a label for each of the ", points.size(0), " shapes, but has shape ",
              labels.sizes());
  const Tensor whole = labels.to(at::kLong);
  const Tensor wrong = ((whole < 0) | (whole != labels.to(at::kDouble))).nonzero();
  TORCH_CHECK(wrong.numel() == 0, labels_file, ": label ", labels[wrong[0][0]].item<double>(),
              " in row ", wrong[0].item<int64_t>(), " is not a whole number from 0 up");
  const Tensor xyz = points.slice(2, 0, 3).to(at::kDouble);
  fingerprint.add(xyz).add(whole);
  return {in_unit_ball(without_holes(xyz, count > 0 ? count : xyz.size(1), points_file)), whole};
}

// Line n names label n - 1, so only blank lines at the end are dropped.
ShapeSet read_array_folder(const fs::path& folder, int64_t points) {
  constexpr int64_t kMaxUnnamed = 100'000;
  ShapeSet set;
  set.train = read_arrays(folder, "train", points, set.fingerprint);
  set.test = read_arrays(folder, "test", set.train.xyz.size(1), set.fingerprint);
  const auto largest = at::cat({set.train.labels, set.test.labels}).max().item<int64_t>();
  const fs::path names = folder / "classes.txt";
  if (fs::exists(names)) {
    set.classes = read_class_names(names);
    set.fingerprint.add(c10::Join("\n", set.classes));
    TORCH_CHECK(largest < std::ssize(set.classes), names.string(), ": names ", set.classes.size(),
                " classes, which count from 0, but there is a label ", largest);
    return set;
  }
  TORCH_CHECK(largest < kMaxUnnamed, folder.string(),
              ": labels must count classes from 0, but one is ", largest);
  for (int64_t label = 0; label <= largest; ++label) {
    set.classes.push_back(std::to_string(label));
  }
  return set;
}

Shapes read_meshes(const fs::path& folder, const std::vector<std::string>& classes,
                   const std::string& part, int64_t points, Fingerprint& fingerprint) {
  std::vector<fs::path> files;
  std::vector<int64_t> labels;
  for (int64_t label = 0; label < std::ssize(classes); ++label) {
    std::ranges::copy_if(list(folder / classes[label] / part), std::back_inserter(files),
                         [](const fs::path& file) {
                           return file.extension() == ".off" || file.extension() == ".OFF";
                         });
    TORCH_CHECK(part != "train" || files.size() > labels.size(),
                (folder / classes[label] / part).string(), ": has no .off files");
    labels.resize(files.size(), label);
  }
  TORCH_CHECK(!files.empty(), folder.string(), ": has no CLASS/", part, "/*.off files");
  std::vector<Tensor> shapes;
  ProgressBar bar(0, std::ssize(files), 0);
  for (const fs::path& file : files) {
    const io::PointCloud mesh = io::read_point_cloud(file, at::kDouble);
    TORCH_CHECK(mesh.faces.numel() > 0, file.string(), ": has no faces");
    fingerprint.add(mesh.xyz).add(mesh.faces).add(classes[labels[shapes.size()]]).add(part);
    shapes.push_back(shape_of(mesh, file, points));
    if (bar.is_due(std::ssize(shapes))) {
      bar.show(std::ssize(shapes), c10::str(part, " mesh ", shapes.size(), "/", files.size()));
    }
  }
  return {at::stack(shapes), at::tensor(labels)};
}

ShapeSet read_mesh_folder(const fs::path& folder, int64_t points) {
  ShapeSet set;
  for (const fs::path& entry : list(folder)) {
    if (fs::is_directory(entry / "train") || fs::is_directory(entry / "test")) {
      set.classes.push_back(entry.filename());
    }
  }
  TORCH_CHECK(!set.classes.empty(), folder.string(),
              ": has neither train_points.npy nor CLASS/train folders of OFF meshes");
  set.train = read_meshes(folder, set.classes, "train", points, set.fingerprint);
  set.test = read_meshes(folder, set.classes, "test", points, set.fingerprint);
  return set;
}

}  // namespace

bool are_unnamed(const std::vector<std::string>& classes) {
  return std::ranges::all_of(classes, [&](const std::string& name) {
    return name == std::to_string(&name - classes.data());
  });
}

ShapeSet generate_shapes(int64_t count, int64_t points) {
  points = points > 0 ? points : kUsualPoints;
  return {"generated", solid_names(), generate(count, points), generate((count + 1) / 2, points)};
}

ShapeSet read_shapes(const fs::path& folder, int64_t points) {
  TORCH_CHECK(fs::is_directory(folder), folder.string(), ": is not a folder");
  ShapeSet set = fs::exists(folder / "train_points.npy")
                     ? read_array_folder(folder, points)
                     : read_mesh_folder(folder, points > 0 ? points : kUsualPoints);
  set.name = fs::canonical(folder).filename();
  TORCH_CHECK(set.train.labels.ne(set.train.labels[0]).any().item<bool>(), folder.string(),
              ": has only one class to train on");
  return set;
}

Tensor finite_points(const Tensor& xyz, const std::string& file) {
  Tensor finite = xyz.index({xyz.isfinite().all(1)});
  TORCH_CHECK(finite.numel() > 0, file,
              xyz.numel() == 0 ? ": has no points" : ": has no finite points");
  return finite;
}

Tensor shape_of(const io::PointCloud& cloud, const std::string& file, int64_t points) {
  if (cloud.faces.numel() == 0) {
    const Tensor xyz = finite_points(cloud.xyz, file);
    return in_unit_ball(drawn_from(xyz, std::min(points, xyz.size(0))));
  }
  try {
    return in_unit_ball(io::sample_surface(cloud, points));
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, file, ": ", error.what_without_backtrace());
  }
}

}  // namespace offgrid::examples
