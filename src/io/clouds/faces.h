// A mesh's polygons and triangle strips, as triangles.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace offgrid::io {

class Faces {
 public:
  // Both return what is wrong with the corners, or "". In strips, -1 ends one and starts the next.
  std::string add_polygon(std::span<const double> corners, int64_t points);
  std::string add_strips(std::span<const double> corners, int64_t points);

  [[nodiscard]] bool has_polygons() const { return !fans_.empty(); }

  // A fan may reach outside a concave polygon, which is then cut again. `xyz` is [points, 3].
  void recut_concave(const std::string& file, std::span<const double> xyz);

  // [triangles, 3]
  [[nodiscard]] const std::vector<int64_t>& triangles() const { return triangles_; }

 private:
  struct Fan {
    size_t start;  // in triangles_
    size_t corners;
  };

  std::vector<int64_t> triangles_;
  std::vector<Fan> fans_;  // of more than three corners
};

}  // namespace offgrid::io
