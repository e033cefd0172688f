// Saving and loading a trained model.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <torch/nn/module.h>

#include "offgrid/io/safetensors.h"

namespace offgrid::examples {

// Writes the parameters and buffers by name, as safetensors. Throws instead if a kernel has met bad
// data, since the weights would then be unspecified.
void save_weights(const torch::nn::Module& model, const std::filesystem::path& path,
                  std::map<std::string, std::string> metadata);

// The file, which was read from `path`, must hold exactly the model's state.
void load_weights(torch::nn::Module& model, const io::TensorFile& file,
                  const std::filesystem::path& path);

}  // namespace offgrid::examples
