#include "train_graph/layers.h"

#include <numeric>

#include <torch/nn/modules.h>

#include "train_graph/node_norm.h"

namespace offgrid::examples {

torch::nn::AnyModule make_layer(const LayerOptions& options) {
  using torch::nn::AnyModule;
  using torch::nn::Linear;
  const int64_t in = options.in_channels;
  const int64_t out = options.out_channels;
  if (options.model == "gcn") {
    return AnyModule(nn::GCNConv(nn::GCNConvOptions(in, out)
                                     .cached(options.has_fixed_graph)
                                     .add_self_loops(options.adds_self_loops)));
  }
  if (options.model == "sage") {
    return AnyModule(nn::SAGEConv(in, out));
  }
  if (options.model == "gat") {
    const int64_t heads = options.is_last ? 1 : std::gcd<int64_t, int64_t>(out, 8);
    return AnyModule(nn::GATConv(nn::GATConvOptions(in, out / heads)
                                     .heads(heads)
                                     .dropout(options.attention_dropout)
                                     .add_self_loops(options.adds_self_loops)));
  }
  if (options.is_last) {
    return AnyModule(nn::GINConv(Linear(in, out)));
  }
  return AnyModule(nn::GINConv(torch::nn::Sequential(
      Linear(in, out), std::make_shared<NodeNorm>(out), torch::nn::ReLU(), Linear(out, out))));
}

}  // namespace offgrid::examples
