// From the point family's reference files to calls.
#include "offgrid/offgrid.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;

bool is_stack(const Case& c) { return c.arg<std::string>("layout") == "stack"; }
Tensor maybe(Case& c, const std::string& name) { return c.optional_input(name).value_or(Tensor()); }

// The searched cloud and the centres.
struct Pair {
  explicit Pair(Case& c)
      : xyz(maybe(c, "xyz")),
        xyz_cnt(maybe(c, "xyz_cnt")),
        new_xyz(maybe(c, "new_xyz")),
        new_cnt(maybe(c, "new_cnt")) {}

  Tensor xyz;
  Tensor xyz_cnt;
  Tensor new_xyz;
  Tensor new_cnt;
};

Outputs fps(Case& c) {
  return {{"idx", is_stack(c)
                      ? ops::stack_farthest_point_sample(c.input("xyz"), c.input("xyz_cnt"),
                                                         c.arg<std::vector<int64_t>>("npoint"))
                      : ops::farthest_point_sample(c.input("xyz"), c.arg<int64_t>("npoint"))}};
}

Outputs ball_query(Case& c) {
  const Pair p(c);
  const auto radius = c.arg<double>("radius");
  const auto nsample = c.arg<int64_t>("nsample");
  const ops::Balls balls =
      is_stack(c) ? ops::stack_ball_query(radius, nsample, p.xyz, p.xyz_cnt, p.new_xyz, p.new_cnt)
                  : ops::ball_query(radius, nsample, p.xyz, p.new_xyz);
  return {{"idx", balls.idx}, {"empty", balls.empty}};
}

Outputs knn(Case& c) {
  const Pair p(c);
  const auto k = c.arg<int64_t>("k");
  const auto [dist2, idx] = is_stack(c) ? ops::stack_knn(k, p.xyz, p.xyz_cnt, p.new_xyz, p.new_cnt)
                                        : ops::knn(k, p.xyz, p.new_xyz);
  return {{"dist2", dist2}, {"idx", idx}};
}

Outputs three_nn(Case& c) {
  const Pair p(c);
  const auto [dist, idx] = is_stack(c) ? ops::stack_three_nn(p.new_xyz, p.new_cnt, p.xyz, p.xyz_cnt)
                                       : ops::three_nn(p.new_xyz, p.xyz);
  return {{"dist", dist}, {"idx", idx}};
}

Outputs gather_points(Case& c) {
  return {{"y", (is_stack(c) ? ops::stack_gather_points : ops::gather_points)(c.input("features"),
                                                                              c.input("idx"))}};
}

Outputs group_points(Case& c) {
  return {{"y", is_stack(c) ? ops::stack_group_points(c.input("features"), c.input("xyz_cnt"),
                                                      c.input("idx"), c.input("new_cnt"))
                            : ops::group_points(c.input("features"), c.input("idx"))}};
}

Outputs three_interpolate(Case& c) {
  const auto op = is_stack(c) ? ops::stack_three_interpolate : ops::three_interpolate;
  return {{"y", op(c.input("features"), c.input("idx"), c.input("weight"))}};
}

Outputs query_and_group(Case& c) {
  const Pair p(c);
  nn::QueryAndGroup group(
      nn::QueryAndGroupOptions(c.arg<double>("radius"), c.arg<int64_t>("nsample"))
          .use_xyz(c.arg<bool>("use_xyz")));
  const Tensor features = maybe(c, "features");
  return {{"y", is_stack(c) ? std::get<0>(group->forward_stacked(p.xyz, p.xyz_cnt, p.new_xyz,
                                                                 p.new_cnt, features))
                            : group(p.xyz, p.new_xyz, features)}};
}

Outputs group_all(Case& c) {
  return {{"y", nn::GroupAll(c.arg<bool>("use_xyz"))(c.input("xyz"), maybe(c, "features"))}};
}

void load(Case& c, torch::nn::Module& module) {
  c.load(module);
  module.train(c.arg<bool>("training"));
}

Outputs with_buffers(const torch::nn::Module& module, Outputs outputs) {
  for (const auto& item : module.named_buffers()) {
    outputs[item.key()] = item.value();
  }
  return outputs;
}

Outputs set_abstraction(Case& c) {
  const auto radii = c.arg<nlohmann::json>("radii");
  const auto mlps = c.arg<std::vector<std::vector<int64_t>>>("mlps");
  const bool is_global = radii.front().is_null();
  std::vector<nn::SetAbstractionOptions::Scale> scales;
  scales.reserve(mlps.size());
  for (size_t i = 0; i < mlps.size(); ++i) {
    scales.push_back({is_global ? 0 : radii[i].get<double>(),
                      is_global ? 0 : c.arg<std::vector<int64_t>>("nsamples")[i], mlps[i]});
  }
  nn::SetAbstraction layer(
      nn::SetAbstractionOptions(c.optional_arg<int64_t>("npoint").value_or(0), scales)
          .group_all(is_global)
          .use_xyz(c.arg<bool>("use_xyz"))
          .pool(c.arg<std::string>("pool") == "max_pool" ? ops::SlotPool::kMax
                                                         : ops::SlotPool::kMean));
  load(c, *layer);
  const Pair p(c);
  const Tensor features = maybe(c, "features");
  const auto [centres, y] =
      is_stack(c) ? layer->forward_stacked(p.xyz, p.xyz_cnt, p.new_xyz, p.new_cnt, features)
                  : layer(p.xyz, features, p.new_xyz);
  return with_buffers(*layer, {{"y", y}, {"new_xyz", centres}});
}

Outputs feature_propagation(Case& c) {
  nn::FeaturePropagation layer(nn::SharedMlpOptions(c.arg<std::vector<int64_t>>("mlp")));
  load(c, *layer);
  const Pair p(c);
  const Tensor skip = maybe(c, "skip");
  const Tensor features = c.input("features");
  return with_buffers(
      *layer, {{"y", is_stack(c) ? layer->forward_stacked(p.new_xyz, p.new_cnt, p.xyz, p.xyz_cnt,
                                                          skip, features)
                                 : layer(p.new_xyz, p.xyz, skip, features)}});
}

}  // namespace

ReferenceFamily points_reference() {
  return {.main_output = "y",
          .ops = {{"fps", fps},
                  {"ball_query", ball_query},
                  {"knn", knn},
                  {"three_nn", three_nn},
                  {"gather_points", gather_points},
                  {"group_points", group_points},
                  {"three_interpolate", three_interpolate},
                  {"query_and_group", query_and_group},
                  {"group_all", group_all},
                  {"set_abstraction", set_abstraction},
                  {"feature_propagation", feature_propagation}}};
}

}  // namespace offgrid::test
