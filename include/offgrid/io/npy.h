// NumPy's .npy format: one array.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// Reads an array of either byte order and either axis order to a contiguous CPU tensor. Dtypes:
/// bool, uint8 to uint64, int8 to int64, float16, float32 and float64. A malformed or truncated
/// file throws `c10::Error` naming the file and the cause, before the tensor is allocated.
at::Tensor read_npy(const std::filesystem::path& path);

/// @{
/// The same in parts: the shape alone, and `count` entries of the first axis from `first` on.
std::vector<int64_t> read_npy_shape(const std::filesystem::path& path);
at::Tensor read_npy_rows(const std::filesystem::path& path, int64_t first, int64_t count);
/// @}

/// The tensor may have any device and strides. A failure leaves an earlier file at `path` whole.
void write_npy(const std::filesystem::path& path, const at::Tensor& tensor);

}  // namespace offgrid::io
