#include "io/clouds/faces.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <c10/util/Exception.h>

namespace offgrid::io {
namespace {

// Ear clipping takes time in the square of this.
constexpr size_t kMaxConcaveCorners = 4096;

struct Corner {
  int64_t vertex;
  double u = 0;
  double v = 0;
  bool is_ear = false;
};

std::string check_corner(double corner, int64_t points) {
  return corner >= 0 && corner < static_cast<double>(points) && std::trunc(corner) == corner
             ? ""
             : c10::str("a face names vertex ", corner, ", but the ", points,
                        " vertices count from 0");
}

// Positive for a left turn.
double turn(const Corner& a, const Corner& b, const Corner& c) {
  return (b.u - a.u) * (c.v - a.v) - (b.v - a.v) * (c.u - a.u);
}

// Projects along the largest component of Newell's normal, so that the ring runs anticlockwise.
void flatten(std::vector<Corner>& ring, std::span<const double> xyz) {
  const auto offset = [&](size_t corner, size_t axis) {
    return xyz[3 * ring[corner].vertex + axis % 3] - xyz[3 * ring[0].vertex + axis % 3];
  };
  std::array<double, 3> normal{};
  for (size_t i = 2; i < ring.size(); ++i) {
    for (size_t axis = 0; axis < 3; ++axis) {
      normal[axis] += offset(i - 1, axis + 1) * offset(i, axis + 2) -
                      offset(i - 1, axis + 2) * offset(i, axis + 1);
    }
  }
  const size_t axis =
      std::ranges::max_element(normal, {}, [](double n) { return std::abs(n); }) - normal.begin();
  for (size_t i = 0; i < ring.size(); ++i) {
    ring[i].u = offset(i, axis + 1);
    ring[i].v = normal[axis] < 0 ? -offset(i, axis + 2) : offset(i, axis + 2);
  }
}

bool fan_folds_over(const std::vector<Corner>& ring) {
  for (size_t i = 2; i < ring.size(); ++i) {
    if (turn(ring[0], ring[i - 1], ring[i]) < 0) {
      return true;
    }
  }
  return false;
}

// An ear is a convex corner whose triangle holds no other corner. A corner on a straight line is
// one too: its triangle is empty.
void mark_ear(std::vector<Corner>& ring, size_t i) {
  const Corner& a = ring[(i + ring.size() - 1) % ring.size()];
  Corner& b = ring[i];
  const Corner& c = ring[(i + 1) % ring.size()];
  const auto is_inside = [&](const Corner& p) {
    const auto is_at = [&](const Corner& q) { return p.u == q.u && p.v == q.v; };
    return turn(a, b, p) >= 0 && turn(b, c, p) >= 0 && turn(c, a, p) >= 0 && !is_at(a) &&
           !is_at(b) && !is_at(c);
  };
  const double bend = turn(a, b, c);
  b.is_ear = bend == 0 || (bend > 0 && std::ranges::none_of(ring, is_inside));
}

void clip_ears(std::vector<Corner>& ring, std::vector<int64_t>::iterator triangles) {
  for (size_t i = 0; i < ring.size(); ++i) {
    mark_ear(ring, i);
  }
  while (ring.size() >= 3) {
    // A ring that crosses itself may have no ear, and then loses its first corner.
    const size_t ear =
        (std::ranges::find(ring, true, &Corner::is_ear) - ring.begin()) % ring.size();
    for (size_t step = 0; step < 3; ++step) {
      *triangles++ = ring[(ear + ring.size() - 1 + step) % ring.size()].vertex;
    }
    ring.erase(ring.begin() + static_cast<int64_t>(ear));
    mark_ear(ring, ear % ring.size());
    mark_ear(ring, (ear + ring.size() - 1) % ring.size());
  }
}

}  // namespace

std::string Faces::add_polygon(std::span<const double> corners, int64_t points) {
  for (const double corner : corners) {
    if (std::string problem = check_corner(corner, points); !problem.empty()) {
      return problem;
    }
  }
  if (corners.size() > 3) {
    fans_.push_back({triangles_.size(), corners.size()});
  }
  for (size_t i = 2; i < corners.size(); ++i) {
    for (const double corner : {corners[0], corners[i - 1], corners[i]}) {
      triangles_.push_back(static_cast<int64_t>(corner));
    }
  }
  return "";
}

std::string Faces::add_strips(std::span<const double> corners, int64_t points) {
  size_t length = 0;
  for (size_t i = 0; i < corners.size(); ++i) {
    if (corners[i] == -1) {
      length = 0;
      continue;
    }
    if (std::string problem = check_corner(corners[i], points); !problem.empty()) {
      return problem;
    }
    if (++length < 3) {
      continue;
    }
    // Every other triangle is turned over, so that all face one way.
    const auto a = static_cast<int64_t>(corners[length % 2 == 1 ? i - 2 : i - 1]);
    const auto b = static_cast<int64_t>(corners[length % 2 == 1 ? i - 1 : i - 2]);
    const auto c = static_cast<int64_t>(corners[i]);
    if (a != b && b != c && c != a) {  // a repeated vertex only joins two strips
      triangles_.insert(triangles_.end(), {a, b, c});
    }
  }
  return "";
}

void Faces::recut_concave(const std::string& file, std::span<const double> xyz) {
  std::vector<Corner> ring;
  for (const auto [start, corners] : fans_) {
    ring.assign({{triangles_[start]}, {triangles_[start + 1]}});
    for (size_t i = 0; i + 2 < corners; ++i) {
      ring.push_back({triangles_[start + 3 * i + 2]});
    }
    flatten(ring, xyz);
    if (fan_folds_over(ring)) {
      TORCH_CHECK(corners <= kMaxConcaveCorners, file, ": has a concave face of ", corners,
                  " corners, and the limit is ", kMaxConcaveCorners, "; save it as triangles");
      clip_ears(ring, triangles_.begin() + static_cast<int64_t>(start));
    }
  }
  fans_.clear();
}

}  // namespace offgrid::io
