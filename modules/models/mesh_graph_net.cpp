#include "offgrid/models/mesh_graph_net.h"

#include <utility>
#include <vector>

#include "offgrid/nn/module_tree.h"
#include "offgrid/train/recompute.h"

namespace offgrid::models {
namespace {

using at::Tensor;

constexpr std::string_view kProcessor = "processor.processor_layers";

// On {edges, nodes}.
std::vector<Tensor> run_mesh_blocks(const std::vector<std::shared_ptr<torch::nn::Module>>& blocks,
                                    const ops::GraphPlan& plan, std::vector<Tensor> state) {
  for (const auto& block : blocks) {
    if (auto* edge_block = block->as<nn::MeshEdgeBlock>()) {
      state[0] = edge_block->forward(state[0], state[1], plan);
    } else {
      state[1] = block->as<nn::MeshNodeBlock>()->forward(state[0], state[1], plan);
    }
  }
  return state;
}

}  // namespace

MeshGraphNetImpl::MeshGraphNetImpl(MeshGraphNetConfig config_) : config(std::move(config_)) {
  MeshGraphNetImpl::reset();
}

void MeshGraphNetImpl::reset() {
  const int64_t segments = config.num_processor_checkpoint_segments;
  TORCH_CHECK(config.processor_size > 0, "MeshGraphNet: processor_size must be positive, but is ",
              config.processor_size);
  TORCH_CHECK(segments == 0 || (segments > 0 && 2 * config.processor_size % segments == 0),
              "MeshGraphNet: num_processor_checkpoint_segments must divide the ",
              2 * config.processor_size, " blocks, but is ", segments);
  const auto options = [&](int64_t hidden_dim, int64_t hidden_layers) {
    return nn::MeshBlockOptions()
        .hidden_dim(hidden_dim)
        .hidden_layers(hidden_layers)
        .activation(config.mlp_activation_fn)
        .aggregation(config.aggregation)
        .do_concat_trick(config.do_concat_trick);
  };
  const int64_t width = config.hidden_dim_processor;
  edge_encoder = register_module(
      "edge_encoder",
      nn::MeshGraphMLP(config.input_dim_edges, width,
                       options(config.hidden_dim_edge_encoder, config.num_layers_edge_encoder)));
  node_encoder = register_module(
      "node_encoder",
      nn::MeshGraphMLP(config.input_dim_nodes, width,
                       options(config.hidden_dim_node_encoder, config.num_layers_node_encoder)));
  node_decoder = register_module(
      "node_decoder",
      nn::MeshGraphMLP(width, config.output_dim,
                       options(config.hidden_dim_node_decoder, config.num_layers_node_decoder),
                       /*has_norm_=*/false));
  for (int64_t step = 0; step < config.processor_size; ++step) {
    nn::add_module(
        *this, c10::str(kProcessor, ".", 2 * step),
        nn::MeshEdgeBlock(width, width, options(width, config.num_layers_edge_processor)).ptr());
    nn::add_module(
        *this, c10::str(kProcessor, ".", 2 * step + 1),
        nn::MeshNodeBlock(width, width, options(width, config.num_layers_node_processor)).ptr());
  }
}

Tensor MeshGraphNetImpl::forward(const Tensor& x, const Tensor& edge_attr,
                                 const ops::Edges& edges) {
  TORCH_CHECK(x.dim() == 2 && x.size(1) == config.input_dim_nodes && edge_attr.dim() == 2 &&
                  edge_attr.size(0) == edges.size() && edge_attr.size(1) == config.input_dim_edges,
              "MeshGraphNet: x and edge_attr must be [N, ", config.input_dim_nodes, "] and [",
              edges.size(), ", ", config.input_dim_edges, "], but have the shapes ", x.sizes(),
              " and ", edge_attr.sizes());
  const ops::GraphPlan plan = edges.plan("MeshGraphNet", x.size(0), x.size(0));
  const auto blocks = nn::module_at(*this, kProcessor).children();
  std::vector<Tensor> state{edge_encoder(edge_attr), node_encoder(x)};
  const int64_t segments = config.num_processor_checkpoint_segments;
  if (segments == 0) {
    return node_decoder(run_mesh_blocks(blocks, plan, std::move(state))[1]);
  }
  const int64_t length = std::ssize(blocks) / segments;
  for (auto first = blocks.begin(); first != blocks.end(); first += length) {
    state = train::checkpoint_activations(
        [plan, segment = std::vector(first, first + length)](const std::vector<Tensor>& inputs) {
          return run_mesh_blocks(segment, plan, inputs);
        },
        state);
  }
  return node_decoder(state[1]);
}

}  // namespace offgrid::models
