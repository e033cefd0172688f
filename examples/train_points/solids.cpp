#include "train_points/solids.h"

#include <array>
#include <numbers>

#include <ATen/ATen.h>

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr double kTurn = 2 * std::numbers::pi;

Tensor uniform(at::IntArrayRef sizes, double low, double high) {
  return at::empty(sizes).uniform_(low, high);
}
double uniform(double low, double high) { return uniform({1}, low, high).item<double>(); }

Tensor triple(double x, double y, double z) { return at::tensor({x, y, z}).to(at::kFloat); }

// Spins an outline around the z axis.
Tensor revolved(const Tensor& radius, const Tensor& height) {
  const Tensor angle = kTurn * at::rand_like(radius);
  return at::stack({radius * angle.cos(), radius * angle.sin(), height}, 1);
}

Tensor ball(int64_t points) {
  const Tensor height = uniform({points}, -1, 1);
  return revolved((1 - height.square()).sqrt(), height);
}

Tensor box(int64_t points) {
  return uniform({points, 3}, -1, 1)
      .scatter_(1, at::randint(3, {points, 1}, at::kLong),
                at::randint(2, {points, 1}, at::kFloat) * 2 - 1);
}

Tensor cylinder(int64_t points) {
  const Tensor height = uniform({points}, -1.5, 1.5);
  return revolved(at::where(height.abs() > 1, at::rand({points}).sqrt(), 1), height.clamp(-1, 1));
}

Tensor cone(int64_t points) {
  const Tensor radius = at::rand({points}).sqrt();
  return revolved(radius, at::where(at::rand({points}) < 0.3, -1, 1 - 2 * radius));
}

Tensor ring(int64_t points) {
  const Tensor angle = uniform({points}, 0, kTurn);
  const double thickness = uniform(0.2, 0.35);
  return revolved(1 - thickness + thickness * angle.cos(), thickness * angle.sin());
}

Tensor table(int64_t points) {
  const Tensor corners = at::randint(2, {points / 3, 3}, at::kFloat) * 2 - 1;
  const Tensor legs =
      cylinder(points / 3) * triple(0.07, 0.07, 0.7) + corners * triple(0.85, 0.85, 0);
  const Tensor top = box(points - points / 3) * triple(1, 1, 0.04) + triple(0, 0, 0.7);
  return at::cat({top, legs}).index({at::randperm(points, at::kLong)});
}

struct Solid {
  const char* name;
  Tensor (*surface)(int64_t);
};

constexpr auto kSolids = std::to_array<Solid>({{"ball", ball},
                                               {"box", box},
                                               {"cylinder", cylinder},
                                               {"cone", cone},
                                               {"ring", ring},
                                               {"table", table}});

}  // namespace

std::vector<std::string> solid_names() {
  std::vector<std::string> names;
  names.reserve(kSolids.size());
  for (const Solid& solid : kSolids) {
    names.emplace_back(solid.name);
  }
  return names;
}

Tensor generate_solid(int64_t kind, int64_t points) {
  const double angle = uniform(0, kTurn);
  const Tensor turn = at::stack({triple(std::cos(angle), std::sin(angle), 0),
                                 triple(-std::sin(angle), std::cos(angle), 0), triple(0, 0, 1)});
  return (kSolids.at(kind).surface(points) * uniform({3}, 0.7, 1)).mm(turn) +
         0.01 * at::randn({points, 3});
}

std::vector<std::string> room_class_names() {
  std::vector<std::string> names = solid_names();
  names.insert(names.end(), {"floor", "wall"});
  return names;
}

// Two walls, and a solid on most of the floor's squares.
Room generate_room() {
  constexpr double kSquare = 1.2;
  constexpr double kHeight = 1.2;
  constexpr auto kFloor = static_cast<int64_t>(kSolids.size());
  const auto columns = static_cast<int>(uniform(2, 4));
  const auto rows = static_cast<int>(uniform(2, 4));
  const double density = uniform(70, 100);
  std::vector<Tensor> parts;
  std::vector<Tensor> labels;
  const auto add = [&](const Tensor& xyz, int64_t label) {
    parts.push_back(xyz);
    labels.push_back(at::full({xyz.size(0)}, label, at::kLong));
  };
  const auto add_plane = [&](const Tensor& sides, int64_t label) {
    const auto points =
        static_cast<int64_t>(density * sides.index({sides > 0}).prod().item<double>());
    add(at::rand({points, 3}) * sides + 0.004 * at::randn({points, 3}), label);
  };
  add_plane(triple(columns * kSquare, rows * kSquare, 0), kFloor);
  add_plane(triple(columns * kSquare, 0, kHeight), kFloor + 1);
  add_plane(triple(0, rows * kSquare, kHeight), kFloor + 1);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      if (uniform(0, 1) < 0.8) {
        const auto kind = at::randint(kFloor, {1}).item<int64_t>();
        const Tensor solid =
            generate_solid(kind, static_cast<int64_t>(4 * density)) * uniform(0.3, 0.42);
        const auto lowest = solid.select(1, 2).min().item<double>();
        add(solid + triple((column + 0.5) * kSquare, (row + 0.5) * kSquare, -lowest), kind);
      }
    }
  }
  const Tensor xyz = at::cat(parts);
  const Tensor order = at::randperm(xyz.size(0), at::kLong);
  return {xyz.index({order}), at::cat(labels).index({order})};
}

}  // namespace offgrid::examples
