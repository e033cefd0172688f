// Hugging Face's layout: a folder with one file, or with shards and a JSON index of their tensors.
#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "io/files.h"
#include "io/safetensors_file.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

namespace fs = std::filesystem;

// The index, or the only file of weights.
fs::path weights_in(const fs::path& folder) {
  const std::string index_suffix = ".safetensors.index.json";
  std::vector<std::string> found;
  for (const std::string& name : names_ending_in(folder, index_suffix)) {
    found.push_back(name + index_suffix);
  }
  const std::vector<std::string> files = names_ending_in(folder, ".safetensors");
  if (std::ranges::binary_search(files, "model")) {
    found.emplace_back("model.safetensors");
  } else if (found.empty()) {
    for (const std::string& name : files) {
      TORCH_CHECK(name.find("-of-") == std::string::npos, folder.string(),
                  ": has shards, but not their model", index_suffix);
      found.push_back(name + ".safetensors");
    }
  }
  TORCH_CHECK(!found.empty(), folder.string(),
              ": is a folder with no .safetensors file. A model in a .bin or .pth file cannot be "
              "read. ",
              kHowToExport);
  TORCH_CHECK(found.size() == 1, folder.string(), ": holds both ", found[0], " and ", found[1],
              "; name the file to read");
  return folder / found.front();
}

// Each tensor's shard, relative to the index.
std::map<std::string, fs::path> read_index(const fs::path& index) {
  std::ifstream stream = open_for_reading(index, kMaxArrayGiB);
  TORCH_CHECK(fs::file_size(index) <= kMaxHeaderBytes, index.string(), ": has ",
              fs::file_size(index), " bytes, and the limit for an index is ", kMaxHeaderBytes);
  std::map<std::string, std::string> listed;
  try {
    nlohmann::json::parse(stream).at("weight_map").get_to(listed);
  } catch (const nlohmann::json::exception& error) {
    TORCH_CHECK(false, index.string(), ": is not an index of safetensors shards: ", error.what());
  }
  TORCH_CHECK(!listed.empty(), index.string(), ": lists no tensors");
  std::map<std::string, fs::path> shards;
  for (const auto& [tensor, name] : listed) {
    // Links are followed, since Hugging Face's cache makes every shard one.
    const fs::path shard = fs::path(name).lexically_normal();
    TORCH_CHECK(!shard.empty() && shard.is_relative() && *shard.begin() != ".." &&
                    name.find('\0') == std::string::npos,
                index.string(), ": names the shard ", excerpt(name),
                ", which is outside its folder");
    shards.emplace(tensor, shard);
  }
  return shards;
}

TensorFile read_shards(const fs::path& index) {
  const std::map<std::string, fs::path> shard_of = read_index(index);
  std::set<fs::path> shards;
  for (const auto& [tensor, shard] : shard_of) {
    // An unfinished download shows before gigabytes are read.
    if (shards.insert(shard).second) {
      open_for_reading(index.parent_path() / shard, kMaxArrayGiB);
    }
  }
  TensorFile all;
  for (const fs::path& shard : shards) {
    TensorFile part = read_safetensors_file(index.parent_path() / shard);
    std::erase_if(part.tensors, [&](const auto& named) {
      return shard_of.contains(named.first) && shard_of.at(named.first) != shard;
    });
    all.tensors.merge(part.tensors);
    all.metadata.merge(part.metadata);
    TORCH_CHECK(part.tensors.empty(), index.string(), ": does not say which of two shards has '",
                part.tensors.begin()->first, "'");
  }
  for (const auto& [tensor, shard] : shard_of) {
    TORCH_CHECK(all.tensors.contains(tensor), index.string(), ": lists '", tensor, "' in ",
                shard.string(), ", which lacks it");
  }
  return all;
}

}  // namespace

TensorFile read_safetensors(const fs::path& path) {
  std::error_code reported_on_opening;
  const fs::path file = fs::is_directory(path, reported_on_opening) ? weights_in(path) : path;
  return lower_case(file.extension().string()) == ".json" ? read_shards(file)
                                                          : read_safetensors_file(file);
}

}  // namespace offgrid::io
