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

class CharacterDecoder : public torch::nn::Module, public train::Splittable {
 public:
  explicit CharacterDecoder(const DecoderSizes& sizes);

  // Tokens [B, L] -> the logits of the next ones, [B, L, characters]. After a split, they are
  // this process's share of the L.
  at::Tensor forward(const at::Tensor& tokens);

  void split(const train::Domain& members) override { domain = members; }

  train::Domain domain;

 private:
  // It also takes the length of the whole sequence.
  using Attention = std::function<at::Tensor(const at::Tensor&, int64_t)>;

  struct Layer {
    nn::RMSNorm attention_norm;
    Attention attention;
    nn::RMSNorm mlp_norm;
    nn::GatedMlp mlp;
  };

  Attention add_attention(const std::string& name, const DecoderSizes& sizes);
  [[nodiscard]] at::Tensor dropped(const at::Tensor& branch, int64_t length) const;

  torch::nn::Embedding embedding_{nullptr};
  std::vector<Layer> layers_;
  nn::RMSNorm norm_{nullptr};
  torch::nn::Linear head_{nullptr};
};

}  // namespace offgrid::examples
