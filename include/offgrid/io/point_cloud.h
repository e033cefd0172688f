// Point clouds and meshes. A file that cannot be read throws `c10::Error`, naming the file, the
// cause and, for text, the line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// Values that are not finite, which scanners write for rays that hit nothing, are kept.
struct PointCloud {
  at::Tensor xyz;         ///< [N, 3]
  at::Tensor attributes;  ///< [N, A]: the points' other values, in the file's order and xyz's dtype
  std::vector<std::string> attribute_names;  ///< one for each; empty where the file gives none
  at::Tensor faces;                          ///< [F, 3] int64. Polygons are cut into triangles
};

/// The extension, in any case, chooses the format:
///
///   .ply              ASCII, or binary of either byte order
///   .pcd              ASCII, binary or binary_compressed
///   .las              LAS 1.0 to 1.4, point formats 0 to 10
///   .off              text
///   .bin              float32 values with no header, as in KITTI and nuScenes
///   .npy              [N, 3 or more]
///   .pts              the number of points, then a point on each line
///   .xyz .csv .txt .tsv   a point on each line; a header that names x, y and z picks those columns
///
/// `dtype` is float32 or float64. Without it, the result is float32 unless that would lose detail,
/// as it does for map coordinates, GPS times and ids above 2^24; it is then float64, and asking for
/// float32 is an error. Detail is lost if rounding moves any value by more than 0.001, or a
/// coordinate or a time by more than 1e-5 of the cloud's width or duration.
///
/// `columns` is the number of values in each point of a .bin file, and an error for other formats.
/// Without it, a .pcd.bin file has 5, and another has 4 if every fourth value is a reflectance in
/// [0, 1]; any other .bin file is an error.
PointCloud read_point_cloud(const std::filesystem::path& path,
                            std::optional<at::ScalarType> dtype = std::nullopt,
                            std::optional<int64_t> columns = std::nullopt);

/// `count` points drawn uniformly by area from the faces: [count, 3].
at::Tensor sample_surface(const PointCloud& mesh, int64_t count,
                          const std::optional<at::Generator>& generator = std::nullopt);

/// Writes binary PLY. `xyz` is [N, 3], and is written as float64 if it is that, int32 or int64, and
/// else as float32.
/// `colors` is [N, 3] uint8, and `labels` [N] int32. A failure leaves an earlier file at `path`
/// whole.
void write_ply(const std::filesystem::path& path, const at::Tensor& xyz,
               const std::optional<at::Tensor>& colors = std::nullopt,
               const std::optional<at::Tensor>& labels = std::nullopt);

}  // namespace offgrid::io
