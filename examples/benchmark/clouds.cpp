#include "benchmark/clouds.h"

#include <map>
#include <numbers>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/ops/points.h"

namespace offgrid::bench {
namespace {

using at::Tensor;

constexpr double kTurn = 2 * std::numbers::pi;

Tensor uniform(at::IntArrayRef sizes, double low, double high) {
  return at::empty(sizes).uniform_(low, high);
}

Tensor torus(int64_t points) {
  const Tensor around = uniform({points}, 0, kTurn);
  const Tensor across = uniform({points}, 0, kTurn);
  const Tensor reach = 0.7 + 0.3 * across.cos();
  return at::stack({reach * around.cos(), reach * around.sin(), 0.3 * across.sin()}, 1) *
         uniform({3}, 0.6, 1);
}

Tensor centres_of(const Tensor& xyz, const Tensor& picks) {
  return xyz.dim() == 2
             ? ops::stack_gather_points(xyz, picks)
             : ops::gather_points(xyz.transpose(1, 2), picks).transpose(1, 2).contiguous();
}

}  // namespace

// Box 0 is the room, and the others stand on its floor.
Tensor room(int64_t points) {
  constexpr int64_t kBoxes = 12;
  const Tensor walls = at::tensor({7.0F, 6.0F, 2.6F}).unsqueeze(0);
  const Tensor sides = at::cat({walls, uniform({kBoxes, 3}, 0.4, 1.4)});
  const Tensor corners =
      at::rand({kBoxes + 1, 3}) * (walls - sides) * at::tensor({1.0F, 1.0F, 0.0F});
  const Tensor box = at::randint(1, kBoxes + 1, {points}, at::kLong) * (at::rand({points}) >= 0.7);
  const Tensor place = at::rand({points, 3})
                           .scatter_(1, at::randint(3, {points, 1}, at::kLong),
                                     at::randint(2, {points, 1}, at::kFloat));
  return corners.index({box}) + place * sides.index({box}) + 0.005 * at::randn({points, 3});
}

// Rays stop at the ground, or at the wall of their sector.
Tensor scan(int64_t azimuths) {
  constexpr int64_t kSectors = 120;
  const Tensor slope = (at::linspace(-24.8, 2, 64) * (kTurn / 360)).tan().unsqueeze(1);
  const Tensor step = at::arange(azimuths, at::kLong);
  const Tensor angle = step * (kTurn / static_cast<double>(azimuths));
  const Tensor wall = uniform({kSectors}, 5, 70).index({(step * kSectors).floor_divide(azimuths)});
  const Tensor range = at::minimum(wall, 1.73 / (-slope).clamp_min(1e-9));
  const Tensor points =
      at::stack({range * angle.cos(), range * angle.sin(), range * slope}, 2).flatten(0, 1);
  return (points + 0.02 * at::randn_like(points)).index({at::randperm(points.size(0), at::kLong)});
}

CloudWorkload cloud_workload(const std::string& name, const Setting& setting) {
  const std::map<std::string, CloudWorkload> workloads{
      {"object", {name, 32, 512, 0.2, 32, {0, 64, 64, 128}}},
      {"object2", {name, 32, 128, 0.4, 64, {128, 128, 128, 256}}},
      {"width256", {name, 32, 256, 0.2, 32, {64, 128, 256}}},
      {"width264", {name, 32, 256, 0.2, 32, {64, 128, 264}}},
      {"width512", {name, 32, 256, 0.2, 32, {256, 512, 512}}},
      {"width1024", {name, 32, 256, 0.2, 32, {512, 1024}}},
      {"indoor", {name, 8, 2048, 0.2, 64, {1, 64, 64, 128}}},
      {"lidar", {name, 4, 4096, 0.8, 32, {32, 32, 32}}}};
  CloudWorkload workload = workloads.at(name);
  int64_t& count = name == "indoor" || name == "lidar" ? workload.centres : workload.clouds;
  count = setting.scaled(count);
  workload.centres = setting.off(workload.centres);
  workload.slots = setting.off(workload.slots);
  for (int64_t& width : workload.mlp) {
    width = setting.off(width);
  }
  return workload;
}

Scene::Scene(CloudWorkload workload_, const Setting& setting_)
    : workload(std::move(workload_)), setting(setting_) {
  const at::Device device = setting.device;
  const bool is_lidar = workload.name == "lidar";
  std::vector<Tensor> clouds;
  for (int64_t cloud = 0; cloud < workload.clouds; ++cloud) {
    if (is_lidar) {
      clouds.push_back(
          scan(setting.scaled(setting.is_odd ? 451 + 950 * cloud : 1800 + 50 * cloud)));
    } else {
      clouds.push_back(workload.name == "indoor" ? room(setting.off(setting.scaled(40'000)))
                                                 : torus(setting.off(1024)));
    }
    sizes.push_back(clouds.back().size(0));
  }
  xyz = (is_lidar ? at::cat(clouds) : at::stack(clouds)).to(device);
  if (is_lidar) {
    xyz_cnt = at::tensor(sizes).to(device, at::kInt);
    new_cnt = at::full_like(xyz_cnt, workload.centres);
  }
  if (workload.name == "object2") {
    xyz =
        centres_of(xyz, ops::farthest_point_sample(xyz, cloud_workload("object", setting).centres));
  }
  centres = centres_of(xyz, sample());
}

std::vector<Tensor> Scene::split(const Tensor& values) const {
  if (!is_stack()) {
    return values.unbind();
  }
  return values.size(0) == xyz.size(0) ? values.split_with_sizes(sizes)
                                       : values.split(workload.centres);
}

Tensor Scene::join(std::vector<Tensor> parts, const Tensor& counted) const {
  if (is_stack() && counted.defined()) {
    int64_t first = 0;
    auto part = parts.begin();
    for (const Tensor& cloud : split(counted)) {
      (part++)->add_(std::exchange(first, first + cloud.size(0)));
    }
  }
  return is_stack() ? at::cat(parts) : at::stack(parts);
}

Tensor Scene::features(const Tensor& points, int64_t channels) const {
  return is_stack() ? at::randn({points.size(0), channels}, points.options())
                    : at::randn({points.size(0), channels, points.size(1)}, points.options());
}

Tensor Scene::sample() const {
  return is_stack() ? ops::stack_farthest_point_sample(xyz, xyz_cnt, workload.centres)
                    : ops::farthest_point_sample(xyz, workload.centres);
}

}  // namespace offgrid::bench
