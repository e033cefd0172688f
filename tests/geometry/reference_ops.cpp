// Adapters from the geometry reference cases to the public API.
#include <sstream>

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>

#include "offgrid/io/extxyz.h"
#include "offgrid/models/mesh_graph_net.h"
#include "offgrid/models/painn.h"
#include "offgrid/models/schnet.h"
#include "offgrid/offgrid.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = Case::Outputs;
using Count = std::optional<int64_t>;

int64_t whole(const Case& c, const char* name) { return c.arg<int64_t>(name); }
Count maybe_whole(const Case& c, const char* name) { return c.optional_arg<int64_t>(name); }
Tensor if_given(Case& c, const char* name) { return c.optional_input(name).value_or(Tensor()); }

ops::Flow flow_of(const Case& c) {
  return c.arg<std::string>("flow") == "source_to_target" ? ops::Flow::kSourceToTarget
                                                          : ops::Flow::kTargetToSource;
}

void add_lists(ReferenceFamily& family) {
  family.ops["radius_graph"] = [](Case& c) -> Outputs {
    return {{"out", ops::radius_graph(
                        c.input("x"), c.arg<double>("r"), c.optional_input("batch"),
                        {c.arg<bool>("loop"), maybe_whole(c, "max_num_neighbors"), flow_of(c)})}};
  };
  family.ops["knn_graph"] = [](Case& c) -> Outputs {
    return {{"out", ops::knn_graph(c.input("x"), whole(c, "k"), c.optional_input("batch"),
                                   {c.arg<bool>("loop"), flow_of(c), c.arg<bool>("cosine")})}};
  };
  family.ops["radius"] = [](Case& c) -> Outputs {
    return {{"out", ops::radius(c.input("x"), c.input("y"), c.arg<double>("r"),
                                c.optional_input("batch_x"), c.optional_input("batch_y"),
                                {maybe_whole(c, "max_num_neighbors")})}};
  };
  family.ops["knn"] = [](Case& c) -> Outputs {
    return {{"out", ops::knn(c.input("x"), c.input("y"), whole(c, "k"), c.optional_input("batch_x"),
                             c.optional_input("batch_y"), {c.arg<bool>("cosine")})}};
  };
  family.ops["neighbor_list"] = [](Case& c) -> Outputs {
    const ops::NeighborList list = ops::neighbor_list(
        c.input("pos"), c.arg<double>("cutoff"), c.optional_input("cell"), c.optional_input("pbc"),
        c.optional_input("batch"), {maybe_whole(c, "capacity")});
    return {{"out", list.edge_index}, {"shifts", list.shifts}, {"count", list.count}};
  };
  family.ops["edge_vectors"] = [](Case& c) -> Outputs {
    const Tensor pos = c.input("pos");
    const Tensor cell = c.input("cell");
    const Tensor v =
        ops::edge_vectors(pos, c.input("edge_index"), c.input("shifts"), cell, c.input("batch"));
    const Tensors slopes =
        torch::autograd::grad({(v.square().sum(1) / -4).exp().sum()}, {pos, cell}, {}, true, true);
    return {{"out", v}, {"pos_slope", slopes[0]}, {"cell_slope", slopes[1]}};
  };
}

template <class Options>
Options attention_options(const Case& c) {
  const auto channels = c.arg<nlohmann::json>("in_channels");
  return Options(channels.is_array() ? channels.get<std::vector<int64_t>>()
                                     : std::vector<int64_t>(2, channels.get<int64_t>()),
                 whole(c, "out_channels"))
      .heads(whole(c, "heads"))
      .concat(c.arg<bool>("concat"))
      .edge_dim(maybe_whole(c, "edge_dim"))
      .bias(c.arg<bool>("bias"));
}

template <class Layer>
Outputs attention_outputs(Case& c, Layer layer) {
  c.load(*layer);
  const nn::GATConvOutput result = layer->forward_with_attention(
      c.input("x"), c.input("edge_index"), if_given(c, "edge_attr"), if_given(c, "x_dst"));
  return {{"out", result.y}, {"alpha", result.alpha}, {"edge_index", result.edge_index}};
}

torch::nn::Sequential small_network(const Case& c, int64_t in) {
  using torch::nn::Linear;
  const int64_t out = whole(c, "out_channels");
  if (const Count hidden = maybe_whole(c, "hidden_channels")) {
    // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
    return torch::nn::Sequential(Linear(in, *hidden), torch::nn::ReLU(), Linear(*hidden, out));
  }
  // NOLINTNEXTLINE(modernize-return-braced-init-list)
  return torch::nn::Sequential(
      Linear(torch::nn::LinearOptions(in, out).bias(false)), torch::nn::BatchNorm1d(out),
      torch::nn::LeakyReLU(torch::nn::LeakyReLUOptions().negative_slope(0.2)));
}

void add_graph_layers(ReferenceFamily& family) {
  family.ops["gatv2_conv"] = [](Case& c) {
    using Fill = nn::GATv2ConvOptions::FillValue;
    const auto fill = c.arg<nlohmann::json>("fill_value");
    return attention_outputs(
        c, nn::GATv2Conv(attention_options<nn::GATv2ConvOptions>(c)
                             .negative_slope(c.arg<double>("negative_slope"))
                             .add_self_loops(c.arg<bool>("add_self_loops"))
                             .fill_value(fill.is_string() ? Fill(fill.get<std::string>())
                                                          : Fill(fill.get<double>()))
                             .share_weights(c.arg<bool>("share_weights"))
                             .residual(c.arg<bool>("residual"))));
  };
  family.ops["transformer_conv"] = [](Case& c) {
    return attention_outputs(c, nn::TransformerConv(attention_options<nn::TransformerConvOptions>(c)
                                                        .beta(c.arg<bool>("beta"))
                                                        .root_weight(c.arg<bool>("root_weight"))));
  };
  family.ops["gine_conv"] = [](Case& c) -> Outputs {
    nn::GINEConv layer(small_network(c, whole(c, "in_channels")),
                       nn::GINEConvOptions()
                           .eps(c.arg<double>("eps"))
                           .train_eps(c.arg<bool>("train_eps"))
                           .edge_dim(maybe_whole(c, "edge_dim")));
    c.load(*layer);
    return {{"out", layer(c.input("x"), c.input("edge_index"), c.input("edge_attr"),
                          if_given(c, "x_dst"))}};
  };
  family.ops["edge_conv"] = [](Case& c) -> Outputs {
    nn::EdgeConv layer(small_network(c, 2 * whole(c, "in_channels")), c.arg<std::string>("aggr"));
    c.load(*layer);
    return {{"out", layer(c.input("x"), c.input("edge_index"), if_given(c, "x_dst"))}};
  };
}

nn::MeshBlockOptions block_options(const Case& c) {
  return nn::MeshBlockOptions()
      .hidden_dim(whole(c, "hidden_dim"))
      .hidden_layers(whole(c, "hidden_layers"))
      .activation(c.arg<std::string>("activation_fn"))
      .aggregation(c.optional_arg<std::string>("aggregation").value_or("sum"))
      .do_concat_trick(c.optional_arg<bool>("do_concat_trick").value_or(false));
}

template <class Block>
Outputs mesh_block(Case& c) {
  Block block(whole(c, "input_dim_nodes"), whole(c, "input_dim_edges"), block_options(c));
  c.load(*block);
  return {{"out", block(c.input("edge_attr"), c.input("x"), c.input("edge_index"))}};
}

template <class Block>
auto bipartite_block(Case& c) {
  Block block(nn::MeshEdgeDims{whole(c, "input_dim_edges"), whole(c, "input_dim_src_nodes"),
                               whole(c, "input_dim_dst_nodes")},
              whole(c, "output_dim_edges"), block_options(c));
  c.load(*block);
  return block(c.input("edge_attr"), c.input("x"), c.input("x_dst"), c.input("edge_index"));
}

void add_meshes(ReferenceFamily& family) {
  family.ops["mesh_edge_block"] = mesh_block<nn::MeshEdgeBlock>;
  family.ops["mesh_node_block"] = mesh_block<nn::MeshNodeBlock>;
  family.ops["mesh_graph_encoder"] = [](Case& c) -> Outputs {
    const auto [sources, targets] = bipartite_block<nn::MeshGraphEncoder>(c);
    return {{"out", targets}, {"source", sources}};
  };
  family.ops["mesh_graph_decoder"] = [](Case& c) -> Outputs {
    return {{"out", bipartite_block<nn::MeshGraphDecoder>(c)}};
  };
  family.ops["mesh_graph_net"] = [](Case& c) -> Outputs {
    models::MeshGraphNet network(models::MeshGraphNetConfig{
        whole(c, "input_dim_nodes"), whole(c, "input_dim_edges"), whole(c, "output_dim"),
        whole(c, "processor_size"), c.arg<std::string>("mlp_activation_fn"),
        whole(c, "num_layers_node_processor"), whole(c, "num_layers_edge_processor"),
        whole(c, "hidden_dim_processor"), whole(c, "hidden_dim_node_encoder"),
        whole(c, "num_layers_node_encoder"), whole(c, "hidden_dim_edge_encoder"),
        whole(c, "num_layers_edge_encoder"), whole(c, "hidden_dim_node_decoder"),
        whole(c, "num_layers_node_decoder"), c.arg<std::string>("aggregation"),
        c.arg<bool>("do_concat_trick"), whole(c, "num_processor_checkpoint_segments")});
    c.load(*network);
    return {{"out", network(c.input("x"), c.input("edge_attr"), c.input("edge_index"))}};
  };
}

Outputs potential_outputs(Case& c, models::Potential& model) {
  const models::Atoms atoms{c.input("z"), c.input("pos"), if_given(c, "batch"), if_given(c, "cell"),
                            if_given(c, "pbc")};
  models::PotentialOptions options{.stress = c.arg<bool>("stress"),
                                   .capacity = maybe_whole(c, "capacity")};
  if (const auto skin = c.arg<double>("skin"); skin > 0) {
    options.neighbors = ops::neighbor_list(atoms.pos, model.cutoff() + skin, atoms.cell, atoms.pbc,
                                           atoms.batch, {std::exchange(options.capacity, {})});
  }
  const auto [energy, forces, stress] = model.forward(atoms, options);
  return {{"out", energy}, {"forces", forces}, {"stress", stress}};
}

void add_potentials(ReferenceFamily& family) {
  family.ops["schnet"] = [](Case& c) {
    models::SchNet model(models::SchNetConfig{
        whole(c, "hidden_channels"), whole(c, "num_filters"), whole(c, "num_interactions"),
        whole(c, "num_gaussians"), c.arg<double>("cutoff"), c.arg<std::string>("readout"),
        c.optional_arg<double>("mean").value_or(0), c.optional_arg<double>("std").value_or(1),
        c.arg<bool>("atomref") ? at::zeros({100}) : Tensor()});
    c.load(*model);
    return potential_outputs(c, *model);
  };
  family.ops["painn"] = [](Case& c) {
    using models::RadialBasis;
    models::PaiNN model(
        models::PaiNNConfig{whole(c, "n_atom_basis"), whole(c, "n_interactions"), whole(c, "n_rbf"),
                            c.arg<double>("cutoff"),
                            c.arg<std::string>("radial_basis") == "bessel" ? RadialBasis::kBessel
                                                                           : RadialBasis::kGaussian,
                            c.arg<bool>("shared_interactions"), c.arg<bool>("shared_filters"),
                            c.arg<double>("epsilon")});
    c.load(*model);
    return potential_outputs(c, *model);
  };
  family.need_data.insert("painn_ethanol");
  family.ops["painn_ethanol"] = [](Case& c) {
    models::PaiNN model = models::load_painn(environment("OFFGRID_DATA_DIR") + "/painn_ethanol");
    model->to(c.device());
    return potential_outputs(c, *model);
  };
}

Outputs read_frames(Case& c) {
  const ScratchFolder folder;
  const Tensor bytes = c.input("text").cpu();
  folder.write("a.xyz", {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  const auto key = [&](const char* name) { return c.optional_arg<std::string>(name); };
  std::map<std::string, Tensors> parts;
  std::vector<int64_t> starts{0};
  for (const io::XyzFrame& frame : io::read_extxyz(
           folder.path() / "a.xyz", {key("energy_key"), key("forces_key"), key("stress_key")})) {
    starts.push_back(starts.back() + frame.z.numel());
    Outputs by_atom{{"out", frame.pos}, {"z", frame.z}, {"forces", frame.forces}};
    Outputs by_frame{{"cell", frame.cell},
                     {"pbc", frame.pbc},
                     {"energy", frame.energy},
                     {"stress", frame.stress}};
    for (const std::string& name : c.arg<Names>("arrays")) {
      by_atom["arrays." + name] = frame.arrays.at(name);
    }
    for (const std::string& name : c.arg<Names>("info")) {
      by_frame["info." + name] = frame.info.at(name);
    }
    for (const Outputs* values : {&by_atom, &by_frame}) {
      for (const auto& [name, value] : *values) {
        if (value.defined()) {
          parts[name].push_back(values == &by_frame ? value.unsqueeze(0) : value);
        }
      }
    }
  }
  Outputs outputs{{"ptr", at::tensor(starts)}};
  for (const auto& [name, values] : parts) {
    outputs[name] = at::cat(values);
  }
  return outputs;
}

Outputs written_frames(Case& c) {
  const Tensor starts = c.input("ptr");
  std::ostringstream stream;
  for (int64_t i = 0; i + 1 < starts.numel(); ++i) {
    const auto atoms = [&](const char* name) {
      const Tensor all = if_given(c, name);
      return all.defined() ? all.slice(0, starts[i].item<int64_t>(), starts[i + 1].item<int64_t>())
                           : all;
    };
    const auto own = [&](const char* name) {
      const Tensor all = if_given(c, name);
      return all.defined() ? all[i] : all;
    };
    io::write_extxyz(stream, {atoms("z"), atoms("pos"), own("cell"), own("pbc"), own("energy"),
                              atoms("forces"), own("stress")});
  }
  const std::string text = stream.str();
  return {{"out", at::tensor(std::vector<uint8_t>(text.begin(), text.end()))}};
}

Outputs collated(Case& c) {
  std::vector<ops::GraphData> graphs;
  for (const int64_t nodes : c.arg<std::vector<int64_t>>("num_nodes")) {
    graphs.push_back({.num_nodes = nodes});
  }
  for (const std::string& name : c.input_names()) {
    graphs.at(std::stoul(name)).attributes[name.substr(name.find('.') + 1)] = c.input(name);
  }
  return ops::collate(graphs, {.follow_batch = c.arg<Names>("follow_batch")}).attributes;
}

}  // namespace

ReferenceFamily geometry_reference() {
  ReferenceFamily family{
      .main_output = "out",
      .ops = {{"read_extxyz", read_frames}, {"write_extxyz", written_frames}, {"batch", collated}}};
  add_lists(family);
  add_graph_layers(family);
  add_meshes(family);
  add_potentials(family);
  return family;
}

}  // namespace offgrid::test
