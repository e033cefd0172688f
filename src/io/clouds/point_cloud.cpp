// The formats that are only an array, and the way from any format's columns to a PointCloud.
#include "offgrid/io/point_cloud.h"

#include <algorithm>
#include <cmath>
#include <map>

#include <ATen/ATen.h>

#include "offgrid/io/npy.h"

#include "io/clouds/cloud_formats.h"
#include "io/clouds/cloud_precision.h"
#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using std::filesystem::path;

// KITTI's reflectances lie in [0, 1]. Read four at a time, other layouts put coordinates there.
bool is_kitti(std::span<const float> values) {
  for (size_t i = 3; i < values.size(); i += 4) {
    const bool is_hole = std::isnan(values[i]) && !std::isfinite(values[i - 3]);
    if (!is_hole && (std::isnan(values[i]) || values[i] < 0 || values[i] > 1)) {
      return false;
    }
  }
  return true;
}

RawCloud read_scan(const path& file, std::optional<int64_t> given_columns) {
  constexpr const char* kCure =
      "give the number of columns, such as 5 for nuScenes, 6 for ScanNet or Waymo, or 4";
  const bool is_nuscenes = lower_case(file.stem().extension().string()) == ".pcd";
  const int64_t columns = given_columns.value_or(is_nuscenes ? 5 : 4);
  TORCH_CHECK(columns >= 3, file.string(), ": columns must be at least 3, but is ", columns);
  std::ifstream stream = open_for_reading(file, kMaxParsedGiB);
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(file));
  const int64_t count = bytes / int64_t{sizeof(float)};
  TORCH_CHECK(bytes > 0, file.string(), ": has no points");
  TORCH_CHECK(bytes % sizeof(float) == 0 && count % columns == 0, file.string(),
              ": is truncated, or does not have ", columns,
              " float32 values a point, since it has ", bytes, " bytes; ", kCure);
  const at::Tensor values = at::empty({count / columns, columns}, at::kFloat);
  read_exactly(stream, file, values.mutable_data_ptr(), bytes);
  TORCH_CHECK(given_columns.has_value() || is_nuscenes ||
                  is_kitti({values.const_data_ptr<float>(), static_cast<size_t>(count)}),
              file.string(),
              ": is not a KITTI scan, whose every fourth value is a reflectance in "
              "[0, 1]; ",
              kCure);
  if (is_nuscenes && columns == 5) {
    return {.values = values, .names = {"x", "y", "z", "intensity", "ring"}};
  }
  if (columns == 4) {
    return {.values = values, .names = {"x", "y", "z", "reflectance"}};
  }
  return {.values = values};
}

RawCloud read_array(const path& file) {
  const at::Tensor values = read_npy(file);
  TORCH_CHECK(values.dim() == 2 && values.size(1) >= 3, file.string(),
              ": a point cloud must be [points, 3 or more], but this has shape ", values.sizes());
  TORCH_CHECK(values.size(0) < 3 || values.size(0) > 9 || values.size(1) <= 32, file.string(),
              ": has shape ", values.sizes(),
              ", so it seems to be [columns, points]; transpose it");
  return {.values = values};
}

RawCloud read_any(const path& file, std::optional<int64_t> columns) {
  const std::string extension = lower_case(file.extension().string());
  if (extension == ".bin") {
    return read_scan(file, columns);
  }
  const std::map<std::string, decltype(&read_ply)> readers{
      {".ply", read_ply},  {".pcd", read_pcd},   {".las", read_las},  {".pts", read_pts},
      {".off", read_off},  {".npy", read_array}, {".xyz", read_list}, {".csv", read_list},
      {".txt", read_list}, {".tsv", read_list}};
  TORCH_CHECK(extension != ".laz", file.string(), kLazProblem);
  const auto reader = readers.find(extension);
  TORCH_CHECK(
      reader != readers.end(), file.string(),
      ": the name must end in .ply, .pcd, .las, .off, .bin, .npy, .pts, .xyz, .csv, .txt or .tsv");
  TORCH_CHECK(!columns.has_value(), file.string(),
              ": the number of columns can be given only for a .bin file");
  return reader->second(file);
}

}  // namespace

std::vector<int64_t> columns_named(const std::vector<std::string>& names, std::string_view axis) {
  std::vector<int64_t> columns;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string_view name = trim(names[i], "/ ");
    if (lower_case(name.substr(0, name.find_first_of(" (["))) == axis) {
      columns.push_back(static_cast<int64_t>(i));
    }
  }
  return columns;
}

PointCloud read_point_cloud(const path& path, std::optional<at::ScalarType> dtype,
                            std::optional<int64_t> columns) {
  const std::string file = path.string();
  const at::ScalarType asked = dtype.value_or(at::kFloat);
  TORCH_CHECK(asked == at::kFloat || asked == at::kDouble, file,
              ": dtype must be float32 or float64, but is ", asked);
  RawCloud raw = read_any(path, columns);
  if (raw.names.empty()) {
    raw.names = {"x", "y", "z"};
    raw.names.resize(raw.values.numel() > 0 ? raw.values.size(1) : 3);
  }
  std::vector<int64_t> order;
  for (const char* axis : {"x", "y", "z"}) {
    const std::vector<int64_t> named = columns_named(raw.names, axis);
    TORCH_CHECK(named.size() == 1, file, ": must have one value named ", axis,
                " for each point, but has ", named.size());
    order.push_back(named.front());
  }
  if (raw.faces.has_polygons()) {
    const at::Tensor xyz = raw.values.index_select(1, at::tensor(order, at::kLong)).to(at::kDouble);
    raw.faces.recut_concave(file, {xyz.const_data_ptr<double>(), static_cast<size_t>(xyz.numel())});
  }
  PointCloud cloud{.faces = at::tensor(raw.faces.triangles(), at::kLong).view({-1, 3})};
  for (int64_t column = 0; column < std::ssize(raw.names); ++column) {
    if (std::count(order.begin(), order.begin() + 3, column) == 0) {
      order.push_back(column);
      cloud.attribute_names.push_back(raw.names[column]);
    }
  }
  at::ScalarType chosen = asked;
  // Narrower types lose nothing in float32.
  if (raw.values.scalar_type() != at::kFloat && raw.values.element_size() >= 4) {
    raw.values = raw.values.to(at::kDouble).contiguous();
    const CloudColumns table{
        {raw.values.const_data_ptr<double>(), static_cast<size_t>(raw.values.numel())},
        raw.names,
        order};
    check_fits_float64(file, table);
    const std::string loss = asked == at::kFloat ? float32_loss(table) : "";
    TORCH_CHECK(loss.empty() || !dtype.has_value(), file, ": ", loss,
                "; read it as float64, and subtract an origin before converting it");
    chosen = loss.empty() ? asked : at::kDouble;
  }
  const at::Tensor values = raw.values.to(chosen);
  const at::Tensor picks = at::tensor(order, at::kLong);
  cloud.xyz = values.index_select(1, picks.slice(0, 0, 3));
  cloud.attributes = values.index_select(1, picks.slice(0, 3));
  return cloud;
}

at::Tensor sample_surface(const PointCloud& mesh, int64_t count,
                          const std::optional<at::Generator>& generator) {
  TORCH_CHECK(count >= 0, "sample_surface: count must not be negative, but is ", count);
  TORCH_CHECK(mesh.faces.defined() && mesh.faces.numel() > 0,
              "sample_surface: the mesh has no faces");
  const at::Tensor corners = mesh.xyz.to(at::kDouble).index({mesh.faces});
  const at::Tensor edges = corners.slice(1, 1) - corners.slice(1, 0, 1);
  const at::Tensor areas =
      at::linalg_cross(edges.select(1, 0), edges.select(1, 1)).norm(2, 1).cumsum(0);
  const auto total = areas[-1].item<double>();
  TORCH_CHECK(total > 0 && std::isfinite(total), "sample_surface: the area of the faces is ",
              total / 2);

  const at::Tensor draws = at::rand({3, count}, generator, areas.options());
  const at::Tensor chosen =
      at::searchsorted(areas, draws[0] * total, /*out_int32=*/false, /*right=*/true)
          .clamp_max(areas.size(0) - 1);
  // The far half of the edges' parallelogram folds back onto the triangle.
  const at::Tensor steps = draws.slice(0, 1).t();
  const at::Tensor folded = at::where(steps.sum(1, /*keepdim=*/true) > 1, 1 - steps, steps);
  return (corners.select(1, 0).index({chosen}) +
          (edges.index({chosen}) * folded.unsqueeze(2)).sum(1))
      .to(mesh.xyz.scalar_type());
}

}  // namespace offgrid::io
