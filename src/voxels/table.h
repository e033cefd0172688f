// Kernel maps as tensors. table_kernels.h says what a table is.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/sparse_conv.h"

#include "voxels/keys.h"
#include "voxels/table_kernels.h"

namespace offgrid::voxels {

// A checked window. It crosses the dispatcher as four numbers for each axis.
class AxisWindows {
 public:
  AxisWindows(std::string_view op, const ops::Window& window, size_t dims);
  static AxisWindows centred(std::string_view op, const ops::PerAxis& kernel_size,
                             const ops::PerAxis& dilation, size_t dims);

  [[nodiscard]] const std::vector<int64_t>& numbers() const { return numbers_; }
  [[nodiscard]] std::vector<int64_t> kernel_size() const;
  [[nodiscard]] GridSizes output_grid(std::string_view op, const GridSizes& input) const;

 private:
  std::vector<int64_t> numbers_;
};

// The sorted keys of some sites, with their grid.
struct KeyedSites {
  SortedKeys sorted;
  GridSizes grid;
};

struct Table {
  at::Tensor targets;
  at::Tensor sources;
  at::Tensor masks;
  bool is_mirrored = false;

  // For a kernel that reads `source`.
  [[nodiscard]] TableView view(const at::Tensor& source) const;
};

// Both directions of a map.
struct Tables {
  Table forward;  // its targets are the outputs
  Table backward;

  [[nodiscard]] Tables inverse() const { return {.forward = backward, .backward = forward}; }
};

Tables submanifold_tables(std::string_view op, const KeyedSites& sites, const AxisWindows& window);
Tables strided_tables(std::string_view op, const KeyedSites& input, const KeyedSites& output,
                      const AxisWindows& window);

// The sites that read some of `input`. Waits for the device.
KeyGroups strided_sites(std::string_view op, const KeyedSites& input, const AxisWindows& window);

// `features` is [V, C] on the map's input.
void check_features(std::string_view op, const at::Tensor& features, const Tables& tables);

}  // namespace offgrid::voxels
