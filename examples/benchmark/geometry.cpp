// Graphs from positions, and the layers and potentials on them. On the CPU most have a tenth of the
// nodes.
#include <cmath>

#include <ATen/ATen.h>

#include "offgrid/models/painn.h"
#include "offgrid/models/schnet.h"
#include "offgrid/offgrid.h"

#include "benchmark/clouds.h"
#include "benchmark/rows.h"
#include "benchmark/zipf.h"

namespace offgrid::bench {
namespace {

using at::Tensor;
using Inputs = std::vector<Tensor>;

constexpr double kAtomCutoff = 5;

int64_t sized(const Setting& setting, int64_t count) {
  return setting.scaled(setting.device.is_cpu() ? count / 10 : count);
}

// Sets of equal size, uniform in a cube.
models::Atoms in_cubes(int64_t sets, int64_t size, double side, at::Device device) {
  const Tensor rows = at::arange(sets * size, at::device(device).dtype(at::kLong));
  return {.z = rows % 8 + 1,
          .pos = side * at::rand({sets * size, 3}, device),
          .batch = sets > 1 ? rows.div(size, "floor") : Tensor(),
          .batch_size = sets};
}

// At a density of 0.1.
models::Atoms in_box(int64_t count, bool is_periodic, at::Device device) {
  const double side = std::cbrt(10 * static_cast<double>(count));
  models::Atoms atoms = in_cubes(1, count, side, device);
  atoms.cell = is_periodic ? side * at::eye(3, device).unsqueeze(0) : Tensor();
  return atoms;
}

models::Atoms lidar_scans(const Setting& setting) {
  const Scene scene(cloud_workload("lidar", setting), setting);
  return {.pos = scene.xyz,
          .batch = at::repeat_interleave(scene.xyz_cnt),
          .batch_size = scene.xyz_cnt.numel()};
}

Contest radius_contest(const models::Atoms& points, double radius) {
  return {.ours = [=](const Inputs& /*in*/) {
    return ops::radius_graph(points.pos, radius, points.batch,
                             {.max_num_neighbors = 64, .batch_size = points.batch_size});
  }};
}

Contest knn_contest(const models::Atoms& points, int64_t k) {
  return {.ours = [=](const Inputs& /*in*/) {
    return ops::knn_graph(points.pos, k, points.batch,
                          {.loop = true, .batch_size = points.batch_size});
  }};
}

// The results are compared by their distances, since rounding may swap two neighbours.
Contest feature_knn_contest(int64_t clouds, int64_t size, int64_t channels, int64_t k,
                            at::Device device) {
  models::Atoms points = in_cubes(clouds, size, 1, device);
  points.pos = at::randn({points.z.numel(), channels}, device);
  const auto nearest = [k, x = points.pos.view({clouds, -1, channels})](const Inputs& /*in*/) {
    return std::get<1>(at::cdist(x, x).topk(k, 2, /*largest=*/false)) +
           at::arange(x.size(0), x.options().dtype(at::kLong)).view({-1, 1, 1}) * x.size(1);
  };
  Contest contest = knn_contest(points, k);
  contest.rivals = {{"cdist and topk", nearest}};
  contest.checked_instead = [=, ours = contest.ours] {
    const auto distances = [k, x = points.pos](const Tensor& index) {
      return (x.index({index.view({-1, k})}) - x.unsqueeze(1)).norm(2, 2);
    };
    return Contest{.ours = [=](const Inputs& in) { return distances(ours(in)[0]); },
                   .reference = [=](const Inputs& in) { return distances(nearest(in)); }};
  };
  return contest;
}

Contest periodic_contest(int64_t count, at::Device device) {
  const models::Atoms atoms = in_box(count, true, device);
  return {.ours = [pos = atoms.pos.to(at::kDouble),
                   cell = atoms.cell.to(at::kDouble)](const Inputs& /*in*/) {
    return ops::neighbor_list(pos, kAtomCutoff, cell).edge_index;
  }};
}

// What the periodic list of the same atoms is held against on the CPU.
Contest open_ball_contest(int64_t count, at::Device device) {
  return {
      .ours = [pos = in_box(count, false, device).pos.to(at::kDouble).unsqueeze(0)](
                  const Inputs& /*in*/) { return ops::ball_query(kAtomCutoff, 96, pos, pos).idx; }};
}

// The rivals' view of a graph, which makes a row for each edge.
struct PlainEdges {
  Tensor list;
  int64_t nodes;

  [[nodiscard]] Tensor sources(const Tensor& x) const { return x.index_select(0, list[0]); }
  [[nodiscard]] Tensor targets(const Tensor& x) const { return x.index_select(0, list[1]); }
  // In float32, since libtorch would add up a hub's edges in 16 bits.
  [[nodiscard]] Tensor sum(const Tensor& rows) const {
    std::vector<int64_t> sizes = rows.sizes().vec();
    sizes[0] = nodes;
    const Tensor wide = rows.to(at::kFloat);
    return wide.new_zeros(sizes).index_add_(0, list[1], wide).to(rows.scalar_type());
  }
  [[nodiscard]] Tensor attend(const Tensor& scores, const Tensor& values) const {
    const Tensor powers = (scores - scores.detach().max()).to(at::kFloat).exp();
    return sum((powers / targets(sum(powers))).to(values.scalar_type()).unsqueeze(2) * values)
        .flatten(1);
  }
};

Contest attention_contest(bool is_gatv2, int64_t nodes, int64_t edges, int64_t heads,
                          int64_t channels, at::Device device) {
  const Tensor lengths = zipf_lengths(nodes, edges, 0.5).to(device);
  const Tensor targets = at::repeat_interleave(lengths);
  const PlainEdges graph{at::stack({at::randint_like(targets, lengths.numel()), targets}),
                         lengths.numel()};
  const ops::GraphPlan plan(graph.list, graph.nodes, ops::Loops::kSkip);
  const auto contest_of = [&](auto layer, const auto& plain) {
    layer->to(device, at::kBFloat16);
    return Contest{
        .inputs = {at::randn({graph.nodes, 128}, at::device(device).dtype(at::kBFloat16))},
        .parameters = layer->parameters(),
        .ours = [=](const Inputs& in) { return layer.ptr()->forward(in[0], plan); },
        .rivals = {{"a row for each edge",
                    [=](const Inputs& in) {
                      return plain(*layer.ptr(), in[0].to(at::kBFloat16));
                    }}},
        .rounds_to_16_bits = true};
  };
  const auto split = [=](const Tensor& x) { return x.unflatten(1, {heads, channels}); };
  if (is_gatv2) {
    return contest_of(
        nn::GATv2Conv(nn::GATv2ConvOptions(128, channels).heads(heads).add_self_loops(false)),
        [=](nn::GATv2ConvImpl& layer, const Tensor& x) {
          const Tensor sent = graph.sources(split(layer.lin_l(x)));
          const Tensor z = sent + graph.targets(split(layer.lin_r(x)));
          return graph.attend((at::leaky_relu(z, 0.2) * layer.att).sum(2), sent) + layer.bias;
        });
  }
  nn::TransformerConv transformer(128, channels, heads);
  transformer->lin_key->bias.requires_grad_(
      false);  // its true gradient is 0, so only rounding would be compared
  Contest contest = contest_of(transformer, [=](nn::TransformerConvImpl& layer, const Tensor& x) {
    const Tensor scores =
        (graph.sources(split(layer.lin_key(x))) * graph.targets(split(layer.lin_query(x)))).sum(2);
    return graph.attend(scores / std::sqrt(channels), graph.sources(split(layer.lin_value(x)))) +
           layer.lin_skip(x);
  });
  std::erase_if(contest.parameters,
                [](const Tensor& parameter) { return !parameter.requires_grad(); });
  return contest;
}

// In order of target. With six neighbours, the two on one diagonal are left out.
PlainEdges torus(int64_t rows, int64_t columns, int neighbours, at::Device device) {
  const Tensor nodes =
      at::arange(rows * columns, at::device(device).dtype(at::kLong)).view({rows, columns});
  std::vector<Tensor> sources;
  for (const int64_t down : {-1, 0, 1}) {
    for (const int64_t right : {-1, 0, 1}) {
      if ((down != 0 || right != 0) && (neighbours == 8 || down != -right)) {
        sources.push_back(nodes.roll({down, right}, {0, 1}));
      }
    }
  }
  return {
      at::stack({at::stack(sources, 2).flatten(), nodes.flatten().repeat_interleave(neighbours)}),
      nodes.numel()};
}

// The new edges reach the result through the nodes.
Contest interaction_in(at::ScalarType dtype, const PlainEdges& graph,
                       const nn::MeshBlockOptions& options) {
  const int64_t width = options.hidden_dim();
  const at::TensorOptions values = graph.list.options().dtype(dtype);
  const ops::GraphPlan plan(graph.list, graph.nodes, ops::Loops::kSkip);
  const auto edge_block = std::make_shared<nn::MeshEdgeBlockImpl>(width, width, options);
  const auto node_block = std::make_shared<nn::MeshNodeBlockImpl>(width, width, options);
  edge_block->to(values.device(), dtype);
  node_block->to(values.device(), dtype);
  Inputs parameters = edge_block->parameters();
  std::ranges::move(node_block->parameters(), std::back_inserter(parameters));
  const auto plain = [=](const Inputs& given) {
    const Inputs in{given[0].to(values), given[1].to(values)};
    const Tensor edges = in[1] + edge_block->edge_mlp->model->forward(at::cat(
                                     {in[1], graph.sources(in[0]), graph.targets(in[0])}, 1));
    return in[0] + node_block->node_mlp(at::cat({graph.sum(edges), in[0]}, 1));
  };
  return {.inputs = {at::randn({graph.nodes, width}, values),
                     at::randn({plan.num_edges(), width}, values)},
          .parameters = parameters,
          .ours =
              [=](const Inputs& in) {
                return node_block->forward(edge_block->forward(in[1], in[0], plan), in[0], plan);
              },
          .rivals = {{"joined rows", plain}}};
}

// In bfloat16, each form tips other ReLUs, so neither is a reference for the other's gradients.
Contest interaction_contest(const PlainEdges& graph, const nn::MeshBlockOptions& options) {
  Contest contest = interaction_in(at::kBFloat16, graph, options);
  contest.checked_instead = [=] { return interaction_in(at::kFloat, graph, options); };
  return contest;
}

Contest cfconv_contest(const Setting& setting) {
  const models::Atoms atoms = in_box(sized(setting, 20'000), false, setting.device);
  const ops::NeighborList list = ops::neighbor_list(atoms.pos, kAtomCutoff);
  const PlainEdges graph{list.edge_index, atoms.z.numel()};
  const auto layer = std::make_shared<nn::CFConvImpl>();
  layer->to(setting.device);
  const Tensor centres = at::linspace(0, kAtomCutoff, 50, setting.device);
  const auto plain = [=](const Inputs& in) {
    const Tensor filters = layer->nn->forward(nn::gaussian_basis(in[1], centres, centres[1])) *
                           nn::cosine_envelope(in[1], kAtomCutoff).unsqueeze(1);
    return layer->lin2(graph.sum(filters * graph.sources(layer->lin1(in[0]))));
  };
  return {.inputs = {at::randn({graph.nodes, 128}, setting.device),
                     ops::edge_vectors(atoms.pos, list.plan).norm(2, 1)},
          .parameters = layer->parameters(),
          .ours =
              [=](const Inputs& in) {
                return layer->forward(in[0], list.plan,
                                      nn::expand_lengths(in[1], centres.size(0), kAtomCutoff));
              },
          .rivals = {{"stored filters", plain}}};
}

// Going backward, the forces are differentiated by every parameter that reaches them.
template <class Model>
Contest forces_contest(Model model, const models::Atoms& atoms) {
  model->to(atoms.pos.device());
  const ops::NeighborList list =
      ops::neighbor_list(atoms.pos, kAtomCutoff, atoms.cell, std::nullopt, atoms.batch);
  Inputs parameters = train::unique_parameters(*model);
  parameters.pop_back();  // the energy's bias
  return {.parameters = parameters, .ours = [=](const Inputs& /*in*/) {
            return model.ptr()->forward(atoms, {.neighbors = list}).forces;
          }};
}

Contest schnet_contest(const models::Atoms& atoms) {
  return forces_contest(
      models::SchNet(models::SchNetConfig{.num_interactions = 3, .cutoff = kAtomCutoff}), atoms);
}

Contest painn_contest(const models::Atoms& atoms) {
  Contest contest = forces_contest(models::PaiNN(), atoms);
  contest.is_captured = true;
  return contest;
}

// Nine atoms within the cutoff of each other have ethanol's 72 edges.
Contest molecules_contest(int64_t count, at::Device device) {
  return painn_contest(in_cubes(count, 9, 2.8, device));
}

}  // namespace

std::vector<Row> geometry_rows() {
  using S = const Setting&;
  std::vector<Row> rows;
  const auto add = [&](std::string workload, const char* op, const char* dtype,
                       std::function<Contest(S)> prepare) {
    rows.push_back({"geometry", std::move(workload), op, dtype, std::move(prepare)});
  };
  add("radius_graph_lidar", "radius_graph", "fp32",
      [](S s) { return radius_contest(lidar_scans(s), 0.3); });
  add("radius_graph_particles", "radius_graph", "fp32",
      [](S s) { return radius_contest(in_cubes(1, s.scaled(200'000), 1, s.device), 0.033); });
  add("radius_graph_molecules", "radius_graph", "fp32", [](S s) {
    return radius_contest(in_cubes(s.scaled(512), s.off(32), 7, s.device), kAtomCutoff);
  });
  add("knn_graph_lidar", "knn_graph", "fp32", [](S s) { return knn_contest(lidar_scans(s), 16); });
  add("knn_graph_features", "knn_graph", "fp32",
      [](S s) { return feature_knn_contest(s.scaled(32), s.off(1024), 64, 20, s.device); });
  for (const int64_t count : {1000, 32'000, 100'000, 1'000'000}) {
    add(c10::str("periodic_", count), "neighbor_list", "fp64",
        [=](S s) { return periodic_contest(s.scaled(count), s.device); });
  }
  add("periodic_32000", "open_ball_query", "fp64",
      [](S s) { return open_ball_contest(s.scaled(32'000), s.device); });
  for (const bool is_gatv2 : {true, false}) {
    const std::string name = is_gatv2 ? "gatv2" : "transformer";
    const char* op = is_gatv2 ? "gatv2_conv" : "transformer_conv";
    add(name + "_arxiv", op, "bf16", [=](S s) {
      return attention_contest(is_gatv2, sized(s, 169'343), sized(s, 2'300'000), 8, s.off(32),
                               s.device);
    });
    add(name + "_large", op, "bf16", [=](S s) {
      return attention_contest(is_gatv2, sized(s, 500'000), sized(s, 10'000'000), 4, s.off(32),
                               s.device);
    });
  }
  add("mgn_h128", "interaction", "bf16", [](S s) {
    return interaction_contest(
        torus(sized(s, 500), 500, 6, s.device),
        nn::MeshBlockOptions().hidden_dim(s.off(128)).hidden_layers(2).activation("relu"));
  });
  add("graphcast_h512", "interaction", "bf16", [](S s) {
    return interaction_contest(torus(sized(s, 202), 203, 8, s.device),
                               nn::MeshBlockOptions().hidden_dim(s.off(512)));
  });
  add("cfconv_box", "cfconv", "tf32", cfconv_contest);
  add("schnet_forces_box", "schnet", "tf32",
      [](S s) { return schnet_contest(in_box(sized(s, 20'000), false, s.device)); });
  add("schnet_forces_mol", "schnet", "tf32",
      [](S s) { return schnet_contest(in_cubes(sized(s, 256), s.off(32), 7, s.device)); });
  add("painn_ethanol1", "network", "fp32", [](S s) { return molecules_contest(1, s.device); });
  add("painn_ethanol32", "network", "fp32",
      [](S s) { return molecules_contest(s.scaled(32), s.device); });
  add("painn_box10k", "network", "fp32",
      [](S s) { return painn_contest(in_box(sized(s, 10'000), true, s.device)); });
  return hiding_launches(std::move(rows));
}

Contest draw_geometry(Dice& dice) {
  const std::string op = dice.op({"knn_graph", "gatv2_conv", "transformer_conv"});
  if (op == "knn_graph") {
    const int64_t size = dice.count("n", 64, dice.device.is_cpu() ? 1024 : 4096);
    const int64_t clouds =
        dice.size("b", 1, std::min<int64_t>(dice.most(100'000'000) / (size * size), 64));
    const int64_t channels = dice.width("c", 2, 128);
    return feature_knn_contest(clouds, size, channels, dice.count("k", 4, 40), dice.device);
  }
  dice.dtype({at::kBFloat16});
  const int64_t heads = dice.count("h", 1, 8);
  const int64_t channels = dice.width("c", 4, 96);
  const int64_t edges = dice.size("e", 5000, dice.most(50'000'000) / (heads * channels + 16));
  return attention_contest(op == "gatv2_conv", edges / dice.count("degree", 3, 50), edges, heads,
                           channels, dice.device);
}

}  // namespace offgrid::bench
