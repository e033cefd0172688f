// The point ops' rows of the op table.
#include "offgrid/ops/points.h"

#include "points/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

using Samples = std::vector<Sample>;

Tensor values(at::IntArrayRef sizes) { return at::randn(sizes, at::kDouble); }
Tensor ints(const std::vector<int>& list) { return at::tensor(list, at::kInt); }
Tensor zeros_on(at::Device device, at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  return at::zeros(sizes, at::device(device).dtype(dtype));
}
Tensor ints_on(at::Device device, const std::vector<int>& list) { return ints(list).to(device); }

// From -1 up.
Tensor indices(int64_t points, at::IntArrayRef sizes, at::ScalarType dtype = at::kInt) {
  return at::randint(-1, points, sizes, dtype);
}

Tensors pair(const std::tuple<Tensor, Tensor>& results) {
  return {std::get<0>(results), std::get<1>(results)};
}
Tensors triple(const ops::Balls& balls) { return {balls.idx, balls.count, balls.empty}; }

Samples samples_of(const std::vector<Tensors>& inputs, const Function& run,
                   const Function& reference,
                   const std::map<std::string, c10::IValue>& keywords = {}) {
  Samples samples;
  for (const Tensors& one : inputs) {
    samples.push_back({.label = c10::str("sample ", samples.size()),
                       .inputs = one,
                       .run = run,
                       .reference = reference,
                       .keywords = keywords});
  }
  return samples;
}

std::vector<OpRow> sampling_rows() {
  const auto batch = [] {
    return samples_of(
        {{values({3, 40, 3}), ints({0, 39, 7})}, {values({2, 5, 3}), ints({1, 0}).to(at::kLong)}},
        [](const Tensors& in) { return Tensors{ops::farthest_point_sample(in[0], 9, in[1])}; },
        [](const Tensors& in) {
          int64_t cloud = 0;
          return plain::each_cloud(in[0], {}, {}, {}, -1, [&](const Tensor& xyz, const Tensor&) {
            return Tensors{plain::farthest(xyz, 9, in[1][cloud++].item<int64_t>())};
          });
        },
        {{"npoint", 9}});
  };
  const auto stack = [] {
    const std::vector<int64_t> npoint{7, 0, 5, 0};
    return samples_of(
        {{values({45, 3}), ints({30, 0, 3, 12})}},
        [=](const Tensors& in) {
          return Tensors{ops::stack_farthest_point_sample(in[0], in[1], npoint)};
        },
        [=](const Tensors& in) {
          size_t cloud = 0;
          return plain::each_cloud(in[0], in[1], {}, {}, 0, [&](const Tensor& xyz, const Tensor&) {
            return Tensors{plain::farthest(xyz, npoint[cloud++])};
          });
        },
        {{"npoint", npoint}});
  };
  const auto batch_of = [](const std::vector<int64_t>& sizes, int64_t npoint,
                           const std::vector<int>& start = {}) {
    return [=](at::Device d) {
      ops::farthest_point_sample(zeros_on(d, sizes), npoint,
                                 start.empty() ? std::nullopt : std::optional(ints_on(d, start)));
    };
  };
  const auto stack_of = [](const std::vector<int>& counts, const std::vector<int64_t>& npoint) {
    return [=](at::Device d) {
      ops::stack_farthest_point_sample(zeros_on(d, {3, 3}), ints_on(d, counts), npoint);
    };
  };
  return {
      {.name = "farthest_point_sample",
       .samples = batch,
       .bad_inputs = {{{"xyz must be [clouds, points, 3]", "[4, 3]"}, batch_of({4, 3}, 1)},
                      {{"npoint must not be negative"}, batch_of({1, 4, 3}, -1)},
                      {{"no points, but npoint is 2"}, batch_of({1, 0, 3}, 2)},
                      {{"start 4 is outside cloud 1", "4 points"}, batch_of({2, 4, 3}, 2, {0, 4})},
                      {{"start must be [B]"}, batch_of({2, 4, 3}, 2, {0})}}},
      {.name = "stack_farthest_point_sample",
       .samples = stack,
       .bad_inputs = {{{"cloud 0 has no points, but npoint is 2"}, stack_of({0, 3}, {2, 2})},
                      {{"xyz_cnt", "add up to 5", "3 rows"}, stack_of({2, 3}, {1})},
                      {{"xyz_cnt", "cloud 1 has the negative count -1"}, stack_of({4, -1}, {1})},
                      {{"one for each of the 2 clouds, but has 3"}, stack_of({1, 2}, {1, 1, 1})}}}};
}

// Inputs are the points and the centres, each followed in a stack by its counts.
std::vector<Tensors> searches(bool is_stack) {
  if (is_stack) {
    return {{values({45, 3}), ints({30, 5, 10}), values({9, 3}), ints({4, 0, 5}).to(at::kLong)},
            {values({6, 3}), ints({6, 0}), values({0, 3}), ints({0, 0})}};
  }
  return {{values({2, 40, 3}), values({2, 7, 3})}, {values({2, 6, 3}), values({2, 0, 3})}};
}

Function each_search(int counted,
                     const std::function<Tensors(const Tensor&, const Tensor&)>& of_cloud) {
  return [=](const Tensors& in) {
    return in.size() == 4 ? plain::each_cloud(in[0], in[1], in[2], in[3], counted, of_cloud)
                          : plain::each_cloud(in[0], {}, in[1], {}, -1, of_cloud);
  };
}

std::vector<BadInput> bad_searches(const Function& run, bool is_stack) {
  const auto batch = [=](const std::vector<int64_t>& sizes, at::ScalarType dtype) {
    return [=](at::Device d) { run({zeros_on(d, {2, 4, 3}), zeros_on(d, sizes, dtype)}); };
  };
  const auto stack = [=](const std::vector<int>& first, const std::vector<int>& second) {
    return [=](at::Device d) {
      run({zeros_on(d, {4, 3}), ints_on(d, first), zeros_on(d, {5, 3}), ints_on(d, second)});
    };
  };
  if (is_stack) {
    return {{{"_cnt", "no counts", "rows"}, stack({}, {})},
            {{"_cnt", "add up to 9", "4 rows"}, stack({3, 6}, {2, 3})},
            {{"_cnt", "add up to 4", "5 rows"}, stack({3, 1}, {2, 2})},
            {{"_cnt has 2", "_cnt has 1"}, [=](at::Device d) {
               run({zeros_on(d, {4, 3}), ints_on(d, {2, 2}), zeros_on(d, {5, 3}), ints_on(d, {5})});
             }}};
  }
  return {{{"clouds, but"}, batch({3, 4, 3}, at::kFloat)},
          {{"must be [clouds, points, 3]", "[2, 4, 2]"}, batch({2, 4, 2}, at::kFloat)},
          {{"Float", "Double"}, batch({2, 4, 3}, at::kDouble)},
          {{"must be float16", "Int"}, batch({2, 4, 3}, at::kInt)}};
}

std::vector<OpRow> search_rows(bool is_stack) {
  const Function balls = [=](const Tensors& in) {
    const ops::BallOptions options{.min_radius = 0.5};
    return triple(is_stack ? ops::stack_ball_query(1.25, 4, in[0], in[1], in[2], in[3], options)
                           : ops::ball_query(1.25, 4, in[0], in[1], options));
  };
  const Function knn = [=](const Tensors& in) {
    return pair(is_stack ? ops::stack_knn(4, in[0], in[1], in[2], in[3])
                         : ops::knn(4, in[0], in[1]));
  };
  const Function three_nn = [=](const Tensors& in) {
    return pair(is_stack ? ops::stack_three_nn(in[0], in[1], in[2], in[3])
                         : ops::three_nn(in[0], in[1]));
  };
  const Function plain_balls = each_search(-1, [](const Tensor& xyz, const Tensor& centres) {
    return plain::balls(xyz, centres, 1.25, 4, 0.5);
  });
  const Function plain_knn = each_search(
      1, [](const Tensor& xyz, const Tensor& centres) { return plain::nearest(xyz, centres, 4); });
  const Function plain_three_nn = [](Tensors in) {
    std::ranges::rotate(in, in.begin() + std::ssize(in) / 2);
    Tensors results = each_search(1, [](const Tensor& xyz, const Tensor& centres) {
      return plain::nearest(xyz, centres, 3);
    })(in);
    results[0].sqrt_();
    return results;
  };
  const std::string prefix = is_stack ? "stack_" : "";
  return {{.name = prefix + "ball_query",
           .samples =
               [=] {
                 return samples_of(searches(is_stack), balls, plain_balls,
                                   {{"radius", 1.25}, {"nsample", 4}, {"min_radius", 0.5}});
               },
           .bad_inputs = bad_searches(balls, is_stack)},
          {.name = prefix + "knn",
           .dtypes = {at::kFloat, at::kDouble},
           .samples = [=] { return samples_of(searches(is_stack), knn, plain_knn, {{"k", 4}}); },
           .bad_inputs = bad_searches(knn, is_stack)},
          {.name = prefix + "three_nn",
           .samples = [=] { return samples_of(searches(is_stack), three_nn, plain_three_nn); },
           .bad_inputs = bad_searches(three_nn, is_stack)}};
}

// `inputs` start with the features. The bad inputs are made from the first of them.
OpRow taps_row(const std::string& name, const std::function<std::vector<Tensors>()>& inputs,
               const std::function<Tensor(const Tensors&)>& run,
               const std::function<Tensor(const Tensors&)>& reference) {
  const auto changed = [=](const std::function<void(Tensor & features, Tensor & idx)>& change) {
    return [=](at::Device device) {
      Tensors in = inputs().front();
      change(in[0], in[in.size() == 4 ? 2 : 1]);
      for (Tensor& input : in) {
        input = input.to(device);
      }
      run(in);
    };
  };
  return {
      .name = name,
      .dtypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble},
      .samples =
          [=] {
            return samples_of(
                inputs(), [=](const Tensors& in) { return Tensors{run(in)}; },
                [=](const Tensors& in) { return Tensors{reference(in)}; });
          },
      .bad_inputs = {
          {{"index 99 at position 2 is outside its cloud"},
           changed([](Tensor&, Tensor& idx) { idx.view(-1)[2] = 99; })},
          {{"index -2 at position 1"}, changed([](Tensor&, Tensor& idx) { idx.view(-1)[1] = -2; })},
          {{"idx must be int32 or int64"},
           changed([](Tensor&, Tensor& idx) { idx = idx.to(at::kShort); })},
          {{"idx must be ["}, changed([](Tensor&, Tensor& idx) { idx = idx.unsqueeze(0); })},
          {{"features must be float16"},
           changed([](Tensor& features, Tensor&) { features = features.to(at::kInt); })}}};
}

std::vector<OpRow> neighbour_rows() {
  using List = std::vector<Tensors>;
  const auto look_up = [](const Tensors& in) {
    return plain::look_up(in[0], in[1]).movedim(-1, 1);
  };
  const auto interpolate = [](const Tensors& in) {
    return plain::interpolate(in[0], in[1], in[2]);
  };
  return {
      taps_row(
          "gather_points",
          [] {
            return List{{values({2, 3, 9}), indices(9, {2, 5})},
                        {values({2, 0, 9}), indices(9, {2, 4})}};
          },
          [](const Tensors& in) { return ops::gather_points(in[0], in[1]); }, look_up),
      taps_row(
          "stack_gather_points",
          [] {
            return List{{values({9, 8}), indices(9, {6}, at::kLong)},
                        {values({0, 3}), indices(0, {2})}};
          },
          [](const Tensors& in) { return ops::stack_gather_points(in[0], in[1]); }, look_up),
      taps_row(
          "group_points",
          [] {
            return List{{values({2, 4, 9}), indices(9, {2, 3, 4}, at::kLong)},
                        {values({1, 3, 9}), indices(9, {1, 0, 4})}};
          },
          [](const Tensors& in) { return ops::group_points(in[0], in[1]); }, look_up),
      taps_row(
          "stack_group_points",
          [] {
            return List{{values({12, 4}), ints({7, 0, 5}), indices(5, {5, 4}), ints({2, 0, 3})}};
          },
          [](const Tensors& in) { return ops::stack_group_points(in[0], in[1], in[2], in[3]); },
          [](const Tensors& in) {
            return plain::look_up(in[0], in[2], in[1], in[3]).movedim(-1, 1);
          }),
      taps_row(
          "three_interpolate",
          [] { return List{{values({2, 3, 9}), indices(9, {2, 8, 3}), values({2, 8, 3})}}; },
          [](const Tensors& in) { return ops::three_interpolate(in[0], in[1], in[2]); },
          interpolate),
      taps_row(
          "stack_three_interpolate",
          [] {
            return List{{values({9, 8}), indices(9, {7, 3}), values({7, 3})},
                        {values({4, 0}), indices(4, {2, 3}), values({2, 3})}};
          },
          [](const Tensors& in) { return ops::stack_three_interpolate(in[0], in[1], in[2]); },
          interpolate)};
}

// `own` are a layer with batch statistics, and perhaps the weight of one without.
std::vector<ops::MlpLayer> layers_of(at::TensorList own) {
  std::vector<ops::MlpLayer> layers{{.weight = own[0],
                                     .gamma = own[1],
                                     .beta = own[2],
                                     .statistics = ops::MlpLayer::Statistics::kBatch}};
  if (own.size() > 3) {
    layers.push_back({.weight = own[3]});
  }
  return layers;
}

using Mlp = std::function<Tensor(const Tensors& in, ops::MlpLayers layers)>;

// The inputs are `data`, and then the layers' tensors. By name, all layers have the same
// statistics.
OpRow mlp_row(const std::string& name, int64_t channels, const std::function<Tensors()>& data,
              const Mlp& op, const Mlp& plain_op,
              const std::function<Keywords(const Tensors&)>& options = {}) {
  const size_t first = data().size();
  const auto with_layers = [=](const Mlp& mlp) {
    return [=](const Tensors& in) {
      return Tensors{mlp(in, layers_of(at::TensorList(in).slice(first)))};
    };
  };
  const Function run = with_layers(op);
  const auto keywords = [=](const Tensors& in) {
    Keywords all = options ? options(in) : Keywords{};
    all.insert({{"weights", Tensors{in[first]}},
                {"gammas", Tensors{in[first + 1]}},
                {"betas", Tensors{in[first + 2]}},
                {"running_means", Tensors{}},
                {"running_vars", Tensors{}},
                {"statistics", "batch"},
                {"unknown", {}},
                {"known", {}}});
    return all;
  };
  const auto inputs = [=] {
    Tensors in = data();
    in.insert(in.end(), {values({5, channels}), values({5}), values({5}), values({4, 5}) / 2});
    return in;
  };
  const auto with = [=](int from_end, const std::vector<int64_t>& sizes) {
    return [=](at::Device device) {
      Tensors in = inputs();
      in.end()[-from_end] = values(sizes);
      for (Tensor& input : in) {
        input = input.to(device);
      }
      run(in);
    };
  };
  return {.name = name,
          .dtypes = {at::kFloat, at::kDouble},
          .samples =
              [=] {
                Tensors one_layer = inputs();
                one_layer.pop_back();
                return Samples{{.label = "two layers",
                                .inputs = inputs(),
                                .run = run,
                                .reference = with_layers(plain_op),
                                .callable_by_name = false},
                               {.label = "one layer",
                                .inputs = one_layer,
                                .run = run,
                                .reference = with_layers(plain_op),
                                .keywords_from_inputs = keywords}};
              },
          .bad_inputs = {{{"layer 0 gets", "shape [5, 1]"}, with(4, {5, 1})},
                         {{"layer 0 has 5 channels", "gamma", "[4]"}, with(3, {4})}},
          .follows_autocast = true};
}

std::vector<OpRow> mlp_rows() {
  constexpr ops::GroupedMlpOptions kMean{.pool = ops::SlotPool::kMean, .offset_scale = 2};
  // Weights that want gradients take the composed path.
  const auto thirds = [](const Tensor& idx) {
    return at::full(idx.sizes(), 1.0 / 3, idx.options().dtype(at::kDouble));
  };
  const auto interpolated = [=](const Tensors& in, ops::MlpLayers layers) {
    return plain::interpolated_mlp(in[0], in[1], thirds(in[1]), in[2], layers);
  };
  const auto with_thirds = [=](const Tensors& in) { return Keywords{{"weight", thirds(in[1])}}; };
  const auto slots = [] { return Tensors{values({3, 4, 5})}; };
  return {
      mlp_row(
          "apply_mlp", 5, slots,
          [](const Tensors& in, ops::MlpLayers layers) { return ops::apply_mlp(in[0], layers); },
          [](const Tensors& in, ops::MlpLayers layers) { return plain::mlp(in[0], layers); }),
      mlp_row(
          "pooled_mlp", 5, slots,
          [](const Tensors& in, ops::MlpLayers layers) { return ops::pooled_mlp(in[0], layers); },
          [](const Tensors& in, ops::MlpLayers layers) {
            return plain::mlp(in[0], layers).amax(-2);
          }),
      mlp_row(
          "grouped_mlp", 5,
          [] {
            return Tensors{values({2, 9, 3}), values({2, 3, 3}), values({2, 2, 9}),
                           indices(9, {2, 3, 5})};
          },
          [](const Tensors& in, ops::MlpLayers layers) {
            return ops::grouped_mlp(in[0], in[1], in[2], in[3], layers);
          },
          [](const Tensors& in, ops::MlpLayers layers) {
            return plain::grouped_mlp(in[0], in[1], in[2], in[3], layers, {});
          }),
      mlp_row(
          "stack_grouped_mlp", 17,
          [] {
            return Tensors{values({12, 3}), ints({7, 5}),     values({5, 3}),
                           ints({2, 3}),    values({12, 14}), indices(5, {5, 4})};
          },
          [=](const Tensors& in, ops::MlpLayers layers) {
            return ops::stack_grouped_mlp(in[0], in[1], in[2], in[3], in[4], in[5], layers, kMean);
          },
          [=](const Tensors& in, ops::MlpLayers layers) {
            return plain::grouped_mlp(in[0], in[2], in[4], in[5], layers, kMean, in[1], in[3]);
          },
          [](const Tensors& /*in*/) { return Keywords{{"pool", "mean"}, {"offset_scale", 2.0}}; }),
      mlp_row(
          "interpolated_mlp", 5,
          [] { return Tensors{values({2, 3, 9}), indices(9, {2, 8, 3}), values({2, 2, 8})}; },
          [=](const Tensors& in, ops::MlpLayers layers) {
            return ops::interpolated_mlp(in[0], in[1], thirds(in[1]), in[2], layers);
          },
          interpolated, with_thirds),
      mlp_row(
          "stack_interpolated_mlp", 5,
          [] { return Tensors{values({9, 3}), indices(9, {11, 3}), values({11, 2})}; },
          [=](const Tensors& in, ops::MlpLayers layers) {
            return ops::stack_interpolated_mlp(in[0], in[1], thirds(in[1]), in[2], layers);
          },
          interpolated, with_thirds)};
}

}  // namespace

std::vector<OpRow> point_rows() {
  std::vector<OpRow> all;
  for (const auto& rows :
       {sampling_rows(), search_rows(false), search_rows(true), neighbour_rows(), mlp_rows()}) {
    all.insert(all.end(), rows.begin(), rows.end());
  }
  return all;
}

}  // namespace offgrid::test
