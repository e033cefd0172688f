// Trains a graph layer to tell two rings of nodes apart.
#include <iostream>

#include <offgrid/nn/graph.h>
#include <offgrid/train/fused_adam.h>
#include <offgrid/train/weights.h>
#include <torch/utils.h>

int main() try {
  torch::manual_seed(0);
  const at::Tensor nodes = torch::arange(200);
  const at::Tensor labels = nodes % 2;
  const at::Tensor x = torch::randn({200, 8}) + labels.unsqueeze(1);
  const offgrid::ops::GraphPlan rings(torch::stack({nodes, nodes.roll(2)}), 200);

  offgrid::nn::GCNConv conv(8, 2);
  offgrid::train::FusedAdam optimizer(conv->parameters(), 0.05);
  for (int step = 0; step < 100; ++step) {
    optimizer.zero_grad();
    at::cross_entropy_loss(conv(x, rings), labels).backward();
    optimizer.step();
  }
  offgrid::train::save_weights(*conv, "conv.safetensors");

  const auto accuracy = conv(x, rings).argmax(1).eq(labels).mean(at::kDouble).item<double>();
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.9 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
