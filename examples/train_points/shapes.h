// Labelled shapes for classification.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/io/point_cloud.h"

#include "common/fingerprint.h"

namespace offgrid::examples {

struct Shapes {
  at::Tensor xyz;     // [shapes, points, 3] float32, each in the unit ball
  at::Tensor labels;  // [shapes] int64
};

struct ShapeSet {
  std::string name;
  std::vector<std::string> classes;
  Shapes train;
  Shapes test;
  Fingerprint fingerprint;  // of the files
};

// Whether these are "0", "1" and so on, as for arrays without classes.txt.
bool are_unnamed(const std::vector<std::string>& classes);

// `count` shapes to train on, and half as many to test. Here and below, 0 `points` mean the usual.
ShapeSet generate_shapes(int64_t count, int64_t points);

// A folder of {train,test}_{points,labels}.npy with an optional classes.txt, whose usual number of
// points is that of the training array; or of CLASS/{train,test}/*.off.
ShapeSet read_shapes(const std::filesystem::path& folder, int64_t points);

// The finite points, of which `file` must have some.
at::Tensor finite_points(const at::Tensor& xyz, const std::string& file);

// Up to `points` points of a mesh's surface or of a cloud, in the unit ball.
at::Tensor shape_of(const io::PointCloud& cloud, const std::string& file, int64_t points);

}  // namespace offgrid::examples
