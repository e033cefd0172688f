#include "stress/problems.h"

#include <array>
#include <cmath>
#include <random>

#include <torch/csrc/autograd/autograd.h>

#include "offgrid/offgrid.h"

namespace offgrid::test {
namespace {

class Dice {
 public:
  Dice(uint64_t seed, Sizes sizes) : random_(seed), is_wide_(sizes == Sizes::kWide) {}

  // Uniform in the logarithm.
  int64_t count(int64_t least, int64_t most) {
    return static_cast<int64_t>(std::exp(
        std::uniform_real_distribution(std::log(static_cast<double>(least) + 0.01),
                                       std::log(static_cast<double>(most) + 0.99))(random_)));
  }
  int64_t rows(int64_t least, int64_t most) { return count(is_wide_ ? most / 2 : least, most); }
  // Round widths take other kernels than the rest.
  int64_t width(int64_t most) {
    if (is_wide_) {
      return one_of({64, 128});
    }
    return flip() ? count(1, most) : std::min(one_of({8, 16, 32, 64, 80, 128, 256}), most);
  }
  int64_t one_of(at::IntArrayRef values) { return values[random_() % values.size()]; }
  bool flip() { return random_() % 2 == 0; }

 private:
  std::mt19937_64 random_;
  bool is_wide_;
};

// Numbers below `count`, of which the lowest are hubs.
Tensor skewed_index(int64_t length, int64_t count, Dice& dice) {
  return (at::rand({length}, at::kDouble).pow(dice.one_of({1, 1, 2, 6})) * count).to(at::kLong);
}

// A copy of `index` [.., E] for each sample of `like`, each `step` further on.
Tensor for_each_sample(const Tensor& index, int64_t step, const Tensor& like) {
  const Tensor own = index.to(like.device());
  return (own.unsqueeze(-2) + step * at::arange(like.size(0), own.options()).unsqueeze(1))
      .flatten(-2);
}

Tensor rows_of(const Tensor& samples) { return samples.flatten(0, 1); }
Tensor samples_of(const Tensor& rows, const Tensor& like) {
  return rows.unflatten(0, {like.size(0), -1});
}

Problem scatter_problem(Dice& dice) {
  const int64_t rows = dice.rows(100, 40'000);
  const int64_t groups = 1 + rows / dice.count(2, 300);
  const int64_t op = dice.one_of({0, 1, 2, 3});
  const bool has_plan = dice.flip();
  const Tensor drawn = skewed_index(rows, groups, dice);
  const Tensor index = dice.flip() ? drawn : std::get<0>(drawn.sort());
  return {.samples = {{rows, dice.width(rows > 5000 ? 16 : 300)}}, .run = [=](const Tensors& x) {
            const int64_t all = groups * x[0].size(0);
            const Tensor keys = for_each_sample(index, groups, x[0]);
            const auto by = has_plan ? ops::Groups(ops::IndexPlan(keys, all)) : ops::Groups(keys);
            const Tensor src = rows_of(x[0]);
            if (op < 2) {
              return samples_of(ops::scatter(src, by, 0, {}, all, op == 0 ? "sum" : "mean"), x[0]);
            }
            return samples_of(op == 2 ? std::get<0>(ops::scatter_max(src, by, 0, {}, all))
                                      : ops::scatter_softmax(src, by, 0, all),
                              x[0]);
          }};
}

struct RandomGraph {
  int64_t nodes;
  int64_t edges;
  Tensor ends;

  explicit RandomGraph(Dice& dice)
      : nodes(dice.rows(10, 600)),
        edges(nodes * dice.count(1, 12)),
        ends(at::stack({skewed_index(edges, nodes, dice), skewed_index(edges, nodes, dice)})) {}

  [[nodiscard]] ops::GraphPlan plan(const Tensor& like) const {
    return {for_each_sample(ends, nodes, like), nodes * like.size(0), ops::Loops::kSkip};
  }
};

Problem gather_problem(Dice& dice) {
  const RandomGraph graph(dice);
  const int64_t heads = dice.count(1, 4);
  const char* reduce = dice.flip() ? "sum" : "mean";
  return {.samples = {{graph.nodes, heads, dice.width(300)}, {graph.edges, heads}},
          .run = [=](const Tensors& x) {
            return samples_of(
                ops::gather_reduce(rows_of(x[0]), graph.plan(x[0]), rows_of(x[1]), reduce), x[0]);
          }};
}

Problem graph_attention_problem(Dice& dice) {
  const RandomGraph graph(dice);
  const std::vector<int64_t> node{graph.nodes, dice.count(1, 4), dice.width(128)};
  if (dice.flip()) {
    return {.samples = {node, node}, .weights = {{node[1], node[2]}}, .run = [=](const Tensors& x) {
              return samples_of(ops::gather_additive_attention(rows_of(x[0]), rows_of(x[1]), x[2],
                                                               graph.plan(x[0])),
                                x[0]);
            }};
  }
  return {.samples = {node, node, node}, .run = [=](const Tensors& x) {
            return samples_of(ops::gather_dot_attention(rows_of(x[0]) / 8, rows_of(x[1]),
                                                        rows_of(x[2]), graph.plan(x[0])),
                              x[0]);
          }};
}

Problem filter_problem(Dice& dice) {
  const RandomGraph graph(dice);
  const int64_t width = dice.width(128);
  const int64_t basis = dice.count(2, 50);
  if (dice.flip()) {
    return {.samples = {{graph.nodes, width}, {graph.edges, basis}},
            .weights = {{width, basis}},
            .run = [=](const Tensors& x) {
              return samples_of(
                  ops::filter_conv(rows_of(x[0]), rows_of(x[1]), x[2], graph.plan(x[0])), x[0]);
            }};
  }
  return {.samples = {{graph.nodes, 5, width}, {graph.edges, basis}, {graph.edges, 3}},
          .weights = {{3 * width, basis}},
          .run = [=](const Tensors& x) {
            return samples_of(ops::equivariant_filter_conv(rows_of(x[0]), rows_of(x[1]), x[3],
                                                           rows_of(x[2]), graph.plan(x[0])),
                              x[0]);
          }};
}

Problem edge_mlp_problem(Dice& dice) {
  const RandomGraph graph(dice);
  const int64_t width = std::max<int64_t>(dice.width(128), 8);
  const bool adds_input = dice.flip();
  return {.samples = {{graph.edges, width}, {graph.nodes, width}, {graph.nodes, width}},
          .weights = {{width, width}, {width, width}, {width}, {width}, {width}, {width}},
          .run = [=](const Tensors& x) {
            return samples_of(
                ops::edge_mlp(rows_of(x[0]), rows_of(x[1]), rows_of(x[2]), graph.plan(x[0]),
                              {.weights = {x[3], x[4]},
                               .biases = {x[5], x[6]},
                               .norm_weight = x[7],
                               .norm_bias = x[8],
                               .adds_input = adds_input}),
                x[0]);
          }};
}

Problem sparse_conv_problem(Dice& dice) {
  const int64_t side = dice.rows(4, 20);
  const int64_t sites = 1 + side * side * side / dice.count(2, 10);
  const Tensor cells = at::randperm(side * side * side).slice(0, 0, sites);
  const Tensor places = at::stack(
      {cells.floor_divide(side * side), cells.floor_divide(side) % side, cells % side}, 1);
  const int64_t in = dice.width(128);
  const int64_t out = dice.width(128);
  const bool is_strided = dice.flip();
  return {
      .samples = {{sites, in}},
      .weights = {{out, 3, 3, 3, in}, {out}},
      .run = [=](const Tensors& x) {
        const Tensor cloud = for_each_sample(at::zeros({sites}, at::kLong), 1, x[0]);
        const ops::Sites all(
            at::cat({cloud.unsqueeze(1), places.to(cloud.device()).repeat({x[0].size(0), 1})}, 1),
            {side, side, side}, x[0].size(0));
        const ops::KernelMap map = is_strided ? all.strided_map({3, 2, 1}) : all.submanifold_map(3);
        return samples_of(ops::sparse_conv({rows_of(x[0]), all}, x[1], x[2], map).features, x[0]);
      }};
}

Problem voxel_pool_problem(Dice& dice) {
  const int64_t points = dice.rows(50, 8000);
  const Tensor cloud = at::rand({points, 3}) * 1.05;
  const double size = 1.0 / static_cast<double>(dice.count(2, 60));
  const char* reduce = dice.flip() ? "mean" : "max";
  return {.samples = {{points, dice.width(64)}}, .run = [=](const Tensors& x) {
            const int64_t batch = x[0].size(0);
            const ops::Voxels voxels =
                ops::dynamic_voxelize(cloud.to(x[0].device()).repeat({batch, 1}),
                                      at::full({batch}, points, x[0].options().dtype(at::kLong)),
                                      {{size, size, size}, {0, 0, 0, 1, 1, 1}});
            return samples_of(ops::voxel_pool(rows_of(x[0]), voxels, reduce), x[0]);
          }};
}

Problem disco_problem(Dice& dice) {
  const int64_t stride = dice.one_of({1, 2});
  const ops::SphereGrid coarse(dice.rows(6, 20), dice.rows(8, 70));
  const ops::SphereGrid fine(stride * coarse.nlat(), stride * coarse.nlon());
  const bool transposes = dice.flip();
  const ops::SphereGrid& from = transposes ? coarse : fine;
  const auto plan = ops::DiscoPlan::shared(from, transposes ? fine : coarse, "morlet", {3, 3},
                                           {.theta_cutoff = 0.6, .transpose = transposes});
  const int64_t groups = dice.one_of({1, 1, 3});
  const int64_t in = dice.width(80);
  const int64_t out = groups * dice.width(80);
  return {.samples = {{groups * in, from.nlat(), from.nlon()}},
          .weights = {{out, in, 9}, {out}},
          .run = [=](const Tensors& x) {
            return (transposes ? ops::disco_conv_transpose : ops::disco_conv)(x[0], x[1], x[2],
                                                                              plan);
          }};
}

Problem spectral_problem(Dice& dice) {
  const ops::HarmonicPlan plan(ops::SphereGrid(dice.rows(6, 70), dice.rows(10, 140),
                                               dice.flip() ? "equiangular" : "legendre-gauss"));
  const int64_t in = dice.width(32);
  return {.samples = {{in, plan.grid().nlat(), plan.grid().nlon()}},
          .weights = {{1, in, dice.width(32), plan.degrees(), 2}},
          .run =
              [=](const Tensors& x) {
                return ops::spectral_conv(x[0], at::complex(x[1].select(-1, 0), x[1].select(-1, 1)),
                                          plan, plan);
              },
          .has_16_bits = false};
}

Problem sphere_attention_problem(Dice& dice) {
  const ops::SphereGrid grid(dice.rows(6, 24), dice.rows(8, 60), "legendre-gauss");
  const ops::NeighborhoodPlanS2 plan(grid, grid, 0.1 * static_cast<double>(dice.count(3, 6)));
  const std::vector<int64_t> cells{grid.nlat(), grid.nlon(), dice.count(1, 2), dice.width(64)};
  return {.samples = {cells, cells, cells}, .run = [=](const Tensors& x) {
            return ops::neighborhood_attention_s2(x[0], x[1], x[2], plan);
          }};
}

// Those of the query, the key and the value.
Shapes attention_shapes(Dice& dice, int64_t queries, int64_t keys) {
  const int64_t key_heads = dice.count(1, 2);
  const int64_t width = dice.width(256);
  return {{key_heads * dice.one_of({1, 2, 3}), queries, width},
          {key_heads, keys, width},
          {key_heads, keys, dice.one_of({width, width, width, dice.width(128)})}};
}

Problem exact_attention_problem(Dice& dice) {
  const int64_t keys = dice.rows(20, 700);
  const Shapes shapes = attention_shapes(dice, dice.flip() ? keys : dice.rows(1, keys), keys);
  const ops::AttentionOptions options{.causal = dice.flip(),
                                      .window_left = dice.flip() ? dice.count(1, keys) : -1,
                                      .softcap = static_cast<double>(dice.one_of({0, 0, 5}))};
  if (dice.flip()) {
    return {.samples = shapes, .run = [=](const Tensors& x) {
              return ops::exact_attention(x[0], x[1], x[2], options).output;
            }};
  }
  return {.samples = shapes, .weights = {{shapes[0][0]}}, .run = [=](const Tensors& x) {
            ops::AttentionOptions with_sinks = options;
            with_sinks.sinks = x[3];
            return ops::exact_attention(x[0], x[1], x[2], with_sinks).output;
          }};
}

Problem block_sparse_problem(Dice& dice) {
  const ops::BlockGrid grid{dice.rows(130, 900), dice.rows(130, 900),
                            dice.one_of({16, 32, 64, 128})};
  const Shapes shapes = attention_shapes(dice, grid.query_length, grid.key_length);
  const auto layout = ops::BlockLayout::from_mask(
      at::rand({1, shapes[0][0], grid.query_blocks(), grid.key_blocks()}) < 0.5, grid.block_size);
  const bool causal = dice.flip();
  return {.samples = shapes, .run = [=](const Tensors& x) {
            return std::get<0>(ops::block_sparse_attention(
                x[0], x[1], x[2], layout.to(x[0].device()), {.causal = causal}));
          }};
}

Problem selected_problem(Dice& dice) {
  const int64_t length = dice.rows(70, 600);
  const int64_t block_size = dice.one_of({7, 16, 64});
  const Shapes shapes = attention_shapes(dice, length, length);
  const Tensor lists =
      at::randint(-1, length / block_size, {1, shapes[1][0], length, dice.count(2, 8)}, at::kInt);
  return {.samples = shapes, .run = [=](const Tensors& x) {
            return ops::selected_attention(x[0], x[1], x[2],
                                           lists.to(x[0].device()).repeat({x[0].size(0), 1, 1, 1}),
                                           {.block_size = block_size})
                .output;
          }};
}

Problem neighborhood_problem(Dice& dice) {
  const std::vector<int64_t> tokens{dice.rows(8, 30), dice.rows(8, 30), dice.count(1, 2),
                                    dice.width(128)};
  const ops::NeighborhoodOptions options{.kernel_size = {dice.count(2, 4), dice.count(2, 8)},
                                         .stride = {1, dice.count(1, 2)},
                                         .dilation = {dice.count(1, 2), 1},
                                         .is_causal = {dice.flip(), false}};
  return {.samples = {tokens, tokens, tokens}, .run = [=](const Tensors& x) {
            return ops::neighborhood_attention(x[0], x[1], x[2], options).output;
          }};
}

Problem rotary_problem(Dice& dice) {
  const int64_t length = dice.rows(1, 500);
  const int64_t width = 2 * std::max<int64_t>(dice.width(256), 4);
  const Tensor positions = at::randint(300, {1, length}, at::kLong);
  return {.samples = {{length, width}, {length, width}},
          .weights = {{width}},
          .run = [=](const Tensors& x) {
            const auto [normed, sum] = ops::add_rms_norm(x[0], x[1], 1 + x[2]);
            return ops::rotary(normed.unsqueeze(1), positions.to(x[0].device())).squeeze(1) + sum;
          }};
}

Problem loss_problem(Dice& dice) {
  const int64_t length = dice.rows(1, 500);
  const int64_t width = 2 * std::max<int64_t>(dice.width(256), 4);
  const int64_t words = dice.count(2, 300);
  const Tensor targets = at::randint(words, {1, length}, at::kLong);
  return {.samples = {{length, width}, {length, width}},
          .weights = {{width, width}, {words, width}},
          .run = [=](const Tensors& x) {
            return ops::linear_cross_entropy(ops::swiglu_linear(x[0], x[1], x[2]), x[3],
                                             targets.to(x[0].device()).expand({x[0].size(0), -1}));
          }};
}

Problem layer_norm_problem(Dice& dice) {
  const int64_t rows = dice.rows(1, 500);
  const int64_t width = std::max<int64_t>(dice.width(600), 8);
  return {
      .samples = {{rows, width}, {rows, width}},
      .weights = {{width}, {width}},
      .run = [](const Tensors& x) { return ops::layer_norm(x[0], 1 + x[2], x[3], 1e-5, x[1]); }};
}

struct Kind {
  const char* name;
  Problem (*draw)(Dice&);
};

constexpr std::array kKinds{Kind{"scatter", scatter_problem},
                            Kind{"gather", gather_problem},
                            Kind{"graph_attention", graph_attention_problem},
                            Kind{"filter", filter_problem},
                            Kind{"edge_mlp", edge_mlp_problem},
                            Kind{"layer_norm", layer_norm_problem},
                            Kind{"sparse_conv", sparse_conv_problem},
                            Kind{"voxel_pool", voxel_pool_problem},
                            Kind{"disco", disco_problem},
                            Kind{"spectral", spectral_problem},
                            Kind{"sphere_attention", sphere_attention_problem},
                            Kind{"exact_attention", exact_attention_problem},
                            Kind{"block_sparse", block_sparse_problem},
                            Kind{"selected", selected_problem},
                            Kind{"neighborhood", neighborhood_problem},
                            Kind{"rotary", rotary_problem},
                            Kind{"loss", loss_problem}};

}  // namespace

Tensors Problem::inputs(int64_t batch, at::TensorOptions options) const {
  Tensors all;
  for (std::vector<int64_t> shape : samples) {
    shape.insert(shape.begin(), batch);
    all.push_back(at::randn(shape, options));
  }
  for (const std::vector<int64_t>& shape : weights) {
    all.push_back(at::randn(shape, options) / std::sqrt(shape.back()));
  }
  return all;
}

std::string Problem::label() const {
  std::string text;
  for (const Shapes* shapes : {&samples, &weights}) {
    for (const std::vector<int64_t>& shape : *shapes) {
      text += c10::str(at::IntArrayRef(shape));
    }
  }
  return text;
}

int problem_kinds() { return kKinds.size(); }

std::string problem_name(int kind) { return kKinds.at(kind).name; }

Problem draw_problem(int kind, uint64_t seed, Sizes sizes) {
  at::manual_seed(seed);
  // It does not depend on the number of kinds, so that a new last one leaves the others alone.
  constexpr uint64_t kSeedStep = 16;
  Dice dice(seed * kSeedStep + kind, sizes);
  return kKinds.at(kind).draw(dice);
}

Tensors result_and_gradients(const Problem& problem, const Tensors& inputs) {
  Tensors leaves;
  for (const Tensor& input : inputs) {
    leaves.push_back(input.detach().requires_grad_());
  }
  const Tensor result = problem.run(leaves);
  // Whole numbers, which every dtype holds. They have no short period, since a filter would cancel
  // that and leave little but the rounding.
  const Tensor steps = at::arange(result[0].numel(), result.options().dtype(at::kLong));
  const Tensor cotangent = (steps.remainder(1'000'003).square() * 7919 % 1'000'003 % 11 - 5)
                               .to(result.dtype())
                               .view(result[0].sizes());
  Tensors all = torch::autograd::grad({result}, leaves, {cotangent.expand_as(result)});
  all.insert(all.begin(), result.detach());
  return all;
}

testing::AssertionResult agree(const Tensor& actual, const Tensor& expected, double tolerance) {
  const auto largest = expected.abs().max().item<double>();
  if (!std::isfinite(largest)) {
    return testing::AssertionFailure() << "the expected values hold " << largest;
  }
  // Some gradients are 0 because terms of about 1 cancel.
  return close(actual, expected, 0, tolerance * (largest < 1e-9 ? 1 : largest));
}

}  // namespace offgrid::test
