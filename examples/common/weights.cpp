#include "common/weights.h"

#include <utility>

#include "offgrid/runtime.h"

namespace offgrid::examples {

void save_weights(const torch::nn::Module& model, const std::filesystem::path& path,
                  std::map<std::string, std::string> metadata) {
  synchronize();
  io::TensorFile file{.metadata = std::move(metadata)};
  for (const auto& state : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : state) {
      file.tensors.emplace(item.key(), item.value());
    }
  }
  io::write_safetensors(path, file);
}

void load_weights(torch::nn::Module& model, const io::TensorFile& file,
                  const std::filesystem::path& path) {
  auto state = model.named_parameters();
  state.update(model.named_buffers());
  for (const auto& [name, tensor] : file.tensors) {
    TORCH_CHECK(state.contains(name), path.string(), ": the model has no '", name, "'");
    TORCH_CHECK(state[name].sizes() == tensor.sizes(), path.string(), ": '", name, "' has shape ",
                tensor.sizes(), ", but the model's has ", state[name].sizes());
  }
  for (const auto& item : state) {
    TORCH_CHECK(file.tensors.contains(item.key()), path.string(), ": '", item.key(),
                "' is missing");
    item.value().detach().copy_(file.tensors.at(item.key()));
  }
}

}  // namespace offgrid::examples
