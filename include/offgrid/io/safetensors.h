// The safetensors format: named tensors, with string metadata.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// The whole content of a file.
struct TensorFile {
  std::map<std::string, at::Tensor> tensors;    ///< by their full names, such as "layers.0.bias"
  std::map<std::string, std::string> metadata;  ///< the header's `__metadata__`
};

/// Reads every tensor to the CPU. `path` is a file, the JSON index of a sharded model, or a folder
/// that holds one model in either form.
///
/// Dtypes: bool, uint8 to uint64, int8 to int64, float8, float16, bfloat16, float32, float64 and
/// complex64. A tensor of 4- or 6-bit floats is returned as its bytes, 1-D and of dtype `kBits8`. A
/// malformed or truncated file, or a header over 100 MB, throws `c10::Error` naming the file and
/// the cause, before any of its tensors is allocated.
TensorFile read_safetensors(const std::filesystem::path& path);

/// Tensors may have any device and strides. The file appears by rename once it is complete, so a
/// failure leaves an earlier file at `path` whole.
void write_safetensors(const std::filesystem::path& path, const TensorFile& file);

}  // namespace offgrid::io
