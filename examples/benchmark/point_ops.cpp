// The rows for sampling, searching, grouping and interpolation.
#include <map>
#include <span>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "offgrid/ops/points.h"

#include "benchmark/clouds.h"
#include "benchmark/rows.h"
#include "benchmark/scans.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

// One cloud's indices, from its points and its centres.
using Search = std::function<Tensor(const Tensor& xyz, const Tensor& centres)>;

struct SearchRow {
  Computation ours;
  Tensor xyz;
  Tensor centres;
  bool counts_from_stack;
  int64_t slots;
  std::function<void(std::span<const float>, std::span<const float>, std::span<int>)> scan;
  Search libtorch;
};

// libtorch's distances round differently, so the scan checks us. On the CPU it is the rival too.
Contest search_contest(const Scene& scene, const SearchRow& row) {
  const Tensor result = row.ours({});
  const Tensor counted = row.counts_from_stack ? row.xyz : Tensor();
  const Computation scan = [=](const Inputs&) {
    const Inputs clouds = scene.split(row.xyz.cpu());
    const Inputs centres = scene.split(row.centres.cpu());
    Inputs parts(clouds.size());
    at::parallel_for(0, std::ssize(clouds), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        parts[i] = at::empty({centres[i].size(0), row.slots}, at::kInt);
        row.scan(span_of<const float>(clouds[i]), span_of<const float>(centres[i]),
                 span_of<int>(parts[i]));
      }
    });
    return scene.join(parts, counted).view_as(result).to(result.device());
  };
  const Computation libtorch = [=](const Inputs&) {
    Inputs parts;
    const Inputs centres = scene.split(row.centres);
    for (const Tensor& cloud : scene.split(row.xyz)) {
      parts.push_back(row.libtorch(cloud, centres[parts.size()]));
    }
    return scene.join(parts, counted);
  };
  return {
      .ours = row.ours,
      .rivals = {result.is_cpu() && scene.workload.has_scan_rival ? Rival{"SIMD scan", scan}
                                                                  : Rival{"cdist, topk", libtorch}},
      .reference = scan,
      .forward_bytes = bytes_of({row.xyz, row.centres, result})};
}

// All clouds at once, cut to the shortest.
Tensor sample_in_libtorch(const Scene& scene) {
  Inputs clouds = scene.split(scene.xyz);
  for (Tensor& cloud : clouds) {
    cloud = cloud.slice(0, 0, scene.sizes.front());
  }
  const Tensor xyz = at::stack(clouds);
  Tensor nearest = at::full({xyz.size(0), xyz.size(1), 1}, INFINITY, xyz.options());
  Inputs picks{at::zeros({xyz.size(0), 1, 1}, xyz.options().dtype(at::kLong))};
  while (std::ssize(picks) < scene.workload.centres) {
    nearest.clamp_max_(
        (xyz - xyz.take_along_dim(picks.back(), 1)).square_().sum(2, /*keepdim=*/true));
    picks.push_back(nearest.argmax(1, /*keepdim=*/true));
  }
  return at::cat(picks, 1);
}

Contest sampling(const Scene& scene) {
  Contest contest = search_contest(
      scene, {.ours = [=](const Inputs&) { return scene.sample(); },
              .xyz = scene.xyz,
              .centres = scene.centres,
              .counts_from_stack = true,
              .slots = 1,
              .scan = [](auto xyz, auto /*centres*/, auto picks) { scan_farthest(xyz, picks); }});
  if (scene.xyz.is_cuda() || !scene.workload.has_scan_rival) {
    contest.rivals = {{"argmax loop", [=](const Inputs&) { return sample_in_libtorch(scene); }}};
  }
  return contest;
}

Tensor balls_of(const Scene& scene) {
  const CloudWorkload& w = scene.workload;
  return scene.is_stack() ? ops::stack_ball_query(w.radius, w.slots, scene.xyz, scene.xyz_cnt,
                                                  scene.centres, scene.new_cnt)
                                .idx
                          : ops::ball_query(w.radius, w.slots, scene.xyz, scene.centres).idx;
}

Contest ball_query(const Scene& scene) {
  const double radius = scene.workload.radius;
  const int64_t slots = scene.workload.slots;
  const Search first_hits = [=](const Tensor& xyz, const Tensor& centres) {
    const Tensor numbers = at::arange(xyz.size(0), xyz.options().dtype(at::kInt));
    const Tensor hits =
        std::get<0>(at::where(at::cdist(centres, xyz) < radius, numbers, xyz.size(0))
                        .topk(slots, 1, /*largest=*/false));
    return at::where(hits < xyz.size(0), hits, hits.slice(1, 0, 1));
  };
  return search_contest(
      scene, {.ours = [=](const Inputs&) { return balls_of(scene); },
              .xyz = scene.xyz,
              .centres = scene.centres,
              .counts_from_stack = false,
              .slots = slots,
              .scan = [=](auto xyz, auto centres,
                          auto out) { scan_balls(xyz, centres, static_cast<float>(radius), out); },
              .libtorch = first_hits});
}

Contest nearest(const Scene& scene, const Computation& ours, const Tensor& xyz,
                const Tensor& centres, int64_t k) {
  return search_contest(
      scene, {.ours = ours,
              .xyz = xyz,
              .centres = centres,
              .counts_from_stack = true,
              .slots = k,
              .scan = scan_nearest,
              .libtorch = [k](const Tensor& cloud, const Tensor& queries) {
                return std::get<1>(at::cdist(queries, cloud).topk(k, 1, /*largest=*/false));
              }});
}

Contest knn16(const Scene& s) {
  const int64_t k = s.setting.off(s.workload.nearest);
  const Computation ours = [=](const Inputs&) {
    return std::get<1>(s.is_stack() ? ops::stack_knn(k, s.xyz, s.xyz_cnt, s.centres, s.new_cnt)
                                    : ops::knn(k, s.xyz, s.centres));
  };
  return nearest(s, ours, s.xyz, s.centres, k);
}

std::tuple<Tensor, Tensor> three_nearest(const Scene& s) {
  return s.is_stack() ? ops::stack_three_nn(s.xyz, s.xyz_cnt, s.centres, s.new_cnt)
                      : ops::three_nn(s.xyz, s.centres);
}

Contest three_nn(const Scene& s) {
  return nearest(
      s, [=](const Inputs&) { return std::get<1>(three_nearest(s)); }, s.centres, s.xyz, 3);
}

// [B, C, N] by [B, ..] as [B, C, ..].
Tensor gather_channels(const Tensor& features, const Tensor& index) {
  return features.gather(2, index.flatten(1).unsqueeze(1).expand({-1, features.size(1), -1}))
      .unflatten(2, index.sizes().slice(1));
}

Contest grouping(const Scene& s) {
  const Tensor idx = balls_of(s);
  const Tensor rows = s.join(s.split(idx.to(at::kLong)), s.xyz);
  const Tensor features = s.features(s.xyz, s.setting.off(s.workload.grouped_channels));
  const Computation ours = [=](const Inputs& x) {
    return s.is_stack() ? ops::stack_group_points(x[0], s.xyz_cnt, idx, s.new_cnt)
                        : ops::group_points(x[0], idx);
  };
  const Computation libtorch = [=](const Inputs& x) {
    return s.is_stack() ? x[0].index_select(0, rows.flatten())
                              .unflatten(0, rows.sizes())
                              .transpose(1, 2)
                              .contiguous()
                        : gather_channels(x[0], rows);
  };
  // The forward pass need not read every point, but the backward pass writes them all.
  const double forward = bytes_of({ours({features}), idx});
  return {.inputs = {features},
          .ours = ours,
          .rivals = {{s.is_stack() ? "index_select" : "gather", libtorch}},
          .forward_bytes = forward,
          .train_bytes = 2 * forward + bytes_of({features})};
}

Contest interpolation(const Scene& s) {
  const auto [distance, idx] = three_nearest(s);
  const Tensor closeness = 1 / (distance + 1e-8);
  const Tensor weight = closeness / closeness.sum(-1, /*keepdim=*/true);
  const Tensor rows = idx.to(at::kLong);
  const Tensor features = s.features(s.centres, s.setting.off(s.workload.interpolated_channels));
  const Computation ours = [=](const Inputs& x) {
    return s.is_stack() ? ops::stack_three_interpolate(x[0], idx, weight)
                        : ops::three_interpolate(x[0], idx, weight);
  };
  const Computation libtorch = [=](const Inputs& x) {
    return s.is_stack() ? std::get<0>(at::embedding_bag(
                              x[0], rows.flatten(), at::arange(0, rows.numel(), 3, rows.options()),
                              false, 0, false, weight.flatten()))
                        : (gather_channels(x[0], rows) * weight.unsqueeze(1)).sum(3);
  };
  const double forward = bytes_of({ours({features}), features, idx, weight});
  return {.inputs = {features},
          .ours = ours,
          .rivals = {{s.is_stack() ? "embedding_bag" : "gather", libtorch}},
          .forward_bytes = forward,
          .train_bytes = 2 * forward};
}

}  // namespace

std::vector<Row> point_op_rows() {
  std::vector<Row> rows;
  const auto add = [&](const char* op, Contest (*prepare)(const Scene&), bool with_object) {
    for (const std::string name : {"object", "indoor", "lidar"}) {
      if (with_object || name != "object") {
        rows.push_back({"points", name, op, "fp32", [=](const Setting& setting) {
                          return prepare(Scene(cloud_workload(name, setting), setting));
                        }});
      }
    }
  };
  add("fps", sampling, true);
  add("ball_query", ball_query, true);
  add("knn16", knn16, false);
  add("three_nn", three_nn, false);
  add("group_points_c64", grouping, true);
  add("three_interpolate", interpolation, false);
  return rows;
}

Contest draw_points(Dice& dice) {
  const std::map<std::string, Contest (*)(const Scene&)> contests{
      {"fps", sampling},      {"ball_query", ball_query}, {"knn", knn16},
      {"three_nn", three_nn}, {"group_points", grouping}, {"three_interpolate", interpolation}};
  const std::string op = dice.op({"fps", "ball_query", "knn", "three_nn", "group_points",
                                  "group_points", "three_interpolate", "three_interpolate"});
  // The sizes at a scale of 1, of rooms in a batch and of scans in a stack.
  const auto name = dice.named<std::string>("", {"indoor", "lidar"});
  const double full_size = name == "indoor" ? 40'000 : 115'200;
  const int64_t points = dice.size("n", 512, dice.most(50'000));
  CloudWorkload workload{
      .name = name,
      .clouds = dice.count("b", 1, std::min<int64_t>(dice.most(200'000) / points, 32)),
      .centres = dice.count("m", 16, std::min<int64_t>(points / 4, op == "fps" ? 256 : 2048)),
      .radius = name == "indoor" ? 0.3 : 1.5,
      .slots = dice.width("k", 4, 64),
      .has_scan_rival = false};
  workload.nearest = workload.slots;
  if (op == "group_points" || op == "three_interpolate") {
    workload.grouped_channels = workload.interpolated_channels = dice.width("c", 1, 256);
  }
  return contests.at(op)(Scene(workload, {dice.device, static_cast<double>(points) / full_size}));
}

}  // namespace offgrid::bench
