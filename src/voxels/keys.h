// Keys as tensors: int64, read as unsigned. grid.h says what they mean.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include "voxels/grid.h"

namespace offgrid::voxels {

// A Grid crosses the dispatcher as the batch size, followed by the spatial shape.
using GridSizes = std::vector<int64_t>;

GridSizes grid_sizes(int64_t batch_size, at::IntArrayRef spatial_shape);
Grid checked_grid(std::string_view op, at::IntArrayRef sizes);

// No more than kMaxRows.
int checked_rows(std::string_view op, std::string_view what, int64_t rows);

const uint64_t* keys_of(const at::Tensor& keys);

struct RowKeys {
  at::Tensor keys;
  at::Tensor is_unsorted;  // int32 [1]
};

// With `drops`, a row outside the grid gets the key of no site. Else it is a fault.
RowKeys site_keys(std::string_view op, const at::Tensor& indices, const GridSizes& grid,
                  bool drops);

struct SortedKeys {
  at::Tensor keys;
  at::Tensor order;  // int32: each key's row; undefined if they were in order
};

// With `are_distinct`, a repeated key is a fault.
SortedKeys sort_keys(std::string_view op, const at::Tensor& keys, const GridSizes& grid,
                     bool are_distinct);

// The distinct sites among some keys, in raster order.
struct KeyGroups {
  at::Tensor keys;
  at::Tensor indices;
  at::Tensor indptr;        // into `order`
  at::Tensor group_of_row;  // int64, with -1 for the key of no site
  at::Tensor order;
};

// Waits for the device.
KeyGroups group_keys(std::string_view op, const at::Tensor& keys, const GridSizes& grid);

}  // namespace offgrid::voxels
