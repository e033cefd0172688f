#include "common/weights.h"

#include <utility>

#include "offgrid/io/safetensors.h"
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

}  // namespace offgrid::examples
