// A decoder that guesses the next character, with any of four kinds of attention.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <torch/nn/modules/embedding.h>

#include "offgrid/nn/decoder.h"

namespace offgrid::examples {

struct DecoderSizes {
  std::string attention;  // window, nsa, moba or dense
  int64_t characters;     // one more token stands for all others
  int64_t hidden;
  int64_t layers;
  int64_t window;
  int64_t blocks;  // that nsa and moba select
};

class CharacterDecoder : public torch::nn::Module {
 public:
  explicit CharacterDecoder(const DecoderSizes& sizes);

  // Tokens [B, L] -> the logits of the next ones, [B, L, characters].
  at::Tensor forward(const at::Tensor& tokens);

 private:
  struct Layer {
    nn::RMSNorm attention_norm;
    std::function<at::Tensor(const at::Tensor&)> attention;
    nn::RMSNorm mlp_norm;
    nn::GatedMlp mlp;
  };

  std::function<at::Tensor(const at::Tensor&)> add_attention(const std::string& name,
                                                             const DecoderSizes& sizes);

  torch::nn::Embedding embedding_{nullptr};
  std::vector<Layer> layers_;
  nn::RMSNorm norm_{nullptr};
  torch::nn::Linear head_{nullptr};
};

}  // namespace offgrid::examples
