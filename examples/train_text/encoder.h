// An encoder that guesses hidden characters.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <torch/nn/modules/embedding.h>

#include "offgrid/nn/attention.h"

namespace offgrid::examples {

struct ModelConfig {
  std::string attention;  // mra, window or dense
  int64_t characters;
  int64_t length;
  int64_t hidden;
  int64_t layers;
  int64_t blocks_per_row;
};

class CharacterModel : public torch::nn::Module {
 public:
  explicit CharacterModel(const ModelConfig& config);

  // Tokens [B, L] -> logits [B, L, characters].
  at::Tensor forward(const at::Tensor& tokens);

  // An SVG of the blocks that MRA-2 chooses for the tokens [L], for each layer and head.
  void draw_blocks(const std::filesystem::path& path, const at::Tensor& tokens);

 private:
  torch::nn::Embedding embedding_{nullptr};
  nn::MraEncoder encoder_{nullptr};
  torch::nn::Linear head_{nullptr};
};

}  // namespace offgrid::examples
