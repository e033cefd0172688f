// A module that only holds constants, for the names under which other libraries store them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include <torch/nn/cloneable.h>

namespace offgrid::models {

class Buffers : public torch::nn::Cloneable<Buffers> {
 public:
  using Named = std::vector<std::pair<std::string, at::Tensor>>;

  explicit Buffers(Named named) : named_(std::move(named)) { Buffers::reset(); }

  void reset() override {
    for (auto& [name, tensor] : named_) {
      tensor = register_buffer(name, tensor.clone());
    }
  }

  // In the order in which they were given.
  const at::Tensor& operator[](size_t i) const { return named_.at(i).second; }

 private:
  Named named_;
};

}  // namespace offgrid::models
