// The rows for PointNet++'s layers. Their rival is the same module run unfused, through libtorch's
// convolution and BatchNorm, but with our searches and grouping, which libtorch lacks.
#include <ATen/ATen.h>
#include <torch/utils.h>

#include "offgrid/nn/pointnet2.h"
#include "offgrid/nn/pointnext.h"
#include "offgrid/ops/points.h"

#include "benchmark/clouds.h"
#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

// On [B, C, H, W].
Tensor unfused_mlp(nn::SharedMlp mlp, Tensor x) {
  for (size_t i = 0; i < mlp->convolutions.size(); ++i) {
    x = mlp->norms[i](mlp->convolutions[i](x)).relu_();
  }
  return x;
}

Tensor pool_slots(const Tensor& x) { return at::max_pool2d(x, {1, x.size(3)}).squeeze(3); }

std::tuple<Tensor, Tensor> unfused_layer(nn::SetAbstraction layer, const Tensor& xyz,
                                         const Tensor& features) {
  if (layer->options.group_all()) {
    return {Tensor(), pool_slots(unfused_mlp(layer->mlps[0], nn::GroupAll()(xyz, features)))};
  }
  const Tensor centres = ops::gather_points(xyz.transpose(1, 2), ops::farthest_point_sample(
                                                                     xyz, layer->options.npoint()))
                             .transpose(1, 2);
  return {centres,
          pool_slots(unfused_mlp(layer->mlps[0], layer->groupers[0](xyz, centres, features)))};
}

Tensor unfused_stack_layer(nn::SetAbstraction layer, const Scene& s, const Tensor& features) {
  const Tensor centres = ops::stack_gather_points(s.xyz, s.sample());
  const Tensor grouped = std::get<0>(
      layer->groupers[0]->forward_stacked(s.xyz, s.xyz_cnt, centres, s.new_cnt, features));
  return pool_slots(unfused_mlp(layer->mlps[0], grouped.transpose(0, 1).unsqueeze(0)))
      .squeeze(0)
      .t();
}

Contest set_abstraction(const Scene& s, bool trains) {
  const CloudWorkload& w = s.workload;
  const nn::SetAbstraction layer(
      nn::SetAbstractionOptions(w.centres, {{w.radius, w.slots, w.mlp}}).he_init(s.is_stack()));
  layer.ptr()->to(s.xyz.device());
  layer.ptr()->train(trains);
  const Tensor given = w.mlp.front() > 0 ? s.features(s.xyz, w.mlp.front()) : Tensor();
  const auto computation = [=](bool is_fused) -> Computation {
    return [=](const Inputs& x) {
      const at::AutoGradMode mode(trains);
      const Tensor features = x.empty() ? given : x[0];
      if (!is_fused) {
        return s.is_stack() ? unfused_stack_layer(layer, s, features)
                            : std::get<1>(unfused_layer(layer, s.xyz, features));
      }
      return std::get<1>(s.is_stack()
                             ? layer.ptr()->forward_stacked(s.xyz, s.xyz_cnt, {}, {}, features)
                             : layer.ptr()->forward(s.xyz, features));
    };
  };
  return {.inputs = trains && given.defined() ? Inputs{given} : Inputs{},
          .parameters = trains ? layer->parameters() : Inputs{},
          .ours = computation(true),
          .rivals = {{"unfused layer", computation(false)}}};
}

// A stage of PointNeXt-S, from 1 to 4, on the 32 rooms of 24,000 points that it trains on.
Contest pointnext_stage(int stage, const Setting& setting) {
  const int64_t width = setting.off(int64_t{32} << stage);
  const nn::PointNextSetAbstraction layer(
      nn::PointNextSetAbstractionOptions(width / 2, width, 0.05 * (1 << stage))
          .layers(2)
          .use_res(true));
  layer.ptr()->to(setting.device);
  Inputs rooms(setting.scaled(setting.device.is_cpu() ? 1 : 32));
  std::ranges::generate(rooms, [] { return room(24'000); });
  const auto sampled = [](const Tensor& points, const Tensor& picks) {
    return ops::gather_points(points.transpose(1, 2), picks).transpose(1, 2).contiguous();
  };
  Tensor xyz = at::stack(rooms).to(setting.device);
  xyz = sampled(xyz, ops::farthest_point_sample(xyz, 24'000 >> 2 * (stage - 1)));
  const Computation unfused = [=](const Inputs& x) {
    const Tensor picks = ops::farthest_point_sample(xyz, xyz.size(1) / 4);
    nn::QueryAndGroup group(
        nn::QueryAndGroupOptions(layer->options.radius(), 32).normalize_xyz(true));
    nn::SharedMlp last = layer->convs[1];
    const Tensor hidden = unfused_mlp(layer->convs[0], group(xyz, sampled(xyz, picks), x[0]));
    const torch::nn::Conv2d& skip = layer->skipconv->convolutions[0];
    return (pool_slots(last->norms[0](last->convolutions[0](hidden))) +
            at::conv1d(ops::gather_points(x[0], picks), skip->weight, skip->bias))
        .relu_();
  };
  return {.inputs = {at::randn({xyz.size(0), width / 2, xyz.size(1)}, setting.device)},
          .parameters = layer->parameters(),
          .ours = [=](const Inputs& x) { return std::get<1>(layer.ptr()->forward(xyz, x[0])); },
          .rivals = {{"unfused layer", unfused}}};
}

Contest feature_propagation(const Scene& s) {
  const int64_t width = s.setting.off(128);
  const nn::FeaturePropagation layer(nn::SharedMlpOptions({width, width, width}));
  layer.ptr()->to(s.xyz.device());
  const Computation ours = [=](const Inputs& x) {
    return s.is_stack()
               ? layer.ptr()->forward_stacked(s.xyz, s.xyz_cnt, s.centres, s.new_cnt, {}, x[0])
               : layer.ptr()->forward(s.xyz, s.centres, {}, x[0]);
  };
  const Computation unfused = [=](const Inputs& x) {
    const auto [distance, idx] = s.is_stack()
                                     ? ops::stack_three_nn(s.xyz, s.xyz_cnt, s.centres, s.new_cnt)
                                     : ops::three_nn(s.xyz, s.centres);
    const Tensor closeness = 1 / (distance + 1e-8);
    const Tensor weight = closeness / closeness.sum(-1, /*keepdim=*/true);
    if (!s.is_stack()) {
      return unfused_mlp(layer->mlp, ops::three_interpolate(x[0], idx, weight).unsqueeze(3))
          .squeeze(3);
    }
    const Tensor rows = ops::stack_three_interpolate(x[0], idx, weight);
    return unfused_mlp(layer->mlp, rows.t().unsqueeze(0).unsqueeze(3)).squeeze(3).squeeze(0).t();
  };
  return {.inputs = {s.features(s.centres, width)},
          .parameters = layer->parameters(),
          .ours = ours,
          .rivals = {{"unfused layer", unfused}}};
}

Contest classifier(const Scene& s) {
  const auto network = nn::PointNet2Classifier(40).ptr();
  network->to(s.xyz.device());
  const Computation unfused = [=](const Inputs&) {
    Tensor xyz = s.xyz;
    Tensor features;
    for (size_t i = 0; i < network->levels.size(); ++i) {
      std::tie(xyz, features) = unfused_layer(network->levels[i], xyz, features);
    }
    return network->head->forward(features.squeeze(2));
  };
  return {.parameters = network->parameters(),
          .ours = [=](const Inputs&) { return network->forward(s.xyz); },
          .rivals = {{"unfused network", unfused}}};
}

}  // namespace

std::vector<Row> point_layer_rows() {
  std::vector<Row> rows;
  const auto add = [&](const char* op, const std::vector<std::string>& names,
                       Contest (*prepare)(const Scene&)) {
    for (const std::string& name : names) {
      rows.push_back({"points", name, op, "tf32", [=](const Setting& setting) {
                        CloudWorkload workload = cloud_workload(name, setting);
                        if (setting.device.is_cpu()) {
                          workload.clouds = (workload.clouds + 3) / 4;
                        }
                        return prepare(Scene(workload, setting));
                      }});
    }
  };
  add("set_abstraction_train",
      {"object", "object2", "indoor", "lidar", "width256", "width264", "width512", "width1024"},
      [](const Scene& s) { return set_abstraction(s, true); });
  add("set_abstraction_eval", {"object", "indoor", "lidar"},
      [](const Scene& s) { return set_abstraction(s, false); });
  add("feature_propagation_train", {"indoor", "lidar"}, feature_propagation);
  add("classifier_train", {"object"}, classifier);
  for (int stage = 1; stage <= 4; ++stage) {
    rows.push_back({"points", c10::str("pointnext_s", stage), "set_abstraction_train", "tf32",
                    [=](const Setting& setting) { return pointnext_stage(stage, setting); }});
  }
  return rows;
}

}  // namespace offgrid::bench
