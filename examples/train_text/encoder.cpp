#include "train_text/encoder.h"

#include <algorithm>
#include <fstream>

#include <ATen/ATen.h>

namespace offgrid::examples {
namespace {

using at::Tensor;

// Empty for MRA-2, which the encoder has of itself.
nn::MraOptions::Attention attention_of(const ModelConfig& config) {
  if (config.attention == "dense") {
    return [](const Tensor& query, const Tensor& key, const Tensor& value, const Tensor&) {
      return at::scaled_dot_product_attention(query, key, value);
    };
  }
  if (config.attention == "window") {
    return [reach = config.blocks_per_row / 2](const Tensor& query, const Tensor& key,
                                               const Tensor& value, const Tensor&) {
      const ops::BlockGrid grid{
          .query_length = query.size(2), .key_length = key.size(2), .device = query.device()};
      return std::get<0>(ops::block_sparse_attention(
          query, key, value, ops::BlockLayout::dilated(grid, reach, /*dilation=*/1)));
    };
  }
  TORCH_CHECK(config.attention == "mra", "--attention must be mra, window or dense, but is '",
              config.attention, "'");
  return {};
}

}  // namespace

CharacterModel::CharacterModel(const ModelConfig& config) {
  constexpr int64_t kHeads = 4;
  TORCH_CHECK(config.hidden % (2 * kHeads) == 0, "--hidden must be a multiple of ", 2 * kHeads,
              ", but is ", config.hidden);
  embedding_ =
      register_module("embedding", torch::nn::Embedding(config.characters + 1, config.hidden));
  // Means of blocks say little about which of them are neighbours, so a prior keeps those.
  encoder_ = register_module("encoder", nn::MraEncoder(nn::MraOptions()
                                                           .hidden_size(config.hidden)
                                                           .intermediate_size(4 * config.hidden)
                                                           .num_attention_heads(kHeads)
                                                           .num_hidden_layers(config.layers)
                                                           .max_position_embeddings(config.length)
                                                           .block_per_row(config.blocks_per_row)
                                                           .initial_prior_diagonal_n_blocks(3)
                                                           .initializer_range(0.05)
                                                           .hidden_dropout_prob(0)
                                                           .rotary(true)
                                                           .attention(attention_of(config))));
  head_ = register_module("head", torch::nn::Linear(config.hidden, config.characters));
}

Tensor CharacterModel::forward(const Tensor& tokens) { return head_(encoder_(embedding_(tokens))); }

void CharacterModel::draw_blocks(const std::filesystem::path& path, const Tensor& tokens) {
  std::vector<Tensor> layers;
  Tensor x = embedding_(tokens.unsqueeze(0));
  for (size_t i = 0; i < encoder_->layer.size(); ++i) {
    layers.push_back(encoder_->layer[i]->attention->self->layout(x).block_mask()[0]);
    x = encoder_->layer[i](x);
  }
  const Tensor chosen = at::stack(layers).cpu();
  const int64_t side = chosen.size(2);
  const int64_t pitch = side + std::max<int64_t>(side / 16, 1);
  std::ofstream file(path);
  file << "<svg xmlns='http://www.w3.org/2000/svg' width='1000' viewBox='0 0 "
       << chosen.size(1) * pitch << " " << chosen.size(0) * pitch
       << "' shape-rendering='crispEdges'>\n"
       << "<title>Exact blocks: a row for each layer and a column for each head; queries run down, "
          "keys across</title>\n";
  for (int64_t panel = 0; panel < chosen.size(0) * chosen.size(1); ++panel) {
    file << "<g transform='translate(" << panel % chosen.size(1) * pitch << " "
         << panel / chosen.size(1) * pitch << ")'><rect fill='#eef1f5' width='" << side
         << "' height='" << side << "'/><path fill='#1850a5' d='";
    const Tensor pairs = chosen.flatten(0, 1)[panel].nonzero();
    const auto places = pairs.accessor<int64_t, 2>();
    for (int64_t i = 0; i < pairs.size(0); ++i) {
      file << "M" << places[i][1] << " " << places[i][0] << "h1v1h-1z";
    }
    file << "'/></g>\n";
  }
  file << "</svg>\n";
  file.close();
  TORCH_CHECK(file.good(), path.string(), ": cannot be written");
}

}  // namespace offgrid::examples
