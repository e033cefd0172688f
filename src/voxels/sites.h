// What Sites and KernelMap hold.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "offgrid/ops/sparse_conv.h"

#include "voxels/table.h"

namespace offgrid::voxels {

struct MapData {
  Tables tables;
  std::vector<int64_t> kernel_size;
};

struct SiteData {
  at::Tensor indices;
  KeyedSites keyed;
  std::vector<int64_t> spatial_shape;
  bool waits = true;         // for the device, after it has built a map
  bool is_captured = false;  // built by a CUDA graph

  // Coarse sites keep the fine ones alive, and not the other way round.
  std::optional<ops::Sites> parent;
  std::shared_ptr<const MapData> map_from_parent;

  // By AxisWindows::numbers.
  mutable std::mutex mutex;
  mutable std::map<std::vector<int64_t>, std::shared_ptr<const MapData>> submanifold_maps;
  mutable std::map<std::vector<int64_t>, std::weak_ptr<const SiteData>> children;
};

// The map's tables, once `x` is known to fit them.
const Tables& checked_tables(std::string_view op, const ops::SparseTensor& x,
                             const ops::KernelMap& map);

// A map crosses the dispatcher as the output's indices, its table, and for a strided map the table
// of the way back.
Tables tables_of_tensors(std::string_view op, at::TensorList map, bool inverse);

}  // namespace offgrid::voxels
