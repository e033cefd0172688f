// One safetensors file, as opposed to a folder of shards.
#pragma once

#include <cstdint>
#include <filesystem>

#include "offgrid/io/safetensors.h"

namespace offgrid::io {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// Ends a message about weights in one of Python's formats.
constexpr const char* kHowToExport =
    "Export it in Python: safetensors.torch.save_file({k: v.contiguous().clone() for k, v in "
    "module.state_dict().items()}, \"w.safetensors\")";

TensorFile read_safetensors_file(const std::filesystem::path& path);

}  // namespace offgrid::io
