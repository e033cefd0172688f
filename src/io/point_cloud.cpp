// The formats that are only a table, and the way from any format's columns to a PointCloud.
#include "offgrid/io/point_cloud.h"

#include <algorithm>
#include <cmath>
#include <map>

#include <ATen/ATen.h>

#include "offgrid/io/npy.h"

#include "io/cloud_formats.h"
#include "io/files.h"
#include "io/number_table.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using std::filesystem::path;

// Also for "X (m)", and for CloudCompare's "//X".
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

// None unless each axis is named.
std::vector<int64_t> axis_columns(const std::vector<std::string>& names) {
  std::vector<int64_t> columns;
  for (const char* axis : {"x", "y", "z"}) {
    const std::vector<int64_t> named = columns_named(names, axis);
    if (named.empty()) {
      return {};
    }
    columns.push_back(named.front());
  }
  return columns;
}

RawCloud read_list(const path& file) {
  const NumberTable table(file, axis_columns);
  TORCH_CHECK(table.rows() > 0, table.file(), ": has no points");
  TORCH_CHECK(table.columns() >= 3, table.where(0), ": expected x, y and z, but found ",
              table.columns(), " values");
  const auto fits = [&](const std::vector<std::string>& names) {
    return std::ssize(names) == table.columns() && !axis_columns(names).empty();
  };
  // NumPy writes its header as a comment.
  const std::vector<std::string>& names =
      table.header().empty() ? table.last_comment() : table.header();
  // Beside other columns, such as an id, a header of other names leaves the coordinates in doubt.
  const bool is_plain =
      table.header().empty() || (table.columns() == 3 && axis_columns(names).empty());
  TORCH_CHECK(fits(names) || is_plain, table.file(), ": has ", table.columns(),
              " columns, so its header must have a name for each, with x, y and z among them");
  return {.values = table.doubles(), .names = fits(names) ? names : std::vector<std::string>()};
}

RawCloud read_kitti(const path& file) {
  constexpr int64_t kPointBytes = 4 * sizeof(float);
  std::ifstream stream = open_for_reading(file, kMostParsedGiB);
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(file));
  TORCH_CHECK(bytes > 0, file.string(), ": has no points");
  TORCH_CHECK(bytes % kPointBytes == 0, file.string(),
              ": is truncated, or is not a KITTI scan: its ", bytes,
              " bytes are not a whole number of 16-byte points");
  const at::Tensor values = at::empty({bytes / kPointBytes, 4}, at::kFloat);
  read_exactly(stream, file, values.mutable_data_ptr(), bytes);
  return {.values = values, .names = {"x", "y", "z", "reflectance"}};
}

RawCloud read_array(const path& file) {
  const at::Tensor values = read_npy(file);
  TORCH_CHECK(values.dim() == 2 && values.size(1) >= 3, file.string(),
              ": a point cloud must be [points, 3 or more], but this has shape ", values.sizes());
  return {.values = values};
}

}  // namespace

std::string add_polygon(std::vector<int64_t>& triangles, std::span<const double> corners,
                        int64_t points) {
  for (const double corner : corners) {
    if (corner < 0 || corner >= static_cast<double>(points) || std::trunc(corner) != corner) {
      return c10::str("a face names vertex ", corner, ", but the ", points,
                      " vertices count from 0");
    }
  }
  for (size_t i = 2; i < corners.size(); ++i) {
    for (const double corner : {corners[0], corners[i - 1], corners[i]}) {
      triangles.push_back(static_cast<int64_t>(corner));
    }
  }
  return "";
}

PointCloud read_point_cloud(const path& path, at::ScalarType dtype) {
  const std::map<std::string, decltype(&read_ply)> readers{
      {".ply", read_ply},  {".off", read_off},  {".bin", read_kitti}, {".npy", read_array},
      {".xyz", read_list}, {".csv", read_list}, {".txt", read_list},  {".tsv", read_list}};
  const std::string file = path.string();
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble, file,
              ": dtype must be float32 or float64, but is ", dtype);
  const auto reader = readers.find(lower_case(path.extension().string()));
  TORCH_CHECK(reader != readers.end(), file,
              ": the name must end in .ply, .off, .bin, .npy, .xyz, .csv, .txt or .tsv");
  RawCloud raw = reader->second(path);
  const at::Tensor values = raw.values.to(dtype);
  TORCH_CHECK(raw.values.scalar_type() != at::kDouble || values.isinf().equal(raw.values.isinf()),
              file, ": has a value too large for float32; read it as float64");

  if (raw.names.empty()) {
    raw.names = {"x", "y", "z"};
    raw.names.resize(values.numel() > 0 ? values.size(1) : 3);
  }
  std::vector<int64_t> order;
  for (const char* axis : {"x", "y", "z"}) {
    const std::vector<int64_t> columns = columns_named(raw.names, axis);
    TORCH_CHECK(columns.size() == 1, file, ": must have one value named ", axis,
                " for each point, but has ", columns.size());
    order.push_back(columns.front());
  }
  PointCloud cloud{.faces = at::tensor(raw.triangles, at::kLong).view({-1, 3})};
  for (int64_t column = 0; column < std::ssize(raw.names); ++column) {
    if (std::count(order.begin(), order.begin() + 3, column) == 0) {
      order.push_back(column);
      cloud.attribute_names.push_back(raw.names[column]);
    }
  }
  const at::Tensor columns = at::tensor(order, at::kLong);
  cloud.xyz = values.index_select(1, columns.slice(0, 0, 3));
  cloud.attributes = values.index_select(1, columns.slice(0, 3));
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
