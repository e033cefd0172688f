// MeshGraphNet (Pfaff et al., 2021), under PhysicsNeMo's parameter and option names.
#pragma once

#include <cstdint>
#include <string>

#include "offgrid/nn/interaction.h"

namespace offgrid::models {

/// The sizes of a MeshGraphNet. The first three have no default.
struct MeshGraphNetConfig {
  /// @{
  /// The channels of a node and of an edge on the way in, and of a node on the way out.
  int64_t input_dim_nodes;
  int64_t input_dim_edges;
  int64_t output_dim;
  /// @}
  int64_t processor_size = 15;             ///< steps, each an edge block and a node block
  std::string mlp_activation_fn = "relu";  ///< or "silu"
  /// @{
  /// Each `num_layers` counts hidden layers.
  int64_t num_layers_node_processor = 2;
  int64_t num_layers_edge_processor = 2;
  /// @}
  int64_t hidden_dim_processor = 128;  ///< of the encoded features too
  /// @{
  /// The width and the number of the hidden layers in each MLP around the processor.
  int64_t hidden_dim_node_encoder = 128;
  int64_t num_layers_node_encoder = 2;
  int64_t hidden_dim_edge_encoder = 128;
  int64_t num_layers_edge_encoder = 2;
  int64_t hidden_dim_node_decoder = 128;
  int64_t num_layers_node_decoder = 2;
  /// @}
  /// @{
  /// As in nn::MeshBlockOptions.
  std::string aggregation = "sum";
  bool do_concat_trick = false;
  /// @}
  /// Runs the 2 x processor_size blocks in this many equal segments, and keeps only their inputs
  /// for the backward pass. It changes no value. 0 keeps everything.
  int64_t num_processor_checkpoint_segments = 0;
};

/// Encodes nodes and edges, updates them in turn `processor_size` times, and decodes the nodes.
class MeshGraphNetImpl : public torch::nn::Cloneable<MeshGraphNetImpl> {
 public:
  explicit MeshGraphNetImpl(MeshGraphNetConfig config_);

  /// [N, input_dim_nodes] and [E, input_dim_edges] give [N, output_dim].
  at::Tensor forward(const at::Tensor& x, const at::Tensor& edge_attr, const ops::Edges& edges);
  void reset() override;

  MeshGraphNetConfig config;
  /// @{
  /// From the inputs to hidden_dim_processor channels.
  nn::MeshGraphMLP edge_encoder{nullptr};
  nn::MeshGraphMLP node_encoder{nullptr};
  /// @}
  nn::MeshGraphMLP node_decoder{nullptr};  ///< to output_dim, without a LayerNorm
};
TORCH_MODULE(MeshGraphNet);

}  // namespace offgrid::models
