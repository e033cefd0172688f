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
  at::Tensor faces;                          ///< [F, 3] int64. A polygon becomes a fan of triangles
};

/// The extension, in any case, chooses the format:
///
///   .ply              ASCII, or binary of either byte order
///   .off              text
///   .bin              KITTI: float32 x, y, z and reflectance
///   .npy              [N, 3 or more]
///   .xyz .csv .txt .tsv   a point on each line; a header that names x, y and z picks those columns
///
/// `dtype` is float32 or float64. Map coordinates need float64 to keep their millimetres.
PointCloud read_point_cloud(const std::filesystem::path& path, at::ScalarType dtype = at::kFloat);

/// `count` points drawn uniformly by area from the faces: [count, 3].
at::Tensor sample_surface(const PointCloud& mesh, int64_t count,
                          const std::optional<at::Generator>& generator = std::nullopt);

/// Writes binary PLY. `xyz` is [N, 3], and is written as float64 if it is that, else as float32.
/// `colors` is [N, 3] uint8. A failure leaves an earlier file at `path` whole.
void write_ply(const std::filesystem::path& path, const at::Tensor& xyz,
               const std::optional<at::Tensor>& colors = std::nullopt);

}  // namespace offgrid::io
